"""The detector's layers, and the network that has them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Shape
from keras_compnet.detection.dense_head import DenseHead
from keras_compnet.frames.network import FrameNetwork
from keras_compnet.layers.base import Float32Layer, LayerList


class Detector(Float32Layer):
    """Its dense heads, each with classes of its own. Classes that are added later get another, so none is forgotten."""

    def __init__(self, count: int, num_classes: int, shapes: Sequence[Shape], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count, self.built = count, True
        self.dense_heads = LayerList("dense_head", [DenseHead(num_classes, shapes) for _ in range(count)])
        self.stale = self.add_state("stale", (), "zeros")  # whether the backbone has been trained since
        self.tiled = self.add_state("tiled", (), "zeros")  # whether the backbone takes images of one size only

    @property
    def known(self) -> np.ndarray:
        """`(heads, classes)`: which classes each head detects."""
        return np.array([to_numpy(self.dense_heads[place].known) > 0 for place in range(self.count)])

    @property
    def used(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.known.any(axis=1)).tolist())

    @property
    def ready(self) -> bool:
        return bool(self.used)

    def inherit(self, other: "Detector", labels: np.ndarray) -> None:
        """Takes what `other` has learnt. Each class here is that of `labels` there, or is new if that is -1."""
        for place, old in enumerate(other.used):
            self.dense_heads[place].inherit(other.dense_heads[old], labels)
        for own, theirs in ((self.stale, other.stale), (self.tiled, other.tiled)):
            own.assign(to_numpy(theirs))


@dataclasses.dataclass(frozen=True)
class DetectionNetwork(FrameNetwork):
    detector: Detector | None

    def new_layers(self) -> dict[str, keras.Layer | None]:
        detector = self.detector and Detector(self.detector.count, self.head.num_classes, self.head.shapes)
        return super().new_layers() | {"detector": detector}
