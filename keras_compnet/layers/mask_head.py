"""A small network on the features of a box and its margin: where is the object hidden, and is the box too short?"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.base import Float32Layer

MARGIN, GRID = 0.25, 14
# The log ratio by which an object typically reaches beyond an edge that cuts it.
_TYPICAL_DELTA = 0.35
_CHANNELS, _WIDTH, _DROPOUT = 128, 32, 0.3


def compressed(features: Tensor) -> Tensor:
    return ops.sign(features) * ops.sqrt(ops.abs(features))


class Projection(Float32Layer):
    """Takes one feature layer to its leading axes, partly whitened, on a grid of `side` cells."""

    def __init__(self, channels: int, side: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.side, self.units, self.built = side, min(channels, _CHANNELS), True
        self.centre = self.add_state("centre", (channels,), "zeros")
        self.axes = self.add_state("axes", (channels, self.units), "zeros")

    def call(self, features: Tensor) -> Tensor:
        planes = ops.transpose(ops.matmul(compressed(features) - self.centre, self.axes), (0, 3, 1, 2))
        matrices = (
            (math.area_matrix if size > self.side else math.interpolation_matrix)(size, self.side)
            for size in features.shape[1:3]
        )
        return ops.transpose(math.resample_planes(planes, *matrices), (0, 2, 3, 1))


def _halved(grid: Tensor) -> Tensor:
    return ops.average_pool(grid, 2, 2, "same", data_format="channels_last")


def _resized(grid: Tensor, side: int) -> Tensor:
    return ops.image.resize(grid, (side, side), data_format="channels_last")


class MaskHead(Float32Layer):
    """Takes a fine and a coarse projection, and three planes of what the class and the box lead one to expect.

    It gives, over the box and its margin, the log odds that a cell is hidden; and for each edge, the log odds that it
    cuts the object, and the log ratio by which the object then reaches beyond it. Only with a `seed` can it be trained.
    """

    def __init__(self, channels: Sequence[int], seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        shapes: dict[str, Shape] = {
            "fine": (channels[0], _WIDTH),
            "known": (3, _WIDTH),
            "coarse": (channels[1], _WIDTH),
            **dict.fromkeys(["near", "far", "merged"], (3, 3, _WIDTH, _WIDTH)),
            "gist": (16 * _WIDTH, 2 * _WIDTH),
            "expected": (2 * _WIDTH, 16 * _WIDTH),
            "hidden": (_WIDTH, 1),
            "edges": (18 * _WIDTH, 8),
        }
        learns = seed is not None
        seeds = np.random.default_rng(seed).integers(2**31, size=len(shapes)).tolist()
        for (name, shape), own_seed in zip(shapes.items(), seeds, strict=True):
            start = keras.initializers.VarianceScaling(1 / 3, distribution="uniform", seed=own_seed)
            setattr(
                self, f"{name}_kernel", self.add_state(f"{name}_kernel", shape, start if learns else "zeros", learns)
            )
            setattr(self, f"{name}_bias", self.add_state(f"{name}_bias", shape[-1:], "zeros", learns))
        self.seed_generator = keras.random.SeedGenerator(seed) if learns else None
        self.built = True

    def _linear(self, name: str, x: Tensor) -> Tensor:
        kernel, bias = getattr(self, f"{name}_kernel"), getattr(self, f"{name}_bias")
        if len(kernel.shape) == 2:
            return ops.matmul(x, kernel) + bias
        return ops.conv(x, kernel, padding="same", data_format="channels_last") + bias

    def _dropped(self, x: Tensor) -> Tensor:
        if self.seed_generator is None:
            return x
        return keras.random.dropout(x, _DROPOUT, (None, *[1] * (len(x.shape) - 2), None), self.seed_generator)

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        fine, coarse, known = inputs
        cells = self._linear("fine", self._dropped(fine)) + self._linear("known", known)
        grid = ops.relu(_halved(ops.relu(cells)) + self._linear("coarse", self._dropped(coarse)))
        for name in ("near", "far"):
            grid = grid + ops.relu(self._linear(name, grid))
        layout = self._dropped(ops.reshape(_halved(grid), (-1, 16 * _WIDTH)))
        gist = ops.relu(self._linear("gist", layout))
        expected = ops.reshape(self._linear("expected", gist), (-1, 4, 4, _WIDTH))
        grid = self._linear("merged", grid + _resized(expected, GRID // 2))
        hidden = self._linear("hidden", ops.relu(_resized(grid, GRID) + cells))
        edges = self._linear("edges", ops.concatenate([gist, layout], axis=1))
        return [hidden[..., 0], edges[:, :4], edges[:, 4:] / 4 + _TYPICAL_DELTA]
