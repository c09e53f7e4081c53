"""Backbone features as the closed-form fit holds them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from keras_compnet._core import checks
from keras_compnet._core.math import area_matrix
from keras_compnet._inputs.batches import Batch
from keras_compnet.initialization.clustering import draw
from keras_compnet.layers.head_settings import HeadSettings

Extract = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
_CHUNK = 32


def _split_length(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.maximum(np.sqrt(np.einsum("...d,...d->...", vectors, vectors)), 1e-6)
    return vectors / norms[..., None], norms


@dataclass
class Level:
    """One feature layer of several images."""

    vectors: np.ndarray  # (N, H, W, D), unit length
    norms: np.ndarray  # (N, H, W), before scaling
    hidden: np.ndarray  # (N, H, W), the share of each cell known to be occluded
    weight: np.ndarray  # (N,), how many images each counts for

    def __getitem__(self, rows: np.ndarray) -> "Level":
        return Level(self.vectors[rows], self.norms[rows], self.hidden[rows], self.weight[rows])

    def __len__(self) -> int:
        return len(self.norms)

    def followed_by(self, other: "Level") -> "Level":
        return Level(**{name: np.concatenate([own, getattr(other, name)]) for name, own in vars(self).items()})

    def weights(self, by_norm: bool) -> np.ndarray:
        """How much each cell counts in the fit."""
        visible = (1 - self.hidden) * self.weight[:, None, None]
        return visible * self.norms / self.norms.mean(axis=(1, 2), keepdims=True) if by_norm else visible

    def whitened(self, centre: np.ndarray, projection: np.ndarray) -> "Level":
        vectors = np.empty((*self.norms.shape, projection.shape[1]), "float32")
        for start in range(0, len(self), _CHUNK):
            centred = (self.vectors[start : start + _CHUNK] - centre).reshape(-1, len(centre))
            vectors[start : start + _CHUNK] = _split_length(centred @ projection)[0].reshape(-1, *vectors.shape[1:])
        return Level(vectors, self.norms, self.hidden, self.weight)


def as_level(features: np.ndarray, images: Sequence[Batch]) -> Level:
    vectors, norms = _split_length(features.astype("float32", copy=False))
    checks.finite_features(norms)
    hidden = np.zeros_like(norms)
    for row, one in enumerate(images):
        if one.hidden is not None:
            rows, columns = map(area_matrix, one.hidden.shape[1:], norms.shape[1:])
            hidden[row] = np.clip(rows @ one.hidden[0].astype("float32") @ columns.T, 0, 1)
    return Level(vectors, norms, hidden, np.array([one.weight for one in images], "float32"))


def extract_levels(
    extract: Extract, images: Sequence[Batch], batch_size: int, report: Callable[[int], object]
) -> list[Level]:
    """Run the backbone over `images`, and `report` the size of each finished batch."""
    levels: list[Level] = []
    for start in range(0, len(images), batch_size):
        rows = slice(start, start + batch_size)
        found = [as_level(features, images[rows]) for features in extract([one.images[0] for one in images[rows]])]
        levels = levels or [_allocate(level, len(images)) for level in found]
        for whole, part in zip(levels, found, strict=True):
            whole.vectors[rows], whole.norms[rows], whole.hidden[rows] = part.vectors, part.norms, part.hidden
            whole.weight[rows] = part.weight
        report(len(found[0]))
    return levels


def _allocate(like: Level, count: int) -> Level:
    shape = (count, *like.vectors.shape[1:])
    return Level(*(np.empty(shape[:rank], "float32") for rank in (4, 3, 3, 1)))


def select(levels: Iterable[Level], rows: np.ndarray) -> list[Level]:
    return [level[rows] for level in levels]


def whiten(levels: list[Level], whitenings: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Level]:
    return [level.whitened(*one) for level, one in zip(levels, whitenings, strict=False)] if whitenings else levels


def fit_whitenings(
    clean: Sequence[Level], occluded: Sequence[Level], settings: HeadSettings, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = zip(clean, occluded, strict=True) if settings.whiten else []
    return [_fit_whitening(*pair, settings.whitened_channels, rng) for pair in pairs]


def _fit_whitening(
    clean: Level, occluded: Level, units: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A centre and projection that damp the directions in which objects and occluders vary most."""
    count = min(8000, 4 * clean.norms.size)
    objects = draw(clean.vectors, clean.weights(False), count, rng)
    centre = objects.mean(axis=0)
    spread = np.concatenate([objects, draw(occluded.vectors, occluded.hidden**4, count, rng)]) - centre
    covariance = (spread.T @ spread / len(spread)).astype("float64")
    size = len(covariance)
    variances, axes = linalg.eigh(covariance, subset_by_index=(max(size - units, 0), size - 1))
    scales = (np.maximum(variances, 0) + 0.1 * np.trace(covariance) / size + 1e-12) ** -0.25
    return centre, (axes * scales).astype("float32")
