"""A `CompNet` as a plain Functional model, which Keras's exporters can take."""

import keras

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.compnet_head import CompNetHead


class _Outputs(Float32Layer):
    def __init__(self, head: CompNetHead, map_size: tuple | None) -> None:
        super().__init__(name="outputs")
        self.head, self.map_size = head, map_size

    def build(self, input_shape: Shape) -> None:
        """The head is built already."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        details = self.head.details(inputs, explain=self.map_size is not None)
        probabilities = keras.ops.softmax(details["logits"])
        if self.map_size is None:
            return probabilities
        matrices = map(math.interpolation_matrix, self.head.grid, self.map_size)
        return probabilities, math.resample(details["occlusion"], *matrices)


def serving_model(extractor: keras.Model, head: CompNetHead, occlusion_map: bool) -> keras.Model:
    images = keras.Input(extractor.inputs[0].shape[1:], dtype="float32", name="images")
    outputs = _Outputs(head, images.shape[1:3] if occlusion_map else None)(keras.tree.flatten(extractor(images)))
    if occlusion_map:
        outputs = dict(zip(("probabilities", "occlusion"), outputs, strict=True))
    model = keras.Model(images, outputs, name="compnet")
    model(keras.Input(images.shape[1:]))  # The ONNX exporter refuses a model that was never called.
    return model
