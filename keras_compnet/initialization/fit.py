"""The closed-form fit of kernels, mixtures and occluders, and its transfer into layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_compnet.initialization.features import Level, select
from keras_compnet.initialization.mixtures import ClassFit, coefficients
from keras_compnet.initialization.parts import fit_class_kernels, fit_kernels, fit_occluders
from keras_compnet.layers import CompositionalMixture, OccluderModel, VMFKernel
from keras_compnet.models.recipes import Settings


class Stack(NamedTuple):
    kernels: VMFKernel
    mixtures: CompositionalMixture
    occluders: OccluderModel


def stacked_coefficients(classes: Sequence[ClassFit], level: int, smoothing: float) -> np.ndarray:
    """`α` as `CompositionalMixture` lays it out."""
    return np.stack([coefficients(fit.counts[level], smoothing).transpose(1, 2, 0, 3) for fit in classes], axis=2)


@dataclass
class Fit:
    kernels: list[np.ndarray]
    classes: list[ClassFit]
    occluders: list[np.ndarray]

    @classmethod
    def of(
        cls,
        levels: Sequence[Level],
        labels: np.ndarray,
        occluders: Sequence[Level],
        settings: Settings,
        rng: np.random.Generator,
    ) -> "Fit":
        count, by_norm = settings.num_kernels or 0, settings.weight_by_norm
        kernels = [
            fit_class_kernels(level, labels, occluder, count, by_norm, rng)
            if settings.class_kernels
            else fit_kernels(level, count, by_norm, rng)
            for level, occluder in zip(levels, occluders, strict=True)
        ]
        sizes = settings.num_mixtures, settings.kernels_per_class
        classes = [
            ClassFit.of(select(levels, labels == label), kernels, *sizes, by_norm, rng)
            for label in range(labels.max() + 1)
        ]
        return cls(kernels, classes, fit_occluders(occluders, kernels, settings.num_occluders, 2, rng))

    def add(self, levels: Sequence[Level], labels: np.ndarray) -> None:
        for label in np.unique(labels):
            self.classes[label].add(select(levels, labels == label))

    def assign(self, stacks: Sequence, smoothing: float) -> None:
        """`stacks` holds a `Stack`, or a layer with the same attributes, for each feature layer."""
        for level, stack in enumerate(stacks):
            stack.kernels.directions.assign(self.kernels[level].T)
            stack.occluders.set_coefficients(self.occluders[level])
            stack.mixtures.set_coefficients(stacked_coefficients(self.classes, level, smoothing))
            if stack.mixtures.kernels_per_class:
                stack.mixtures.support.assign(np.array([fit.supports[level] for fit in self.classes], "float32"))
