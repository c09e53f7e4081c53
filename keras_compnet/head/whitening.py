from typing import Any

from keras_compnet._core.math import product, unit
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.base import Float32Layer


def whitened(features: Tensor, centre: Tensor, projection: Tensor) -> Tensor:
    return product(unit(features) - centre, projection)


class Whitening(Float32Layer):
    """Centres unit features and projects them on rescaled principal axes. `adapt` sets both."""

    saved_as = "whitening"

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, input_shape: Shape) -> None:
        self.centre = self.add_state("centre", (input_shape[-1],), "zeros")
        self.projection = self.add_state("projection", (input_shape[-1], self.units), "identity")

    def call(self, inputs: Tensor) -> Tensor:
        return whitened(inputs, self.centre, self.projection)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)
