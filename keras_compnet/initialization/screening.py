"""Finds occluders in the training images themselves, which the classes would otherwise learn as their parts."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops
from scipy import ndimage
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from keras_compnet._backend.compiling import compiled
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.head.discriminant import object_region
from keras_compnet.initialization.clustering import draw
from keras_compnet.initialization.features import Level, unit_cells

_ROUNDS, _CELLS, _BLUR = 4, 4000, 0.05
# An image is occluded if this much of it looks so, towards its middle. Less is mostly sky or road.
_LEAST_COVER = 0.22
# If more of a class's images look occluded at one and the same place, that is how the class looks.
_MOST_IMAGES = 0.6
# Some clean images look occluded too. With fewer than this share, all are taken as they are.
_FEWEST_IMAGES = 0.1
# Of the cells that stand for occluders, this share may come from the training images.
_FOUND_SHARE = 0.3


@compiled("vectors")
def _odds(vectors: Tensor, kernel: Tensor) -> Tensor:
    return ops.matmul(ops.reshape(vectors, (-1, vectors.shape[-1])), kernel[:, None])


class Screen(NamedTuple):
    """A logistic regression that tells an occluder's cells from those of the training images."""

    kernel: np.ndarray
    bias: float
    applies: np.ndarray  # for each class

    def _covered(self, level: Level) -> np.ndarray:
        odds = to_numpy(_odds(level.vectors, self.kernel)).reshape(level.hidden.shape) + self.bias
        covered = ndimage.gaussian_filter(odds, _BLUR * np.array([0, *odds.shape[1:]]), mode="nearest") > 0
        middle = np.sqrt(object_region(np.ones_like(odds[:1])))
        unknown = covered * (1 - level.hidden)
        return covered & ((unknown * middle).sum(axis=(1, 2)) > _LEAST_COVER * middle.sum())[:, None, None]

    def covered(self, level: Level, labels: np.ndarray) -> np.ndarray:
        """`(N, h, w)`, for the first rows of the finest `level`."""
        return self._covered(level)[: len(labels)] & self.applies[labels, None, None]


def fit_screen(level: Level, labels: np.ndarray, copies: np.ndarray, rng: np.random.Generator) -> Screen | None:
    """From the drawn occluders in the rows `copies`. Each round adds those that the last one found."""
    cells = level.hidden[0].size

    def sample(rows: np.ndarray, odds: np.ndarray, count: int) -> np.ndarray:
        images, places = divmod(draw(odds, _CELLS, rng), cells)
        return to_numpy(unit_cells(level.vectors, rows[images] * cells + places))[rng.permutation(_CELLS)[:count]]

    own, sizes = np.arange(len(labels)), np.bincount(labels)
    covered, screen = np.zeros_like(level.hidden[own], bool), Screen(np.zeros(0), 0, sizes > 0)
    for _ in range(_ROUNDS):
        suspect = covered.any(axis=(1, 2), keepdims=True)
        found = int(_CELLS * min(_FOUND_SHARE, 1.5 * suspect.mean()))
        clear = level.weights(own, False) * ~suspect
        parts = (
            sample(copies, level.hidden[copies] ** 8, _CELLS - found),
            sample(own, covered, found),
            sample(own, clear, _CELLS),
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            rule = LogisticRegression(C=0.1, max_iter=30).fit(np.concatenate(parts), np.arange(2 * _CELLS) < _CELLS)
        screen = Screen(rule.coef_[0], rule.intercept_[0], sizes > 0)
        covered = screen.covered(level, labels)
        commonest = np.array([covered[labels == label].mean(axis=0).max() for label in range(len(sizes))])
        screen = screen._replace(applies=commonest <= _MOST_IMAGES)
        covered &= screen.applies[labels, None, None]
        if not covered.any():
            break
    return screen if covered.any(axis=(1, 2)).mean() >= _FEWEST_IMAGES else None


def hide(levels: Sequence[Level], rows: np.ndarray, covered: np.ndarray) -> None:
    """Count the cells `covered` of the finest grid as known occlusion."""
    for level in levels:
        down, across = map(math.area_matrix, covered.shape[1:], level.hidden.shape[1:])
        level.hidden[rows] = np.maximum(level.hidden[rows], down @ covered @ across.T)
