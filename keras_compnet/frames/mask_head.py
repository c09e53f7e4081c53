"""A small U-Net on a box and its margin: where is the object seen, where is it hidden, and is the box too short?"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.frames.depth_order import prior_odds, same_object
from keras_compnet.layers.base import UNet
from keras_compnet.structures import geometry

MARGIN = 0.25
SIDES = (32, 16, 8, 4)
GRID = SIDES[0], SIDES[0]
# These index the last axis of the mask head's maps.
BACKGROUND, VISIBLE, HIDDEN = range(3)
# This box stands for a missing neighbour.
FAR_BOX = np.array([-1e5, -1e5, -9e4, -9e4], "float32")
_WIDTHS, _GLOBAL_UNITS, _LAYOUT_PLANES, _COLOUR_PLANES, _DROPOUT = (24, 40, 64, 64), 96, 8, 12, 0.15
_ACROSS = np.tile(np.linspace(-1, 1, SIDES[0], dtype="float32"), (SIDES[0], 1))


class Layout(NamedTuple):
    """What is known of some boxes before their pixels are read."""

    windows: Tensor  # the boxes that the head looks at, with `MARGIN`
    boxes: Tensor  # as they were given
    bounds: Tensor  # of the frame
    neighbours: Tensor  # (B, K, 4)
    visible_only: Tensor  # (B,)

    def planes(self, order_prior: Tensor) -> Tensor:
        xp, contexts = geometry.namespace(*self, order_prior), geometry.grown(self.windows, MARGIN)
        odds = prior_odds(self.neighbours, self.boxes[:, None], order_prior, self.visible_only[:, None])
        in_front = (1 + xp.tanh(odds / 2))[..., None] / 2
        rows, columns = geometry.plain_profiles(self.neighbours, contexts[:, None], GRID)
        front, behind = (xp.matmul(xp.swapaxes(rows * share, 1, 2), columns) for share in (in_front, 1 - in_front))
        in_frame, in_box = (geometry.coverage(one, contexts, GRID) for one in (self.bounds, self.boxes))
        scalars = self.visible_only, xp.clip(geometry.log_aspect(self.windows), -2, 2)
        constants = [
            xp.add(0 * in_box, one) for one in (*(x[:, None, None] for x in scalars), _ACROSS, _ACROSS.T.copy())
        ]
        return xp.stack([xp.minimum(front, 1), xp.minimum(behind, 1), 1 - in_frame, in_box, *constants], axis=-1)


def nearness(boxes: Tensor, others: Tensor) -> Tensor:
    """The area of another object's box that the head sees when it looks at a box."""
    shared = geometry.shared_area(geometry.grown(boxes, MARGIN), others)
    return geometry.namespace(shared).where(same_object(boxes, others), 0.0, shared)


def colours(images: Tensor) -> Tensor:
    """The colours of two by two pixels for each cell, as channels."""
    side = SIDES[0]
    pixels = math.regrid(ops.cast(images, "float32") / 64 - 2, 2 * side)
    blocks = ops.transpose(ops.reshape(pixels, (-1, 2, side, 6)), (0, 2, 1, 3))
    return ops.reshape(blocks, (-1, side, side, _COLOUR_PLANES))


def given_planes(own: np.ndarray, others: np.ndarray, known: np.ndarray | bool) -> np.ndarray:
    """Input planes from a segmenter's visible masks: an object's `own`, if that is `known`, and the `others`."""
    return np.stack([(2 * own - 1) * known, others], axis=-1)


def to_deltas(growth: Tensor) -> Tensor:
    xp = geometry.namespace(growth)
    return xp.sign(growth) * xp.log1p(xp.abs(growth))


def to_growth(deltas: Tensor) -> Tensor:
    return ops.sign(deltas) * (ops.exp(ops.minimum(ops.abs(deltas), 2.2)) - 1)


def _initializer(name: str, seed: int) -> keras.Initializer:
    scale = 0.05 if name in ("maps", "edges") else 1.0
    return keras.initializers.VarianceScaling(scale, distribution="uniform", seed=seed)


class MaskHead(UNet):
    """It takes a projection for each of `SIDES`, `colours`, `Layout.planes`, `given_planes`, and one-hot classes.

    In the last two, zeros say nothing. It gives the logits of each cell, and for each edge the log odds that it cuts
    the object and the delta from the window to the whole box. Only with a `seed` can it be trained.
    """

    def __init__(self, num_classes: int, channels: Sequence[int], seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        widths, cells = _WIDTHS, SIDES[-1] ** 2
        shapes: dict[str, Shape] = {"down_0": (3, 3, _COLOUR_PLANES + _LAYOUT_PLANES + 2, widths[0])}
        for level, width in enumerate(widths):
            shapes[f"stage_{level}"] = channels[level], width
            if level:
                shapes[f"down_{level}"] = 3, 3, widths[level - 1], width
                shapes[f"narrow_{level}"] = width, widths[level - 1]
                shapes[f"up_{level}"] = 3, 3, widths[level - 1], widths[level - 1]
        shapes |= {"gist": (cells * widths[-1], _GLOBAL_UNITS), "shape": (_GLOBAL_UNITS, cells * widths[-1])}
        shapes |= {"maps": (widths[0], 3), "edges": (_GLOBAL_UNITS + cells * widths[1], 8)}
        learns = seed is not None
        self.add_layers(shapes, seed, _initializer)
        # Each class has a gain and a shift for every level's channels (FiLM conditioning).
        self.embeddings = self.add_state("embeddings", (num_classes, 2, sum(widths)), "zeros", learns)
        self.seed_generator = keras.random.SeedGenerator(seed) if learns else None
        self.built = True

    def _dropped(self, x: Tensor) -> Tensor:
        if self.seed_generator is None:
            return x
        return keras.random.dropout(x, _DROPOUT, (None, *[1] * (len(x.shape) - 2), None), self.seed_generator)

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        *stages, pixels, planes, given, classes = inputs
        # A class's embedding gets few updates, so this factor makes each of them larger.
        styles = 3 * ops.matmul(classes, ops.reshape(self.embeddings, (classes.shape[-1], -1)))
        gains, shifts = ops.split(styles[:, None, None], 2, axis=-1)
        grid, skips = ops.concatenate([pixels, 2 * planes, 2 * given], axis=-1), []
        for level, stage in enumerate(stages):
            own = slice(sum(_WIDTHS[:level]), sum(_WIDTHS[: level + 1]))
            grid = self._linear(f"down_{level}", grid, 2 if level else 1)
            grid = grid + self._linear(f"stage_{level}", self._dropped(stage) if level else stage)
            grid = ops.relu(grid * (1 + gains[..., own]) + shifts[..., own])
            skips.append(grid)
        gist = ops.relu(self._linear("gist", self._dropped(ops.reshape(grid, (-1, SIDES[-1] ** 2 * _WIDTHS[-1])))))
        grid = grid + ops.reshape(self._linear("shape", gist), (-1, *grid.shape[1:]))
        for level in (3, 2, 1):
            grid = skips[level - 1] + self._doubled(self._linear(f"narrow_{level}", grid), "bilinear")
            grid = skips[level - 1] = ops.relu(self._linear(f"up_{level}", grid))
        step = SIDES[1] // SIDES[-1]
        pooled = ops.average_pool(skips[1], step, step, data_format="channels_last")
        edges = self._linear("edges", ops.concatenate([gist, ops.reshape(pooled, (-1, 16 * _WIDTHS[1]))], axis=1))
        return [self._linear("maps", grid), ops.concatenate([edges[:, :4], edges[:, 4:] / 4], axis=1)]
