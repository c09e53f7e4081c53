"""Fits kernels and occluders."""

from collections.abc import Sequence

import numpy as np

from keras_compnet.initialization.clustering import cluster, draw, spherical_kmeans
from keras_compnet.initialization.features import Level

# Features are assigned to kernels more sharply than they are later scored, which smooths the model.
ASSIGNMENT_CONCENTRATION = 40.0
UNIFORM_SHARE = 0.01
_VECTORS_PER_KERNEL = 48
_OCCLUDER_KERNELS = 64


def responsibilities(vectors: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """`p(k | f)` for `(..., D)` vectors and `(K, D)` kernels."""
    logits = vectors.reshape(-1, vectors.shape[-1]) @ (ASSIGNMENT_CONCENTRATION * kernels.T)
    logits -= logits.max(axis=1, keepdims=True)
    # The floor avoids denormal numbers, which are very slow.
    np.exp(np.maximum(logits, -30, out=logits), out=logits)
    logits /= logits.sum(axis=1, keepdims=True)
    return logits.reshape(*vectors.shape[:-1], -1)


def fit_kernels(level: Level, count: int, by_norm: bool, rng: np.random.Generator) -> np.ndarray:
    return spherical_kmeans(draw(level.vectors, level.weights(by_norm), _VECTORS_PER_KERNEL * count, rng), count, rng)


def occluder_kernel_count(num_kernels: int) -> int:
    return min(_OCCLUDER_KERNELS, num_kernels // 8)


def fit_class_kernels(
    level: Level, labels: np.ndarray, occluders: Level, count: int, by_norm: bool, rng: np.random.Generator
) -> np.ndarray:
    """Kernels for each class in turn, then for the occluders; shared ones if there are too few to go round."""
    classes, reserved = labels.max() + 1, occluder_kernel_count(count)
    if count - reserved < classes:
        groups = [fit_kernels(level, count - reserved, by_norm, rng)]
    else:
        shares = map(len, np.array_split(np.arange(count - reserved), classes))
        groups = [fit_kernels(level[labels == label], share, by_norm, rng) for label, share in enumerate(shares)]
    return np.concatenate(groups + ([fit_kernels(occluders, reserved, False, rng)] if reserved else []))


def kernels_for_each_class(num_kernels: int, num_classes: int) -> int:
    return max(1, (num_kernels - occluder_kernel_count(num_kernels)) // num_classes)


def fit_added_kernels(
    level: Level, labels: np.ndarray, known: np.ndarray, count: int, by_norm: bool, rng: np.random.Generator
) -> np.ndarray:
    """`known`, and an equal share of the rest of `count` for each class."""
    share = (count - len(known)) // (labels.max() + 1)
    return np.concatenate([known, *(fit_kernels(level[labels == y], share, by_norm, rng) for y in np.unique(labels))])


def fit_occluders(
    levels: Sequence[Level], kernels: Sequence[np.ndarray], count: int, apart: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """`β` for each layer. If there is room, each of the first `apart` images is an occluder of its own."""
    histograms = [
        np.stack([responsibilities(image, centres).mean(axis=(0, 1)) for image in level.vectors])
        for level, centres in zip(levels, kernels, strict=True)
    ]
    apart = apart if min(count, len(levels[0])) > apart else 0
    groups = np.concatenate(
        [np.arange(apart), apart + cluster(np.sqrt(np.hstack(histograms)[apart:]), count - apart, rng)]
    )
    # An occluder without images becomes the average of all.
    members = (groups == np.arange(count)[:, None]) + 1e-9
    return [
        (1 - UNIFORM_SHARE) * (members / members.sum(axis=1, keepdims=True)) @ histogram
        + UNIFORM_SHARE / histogram.shape[1]
        for histogram in histograms
    ]
