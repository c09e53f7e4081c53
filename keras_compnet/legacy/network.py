"""The forward pass of a model whose file holds weights that today's layers lack."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from keras import ops

from keras_compnet._backend import devices
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet._inputs.inpainting import backbone_pixels
from keras_compnet.backbones.caching import features_of
from keras_compnet.backbones.shrinking import at_size
from keras_compnet.detection.detector import DetectionNetwork
from keras_compnet.inference.network import Outputs
from keras_compnet.legacy.coarse_head import GRID, CoarseHead
from keras_compnet.refiner.colour_features import blurred
from keras_compnet.refiner.map_refiner import classify_pixels, palette_of
from keras_compnet.structures import letterbox


def _fences_by_colour(weights: Mapping[str, np.ndarray], images: Tensor, sizes: Tensor) -> Tensor:
    """The `(B, 1, h, w)` maps of the fence finder of formats 4 to 9, on the refiner's grid."""
    names, palette = ("kernel", "bias", "output_kernel", "output_bias"), palette_of(images, sizes)
    first, second = ([ops.convert_to_tensor(weights[name][step]) for name in names] for step in (0, 1))
    fixed = palette.image_features()
    guess = classify_pixels(ops.concatenate([fixed, palette.guess_features(classify_pixels(fixed, first))], 1), second)
    # Bars are far from their own blur, and lumps are not.
    fineness = ops.mean(ops.abs(guess - blurred(guess, 0.05)), axis=(2, 3), keepdims=True)
    return guess * ops.cast(fineness > float(weights["threshold"]), "float32")


@dataclasses.dataclass(frozen=True)
class OlderNetwork(DetectionNetwork):
    @property
    def colour_finder(self) -> Mapping[str, np.ndarray]:
        return {} if self.finder is None else self.finder.retired

    @property
    def coarse_head(self) -> Mapping[str, np.ndarray]:
        return self.box_head.retired

    def without_fences(self, pixels: Tensor, sizes: Tensor = None) -> Sequence[Tensor]:
        if not self.colour_finder:
            return super().without_fences(pixels, sizes)
        images = ops.cast(pixels, "float32")
        fence = _fences_by_colour(self.colour_finder, images, sizes)

        def cleared() -> Tensor:
            cover = letterbox.unstretch(math.resize(fence[:, 0], self.image_shape[:2]), sizes)
            return backbone_pixels(images, cover > 0.5, sizes)

        return devices.only_if(ops.max(fence) > 0, cleared, images), fence

    def refine(self, pixels: Tensor, maps: Outputs, fence: Tensor, hidden: Tensor, sizes: Tensor) -> Tensor:
        if not self.colour_finder:
            return super().refine(pixels, maps, fence, hidden, sizes)
        cover = ops.zeros_like(fence) + ops.mean(fence, axis=(2, 3), keepdims=True)
        return math.resize(self.outline(pixels, maps, hidden, sizes, [fence, cover]), self.image_shape[:2])

    def _of_classes(self, name: str, labels: Tensor) -> Tensor:
        return ops.take(ops.convert_to_tensor(self.coarse_head[f"shape_priors.{name}"]), labels, axis=0)

    def shapes_of(self, labels: Tensor) -> Tensor:
        return self._of_classes("shapes", labels) if self.coarse_head else super().shapes_of(labels)

    def without_mask_head(self, seen: Outputs, best: Tensor, contexts: Tensor, boxes: Tensor) -> Outputs:
        if not self.coarse_head:
            return super().without_mask_head(seen, best, contexts, boxes)
        features = features_of(at_size(self.extractor, tuple(contexts.shape[1:3])), contexts)
        grids = self.box_head.fine(features[0], side=GRID), self.box_head.coarse(features[-1], side=GRID // 2)
        priors = [self._of_classes(name, seen["labels"]) for name in ("shapes", "aspects", "known")]
        read = CoarseHead(self.coarse_head)(*grids, priors, boxes, best)
        # What the best class explains and the given one cannot is something else, in front.
        return seen | read | {"hidden": 1 - (1 - read["hidden"]) * (1 - ops.relu(seen["hidden"] - best))}


def with_retired_weights(network: DetectionNetwork) -> DetectionNetwork:
    """`network` itself, unless its layers hold such weights."""
    return OlderNetwork(**vars(network)) if any(layer.retired for layer in network.layers[1:]) else network
