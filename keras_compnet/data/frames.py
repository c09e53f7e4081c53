"""Decodes a listed frame, and brings its boxes and masks to the pixels of the upright image."""

import functools
import warnings
from pathlib import Path

import numpy as np

from keras_compnet._inputs.image_files import decode_oriented
from keras_compnet.data.formats import segmentations
from keras_compnet.data.formats.listed import ListedFrame, Segmentation
from keras_compnet.structures import letterbox
from keras_compnet.structures.frames import Frame

_TURNING = (5, 6, 7, 8)


def load_frame(listed: ListedFrame, path: Path) -> Frame:
    with path.open("rb") as stream:
        image, orientation = decode_oriented(stream, str(path))
    size, origin = np.array(image.shape[1::-1], float), f"{listed.source}: {path.name}"
    boxes = np.array([one.box for one in listed.boxes], float).reshape(-1, 4)
    # What the labels' coordinates run to, and the orientation that they have yet to be given.
    units, turn = size, 1
    if listed.in_shares:
        units, boxes = np.ones(2), boxes * np.tile(size, 2)
    elif listed.size is not None and len(boxes) and listed.size != tuple(size):
        units = np.array(listed.size)
        turn = orientation if _is_turned(units, size, orientation, origin) else 1
        boxes = _upright(boxes / np.tile(units, 2), turn) * np.tile(size, 2)
    return Frame(
        path,
        image,
        # Formats that store a width or a share then give the same edges as those that store corners.
        boxes.round(2),
        [one.label for one in listed.boxes],
        [one.id for one in listed.boxes],
        np.array([one.grade for one in listed.boxes], int),
        np.array([bool(one.ignored) for one in listed.boxes], bool),
        {
            row: functools.partial(_mask, one.segmentation, units, size, turn, f"{origin}, box {one.id}")
            for row, one in enumerate(listed.boxes)
            if one.segmentation
        },
        np.array([one.truncation for one in listed.boxes]),
    )


def _same_aspect(stated: np.ndarray, size: np.ndarray) -> bool:
    return abs(np.log(stated[0] / stated[1] * size[1] / size[0])) <= 1.5 / min(*stated, *size)


def _is_turned(stated: np.ndarray, size: np.ndarray, orientation: int, origin: str) -> bool:
    """Whether the tool ignored the photo's orientation, and drew on it as it is stored."""
    turned = orientation in _TURNING and not _same_aspect(stated, size)
    if not _same_aspect(stated, size[::-1] if turned else size):
        raise ValueError(
            f"{origin} is said to be {stated[0]:g}x{stated[1]:g}, but is {size[0]:g}x{size[1]:g}. It was cropped or "
            "turned after it was labelled; use the original, or correct the size and the boxes. If those columns of a "
            'table are not the image\'s size, pass `columns={"width": None}` or --columns width=.'
        )
    if sorted(stated) != sorted(size):
        # Without the file's name, so that Python shows it once.
        warnings.warn("Some images are not of the size that their labels state. Their boxes are scaled.", stacklevel=1)
    return turned


def _upright(shares: np.ndarray, turn: int) -> np.ndarray:
    shares = shares[:, [1, 0, 3, 2]] if turn in _TURNING else shares
    if turn in (6, 7):
        shares[:, [0, 2]] = 1 - shares[:, [2, 0]]
    if turn in (7, 8):
        shares[:, [1, 3]] = 1 - shares[:, [3, 1]]
    return shares


def _mask(segmentation: Segmentation, units: np.ndarray, size: np.ndarray, turn: int, origin: str) -> np.ndarray:
    try:
        mask = segmentations.decoded(segmentation, units, size[::-1] if turn in _TURNING else size)
    except ValueError as error:
        raise ValueError(f"{origin}: the mask is broken: {error}.") from None
    if turn in _TURNING:
        mask = mask.T[:: -1 if turn in (7, 8) else 1, :: -1 if turn in (6, 7) else 1]
    if not _same_aspect(np.array(mask.shape[::-1]), size):
        shape = "x".join(map(str, mask.shape[::-1]))
        raise ValueError(f"{origin}: the mask is {shape}, but the image is {size[0]:g}x{size[1]:g}.")
    return mask if mask.shape[::-1] == tuple(size) else letterbox.resize(mask, size[::-1].astype(int).tolist()) > 0.5
