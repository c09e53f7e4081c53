"""A second opinion on a box's class: a linear one, but learnt behind the frames' own occluders, and with the margin."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_compnet._core.types import Tensor
from keras_compnet.layers.base import Float32Layer

_ASPECT_WEIGHT = 1.5


def pooled(inputs: Sequence[Tensor]) -> Tensor:
    """From the mask head's inputs: each layer's mean over the middle of the box, the box's aspect, and a one."""
    fine, coarse, known = inputs
    means = [ops.mean(grid, axis=(1, 2)) for grid in (fine[:, 3:11, 3:11], coarse[:, 2:5, 2:5])]
    aspect = known[:, 0, 0, 1:2]
    return ops.concatenate([*means, _ASPECT_WEIGHT * aspect, ops.ones_like(aspect)], axis=1)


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
