from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.part_model import Likelihoods

ROUNDS = 2
_BLUR = 0.05
# The mean feature of a region is shrunk if the region covers about this share of the image or less.
_SMALL_REGION = 0.05
# Features spread in a few hops to cells that are near (as a share of the side) and alike (by a factor on the cosine).
_HOPS, _REACH, _SIMILARITY = 3, 0.2, 10.0
# Spreading compares every pair of cells, so larger grids go without.
_MAX_SPREAD_CELLS = 1024


class OcclusionMap(Float32Layer):
    """Turns the winning class's posterior into a calibrated probability that each cell is hidden.

    Each round is a logistic regression, fitted by `adapt`, on `terms`.
    """

    saved_as = "occlusion_map"

    def __init__(self, levels: int, grid: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid, self.feature_count = grid, 6 * levels
        self.kernel = self.add_state("kernel", (ROUNDS, self.feature_count + 2), "zeros")
        self.bias = self.add_state("bias", (ROUNDS,), "zeros")
        self.built = True

    def features(
        self, levels: Sequence[Likelihoods], norms: Sequence[Tensor], vectors: Tensor, result: dict[str, Tensor]
    ) -> Tensor:
        """Each layer's `O − E` for the winner and for the average class, and its log norm: blurred, then spread."""
        features = []
        by_layer = zip(levels, norms, result["winner"], result["winning_occluder"], strict=True)
        for (objects, occluders, _), norm, winner, winning_occluder in by_layer:
            height, width = norm.shape[1:]
            objects = ops.reshape(objects, (-1, height * width, winner.shape[1]))
            occluders = ops.reshape(occluders, (-1, height * width, occluders.shape[-1]))
            if winning_occluder.shape[1] > 1:
                occluders = ops.matmul(occluders, winning_occluder)
            occluder = ops.max(occluders, axis=-1, keepdims=True)
            odds = occluder - ops.matmul(objects, winner), occluder - ops.mean(objects, axis=-1, keepdims=True)
            features += [math.resize(ops.reshape(x, (-1, height, width)), self.grid) for x in (*odds, ops.log(norm))]
        blurred = [math.resample(one, *(math.blur_matrix(size, _BLUR) for size in self.grid)) for one in features]
        return ops.concatenate(
            [ops.stack(blurred, axis=-1), self._spread(ops.stack(features, axis=-1), vectors)], axis=-1
        )

    def _spread(self, features: Tensor, vectors: Tensor) -> Tensor:
        cells = self.grid[0] * self.grid[1]
        if cells > _MAX_SPREAD_CELLS:
            return features
        places = np.indices(self.grid).reshape(2, -1).T / self.grid
        # A cell would otherwise keep nearly all the weight for itself.
        penalty = np.square(places[:, None] - places).sum(axis=-1) / (2 * _REACH**2) + 50 * np.eye(cells)
        vectors = math.unit(ops.reshape(vectors, (-1, cells, vectors.shape[-1])))
        similarity = _SIMILARITY * ops.matmul(vectors, ops.swapaxes(vectors, 1, 2))
        affinity = ops.softmax(ops.subtract(similarity, penalty.astype("float32")))
        spread = ops.reshape(features, (-1, cells, features.shape[-1]))
        for _ in range(_HOPS):
            spread = ops.matmul(affinity, spread)
        return ops.reshape(spread, (-1, *features.shape[1:]))

    def terms(self, features: Tensor, vectors: Tensor, occlusion: Tensor) -> Tensor:
        """`features`, and each cell's resemblance to the hidden and to the visible region of its own image.

        An occluder looks like itself, so this finds the parts of it that could pass for the object.
        """
        cells = self.grid[0] * self.grid[1]
        vectors = math.unit(ops.reshape(vectors, (-1, cells, vectors.shape[-1])))
        hidden = ops.reshape(occlusion, (-1, 1, cells))
        means = ops.matmul(ops.concatenate([hidden, 1 - hidden], axis=1) / cells, vectors)
        resemblances = ops.matmul(vectors, ops.swapaxes(means / (math.lengths(means) + _SMALL_REGION), 1, 2))
        return ops.concatenate([features, ops.reshape(resemblances, (-1, *self.grid, 2))], axis=-1)

    def call(self, features: Tensor, vectors: Tensor, occlusion: Tensor) -> Tensor:
        for step in range(ROUNDS):
            terms = self.terms(features, vectors, occlusion)
            occlusion = ops.sigmoid(ops.sum(terms * self.kernel[step], axis=-1) + self.bias[step])
        return occlusion
