"""Spherical k-means, and the sampling that feeds it."""

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize


def draw(grids: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` vectors from `(..., D)` grids, with replacement, in proportion to `weights`."""
    odds = weights.astype("float64").ravel() + 1e-12
    chosen = rng.choice(odds.size, count, p=odds / odds.sum())
    return grids.reshape(odds.size, -1)[chosen].astype("float32")


def spherical_kmeans(vectors: np.ndarray, count: int, rng: np.random.Generator, rounds: int = 8) -> np.ndarray:
    """Exactly `count` unit centres for unit `vectors`, however few or alike those are."""
    centres = vectors[np.resize(rng.permutation(len(vectors)), count)]
    # The jitter separates repeated starts, and gives a zero vector a direction.
    centres = normalize(centres + 1e-4 * rng.standard_normal(centres.shape, dtype="float32"))
    for _ in range(rounds):
        members = sparse.csr_array(
            (np.ones(len(vectors), "float32"), ((vectors @ centres.T).argmax(axis=1), np.arange(len(vectors)))),
            shape=(count, len(vectors)),
        )
        # An empty cluster keeps its centre.
        centres = normalize(members @ vectors + 1e-3 * centres)
    return centres


def cluster(descriptors: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Group rows by how they differ from their mean; the best of a few starts."""
    descriptors = normalize(descriptors - descriptors.mean(axis=0))
    starts = [descriptors @ spherical_kmeans(descriptors, count, rng).T for _ in range(4)]
    return max(starts, key=lambda cosines: cosines.max(axis=1).sum()).argmax(axis=1)
