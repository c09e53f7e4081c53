"""The loss terms that need no labels."""

from typing import Any

import keras
from keras import ops

from keras_compnet._core import checks
from keras_compnet._core.types import Config, Shape, Tensor

__all__ = ["VMFRegularizer", "WeightDecay"]


def squared_weights(layer: keras.layers.Layer) -> Tensor:
    """The sum of the squares of a layer's trainable weights."""
    return sum((ops.sum(ops.square(ops.cast(w.value, "float32"))) for w in layer.trainable_weights), ops.zeros(()))


@keras.saving.register_keras_serializable(package="keras_compnet")
class VMFRegularizer(keras.regularizers.Regularizer):
    """`weight * mean_p (1 − max_k μ_k·f_p)`. Pass it as a `similarity_regularizer`.

    Args:
        weight: `γ2`.

    >>> kernels = keras_compnet.VMFKernel(8, similarity_regularizer=VMFRegularizer(0.5))
    >>> densities = kernels(keras.ops.ones((2, 3, 5, 16)))
    >>> len(kernels.losses)
    1
    """

    def __init__(self, weight: float = 3.0) -> None:
        self.weight = checks.between("weight", weight, 0, closed=True)

    def __call__(self, closest: Tensor) -> Tensor:
        return self.weight * ops.mean(1 - closest)

    def get_config(self) -> Config:
        return {"weight": self.weight}


@keras.saving.register_keras_serializable(package="keras_compnet")
class WeightDecay(keras.layers.Wrapper):
    """Wraps a backbone and adds `weight` times the sum of its squared trainable weights to the loss.

    A regularizer set on a finished model's weights is lost on saving; this wrapper is not.

    Args:
        layer: The backbone.
        weight: `γ1`.

    >>> len(keras.Sequential([keras.Input((32, 32, 3)), WeightDecay(backbone, 1e-4)]).trainable_weights)
    4
    """

    def __init__(self, layer: keras.layers.Layer, weight: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self.weight = checks.between("weight", weight, 0, closed=True)

    def call(self, inputs: Tensor) -> Tensor:
        self.add_loss(self.weight * squared_weights(self.layer))
        return self.layer(inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.layer.compute_output_shape(input_shape)

    def get_config(self) -> Config:
        return super().get_config() | {"weight": self.weight}
