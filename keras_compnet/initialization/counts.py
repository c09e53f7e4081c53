"""Kernels, occluders and each class's expected counts: a fit that further images can add to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_compnet.initialization.features import Level, select
from keras_compnet.initialization.mixtures import ClassFit, coefficients
from keras_compnet.initialization.parts import fit_added_kernels, fit_class_kernels, fit_kernels, fit_occluders
from keras_compnet.initialization.result import Parts
from keras_compnet.layers.head_settings import HeadSettings


@dataclass
class Counts:
    kernels: list[np.ndarray]
    classes: list[ClassFit]
    occluders: list[np.ndarray]

    @classmethod
    def of(
        cls,
        levels: Sequence[Level],
        labels: np.ndarray,
        occluders: Sequence[Level],
        settings: HeadSettings,
        rng: np.random.Generator,
        known: Sequence[Parts] = (),
    ) -> "Counts":
        """The kernels of `known` are kept. Occluders are fitted over all, or they would lose on the new ones."""
        count, by_norm = settings.num_kernels or 0, settings.weight_by_norm
        if known:
            pairs = zip(levels, known, strict=True)
            kernels = [fit_added_kernels(level, labels, old.directions, count, by_norm, rng) for level, old in pairs]
        elif settings.class_kernels:
            groups = zip(levels, occluders, strict=True)
            kernels = [fit_class_kernels(level, labels, other, count, by_norm, rng) for level, other in groups]
        else:
            kernels = [fit_kernels(level, count, by_norm, rng) for level in levels]
        classes = [ClassFit.of(select(levels, labels == y), kernels, settings, rng) for y in np.unique(labels)]
        return cls(kernels, classes, fit_occluders(occluders, kernels, settings.num_occluders, 2, rng))

    def add(self, levels: Sequence[Level], labels: np.ndarray) -> None:
        for label in np.unique(labels):
            self.classes[label].add(select(levels, labels == label))

    def parts(self, smoothing: float) -> list[Parts]:
        found = []
        for level, (kernels, beta) in enumerate(zip(self.kernels, self.occluders, strict=True)):
            alphas = [coefficients(fit.counts[level], smoothing).transpose(1, 2, 0, 3) for fit in self.classes]
            supports = [fit.supports[level] for fit in self.classes]
            found.append(Parts(kernels, np.stack(alphas, 2), None if supports[0] is None else np.array(supports), beta))
        return found
