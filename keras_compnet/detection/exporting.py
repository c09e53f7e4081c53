"""The graph of an export that takes a frame and gives its detections."""

import keras
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.detection.dense_head import resized
from keras_compnet.detection.detection_pass import DetectionPass, distinct, padded_side, pyramid_levels
from keras_compnet.detection.detector import DetectionNetwork
from keras_compnet.detection.proposals import MAX_CANDIDATES, Plan, propose
from keras_compnet.frames.exporting import with_masks
from keras_compnet.frames.frame_pass import FramePass, Learnt
from keras_compnet.inference.exporting import Serving, Signature
from keras_compnet.inference.network import Outputs
from keras_compnet.structures import geometry
from keras_compnet.structures.letterbox import PADDING


def detection_model(network: DetectionNetwork, signature: Signature) -> tuple[list[Tensor], Outputs]:
    assert network.detector is not None and signature.threshold is not None
    learnt, plan, threshold = Learnt.of(network), Plan.of(network.detector), signature.threshold
    visible_only = bool(to_numpy(network.box_head.visible_only))

    def serve(frame: Tensor) -> Outputs:
        height, width = ops.shape(frame)[:2]
        bounds = ops.cast(ops.stack([0, 0, width, height]), "float32")

        def level(step: Tensor) -> Tensor:
            size = ops.unstack(ops.cast(padded_side(bounds[2:], step), "int32"), 2)[::-1]
            steps = bounds[2:] / ops.maximum(ops.round(bounds[2:] / step), 1)
            image = resized(frame[None] - PADDING, size, (steps[1], steps[0])) + PADDING
            facts = ops.stack([ops.cast(step < 1.5, "float32"), geometry.size(bounds) / step])
            rows = propose(network, ops.floor(image + 0.5), facts[None], plan)[0]
            rows = ops.concatenate([rows[:, :8] * ops.tile(steps, 4), rows[:, 8:]], axis=1)
            return ops.reshape(rows, (MAX_CANDIDATES * len(plan.heads), 10))

        levels = ops.cast(ops.arange(ops.cast(pyramid_levels(geometry.size(bounds)), "int32")), "float32")
        stages = DetectionPass(FramePass(network, learnt, frame, bounds), plan)
        rows = ops.reshape(ops.map(level, ops.power(2.0, levels)), (-1, 10))
        found, promising = stages.promising(distinct(rows, bounds), threshold)
        found, seen, count = stages.passed(found, threshold)
        fields = with_masks(stages.explained(found, seen, visible_only))
        fields["labels"] = ops.cast(fields["labels"], "int32")
        return {name: part[: ops.minimum(count, promising)] for name, part in fields.items()}

    inputs = [keras.Input(batch_shape=(None, None, 3), dtype="float32", name="frame")]
    return inputs, Serving(network, serve)(inputs)
