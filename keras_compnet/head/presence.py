"""Where each class's object is expected, and where another object seems to stand in front of it."""

from typing import Any

from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.base import Float32Layer

_BLUR, _FLOOR = 0.1, 0.1
# These log odds stand for a probability of one.
CERTAIN = 30.0


class Presence(Float32Layer):
    """`OcclusionMap` finds foreign surfaces. An occluder of a known class has none, but leaves evidence missing.

    One regression cannot serve both, so this has its own, and a gate says for each image which to believe.
    """

    saved_as = "presence"

    def __init__(self, num_classes: int, grid: Shape, map_features: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid = grid
        self.probabilities = self.add_state("probabilities", (num_classes, *grid), "ones")
        self.expected_evidence = self.add_state("expected_evidence", (num_classes, *grid), "ones")
        self.kernel = self.add_state("kernel", (map_features + 3,), "zeros")
        self.bias = self.add_state("bias", (), "zeros")
        self.gate_kernel = self.add_state("gate_kernel", (2,), "zeros")
        self.gate_bias = self.add_state("gate_bias", (), CERTAIN)
        self.built = True

    def of_class(self, maps: Tensor, is_class: Tensor) -> Tensor:
        return ops.reshape(ops.matmul(is_class, ops.reshape(maps, (maps.shape[0], -1))), (-1, *self.grid))

    def terms(self, features: Tensor, evidence: Tensor, is_class: Tensor) -> Tensor:
        """The map's `features`; the share of the expected evidence that is there, nearby and in all; and its size."""
        expected = self.of_class(self.expected_evidence, is_class) + 1e-9
        nearby = math.resample(evidence, *(math.blur_matrix(size, _BLUR) for size in self.grid))
        peak = ops.max(expected, axis=(1, 2), keepdims=True)
        overall = ops.sum(evidence, axis=(1, 2), keepdims=True) / ops.sum(expected, axis=(1, 2), keepdims=True)
        shares = (nearby + _FLOOR * peak) / (expected + _FLOOR * peak), overall + _FLOOR + ops.zeros_like(nearby)
        return ops.concatenate([features, ops.stack([*map(ops.log, shares), expected / peak], axis=-1)], axis=-1)

    @staticmethod
    def gate_terms(surfaces: Tensor) -> Tensor:
        """How much of the image has a foreign surface, and how much surely has."""
        powers = surfaces, ops.square(ops.square(surfaces))
        return ops.log(ops.stack([ops.mean(one, axis=(1, 2)) for one in powers], axis=1) + 0.01)

    def objects(self, terms: Tensor) -> Tensor:
        return ops.sigmoid(math.dot(terms, self.kernel) + self.bias)

    def gate(self, surfaces: Tensor) -> Tensor:
        """The `(B, 1, 1)` weight of the map of surfaces in the final map."""
        odds = math.dot(self.gate_terms(surfaces), self.gate_kernel) + self.gate_bias
        return ops.sigmoid(odds)[:, None, None]
