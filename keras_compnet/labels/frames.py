"""Decodes a listed frame, and brings its boxes and masks to the pixels of the upright image."""

import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_compnet._inputs.image_files import decode_oriented
from keras_compnet.labels.formats import segmentations
from keras_compnet.labels.formats.listed import ListedFrame, Segmentation
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.frames import Frame

_TRANSPOSED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_INVERSE = {6: 8, 8: 6}  # the orientations that are not their own inverse


class Placement(NamedTuple):
    """The mapping between a label file's coordinates and the pixels of the upright image."""

    units: np.ndarray  # the image's width and height in the file's coordinates
    size: np.ndarray  # the upright image's width and height, in pixels
    turn: int = 1  # the EXIF orientation that must still be applied to the file's coordinates

    def upright(self, boxes: np.ndarray) -> np.ndarray:
        return _turned(boxes / np.tile(self.units, 2), self.turn) * np.tile(self.size, 2)

    def stored(self, boxes: np.ndarray) -> np.ndarray:
        return _turned(boxes / np.tile(self.size, 2), _INVERSE.get(self.turn, self.turn)) * np.tile(self.units, 2)

    def stored_mask(self, mask: np.ndarray) -> np.ndarray:
        mask, shape = _turned_mask(mask, _INVERSE.get(self.turn, self.turn)), self.units[::-1].astype(int).tolist()
        return mask if list(mask.shape) == shape else letterbox.resize(mask, shape) > 0.5


def _boxes(listed: ListedFrame) -> np.ndarray:
    return np.array([one.box for one in listed.boxes], float).reshape(-1, 4)


def share_within(listed: ListedFrame, size: np.ndarray) -> float:
    """The smallest share of any box's area that lies within an image of this width and height."""
    boxes = _boxes(listed)
    return float(
        np.min((geometry.shared_area(boxes, np.r_[0, 0, size]) + 1e-6) / (geometry.area(boxes) + 1e-6), initial=1)
    )


def decode_placed(listed: ListedFrame, path: Path) -> tuple[np.ndarray, Placement]:
    with path.open("rb") as stream:
        image, orientation = decode_oriented(stream, str(path))
    size = np.array(image.shape[1::-1], float)
    if listed.in_shares or listed.size is None or listed.size == tuple(size):
        return image, Placement(np.ones(2) if listed.in_shares else size, size)
    stated = np.array(listed.size)
    try:
        turned = _is_turned(stated, size, orientation, f"{listed.source}: {path.name}")
    except ValueError:
        if listed.boxes:
            raise
        return image, Placement(size, size)  # A wrong size does no harm to a frame without boxes.
    if not turned:
        return image, Placement(stated, size)
    # Some tools state the size of the photo as it is stored, but draw on it upright.
    gain = share_within(listed, stated[::-1]) - share_within(listed, stated)
    upright = gain > 0.05 or (listed.upright and gain > -0.05)
    return image, Placement(stated[::-1], size) if upright else Placement(stated, size, orientation)


def _segmented(listed: ListedFrame, boxes: np.ndarray, size: np.ndarray) -> dict[int, tuple[Segmentation, Placement]]:
    """The masks that `segment_boxes` drew, by the row of the box in `boxes` that has the same edges."""
    masks: dict[int, tuple[Segmentation, Placement]] = {}
    for one in listed.segmented:
        if not len(rows := np.flatnonzero(np.abs(boxes - one.box).max(axis=1) < 0.05)):
            # The message names no file, so that Python shows it only once.
            warnings.warn(
                "Some masks that `segment` drew are of boxes that the labels no longer have, and are left out. If you "
                "have edited its file, pass that file as the labels.",
                stacklevel=1,
            )
        masks |= {row: (one.segmentation, Placement(size, size)) for row in rows.tolist() if one.segmentation}
    return masks


def load_frame(listed: ListedFrame, path: Path) -> Frame:
    image, placement = decode_placed(listed, path)
    boxes, origin = placement.upright(_boxes(listed)), f"{listed.source}: {path.name}"
    masks = _segmented(listed, boxes, placement.size) | {
        row: (one.segmentation, placement) for row, one in enumerate(listed.boxes) if one.segmentation
    }
    return Frame(
        path,
        image,
        # Rounding gives formats that store a width or a share the same edges as those that store corners.
        boxes.round(2),
        [one.label for one in listed.boxes],
        [one.id for one in listed.boxes],
        np.array([one.grade for one in listed.boxes], int),
        np.array([bool(one.ignored) for one in listed.boxes], bool),
        {
            row: functools.partial(_mask, mask, place, f"{origin}, box {listed.boxes[row].id}")
            for row, (mask, place) in masks.items()
        },
        np.array([one.truncation for one in listed.boxes]),
        np.array([one.track for one in listed.boxes], int),
    )


def _same_aspect(stated: np.ndarray, size: np.ndarray) -> bool:
    return abs(np.log(stated[0] / stated[1] * size[1] / size[0])) <= 1.5 / min(*stated, *size)


def _is_turned(stated: np.ndarray, size: np.ndarray, orientation: int, origin: str) -> bool:
    """Whether the tool ignored the photo's orientation, and drew on it as it is stored."""
    turned = orientation in _TRANSPOSED and not _same_aspect(stated, size)
    if not _same_aspect(stated, size[::-1] if turned else size):
        raise ValueError(
            f"{origin} is said to be {stated[0]:g}x{stated[1]:g}, but is {size[0]:g}x{size[1]:g}. It was cropped or "
            "turned after it was labelled; use the original, or correct the size and the boxes. If those columns of a "
            'table are not the image\'s size, pass `columns={"width": None}` or --columns width=.'
        )
    if sorted(stated) != sorted(size):
        # The message names no file, so that Python shows it only once.
        warnings.warn("Some images are not of the size that their labels state. Their boxes are scaled.", stacklevel=1)
    return turned


def _turned(shares: np.ndarray, turn: int) -> np.ndarray:
    shares = shares[:, [1, 0, 3, 2]] if turn in _TRANSPOSED else shares
    if turn in (6, 7):
        shares[:, [0, 2]] = 1 - shares[:, [2, 0]]
    if turn in (7, 8):
        shares[:, [1, 3]] = 1 - shares[:, [3, 1]]
    return shares


def _turned_mask(mask: np.ndarray, turn: int) -> np.ndarray:
    return mask.T[:: -1 if turn in (7, 8) else 1, :: -1 if turn in (6, 7) else 1] if turn in _TRANSPOSED else mask


def _mask(segmentation: Segmentation, placement: Placement, origin: str) -> np.ndarray:
    units, size, turn = placement
    try:
        mask = segmentations.decoded(segmentation, units, size[::-1] if turn in _TRANSPOSED else size)
    except ValueError as error:
        raise ValueError(f"{origin}: the mask is broken: {error}.") from None
    mask = _turned_mask(mask, turn)
    if not _same_aspect(np.array(mask.shape[::-1]), size):
        shape = "x".join(map(str, mask.shape[::-1]))
        raise ValueError(f"{origin}: the mask is {shape}, but the image is {size[0]:g}x{size[1]:g}.")
    return mask if mask.shape[::-1] == tuple(size) else letterbox.resize(mask, size[::-1].astype(int).tolist()) > 0.5
