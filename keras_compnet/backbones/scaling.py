"""The pixel scaling that a backbone was trained with."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops

from keras_compnet._core.types import Config, Tensor

# Mean and deviation in 0..255, and whether the channels are reversed first.
MODES = {
    "caffe": ([103.939, 116.779, 123.68], [1.0] * 3, True),
    "tf": ([127.5] * 3, [127.5] * 3, False),
    "torch": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375], False),
}


@keras.saving.register_keras_serializable(package="keras_compnet")
class PixelScaling(keras.layers.Layer):
    """`(pixels - mean) / deviation` for each channel, in float32 under any global policy."""

    def __init__(self, mean: Sequence[float], deviation: Sequence[float], bgr: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", "name": "pixel_scaling", **kwargs})
        self.mean = tuple(map(float, mean))
        self.deviation = tuple(map(float, deviation))
        self.bgr = bgr

    def call(self, images: Tensor) -> Tensor:
        if self.bgr:
            images = ops.flip(images, axis=-1)
        mean, deviation = (ops.convert_to_tensor(v, self.compute_dtype) for v in (self.mean, self.deviation))
        return (images - mean) / deviation

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def get_config(self) -> Config:
        return {**super().get_config(), "mean": self.mean, "deviation": self.deviation, "bgr": self.bgr}


def own_scaling(operations: Iterable[keras.Operation | None]) -> keras.Operation | None:
    """What comes first, resizing and augmentation aside, unless that is the first convolution."""
    for operation in (one for one in operations if one is not None):
        if not type(operation).__name__.startswith(("Random", "Resizing", "InputLayer")):
            return None if isinstance(operation, keras.layers.Conv2D | keras.layers.ZeroPadding2D) else operation
    return None


def describe_scaling(extractor: keras.Model) -> str:
    first = own_scaling(extractor.operations)
    if not isinstance(first, PixelScaling):
        return "none" if first is None else f"left to the first layer, {type(first).__name__} {first.name!r}"
    mean, deviation = ([round(value, 3) for value in values] for values in (first.mean, first.deviation))
    mode = next((f"{name!r}: " for name, known in MODES.items() if known == (mean, deviation, first.bgr)), "")
    return f"{mode}({'BGR' if first.bgr else 'RGB'} - {mean}) / {deviation}"
