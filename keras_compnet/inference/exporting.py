"""A `CompNet` as a plain Functional model, which Keras's exporters can take."""

import keras

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.inference.stages import Stages
from keras_compnet.layers.base import Float32Layer


class _Serving(Float32Layer):
    def __init__(self, stages: Stages, occlusion_map: bool) -> None:
        super().__init__(name="outputs")
        self.finder, self.extractor, self.head, refiner = stages.learnt()
        self.refiner, self.occlusion_map = refiner if occlusion_map else None, occlusion_map

    def build(self, input_shape: Shape) -> None:
        """The stages are built already."""

    def call(self, images: Tensor) -> Tensor:
        cleared, fence = (images, None) if self.finder is None else self.finder.clear(images)
        details = self.head.details(keras.tree.flatten(self.extractor(cleared)), explain=self.occlusion_map)
        probabilities = keras.ops.softmax(details["logits"])
        if not self.occlusion_map:
            return probabilities
        occlusion = details["occlusion"]
        occlusion = occlusion if self.refiner is None else self.refiner.refine(images, occlusion, fence)
        return probabilities, math.resize(occlusion, images.shape[1:3])


def serving_model(stages: Stages, occlusion_map: bool) -> keras.Model:
    images = keras.Input(stages.extractor.inputs[0].shape[1:], dtype="float32", name="images")
    outputs = _Serving(stages, occlusion_map)(images)
    if occlusion_map:
        outputs = dict(zip(("probabilities", "occlusion"), outputs, strict=True))
    model = keras.Model(images, outputs, name="compnet")
    model(keras.Input(images.shape[1:]))  # The ONNX exporter refuses a model that was never called.
    return model
