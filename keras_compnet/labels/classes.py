"""The classes that label files declare, whether or not any box has them."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.formats import coco, cvat


def numbered_classes(annotations: Annotations, file: Path) -> Mapping[str, str]:
    """A label file's classes by their numbers. It is empty for the formats that give a class by its name."""
    if annotations.format == "coco":
        return coco.declared_classes(file)
    return annotations.layout.names.get(file.parent, {})


def _allowed(annotations: Annotations, file: Path) -> list[str]:
    if annotations.format == "mot" and annotations.class_names == ["object"]:  # Its rows have no class.
        return annotations.class_names
    if numbered := numbered_classes(annotations, file):
        return list(dict.fromkeys(numbered.values()))
    declared = cvat.declared_classes(file) if annotations.format == "cvat" else []
    return sorted({*declared, *annotations.class_names} - {""})


def allowed_classes(annotations: Annotations) -> Callable[[Path], list[str]]:
    """For a label file, the classes that its boxes may be given: those that it declares, or else all that are in use.

    The function reads each file once.
    """
    return functools.cache(functools.partial(_allowed, annotations))
