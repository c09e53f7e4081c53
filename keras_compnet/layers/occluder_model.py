from typing import Any

import keras
from keras import ops

from keras_compnet._core import checks
from keras_compnet._core.math import TINY, scaled_densities
from keras_compnet._core.types import Hook, Shape, Tensor
from keras_compnet.layers.base import CoefficientLayer


@keras.saving.register_keras_serializable(package="keras_compnet")
class OccluderModel(CoefficientLayer):
    """What occluders look like, anywhere in the image: `O = log Σ_k β[n, k] p(f_p | k)`.

    Maps `(B, H, W, K)` log densities to `(B, H, W, N)` log-likelihoods. Frozen unless you pass
    `trainable=True`: clean training images have nothing to teach it.

    Args:
        num_occluders: `N`.
        coefficient_initializer, coefficient_regularizer, coefficient_constraint: As in
            `CompositionalMixture`. `coefficients` is `β`, `(N, K)`.

    >>> OccluderModel(3)(keras.ops.ones((2, 3, 5, 8))).shape == (2, 3, 5, 3)
    True
    """

    saved_as = "occluders"
    configured = (*CoefficientLayer.configured, "num_occluders")

    def __init__(
        self,
        num_occluders: int = 1,
        *,
        coefficient_initializer: Hook = None,
        coefficient_regularizer: Hook = None,
        coefficient_constraint: Hook = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("trainable", False)
        super().__init__(coefficient_initializer, coefficient_regularizer, coefficient_constraint, **kwargs)
        self.num_occluders = checks.count("num_occluders", num_occluders)

    def build(self, input_shape: Shape) -> None:
        checks.rank("OccluderModel", input_shape, "batch, height, width, kernels")
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: input_shape[-1]})
        self.add_coefficients((self.num_occluders, input_shape[-1]))
        self.scaled_coefficients.trainable = self.trainable

    def mix(self, densities: Tensor, shift: Tensor) -> Tensor:
        """`O` from scaled densities and their shift."""
        return ops.log(ops.matmul(densities, ops.transpose(self.coefficients)) + TINY) + shift

    def call(self, inputs: Tensor) -> Tensor:
        return self.mix(*scaled_densities(inputs))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_occluders)
