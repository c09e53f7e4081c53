"""How far to read data of unknown length, which may repeat itself or never end."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from keras_compnet.structures.batches import Batch

# Data that is augmented never repeats. Beyond the first epoch, this many different images are enough.
MAX_IMAGES = 20_000
_MIN_REPEATS_TO_STOP = 2048


def identity(one: Batch) -> bytes:
    digest = hashlib.sha1(np.ascontiguousarray(one.images).data, usedforsecurity=False)
    digest.update(repr([None if part is None else part.tolist() for part in (one.labels, one.sample_weight)]).encode())
    if one.hidden is not None:
        digest.update(np.ascontiguousarray(one.hidden).data)
    return digest.digest()


def until_repeating(batches: Iterable[Batch], epoch: int, distinct: bool) -> Iterator[Batch]:
    """The batches until a long run of images has nothing new. `epoch` is in batches; `distinct` drops repeats."""
    known, repeats = set[bytes](), 0
    for count, batch in enumerate(batches):
        if count >= epoch and len(known) >= MAX_IMAGES:
            return
        new = []
        for row, key in enumerate(map(identity, batch)):
            repeats = repeats + 1 if key in known else 0
            new += [row] * (key not in known)
            known.add(key)
        if new or not distinct:
            yield batch[new] if distinct else batch
        if repeats >= max(len(known), _MIN_REPEATS_TO_STOP):
            return
