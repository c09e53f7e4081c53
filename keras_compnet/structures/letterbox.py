"""Crops of any shape: padding them into batches, and laying their features on `α`'s grid."""

from collections.abc import Sequence

import numpy as np
from keras import ops
from PIL import Image

from keras_compnet._core.types import Tensor

PADDING = 128


def as_uint8(images: np.ndarray) -> np.ndarray:
    return images if images.dtype == np.uint8 else np.clip(np.rint(images), 0, 255).astype(np.uint8)


def resize(picture: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Pillow's antialiased bilinear filter. An image comes back as uint8, and a mask as float32 in 0..1."""
    source = Image.fromarray(as_uint8(picture) if picture.ndim == 3 else picture.astype("float32"))
    resized = np.array(source.resize((size[1], size[0]), Image.Resampling.BILINEAR))
    return resized if picture.ndim == 3 else resized.clip(0, 1)


def resize_matrix(source: int, target: int) -> np.ndarray:
    """`(target, source)` weights of that filter."""
    return resize(np.eye(source), (target, source))


def fitted_size(shape: Sequence[int], image_size: Sequence[int]) -> tuple[int, int]:
    """The largest `(height, width)` within `image_size` that has the aspect ratio of `shape`."""
    scale = min(image_size[0] / shape[0], image_size[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def pad(picture: np.ndarray, image_size: Sequence[int]) -> np.ndarray:
    """An image on grey, or a mask on zeros, in the top left corner of the image."""
    padded = np.full((*image_size[:2], *picture.shape[2:]), PADDING if picture.ndim == 3 else 0, picture.dtype)
    padded[: picture.shape[0], : picture.shape[1]] = picture
    return padded


def blank_padding(images: Tensor, sizes: Tensor) -> Tensor:
    """Give all padding one colour: a backbone sees past the edge of the crop."""
    sizes = ops.cast(sizes, "int32")
    rows, columns = (ops.arange(images.shape[axis + 1], dtype="int32") < sizes[:, axis, None] for axis in (0, 1))
    inside = ops.logical_and(rows[:, :, None, None], columns[:, None, :, None])
    return ops.where(inside, ops.cast(images, "float32"), float(PADDING))


def extents_of(sizes: Tensor, image_size: Sequence[int]) -> Tensor:
    """The share of the image's height and width that each crop fills."""
    return ops.divide(ops.cast(sizes, "float32"), np.array(image_size[:2], "float32"))


def interpolation(centres: Tensor, last: Tensor, cells: int) -> Tensor:
    """Weights that read a line of `cells` at `centres`, none of them beyond cell `last`."""
    centres = ops.maximum(ops.minimum(centres, last), 0)
    return ops.relu(1 - ops.abs(centres[..., None] - ops.arange(cells, dtype="float32")))


def _stretching(extents: Tensor, cells: int) -> Tensor:
    """`(B, cells, cells)`. Cells that are all padding get no weight."""
    extents = extents[:, None]
    return interpolation((ops.arange(cells, dtype="float32") + 0.5) * extents - 0.5, cells * extents - 1, cells)


def align(grids: Tensor, extents: Tensor) -> Tensor:
    """Stretch the part of each `(B, H, W, D)` grid that its crop fills over the whole grid."""
    grids = ops.cast(grids, "float32")
    grids = ops.einsum("bih,bhwd->biwd", _stretching(extents[:, 0], grids.shape[1]), grids)
    return ops.einsum("bjw,biwd->bijd", _stretching(extents[:, 1], grids.shape[2]), grids)


def stretch(pictures: Tensor, sizes: Tensor) -> Tensor:
    """`align` for pictures whose crops have these `sizes` in pixels, or None if they have no padding."""
    return ops.cast(pictures, "float32") if sizes is None else align(pictures, extents_of(sizes, pictures.shape[1:]))


def unstretch(maps: Tensor, sizes: Tensor) -> Tensor:
    """The inverse of `stretch`, for `(B, H, W)` maps."""
    return maps if sizes is None else align(maps[..., None], 1 / extents_of(sizes, maps.shape[1:]))[..., 0]
