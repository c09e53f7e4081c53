"""Decodes a listed frame, and brings its boxes to the pixels of the upright image."""

import warnings
from pathlib import Path

import numpy as np

from keras_compnet._inputs.image_files import decode_oriented
from keras_compnet.data.formats.listed import ListedFrame
from keras_compnet.structures.frames import Frame


def load_frame(listed: ListedFrame, path: Path) -> Frame:
    with path.open("rb") as stream:
        image, orientation = decode_oriented(stream, str(path))
    size = np.array(image.shape[1::-1], float)
    boxes = np.array([one.box for one in listed.boxes], float).reshape(-1, 4)
    if listed.in_shares:
        boxes = boxes * np.tile(size, 2)
    elif listed.size is not None and len(boxes) and listed.size != tuple(size):
        boxes = _from_stated_size(boxes, np.array(listed.size), size, orientation, f"{listed.source}: {path.name}")
    return Frame(
        path,
        image,
        # Formats that store a width or a share then give the same edges as those that store corners.
        boxes.round(2),
        [one.label for one in listed.boxes],
        [one.id for one in listed.boxes],
        np.array([one.grade for one in listed.boxes], int),
        np.array([bool(one.ignored) for one in listed.boxes], bool),
    )


def _same_aspect(stated: np.ndarray, size: np.ndarray) -> bool:
    return abs(np.log(stated[0] / stated[1] * size[1] / size[0])) <= 1.5 / min(*stated, *size)


def _from_stated_size(
    boxes: np.ndarray, stated: np.ndarray, size: np.ndarray, orientation: int, origin: str
) -> np.ndarray:
    shares, turned = boxes / np.tile(stated, 2), orientation in (5, 6, 7, 8) and not _same_aspect(stated, size)
    if not _same_aspect(stated, size[::-1] if turned else size):
        raise ValueError(
            f"{origin} is said to be {stated[0]:g}x{stated[1]:g}, but is {size[0]:g}x{size[1]:g}. It was cropped or "
            "turned after it was labelled; use the original, or correct the size and the boxes. If those columns of a "
            'table are not the image\'s size, pass `columns={"width": None}` or --columns width=.'
        )
    if turned:
        # The tool ignored the photo's orientation, and drew on it as it is stored.
        shares = shares[:, [1, 0, 3, 2]]
        if orientation in (6, 7):
            shares[:, [0, 2]] = 1 - shares[:, [2, 0]]
        if orientation in (7, 8):
            shares[:, [1, 3]] = 1 - shares[:, [3, 1]]
    if sorted(stated) != sorted(size):
        # Without the file's name, so that Python shows it once.
        warnings.warn("Some images are not of the size that their labels state. Their boxes are scaled.", stacklevel=1)
    return shares * np.tile(size, 2)
