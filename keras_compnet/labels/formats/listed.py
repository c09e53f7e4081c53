"""Boxes as a label file lists them, before their frame has been read."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...structures.frames import UNGRADED, UNTRACKED
from .values import Box


class Brush(NamedTuple):
    """CVAT's mask: run lengths along the rows of a window, starting with background."""

    runs: np.ndarray
    window: tuple[int, int, int, int]  # left, top, width, height


class Parts(NamedTuple):
    """One object that was drawn in several shapes."""

    shapes: Sequence[list[np.ndarray] | Brush]


class Clip(NamedTuple):
    """The numbers of a video's frames, in a file that does not name their images."""

    first: int
    step: int
    length: int | None


# Polygons are rows of x and y, in the units of the boxes. A dict is COCO's run lengths.
Segmentation = list[np.ndarray] | dict | Brush | Parts


class ListedBox(NamedTuple):
    id: str
    label: str
    box: Box
    grade: int = UNGRADED
    ignored: str = ""  # "crowd" or "ignore", if the box is not one object
    place: int = 0  # where a writer finds it in its file
    segmentation: Segmentation | None = None
    truncation: float = math.nan
    track: int = UNTRACKED
    visibility: float = math.nan  # infinite if the file has a value of another kind in its place
    derived: bool = False  # whether it comes from an outline or a rotated box, whose edges a writer cannot move
    score: float | None = None  # a detector's


class ListedFrame(NamedTuple):
    source: Path  # the label file
    names: tuple[str, ...]  # what its image may be called, likeliest first
    boxes: Sequence[ListedBox]
    size: tuple[float, float] | None = None  # the width and height that the file states
    in_shares: bool = False  # boxes are shares of the image's sides, and not pixels
    visible_only: bool = True  # boxes hold what can be seen, and not the whole object
    video: str = ""
    time: int | None = None  # its number in the video
    split: str = ""
    upright: bool = False  # the tool drew on upright photos, whatever size it states
    grades: int = 2  # the number of grades in its format, unless the file shows more; 0 if it has no field for them
    clip: Clip | None = None
    segmented: Sequence[ListedBox] = ()  # its boxes with the masks of `segment_boxes`, on the upright image
    image_id: str = ""  # COCO's, by which a detector's results name it


class Layout(NamedTuple):
    """The label files under a path, and what is needed to read them."""

    format: str
    files: Sequence[Path]
    root: Path  # a copy keeps each file's path below this
    companions: Sequence[Path] = ()  # names of classes, settings and lists, which a copy needs too
    names: Mapping[Path, Mapping[str, str]] = {}  # for each folder, the classes by their numbers
    keypoints: bool = False
    polygons: bool = False  # whether YOLO's files have polygons, so that a row that could be a triangle is one
    columns: Mapping[str, str | None] | None = None
    sizes: Mapping[Path, tuple[float, float]] = {}  # for each of MOT's files, the width and height of its images
    segmented: Sequence[Path] = ()  # files that `segment_boxes` made from these labels


class Change(NamedTuple):
    """What a writer puts into one entry. None leaves a value as it is."""

    grade: int | None = None
    visibility: float | None = None  # for the formats whose tools know it
    hidden_share: float | None = None
    visible_mask: dict | None = None  # this and the next are COCO's run lengths
    amodal_mask: dict | None = None
    label: str | None = None
    box: Box | None = None
    estimated: bool = False  # the audit found these values, and a format that can say so does
    corrected: bool = False  # a person chose these values, so a hidden share that contradicts them is removed
    outdated: bool = False  # the entry's hidden share was estimated for another box, and is removed
    deleted: bool = False
    attributes: Mapping[str, str | float] = {}  # for other tools to show; only COCO and CVAT have a place for them


class Addition(NamedTuple):
    """A box that a writer adds to a frame, in the file's own coordinates."""

    frame: ListedFrame
    label: str
    box: Box
    grade: int | None = None
    track: int = UNTRACKED
    attributes: Mapping[str, str | float] = {}

    @property
    def change(self) -> Change:
        """A writer makes a blank entry, and then gives it these values."""
        return Change(self.grade, label=self.label, box=self.box, attributes=self.attributes)


class Entry(NamedTuple):
    """A labelled image, or a box of one."""

    path: Path
    label: str
    box: Box | None = None
    origin: str = ""  # where the entry was listed, to begin its error messages
    size: tuple[float, float] | None = None  # the width and height of the image that the box was drawn on
