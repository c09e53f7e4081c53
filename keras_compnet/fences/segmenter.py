"""A small U-Net that tells, for each pixel, how much of it a fence covers."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.layers.base import UNet

# scripts/train_fence_finder.py makes this file.
WEIGHTS_FILE = Path(__file__).with_name("segmenter.npz")
# Space-to-depth makes channels of blocks of this side, as wide products are fast. Image sides must divide by STRIDE.
_BLOCK, STRIDE = 4, 16
_PIXELS, _STEM, _FINE, _COARSE = _BLOCK**2, 24, 32, 48
# The opponent colour axes are brightness, red against blue, and green against both.
_COLOUR_AXES = np.array([[1 / 3, 1 / 3, 1 / 3], [0.7, 0, -0.7], [-0.5, 1, -0.5]]) / 48
_TO_PLANES = [np.kron(np.eye(_PIXELS), axis[:, None]).astype("float32") for axis in _COLOUR_AXES]
_DETAILS = [(matrix - matrix.mean(axis=1, keepdims=True)) for matrix in _TO_PLANES]
_TINTS = np.hstack([matrix.mean(axis=1, keepdims=True) for matrix in _TO_PLANES])
MEANS = _FINE + 3 * _COARSE
# Each layer has this many kernel taps, input channels and output channels.
_LAYERS = {
    "detail": (1, 3 * _PIXELS, _STEM),
    "tint": (1, 4, _STEM),
    "fine": (9, _STEM, _FINE),
    "middle": (9, _FINE, _COARSE),
    "coarse": (9, _COARSE, _COARSE),
    "context": (9, _COARSE, _COARSE),
    "gist": (1, _COARSE, _COARSE),
    "middle_gain": (1, _COARSE, _COARSE),
    "fine_gain": (1, _COARSE, _FINE),
    "to_middle": (1, _COARSE, _COARSE),
    "merged": (9, _COARSE, _COARSE),
    "to_fine": (1, _COARSE, _FINE),
    "first": (1, _FINE, _PIXELS),
    "polarity": (1, _FINE, 3),
    "likeness": (1, _PIXELS, _FINE),
    "review": (9, _FINE, _FINE),
    "second": (1, _FINE, _PIXELS),
    "trust": (1, _FINE, 1),
}


def _regrouped(values: Tensor, shape: tuple[int, int, int], result: tuple[int, ...]) -> Tensor:
    return ops.reshape(ops.swapaxes(ops.reshape(values, (-1, *shape)), 1, 2), (-1, *result))


def likeness(planes: list[Tensor], guess: Tensor) -> Tensor:
    """The similarity of each pixel's colour to that of the guessed fence, which is of one material throughout."""
    cells = int(np.prod(guess.shape[1:]))
    flat = ops.reshape(guess, (-1, cells))
    weights, distance = flat * flat * flat, 0.0
    weights = weights * (1 / (ops.sum(weights, axis=1, keepdims=True) + 1e-6))
    for plane in (ops.reshape(one, (-1, cells)) for one in planes):
        squares = ops.square(plane - ops.sum(weights * plane, axis=1, keepdims=True))
        distance = distance + squares * (1 / (ops.sum(weights * squares, axis=1, keepdims=True) + 0.01))
    return ops.reshape(4 / (2 + distance) - 0.7, (-1, *guess.shape[1:]))


class FenceSegmenter(UNet):
    """Two `(B, H, W)` maps of logits: a first guess, and a second that takes the fence's colour from it.

    Its third output is the `MEANS` of its own features. Only with a `seed` can it be trained.
    """

    saved_as = "fence_segmenter"

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Kernels are stored as matrices, which is what the Muon optimizer takes.
        shapes = {name: (taps * inputs, outputs) for name, (taps, inputs, outputs) in _LAYERS.items()}
        self.add_layers(shapes, seed, lambda _, seed: keras.initializers.VarianceScaling(1.0, seed=seed))
        self.built = True

    def call(self, images: Tensor) -> list[Tensor]:
        rows, columns = (int(side) // _BLOCK for side in images.shape[1:3])
        cells = _regrouped(images, (_BLOCK, columns, 3 * _BLOCK), (rows, columns, 3 * _PIXELS))
        details, tints = math.product(cells, np.hstack(_DETAILS)), math.product(cells, _TINTS)
        # Contrast normalisation makes a wire as clear against a dull background as against a busy one.
        contrast = math.product(ops.square(details), np.full((3 * _PIXELS, 1), 1 / (3 * _PIXELS), "float32")) + 0.02
        gain = 0.6 * ops.rsqrt(contrast)
        tints = ops.concatenate([tints - ops.mean(tints, axis=(1, 2), keepdims=True), ops.log(contrast) / 2 + 1], -1)
        stem = gain * self._linear("detail", details) + self._linear("tint", tints)
        fine = ops.relu(self._linear("fine", stem))
        middle = ops.relu(self._linear("middle", fine, 2))
        coarse = ops.relu(self._linear("coarse", middle, 2))
        coarse = coarse + ops.relu(self._linear("context", coarse))
        gist = ops.relu(self._linear("gist", ops.mean(coarse, axis=(1, 2), keepdims=True)))
        means = ops.concatenate([ops.mean(grid, axis=(1, 2)) for grid in (fine, middle, coarse, gist)], axis=1)

        middle = middle + self._doubled(self._linear("to_middle", coarse), "nearest")
        middle = middle * (1 + self._linear("middle_gain", gist))
        fine = fine + self._doubled(self._linear("to_fine", ops.relu(self._linear("merged", middle))), "nearest")
        fine = fine * (1 + self._linear("fine_gain", gist))

        active = ops.relu(fine)
        first, polarity = self._linear("first", active), gain * self._linear("polarity", active)
        for axis, matrix in enumerate(_DETAILS):
            first = first + math.product(cells, matrix) * polarity[..., axis : axis + 1]
        alike = likeness([math.product(cells, matrix) for matrix in _TO_PLANES], ops.stop_gradient(ops.sigmoid(first)))
        active = ops.relu(self._linear("review", fine + self._linear("likeness", alike)))
        second = first + self._linear("second", active) + alike * self._linear("trust", active)
        blocks, size = (columns, _BLOCK, _BLOCK), tuple(map(int, images.shape[1:3]))
        return [*(_regrouped(logits, blocks, size) for logits in (first, second)), means]
