"""All that a model learns from whole frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.backbones.stages import EARLY_CHANNELS
from keras_compnet.frames.auxiliary_classifier import AuxiliaryClassifier, pooled
from keras_compnet.frames.depth_order import DepthOrder
from keras_compnet.frames.mask_head import SIDES, VISIBLE, MaskHead, colours, to_growth
from keras_compnet.frames.plain_masks import PLAIN_SHAPE
from keras_compnet.frames.projection import Projection
from keras_compnet.layers.base import Float32Layer
from keras_compnet.structures import geometry

# These are the values of `learnt`, and the weights that each leaves unused. Formats 6 to 8 learnt only coarse maps.
NOTHING, COARSE_MAPS, MASKS = range(3)
_UNUSED = {NOTHING: ("",), COARSE_MAPS: ("mask_head.", "early_", "visible_only"), MASKS: ()}
_RETIRED = "coarse_head.", "shape_priors."
_BY_CLASS = ("trained_on", "shape_priors.", "classifier.", "mask_head.embeddings")


class BoxHead(Float32Layer):
    """The layers that judge a frame's boxes. `frames.fitting` sets their weights, and `fit` sends them no gradient."""

    def __init__(self, num_classes: int, shapes: Sequence[Shape], **kwargs: Any) -> None:
        """`shapes` are those of the feature grids, finest first."""
        super().__init__(**kwargs)
        self.early_0 = Projection(EARLY_CHANNELS, 32, name="early_0")
        self.early_1 = Projection(EARLY_CHANNELS, 48, name="early_1")
        self.fine = Projection(shapes[0][-1], 128, name="fine")
        self.coarse = Projection(shapes[-1][-1], 128, name="coarse")
        self.channels = tuple(layer.units for layer in self.projections)
        self.mask_head = MaskHead(num_classes, self.channels, name="mask_head")
        self.depth_order = DepthOrder(name="depth_order")
        self.classifier = AuxiliaryClassifier(num_classes, self.channels[2:], name="classifier")
        self.learnt = self.add_state("learnt", (), "zeros")
        self.stale = self.add_state("stale", (), "zeros")  # whether the backbone has been trained since
        self.context_size = self.add_state("context_size", (2,), "zeros")  # at which it sees a box with its margin
        self.trained_on = self.add_state("trained_on", (num_classes,), "zeros")
        self.visible_only = self.add_state("visible_only", (), "zeros")  # the kind of box that it learnt from
        self.saved_by_model = True
        for layer in self.parts:
            layer.saved_by_model = True
        self.built = True

    @property
    def projections(self) -> list[Projection]:
        return [self.early_0, self.early_1, self.fine, self.coarse]

    @property
    def parts(self) -> list[Float32Layer]:
        return [*self.projections, self.mask_head, self.depth_order, self.classifier]

    @property
    def kind(self) -> int:
        return int(to_numpy(self.learnt))

    @property
    def ready(self) -> bool:
        return self.kind != NOTHING

    def looks(self, stages: Sequence[Tensor], images: Tensor) -> list[Tensor]:
        """Those of the mask head's inputs that come from the pixels."""
        grids = zip(self.projections, stages, SIDES, strict=True)
        return [*(layer(grid, side=side) for layer, grid, side in grids), colours(images)]

    def segment(self, inputs: Sequence[Tensor], windows: Tensor) -> dict[str, Tensor]:
        """The logits of the `maps`, as planes; the edges' `truncation` and `growth`; and the classifier's input."""
        logits, edges = self.mask_head(inputs)
        return {
            "maps": ops.transpose(logits, (0, 3, 1, 2)),
            "truncation": ops.sigmoid(edges[:, :4]),
            "growth": to_growth(edges[:, 4:]),
            "pooled": pooled(inputs[2:4], ops.softmax(logits)[..., VISIBLE], geometry.log_aspect(windows)),
        }

    def _named_weights(self, kind: int | None = None) -> dict[str, keras.Variable]:
        own = self.learnt, self.stale, self.context_size, self.trained_on, self.visible_only
        named = {one.name: one for one in own}
        named |= {f"{layer.name}.{weight.name}": weight for layer in self.parts for weight in layer.weights}
        return {name: one for name, one in named.items() if kind is None or not name.startswith(_UNUSED[kind])}

    def arrays(self, used_only: bool = False) -> dict[str, np.ndarray]:
        """The box head's weights by name."""
        weights = self._named_weights(self.kind if used_only else None)
        return {name: np.array(to_numpy(weight)) for name, weight in weights.items()} | dict(self.retired)

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Sets the weights from `arrays`, which must hold all those that their value of `learnt` uses."""
        retired = {name: value for name, value in arrays.items() if name.startswith(_RETIRED)}
        arrays = {name: value for name, value in arrays.items() if name not in retired}
        weights, kind = self._named_weights(), int(arrays.get("learnt", -1))
        fits = all(name in weights and np.shape(one) == tuple(weights[name].shape) for name, one in arrays.items())
        if not fits or kind not in _UNUSED or self._named_weights(kind).keys() - arrays.keys():
            raise ValueError("What was learnt from frames is damaged, or is of a model with other classes or features.")
        for name, value in arrays.items():
            weights[name].assign(np.asarray(value, "float32"))
        self.keep_retired(retired if kind == COARSE_MAPS else {})

    def inherit(self, other: "BoxHead", labels: np.ndarray) -> None:
        """Take what `other` has learnt. Each class here is that of `labels` there, or is new if that is -1."""
        arrays = other.arrays()
        for name in (name for name in arrays if name.startswith(_BY_CLASS)):
            arrays[name] = arrays[name][labels]
            arrays[name][labels < 0] = PLAIN_SHAPE if name == "shape_priors.shapes" else 0
        self.assign(arrays)
