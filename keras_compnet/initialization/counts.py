"""Kernels, occluders and each class's expected counts: a fit that further images can add to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_compnet._backend.compiling import compiled, stacked
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.head.settings import HeadSettings
from keras_compnet.initialization.features import Level
from keras_compnet.initialization.mixtures import ClassFit, add_images, coefficients, fit_class
from keras_compnet.initialization.parts import (
    Assignment,
    fit_added_kernels,
    fit_class_kernels,
    fit_kernels,
    fit_occluders,
)
from keras_compnet.initialization.result import Expectation, Parts

# A position that gives this share of the best one's evidence surely holds the object.
_FULL_PRESENCE_SHARE, _EXPECTED_SMOOTHING = 0.7, 2.0


@compiled()
def _by_position(counts: Tensor, smoothing: Tensor) -> Tensor:
    return ops.transpose(coefficients(counts, smoothing), (1, 2, 0, 3))


@compiled()
def _expected_evidence(counts: Sequence[Tensor], betas: Sequence[Tensor]) -> Tensor:
    """The divergence of `α` from `β` at each position, times that position's share in the counts."""
    grid, divergence = counts[0].shape[1:3], 0.0
    for level, beta in zip(counts, betas, strict=True):
        alpha = coefficients(ops.sum(level, axis=0, keepdims=True), _EXPECTED_SMOOTHING)
        divergence = divergence + math.resize(ops.sum(alpha * ops.log(alpha / beta), axis=-1), grid)
    weights = math.resize(ops.sum(counts[-1], axis=(0, 3))[None], grid) + 1e-9
    return (ops.relu(divergence) * weights / ops.sum(weights))[0]


@dataclass
class Counts:
    kernels: list[Tensor]
    classes: list[ClassFit]
    occluders: list[np.ndarray]
    settings: HeadSettings
    assignment: Assignment

    @classmethod
    def of(
        cls,
        levels: Sequence[Level],
        classes: Sequence[np.ndarray],
        occluders: np.ndarray,
        settings: HeadSettings,
        assignment: Assignment,
        rng: np.random.Generator,
        known: Sequence[Parts] = (),
    ) -> "Counts":
        """The counts of the rows of each class, and of the occluders. The kernels of `known` are kept.

        Occluders are fitted over all kernels, or they would lose on the new ones.
        """
        count, by_norm = settings.num_kernels or 0, settings.weight_by_norm
        if known:
            pairs = zip(levels, known, strict=True)
            found = [fit_added_kernels(level, classes, old.directions, count, by_norm, rng) for level, old in pairs]
        elif settings.class_kernels or settings.occluder_edges:
            owners = classes if settings.class_kernels else [np.concatenate(classes)]
            found = [fit_class_kernels(level, owners, occluders, count, by_norm, rng) for level in levels]
        else:
            found = [fit_kernels(level, np.concatenate(classes), count, by_norm, rng) for level in levels]
        kernels = list(map(ops.convert_to_tensor, found))
        fits = [fit_class(levels, rows, kernels, settings, assignment, rng) for rows in classes]
        betas = fit_occluders(levels, occluders, kernels, settings.num_occluders, assignment, rng)
        return cls(kernels, fits, betas, settings, assignment)

    def add(self, levels: Sequence[Level], labels: np.ndarray) -> None:
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            self.classes[label] = add_images(
                self.classes[label], levels, rows, self.kernels, self.settings, self.assignment
            )

    def parts(self, smoothing: float) -> list[Parts]:
        """The kernels, `α` and `β` of each feature layer. The kernels and `α` stay on the device."""
        found, amount = [], ops.convert_to_tensor(smoothing, "float32")
        for level, (kernels, beta) in enumerate(zip(self.kernels, self.occluders, strict=True)):
            alpha = stacked([_by_position(fit.counts[level], amount) for fit in self.classes], 2)
            supports = [fit.supports[level] for fit in self.classes if fit.supports]
            found.append(Parts(kernels, alpha, stacked(supports) if supports else None, beta))
        return found

    def expectation(self) -> Expectation:
        """The maps of where each class's object is expected: where its cells are strong, and unlike an occluder's."""
        evidence = []
        for fit in self.classes:
            betas = [beta.mean(axis=0) for beta in self.occluders]
            betas = (
                [beta[to_numpy(own)] for beta, own in zip(betas, fit.supports, strict=True)] if fit.supports else betas
            )
            evidence.append(to_numpy(_expected_evidence(fit.counts, betas)))
        maps = np.stack(evidence) + 1e-9
        presence = np.minimum(maps / (_FULL_PRESENCE_SHARE * maps.max(axis=(1, 2), keepdims=True)), 1)
        return Expectation(presence if self.settings.learn_presence else np.ones_like(maps), maps)
