"""A network with one hidden layer, which judges each pixel by its colour features and by the head's map."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.refiner.colour_features import FEATURES, Palette
from keras_compnet.structures import letterbox

UNITS = 16
# Models of formats 4 to 9 have two more inputs, from their fence finder.
INPUTS = FEATURES + 2
_MIN_CELLS, _MAX_CELLS = 56, 112
# A mean of maps is less sure than it should be, so its log odds are multiplied by this.
_SHARPNESS = 1.5


def _block_means(images: Tensor, down: int, across: int) -> Tensor:
    """`average_pool`, which takes ten times as long on three channels where TensorFlow leaves oneDNN off."""
    _, height, width, _ = images.shape
    rows = ops.mean(ops.reshape(images, (-1, down, 3 * width)), axis=1)
    means = ops.matmul(ops.reshape(rows, (-1, 3 * across)), np.tile(np.eye(3, dtype="float32"), (across, 1)) / across)
    return ops.reshape(means, (-1, height // down, width // across, 3))


def grid_of(image_size: Shape) -> tuple[int, ...]:
    return tuple(min(max(side // 2, _MIN_CELLS), _MAX_CELLS) for side in image_size)


def palette_of(images: Tensor, sizes: Tensor = None) -> Palette:
    """The `Palette` of each crop, without its padding."""
    images, image_size = letterbox.stretch(images, sizes), tuple(map(int, images.shape[1:3]))
    grid = grid_of(image_size)
    factors, remainders = zip(*map(divmod, image_size, grid), strict=True)
    if not any(remainders):  # This gives the same means in a fifth of the time.
        images = _block_means(images, *factors)
    planes = ops.transpose(images, (0, 3, 1, 2))
    return Palette(math.resize_planes(planes, grid, math.area_matrix) if any(remainders) else planes)


def classify_pixels(features: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`(B, 1, h, w)` probabilities. It reads as many of the first kernel's columns as there are `features`."""
    (kernel, bias, output_kernel, output_bias), (height, width) = weights, math.size_of(features)
    flat = ops.reshape(features, (-1, features.shape[1], height * width))
    units = ops.relu(ops.add(ops.matmul(kernel[:, : features.shape[1]], flat), bias))
    return ops.reshape(ops.sigmoid(ops.add(ops.matmul(output_kernel, units), output_bias)), (-1, 1, height, width))


class MapRefiner(Float32Layer):
    saved_as = "map_refiner"

    def __init__(self, image_shape: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid = grid_of(image_shape[:2])
        self.kernel = self.add_state("kernel", (1, UNITS, INPUTS), "zeros")
        self.bias = self.add_state("bias", (1, UNITS, 1), "zeros")
        self.output_kernel = self.add_state("output_kernel", (1, 1, UNITS), "zeros")
        self.output_bias = self.add_state("output_bias", (1,), "zeros")
        self.learnt = self.add_state("learnt", (), "zeros")
        self.smoothing = self.add_state("smoothing", (), "zeros")  # It is one, but zero in files before format 13.
        self.built = True

    @property
    def ready(self) -> bool:
        return bool(to_numpy(self.learnt))

    def features(self, palette: Palette, coarse: Tensor) -> list[Tensor]:
        return [palette.image_features(), palette.guess_features(math.resize_planes(coarse[:, None], self.grid))]

    def refine(
        self, images: Tensor, maps: Mapping[str, Tensor], sizes: Tensor, hidden: Tensor, more: Sequence[Tensor] = ()
    ) -> Tensor:
        """The `(B, h, w)` refined map, from the head's and a mask of known occlusion. `more` are further features."""
        palette, gate, known = palette_of(images, sizes), maps["gate"], None
        smoothing = ops.convert_to_tensor(self.smoothing)
        features = ops.concatenate([*self.features(palette, maps["surfaces"]), *more], axis=1)
        weights = [one[0] for one in (self.kernel, self.bias, self.output_kernel, self.output_bias)]
        if hidden is not None:
            known = math.resize(letterbox.stretch(hidden[..., None], sizes)[..., 0], self.grid, math.area_matrix)
            # Only the refined surfaces have a known mask's outline. It is inpainted, so smoothing would spread it.
            gate, smoothing = ops.maximum(gate, math.any_in_map(hidden)), smoothing * (1 - math.any_in_map(hidden))
        surfaces = math.either(classify_pixels(features, weights)[:, 0], known)
        mixed = gate * surfaces + (1 - gate) * math.resize(maps["objects"], self.grid)
        # The network has learnt from drawn occluders. On real ones it errs elsewhere than the head does.
        smoothed = palette.smoothed((mixed + math.resize(maps["surfaces"], self.grid))[:, None] / 2)[:, 0]
        odds = ops.log((ops.relu(smoothed) + 1e-4) / (ops.relu(1 - smoothed) + 1e-4))
        return mixed + smoothing * (ops.sigmoid(_SHARPNESS * odds) - mixed)
