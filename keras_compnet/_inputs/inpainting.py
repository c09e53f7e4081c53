"""Inpaints known occluders, so that a backbone sees as little of them as it can."""

from keras import ops

from keras_compnet._core.math import area_matrix, resize_planes, size_of
from keras_compnet._core.types import Tensor
from keras_compnet.structures.letterbox import PADDING, blank_padding


def _push_pull(weighted: Tensor, weights: Tensor) -> Tensor:
    """Push-pull interpolation of `weighted` colours: where `weights` are below one, a coarser scale fills in."""
    size = size_of(weights)
    if size == (1, 1):
        return (weighted + 1e-6 * PADDING) / (weights + 1e-6)
    half = tuple((side + 1) // 2 for side in size)
    coarse, seen = resize_planes(weighted, half, area_matrix), resize_planes(weights, half, area_matrix)
    # One visible pixel of the four is enough to know the colour of a coarser one.
    gain = 1 / ops.maximum(seen, 0.25)
    return weighted + (1 - weights) * resize_planes(_push_pull(gain * coarse, gain * seen), size)


def fill_hidden(images: Tensor, hidden: Tensor) -> Tensor:
    """The images with hidden pixels inpainted from the visible ones around them. A fully hidden image turns grey."""
    planes, visible = ops.transpose(ops.cast(images, "float32"), (0, 3, 1, 2)), 1 - ops.cast(hidden, "float32")[:, None]
    # The colours are rounded, so that uint8 images in a cache give the same features.
    filled = ops.where(visible < 1, ops.round(_push_pull(planes * visible, visible)), planes)
    return ops.transpose(filled, (0, 2, 3, 1))


def backbone_pixels(images: Tensor, hidden: Tensor = None, sizes: Tensor = None) -> Tensor:
    """The images as float32, with their padding blanked and their `hidden` pixels inpainted."""
    images = ops.cast(images, "float32") if sizes is None else blank_padding(images, sizes)
    if hidden is None:
        return images
    images = fill_hidden(images, hidden)
    return images if sizes is None else blank_padding(images, sizes)
