"""Relates hidden shares to people's occlusion grades."""

import math

import numpy as np
from sklearn.metrics import roc_curve

from keras_compnet.labels.annotations import Annotations
from keras_compnet.structures.frames import GRADE_BORDERS

_MIN_BOXES_PER_SIDE = 5


def fit_thresholds(fractions: np.ndarray, grades: np.ndarray) -> tuple[float, float]:
    """The thresholds with the best balanced accuracy. One with too few boxes on a side keeps its default."""
    found = list(GRADE_BORDERS)
    for border in (0, 1):
        above = grades > border
        if min(above.sum(), (~above).sum()) >= _MIN_BOXES_PER_SIDE:
            false, true, scores = roc_curve(above, fractions, drop_intermediate=False)
            if (best := int((true - false).argmax())) > 0:
                found[border] = float(scores[best : best + 2].mean())
    return found[0], max(found)


def has_two_grades(annotations: Annotations) -> bool:
    """Whether the labels have only the grades 0 and 1, so that 1 stands for any occlusion."""
    largely = any(box.grade == 2 for frame in annotations.listed for box in frame.boxes)
    return all(frame.grades < 3 for frame in annotations.listed) and not largely


def above_borders(grade: int, two_grades: bool) -> tuple[float, float]:
    """Whether a box is at least partly occluded, and whether largely. NaN where the grade does not say."""
    return {0: (0, 0), 1: (1, math.nan if two_grades else 0), 2: (1, 1)}.get(grade, (math.nan, math.nan))
