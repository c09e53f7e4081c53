"""Maps finer than a feature grid: small networks that judge each pixel by its `colour_cues`. `fit` trains them."""

from typing import Any

from keras import ops

from keras_compnet._core import math
from keras_compnet._core.devices import to_numpy
from keras_compnet._core.types import Shape, Tensor
from keras_compnet._inputs import framing
from keras_compnet._inputs.filling import backbone_pixels
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.colour_cues import GUESS_CUES, IMAGE_CUES, Palette, fineness

UNITS = 16
# In a smaller image the bars of a fence are narrower than a pixel.
SMALLEST_SIDE = 64
_FEWEST_CELLS, _MOST_CELLS = 56, 112


class PixelMap(Float32Layer):
    """Rounds of a network with one hidden layer. Maps are `(B, 1, h, w)`, and span the crop without its padding."""

    rounds = 1
    extra_cues = 0

    def __init__(self, image_shape: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.frame = tuple(image_shape[:2])
        self.grid = tuple(min(max(side // 2, _FEWEST_CELLS), _MOST_CELLS) for side in self.frame)
        self.kernel = self.add_state("kernel", (self.rounds, UNITS, IMAGE_CUES + GUESS_CUES + self.extra_cues), "zeros")
        self.bias = self.add_state("bias", (self.rounds, UNITS, 1), "zeros")
        self.output_kernel = self.add_state("output_kernel", (self.rounds, 1, UNITS), "zeros")
        self.output_bias = self.add_state("output_bias", (self.rounds,), "zeros")
        self.learnt = self.add_state("learnt", (), "zeros")
        self.built = True

    @property
    def ready(self) -> bool:
        return bool(to_numpy(self.learnt))

    def extents(self, sizes: Tensor) -> Tensor:
        return None if sizes is None else framing.extents_of(sizes, self.frame)

    def palette(self, images: Tensor, sizes: Tensor = None) -> Palette:
        images = ops.cast(images, "float32") if sizes is None else framing.align(images, self.extents(sizes))
        factors, remainders = zip(*map(divmod, self.frame, self.grid), strict=True)
        if not any(remainders):  # The same means, for a fifth of the time.
            images = ops.average_pool(images, factors, factors, data_format="channels_last")
        planes = ops.transpose(images, (0, 3, 1, 2))
        return Palette(math.resize_planes(planes, self.grid, math.area_matrix) if any(remainders) else planes)

    def judge(self, step: int, cues: Tensor) -> Tensor:
        """A round reads as many of its kernel's columns as it has cues."""
        flat = ops.reshape(cues, (-1, cues.shape[1], self.grid[0] * self.grid[1]))
        units = ops.relu(ops.matmul(self.kernel[step][:, : cues.shape[1]], flat) + self.bias[step])
        logits = ops.matmul(self.output_kernel[step], units) + self.output_bias[step]
        return ops.reshape(ops.sigmoid(logits), (-1, 1, *self.grid))


class FenceFinder(PixelMap):
    """Finds bars and meshes from the pixels alone, so that they can be painted over before the backbone runs."""

    saved_as = "fence_finder"
    rounds = 2

    def __init__(self, image_shape: Shape, **kwargs: Any) -> None:
        super().__init__(image_shape, **kwargs)
        self.threshold = self.add_state("threshold", (), "ones")  # the `fineness` above which a guess is a fence

    def cues(self, step: int, images: Tensor, sizes: Tensor = None) -> Tensor:
        palette = self.palette(images, sizes)
        cues = fixed = palette.image_cues()
        for earlier in range(step):
            cues = ops.concatenate([fixed, palette.guess_cues(self.judge(earlier, cues))], axis=1)
        return cues

    def guess(self, images: Tensor, sizes: Tensor = None) -> Tensor:
        return self.judge(self.rounds - 1, self.cues(self.rounds - 1, images, sizes))

    def find(self, images: Tensor, sizes: Tensor = None) -> Tensor:
        """The map of each image's fence, which is all zeros if it has none."""
        guess = self.guess(images, sizes)
        return guess * ops.cast(fineness(guess) > self.threshold, "float32")

    def painted(self, images: Tensor, fence: Tensor, sizes: Tensor) -> Tensor:
        mask = math.resize_planes(fence, self.frame)[:, 0, :, :, None]
        mask = mask if sizes is None else framing.align(mask, 1 / self.extents(sizes))
        return backbone_pixels(images, mask[..., 0] > 0.5, sizes)

    def painted_if_any(self, images: Tensor, fence: Tensor, sizes: Tensor) -> Tensor:
        images = ops.cast(images, "float32")
        return ops.cond(ops.max(fence) > 0, lambda: self.painted(images, fence, sizes), lambda: images)

    def cleared(self, images: Tensor, sizes: Tensor = None) -> Tensor:
        """The images with their fences painted over. One compiled function serves before it has learnt, and after."""
        images = ops.cast(images, "float32")
        return ops.cond(
            self.learnt > 0, lambda: self.painted_if_any(images, self.find(images, sizes), sizes), lambda: images
        )


class MapRefiner(PixelMap):
    """Fits the head's map, which is as coarse as its grid, to the outlines in the image."""

    saved_as = "map_refiner"
    extra_cues = 2

    def cues(self, images: Tensor, coarse: Tensor, fence: Tensor = None, sizes: Tensor = None) -> Tensor:
        palette, guess = self.palette(images, sizes), math.resize_planes(coarse[:, None], self.grid)
        fence = ops.zeros_like(guess) if fence is None else fence
        cover = ops.zeros_like(guess) + ops.mean(fence, axis=(2, 3), keepdims=True)
        return ops.concatenate([palette.image_cues(), palette.guess_cues(guess), fence, cover], axis=1)

    def refine(
        self, images: Tensor, coarse: Tensor, fence: Tensor = None, sizes: Tensor = None, hidden: Tensor = None
    ) -> Tensor:
        """`(B, h, w)`, from the head's map, the finder's, and a mask of known occlusion."""
        refined = self.judge(0, self.cues(images, coarse, fence, sizes))[:, 0]
        if hidden is None:
            return refined
        hidden = hidden if sizes is None else framing.align(hidden[..., None], self.extents(sizes))[..., 0]
        return 1 - (1 - math.resize(hidden, self.grid, math.area_matrix)) * (1 - refined)
