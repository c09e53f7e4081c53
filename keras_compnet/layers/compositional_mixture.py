import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.fusing import fused
from keras_compnet._core import checks
from keras_compnet._core.math import TINY, gather, scaled_densities
from keras_compnet._core.types import Config, Hook, Shape, Tensor
from keras_compnet.layers.base import CoefficientLayer

# Sparse coefficients leave this share to all kernels evenly, so that no part is impossible.
SPARSE_REMAINDER = 0.1
MAX_COEFFICIENTS = 2**28
_OWN_KERNELS, _SHARED_MASS = 4, 0.1


def check_size(positions: int, classes: int, mixtures: int, kernels: int) -> None:
    size = positions * classes * mixtures * kernels
    if size > MAX_COEFFICIENTS:
        raise ValueError(
            f"The mixture coefficients would take {size * 4 / 2**30:.1f} GiB ({positions} positions x {classes} "
            f"classes x {mixtures} mixtures x {kernels} kernels), and training needs about five times that. The "
            f"limit is {MAX_COEFFICIENTS * 4 // 2**30} GiB. Set `kernels_per_class` (16, say), lower `num_mixtures` "
            "or `num_kernels`, or use a smaller image or a coarser feature layer."
        )


def _with_simplex_gradient(scaled: Tensor) -> Tensor:
    """`scaled` as it is, with the gradient that makes a step of SGD the step that it would be on normalised `α`.

    Stored times `K`, `α` has a gradient `K` times smaller, and each step counts `K` times less.
    """
    scaled = ops.convert_to_tensor(scaled)
    normalised = scaled / ops.mean(scaled, axis=-1, keepdims=True)
    return ops.stop_gradient(scaled) + float(scaled.shape[-1] ** 2) * (normalised - ops.stop_gradient(normalised))


class _OnSimplex(keras.Regularizer):
    """Keeps a regularizer's gradient in proportion to that of the data."""

    def __init__(self, regularizer: keras.Regularizer) -> None:
        self.regularizer = regularizer

    def __call__(self, scaled: Tensor) -> Tensor:
        return self.regularizer(_with_simplex_gradient(scaled))


