"""Finds railings, bars, meshes and foliage from the pixels alone, so that they can be inpainted before the backbone."""

import functools
from typing import Any

from keras import ops

from keras_compnet._backend import devices
from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet._inputs.inpainting import backbone_pixels
from keras_compnet.fences.segmenter import MEANS, STRIDE, FenceSegmenter
from keras_compnet.layers.base import Float32Layer, Store
from keras_compnet.structures import letterbox

# These are the values of `learnt`. Formats 4 to 9 found fences by their colours alone, as `legacy` still does.
NOTHING, BY_COLOUR, SEGMENTER = range(3)
# In a smaller image the bars of a fence are narrower than a pixel.
SMALLEST_SIDE = 64
_MAX_SIDE = 224
# Most images have no fence, so a strip of this share of the width is checked first.
_STRIP_SHARE, _BLOCKS = 0.43, (4, 2)
# What is left of a wire misleads the backbone more than a few lost pixels do, so inpainting starts early.
_MIN_COVER, _COVER_GAIN = 0.12, 4.0


class FenceFinder(Float32Layer):
    saved_as = "fence_finder"

    def __init__(self, image_shape: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.image_size = tuple(image_shape[:2])
        self.size = tuple(min(round(side / STRIDE) * STRIDE, _MAX_SIDE) for side in self.image_size)
        self.learnt = self.add_state("learnt", (), "zeros")
        # Two linear classifiers tell a fence from no occluder, and from other occluders. A fence passes both.
        self.gates = self.add_state("gates", (MEANS + 3, 2), "zeros")
        self.gate_thresholds = self.add_state("gate_thresholds", (2,), "zeros")
        self.segmenter = FenceSegmenter(name="segmenter")
        self.built = True

    @property
    def kind(self) -> int:
        return int(devices.to_numpy(self.learnt))

    @property
    def ready(self) -> bool:
        return self.kind != NOTHING

    def load_own_variables(self, store: Store) -> None:
        super().load_own_variables(store)
        if self.kind != BY_COLOUR:
            self.keep_retired({})

    def _resized(self, images: Tensor, sizes: Tensor = None) -> Tensor:
        images = letterbox.stretch(images, sizes)
        if self.size == self.image_size:
            return images
        planes = math.resize_planes(ops.transpose(images, (0, 3, 1, 2)), self.size, math.area_matrix)
        return ops.transpose(planes, (0, 2, 3, 1))

    def summarize(self, images: Tensor) -> Tensor:
        """The features that the `gates` classify, from a strip down the middle of images of `size`."""
        width = STRIDE * round(_STRIP_SHARE * self.size[1] / STRIDE)
        left = (self.size[1] - width) // 2
        _, logits, means = self.segmenter(ops.cast(images[:, :, left : left + width], "float32"))
        # A fence is in every block, and a grille or a spoked wheel is not.
        blocks = math.resize(ops.square(ops.sigmoid(logits)), _BLOCKS, math.area_matrix) + 1e-3
        spread = [reduce(ops.log(blocks), axis=(1, 2)) for reduce in (ops.min, ops.mean, ops.max)]
        return ops.concatenate([ops.log(means + 0.02), ops.stack(spread, axis=1)], axis=1)

    def _cleared(self, images: Tensor, no_fence: Tensor, sizes: Tensor, is_exported: bool) -> list[Tensor]:
        resized = self._resized(images, sizes)
        fenced = ops.min(ops.matmul(self.summarize(resized), self.gates) - self.gate_thresholds, axis=1) > 0

        def segmented(resized: Tensor) -> Tensor:
            return math.resize(ops.sigmoid(self.segmenter(resized)[1]), self.image_size)

        def inpainted(images: Tensor, fence: Tensor, sizes: Tensor) -> Tensor:
            cover = ops.clip(_COVER_GAIN * (letterbox.unstretch(fence, sizes) - _MIN_COVER), 0, 1)
            return backbone_pixels(images, cover, sizes)

        def cleared(images: Tensor, resized: Tensor, sizes: Tensor = None) -> list[Tensor]:
            return [inpainted(images, fence := segmented(resized), sizes), fence]

        if is_exported:
            # In a branch, tf2onnx does not know the shapes that a convolution needs.
            fence = segmented(resized) * ops.cast(fenced, "float32")[:, None, None]
            return [
                devices.only_if(ops.max(fence) > 0, functools.partial(inpainted, images, fence, sizes), images),
                fence,
            ]
        rows = [images, resized] + ([] if sizes is None else [ops.convert_to_tensor(sizes)])
        return devices.only_for(fenced, cleared, rows, [images, no_fence])

    def clear(self, images: Tensor, sizes: Tensor, is_learnt: bool, is_exported: bool) -> list[Tensor]:
        """The images without their fences, and the `(B, H, W)` maps of those.

        Unless `is_learnt`, the graph reads `learnt` as it runs, so that one trace serves before `fit` and after.
        """
        images = ops.cast(images, "float32")
        no_fence = ops.zeros((ops.shape(images)[0], *self.image_size), "float32")
        cleared = functools.partial(self._cleared, images, no_fence, sizes, is_exported)
        if is_learnt:
            return cleared()
        return ops.cond(ops.convert_to_tensor(self.learnt) > BY_COLOUR, cleared, lambda: [images, no_fence])
