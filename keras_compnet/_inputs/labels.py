"""Labels in any of their forms, as one value for each image."""

from collections.abc import Mapping, Sequence

import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import Labels


def decoded(labels: np.ndarray | None, num_classes: int | None = None) -> np.ndarray:
    """A vector of numbers or of names, from a vector, a column or one-hot rows."""
    if labels is None:
        raise ValueError("Labels are missing. Pass `y`, or a dataset of (images, labels).")
    if labels.dtype.kind in "OS":
        labels = np.array([x.decode() if isinstance(x, bytes) else x for x in labels.ravel()]).reshape(labels.shape)
    if labels.shape[1:] in ((), (1,)):
        return labels.ravel()
    width = num_classes or labels.shape[1]
    if labels.shape[1:] != (width,) or labels.dtype.kind not in "buif" or not np.isfinite(labels).all():
        raise ValueError(
            f"Labels must be class numbers, or finite one-hot rows of length {width}. Received: shape={labels.shape}"
        )
    top = labels.max(axis=1)
    if (wrong := labels[(top <= 0) | ((top == 1) & ((labels == 1).sum(axis=1) > 1))]).size:
        raise ValueError(
            "A one-hot row must mark one class. An encoder gives all zeros for a label that it does not know; drop "
            f"such images, or give them a sample weight of 0. Received: a row {wrong[0][:20].tolist()}"
        )
    return labels.argmax(axis=1)


def class_indices(labels: np.ndarray | None, num_classes: int | None = None) -> np.ndarray:
    """The labels as int64 class numbers, checked to be in range."""
    labels = decoded(labels, num_classes)
    if labels.dtype.kind not in "buif":
        raise ValueError(f"Labels must be class numbers or one-hot rows, not names. Received: dtype={labels.dtype}")
    wrong = labels[~((labels >= 0) & (labels < (num_classes or np.inf)) & (labels == labels.round()))]
    if wrong.size:
        last = f"to {num_classes - 1}" if num_classes else "up"
        raise ValueError(
            f"A label is out of range: class numbers are whole numbers from 0 {last}. Renumber them, or build the "
            f"model with more classes. Received: label={wrong[0]}"
        )
    return labels.astype("int64")


def judged_classes(labels: Labels | None, names: Sequence[str]) -> np.ndarray | None:
    """Class numbers, from numbers, one-hot rows or names. -1 stays, and means that the model chooses."""
    if labels is None:
        return None
    found = decoded(np.atleast_1d(to_numpy(labels)), len(names))
    if found.dtype.kind == "U":
        return np.array([names.index(checks.one_of("labels", str(name), names)) for name in found], int)
    return np.where(found == -1, -1, class_indices(np.where(found == -1, 0, found), len(names)))


def class_weights(given: Mapping | None, names: list[str]) -> dict[int, float] | None:
    """The weights by class number. A key of `given` is a class name or, failing that, a class number."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise ValueError(f"`class_weight` must be a dict from class names or numbers. Received: {given!r}")
    numbers = {key: label for label in range(len(names)) for key in (label, str(label))}
    numbers |= {name: label for label, name in enumerate(names)}
    weights: dict[int, float] = {}
    for key, weight in given.items():
        if key not in numbers or numbers[key] in weights:
            raise ValueError(
                f"Each key of `class_weight` must be another class: one of {names[:20]}, or a number from 0 to "
                f"{len(names) - 1}. {checks.suggestion(key, names) * (key not in numbers)}Received: {key!r}"
            )
        weights[numbers[key]] = checks.between(f"class_weight[{key!r}]", weight, 0, closed=True)
    return weights or None
