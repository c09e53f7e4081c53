"""Tries each class's layout at several shifts and scales, for crops that are not tight."""

import itertools
from collections.abc import Callable

import numpy as np

Outputs = dict[str, np.ndarray]

# Scale, shift down and shift across, as shares of the crop. The first is the crop as it is.
VIEWS = np.array(list(itertools.product((1, 0.85, 1.18), (0, -0.14, 0.14), (0, -0.14, 0.14))), "float32")
_BY_CLASS = ("logits", "mixtures")


def best_of_views(run: Callable[[np.ndarray], Outputs], judged: np.ndarray | None = None) -> Outputs:
    """Each class keeps its best view, and each image is explained in the view of its winning or `judged` class."""
    best = run(VIEWS[0])
    for found in map(run, VIEWS[1:]):
        classes = found["logits"] > best["logits"]
        images = found["logits"].max(axis=1) > best["logits"].max(axis=1)
        if judged is not None:
            images = np.where(judged.any(axis=1), (classes * judged).any(axis=1), images)
        for name, values in found.items():
            better = classes if name in _BY_CLASS else images.reshape(-1, *[1] * (values.ndim - 1))
            best[name] = np.where(better, values, best[name])
    return best
