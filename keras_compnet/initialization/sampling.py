"""A first pass over the training data that checks it and keeps a bounded sample of each class."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from keras_compnet._inputs.batches import Batch
from keras_compnet._inputs.labels import class_indices
from keras_compnet._inputs.reading import check_images

SAMPLE_IMAGES = 1024
_LEAST_PER_CLASS = 4


def _identity(image: np.ndarray) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(image).data, usedforsecurity=False).digest()


def _checked(source: Iterable[Batch], classes: int, shape: tuple | None) -> Iterator[tuple]:
    for batch in source:
        check_images(batch.images, shape)
        weights = np.ones(len(batch.images)) if batch.sample_weight is None else batch.sample_weight.ravel()
        labels = class_indices(batch.labels, classes)
        for row in np.flatnonzero(weights > 0):
            crop = () if batch.sizes is None else tuple(slice(int(side)) for side in batch.sizes[row])
            yield batch.images[row][crop], labels[row], None if batch.hidden is None else batch.hidden[row][crop]


@dataclass
class Sample:
    images: list[np.ndarray]
    labels: np.ndarray
    masks: list[np.ndarray | None]
    total: int
    num_classes: int

    @classmethod
    def of(
        cls, source: Iterable[Batch], names: Sequence[str], shape: tuple | None, rng: np.random.Generator
    ) -> "Sample":
        """Reservoir sampling for each class, so that sorted or lopsided data does no harm."""
        quota = max(SAMPLE_IMAGES // len(names), _LEAST_PER_CLASS)
        kept: list[list[tuple]] = [[] for _ in names]
        seen = np.zeros(len(names), int)
        for image, label, mask in _checked(source, len(names), shape):
            seen[label] += 1
            slot = seen[label] - 1 if seen[label] <= quota else rng.integers(seen[label])
            if slot < quota:
                kept[label][slot : slot + 1] = [(image.copy(), label, None if mask is None else mask.copy())]
        if not seen.all():
            empty = [names[label] for label in np.flatnonzero(seen == 0).tolist()]
            raise ValueError(
                f"Every class needs training images, and these have no images: {empty[:10]}. Add some, or build the "
                "model without them. `validation_split` takes the last rows, so shuffle sorted data first."
            )
        images, labels, masks = zip(*(example for group in kept for example in group), strict=True)
        return cls(list(images), np.array(labels), list(masks), int(seen.sum()), len(names))

    def rest(self, source: Iterable[Batch], batch_size: int) -> Iterator[tuple[list, np.ndarray, list]]:
        """Batches of the images left out. They are told by content, since a second pass may be reshuffled."""
        if self.total == len(self.images):
            return
        sampled, waiting = Counter(map(_identity, self.images)), list[tuple]()

        def flush() -> tuple[list, np.ndarray, list]:
            images, labels, masks = zip(*waiting, strict=True)
            waiting.clear()
            return list(images), np.array(labels), list(masks)

        for example in _checked(source, self.num_classes, None):
            identity = _identity(example[0])
            if sampled[identity]:
                sampled[identity] -= 1
                continue
            waiting.append(example)
            if len(waiting) == batch_size:
                yield flush()
        if waiting:
            yield flush()
