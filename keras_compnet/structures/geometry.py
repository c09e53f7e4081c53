"""Boxes as `(..., 4)` rows of left, top, right and bottom, and pictures seen through them.

But for those that take a picture, the functions serve NumPy arrays and a backend's tensors alike.
"""

from collections.abc import Sequence

import numpy as np
from keras import ops
from PIL import Image

from keras_compnet._core.math import namespace
from keras_compnet._core.types import Tensor
from keras_compnet.structures.letterbox import PADDING


def sides(boxes: Tensor) -> Tensor:
    """The width and the height of each box."""
    return namespace(boxes).maximum(boxes[..., 2:] - boxes[..., :2], 0)


def area(boxes: Tensor) -> Tensor:
    lengths = sides(boxes)
    return lengths[..., 0] * lengths[..., 1]


def size(boxes: Tensor) -> Tensor:
    """The side of the square that has a box's area."""
    return namespace(boxes).sqrt(area(boxes))


def mirrored(boxes: np.ndarray, width: int) -> np.ndarray:
    """The boxes in a picture of that width, once it is flipped from left to right."""
    return boxes[..., [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)


def log_aspect(boxes: Tensor) -> Tensor:
    lengths = sides(boxes)
    return namespace(boxes).log(lengths[..., 0] / lengths[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    xp = namespace(first, second)
    corners = [xp.maximum(first[..., :2], second[..., :2]), xp.minimum(first[..., 2:], second[..., 2:])]
    return xp.concatenate(corners, axis=-1)


def hull(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.concatenate([np.minimum(first, second)[:2], np.maximum(first, second)[2:]])


def extent(mask: np.ndarray) -> np.ndarray:
    """The box of a mask that is not empty."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])


def shared_area(first: Tensor, second: Tensor) -> Tensor:
    return area(intersection(first, second))


def iou(first: Tensor, second: Tensor) -> Tensor:
    shared = shared_area(first, second)
    return shared / (area(first) + area(second) - shared + 1e-9)


def _outward(boxes: Tensor) -> Tensor:
    return namespace(boxes).concatenate([-sides(boxes), sides(boxes)], axis=-1)


def grown(boxes: Tensor, shares: Tensor) -> Tensor:
    """Each edge moved outward by its share of the box's width or height."""
    return boxes + _outward(boxes) * shares


def growth(boxes: Tensor, into: Tensor) -> Tensor:
    """The inverse of `grown`."""
    return (into - boxes) / _outward(boxes)


def cut_sides(boxes: Tensor, bounds: Tensor) -> Tensor:
    """Which edges lie at the frame's or beyond it. Some formats end a box at the last pixel's number."""
    edges = [boxes[..., :2] <= 1.01, boxes[..., 2:] >= bounds[..., 2:] - 1.01]
    return namespace(boxes).concatenate(edges, axis=-1)


def whole_pixels(boxes: Tensor) -> Tensor:
    xp = namespace(boxes)
    rounded = xp.concatenate([xp.floor(boxes[..., :2]), xp.ceil(boxes[..., 2:])], axis=-1)
    return rounded.astype(int) if xp is np else ops.cast(rounded, "int32")


def interpolation(cells: int, source: Tensor, target: Tensor, count: int) -> Tensor:
    """`(..., count, cells)` weights that read a line at `count` places. Each span is `(..., 2)`."""
    xp = namespace(source, target)
    steps = (xp.arange(count, dtype="float32") + 0.5) / count
    places = target[..., :1] + steps * (target[..., 1:] - target[..., :1])
    places = (places - source[..., :1]) * (cells / (source[..., 1:] - source[..., :1]))
    # Whole-numbered boxes put places right on an edge, where each runtime would round in its own way.
    inside = xp.logical_and(places >= -1e-4, places <= cells + 1e-4)
    centres = xp.where(inside, xp.clip(places - 0.5, 0, cells - 1), -2.0)
    centres = centres.astype("float32") if xp is np else centres
    return xp.maximum(1 - xp.abs(centres[..., None] - xp.arange(cells, dtype="float32")), 0)


def resampled(maps: Tensor, source: Tensor, target: Tensor, size: Sequence[int]) -> Tensor:
    """`(..., h, w)` maps that span the boxes `source`, read at `size` places of `target`. They are zero outside."""
    xp = namespace(maps, source, target)
    rows = interpolation(maps.shape[-2], source[..., 1::2], target[..., 1::2], size[0])
    columns = interpolation(maps.shape[-1], source[..., 0::2], target[..., 0::2], size[1])
    return xp.matmul(xp.matmul(rows, maps), xp.swapaxes(columns, -1, -2))


def covered(source: Tensor, target: Tensor, size: Sequence[int]) -> Tensor:
    """One at those of `size` places of `target` that lie in `source`."""
    return resampled(namespace(source).ones((1, 1), dtype="float32"), source, target, size)


def _places(boxes: Tensor, target: Tensor, size: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """For each axis, the centres of `size` cells of `target`, where `boxes` run from 0 to 1, and a cell's length."""
    found = []
    for axis, count in zip((1, 0), size, strict=True):
        length = namespace(boxes).maximum(sides(boxes)[..., axis, None], 1e-6)
        cell, steps = sides(target)[..., axis, None] / count, np.arange(count, dtype="float32") + 0.5
        centres = target[..., axis, None] + namespace(cell).multiply(cell, steps)
        found.append(((centres - boxes[..., axis, None]) / length, cell / length))
    return found


def coverage(boxes: Tensor, target: Tensor, size: Sequence[int]) -> Tensor:
    """The share of each of `size` cells of `target` that lies in its box."""
    xp = namespace(boxes, target)
    rows, columns = (
        (xp.clip(at + cell / 2, 0, 1) - xp.clip(at - cell / 2, 0, 1)) / cell
        for at, cell in _places(boxes, target, size)
    )
    return rows[..., :, None] * columns[..., None, :]


def plain_profiles(boxes: Tensor, target: Tensor, size: Sequence[int]) -> list[Tensor]:
    """The row and column profiles, over `target`, of a box's likely object. It fills the middle, not the corners."""
    xp = namespace(boxes, target)
    return [1 - xp.square(xp.square(xp.clip(2 * at - 1, -1, 1))) for at, _ in _places(boxes, target, size)]


def bounds(picture: np.ndarray) -> np.ndarray:
    return np.array([0.0, 0.0, picture.shape[1], picture.shape[0]])


def crop(picture: np.ndarray, box: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """`box` of an image or a mask, stretched to `(height, width)`. Outside, an image is grey and a mask zero."""
    left, top, right, bottom = whole_pixels(box)
    shape = (bottom - top, right - left, *picture.shape[2:])
    window = np.full(shape, PADDING, np.uint8) if picture.ndim == 3 else np.zeros(shape, np.float32)
    inside = picture[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    window[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    exact = tuple(box - (left, top, left, top))
    return np.asarray(Image.fromarray(window).resize((size[1], size[0]), Image.Resampling.BILINEAR, exact))
