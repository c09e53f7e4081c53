"""Scores from 0 to 1 for how likely a label is to be wrong, as pure functions of the label and a prediction."""

import math

import numpy as np

from keras_compnet.audit.grading import above_borders
from keras_compnet.structures import geometry


def class_doubt(probabilities: np.ndarray, label: int) -> float:
    return float(probabilities.max() - probabilities[label])


def grade_doubt(above: np.ndarray, grade: int, two_grades: bool) -> float:
    """The grade's expected squared error, scaled to 0..1, given P(above each border). It is NaN without a grade."""
    if math.isnan(above_borders(grade, two_grades)[0]):
        return math.nan
    # With two grades, 1 stands for any occlusion.
    costs = np.abs(np.array([0, 1, 1]) - grade) if two_grades else np.square(np.arange(3) - grade) / 4
    return float(-np.diff([1, *above, 0]) @ costs)


def share_doubt(fraction: float, grade: int, thresholds: tuple[float, float], two_grades: bool) -> float:
    """How far the hidden share is outside its grade's range. With `two_grades`, 1 stands for any occlusion."""
    sides = zip(thresholds, above_borders(grade, two_grades), strict=True)
    return max([0.0, *(x - fraction if above else fraction - x for x, above in sides if not math.isnan(above))])


def box_doubt(boxes: np.ndarray, corrected: np.ndarray, misses: np.ndarray, still_misses: np.ndarray) -> np.ndarray:
    """A score that grows with the probability that a box `misses` its object, and with how far the model moves it.

    If the moved box `still_misses`, the object may just be hard to see.
    """
    return np.clip((misses + 1 - geometry.iou(boxes, corrected) - still_misses / 2) / 1.5, 0, 1)
