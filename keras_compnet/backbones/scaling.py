"""The pixel scaling that a backbone was trained with."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_compnet._core.types import Config, Tensor

# Each mode has a mean and a deviation in 0..255, and says whether the channels are reversed first.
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


def is_learnt(operation: keras.Operation | None) -> bool:
    """Whether it has a kernel, which no preprocessing has."""
    return any(sum(side > 1 for side in weight.shape) > 1 for weight in getattr(operation, "weights", ()))


def describe_scaling(extractor: keras.Model) -> str:
    ahead = list(itertools.takewhile(lambda one: not is_learnt(one), extractor.operations))
    ahead = [one for one in ahead if not isinstance(one, keras.layers.InputLayer | keras.layers.ZeroPadding2D)]
    scalings = [one for one in ahead if isinstance(one, PixelScaling | keras.layers.Rescaling)]
    first = next(iter(scalings or ahead), None)
    if not isinstance(first, PixelScaling):
        return "none" if first is None else f"left to the first layer, {type(first).__name__} {first.name!r}"
    mean, deviation = ([round(value, 3) for value in values] for values in (first.mean, first.deviation))
    mode = next((f"{name!r}: " for name, known in MODES.items() if known == (mean, deviation, first.bgr)), "")
    return f"{mode}({'BGR' if first.bgr else 'RGB'} - {mean}) / {deviation}"
