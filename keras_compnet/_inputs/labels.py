"""Labels in any of their forms, as one value for each image."""

import numpy as np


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
    return labels.argmax(axis=1)


def class_indices(labels: np.ndarray | None, num_classes: int | None = None) -> np.ndarray:
    """`decoded`, as checked integers."""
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
