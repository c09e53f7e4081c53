"""The commands and their options. Imports only the standard library."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .version import __version__

MAX_IMAGE_SIZE = 2048
USUAL_SPLITS = {
    "train": "train",
    "segment": "train",
    "predict": "test",
    "evaluate": "test",
    "annotate": "all",
    "audit": "all",
}
VIDEO_SUFFIXES = ".mp4 .mov .m4v .avi .mkv .webm .mpg .mpeg .ts .mts .m2ts .wmv .flv .3gp .ogv .h264 .hevc".split()
_BOXES = "COCO, VOC, YOLO, KITTI, MOT or CVAT labels, or a CSV file"
# These are the keys of `layouts.FORMATS`, which cannot be imported without Keras.
_FORMATS = ["coco", "voc", "yolo", "kitti", "mot", "cvat", "csv"]


class _Parser(argparse.ArgumentParser):
    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if options.get("default") not in (None, argparse.SUPPRESS):
            options["help"] = f"{options.get('help', '')} (default: %(default)s)".lstrip()
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _integer(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return integer


def _fraction(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of at least 0 and below 1, such as 0.05, not {text!r}")


def _rate(text: str) -> float:
    if not _fraction(text):
        raise argparse.ArgumentTypeError("must be above 0; leave the option out to reject nothing")
    return float(text)


def _frame_rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= float(text) <= 1000:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number from 0.001 to 1000, such as 29.97, not {text!r}")


class _Columns(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: Any = None) -> None:
        if wrong := [text for text in values if "=" not in text]:
            raise argparse.ArgumentError(self, f"takes ROLE=HEADER, such as label=Species, not {wrong[0]!r}")
        pairs = (text.split("=", 1) for text in values)
        namespace.columns = (namespace.columns or {}) | {role: header or None for role, header in pairs}


def _backbone(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--backbone", default="ResNet50", help="a Keras Applications name, a KerasHub preset or a .keras file")
    add("--weights", default="imagenet", help="imagenet, none or a weights file")
    add("--feature-layers", nargs="+", metavar="LAYER", help="backbone layers to read (default: strides 16 and 32)")
    scalings = ["auto", "caffe", "tf", "torch", "none"]
    add("--preprocessing", choices=scalings, default="auto", help="the input scaling that the backbone expects")


def _train(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", type=Path, metavar="DATA", help=f"a folder of class folders, one that holds train/, {_BOXES}")
    add("--classes", nargs="+", metavar="NAME", help="the classes, in order; boxes of others are left out")
    add("--out", type=Path, default="model.keras", metavar="FILE", help="the model to write")
    _backbone(command)
    add(
        "--image-size",
        type=_integer(16, MAX_IMAGE_SIZE),
        metavar="PIXELS",
        help="side of the square that images are resized to (default: the backbone's own, or 224)",
    )
    add("--recipe", choices=["default", "paper"], default="default", help="the model's settings")
    add("--epochs", type=_integer(0), default=3, metavar="N", help="0 stops after adapting")
    add("--batch-size", type=_integer(1), default=32, metavar="N", help="images a step")
    add(
        "--validation-split",
        type=_fraction,
        metavar="SHARE",
        help="share of each class to hold out (default: 0, or 0.2 with --reject)",
    )
    add(
        "--reject",
        type=_rate,
        metavar="RATE",
        help="flag unknown objects, at the cost of this share of the validation images",
    )
    add("--detector", action="store_true", help="also learn to detect the objects; this needs labelled frames")
    add("--restart", action="store_true", help="ignore the checkpoint of an interrupted run")


def _predict(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("images", type=Path, nargs="+", metavar="IMAGES", help=f"a video, image files, folders to search, {_BOXES}")
    add("--out", type=Path, metavar="FILE", help="a .csv, .json or MOT .txt file (default: NAME.csv for a video)")
    add("--overlay-video", type=Path, metavar="FILE", help="write the clip with its objects drawn in, as an .mp4 file")
    add("--overlays", type=Path, metavar="FOLDER", help="write each image's occlusion map there, as a PNG")
    add("--masks", type=Path, metavar="FOLDER", help="write each box's visible and hidden part there, as a PNG")
    add("--threshold", type=_fraction, metavar="SCORE", help="the lowest score (default: 0.5, or all of --predictions)")
    add("--fps", type=_frame_rate, metavar="RATE", help="take the images as a clip at this rate, and track the objects")
    add = command.add_mutually_exclusive_group().add_argument
    add("--crops", action="store_true", help="take each image as one object, even if label files lie beside it")
    add("--detect", action="store_true", help="detect the objects, even if label files lie beside the images")
    add("--predictions", type=Path, metavar="PATH", help="another detector's boxes: COCO results, YOLO or MOT text")


def _evaluate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", type=Path, metavar="DATA", help=f"a folder of class folders, one that holds test/, {_BOXES}")
    add("--html", type=Path, metavar="FILE", help="also write a self-contained HTML report")
    add("--max-images", type=_integer(1), metavar="N", help="evaluate at most this many images (default: all)")
    baseline = "labelled training frames, to learn the baseline detector from"
    add(
        "--baseline-from",
        type=Path,
        metavar="LABELS",
        help=f"{baseline} (default: the train split of DATA, if it has one)",
    )


def _review_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    doubtful = "the number of boxes on the page (default: by the estimated number of errors)"
    add("--doubtful", type=_integer(1, 10_000), metavar="N", help=doubtful)
    add("--keep-graded", action=argparse.BooleanOptionalAction, default=True, help="fill in only the ungraded boxes")


def _audit(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", type=Path, metavar="LABELS", help=_BOXES)
    add("--out", type=Path, required=True, metavar="FOLDER", help="for boxes.csv, review.html and a copy of the labels")
    applying = "add the decisions that the page saved to those in FOLDER/corrected; may be repeated"
    add("--apply", type=Path, action="append", metavar="FILE", help=applying)
    add(
        "--no-masks",
        dest="masks",
        action="store_false",
        help="skip masks and hidden shares, which take most of the time",
    )
    add("--classes", nargs="+", metavar="NAME", help="names for YOLO's class numbers, where no file gives them")
    counting = "the lowest score that counts towards the recall (default: 0.5, or all of --predictions)"
    add("--threshold", type=_fraction, metavar="SCORE", help=counting)
    add = command.add_mutually_exclusive_group().add_argument
    searching = "a detector's boxes, to find missing ones and to measure its recall: COCO results, YOLO or MOT text"
    add("--predictions", type=Path, metavar="PATH", help=searching)
    add("--detect", action="store_true", help="do so with a detector that learns from the other half of the labels")
    _review_options(command)
    _backbone(command)


def _annotate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", type=Path, metavar="LABELS", help=_BOXES)
    add("--out", type=Path, required=True, metavar="PATH", help="the copy of the label file or folder, or a .csv file")
    add("--html", type=Path, metavar="FILE", help="the page of doubtful boxes (default: beside --out)")
    _review_options(command)
    borders = "hidden shares that begin grades 1 and 2 (default: fitted to the graded boxes)"
    add("--thresholds", type=_fraction, nargs=2, metavar="SHARE", help=borders)


def _segment(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("data", type=Path, metavar="LABELS", help=_BOXES)
    add("--out", type=Path, required=True, metavar="FILE", help="the COCO .json file to write, which train reads")
    add("--model", dest="sam", default="facebook/sam-vit-base", metavar="NAME", help="a SAM checkpoint, or its folder")
    add("--classes", nargs="+", metavar="NAME", help="names for YOLO's class numbers, where no file gives them")


def _export(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--out", type=Path, required=True, metavar="PATH", help="a .onnx or .tflite file, or a folder for a SavedModel")
    add("--occlusion-map", action="store_true", help="add the output occlusion")
    add("--unknown-score", action="store_true", help="add the output unknown_score and, after --reject, rejected")
    add("--known-masks", action="store_true", help="add the input hidden, a mask of known occlusion")
    add("--boxes", action="store_true", help="take a frame of any size and its boxes, and explain each box")
    add("--detect", action="store_true", help="take a frame of any size, and give its detections")
    add("--threshold", type=_fraction, metavar="SCORE", help="the lowest score that --detect keeps (default: 0.5)")


def _demo(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--out", type=Path, default="demo.png", metavar="FILE", help="the picture to write")
    add("--train-images", type=_integer(24), default=1200, metavar="N")
    add("--test-images", type=_integer(6), default=120, metavar="N")
    add("--image-size", type=_integer(32, 256), default=64, metavar="PIXELS")
    add("--epochs", type=_integer(1), default=6, metavar="N", help="of the backbone")


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="keras-compnet", description="Classify partly hidden objects, and find what hides them.")
    root.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, declare, summary in [
        ("train", _train, "Train a model on labelled photos. An interrupted run resumes."),
        ("predict", _predict, "Classify or detect objects in images or a video, and measure how much is hidden."),
        ("evaluate", _evaluate, "Measure accuracy on clean and on artificially occluded images."),
        (
            "audit",
            _audit,
            "Fill in occlusion and find mistakes in labels, without a model. An interrupted run resumes.",
        ),
        ("annotate", _annotate, "Write each box's occlusion into a copy of its labels, and show the doubtful ones."),
        ("segment", _segment, "Give each box a mask by Segment Anything, to train on. An interrupted run resumes."),
        ("export", _export, "Write a model for ONNX Runtime, LiteRT or TensorFlow Serving."),
        ("demo", _demo, "Train on drawn objects and compare with a pooled head. Downloads nothing."),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        add = command.add_argument
        if name in ("predict", "evaluate", "annotate", "export"):
            add("model", type=Path, metavar="MODEL", help="a .keras file written by train")
        declare(command)
        if name in ("predict", "evaluate"):
            add("--format", choices=["table", "csv", "json"], default="table")
        if name in ("train", "evaluate"):
            add("--occluders", type=Path, nargs="+", metavar="PATH", help="your textures and transparent cut-outs")
        if name not in ("evaluate", "demo"):
            usual = "by the format" if name in ("train", "segment", "audit") else "as in training"
            kind = f"whether boxes hold only the visible part, as a detector's do (default: {usual})"
            add("--visible-only", action=argparse.BooleanOptionalAction, help=kind)
        if name in ("train", "evaluate", "demo", "audit"):
            add("--seed", type=_integer(0), default=0, metavar="N")
        if name in USUAL_SPLITS:
            usual = f"of labelled frames that have splits (default: {USUAL_SPLITS[name]})"
            add("--split", choices=["train", "valid", "test", "all"], help=usual)
            also = [] if name in ("predict", "evaluate") else ["--format"]
            add("--label-format", *also, choices=_FORMATS, help="if the labels do not show it, or are of several")
            add("--frames", type=Path, metavar="FOLDER", help="the labelled images, if they are not in the usual place")
            add("--columns", action=_Columns, nargs="+", metavar="ROLE=HEADER", help="what a CSV file's columns hold")
            add("--skip-broken", action="store_true", help="name unreadable images and go on without them")
        add("--quiet", action="store_true", help="show no progress bars")
        add("--traceback", action="store_true", help="show Python's traceback for an error")
    return root
