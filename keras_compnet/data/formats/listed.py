"""Boxes as a label file lists them, before their frame has been read."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_compnet._inputs.image_files import Box
from keras_compnet.structures.frames import UNGRADED

Segmentation = list[np.ndarray] | dict  # polygons as rows of x and y, in the units of the boxes; or run lengths
FLAGS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}


class ListedBox(NamedTuple):
    id: str
    label: str
    box: Box
    grade: int = UNGRADED
    ignored: str = ""  # "crowd" or "ignore", if the box is not one object
    place: int = 0  # where a writer finds it in its file
    segmentation: Segmentation | None = None
    truncation: float = math.nan


class ListedFrame(NamedTuple):
    source: Path  # the label file
    names: tuple[str, ...]  # what its image may be called, likeliest first
    boxes: Sequence[ListedBox]
    size: tuple[float, float] | None = None  # the width and height that the file states
    in_shares: bool = False  # boxes are shares of the image's sides, and not pixels
    visible_only: bool = True  # boxes hold what can be seen, and not the whole object


class Entry(NamedTuple):
    """A labelled image, or a box of one."""

    path: Path
    label: str
    box: Box | None = None
    origin: str = ""  # where the entry was listed, to begin its error messages
    size: tuple[float, float] | None = None  # the width and height of the image that the box was drawn on


def read_text(path: Path) -> str:
    """With its own line endings, so that a copy can keep them."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None


def rows_of(path: Path) -> list[tuple[int, list[str]]]:
    """Each line that is not blank: its index and its words."""
    return [(place, line.split()) for place, line in enumerate(read_text(path).splitlines()) if line.strip()]


def numbers(values: Sequence, what: str, origin: str) -> list[float]:
    try:
        found = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        found = [math.nan]
    if not all(abs(value) < 1e9 for value in found):
        raise ValueError(f"{origin}: {what} must be finite numbers, with decimal points. Received: {str(values)[:100]}")
    return found


def corners(values: Sequence, origin: str) -> Box:
    left, top, right, bottom = numbers(values, "a box's edges", origin)
    if right < left or bottom < top:
        raise ValueError(f"{origin}: a box has a negative width or height. Received: {(left, top, right, bottom)}")
    return left, top, right, bottom


def stated_size(width: object, height: object, origin: str) -> tuple[float, float] | None:
    """Some tools write zeros when they have not looked."""
    sides = numbers([width or 0, height or 0], "the image's width and height", origin)
    return (sides[0], sides[1]) if min(sides) > 0 else None


def flag(value: object, name: str, origin: str) -> int:
    """1, 0, or `UNGRADED` if there is no value."""
    text = "" if value is None else str(value).strip().lower()
    if text not in (*FLAGS, "", "unspecified"):
        raise ValueError(f"{origin}: `{name}` must be 0, 1, true or false. Received: {name}={str(value)[:40]!r}")
    return FLAGS.get(text, UNGRADED)
