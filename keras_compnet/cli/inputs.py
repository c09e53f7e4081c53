"""The MODEL and DATA arguments."""

import re
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import keras

from keras_compnet import CompNet, data
from keras_compnet._core.types import Backbone, Config
from keras_compnet._inputs.listing import SUFFIXES, visible_children
from keras_compnet.backbones import applications, hub
from keras_compnet.labels.annotations import read_split
from keras_compnet.labels.formats.csv_columns import Columns
from keras_compnet.labels.formats.csv_table import has_only_boxes
from keras_compnet.labels.formats.layouts import FORMATS, inventory
from keras_compnet.labels.formats.sniffing import SETTINGS, kind_of

from .arguments import USUAL_SPLITS

_NOT_A_CLASS = re.compile(
    r"(train|val|test)(ing|id|idation)?\d*|images?(_\d)?|jpegimages|segmentation\w+|obj_\w+", re.I
)


def load_keras_file(path: Path) -> keras.Model:
    try:
        return keras.saving.load_model(path, compile=False)
    except (KeyError, TypeError, ValueError, OSError, zipfile.BadZipFile) as error:
        # Keras puts the model's whole configuration in its message, and the cause last.
        raise ValueError(f"Cannot load the model {path}: {str(error).strip().splitlines()[-1][:300]}") from error


def load_compnet(path: Path) -> CompNet:
    model = load_keras_file(path)
    if not isinstance(model, CompNet) or not model.adapted:
        raise ValueError(f"{path} is not a trained CompNet. Make one with `keras-compnet train`.")
    return model


def split_of(arguments: Namespace) -> str:
    return arguments.split or USUAL_SPLITS[arguments.command]


def load_backbone(arguments: Namespace) -> tuple[Backbone, Config]:
    """The backbone, and its options for `build_compnet`."""
    backbone = arguments.backbone
    if backbone.endswith(".keras"):
        backbone = load_keras_file(Path(backbone))
    elif not hub.is_preset(backbone):
        applications.constructor(backbone)  # A misspelt name is reported before the images are read.
    return backbone, {
        "weights": None if arguments.weights.lower() == "none" else arguments.weights,
        "feature_layers": arguments.feature_layers,
        "preprocessing": None if arguments.preprocessing == "none" else arguments.preprocessing,
    }


def locate_data(path: Path, split: str) -> Path:
    """`path`, or its subfolder `split` if that holds class folders."""
    inner = path / split
    if not inner.is_dir() or holds_boxes(path, split):
        return path
    # "train" is also a vehicle: a folder of that name with photos in it is a class.
    children = [child for child in inner.iterdir() if not child.name.startswith(".")]
    photos = any(child.suffix.lower() in SUFFIXES for child in children)
    return inner if any(child.is_dir() for child in children) and not photos else path


def _holds_classes(folder: Path) -> bool:
    classes = [one for one in visible_children(folder) if one.is_dir() and not _NOT_A_CLASS.fullmatch(one.name)]
    # A single folder of images may hold the frames of the labels beside it. Without labels, it is still a class.
    return sum(any(file.suffix.lower() in SUFFIXES for file in one.iterdir()) for one in classes) > 1


def holds_boxes(path: Path, split: str, columns: Columns | None = None) -> bool:
    """Whether `path` holds labelled boxes. Class folders do not, whatever label files lie beside them."""
    if path.is_dir():
        if any(_holds_classes(folder) for folder in (path, path / split) if folder.is_dir()):
            return False
        return any(files for kind, files in inventory(path).items() if kind in FORMATS)
    if path.suffix.lower() in (".csv", ".tsv"):
        return path.exists() and has_only_boxes(path, columns)
    return path.exists() and kind_of(path) in (*FORMATS, SETTINGS)


def read_labels(path: Path, arguments: Namespace, names: list[str] | None) -> data.Annotations:
    splits, columns = (arguments.split, USUAL_SPLITS[arguments.command]), arguments.columns
    return read_split(path, arguments.frames, *splits, arguments.label_format, names, columns)


def read_frames(path: Path, arguments: Namespace, names: list[str] | None) -> data.Annotations | None:
    """The labelled frames in `path`, or None if it holds crops."""
    # A broken label file must get its own reader's message.
    named = arguments.label_format or path.suffix.lower() in (".json", ".xml", ".yaml", ".yml")
    if named or holds_boxes(path, split_of(arguments), arguments.columns):
        return read_labels(path, arguments, names)
    if arguments.columns and path.is_dir():
        raise ValueError(f"--columns goes with a CSV file, and {path} is none.")
    if arguments.frames:
        raise ValueError(f"--frames goes with an annotation file or folder, and {path} is none.")
    return None


def load_data(
    path: Path,
    annotations: data.Annotations | None,
    columns: Columns | None,
    visible_only: bool | None = None,
    **options: Any,
) -> data.Splits:
    if annotations is None:
        if visible_only:
            raise ValueError(f"--visible-only goes with an annotation file or folder, and {path} is none.")
        return data.from_folder(path, **options) if path.is_dir() else data.from_csv(path, columns=columns, **options)
    # The user listed a table's boxes one by one, so none is left out for its size or grade.
    options |= {"min_size": 1, "grades": range(4)} if annotations.format == "csv" else {}
    splits = data.from_boxes(annotations, visible_only=visible_only, **options)
    if left_out := [f"{count} {reason}" for reason, count in splits.left_out.items() if count]:
        print(f"Boxes left out: {', '.join(left_out)}")
    return splits
