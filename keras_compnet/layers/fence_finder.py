"""Finds railings, bars and meshes from the pixels alone, so that they can be inpainted before the backbone runs."""

import functools
from typing import Any, NamedTuple

from keras import ops

from keras_compnet._backend import devices
from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet._inputs.inpainting import backbone_pixels
from keras_compnet.layers.colour_features import fineness
from keras_compnet.layers.fence_segmenter import MEANS, STRIDE, FenceSegmenter
from keras_compnet.layers.pixel_classifier import PixelClassifier
from keras_compnet.structures import letterbox

# The values of `learnt`. Models of formats 4 to 9 found fences by their colours alone.
NOTHING, BY_COLOUR, SEGMENTER = range(3)
_LARGEST_SIDE = 224
# Most images have no fence, so a strip of this share of the width is asked first.
_STRIP, _BLOCKS = 0.43, (4, 2)
# What is left of a wire misleads the backbone more than a few lost pixels do, so inpainting starts early.
_FAINTEST, _STEEPNESS = 0.12, 4.0


class Fence(NamedTuple):
    """Each kind of finder gives one of these maps, and zeros for the other."""

    pixels: Tensor  # (B, H, W)
    cells: Tensor  # (B, 1, h, w), for the refiner


class FenceFinder(PixelClassifier):
    saved_as = "fence_finder"
    rounds = 2

    def __init__(self, image_shape: Shape, **kwargs: Any) -> None:
        super().__init__(image_shape, **kwargs)
        self.size = tuple(min(round(side / STRIDE) * STRIDE, _LARGEST_SIDE) for side in self.image_size)
        self.threshold = self.add_state("threshold", (), "ones")  # of `fineness`, for a finder that goes by colour
        # Against no occluder, and against those of other kinds. A fence passes both.
        self.gates = self.add_state("gates", (MEANS + 3, 2), "zeros")
        self.gate_thresholds = self.add_state("gate_thresholds", (2,), "zeros")
        self.segmenter = FenceSegmenter(name="segmenter")

    @property
    def kind(self) -> int:
        return int(devices.to_numpy(self.learnt))

    def _resized(self, images: Tensor, sizes: Tensor = None) -> Tensor:
        images = ops.cast(images, "float32") if sizes is None else letterbox.align(images, self.extents(sizes))
        if self.size == self.image_size:
            return images
        planes = math.resize_planes(ops.transpose(images, (0, 3, 1, 2)), self.size, math.area_matrix)
        return ops.transpose(planes, (0, 2, 3, 1))

    def summarize(self, images: Tensor) -> Tensor:
        """What the `gates` read, from a strip down the middle of images of `size`."""
        width = STRIDE * round(_STRIP * self.size[1] / STRIDE)
        left = (self.size[1] - width) // 2
        _, logits, means = self.segmenter(ops.cast(images[:, :, left : left + width], "float32"))
        # A fence is in every block, and a grille or a spoked wheel is not.
        blocks = math.resize(ops.square(ops.sigmoid(logits)), _BLOCKS, math.area_matrix) + 1e-3
        spread = [reduce(ops.log(blocks), axis=(1, 2)) for reduce in (ops.min, ops.mean, ops.max)]
        return ops.concatenate([ops.log(means + 0.02), ops.stack(spread, axis=1)], axis=1)

    def _no_fence(self, images: Tensor) -> Fence:
        count = ops.shape(images)[0]
        return Fence(ops.zeros((count, *self.image_size), "float32"), ops.zeros((count, 1, *self.grid), "float32"))

    def _by_segmenter(self, images: Tensor, sizes: Tensor, is_exported: bool) -> tuple[Tensor, Fence]:
        resized, none = self._resized(images, sizes), self._no_fence(images)
        fenced = ops.min(ops.matmul(self.summarize(resized), self.gates) - self.gate_thresholds, axis=1) > 0

        def segmented(resized: Tensor) -> Tensor:
            return math.resize(ops.sigmoid(self.segmenter(resized)[1]), self.image_size)

        def inpainted(images: Tensor, fence: Tensor, sizes: Tensor) -> Tensor:
            return backbone_pixels(images, ops.clip(_STEEPNESS * (self._padded(fence, sizes) - _FAINTEST), 0, 1), sizes)

        def cleared(images: Tensor, resized: Tensor, sizes: Tensor = None) -> list[Tensor]:
            return [inpainted(images, fence := segmented(resized), sizes), fence]

        if is_exported:
            # In a branch, tf2onnx does not know the shapes that a convolution needs.
            fence = segmented(resized) * ops.cast(fenced, "float32")[:, None, None]
            images = devices.only_if(ops.max(fence) > 0, functools.partial(inpainted, images, fence, sizes), images)
        else:
            rows = [images, resized] + ([] if sizes is None else [ops.convert_to_tensor(sizes)])
            images, fence = devices.only_for(fenced, cleared, rows, [images, none.pixels])
        return images, none._replace(pixels=fence)

    def _by_colour(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Fence]:
        palette = self.palette(images, sizes)
        fixed = palette.image_features()
        guess = self.judge(1, ops.concatenate([fixed, palette.guess_features(self.judge(0, fixed))], axis=1))
        fence = guess * ops.cast(fineness(guess) > self.threshold, "float32")

        def cleared() -> Tensor:
            return backbone_pixels(images, self._padded(math.resize(fence[:, 0], self.image_size), sizes) > 0.5, sizes)

        return devices.only_if(ops.max(fence) > 0, cleared, images), self._no_fence(images)._replace(cells=fence)

    def _padded(self, mask: Tensor, sizes: Tensor) -> Tensor:
        return mask if sizes is None else letterbox.align(mask[..., None], 1 / self.extents(sizes))[..., 0]

    def clear(self, images: Tensor, sizes: Tensor, kind: int | None, is_exported: bool) -> tuple[Tensor, Fence]:
        """The images without their fences, and the maps of those. Unless it is told the `kind`, the graph asks."""
        images = ops.cast(images, "float32")
        ways = [
            lambda: (images, self._no_fence(images)),
            lambda: self._by_colour(images, sizes),
            lambda: self._by_segmenter(images, sizes, is_exported),
        ]
        if kind is not None:
            return ways[kind]()
        learnt = ops.convert_to_tensor(self.learnt)
        return ops.cond(
            learnt > BY_COLOUR, ways[SEGMENTER], lambda: ops.cond(learnt > NOTHING, ways[BY_COLOUR], ways[0])
        )
