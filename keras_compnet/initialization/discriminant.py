"""Fits the discriminant: each class's mean descriptors, and the spread around them."""

from collections.abc import Sequence

import numpy as np
from keras import ops
from scipy import linalg

from keras_compnet._backend.compiling import compiled
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.head.discriminant import REGIONS, object_region, pool
from keras_compnet.head.settings import HeadSettings
from keras_compnet.initialization.features import Level, in_chunks, take
from keras_compnet.initialization.result import Analysis, Expectation

# This share of the mean variance is added to every variance.
_SHRINKAGE = 0.7
# A region counts in full once its visible mass is this share of the mean mass of a tile.
_FULL_WEIGHT_MASS = 0.25


@compiled()
def _describe(
    vectors: Sequence[Tensor], colours: Tensor, norms: Tensor, visible: Tensor, region: Tensor, constancy: Tensor
) -> Sequence[Tensor]:
    importance = ops.ones_like(visible) if norms is None else math.resize(norms, visible.shape[1:])
    return pool(vectors, colours, importance, ops.square(visible), region, constancy)[:2]


def _whitening(residuals: np.ndarray, masses: np.ndarray) -> np.ndarray:
    spread = (residuals * np.sqrt(masses / (masses.sum() + 1e-9))).reshape(-1, residuals.shape[2])
    covariance, identity = (spread.T @ spread).astype("float64"), np.eye(spread.shape[1])
    covariance = covariance / (covariance.diagonal().mean() + 1e-12) + _SHRINKAGE * identity
    return linalg.solve_triangular(linalg.cholesky(covariance), identity).astype("float32")


class Moments:
    """Sums of descriptors by class, which further images can add to.

    It keeps the region and the whitening of an earlier `Analysis`. Otherwise they come from its first images.
    """

    def __init__(
        self,
        classes: int,
        source: Expectation | Analysis,
        settings: HeadSettings,
        levels: Sequence[Level],
        rows: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        region = source.region if isinstance(source, Analysis) else object_region(source.probabilities)
        self.region = region.astype("float32")
        wanted = np.array(settings.colour_constancy, "float32")
        self.constancy = source.constancy if isinstance(source, Analysis) else wanted
        self.settings, self.sums, self.masses = settings, np.zeros((classes, 1, 1)), np.zeros((classes, REGIONS, 1))
        descriptors, masses = self.add(levels, rows, labels)
        if not isinstance(source, Analysis):
            means = (self.sums / (self.masses + 1e-9)).astype("float32")
            projection = _whitening(descriptors - means[labels], masses)
            source = Analysis(self.region, means.mean(axis=0), projection, self.constancy, means, means)
        self.basis = source

    def add(self, levels: Sequence[Level], rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the descriptors, and how much each counts."""
        finest, found = levels[0], []
        for chunk in in_chunks(rows):
            colours = finest.colours[chunk] if self.settings.colour else None
            norms = levels[-1].norms[chunk] if self.settings.weight_by_norm else None
            vectors = [take(level.vectors, chunk) for level in levels]
            fixed = self.region, self.constancy
            found.append(map(to_numpy, _describe(vectors, colours, norms, 1 - finest.hidden[chunk], *fixed)))
        descriptors, masses = (np.concatenate(part)[: len(rows)] for part in zip(*found, strict=True))
        masses = masses * finest.weight[rows, None, None]
        self.sums = self.sums + np.zeros(descriptors.shape[1:])
        for label in np.unique(labels):
            own = labels == label
            self.sums[label] += (masses[own] * descriptors[own]).sum(axis=0)
            self.masses[label] += masses[own].sum(axis=0)
        return descriptors, masses

    def analysis(self) -> Analysis:
        """The discriminant's weights. Where nothing of a class was seen, its mean is the centre."""
        centred = ((self.sums - self.masses * self.basis.centre) / (self.masses + 1e-9)).astype("float32")
        projected = centred.reshape(-1, centred.shape[2]) @ self.basis.projection
        means = projected.reshape(centred.shape).transpose(1, 2, 0)
        return self.basis._replace(means=means, correction=np.zeros_like(means))

    def with_correction_of(self, old: Analysis) -> Analysis:
        """The weights, with what the optimizer has taught `old` carried over to the new whitening."""
        change = linalg.solve_triangular(self.basis.projection, old.projection)
        return self.analysis()._replace(correction=change @ old.correction)

    def blended(self, known: np.ndarray, added: np.ndarray) -> Analysis:
        """The weights with each mean averaged between the earlier `known` images and the `added` ones."""
        masses = self.masses[..., 0].T
        # A region that masks hid in the new images keeps its mean.
        images = added * np.minimum(masses / (_FULL_WEIGHT_MASS * masses[1:].mean(axis=0) + 1e-9), 1)
        share = (images / (known + images)).astype("float32")[:, None]
        return self.basis._replace(means=(1 - share) * self.basis.means + share * self.analysis().means)