@keras.saving.register_keras_serializable(package="keras_compnet")
class OwnKernels(keras.Initializer):
    """Starts each mixture on a few kernels of its own, the same at every position.

    Even coefficients would make all classes alike, and like the occluder, whatever the kernels learn.
    """

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        classes, mixtures, kernels = shape[-3:]
        each = min(max(kernels // (classes * mixtures), 1), _OWN_KERNELS)
        first = each * np.arange(classes * mixtures).reshape(mixtures, classes).T
        own = (np.arange(kernels) - first[..., None]) % kernels < each
        start = (1 - _SHARED_MASS) * own * kernels / each + _SHARED_MASS
        return ops.broadcast_to(ops.convert_to_tensor(start, dtype or "float32"), shape)

    def get_config(self) -> Config:
        return {}


@keras.saving.register_keras_serializable(package="keras_compnet")
class CompositionalMixture(CoefficientLayer):
    """Which parts each viewpoint of each class expects where: `E = log Σ_k α[p, y, m, k] p(f_p | k)`.

    Maps `(B, H, W, K)` log densities to `(B, H, W, C, M)` log-likelihoods.

    Args:
        num_classes, num_mixtures: `C` and `M`.
        kernels_per_class: If set, each class has coefficients for this many kernels only, listed in
            `support`, and gives a tenth of its mass to all kernels evenly. For many classes.
        simplex_gradient: Give `α` the gradient that it has in the paper. SGD and Adagrad need that to move it.
        coefficient_initializer, coefficient_regularizer, coefficient_constraint: For
            `scaled_coefficients`, which is `α` scaled to mean one. It is projected back after the
            initializer and constraint. `coefficients` is `α` itself, `(H, W, C, M, K)`.
            By default each mixture starts on a few kernels of its own.

    >>> CompositionalMixture(4, 2)(keras.ops.ones((2, 3, 5, 8))).shape == (2, 3, 5, 4, 2)
    True
    """

    saved_as = "mixtures"
    configured = (
        *CoefficientLayer.configured,
        "num_classes",
        "num_mixtures",
        "kernels_per_class",
        "simplex_gradient",
    )

    def __init__(
        self,
        num_classes: int,
        num_mixtures: int = 4,
        *,
        kernels_per_class: int | None = None,
        simplex_gradient: bool = False,
        coefficient_initializer: Hook = None,
        coefficient_regularizer: Hook = None,
        coefficient_constraint: Hook = None,
        **kwargs: Any,
    ) -> None:
        initializer = coefficient_initializer or OwnKernels()
        super().__init__(initializer, coefficient_regularizer, coefficient_constraint, **kwargs)
        self.num_classes = checks.count("num_classes", num_classes)
        self.simplex_gradient = simplex_gradient
        self.num_mixtures = checks.count("num_mixtures", num_mixtures)
        self.kernels_per_class = (
            None if kernels_per_class is None else checks.count("kernels_per_class", kernels_per_class)
        )

    def build(self, input_shape: Shape) -> None:
        checks.rank("CompositionalMixture", input_shape, "batch, height, width, kernels", slice(1, None))
        _, height, width, kernels = input_shape
        self.grid, self.num_kernels = (height, width), kernels
        self.input_spec = keras.InputSpec(shape=(None, height, width, kernels))
        used = min(self.kernels_per_class or kernels, kernels)
        check_size(height * width, self.num_classes, self.num_mixtures, used)
        self.add_coefficients((height, width, self.num_classes, self.num_mixtures, used))
        if self.simplex_gradient and self.coefficient_regularizer:
            self.scaled_coefficients.regularizer = _OnSimplex(self.coefficient_regularizer)
        if self.kernels_per_class:

            def consecutive(shape: Shape, dtype: str | None = None) -> Tensor:
                return ops.cast(ops.reshape(ops.arange(math.prod(shape)) % kernels, shape), dtype)

            # Indices are kept as floats because TensorFlow cannot place int32 variables on a GPU.
            self.support = self.add_state("support", (self.num_classes, used), consecutive)

    def kernel_use(self, weights: Tensor, chosen: Tensor) -> Tensor:
        """`(B, K)`: the `α` of each image's `chosen` mixture (one-hot, `(B, C M, 1)`), under `(B, P)` weights."""
        used = self.scaled_coefficients.shape[-1]
        pooled = ops.matmul(weights, ops.reshape(self.scaled_coefficients, (weights.shape[1], -1)))
        use = ops.sum(ops.reshape(pooled, (-1, chosen.shape[1], used)) * chosen, axis=1) / used
        if not self.kernels_per_class:
            return use
        support = ops.sum(ops.repeat(self.support, self.num_mixtures, axis=0) * chosen, axis=1)
        return ops.sum(use[..., None] * ops.one_hot(ops.cast(support, "int32"), self.num_kernels), axis=1)

    def call(self, inputs: Tensor) -> Tensor:
        # With positions first, the sum over kernels is one batched matrix product on the weights as they are stored.
        positions, used = math.prod(self.grid), self.scaled_coefficients.shape[-1]
        densities, shift = (
            ops.swapaxes(ops.reshape(x, (-1, positions, x.shape[-1])), 0, 1) for x in scaled_densities(inputs)
        )
        alpha = self.scaled_coefficients
        alpha = _with_simplex_gradient(alpha) if self.simplex_gradient else alpha
        if self.kernels_per_class:
            # The small terms are combined first, since each pass over the large one is slow.
            kept = 1 - SPARSE_REMAINDER
            mixed, shift = self._sparse_product(alpha, densities), shift + math.log(kept)
            floor = (SPARSE_REMAINDER * used * ops.mean(densities, axis=-1)[:, None] + TINY) / kept
        else:
            # With `α` on the left, a small batch takes half the time where TensorFlow leaves oneDNN off.
            with fused(alpha):
                mixed, floor = ops.einsum("pjk,pbk->pjb", ops.reshape(alpha, (positions, -1, used)), densities), TINY
        likelihoods = ops.log(mixed + floor) + ops.swapaxes(shift - math.log(used), 1, 2)
        return ops.reshape(ops.transpose(likelihoods, (2, 0, 1)), (-1, *self.grid, self.num_classes, self.num_mixtures))

    def _sparse_product(self, alpha: Tensor, densities: Tensor) -> Tensor:
        """The `(P, C M, B)` mixture densities. It takes one grid row at a time, so that what it gathers is small."""
        (height, width), used = self.grid, alpha.shape[-1]
        support, rows = ops.cast(ops.reshape(self.support, (-1,)), "int32"), []
        alpha = ops.reshape(alpha, (height, width * self.num_classes, self.num_mixtures, used))
        for weights, row in zip(ops.unstack(alpha), ops.split(densities, height), strict=True):
            chosen = gather(ops.swapaxes(row, 1, 2), support, 1)
            rows.append(ops.matmul(weights, ops.reshape(chosen, (width * self.num_classes, used, -1))))
        return ops.reshape(ops.concatenate(rows), (height * width, self.num_classes * self.num_mixtures, -1))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_classes, self.num_mixtures)
