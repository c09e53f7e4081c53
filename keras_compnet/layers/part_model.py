import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_compnet._backend.private import resolved_seed
from keras_compnet._core import checks
from keras_compnet._core.math import index_of_maximum
from keras_compnet._core.types import Config, Shape, Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.compositional_mixture import CompositionalMixture
from keras_compnet.layers.occluder_model import OccluderModel
from keras_compnet.layers.vmf_kernel import VMFKernel


class Likelihoods(NamedTuple):
    objects: Tensor  # E, (B, H, W, C, M)
    occluders: Tensor  # O, (B, H, W, N)
    closest: Tensor  # the cosine of each position's closest kernel, (B, H, W)


class PartModel(Float32Layer):
    """Kernels, mixtures and occluders of one feature layer, sharing one exponential."""

    def __init__(
        self, num_classes: int, num_kernels: int, num_mixtures: int, num_occluders: int, **kwargs: Any
    ) -> None:
        kernel_options = {name: kwargs.pop(name) for name in VMFKernel.configured if name in kwargs}
        mixture_options = {name: kwargs.pop(name) for name in CompositionalMixture.configured if name in kwargs}
        super().__init__(**kwargs)
        self.num_classes, self.num_kernels = num_classes, num_kernels
        self.num_mixtures, self.num_occluders = num_mixtures, num_occluders
        self.kernels = VMFKernel(num_kernels, name="kernels", **kernel_options)
        self.mixtures = CompositionalMixture(num_classes, num_mixtures, name="mixtures", **mixture_options)
        # Seeded, because the processes of a distributed run must create equal weights.
        start = keras.initializers.RandomUniform(0.5, 1.5, seed=resolved_seed(None))
        self.occluders = OccluderModel(num_occluders, coefficient_initializer=start, name="occluders")

    def build(self, input_shape: Shape) -> None:
        checks.rank(type(self).__name__, input_shape, "batch, height, width, channels", slice(1, None))
        self.kernels.build(input_shape)
        density_shape = self.kernels.compute_output_shape(input_shape)
        self.mixtures.build(density_shape)
        self.occluders.build(density_shape)

    def _by_position(self, features: Tensor) -> Tensor:
        return ops.swapaxes(ops.reshape(features, (-1, math.prod(self.mixtures.grid), features.shape[-1])), 0, 1)

    def closest_kernels(self, features: Tensor) -> Tensor:
        """From the very cosines of `likelihoods`, which a compiled graph then computes once."""
        cosines = self.kernels.similarities(self._by_position(features))
        return ops.reshape(ops.transpose(index_of_maximum(cosines)), (-1, *self.mixtures.grid))

    def likelihoods(self, features: Tensor, offset: float = 0.0, via_cosines: bool = False) -> Likelihoods:
        """`offset` is added to `E` and `O`."""
        grid = self.mixtures.grid
        densities, shift, closest = self.kernels.densities(self._by_position(features), via_cosines)
        occluders = ops.swapaxes(self.occluders.mix(densities, shift + offset), 0, 1)
        return Likelihoods(
            self.mixtures.mix(densities, shift + offset),
            ops.reshape(occluders, (-1, *grid, self.num_occluders)),
            ops.reshape(ops.transpose(closest), (-1, *grid)),
        )

    def call(self, inputs: Tensor) -> Likelihoods:
        found = self.likelihoods(inputs)
        self.kernels.regularize(found.closest)
        return found

    def arguments(self) -> Config:
        return self.kernels.arguments() | self.mixtures.arguments() | {"num_occluders": self.num_occluders}
