"""Remembers a set of images in fixed space, as the smallest of their hashes: a bottom-k sketch."""

import zlib

import numpy as np

from keras_compnet.structures.batches import Batch
from keras_compnet.structures.letterbox import as_uint8

SIZE = 4096
# Hashes lie in 0..1. A sketch of negative values is of images that were not recorded.
EMPTY = np.full(SIZE, 2, "float32")


def hash_of(one: Batch) -> np.float32:
    """A hash in 0..1 of the pixels, whatever their type. It leaves the label out, since classes may be renumbered."""
    return np.float32(zlib.crc32(np.ascontiguousarray(as_uint8(one.images)).data) / 2**32)


def is_recorded(sketch: np.ndarray) -> bool:
    return bool(sketch[0] >= 0)


def with_hashes(sketch: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    if not is_recorded(sketch):
        return sketch
    return np.concatenate([np.union1d(sketch, hashes), EMPTY])[:SIZE].astype("float32")


def novelty(sketch: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """The probability that each image is not in the set. It is 0 or 1 for a set of up to `SIZE` images."""
    new, decided = ~np.isin(hashes, sketch), hashes <= sketch[-1]
    # Hashes within a full sketch's range are a uniform sample, so their share of new images estimates the rest.
    return np.where(decided, new, new[decided].mean() if decided.any() else 0.0)
