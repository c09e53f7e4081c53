"""Spherical k-means, and the sampling that feeds it. NumPy draws the random numbers, and the backend computes."""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_compnet._backend.compiling import compiled, padded_rows
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.math import first_maximum, index_of_maximum, unit
from keras_compnet._core.types import Tensor

_ROUNDS, _TRIES = 8, 4


def draw(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` flat indices, with replacement, in proportion to `weights`."""
    odds = weights.astype("float64").ravel() + 1e-12
    return rng.choice(odds.size, count, p=odds / odds.sum())


class Starts(NamedTuple):
    rows: np.ndarray  # (centres, tries)
    jitter: np.ndarray  # (centres, tries, D), which separates repeated starts and gives a zero vector a direction

    @classmethod
    def among(cls, size: int, count: int, depth: int, rng: np.random.Generator, tries: int = _TRIES) -> "Starts":
        rows = np.stack([np.resize(rng.permutation(size), count) for _ in range(tries)], axis=1)
        return cls(rows, 1e-4 * rng.standard_normal((count, tries, depth), dtype="float32"))


def lloyd_rounds(vectors: Tensor, first: Tensor, anchors: Tensor = None, rounds: int = _ROUNDS) -> Tensor:
    """The `(tries, centres, D)` centres that Lloyd's algorithm reaches from `first`. `anchors` add to their sums."""

    def step(_: Tensor, centres: Tensor) -> Tensor:
        nearest = index_of_maximum(ops.einsum("tkd,nd->tnk", centres, vectors))[..., None]
        members = ops.cast(ops.equal(nearest, ops.arange(ops.shape(centres)[1], dtype="int32")), "float32")
        # An empty cluster keeps its centre.
        return unit(ops.einsum("tnk,nd->tkd", members, vectors) + (1e-3 * centres if anchors is None else anchors))

    return ops.fori_loop(0, rounds, step, first)


def spherical_kmeans(vectors: Tensor, starts: Starts, rounds: int = _ROUNDS) -> Tensor:
    """`(tries, centres, D)` unit centres for unit `vectors`, however few or alike. A zero vector has no effect."""
    first = unit(ops.add(ops.take(vectors, starts.rows, axis=0), starts.jitter))
    return lloyd_rounds(vectors, ops.swapaxes(first, 0, 1), rounds=rounds)


def memberships(descriptors: Tensor, present: Tensor, starts: Starts) -> Tensor:
    """One-hot groups of the rows that are `present`, by how they differ from their mean; the best of a few starts."""
    present = present[:, None]
    descriptors = present * unit(descriptors - ops.sum(present * descriptors, axis=0) / ops.sum(present))
    cosines = ops.einsum("tkd,nd->tnk", spherical_kmeans(descriptors, starts), descriptors)
    best = first_maximum(ops.sum(ops.max(cosines, axis=2), axis=1))
    return first_maximum(ops.sum(best[:, None, None] * cosines, axis=0))


_memberships = compiled("descriptors", "present")(memberships)


def cluster(descriptors: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The number of each row's group, as `memberships` finds it."""
    size, depth = descriptors.shape
    rows = padded_rows(np.arange(size))
    found = _memberships(descriptors[rows], np.arange(len(rows)) < size, Starts.among(size, count, depth, rng))
    return to_numpy(found)[:size].argmax(axis=1)
