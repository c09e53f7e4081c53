"""A `Network` that also has what the boxes of a frame need."""

import dataclasses

import keras
from keras import ops

from keras_compnet._core.types import Tensor
from keras_compnet.frames.box_head import BoxHead
from keras_compnet.frames.plain_masks import PLAIN_SHAPE
from keras_compnet.inference.network import Network, Outputs


@dataclasses.dataclass(frozen=True)
class FrameNetwork(Network):
    box_head: BoxHead
    keep_aspect: bool
    check_boxes: bool

    def new_layers(self) -> dict[str, keras.Layer | None]:
        return super().new_layers() | {"box_head": BoxHead(self.head.num_classes, self.head.shapes)}

    def without_mask_head(self, seen: Outputs, best: Tensor, contexts: Tensor, boxes: Tensor) -> Outputs:
        """What stands in for the mask head's outputs. A model that has seen no frames lets no box grow."""
        return seen | {"truncation": 0 * boxes, "growth": 0 * boxes}

    def shapes_of(self, labels: Tensor) -> Tensor:
        """`(B, shapes, h, w)`: the shapes that each box's object may have, if there is no mask head."""
        return ops.multiply(ops.ones_like(labels, "float32")[:, None, None, None], PLAIN_SHAPE)
