"""An anchor-free dense head in the manner of FCOS. Each cell scores the classes and votes for its object's boxes."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.math import class_probabilities, product
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.backbones.stages import EARLY_CHANNELS
from keras_compnet.frames.projection import Projection
from keras_compnet.layers.base import UNet

STRIDE = 8
# The strides of its three feature grids. An image's sides must be multiples of the last.
STRIDES = STRIDE, 2 * STRIDE, 4 * STRIDE
# A box's size is the root of its area. The head learns these sizes, and an image pyramid brings larger ones to them.
MIN_SIZE, MAX_SIZE = 20, 116
_TYPICAL_SIZE, _PRIOR_LOGIT, _MIN_SPREAD = 64.0, -4.0, 0.015
_UNITS, _FINE_WIDTH, _WIDTH, _COLOUR_PLANES, _DROPOUT = (48, 160, 160), 32, 96, 12, 0.25


def _triangle_filter(source: Tensor, target: Tensor, step: Tensor) -> Tensor:
    """`(target, source)` weights of antialiased linear interpolation. Rows past the source's end are zero."""
    places, centres = (ops.cast(ops.arange(count), "float32") + 0.5 for count in (source, target))
    weights = ops.relu(1 - ops.abs(places - step * centres[:, None]) / ops.maximum(step, 1.0))
    inside = ops.cast(step * centres[:, None] < ops.cast(source, "float32"), "float32")
    return weights * inside / ops.maximum(ops.sum(weights, axis=1, keepdims=True), 1e-9)


def resized(grids: Tensor, size: Sequence[Tensor], steps: Sequence[Tensor] | None = None) -> Tensor:
    """`(B, H, W, D)` grids at a `size` that may be a tensor. They are read in `steps`, or else stretched to it."""
    (_, height, width, _), depth = ops.shape(grids), grids.shape[-1]
    if steps is None and all(isinstance(one, int) for one in (height, width, *size)) and (height, width) == tuple(size):
        return grids
    sides = list(zip((height, width), size, strict=True))
    steps = steps or [ops.cast(old, "float32") / ops.cast(new, "float32") for old, new in sides]
    rows, columns = (_triangle_filter(*pair, step) for pair, step in zip(sides, steps, strict=True))
    grids = ops.matmul(rows[None], ops.reshape(grids, (-1, height, width * depth)))
    return ops.reshape(ops.matmul(columns[None], ops.reshape(grids, (-1, width, depth))), (-1, *size, depth))


def _unfolded(grids: Tensor) -> Tensor:
    """Each cell's channels, spread over two by two cells (depth to space)."""
    (_, height, width, _), depth = ops.shape(grids), grids.shape[-1] // 4
    blocks = ops.transpose(ops.reshape(grids, (-1, width, 2, 2 * depth)), (0, 2, 1, 3))
    return ops.reshape(blocks, (-1, 2 * height, 2 * width, depth))


