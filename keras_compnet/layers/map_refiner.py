"""Fits the head's map, which is as coarse as its grid, to the outlines in the image."""

from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.layers.pixel_classifier import PixelClassifier
from keras_compnet.structures import letterbox


class MapRefiner(PixelClassifier):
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
        return math.either(refined, math.resize(hidden, self.grid, math.area_matrix))
