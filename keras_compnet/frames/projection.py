"""Projects a feature layer on its principal axes, partly whitened."""

from typing import Any

from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.layers.base import Float32Layer


def compressed(features: Tensor) -> Tensor:
    xp = math.namespace(features)
    return xp.sign(features) * xp.sqrt(xp.abs(features))


class Projection(Float32Layer):
    """It reads up to `channels` channels, and gives a grid of `side` cells, or else of its own size."""

    def __init__(self, channels: int, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.channels, self.units, self.built = channels, min(channels, units), True
        self.centre = self.add_state("centre", (channels,), "zeros")
        self.axes = self.add_state("axes", (channels, self.units), "zeros")

    def call(self, features: Tensor, *, side: int | None = None) -> Tensor:
        count = min(int(features.shape[-1]), self.channels)
        grid = ops.matmul(compressed(features[..., :count]) - self.centre[:count], self.axes[:count])
        return grid if side is None else math.regrid(grid, side)
