"""Decides whether the box that reaches lower is nearer, as it is on level ground but not in a view from above."""

from collections.abc import Sequence

import numpy as np

from keras_compnet.frames.depth_order import APPEARANCE_WEIGHT, LEVEL_GROUND, OVERLAP_GRID, layout_features
from keras_compnet.frames.mask_head import MARGIN
from keras_compnet.structures import geometry


def appearance_odds(boxes: np.ndarray, odds: Sequence[np.ndarray]) -> float:
    """The log odds that the first of two boxes is in front, from each one's `odds` of being seen where they meet."""
    shared = geometry.intersection(*boxes)
    first, second = map(geometry.resampled, odds, geometry.grown(boxes, MARGIN), [shared] * 2, [OVERLAP_GRID] * 2)
    # A corner of a box is seldom its object, whatever is in front.
    weights = np.outer(*(one.prod(axis=0) for one in geometry.plain_profiles(boxes, shared, OVERLAP_GRID))) + 1e-6
    return APPEARANCE_WEIGHT * float(np.average(first - second, weights=weights))


def choose_order_prior(pairs: Sequence[np.ndarray], odds: Sequence[float]) -> np.ndarray:
    """`LEVEL_GROUND`, or zeros if no rule explains the pairs better by the Bayesian information criterion.

    `odds` are the log odds, by appearance, that the first box of each pair is in front. The true order is a latent
    variable, so odds that are often wrong still count.
    """
    if not len(pairs):
        return LEVEL_GROUND
    by_layout, given = layout_features(*np.swapaxes(pairs, 0, 1)) @ LEVEL_GROUND, np.clip(odds, -20, 20)
    level, none = (np.sum(np.logaddexp(0, x + given) - np.logaddexp(0, x)) for x in (by_layout, 0))
    return 0 * LEVEL_GROUND if none - level > np.log(len(pairs) + 1) / 2 else LEVEL_GROUND
