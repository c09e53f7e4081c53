"""Reads arrays and datasets as checked batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized

import keras
import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import DataSource, Labels, Shape, Tensor
from keras_compnet._inputs.pixel_range import PixelRange, check_finite, check_pixels
from keras_compnet.structures.batches import Batch

_TF_ENDLESS = -1
# A video may begin with this many nearly black frames.
MAX_DARK_IMAGES = 256
NOTHING_TO_READ = (
    "There are no images in the data. If it comes from a generator, that may be used up: give `from_generator` a "
    "function that starts anew on each call."
)


def is_array(x: DataSource) -> bool:
    return isinstance(x, list | tuple | Mapping) or hasattr(x, "__array__")


def is_endless(x: DataSource) -> bool:
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches is None
    return hasattr(x, "cardinality") and int(x.cardinality()) == _TF_ENDLESS


def has_length(x: DataSource) -> bool:
    if hasattr(x, "cardinality"):
        return int(x.cardinality()) >= 0
    return not is_endless(x) and not isinstance(x, Iterator)


def batch_count(x: DataSource, batch_size: int) -> int:
    """The number of batches in one pass, or zero if that is not known."""
    if is_array(x):
        return -(-len(keras.tree.flatten(x)[0]) // batch_size)
    return len(x) if isinstance(x, Sized) and is_rereadable(x) and has_length(x) else 0


def is_distributed(x: DataSource) -> bool:
    """Whether its batches are split among devices."""
    return type(x).__name__.startswith("Distributed")


def is_rereadable(x: DataSource) -> bool:
    return not isinstance(x, Iterator) and not is_distributed(x)


def _as_batch(x: Tensor, y: Tensor = None, sample_weight: Tensor = None) -> Batch:
    hidden = sizes = None
    if isinstance(x, Mapping):
        if "images" not in x or set(x) - {"images", "hidden", "sizes"}:
            raise ValueError(
                'Inputs given as a dict have the key "images" and optionally "hidden" and "sizes"; labels go beside '
                f"them, as (inputs, labels). Received keys: {sorted(x)}"
            )
        x, hidden, sizes = x["images"], x.get("hidden"), x.get("sizes")
    batch = Batch(*map(to_numpy, (x, y, sample_weight, hidden, sizes)))
    if batch.images.ndim != 4 or batch.images.dtype.kind not in "uif":
        raise ValueError(
            "Images must be numbers in a batch of rank 4, (count, height, width, channels). Use `image[None]` for "
            "one image, `images[..., None].repeat(3, -1)` for grey ones and `.batch(32)` on a dataset. "
            f"Received: shape={batch.images.shape}, dtype={batch.images.dtype}"
        )
    for name, part in (("labels", batch.labels), ("sample_weight", batch.sample_weight)):
        if part is not None and part.shape[:1] != batch.images.shape[:1]:
            raise ValueError(f"`{name}` must have a row for each of {len(batch.images)} images. Received: {part.shape}")
    batch = batch if batch.sample_weight is None else _weighted(batch, batch.sample_weight)
    if batch.hidden is not None:
        if batch.hidden.shape != batch.images.shape[:3]:
            raise ValueError(
                f"`hidden` must be a mask of shape {batch.images.shape[:3]}, one value for each pixel. "
                f"Received: shape={batch.hidden.shape}"
            )
        if not ((batch.hidden >= 0) & (batch.hidden <= 1)).all():
            raise ValueError("`hidden` must be boolean or lie in 0..1. Divide a 0..255 mask by 255.")
    if batch.sizes is not None:
        sizes, size = batch.sizes, batch.images.shape[1:3]
        if sizes.shape != (len(batch.images), 2) or not ((sizes >= 1) & (sizes <= size) & (sizes % 1 == 0)).all():
            raise ValueError(
                f"`sizes` must hold each crop's whole height and width, at most {size}. Received: {sizes.tolist()[:4]}"
            )
    return batch


def _weighted(batch: Batch, weights: np.ndarray) -> Batch:
    if weights.size != len(batch) or weights.dtype.kind not in "buif":
        raise ValueError(
            f"`sample_weight` must be one number for each image. Received: shape={weights.shape}, dtype={weights.dtype}"
        )
    if (wrong := weights[~(np.isfinite(weights) & (weights >= 0))]).size:
        raise ValueError(f"`sample_weight` must be finite and at least 0. Repair it. Received: a weight of {wrong[0]}")
    labels = batch.labels
    if labels is not None and labels.ndim == 2 and labels.dtype.kind in "buif" and labels.shape[1] > 1:
        # A row of weight 0 may only pad a batch and mark no class, so it is given class 0.
        labels = labels.copy()
        labels[(weights.ravel() == 0) & ~labels.any(axis=1), 0] = 1
    return batch.replace(labels=labels)


def as_batch(item: Tensor) -> Batch:
    """A checked `Batch` from one item of a dataset."""
    return item if isinstance(item, Batch) else _as_batch(*item if isinstance(item, tuple | list) else [item])


def read(
    x: DataSource,
    y: Labels | None = None,
    batch_size: int = 32,
    steps: int | None = None,
    weights: Tensor = None,
    pixels: bool = True,
) -> Iterator[Batch]:
    """The batches of one pass over arrays, or at most `steps` of a dataset. For feature maps, `pixels` is False."""
    size, images = checks.count("batch_size", batch_size), 0
    ranges = PixelRange(MAX_DARK_IMAGES)
    if is_array(x):
        batches: Iterable[Batch] = list(_as_batch(x, y, weights).split(size))
        if pixels:  # Arrays are checked whole, before any work is done on them.
            check_pixels(*(batch.images for batch in batches))
    else:
        check_dataset(x, y, steps, weights)
        batches = map(as_batch, itertools.islice(items_of(x), steps))
    for batch in batches:
        if not pixels:
            check_finite(batch.images)
        elif not is_array(x):
            ranges.add(batch.images)
        images += len(batch)
        yield batch
    ranges.end()
    if not images:
        raise ValueError("There are no images in the data." if is_array(x) else NOTHING_TO_READ)


def check_dataset(x: DataSource, y: Labels | None, steps: int | None, weights: Tensor) -> None:
    """Checks what can be known of a dataset without reading it."""
    if y is not None or weights is not None:
        raise ValueError(
            "A dataset yields its own labels, as (images, labels) or (images, labels, weights). Leave `y` and "
            "`sample_weight` out."
        )
    if steps is None and is_endless(x):
        raise ValueError(
            "The dataset is endless, so one pass over it never finishes. Drop `.repeat()`, or say how many batches "
            "to read: `steps` in `adapt`, `steps_per_epoch` in `fit`."
        )
    if isinstance(x, str) or not (hasattr(x, "__iter__") or isinstance(x, keras.utils.PyDataset)):
        raise TypeError(
            "Data must be arrays, a tf.data.Dataset or a keras.utils.PyDataset; `keras_compnet.data` loads files. "
            f"Received: x={x!r}"
        )


def items_of(x: DataSource) -> Iterator[Tensor]:
    if isinstance(x, keras.utils.PyDataset):
        return map(x.__getitem__, itertools.count() if x.num_batches is None else range(x.num_batches))
    return iter(x)


def call_epoch_hooks(x: DataSource) -> None:
    """Calls a PyDataset's epoch hooks, as Keras does between two passes. It may draw its augmentation in them."""
    if isinstance(x, keras.utils.PyDataset):
        x.on_epoch_end()
        x.on_epoch_begin()


def require_rereadable(x: DataSource) -> None:
    if not is_rereadable(x):
        raise ValueError(
            "`adapt` reads its data twice, so it cannot use a one-shot generator or a distributed dataset. Pass "
            "arrays, a keras.utils.PyDataset or `tf.data.Dataset.from_generator(function, ...)`, or call `adapt` on "
            "one of those before `fit`."
        )


def check_images(images: np.ndarray, shape: Shape) -> None:
    if images.shape[-1] != shape[-1]:
        raise ValueError(
            f"Images must have {shape[-1]} channels, last. Convert them to RGB, as `keras_compnet.data.read_image` "
            f"does. Received: shape={images.shape}"
        )
    if images.shape[1:] != tuple(shape):
        raise ValueError(
            f"This model takes images of shape {tuple(shape)}. Resize them, or pass another `input_shape` to "
            f"`build_compnet`. Received: shape={images.shape}"
        )


def is_empty(x: DataSource) -> bool:
    images: Tensor = x.get("images") if isinstance(x, Mapping) else x
    if isinstance(images, list | tuple):
        return not images
    return is_array(images) and tuple(np.shape(images))[:1] == (0,)
