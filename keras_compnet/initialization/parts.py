"""Fits kernels and occluders."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_compnet._backend.compiling import compiled
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.head.settings import HeadSettings
from keras_compnet.initialization.clustering import Starts, cluster, draw, spherical_kmeans
from keras_compnet.initialization.features import Level, in_chunks, take, unit_cells

# Features are assigned to kernels at the paper's concentration. Whitened ones have smaller cosines, and need more.
_CONCENTRATION, _WHITENED_CONCENTRATION = 30.0, 40.0
UNIFORM_SHARE = 0.01
_VECTORS_PER_KERNEL = 48
_OCCLUDER_KERNELS = 64


def assignment_concentration(settings: HeadSettings) -> float:
    return _WHITENED_CONCENTRATION if settings.whiten else _CONCENTRATION


def responsibilities(vectors: Tensor, kernels: Tensor, concentration: float) -> Tensor:
    """`p(k | f)` for `(N, H, W, D)` vectors and `(K, D)` kernels."""
    flat = ops.reshape(vectors, (-1, vectors.shape[-1]))
    shares = ops.softmax(ops.matmul(flat, ops.transpose(concentration * kernels)))
    return ops.reshape(shares, (-1, *vectors.shape[1:3], kernels.shape[0]))


_centres = compiled("vectors", "starts")(spherical_kmeans)


def fit_kernels(level: Level, rows: np.ndarray, count: int, by_norm: bool, rng: np.random.Generator) -> np.ndarray:
    cells = level.norms[0].size
    images, places = divmod(draw(level.weights(rows, by_norm), _VECTORS_PER_KERNEL * count, rng), cells)
    starts = Starts.among(len(images), count, level.vectors.shape[-1], rng, tries=1)
    return to_numpy(_centres(unit_cells(level.vectors, rows[images] * cells + places), starts))[0]


def occluder_kernel_count(num_kernels: int) -> int:
    return min(_OCCLUDER_KERNELS, num_kernels // 8)


def fit_class_kernels(
    level: Level,
    classes: Sequence[np.ndarray],
    occluders: np.ndarray,
    count: int,
    by_norm: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Kernels for the rows of each class in turn, then for the occluders; shared ones if there are too few."""
    reserved = occluder_kernel_count(count)
    classes = [np.concatenate(classes)] if count - reserved < len(classes) else classes
    shares = map(len, np.array_split(np.arange(count - reserved), len(classes)))
    groups = [fit_kernels(level, rows, share, by_norm, rng) for rows, share in zip(classes, shares, strict=True)]
    return np.concatenate(groups + ([fit_kernels(level, occluders, reserved, False, rng)] if reserved else []))


def kernels_for_each_class(num_kernels: int, num_classes: int) -> int:
    return max(1, (num_kernels - occluder_kernel_count(num_kernels)) // num_classes)


def fit_added_kernels(
    level: Level, classes: Sequence[np.ndarray], known: np.ndarray, count: int, by_norm: bool, rng: np.random.Generator
) -> np.ndarray:
    """`known`, and an equal share of the rest of `count` for each class."""
    share = (count - len(known)) // len(classes)
    return np.concatenate([known, *(fit_kernels(level, rows, share, by_norm, rng) for rows in classes)])


@compiled()
def _histograms(vectors: Tensor, hidden: Tensor, kernels: Tensor, concentration: float) -> Tensor:
    weights = (1 - hidden[..., None]) + 1e-6
    return ops.sum(weights * responsibilities(vectors, kernels, concentration), (1, 2)) / ops.sum(weights, (1, 2))


def fit_occluders(
    levels: Sequence[Level],
    rows: np.ndarray,
    kernels: Sequence[Tensor],
    settings: HeadSettings,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """`β` for each layer. If there is room, the first two images, white and noise, are occluders of their own."""
    count, concentration, histograms = settings.num_occluders, assignment_concentration(settings), []
    for level, centres in zip(levels, kernels, strict=True):
        chunks = (_histograms(take(level.vectors, x), level.hidden[x], centres, concentration) for x in in_chunks(rows))
        histograms.append(np.concatenate(list(map(to_numpy, chunks)))[: len(rows)])
    apart = 2 if min(count, len(rows)) > 2 else 0
    others = np.sqrt(np.hstack(histograms)[apart:])
    groups = np.concatenate([np.arange(apart), apart + cluster(others, count - apart, rng)]) if count > 1 else 0 * rows
    # An occluder without images becomes the average of all.
    members = (groups == np.arange(count)[:, None]) + 1e-9
    return [
        (1 - UNIFORM_SHARE) * (members / members.sum(axis=1, keepdims=True)) @ histogram
        + UNIFORM_SHARE / histogram.shape[1]
        for histogram in histograms
    ]
