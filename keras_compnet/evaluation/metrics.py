"""Intervals, calibration error and localisation figures, as pure NumPy functions."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

RESAMPLES = 2000
TAIL_PROBABILITY = 0.025
CALIBRATION_BINS = 15
# Maps saturate near 0 and 1, so pixels are counted in equal steps of log-odds. 0.5 is the middle edge.
MAP_BINS = 1024
MAX_LOG_ODDS = 16.0


class Estimate(NamedTuple):
    """A share in 0..1, or a difference of two, with its 95% interval. Prints in percent."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.value:.1f} [{100 * self.low:.1f}, {100 * self.high:.1f}]"


class Localisation(NamedTuple):
    """How well a map finds the hidden pixels: the ROC curve, its area, and the IoU at 0.5."""

    auroc: float
    iou: float
    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray


def resampled_mean(values: np.ndarray, sources: np.ndarray) -> Estimate:
    """The mean with a cluster bootstrap interval, since the copies of one source image are not independent."""
    groups = np.unique(sources, return_inverse=True)[1]
    totals = np.column_stack([np.bincount(groups, values), np.bincount(groups)])
    # Images with the same totals are interchangeable, so the cost does not grow with the test set.
    distinct, counts = np.unique(totals, axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(totals), counts / len(totals), RESAMPLES) @ distinct
    low, high = np.quantile(draws[:, 0] / draws[:, 1], [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY])
    return Estimate(float(values.mean()), float(low), float(high))


def accuracy(correct: np.ndarray, sources: np.ndarray) -> Estimate:
    # A bootstrap of all-right or all-wrong answers would claim certainty, so they get the Clopper-Pearson bound.
    bound = TAIL_PROBABILITY ** (1 / len(np.unique(sources)))
    if correct.all():
        return Estimate(1.0, bound, 1.0)
    return resampled_mean(correct, sources) if correct.any() else Estimate(0.0, 0.0, 1 - bound)


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))


def pixel_counts(occlusion: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """Histograms of the map's values, shape (2, MAP_BINS): on visible pixels, then on hidden ones."""
    steps = logit(np.clip(occlusion.astype(np.float32), 0, 1)) * (MAP_BINS / 2 / MAX_LOG_ODDS)
    bins = np.clip(np.ceil(steps) + (MAP_BINS // 2 - 1), 0, MAP_BINS - 1).astype(np.intp)
    return np.bincount((bins + MAP_BINS * hidden).ravel(), minlength=2 * MAP_BINS).reshape(2, MAP_BINS)


def localisation(counts: np.ndarray) -> Localisation:
    totals = counts.sum(axis=1, keepdims=True)
    if not totals.all():
        raise ValueError("Localisation needs both hidden and visible pixels. Use a level that hides more, or less.")
    descending = counts[:, counts.any(axis=0)][:, ::-1]
    false_rate, true_rate = np.pad(descending.cumsum(axis=1), ((0, 0), (1, 0))) / totals
    wrongly_marked, rightly_marked = counts[:, MAP_BINS // 2 :].sum(axis=1)
    iou = rightly_marked / (totals[1, 0] + wrongly_marked)
    return Localisation(float(np.trapezoid(true_rate, false_rate)), float(iou), false_rate, true_rate)
