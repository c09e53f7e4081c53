"""Scores from 0 to 1 for how likely a label is to be wrong, as pure functions of the label and a prediction."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from keras_compnet.audit.grading import above_borders
from keras_compnet.labels.formats.listed import ListedBox
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import UNTRACKED

# Few labelled boxes hold nothing, so these log odds are added to those of a classifier that saw as many of each kind.
_OBJECT_PRIOR = 2.0
# As the IoU of two boxes grows between these, they come to be one object.
_DUPLICATE_IOUS = 0.55, 0.85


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


def empty_doubt(object_log_odds: np.ndarray) -> np.ndarray:
    return special.expit(-object_log_odds - _OBJECT_PRIOR)


def duplicate_doubts(
    boxes: np.ndarray, listed: Sequence[ListedBox], is_met: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For the boxes of a frame: the doubt that each repeats another, and which. Only one of a pair is doubted.

    That is the later one, unless only it `is_met` by a detection. An object right behind another has nearly its box
    too, so each sign of two objects lowers the doubt.
    """
    labels, grades, tracks = (np.array([getattr(one, name) for one in listed]) for name in ("label", "grade", "track"))
    overlaps = geometry.iou(boxes[:, None], boxes)
    signs = 0.5 * (labels[:, None] != labels) + 1.0 * (
        (grades[:, None] != grades) & (grades[:, None] >= 0) & (grades >= 0)
    )
    signs += 1.0 * ((tracks[:, None] != tracks) & (tracks[:, None] != UNTRACKED) & (tracks != UNTRACKED))
    signs += 1.0 * (is_met[:, None] & is_met)
    order = np.arange(len(boxes)) - len(boxes) * is_met
    doubts = (
        np.interp(overlaps, _DUPLICATE_IOUS, (0, 1)) * 0.5 ** (signs * (overlaps < 0.97)) * (order[:, None] > order)
    )
    return doubts.max(axis=1), doubts.argmax(axis=1)
