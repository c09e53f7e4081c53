"""What `fit` does with images that an adapted head has not learnt. Its small steps would hardly use them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from keras_compnet._backend import devices
from keras_compnet._core.types import DataSource
from keras_compnet._inputs import sketch
from keras_compnet._inputs.labels import class_indices
from keras_compnet._inputs.reading import NOTHING_TO_READ, call_epoch_hooks
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.initialization.sampling import weighted_crops
from keras_compnet.occlusion.layer import occlusion_suspended
from keras_compnet.saving.migrations import UNKNOWN
from keras_compnet.structures.batches import Batch
from keras_compnet.training.source import Source

# Fewer images recur in a second pass if they are augmented. Dropping a last batch loses only a few.
_RECURRING_SHARE = 0.9
# The head starts afresh only if what it would forget of a class is at most this share of the images that it gets.
_MAX_FORGOTTEN = 0.25


class NewImages(NamedTuple):
    source: Source  # with each image weighted by how new it is
    counts: np.ndarray  # for each class
    outnumber_the_rest: bool  # so far that the head should start afresh


class _HashedImages(NamedTuple):
    """The hash and the label of each image of one pass."""

    hashes: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, batches: Iterable[Batch], classes: int) -> "_HashedImages":
        rows = [(sketch.hash_of(one), class_indices(one.labels, classes)[0]) for one in weighted_crops(batches)]
        return cls(np.array([row[0] for row in rows], "float32"), np.array([row[1] for row in rows], int))


class _Novelty(NamedTuple):
    """How much of each image is new, from 0 to 1."""

    by_hash: dict[np.float32, float]
    by_class: np.ndarray  # for images that cannot be recognised

    def of(self, image_hash: np.float32, label: int) -> float:
        return self.by_hash.get(image_hash, self.by_class[label])

    def weigh(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for one in weighted_crops(batches):
            share = self.of(sketch.hash_of(one), class_indices(one.labels, len(self.by_class))[0])
            yield one.replace(sample_weight=np.array([one.weight * share]))


def _novelty(head: CompNetHead, source: Source, x: DataSource, first: _HashedImages, ends: bool) -> _Novelty:
    hashes, known = devices.to_numpy(head.image_hashes), devices.to_numpy(head.images_per_class)
    nothing, shares = _Novelty({}, np.zeros(len(known))), sketch.novelty(hashes, first.hashes)
    if sketch.is_recorded(hashes):
        if not shares.any():
            return nothing
        call_epoch_hooks(x)
        if not len(again := _HashedImages.of(source.read(), len(known)).hashes):
            raise ValueError(NOTHING_TO_READ)
        if np.isin(first.hashes, again).mean() >= _RECURRING_SHARE:
            return nothing._replace(by_hash=dict(zip(first.hashes, shares.tolist(), strict=True)))
    if not ends:
        return nothing
    # Augmented images never recur, and older files recorded none. Then only a larger class is sure to hold new ones.
    totals = np.maximum(np.bincount(first.labels, minlength=len(known)), 1)
    return nothing._replace(by_class=np.where(known == UNKNOWN, 0, np.maximum(1 - known / totals, 0)))


@occlusion_suspended()
def new_images_in(head: CompNetHead, source: Source, x: DataSource, ends: bool) -> NewImages | None:
    """The images that `head` has not learnt, or None. `source` reads `x`, to its end if `ends`."""
    if not all(layer.trainable_weights for part in head.parts for layer in (part.kernels, part.mixtures)):
        return None
    hashed, known = _HashedImages.of(source.read(), head.num_classes), devices.to_numpy(head.images_per_class)
    novelty = _novelty(head, source, x, hashed, ends)
    totals = np.bincount(hashed.labels, minlength=len(known))
    new = np.bincount(hashed.labels, list(map(novelty.of, *hashed)), len(known))
    forgotten = known - (totals - new)
    afresh = totals.all() and new.sum() >= max(known.sum(), 1) and (forgotten <= _MAX_FORGOTTEN * totals).all()
    afresh, anything = devices.from_first_process(np.array([afresh, new.any()], "int32"))
    weighted = source._replace(read=lambda: novelty.weigh(source.read()))
    return NewImages(weighted, new, bool(afresh)) if anything else None
