"""Reads arrays and datasets as checked NumPy batches."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_compnet._core import checks

_TF_ENDLESS = -1


class Batch(NamedTuple):
    images: np.ndarray
    labels: np.ndarray | None = None
    sample_weight: np.ndarray | None = None
    hidden: np.ndarray | None = None
    sizes: np.ndarray | None = None  # each crop's height and width, if the images are padded

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        parts = {"images": self.images, "hidden": self.hidden, "sizes": self.sizes}
        return {name: part for name, part in parts.items() if part is not None}


def to_numpy(value: Any) -> Any:
    if value is None or isinstance(value, np.ndarray):
        return value
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)


def is_array(x: Any) -> bool:
    return isinstance(x, list | tuple | Mapping) or hasattr(x, "__array__")


def is_endless(x: Any) -> bool:
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches is None
    return hasattr(x, "cardinality") and int(x.cardinality()) == _TF_ENDLESS


def has_length(x: Any) -> bool:
    return int(x.cardinality()) >= 0 if hasattr(x, "cardinality") else not is_endless(x)


def is_rereadable(x: Any) -> bool:
    """False for generators, and for distributed datasets, whose batches are split among devices."""
    return not isinstance(x, Iterator) and not type(x).__name__.startswith("Distributed")


def _as_batch(x: Any, y: Any = None, sample_weight: Any = None) -> Batch:
    hidden = sizes = None
    if isinstance(x, Mapping):
        if "images" not in x or set(x) - {"images", "hidden", "sizes"}:
            raise ValueError(
                'Inputs given as a dict have the key "images" and optionally "hidden" and "sizes"; labels go beside '
                f"them, as (inputs, labels). Received keys: {sorted(x)}"
            )
        x, hidden, sizes = x["images"], x.get("hidden"), x.get("sizes")
    batch = Batch._make(map(to_numpy, (x, y, sample_weight, hidden, sizes)))
    if batch.images.ndim != 4 or batch.images.dtype.kind not in "uif":
        raise ValueError(
            "Images must be numbers in a batch of rank 4, (count, height, width, channels). Use `image[None]` for "
            "one image, `images[..., None].repeat(3, -1)` for grey ones and `.batch(32)` on a dataset. "
            f"Received: shape={batch.images.shape}, dtype={batch.images.dtype}"
        )
    for name, part in (("labels", batch.labels), ("sample_weight", batch.sample_weight)):
        if part is not None and part.shape[:1] != batch.images.shape[:1]:
            raise ValueError(f"`{name}` must have a row for each of {len(batch.images)} images. Received: {part.shape}")
    if batch.hidden is not None:
        if batch.hidden.shape != batch.images.shape[:3]:
            raise ValueError(
                f"`hidden` must be a mask of shape {batch.images.shape[:3]}, one value for each pixel. "
                f"Received: shape={batch.hidden.shape}"
            )
        if not ((batch.hidden >= 0) & (batch.hidden <= 1)).all():
            raise ValueError("`hidden` must be boolean or lie in 0..1. Divide a 0..255 mask by 255.")
    if batch.sizes is not None:
        sizes, frame = batch.sizes, batch.images.shape[1:3]
        if sizes.shape != (len(batch.images), 2) or not ((sizes >= 1) & (sizes <= frame) & (sizes % 1 == 0)).all():
            raise ValueError(
                f"`sizes` must hold each crop's whole height and width, at most {frame}. Received: {sizes.tolist()[:4]}"
            )
    return batch


def read(x: Any, y: Any = None, batch_size: int = 32, steps: int | None = None, weights: Any = None) -> Iterator[Batch]:
    """One pass over arrays, or over at most `steps` batches of a dataset."""
    checks.count("batch_size", batch_size)
    if is_array(x):
        whole = _as_batch(x, y, weights)
        for start in range(0, len(whole.images), batch_size):
            yield Batch._make(None if part is None else part[start : start + batch_size] for part in whole)
        return
    if y is not None:
        raise ValueError("A dataset yields its own labels, as (images, labels). Leave `y` out.")
    if steps is None and is_endless(x):
        raise ValueError(
            "The dataset is endless, so one pass over it never finishes. Drop `.repeat()`, or say how many batches "
            "to read: `steps` in `adapt`, `steps_per_epoch` in `fit`."
        )
    if isinstance(x, keras.utils.PyDataset):
        x = map(x.__getitem__, itertools.count() if x.num_batches is None else range(x.num_batches))
    elif isinstance(x, str) or not hasattr(x, "__iter__"):
        raise TypeError(
            "Data must be arrays, a tf.data.Dataset or a keras.utils.PyDataset; `keras_compnet.data` loads files. "
            f"Received: x={x!r}"
        )
    for item in itertools.islice(x, steps):
        yield _as_batch(*item) if isinstance(item, tuple | list) else _as_batch(item)


def batches(
    x: Any, y: Any = None, batch_size: int = 32, steps: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """`read`, for callers that want only images and labels."""
    for batch in read(x, y, batch_size, steps):
        if batch.sizes is not None or batch.hidden is not None:
            raise ValueError('This takes plain images, not padded crops ("sizes") or known masks ("hidden").')
        yield batch.images, batch.labels


def require_rereadable(x: Any) -> None:
    if not is_rereadable(x):
        raise ValueError(
            "`adapt` reads its data twice, so it cannot use a one-shot generator or a distributed dataset. Pass "
            "arrays, a keras.utils.PyDataset or `tf.data.Dataset.from_generator(function, ...)`, or call `adapt` on "
            "one of those before `fit`."
        )


def check_images(images: np.ndarray, shape: tuple[int, ...] | None) -> None:
    if shape is not None and images.shape[-1] != shape[-1]:
        raise ValueError(
            f"Images must have {shape[-1]} channels, last. Convert them to RGB, as `keras_compnet.data.read_image` "
            f"does. Received: shape={images.shape}"
        )
    if shape is not None and images.shape[1:] != tuple(shape):
        raise ValueError(
            f"This model takes images of shape {tuple(shape)}. Resize them, or pass another `input_shape` to "
            f"`build_compnet`. Received: shape={images.shape}"
        )
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise ValueError("Some pixels are NaN or infinite. Repair or drop those images.")


def warn_if_scaled(brightest: float) -> None:
    if brightest <= 1.0001:
        warnings.warn(
            "The training images look already scaled to 0..1 or -1..1. Pass RGB in 0..255: the backbone's own "
            "scaling is inside the model.",
            stacklevel=4,
        )


def class_indices(labels: np.ndarray | None, num_classes: int) -> np.ndarray:
    """Integer or one-hot labels as a vector of checked integers."""
    if labels is None:
        raise ValueError("Labels are missing. Pass `y`, or a dataset of (images, labels).")
    if labels.dtype.kind not in "buif":
        raise ValueError(f"Labels must be class numbers or one-hot rows, not names. Received: dtype={labels.dtype}")
    if labels.ndim == 2 and labels.shape[1] == num_classes > 1 and np.isfinite(labels).all():
        return labels.argmax(axis=1)
    if labels.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"Labels must be class numbers, or finite one-hot rows of length {num_classes}. "
            f"Received: shape={labels.shape}"
        )
    labels = labels.ravel()
    wrong = labels[~np.isin(labels, np.arange(num_classes))]
    if wrong.size:
        raise ValueError(
            f"A label is out of range: labels must be whole numbers from 0 to {num_classes - 1}. Renumber them, or "
            f"build the model with more classes. Received: label={wrong[0]}"
        )
    return labels.astype("int64")
