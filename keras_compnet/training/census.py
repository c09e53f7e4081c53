"""What one pass over the training images tells without the backbone: the classes' sizes and weights, and a sample."""

import heapq
import math
import operator
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_compnet._backend.devices import from_first_process, to_numpy
from keras_compnet._core.types import Shape
from keras_compnet._inputs.labels import class_indices
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.occlusion.layer import occlusion_suspended
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch
from keras_compnet.training.source import Source

_PHOTOS = 256


class Census(NamedTuple):
    counts: np.ndarray  # the effective number of images of each class, (Σw)² / Σw²
    weights: np.ndarray  # the usual weight of an image of each class, Σw² / Σw
    sample: list[Batch]  # single images, as the model gets them
    photos: list[np.ndarray]  # their pixels, without any padding, at the model's size

    @classmethod
    def of(cls, head: CompNetHead) -> "Census":
        """For data that cannot be read ahead: it is taken to be like the earlier data."""
        return cls(to_numpy(head.images_per_class), np.ones(head.num_classes), [], [])


def pixel_hash(one: Batch) -> int:
    """32 bits that do not depend on the pixels' type."""
    return zlib.crc32(np.ascontiguousarray(letterbox.as_uint8(one.images)).data)


@occlusion_suspended()
def take_census(source: Source, image_shape: Shape) -> Census:
    """An image that occurs several times, as in a repeated dataset, is one image with the sum of their weights."""
    by_class = [defaultdict[int, float](float) for _ in source.class_names]

    def distinct() -> Iterator[tuple[float, Batch]]:
        for one in (one for batch in source.read() for one in batch if one.weight > 0):
            seen, key = by_class[class_indices(one.labels, len(by_class))[0]], pixel_hash(one.cropped())
            if key not in seen:
                # The key for weighted sampling comes from the pixels, so that a reshuffled, resumed run gets the same
                # sample. The image is copied, since a view would keep its whole batch in memory.
                yield -math.log((key + 1) / 2**32) / one.weight, one[[0]]
            seen[key] += one.weight

    sample = [one for _, one in heapq.nsmallest(_PHOTOS, distinct(), operator.itemgetter(0))]
    totals, squares = (np.array([sum(x**power for x in seen.values()) for seen in by_class], float) for power in (1, 2))
    usual = squares.sum() / totals.sum() if sample else 1.0
    weights = np.divide(squares, totals, out=np.full(len(totals), usual), where=totals > 0)
    counts, weights = from_first_process(np.array([totals / weights, weights]))
    return Census(counts, weights, sample, [letterbox.resize(one.cropped().images[0], image_shape) for one in sample])
