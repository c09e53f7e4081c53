import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_compnet._core import checks
from keras_compnet._core.math import log_normalizer, unit
from keras_compnet._core.types import Hook, Shape, Tensor
from keras_compnet.constraints import UnitColumns
from keras_compnet.layers.base import Float32Layer

PAPER_CONCENTRATION = 30.0
_HOOKS = ("kernel_initializer", "kernel_regularizer", "kernel_constraint", "similarity_regularizer")


@keras.saving.register_keras_serializable(package="keras_compnet")
class VMFKernel(Float32Layer):
    """A dictionary of parts: `log p(f | k) = σ_k μ_k·f − log Z(σ_k)`, with `f` scaled to unit length.

    Maps `(B, H, W, D)` features to `(B, H, W, K)` log densities.

    Args:
        num_kernels: `K`.
        concentration: `σ`, or its starting value. None is the paper's 30, or in a `CompNet` the recipe's choice.
        trainable_concentration: Learn one `σ` for each kernel.
        kernel_initializer, kernel_regularizer, kernel_constraint: For `directions`, the `(D, K)`
            matrix of `μ`. Columns are rescaled to unit length after the initializer and constraint.
        similarity_regularizer: Applied to each position's largest cosine, `(B, H, W)`; see `VMFRegularizer`.

    >>> VMFKernel(8)(keras.ops.ones((2, 3, 5, 16))).shape == (2, 3, 5, 8)
    True
    """

    saved_as = "kernels"
    regularized_by_head = False  # A head may call it twice in a step, and adds the loss once.
    on_features: Callable[[Tensor], object] | None = None  # lets a head see what a subclass passes on
    configured = ("num_kernels", "concentration", "trainable_concentration", *_HOOKS)

    def __init__(
        self,
        num_kernels: int,
        *,
        concentration: float | None = None,
        trainable_concentration: bool = False,
        kernel_initializer: Hook = "random_normal",
        kernel_regularizer: Hook = None,
        kernel_constraint: Hook = None,
        similarity_regularizer: Hook = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_kernels = checks.count("num_kernels", num_kernels)
        self.initial_concentration = (
            None if concentration is None else checks.between("concentration", concentration, 0)
        )
        self.trainable_concentration = trainable_concentration
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.similarity_regularizer = keras.regularizers.get(similarity_regularizer)

    def build(self, input_shape: Shape) -> None:
        checks.rank("VMFKernel", input_shape, "batch, height, width, channels")
        self.dimension = checks.count("channels", input_shape[-1], 2)
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: self.dimension})
        self.directions = self.add_projected(
            "directions",
            (self.dimension, self.num_kernels),
            self.kernel_initializer,
            UnitColumns(self.kernel_constraint),
            regularizer=self.kernel_regularizer,
            trainable=True,
        )
        self.log_concentration = self.add_state(
            "log_concentration",
            (self.num_kernels if self.trainable_concentration else 1,),
            math.log(self.initial_concentration or PAPER_CONCENTRATION),
            trainable=self.trainable_concentration,
        )

    @property
    def concentration(self) -> Tensor:
        """`σ`: shape `(K,)` if trainable, otherwise `(1,)`."""
        return ops.exp(self.log_concentration)

    def similarities(self, features: Tensor) -> Tensor:
        """Cosines between features of any rank and the kernels."""
        if self.on_features:
            self.on_features(features)
        # Normalising here keeps gradients tangent to the sphere, so none is wasted on length.
        return ops.matmul(unit(ops.cast(features, "float32")), unit(self.directions, axis=0))

    def log_densities(self, cosines: Tensor) -> Tensor:
        return cosines * self.concentration - log_normalizer(self.concentration, self.dimension)

    def regularize(self, closest: Tensor) -> None:
        """Adds the loss on `(B, H, W)` largest cosines."""
        if self.similarity_regularizer is not None:
            self.add_loss(self.similarity_regularizer(closest))

    def call(self, inputs: Tensor) -> Tensor:
        cosines = self.similarities(inputs)
        if not self.regularized_by_head:
            self.regularize(ops.max(cosines, axis=-1))
        return self.log_densities(cosines)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_kernels)
