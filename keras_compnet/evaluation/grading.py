"""From hidden shares to people's grades."""

import numpy as np
from sklearn.metrics import roc_curve

# Above the first an object is partly occluded, and above the second largely.
DEFAULT_THRESHOLDS = (0.08, 0.4)
_FEWEST = 5


def fit_thresholds(fractions: np.ndarray, grades: np.ndarray) -> tuple[float, float]:
    """Each gives the best balanced accuracy across its border. One with too few boxes on a side keeps its default."""
    found = list(DEFAULT_THRESHOLDS)
    for border in (0, 1):
        above = grades > border
        if min(above.sum(), (~above).sum()) >= _FEWEST:
            false, true, scores = roc_curve(above, fractions, drop_intermediate=False)
            if (best := int((true - false).argmax())) > 0:
                found[border] = float(scores[best : best + 2].mean())
    return found[0], max(found)


def disagreement(fraction: float, grade: int, thresholds: tuple[float, float], two_grades: bool) -> float:
    """How far the hidden share is outside its grade's range. With `two_grades`, 1 stands for any occlusion."""
    borders = (0.0, thresholds[0], 1.0 if two_grades else thresholds[1], 1.0)
    return max(borders[grade] - fraction, fraction - borders[grade + 1], 0.0) if grade in (0, 1, 2) else 0.0
