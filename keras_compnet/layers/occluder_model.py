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

    Maps `(B, H, W, K)` log densities to `(B, H, W, N)` log-likelihoods. `β` is frozen unless you pass
    `trainable=True`, since clean training images have nothing to teach it. The weights that a subclass adds do train.

    Args:
        num_occluders: `N`.
        trainable_coefficients: Whether a subclass trains `β` too. By default it does if `trainable=True` is passed.
        coefficient_initializer, coefficient_regularizer, coefficient_constraint: As in
            `CompositionalMixture`. `coefficients` is `β`, `(N, K)`.

    >>> OccluderModel(3)(keras.ops.ones((2, 3, 5, 8))).shape == (2, 3, 5, 3)
    True
    """

    saved_as = "occluders"
    configured = (*CoefficientLayer.configured, "num_occluders", "trainable_coefficients")

    def __init__(
        self,
        num_occluders: int = 1,
        *,
        trainable_coefficients: bool | None = None,
        coefficient_initializer: Hook = None,
        coefficient_regularizer: Hook = None,
        coefficient_constraint: Hook = None,
        **kwargs: Any,
    ) -> None:
        asked = kwargs.get("trainable", False) if trainable_coefficients is None else trainable_coefficients
        kwargs.setdefault("trainable", asked or type(self) is not OccluderModel)
        super().__init__(coefficient_initializer, coefficient_regularizer, coefficient_constraint, **kwargs)
        self.num_occluders = checks.count("num_occluders", num_occluders)
        self.trainable_coefficients = bool(asked)

    def build(self, input_shape: Shape) -> None:
        checks.rank("OccluderModel", input_shape, "batch, height, width, kernels")
        self.num_kernels = input_shape[-1]
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: input_shape[-1]})
        can_train = self.trainable_coefficients or type(self) is OccluderModel
        self.add_coefficients((self.num_occluders, input_shape[-1]), can_train)
        self.scaled_coefficients.trainable = self.trainable and can_train

    def call(self, inputs: Tensor) -> Tensor:
        densities, shift = scaled_densities(inputs)
        return ops.log(ops.matmul(densities, ops.transpose(self.coefficients)) + TINY) + shift

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_occluders)
