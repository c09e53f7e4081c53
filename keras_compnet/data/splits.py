"""Builds `tf.data` pipelines from decoded images, with a stratified validation split."""

import itertools
import math
import tempfile
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from keras_compnet._core import checks
from keras_compnet._core.types import T, Tensor
from keras_compnet._inputs.image_files import check_size
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch

if TYPE_CHECKING:
    import tensorflow as tf

MAX_BYTES_IN_MEMORY = 2**29


@dataclass(frozen=True)
class Splits:
    """Batched, prefetched datasets of `(uint8 images, int32 labels)`, each with a known length."""

    train: "tf.data.Dataset"  # shuffled anew on each pass
    validation: "tf.data.Dataset | None"  # None if `validation_split` is 0
    all: "tf.data.Dataset"  # every image, in the order of the source
    class_names: list[str]


class Options:
    """The arguments that every source shares, checked before any file is read."""

    def __init__(
        self,
        image_size: Sequence[int],
        batch_size: int,
        validation_split: float,
        class_names: Sequence[str] | None,
        seed: int,
        keep_aspect: bool,
    ) -> None:
        self.image_size = check_size(image_size)
        self.batch_size = checks.count("batch_size", batch_size)
        self.validation_split = checks.between("validation_split", validation_split, 0, 1, closed=True)
        self.class_names = None if class_names is None else checks.class_names(class_names)
        self.seed = checks.count("seed", seed, 0)
        self.keep_aspect = keep_aspect

    def example(self, image: np.ndarray, label: int, photo: str | int) -> Batch:
        """A batch of one resized image. Crops of one `photo` stay on one side of the split."""
        size = letterbox.fitted_size(image.shape, self.image_size) if self.keep_aspect else self.image_size
        one = Batch(image[None], np.array([label], "int32"), sources=np.array([photo]))
        return one.resized(size).padded(self.image_size)


class Spool:
    """Decoded images in a temporary file, so that a set larger than memory is still decoded only once."""

    def __init__(self, examples: Iterable[Batch], size: tuple[int, int]) -> None:
        self.shape, self._lock = (*size, 3), threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        labels, sizes, self.sources = [], [], []
        for one in examples:
            self._file.write(one.images.tobytes())
            labels.append(one.parts["labels"].item())
            sizes += one.parts["sizes"][0].tolist()
            self.sources.append(one.parts["sources"].item())
        self.labels, self.sizes = np.array(labels, "int32"), np.array(sizes, "int32").reshape(-1, 2)
        self.nbytes = len(labels) * math.prod(self.shape)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The images at `rows`. A memory map is avoided, since its pages would count as the process's memory."""
        images = np.empty((len(rows), *self.shape), np.uint8)
        with self._lock:
            for image, row in zip(images, rows.tolist(), strict=True):
                self._file.seek(row * image.nbytes)
                self._file.readinto(image.data)
        return images


def progress(items: Iterable[T], total: int) -> Iterable[T]:
    return tqdm(items, "Reading images", total, unit="image", delay=2, leave=False, disable=None)


def build_splits(examples: Iterable[Batch], class_names: list[str], options: Options) -> Splits:
    return split_spool(Spool(examples, options.image_size), class_names, options, MAX_BYTES_IN_MEMORY)[0]


def split_spool(spool: Spool, class_names: list[str], options: Options, memory: int) -> tuple[Splits, set]:
    """The splits, and the photos held out. Images of more than `memory` bytes in all stay on disk."""
    import tensorflow as tf

    labels, sizes, gather = spool.labels, spool.sizes, _gatherer(spool, memory)
    held_out = hold_out(labels.tolist(), spool.sources, options.validation_split, options.seed)

    def inputs(rows: Tensor) -> Tensor:
        return {"images": gather(rows), "sizes": tf.gather(sizes, rows)} if options.keep_aspect else gather(rows)

    def pipeline(indices: np.ndarray, shuffle: bool = False) -> "tf.data.Dataset":
        dataset = tf.data.Dataset.from_tensor_slices((indices, labels[indices]))
        if shuffle:
            dataset = dataset.shuffle(len(indices), options.seed)
        dataset = dataset.batch(options.batch_size).map(lambda rows, batch_labels: (inputs(rows), batch_labels))
        dataset = dataset.prefetch(2)
        dataset.class_names = list(class_names)  # Keras's loaders set this too. A model matches classes by it.
        return dataset

    splits = Splits(
        train=pipeline(np.flatnonzero(~held_out), shuffle=True),
        validation=pipeline(np.flatnonzero(held_out)) if options.validation_split else None,
        all=pipeline(np.arange(len(labels))),
        class_names=class_names,
    )
    return splits, set(itertools.compress(spool.sources, held_out))


def _gatherer(spool: Spool, memory: int) -> Callable[[Tensor], Tensor]:
    import tensorflow as tf

    if spool.nbytes > memory:
        return lambda rows: tf.ensure_shape(
            tf.numpy_function(spool.read, [rows], tf.uint8, stateful=False), (None, *spool.shape)
        )
    with tf.device("CPU"):
        pixels = tf.constant(spool.read(np.arange(len(spool.labels))))
    return lambda rows: tf.gather(pixels, rows)


def hold_out(labels: Sequence[int], photos: Sequence[Hashable], share: float, seed: int) -> np.ndarray:
    """Mark about `share` of each class, whole photos at a time. Every class keeps a training image."""
    held_out = np.zeros(len(labels), bool)
    if not share:
        return held_out
    rows_of = defaultdict(list)
    for row, photo in enumerate(photos):
        rows_of[photo].append(row)
    groups = list(rows_of.values())
    totals = Counter(labels)
    quota = {label: max(1, round(share * total)) for label, total in totals.items()}
    taken: Counter[int] = Counter()
    order = np.random.default_rng(seed).permutation(len(groups))
    # The second pass may exceed the quotas, for a class whose photos all hold too many crops.
    for second_pass in (False, True):
        for rows in (groups[index] for index in order):
            counts = Counter(labels[row] for row in rows)
            if held_out[rows[0]] or any(taken[label] + count >= totals[label] for label, count in counts.items()):
                continue
            fits = all(taken[label] + count <= quota[label] for label, count in counts.items())
            if fits or (second_pass and not all(taken[label] for label in counts)):
                held_out[rows] = True
                taken += counts
    if not held_out.any():
        raise ValueError(
            "A validation split needs a class with at least two photos. Add photos, or set it to 0. "
            f"Received: validation_split={share}"
        )
    return held_out
