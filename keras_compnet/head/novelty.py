from typing import Any

from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.part_model import PartModel

# This is above any score, so that a model rejects nothing until its threshold is calibrated.
NO_THRESHOLD = 100.0
# From this hidden share up, the score rises by one to that of an image with nothing to see.
TOO_HIDDEN = 0.6


class Novelty(Float32Layer):
    """Scores "this is none of the classes, or too little is visible"."""

    saved_as = "novelty"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # The allowance is how much a known object's mismatch grows with the share of it that is hidden.
        self.allowance = self.add_state("allowance", (), "zeros")
        self.threshold = self.add_state("threshold", (), NO_THRESHOLD)
        self.rate = self.add_state("rate", (), 0.05)  # of false rejections, which the threshold was set for
        self.built = True

    @property
    def rejects(self) -> bool:
        return self.rejection_threshold is not None

    @property
    def rejection_threshold(self) -> float | None:
        return value if (value := float(to_numpy(self.threshold))) < NO_THRESHOLD else None

    @staticmethod
    def mismatch(part: PartModel, vectors: Tensor, result: dict[str, Tensor]) -> Tensor:
        """One minus the cosine between the features seen and those that the winning mixture expects.

        Both are averaged over the cells that hold its evidence. That cancels much of each cell's noise.
        """
        if not (part.stock.kernels and part.stock.mixtures):
            # Other layers do not say which features they expect, so the score goes by the lack of evidence.
            return 1 / (1 + ops.sum(result["evidence"], axis=(1, 2)))
        height, width = part.mixtures.grid
        evidence = math.resize(result["evidence"], (height, width), math.area_matrix)
        weights = ops.reshape(evidence, (-1, height * width))
        weights = weights / (ops.sum(weights, axis=1, keepdims=True) + 1e-9)
        seen = ops.matmul(weights[:, None], math.unit(ops.reshape(vectors, (-1, height * width, vectors.shape[-1]))))
        use = part.mixtures.kernel_use(weights, result["winner"][-1])
        expected = ops.matmul(use, ops.transpose(part.kernels.directions))
        return 1 - ops.sum(math.unit(seen[:, 0]) * math.unit(expected), axis=-1)

    def call(self, mismatch: Tensor, hidden_share: Tensor) -> Tensor:
        excused = ops.minimum(hidden_share, TOO_HIDDEN)
        return mismatch - excused * self.allowance + (hidden_share - excused) / (1 - TOO_HIDDEN)