def _colours(images: Tensor) -> Tensor:
    """The mean colours of each cell's four quarters, as channels."""
    _, height, width, _ = ops.shape(images)
    means = ops.average_pool(ops.cast(images, "float32"), STRIDE // 2, STRIDE // 2, data_format="channels_last")
    blocks = ops.transpose(ops.reshape(means / 64 - 2, (-1, 2, width // STRIDE, 6)), (0, 2, 1, 3))
    return ops.reshape(blocks, (-1, height // STRIDE, width // STRIDE, _COLOUR_PLANES))


def _boxes(log_distances: Tensor) -> Tensor:
    """The `(B, h, w, 4)` boxes whose edges lie at these distances from the cells' centres."""
    _, height, width, _ = ops.shape(log_distances)
    down, across = (STRIDE * (ops.cast(ops.arange(count), "float32") + 0.5) for count in (height, width))
    cells = ops.stack([across + 0 * down[:, None], down[:, None] + 0 * across], axis=-1)
    distances = _TYPICAL_SIZE / 2 * ops.exp(ops.clip(log_distances, -4, 4)) - STRIDE / 2
    return ops.concatenate([cells - distances[..., :2], cells + distances[..., 2:]], axis=-1)


def _initializer(name: str, seed: int) -> keras.Initializer:
    return keras.initializers.VarianceScaling(0.02 if name in ("classes", "boxes") else 1.0, "fan_in", "uniform", seed)


class DenseHead(UNet):
    """It detects the classes that are `known`. Only with a `seed` can it be trained."""

    def __init__(self, num_classes: int, shapes: Sequence[Shape], seed: int | None = None, **kwargs: Any) -> None:
        """`shapes` are those of the model's feature grids, finest first."""
        super().__init__(**kwargs)
        self.early = Projection(EARLY_CHANNELS, _UNITS[0], name="early")
        self.fine = Projection(shapes[0][-1], _UNITS[1], name="fine")
        self.coarse = Projection(shapes[-1][-1], _UNITS[2], name="coarse")
        square = 3, 3, _WIDTH, _WIDTH
        layers: dict[str, Shape] = {"stage_0": (self.early.units + _COLOUR_PLANES, _FINE_WIDTH)}
        layers |= {"down_1": (3, 3, _FINE_WIDTH, _WIDTH), "stage_1": (self.fine.units, _WIDTH)}
        layers |= {"down_2": square, "stage_2": (self.coarse.units, _WIDTH), "context": square}
        layers |= {"spread": (_WIDTH, 4 * _WIDTH), "up_0": square, "up_1": square}
        layers |= {"classes": (_WIDTH, 4 * num_classes), "boxes": (_WIDTH, 4 * 12)}
        self.add_layers(layers, seed, _initializer)
        self.anchors = self.add_state("anchors", (num_classes, 4), "zeros", seed is not None)
        self.known = self.add_state("known", (num_classes,), "zeros")
        # These are the mean and the variance of the log of each class's size, as a share of the frame's.
        self.sizes = self.add_state("sizes", (num_classes, 2), "zeros")
        self.calibration = self.add_state("calibration", (2,), "zeros")
        self.seed_generator = None if seed is None else keras.random.SeedGenerator(seed)
        self.built = True

    @property
    def projections(self) -> list[Projection]:
        return [self.early, self.fine, self.coarse]

    def inherit(self, other: "DenseHead", labels: np.ndarray) -> None:
        """Takes what `other` has learnt. Each class here is that of `labels` there, or is new if that is -1."""
        for weight, theirs in zip(self.weights, other.weights, strict=True):
            value = to_numpy(theirs)
            if weight.name.startswith("classes_"):
                value = value.reshape(*value.shape[:-1], 4, -1)[..., labels] * (labels >= 0)
                # A new class must have no share in the choice of an anchor.
                value = (value - 30 * (labels < 0) * (weight.name == "classes_bias")).reshape(weight.shape)
            elif weight.name in ("anchors", "known", "sizes"):
                value = (value[labels].T * (labels >= 0)).T
            weight.assign(value.astype("float32"))

    def looks(self, stages: Sequence[Tensor], images: Tensor) -> list[Tensor]:
        """Its inputs, from three of the backbone's grids and the images that they come from."""
        _, height, width, _ = ops.shape(images)
        pairs = zip(self.projections, stages, STRIDES, strict=True)
        early, *later = (resized(layer(grid), (height // step, width // step)) for layer, grid, step in pairs)
        return [ops.concatenate([early, _colours(images)], axis=-1), *later]

    def _dropped(self, grids: Tensor) -> Tensor:
        if self.seed_generator is None:
            return grids
        return keras.random.dropout(grids, _DROPOUT, (None, 1, 1, None), self.seed_generator)

    def call(self, looks: Sequence[Tensor]) -> list[Tensor]:
        """For each cell the classes' logits, the whole box, the visible box, and the whole box's likely errors."""
        early, fine, coarse = looks
        grid = self._linear("down_1", ops.relu(self._linear("stage_0", early)), 2)
        grid = ops.relu(grid + self._linear("stage_1", self._dropped(fine)))
        context = ops.relu(self._linear("down_2", grid, 2) + self._linear("stage_2", self._dropped(coarse)))
        context = context + ops.relu(self._linear("context", context))
        grid = ops.relu(self._linear("up_0", grid + _unfolded(self._linear("spread", context))))
        grid = grid + ops.relu(self._linear("up_1", grid))
        deltas = _unfolded(self._linear("boxes", grid)) / 2
        logits = _unfolded(self._linear("classes", grid)) + np.float32(_PRIOR_LOGIT)
        # Each class has its usual shape. It gets few updates, so this factor makes each of them larger.
        anchors = 4 * product(class_probabilities(2 * ops.stop_gradient(logits)), self.anchors)
        spreads = _MIN_SPREAD + 0.1 * ops.exp(ops.clip(2 * deltas[..., 8:], -4, 3))
        return [logits, _boxes(anchors + deltas[..., :4]), _boxes(anchors + deltas[..., 4:8]), spreads]
