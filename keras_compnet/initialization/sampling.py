"""Which images the fit reads: a bounded sample of each class, the rest, held-out copies, and occluders."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_compnet._core.types import DataSource, Shape, Verbosity
from keras_compnet._inputs import reading
from keras_compnet._inputs.labels import class_indices
from keras_compnet._inputs.repeats import identity
from keras_compnet.initialization.features import Extract
from keras_compnet.initialization.grouped_hold_out import held_out_rows
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.structures.batches import Batch, reservoirs

SAMPLE_IMAGES = 1024
_MIN_PER_CLASS = 4
# An image that weighs less than this share of its class's usual weight is kept out of the sample.
_MIN_WEIGHT = 0.02
_OWN_OCCLUDERS = 256
_OCCLUDED_COPIES, _COPIES_EACH = 320, 8


class TrainingData(NamedTuple):
    read: Callable[[], Iterable[Batch]]  # called once for each pass
    extract: Extract
    class_names: Sequence[str]
    image_shape: Shape | None  # the shape that crops are padded to, where they may differ
    are_pixels: bool  # or else `read` gives feature maps
    occluder_images: DataSource | None
    batch_size: int
    group_size: int  # images beyond the sample that join the counts at once
    seed: int
    verbose: Verbosity
    own: OwnPictures = OwnPictures()

    def crops(self) -> Iterator[Batch]:
        """One pass over the crops, with labels as indices."""
        classes = len(self.class_names)
        return weighted_crops(batch.replace(labels=class_indices(batch.labels, classes)) for batch in self.read())


def weighted_crops(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The images one at a time, without their padding and without those of no weight."""
    for one in itertools.chain.from_iterable(batches):
        if one.weight > 0:
            yield one.cropped()


def labels_of(images: Iterable[Batch]) -> np.ndarray:
    return np.array([one.parts["labels"][0] for one in images], int)


class Sample(NamedTuple):
    images: list[Batch]
    totals: np.ndarray  # how many images each class has in all
    scales: np.ndarray  # for each class's weights, so that they add up to as many images as they are worth

    def scaled(self, images: Sequence[Batch]) -> list[Batch]:
        return [one.replace(sample_weight=one.weight * self.scales[one.parts["labels"]]) for one in images]


def draw_sample(data: TrainingData, rng: np.random.Generator, every_class: bool = True) -> Sample:
    """An equal quota of each class, class by class."""
    labels = range(len(data.class_names))
    quota, moments = max(SAMPLE_IMAGES // len(labels), _MIN_PER_CLASS), np.zeros((len(labels), 3))

    def tallied(one: Batch) -> int:
        moments[label := int(one.parts["labels"][0])] += 1, one.weight, one.weight**2
        return label

    kept = reservoirs(data.crops(), quota, rng, tallied)
    empty = [data.class_names[label] for label in labels if not kept[label]]
    if empty and (every_class or len(empty) == len(labels)):
        raise ValueError(
            f"Every class needs training images, and these have no images: {empty[:10]}. Add some, or build the "
            "model without them. `validation_split` takes the last rows, so shuffle sorted data first."
        )
    present = np.flatnonzero(moments[:, 0]).tolist()
    scales = np.divide(moments[:, 1], moments[:, 2], out=np.ones(len(labels)), where=moments[:, 0] > 0)
    # The others still join the counts, but they shall not be held out or start a viewpoint.
    floors = {label: _MIN_WEIGHT * min(1 / scales[label], max(one.weight for one in kept[label])) for label in present}
    images = [one for label in present for one in kept[label] if one.weight >= floors[label]]
    return Sample(images, moments[:, 0].astype(int), scales)


def beyond(sample: Sequence[Batch], data: TrainingData) -> Iterator[Batch]:
    """The images left out of `sample`. They are told by content, since a second pass may be reshuffled."""
    sampled = Counter(map(identity, sample))
    for one in data.crops():
        if sampled[key := identity(one)]:
            sampled[key] -= 1
        else:
            yield one


def given_occluders(source: DataSource | None, shape: Shape, are_pixels: bool = True) -> list[Batch]:
    if source is None:
        return []
    if any(isinstance(item, str | os.PathLike) for item in (source if isinstance(source, list | tuple) else [source])):
        raise ValueError("`occluder_images` are arrays or a dataset. Pass files and folders as `occluders`.")
    images = itertools.chain.from_iterable(reading.read(source, steps=_OWN_OCCLUDERS, pixels=are_pixels))
    try:
        own = [Batch(one.images) for one in itertools.islice(images, _OWN_OCCLUDERS)]
        for one in own:
            reading.check_images(one.images, shape)
    except ValueError as error:
        raise ValueError(f"In `occluder_images`: {error}") from error
    return own


def hold_out(sample: Sequence[Batch], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Up to half of each class, and the rows to make occluded copies of."""
    labels, images = labels_of(sample), [one.images[0] for one in sample]
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    held = rng.permutation(np.concatenate([rows[held_out_rows([images[at] for at in rows])] for rows in groups]))
    # With too few images to hold any out, the scales are set on the training images themselves.
    candidates = held if len(held) else rng.permutation(len(labels))
    return held, np.resize(candidates, min(_OCCLUDED_COPIES, _COPIES_EACH * len(candidates)))
