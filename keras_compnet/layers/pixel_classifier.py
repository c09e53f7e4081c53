"""Maps finer than a feature grid, from a small network that judges each pixel by its `colour_features`."""

from typing import Any

import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.colour_features import GUESS_FEATURES, IMAGE_FEATURES, Palette
from keras_compnet.structures import letterbox

UNITS = 16
# In a smaller image the bars of a fence are narrower than a pixel.
SMALLEST_SIDE = 64
_FEWEST_CELLS, _MOST_CELLS = 56, 112


def _block_means(images: Tensor, down: int, across: int) -> Tensor:
    """`average_pool`, which takes ten times as long on three channels where TensorFlow leaves oneDNN off."""
    _, height, width, _ = images.shape
    rows = ops.mean(ops.reshape(images, (-1, down, 3 * width)), axis=1)
    means = ops.matmul(ops.reshape(rows, (-1, 3 * across)), np.tile(np.eye(3, dtype="float32"), (across, 1)) / across)
    return ops.reshape(means, (-1, height // down, width // across, 3))


class PixelClassifier(Float32Layer):
    """Rounds of a network with one hidden layer. Maps are `(B, 1, h, w)`, and span the crop without its padding."""

    rounds = 1
    extra_features = 0

    def __init__(self, image_shape: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.image_size = tuple(image_shape[:2])
        self.grid = tuple(min(max(side // 2, _FEWEST_CELLS), _MOST_CELLS) for side in self.image_size)
        self.kernel = self.add_state(
            "kernel", (self.rounds, UNITS, IMAGE_FEATURES + GUESS_FEATURES + self.extra_features), "zeros"
        )
        self.bias = self.add_state("bias", (self.rounds, UNITS, 1), "zeros")
        self.output_kernel = self.add_state("output_kernel", (self.rounds, 1, UNITS), "zeros")
        self.output_bias = self.add_state("output_bias", (self.rounds,), "zeros")
        self.learnt = self.add_state("learnt", (), "zeros")
        self.built = True

    @property
    def ready(self) -> bool:
        return bool(to_numpy(self.learnt))

    def extents(self, sizes: Tensor) -> Tensor:
        return None if sizes is None else letterbox.extents_of(sizes, self.image_size)

    def palette(self, images: Tensor, sizes: Tensor = None) -> Palette:
        images = ops.cast(images, "float32") if sizes is None else letterbox.align(images, self.extents(sizes))
        factors, remainders = zip(*map(divmod, self.image_size, self.grid), strict=True)
        if not any(remainders):  # The same means, for a fifth of the time.
            images = _block_means(images, *factors)
        planes = ops.transpose(images, (0, 3, 1, 2))
        return Palette(math.resize_planes(planes, self.grid, math.area_matrix) if any(remainders) else planes)

    def judge(self, step: int, features: Tensor) -> Tensor:
        """A round reads as many of its kernel's columns as it has features."""
        flat = ops.reshape(features, (-1, features.shape[1], self.grid[0] * self.grid[1]))
        units = ops.relu(ops.matmul(self.kernel[step][:, : features.shape[1]], flat) + self.bias[step])
        logits = ops.matmul(self.output_kernel[step], units) + self.output_bias[step]
        return ops.reshape(ops.sigmoid(logits), (-1, 1, *self.grid))
