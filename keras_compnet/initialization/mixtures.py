"""Fits each class's viewpoint mixtures by EM."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_compnet._core.math import area_matrix, blur_matrix
from keras_compnet.initialization.clustering import cluster
from keras_compnet.initialization.features import Level
from keras_compnet.initialization.parts import UNIFORM_SHARE, responsibilities
from keras_compnet.layers.head_settings import HeadSettings

_ROUNDS = 3
# At smoothing 1: the blur as a share of the grid, and the share of the class's position-free average.
_BLUR, _AVERAGE_SHARE = 0.05, 0.1
# At smoothing 1, a viewpoint borrows the weight of this many images from the whole class.
_BORROWED_IMAGES = 20


def _normalized(counts: np.ndarray) -> np.ndarray:
    counts = counts + np.float32(1e-12)
    return counts / counts.sum(axis=-1, keepdims=True)


def _spread(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Apply one matrix down and another across `(N, H, W, K)` values."""
    across = columns @ values
    return (rows @ across.reshape(*across.shape[:2], -1)).reshape(len(values), len(rows), len(columns), -1)


def coefficients(counts: np.ndarray, smoothing: float) -> np.ndarray:
    """The M-step: `α` from one class's `(M, H, W, K)` expected counts. An empty viewpoint gets the class's."""
    blurred = _spread(counts, *(blur_matrix(size, _BLUR * smoothing) for size in counts.shape[1:3]))
    pooled = blurred.sum(axis=0)
    borrowed = _normalized(blurred + (_BORROWED_IMAGES * smoothing + 1e-3) * _normalized(pooled))
    average = _AVERAGE_SHARE * smoothing
    mixed = (1 - average) * borrowed + average * _normalized(pooled.sum(axis=(0, 1)))
    return (1 - UNIFORM_SHARE) * mixed + UNIFORM_SHARE / counts.shape[-1]


@dataclass
class ClassFit:
    """Expected counts for one class, which further images can add to. Lists run over feature layers."""

    kernels: Sequence[np.ndarray]
    supports: list[np.ndarray | None]
    counts: list[np.ndarray]
    by_norm: bool

    @classmethod
    def of(
        cls, levels: Sequence[Level], kernels: Sequence[np.ndarray], settings: HeadSettings, rng: np.random.Generator
    ) -> "ClassFit":
        fit, mixtures = cls(kernels, [None] * len(levels), [], settings.weight_by_norm), settings.num_mixtures
        evidence = fit._evidence(levels)
        if support_size := settings.kernels_per_class:
            supports = [np.sort(np.argsort(-e.sum(axis=(0, 1, 2)))[:support_size]) for e in evidence]
            evidence = [e[..., support] for e, support in zip(evidence, supports, strict=True)]
            fit.supports = list(supports)
        layouts = _spread(evidence[0], *(area_matrix(size, min(size, 3)) for size in evidence[0].shape[1:3]))
        viewpoints = cluster(np.sqrt(layouts.reshape(len(layouts), -1)), mixtures, rng)
        for _ in range(_ROUNDS):
            fit.counts = _count(evidence, viewpoints, mixtures)
            previous, viewpoints = viewpoints, fit._viewpoints(evidence)
            if (previous == viewpoints).all():
                break
        return fit

    def add(self, levels: Sequence[Level]) -> None:
        evidence = self._evidence(levels)
        extras = _count(evidence, self._viewpoints(evidence), len(self.counts[0]))
        for total, extra in zip(self.counts, extras, strict=True):
            total += extra

    def _evidence(self, levels: Sequence[Level]) -> list[np.ndarray]:
        found = []
        for level, kernels, support in zip(levels, self.kernels, self.supports, strict=True):
            shares = responsibilities(level.vectors, kernels)
            found.append((shares if support is None else shares[..., support]) * level.weights(self.by_norm)[..., None])
        return found

    def _viewpoints(self, evidence: Sequence[np.ndarray]) -> np.ndarray:
        """The E-step. Heavy smoothing stops each image from simply choosing the mixture that holds it."""
        fits = [
            level.reshape(len(level), -1) @ np.log(coefficients(counts, 2.0)).reshape(len(counts), -1).T
            for level, counts in zip(evidence, self.counts, strict=True)
        ]
        return np.sum(fits, axis=0).argmax(axis=1)


def _count(evidence: Sequence[np.ndarray], viewpoints: np.ndarray, mixtures: int) -> list[np.ndarray]:
    members = (viewpoints == np.arange(mixtures)[:, None]).astype("float32")
    return [np.tensordot(members, level, axes=1) for level in evidence]
