"""A second, linear classifier of a box's visible cells, which is trained on occluded boxes too."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.layers.base import Float32Layer

_ASPECT_WEIGHT = 3.0


def pooled(grids: Sequence[Tensor], visible: Tensor, aspects: Tensor) -> Tensor:
    """Each grid's mean over the `visible` map, the log of the box's aspect, and a one."""
    means = []
    for grid in grids:
        weights = math.regrid(visible[..., None], int(grid.shape[1])) + 1e-3
        means.append(ops.sum(grid * weights, axis=(1, 2)) / ops.sum(weights, axis=(1, 2)))
    aspect = _ASPECT_WEIGHT * ops.clip(aspects, -2, 2)[:, None]
    return ops.concatenate([*means, aspect, ops.ones_like(aspect)], axis=1)


class AuxiliaryClassifier(Float32Layer):
    def __init__(self, num_classes: int, channels: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel = self.add_state("kernel", (num_classes, sum(channels) + 2), "zeros")
        self.known = self.add_state("known", (num_classes,), "zeros")
        self.built = True

    def call(self, logits: Tensor, features: Tensor) -> Tensor:
        """`logits`, averaged with its own among the classes that it knows. Together these keep their probability."""
        known = self.known > 0
        fused = (logits + ops.matmul(features, ops.transpose(self.kernel))) / 2
        before, after = (ops.logsumexp(ops.where(known, x, -1e9), axis=1, keepdims=True) for x in (logits, fused))
        return ops.where(known, fused + (before - after), logits)
