"""Refuses wrong paths, options, videos and predictions before Keras is imported, which takes seconds."""

import importlib
import tempfile
import zipfile
from argparse import Namespace
from pathlib import Path
from types import ModuleType

from .arguments import VIDEO_SUFFIXES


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

    if arguments.command == "export" and "threshold" in given and not arguments.detect:
        raise ValueError("--threshold is a score of the detector, so it needs --detect.")
    if arguments.command == "predict":
        _check_prediction(arguments)
    if "apply" in given and (arguments.predictions or arguments.detect):
        raise ValueError("--apply only writes the decisions. Leave out --predictions and --detect, or audit first.")
    if "predictions" in given:
        _without_keras("labels.predictions").read_predictions(arguments.predictions)

    # These checks come last, since they make folders.
    if arguments.command == "export":
        _check_export(arguments.out)
    elif arguments.command == "audit" and arguments.out.is_file():
        raise ValueError(f"--out must name a folder. Received: {arguments.out}")
    elif arguments.command in ("annotate", "audit"):
        _make_folder("--out", arguments.out.resolve().parent)
    elif arguments.command == "predict":
        _check_results(arguments)
    elif "out" in given:
        check_writable("--out", arguments.out, {"demo": ".png", "segment": ".json"}.get(arguments.command, ".keras"))
    if "html" in given:
        check_writable("--html", arguments.html, ".html", ".htm")


def video_of(arguments: Namespace) -> Path | None:
    path, *others = arguments.images
    return path if not others and path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir() else None


def writes_mot(arguments: Namespace) -> bool:
    return arguments.out is not None and arguments.out.suffix == ".txt"


def needs_clip(arguments: Namespace) -> bool:
    return bool(video_of(arguments) or arguments.fps or arguments.overlay_video or writes_mot(arguments))


def needs_detections(arguments: Namespace) -> bool:
    return bool(needs_clip(arguments) or arguments.detect or arguments.predictions or arguments.threshold is not None)


def _without_keras(name: str) -> ModuleType:
    """A module of the library whose imports are relative. Under this name, its package does not import Keras."""
    return importlib.import_module(f"keras_compnet_cli.{name}")


def _check_prediction(arguments: Namespace) -> None:
    video, first = video_of(arguments), arguments.images[0]
    if not video and first.suffix.lower() in VIDEO_SUFFIXES and first.is_file() and not arguments.skip_broken:
        raise ValueError(f"{first} is a video, which must come alone. Pass a detector's file as --predictions.")
    if arguments.crops and needs_detections(arguments):
        raise ValueError("--crops does not go with a video, --threshold, --fps, --overlay-video or a MOT file.")
    if video and (arguments.fps or arguments.frames):
        raise ValueError(f"--fps and --frames go with images, and {video} is a video.")
    if first.suffix.lower() == ".json" and first.is_file():
        with first.open(encoding="utf-8-sig", errors="replace") as stream:
            if stream.read(100).lstrip().startswith("["):
                raise ValueError(f"{first} is a list of results. Pass it as --predictions, after the images or video.")
    if video or arguments.overlay_video:
        files = _without_keras("video.files")
        if video:
            files.Video(video, arguments.skip_broken)


def _check_results(arguments: Namespace) -> None:
    if arguments.out:
        check_writable("--out", arguments.out, ".csv", ".json", ".txt")
        if arguments.format != "table" and arguments.out.suffix != f".{arguments.format}":
            raise ValueError(f"--format {arguments.format} contradicts --out {arguments.out}. Leave --format out.")
    if arguments.overlay_video:
        check_writable("--overlay-video", arguments.overlay_video, ".mp4")
    written = {path.resolve() for path in (arguments.out, arguments.overlay_video) if path}
    if both := [path for path in (*arguments.images, arguments.predictions) if path and path.resolve() in written]:
        raise ValueError(f"{both[0]} is an input, and would be replaced. Choose another name for the output.")
    for name in ("overlays", "masks"):
        if folder := getattr(arguments, name):
            _make_folder(f"--{name}", folder)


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
