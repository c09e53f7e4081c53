"""Fits the prior on which of two overlapping boxes is in front."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from keras_compnet.frames.depth_order import FEATURES, layout_features
from keras_compnet.frames.mask_head import MARGIN
from keras_compnet.structures import geometry

# On level ground, the box that reaches lower is nearer.
LEVEL_GROUND = np.array([0.0, 0.0, 0.0, 2.0, 0.0])
_PENALTY, _SAMPLES, _APPEARANCE_WEIGHT = 0.25, (12, 12), 0.5


def appearance_odds(boxes: np.ndarray, odds: Sequence[np.ndarray]) -> float:
    """That the first of two boxes is in front, from each one's `odds` of being seen where the boxes meet."""
    shared = geometry.intersection(*boxes)
    first, second = map(geometry.resampled, odds, geometry.grown(boxes, MARGIN), [shared] * 2, [_SAMPLES] * 2)
    # A corner of a box is seldom its object, whatever is in front.
    weights = np.outer(*(one.prod(axis=0) for one in geometry.plain_profiles(boxes, shared, _SAMPLES))) + 1e-6
    return _APPEARANCE_WEIGHT * float(np.average(first - second, weights=weights))


def fit_order_prior(pairs: Sequence[np.ndarray], odds: Sequence[float]) -> np.ndarray:
    """Weights on `layout_features`, from pairs of boxes and the appearance log-odds that the first is in front.

    The order of each pair is latent, so odds that are often wrong can still reveal a rule that is nearly always
    right. Level ground gives way to no rule if that is clearly likelier, and to a fitted rule if that pays for its
    weights by the Bayesian information criterion.
    """
    if not len(pairs):
        return LEVEL_GROUND
    x, given = layout_features(*np.swapaxes(pairs, 0, 1)), np.clip(odds, -20, 20)

    def loss(weights: np.ndarray) -> float:
        prior = x @ weights
        return float(np.sum(np.logaddexp(0, prior) - np.logaddexp(0, prior + given)))

    fitted = optimize.minimize(lambda weights: loss(weights) + _PENALTY * weights @ weights, LEVEL_GROUND).x
    rules, price = (LEVEL_GROUND, np.zeros(FEATURES), fitted), np.log(len(x) + 1) / 2
    return rules[np.argmin([loss(rule) + count * price for rule, count in zip(rules, (0, 1, FEATURES), strict=True)])]
