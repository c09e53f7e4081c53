"""Boxes as `(..., 4)` arrays of left, top, right and bottom, and pictures seen through them."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image

from keras_compnet._inputs.framing import PADDING

OUTWARD = np.array([-1.0, -1.0, 1.0, 1.0])


def sides(boxes: np.ndarray) -> np.ndarray:
    """Width and height."""
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0)


def area(boxes: np.ndarray) -> np.ndarray:
    return sides(boxes).prod(axis=-1)


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    corners = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate(corners, axis=-1)


def bounds(picture: np.ndarray) -> np.ndarray:
    return np.array([0.0, 0.0, picture.shape[1], picture.shape[0]])


def whole_pixels(box: np.ndarray) -> np.ndarray:
    return np.concatenate([np.floor(box[:2]), np.ceil(box[2:])]).astype(int)


def grown(boxes: np.ndarray, shares: np.ndarray | float) -> np.ndarray:
    """Each edge moved outward by its share of the box's width or height."""
    return boxes + OUTWARD * shares * np.tile(sides(boxes), 2)


def growth(boxes: np.ndarray, into: np.ndarray) -> np.ndarray:
    """The inverse of `grown`."""
    return OUTWARD * (into - boxes) / np.tile(sides(boxes), 2)


def view(picture: np.ndarray, box: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """`box` of an image or a mask, stretched to `(height, width)`. Outside, an image is grey and a mask zero."""
    left, top, right, bottom = whole_pixels(box)
    shape, is_image = (bottom - top, right - left, *picture.shape[2:]), picture.ndim == 3
    window = np.full(shape, PADDING, np.uint8) if is_image else np.zeros(shape, np.float32)
    inside = picture[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    window[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    exact = tuple(box - (left, top, left, top))
    return np.asarray(Image.fromarray(window).resize((size[1], size[0]), Image.Resampling.BILINEAR, exact))


@functools.lru_cache(64)
def _reading(cells: int, start: float, stop: float, first: float, last: float, count: int) -> np.ndarray:
    """`(count, cells)` weights that read a line from `start` to `stop` at `count` places from `first` to `last`."""
    places = (first + (np.arange(count) + 0.5) * (last - first) / count - start) * cells / (stop - start)
    weights = np.maximum(0, 1 - np.abs(np.clip(places - 0.5, 0, cells - 1)[:, None] - np.arange(cells)))
    return (weights * ((places >= 0) & (places <= cells))[:, None]).astype("float32")


def moved(values: np.ndarray, source: np.ndarray, target: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """A map that spans the box `source`, read at `(height, width)` places of `target`. It is zero outside."""
    rows = _reading(values.shape[0], source[1], source[3], target[1], target[3], size[0])
    columns = _reading(values.shape[1], source[0], source[2], target[0], target[2], size[1])
    return rows @ values.astype("float32") @ columns.T


def shared_areas(boxes: np.ndarray) -> np.ndarray:
    """`(N, N)`, with zeros on the diagonal."""
    return area(intersection(boxes[:, None], boxes)) * (1 - np.eye(len(boxes)))


def cut_sides(boxes: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Which edges lie at the frame's or beyond it. Some formats end a box at the last pixel's number."""
    return OUTWARD * (boxes - bounds(frame)) >= -1.01


def log_aspect(boxes: np.ndarray) -> np.ndarray:
    return -np.diff(np.log(sides(boxes)))[..., 0]


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = area(intersection(first, second))
    return shared / (area(first) + area(second) - shared)
