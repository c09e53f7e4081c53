"""Which images the fit reads: a bounded sample of each class, the rest, held-out copies, and occluders."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_compnet._core.types import DataSource, Shape, Verbosity
from keras_compnet._inputs import reading
from keras_compnet._inputs.batches import Batch, reservoirs
from keras_compnet._inputs.labels import class_indices
from keras_compnet.initialization.features import Extract
from keras_compnet.initialization.likeness import least_like_the_rest
from keras_compnet.layers.head_settings import HeadSettings
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.synthetic.training import occluder_surfaces

SAMPLE_IMAGES = 1024
_LEAST_PER_CLASS = 4
_OWN_OCCLUDERS, _OWN_SURFACES = 256, 48
_OCCLUDED_COPIES, _COPIES_EACH = 288, 6


class TrainingData(NamedTuple):
    read: Callable[[], Iterable[Batch]]  # called once for each pass
    extract: Extract
    class_names: Sequence[str]
    frame: Shape | None  # the shape that crops are padded to, where they may differ
    are_pixels: bool  # or else `read` gives feature maps
    occluder_images: DataSource | None
    batch_size: int
    group_size: int  # images beyond the sample that join the counts at once
    seed: int
    verbose: Verbosity
    own: OwnPictures = OwnPictures()

    def crops(self) -> Iterator[Batch]:
        """One pass, with labels as indices."""
        classes = len(self.class_names)
        return weighted_crops(batch.replace(labels=class_indices(batch.labels, classes)) for batch in self.read())


def weighted_crops(batches: Iterable[Batch]) -> Iterator[Batch]:
    """An image at a time, without padding and without images of no weight."""
    for one in itertools.chain.from_iterable(batches):
        if one.sample_weight is None or (one.sample_weight > 0).any():
            yield one.cropped()


def labels_of(images: Iterable[Batch]) -> np.ndarray:
    return np.array([one.parts["labels"][0] for one in images], int)


def draw_sample(data: TrainingData, rng: np.random.Generator) -> tuple[list[Batch], np.ndarray]:
    """An equal quota of each class, class by class, and how many images each has in all."""
    labels = range(len(data.class_names))
    quota = max(SAMPLE_IMAGES // len(labels), _LEAST_PER_CLASS)
    kept, seen = reservoirs(data.crops(), quota, rng, lambda one: int(one.parts["labels"][0]))
    if empty := [data.class_names[label] for label in labels if not seen[label]]:
        raise ValueError(
            f"Every class needs training images, and these have no images: {empty[:10]}. Add some, or build the "
            "model without them. `validation_split` takes the last rows, so shuffle sorted data first."
        )
    return [one for label in labels for one in kept[label]], np.array([seen[label] for label in labels])


def _identity(one: Batch) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(one.images).data, usedforsecurity=False).digest()


def beyond(sample: Sequence[Batch], data: TrainingData) -> Iterator[Batch]:
    """The images left out of `sample`. They are told by content, since a second pass may be reshuffled."""
    sampled = Counter(map(_identity, sample))
    for one in data.crops():
        if sampled[identity := _identity(one)]:
            sampled[identity] -= 1
        else:
            yield one


def draw_occluders(data: TrainingData, sample: list[Batch], rng: np.random.Generator) -> list[Batch]:
    """The drawn occluders and some of the user's. Nothing can be drawn for feature maps, so the sample stands in."""
    shape = data.frame or sample[0].images.shape[1:]
    drawn = [Batch(image[None]) for image in occluder_surfaces(shape, rng)] if data.are_pixels else []
    drawn += [Batch(data.own.surface(shape[:2], rng)[None]) for _ in range(_OWN_SURFACES * data.own.given)]
    if data.occluder_images is None:
        return drawn or [Batch(one.images) for one in sample]
    images = itertools.chain.from_iterable(reading.read(data.occluder_images, steps=_OWN_OCCLUDERS))
    try:
        own = [Batch(one.images) for one in itertools.islice(images, _OWN_OCCLUDERS)]
        for one in own:
            reading.check_images(one.images, shape)
    except ValueError as error:
        raise ValueError(f"In `occluder_images`: {error}") from error
    return drawn + own


def hold_out(
    sample: Sequence[Batch], settings: HeadSettings, own: OwnPictures, diffuse_share: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[Batch]]:
    """Up to half of each class; and occluded copies for calibration, after the rows that they are copies of."""
    labels, images = labels_of(sample), [one.images[0] for one in sample]
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    held = rng.permutation(np.concatenate([rows[least_like_the_rest([images[at] for at in rows])] for rows in groups]))
    # With too few images to hold any out, the scales are set on the training images themselves.
    candidates = held if len(held) else rng.permutation(len(labels))
    sources = np.resize(candidates, min(_OCCLUDED_COPIES, _COPIES_EACH * len(candidates)) * settings.calibrated)
    copies = (own.occluded_copy(images[row], images, rng, diffuse_share) for row in sources)
    return held, sources, [Batch(image[None], hidden=mask[None]) for image, mask in copies]
