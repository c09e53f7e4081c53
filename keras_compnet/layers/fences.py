"""Maps finer than a feature grid: small networks that judge each pixel by its `colour_features`. `fit` trains them."""

from typing import Any

import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet._inputs.inpainting import backbone_pixels
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.colour_features import GUESS_FEATURES, IMAGE_FEATURES, Palette, fineness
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


class FenceFinder(PixelClassifier):
    """Finds bars and meshes from the pixels alone, so that they can be inpainted before the backbone runs."""

    saved_as = "fence_finder"
    rounds = 2

    def __init__(self, image_shape: Shape, **kwargs: Any) -> None:
        super().__init__(image_shape, **kwargs)
        self.threshold = self.add_state("threshold", (), "ones")  # the `fineness` above which a guess is a fence

    def features(self, step: int, images: Tensor, sizes: Tensor = None) -> Tensor:
        palette = self.palette(images, sizes)
        features = fixed = palette.image_features()
        for earlier in range(step):
            features = ops.concatenate([fixed, palette.guess_features(self.judge(earlier, features))], axis=1)
        return features

    def guess(self, images: Tensor, sizes: Tensor = None) -> Tensor:
        return self.judge(self.rounds - 1, self.features(self.rounds - 1, images, sizes))

    def find(self, images: Tensor, sizes: Tensor = None) -> Tensor:
        """The map of each image's fence, which is all zeros if it has none."""
        guess = self.guess(images, sizes)
        return guess * ops.cast(fineness(guess) > self.threshold, "float32")

    def inpainted(self, images: Tensor, fence: Tensor, sizes: Tensor) -> Tensor:
        mask = math.resize_planes(fence, self.image_size)[:, 0, :, :, None]
        mask = mask if sizes is None else letterbox.align(mask, 1 / self.extents(sizes))
        return backbone_pixels(images, mask[..., 0] > 0.5, sizes)


class MapRefiner(PixelClassifier):
    """Fits the head's map, which is as coarse as its grid, to the outlines in the image."""

    saved_as = "map_refiner"
    extra_features = 2

    def features(self, images: Tensor, coarse: Tensor, fence: Tensor = None, sizes: Tensor = None) -> Tensor:
        palette, guess = self.palette(images, sizes), math.resize_planes(coarse[:, None], self.grid)
        fence = ops.zeros_like(guess) if fence is None else fence
        cover = ops.zeros_like(guess) + ops.mean(fence, axis=(2, 3), keepdims=True)
        return ops.concatenate([palette.image_features(), palette.guess_features(guess), fence, cover], axis=1)

    def refine(
        self, images: Tensor, coarse: Tensor, fence: Tensor = None, sizes: Tensor = None, hidden: Tensor = None
    ) -> Tensor:
        """`(B, h, w)`, from the head's map, the finder's, and a mask of known occlusion."""
        refined = self.judge(0, self.features(images, coarse, fence, sizes))[:, 0]
        if hidden is None:
            return refined
        hidden = hidden if sizes is None else letterbox.align(hidden[..., None], self.extents(sizes))[..., 0]
        return 1 - (1 - math.resize(hidden, self.grid, math.area_matrix)) * (1 - refined)
