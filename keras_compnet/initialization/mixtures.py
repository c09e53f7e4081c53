"""Fits each class's viewpoint mixtures by EM."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_compnet._backend.compiling import compiled, padded_rows
from keras_compnet._core.math import area_matrix, first_maximum
from keras_compnet._core.types import Tensor
from keras_compnet.head.settings import HeadSettings
from keras_compnet.initialization.clustering import Starts, memberships
from keras_compnet.initialization.features import Level, take
from keras_compnet.initialization.parts import UNIFORM_SHARE, Assignment

_ROUNDS, _LAYOUT_SIDE = 3, 3
# At smoothing 1, the blur is this share of the grid, and the class's average over positions gets this weight.
_BLUR, _AVERAGE_SHARE = 0.05, 0.1
# At smoothing 1, a viewpoint borrows the weight of this many images from the whole class.
_BORROWED_IMAGES = 20


def _scaled_to(total: Tensor, counts: Tensor) -> Tensor:
    counts = counts + 1e-12
    return counts * (total / ops.sum(counts, axis=-1, keepdims=True))


def _spread(values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Apply one matrix down and another across `(N, H, W, K)` values."""
    _, height, width, depth = values.shape
    down = ops.matmul(rows[None], ops.reshape(values, (-1, height, width * depth)))
    across = ops.matmul(columns[None], ops.reshape(down, (-1, width, depth)))
    return ops.reshape(across, (-1, rows.shape[0], columns.shape[0], depth))


def _blur(size: int, smoothing: Tensor) -> Tensor:
    offsets = np.subtract.outer(np.arange(size), np.arange(size)).astype("float32")
    return ops.softmax(-0.5 * ops.square(ops.divide(offsets, ops.maximum(_BLUR * size * smoothing, 1e-3))))


def coefficients(counts: Tensor, smoothing: Tensor) -> Tensor:
    """The M-step: `α` from one class's `(M, H, W, K)` expected counts. An empty viewpoint gets the class's."""
    blurred = _spread(counts, *(_blur(size, smoothing) for size in counts.shape[1:3]))
    pooled, average = ops.sum(blurred, axis=0), (1 - UNIFORM_SHARE) * _AVERAGE_SHARE * smoothing
    borrowed = blurred + _scaled_to(_BORROWED_IMAGES * smoothing + 1e-3, pooled)
    anywhere = _scaled_to(average, ops.sum(pooled, axis=(0, 1))) + UNIFORM_SHARE / counts.shape[-1]
    return _scaled_to(1 - UNIFORM_SHARE - average, borrowed) + anywhere


class ClassFit(NamedTuple):
    """Expected counts for one class, which further images can add to. Both run over feature layers."""

    counts: Sequence[Tensor]
    supports: Sequence[Tensor]  # none, unless `α` is sparse


class _Images(NamedTuple):
    vectors: Sequence[Tensor]
    weights: Sequence[Tensor]  # of each cell
    present: Tensor  # zero for the rows that only pad

    @classmethod
    def of(cls, levels: Sequence[Level], rows: np.ndarray, by_norm: bool) -> "_Images":
        padded = padded_rows(rows)
        present = np.arange(len(padded)) < len(rows)
        weights = [level.weights(padded, by_norm) * present[:, None, None] for level in levels]
        return cls([take(level.vectors, padded) for level in levels], weights, present)

    def evidence(self, kernels: Sequence[Tensor], assignment: Assignment) -> list[Tensor]:
        parts = enumerate(zip(self.vectors, kernels, self.weights, strict=True))
        return [assignment.responsibilities(at, x, centres) * weights[..., None] for at, (x, centres, weights) in parts]


def _within(supports: Sequence[Tensor], evidence: list[Tensor]) -> list[Tensor]:
    return [ops.take(*pair, axis=-1) for pair in zip(evidence, supports, strict=True)] if supports else evidence


def _flat(values: Tensor) -> Tensor:
    return ops.reshape(values, (-1, int(np.prod(values.shape[1:]))))


def _viewpoints(evidence: Sequence[Tensor], counts: Sequence[Tensor]) -> Tensor:
    """The E-step. Heavy smoothing stops each image from simply choosing the mixture that holds it."""
    fits = (
        ops.matmul(_flat(level), ops.transpose(_flat(ops.log(coefficients(known, 2.0)))))
        for level, known in zip(evidence, counts, strict=True)
    )
    return first_maximum(sum(fits))


def _count(evidence: Sequence[Tensor], members: Tensor) -> list[Tensor]:
    shapes = [(members.shape[1], *level.shape[1:]) for level in evidence]
    return list(map(ops.reshape, (ops.matmul(ops.transpose(members), _flat(level)) for level in evidence), shapes))


@compiled("images")
def _fit(
    images: _Images, kernels: Sequence[Tensor], assignment: Assignment, starts: Starts, support_size: int
) -> ClassFit:
    evidence = images.evidence(kernels, assignment)
    totals = [ops.sum(level, axis=(0, 1, 2)) for level in evidence if support_size]
    supports = [ops.sort(ops.top_k(total, support_size)[1]) for total in totals]
    evidence = _within(supports, evidence)
    regions = (ops.convert_to_tensor(area_matrix(size, min(size, _LAYOUT_SIDE))) for size in evidence[0].shape[1:3])
    members = memberships(ops.sqrt(_flat(_spread(evidence[0], *regions))), images.present, starts)

    def step(_: Tensor, last: Tensor, *counts: Tensor) -> tuple[Tensor, ...]:
        found = _viewpoints(evidence, counts)
        moved = ops.any(ops.not_equal(found * images.present[:, None], last * images.present[:, None]))
        return moved, found, *ops.cond(moved, lambda: _count(evidence, found), lambda: list(counts))

    start = ops.convert_to_tensor(True), members, *_count(evidence, members)
    return ClassFit(ops.while_loop(lambda moved, *_: moved, step, start, _ROUNDS - 1)[2:], supports)


@compiled("images")
def _add(fit: ClassFit, images: _Images, kernels: Sequence[Tensor], assignment: Assignment) -> ClassFit:
    evidence = _within(fit.supports, images.evidence(kernels, assignment))
    extras = _count(evidence, _viewpoints(evidence, fit.counts))
    return ClassFit([total + extra for total, extra in zip(fit.counts, extras, strict=True)], fit.supports)


def fit_class(
    levels: Sequence[Level],
    rows: np.ndarray,
    kernels: Sequence[Tensor],
    settings: HeadSettings,
    assignment: Assignment,
    rng: np.random.Generator,
) -> ClassFit:
    support_size = min(settings.kernels_per_class or 0, kernels[0].shape[0])
    depth = np.minimum(levels[0].norms.shape[1:], _LAYOUT_SIDE).prod() * (support_size or kernels[0].shape[0])
    starts = Starts.among(len(rows), settings.num_mixtures, depth, rng)
    images = _Images.of(levels, rows, settings.weight_by_norm)
    return _fit(images, kernels, assignment, starts, support_size)


def add_images(
    fit: ClassFit,
    levels: Sequence[Level],
    rows: np.ndarray,
    kernels: Sequence[Tensor],
    settings: HeadSettings,
    assignment: Assignment,
) -> ClassFit:
    return _add(fit, _Images.of(levels, rows, settings.weight_by_norm), kernels, assignment)
