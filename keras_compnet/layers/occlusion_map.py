from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_compnet import math
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.part_model import Likelihoods
from keras_compnet.math import Shape, Tensor

ROUNDS = 2
_BLUR = 0.05
# Shrinks the mean feature of a region that covers about this share of the image or less.
_SMALL_REGION = 0.05


class OcclusionMap(Float32Layer):
    """Turns the winning class's posterior into a calibrated probability that each cell is hidden.

    Each round is a logistic regression, fitted by `adapt`, on `terms`.
    """

    def __init__(self, levels: int, grid: Shape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid = grid
        self.kernel = self.add_state("kernel", (ROUNDS, 3 * levels + 2), "zeros")
        self.bias = self.add_state("bias", (ROUNDS,), "zeros")
        self.built = True

    def cues(self, levels: Sequence[Likelihoods], norms: Sequence[Tensor], result: dict[str, Tensor]) -> Tensor:
        """`(B, H, W, 3 layers)`: `O − E` for the winner and for the average class, and the log norm, blurred."""
        cues = []
        for (objects, occluders, _), norm in zip(levels, norms, strict=True):
            height, width = norm.shape[1:]
            objects = ops.reshape(objects, (-1, height * width, result["winner"].shape[1]))
            occluders = ops.reshape(occluders, (-1, height * width, occluders.shape[-1]))
            if result["winning_occluder"].shape[1] > 1:
                occluders = ops.matmul(occluders, result["winning_occluder"])
            rival = ops.max(occluders, axis=-1, keepdims=True)
            odds = rival - ops.matmul(objects, result["winner"]), rival - ops.mean(objects, axis=-1, keepdims=True)
            rows, columns = (
                np.dot(math.blur_matrix(size, _BLUR), math.interpolation_matrix(own, size))
                for own, size in zip((height, width), self.grid, strict=True)
            )
            cues += [math.resample(ops.reshape(x, (-1, height, width)), rows, columns) for x in (*odds, ops.log(norm))]
        return ops.stack(cues, axis=-1)

    def terms(self, cues: Tensor, vectors: Tensor, occlusion: Tensor) -> Tensor:
        """`cues`, and each cell's resemblance to the hidden and to the visible region of its own image.

        An occluder looks like itself, so this finds the parts of it that could pass for the object.
        """
        cells = self.grid[0] * self.grid[1]
        vectors = math.unit(ops.reshape(vectors, (-1, cells, vectors.shape[-1])))
        hidden = ops.reshape(occlusion, (-1, 1, cells))
        means = ops.matmul(ops.concatenate([hidden, 1 - hidden], axis=1) / cells, vectors)
        resemblances = ops.matmul(vectors, ops.swapaxes(means / (math.lengths(means) + _SMALL_REGION), 1, 2))
        return ops.concatenate([cues, ops.reshape(resemblances, (-1, *self.grid, 2))], axis=-1)

    def call(self, cues: Tensor, vectors: Tensor, occlusion: Tensor) -> Tensor:
        for weights, bias in zip(ops.unstack(self.kernel), ops.unstack(self.bias), strict=True):
            occlusion = ops.sigmoid(ops.sum(self.terms(cues, vectors, occlusion) * weights, axis=-1) + bias)
        return occlusion
