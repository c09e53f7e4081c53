"""The graph of an export that takes a frame and its boxes."""

import keras
import numpy as np
from keras import ops

from keras_compnet._core.types import Tensor
from keras_compnet.frames.frame_pass import FramePass, Learnt
from keras_compnet.frames.network import FrameNetwork
from keras_compnet.inference.exporting import Serving, Signature
from keras_compnet.inference.network import Outputs
from keras_compnet.structures import geometry

_MAX_COORDINATE = 1e9


def with_masks(found: Outputs) -> Outputs:
    """The fields of a pass as an export gives them."""
    amodal, hidden = found.pop("amodal_maps"), found.pop("hidden_maps")
    found |= {"visible_masks": ops.minimum(amodal, 1 - hidden), "hidden_masks": ops.minimum(amodal, hidden)}
    return found | {"amodal_masks": amodal, "occluded_by": ops.cast(found["occluded_by"], "int32")}


def frame_model(network: FrameNetwork, signature: Signature) -> tuple[list[Tensor], Outputs]:
    learnt = Learnt.of(network)

    def serve(frame: Tensor, boxes: Tensor) -> Outputs:
        count, (height, width) = ops.shape(boxes)[0], ops.shape(frame)[:2]
        bounds = ops.cast(ops.stack([0, 0, width, height]), "float32")
        # The stages take no empty batch, and a graph cannot refuse a box, so a tiny box that hides nothing stands in.
        boxes = ops.concatenate([boxes, bounds[None]])[: ops.maximum(count, 1)]
        finite = ops.sum(ops.abs(boxes), axis=1) < _MAX_COORDINATE
        # tf2onnx makes a product of `where`, which lets NaN and infinity through, unless it tests `isnan`.
        boxes = ops.clip(ops.where(ops.isnan(boxes), 0.0, boxes), -_MAX_COORDINATE, _MAX_COORDINATE)
        valid = ops.logical_and(finite, geometry.shared_area(boxes, bounds) > 0)
        boxes = ops.where(valid[:, None], boxes, np.array([0, 0, 1e-3, 1e-3], "float32"))
        found = with_masks(FramePass(network, learnt, frame, bounds)(boxes, None, signature.visible_only))
        rejected = ops.logical_or(found.pop("rejected"), ops.logical_not(valid))
        for name, part in found.items():
            blank = ops.cast(-1 if name in ("labels", "occluded_by") else 0, part.dtype)
            found[name] = ops.where(ops.reshape(valid, (-1, *[1] * (len(part.shape) - 1))), part, blank)
        return {name: part[:count] for name, part in (found | {"rejected": rejected}).items()}

    inputs = [keras.Input(batch_shape=(None, None, 3), dtype="float32", name="frame")]
    inputs.append(keras.Input((4,), dtype="float32", name="boxes"))
    return inputs, Serving(network, serve)(inputs)
