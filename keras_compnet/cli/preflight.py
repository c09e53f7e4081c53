"""Refuses wrong paths and options before Keras is imported, which takes seconds. Imports only the standard library."""

import tempfile
import zipfile
from argparse import Namespace
from pathlib import Path


def check(arguments: Namespace) -> None:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    if arguments.command == "train":
        _check_training(arguments)
    if "backbone" in given:
        _check_backbone(arguments)
    for path in given.get("apply", ()):
        if not path.is_file():
            raise FileNotFoundError(f"--apply must be a file that the page of doubts saved. Received: {path}")
    if "model" in given:
        _check_model(arguments.model)
    if "data" in given and not arguments.data.exists():
        raise FileNotFoundError(f"No such folder or label file: {arguments.data}")
    if "baseline_from" in given and not arguments.baseline_from.exists():
        raise FileNotFoundError(f"--baseline-from must be labelled frames. Received: {arguments.baseline_from}")
    for path in (*given.get("images", ()), *given.get("occluders", ())):
        if not path.expanduser().exists():
            raise FileNotFoundError(f"No such file or folder: {path}")
    if "frames" in given and not arguments.frames.expanduser().is_dir():
        raise FileNotFoundError(f"--frames must be the folder of the frames. Received: {arguments.frames}")
    if "thresholds" in given and arguments.thresholds[0] > arguments.thresholds[1]:
        raise ValueError(f"--thresholds must be two rising shares. Received: {arguments.thresholds}")

    # These checks come last, since they make folders.
    if arguments.command == "export":
        _check_export(arguments.out)
    elif arguments.command == "audit" and arguments.out.is_file():
        raise ValueError(f"--out must name a folder. Received: {arguments.out}")
    elif arguments.command in ("annotate", "audit"):
        _make_folder("--out", arguments.out.resolve().parent)
    elif "out" in given:
        check_writable("--out", arguments.out, {"demo": ".png", "segment": ".json"}.get(arguments.command, ".keras"))
    if "html" in given:
        check_writable("--html", arguments.html, ".html", ".htm")
    for name in {"overlays", "masks"} & set(given) if arguments.command == "predict" else ():
        _make_folder(f"--{name}", given[name])


def _check_training(arguments: Namespace) -> None:
    if arguments.reject and arguments.validation_split == 0:
        raise ValueError("--reject is calibrated on held-out images, so --validation-split must be above 0.")
    if arguments.out.resolve() == Path(arguments.backbone).resolve():
        raise ValueError(f"--out would replace the backbone. Choose another name. Received: {arguments.out}")


def _check_backbone(arguments: Namespace) -> None:
    if arguments.backbone.endswith(".keras"):
        _check_model(Path(arguments.backbone))
    elif arguments.weights.lower() not in ("imagenet", "none") and not Path(arguments.weights).exists():
        raise FileNotFoundError(f"--weights must be imagenet, none or a file. Received: {arguments.weights}")


def _check_model(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"No such model file: {path}")
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a .keras model file, or is cut short.")


def _check_export(path: Path) -> None:
    if path.suffix not in (".onnx", ".tflite", "") or (path.exists() and path.is_dir() == bool(path.suffix)):
        raise ValueError(f"--out must name a .onnx or .tflite file, or a folder for a SavedModel. Received: {path}")
    _make_folder("--out", path if path.is_dir() else path.resolve().parent)


def check_writable(option: str, path: Path, *suffixes: str) -> None:
    if path.suffix not in suffixes or path.is_dir():
        raise ValueError(f"{option} must name a {' or '.join(suffixes)} file, and not a folder. Received: {path}")
    _make_folder(option, path.resolve().parent)


def _make_folder(option: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write in the folder {folder}: {error.strerror}. Choose another {option}.") from None
