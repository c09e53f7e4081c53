"""Which of two overlapping boxes is in front."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from keras_compnet.scenes import geometry

CUES = 5
_SAMPLES, _NEAR, _LOOKS_WEIGHT, _PENALTY = (12, 12), 0.1, 0.5, 0.25


class Claim(NamedTuple):
    """Both maps span the box."""

    box: np.ndarray
    outline: np.ndarray  # the probability that the object is there, seen or not
    hidden: np.ndarray  # the probability that it is hidden, if it is there


def cues(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which box's each edge lies further on, and which is larger. Swapping the boxes changes the sign."""
    scale = np.tile(geometry.sides(first) + geometry.sides(second), 2) / 2
    larger = np.log(geometry.area(first) / geometry.area(second))
    return np.tanh(np.concatenate([(first - second) / (_NEAR * scale), larger[..., None]], axis=-1))


def by_looks(first: Claim, second: Claim) -> float:
    """Log odds that the first is in front: it explains the pixels that both claim, and the second does not."""
    shared = geometry.intersection(first.box, second.box)
    outlines, hidden = zip(
        *([geometry.moved(values, one.box, shared, _SAMPLES) for values in one[1:]] for one in (first, second)),
        strict=True,
    )
    odds = special.logit(np.clip(hidden, 1e-4, 1 - 1e-4))
    return _LOOKS_WEIGHT * float(np.average(odds[1] - odds[0], weights=outlines[0] * outlines[1] + 1e-3))


def fit_habits(pairs: Sequence[np.ndarray], odds: Sequence[float]) -> np.ndarray:
    """Weights on `cues`, from pairs of boxes and the log odds, by other evidence, that the first is in front.

    The order of each pair is latent, so looks that are often wrong can still reveal a rule that is nearly always
    right. A rule that does not pay for its weights, by the Bayesian information criterion, is dropped.
    """
    if not len(pairs):
        return np.zeros(CUES)
    x, given = cues(*np.swapaxes(pairs, 0, 1)), np.clip(odds, -20, 20)

    def loss(weights: np.ndarray) -> float:
        prior = x @ weights
        return float(np.sum(np.logaddexp(0, prior) - np.logaddexp(0, prior + given)) + _PENALTY * weights @ weights)

    best, no_rule = optimize.minimize(loss, np.zeros(CUES)), np.zeros(CUES)
    return best.x if loss(no_rule) - best.fun > CUES * np.log(len(x) + 1) / 2 else no_rule


def in_front(claims: Sequence[Claim], habits: np.ndarray) -> np.ndarray:
    """`(N, N)`: the probability that the row's object is in front of the column's. Zero where they do not meet."""
    boxes = np.array([one.box for one in claims])
    found = np.zeros((len(claims), len(claims)))
    for row, column in zip(*np.nonzero(np.triu(geometry.shared_areas(boxes))), strict=True):
        odds = by_looks(claims[row], claims[column]) + cues(boxes[row], boxes[column]) @ habits
        found[row, column], found[column, row] = special.expit([odds, -odds])
    return found
