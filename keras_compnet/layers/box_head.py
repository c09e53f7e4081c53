"""All that a model learns from whole frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.auxiliary_classifier import AuxiliaryClassifier
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.depth_order import DepthOrder
from keras_compnet.layers.mask_head import GRID, MARGIN, MaskHead, Projection
from keras_compnet.layers.shape_priors import SIZE, ShapePriors
from keras_compnet.structures import geometry

_BOX = np.array([0.0, 0.0, 1.0, 1.0])
_CONTEXT = geometry.grown(_BOX, MARGIN)
_TO_CONTEXT = geometry.interpolation(SIZE[0], _BOX[::2], _CONTEXT[::2], GRID)
_TO_BOX = geometry.interpolation(GRID, _CONTEXT[::2], _BOX[::2], SIZE[0])
# The mask head learns from blurred masks, so it spreads some doubt over every object. This takes it back.
_SHARPENING = 1.5
# The compositional head's map is the weaker of the two, but its mistakes are other ones.
_HEAD_SHARE = 0.25
_BY_CLASS = ("trained_on", "shape_priors.", "classifier.")


class BoxHead(Float32Layer):
    """It starts with plain shapes and no opinions. No gradient of `fit` reaches it."""

    def __init__(self, num_classes: int, shapes: Sequence[Shape], **kwargs: Any) -> None:
        """`shapes` are those of the feature grids, finest first."""
        super().__init__(**kwargs)
        self.fine = Projection(shapes[0][-1], GRID, name="fine")
        self.coarse = Projection(shapes[-1][-1], GRID // 2, name="coarse")
        self.channels = self.fine.units, self.coarse.units
        self.mask_head = MaskHead(self.channels, name="mask_head")
        self.shape_priors = ShapePriors(num_classes, name="shape_priors")
        self.depth_order = DepthOrder(name="depth_order")
        self.classifier = AuxiliaryClassifier(num_classes, self.channels, name="classifier")
        self.learnt = self.add_state("learnt", (), "zeros")
        self.stale = self.add_state("stale", (), "zeros")  # whether the backbone has been trained since
        self.context_size = self.add_state("context_size", (2,), "zeros")  # at which it sees a box with its margin
        self.trained_on = self.add_state("trained_on", (num_classes,), "zeros")
        self.saved_by_model = True
        for layer in self.parts:
            layer.saved_by_model = True
        self.built = True

    @property
    def parts(self) -> list[Float32Layer]:
        return [self.fine, self.coarse, self.mask_head, self.shape_priors, self.depth_order, self.classifier]

    @property
    def ready(self) -> bool:
        return bool(to_numpy(self.learnt))

    def inputs(self, features: Sequence[Tensor], boxes: Tensor, labels: Tensor) -> list[Tensor]:
        """The mask head's. It knows a class only by its shape and its aspect, so classes may come and go."""
        shapes, typical, known = self.shape_priors.of(labels)
        expected = math.resample(ops.mean(shapes, axis=1), _TO_CONTEXT, _TO_CONTEXT)
        aspects = geometry.log_aspect(boxes)
        ratios = [ops.clip(one, -2, 2)[:, None, None] + 0 * expected for one in (aspects, known * (aspects - typical))]
        return [self.fine(features[0]), self.coarse(features[-1]), 2 * ops.stack([expected, *ratios], axis=-1)]

    def call(self, inputs: Sequence[Tensor], occlusion: Tensor = None) -> dict[str, Tensor]:
        """Where each object is `hidden`, by the head's map too, and how far it reaches beyond its box."""
        odds, truncation, deltas = self.mask_head(inputs)
        odds = math.resample(odds, _TO_BOX, _TO_BOX)
        if occlusion is not None:
            odds = odds + _HEAD_SHARE * (math.logit(occlusion, 1e-3) - odds)
        return {
            "hidden": ops.sigmoid(_SHARPENING * odds),
            "truncation": ops.sigmoid(truncation),
            "deltas": ops.exp(ops.clip(deltas, 0, 1.5)) - 1,
        }

    def _named_weights(self) -> dict[str, keras.Variable]:
        inner = {f"{layer.name}.{weight.name}": weight for layer in self.parts for weight in layer.weights}
        return {one.name: one for one in (self.learnt, self.stale, self.context_size, self.trained_on)} | inner

    def arrays(self) -> dict[str, np.ndarray]:
        """Its weights by name."""
        return {name: np.array(to_numpy(weight)) for name, weight in self._named_weights().items()}

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        weights = self._named_weights()
        if {name: np.shape(value) for name, value in arrays.items()} != {n: tuple(w.shape) for n, w in weights.items()}:
            raise ValueError("What was learnt from frames is damaged, or is of a model with other classes or features.")
        for name, weight in weights.items():
            weight.assign(np.asarray(arrays[name], "float32"))

    def inherit(self, other: "BoxHead", labels: np.ndarray) -> None:
        """Take what `other` has learnt. Each class here is that of `labels` there, or is new if that is -1."""
        own, arrays = self.arrays(), other.arrays()
        for name in (name for name in own if name.startswith(_BY_CLASS)):
            own[name][labels >= 0] = arrays[name][labels[labels >= 0]]
            arrays[name] = own[name]
        self.assign(arrays)
