"""Fits kernels and occluders."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.compiling import compiled
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.head.settings import HeadSettings
from keras_compnet.initialization.clustering import Starts, cluster, spherical_kmeans
from keras_compnet.initialization.features import Level, in_chunks, take
from keras_compnet.layers.own_layers import Stock
from keras_compnet.layers.vmf_kernel import PAPER_CONCENTRATION, VMFKernel

# Features are assigned to kernels at the paper's concentration. Whitened ones have smaller cosines, and need more.
_WHITENED_CONCENTRATION = 40.0
UNIFORM_SHARE = 0.01
_VECTORS_PER_KERNEL = 48
_OCCLUDER_KERNELS = 64


class Assignment:
    """Shares features out among kernels, by the densities that each feature layer's own kernel layer gives."""

    def __init__(self, layers: Sequence[keras.Layer], stocks: Sequence[Stock], settings: HeadSettings) -> None:
        self.layers, self.stocks = layers, stocks
        self.concentration = _WHITENED_CONCENTRATION if settings.whiten else PAPER_CONCENTRATION
        # Our own layers are wholly described by the kernels that they are given, so they share compiled functions.
        self.signature = self.concentration if all(type(layer) is VMFKernel for layer in layers) else object()

    @classmethod
    def of(cls, head: CompNetHead) -> "Assignment":
        return cls([part.kernels for part in head.parts], [part.stock for part in head.parts], head.settings)

    def responsibilities(self, level: int, vectors: Tensor, kernels: Tensor) -> Tensor:
        """`p(k | f)` for `(N, H, W, D)` vectors and `(K, D)` kernels, which a layer without directions ignores."""
        values = []
        if known := self.stocks[level].kernels:
            scale = np.full(known.log_concentration.shape, np.log(self.concentration), "float32")
            values = [(known.directions, ops.transpose(kernels)), (known.log_concentration, scale)]
        with keras.StatelessScope(values):
            return ops.softmax(ops.cast(self.layers[level](vectors), "float32"))


_centres = compiled("vectors", "starts")(spherical_kmeans)


def fit_kernels(level: Level, rows: np.ndarray, count: int, by_norm: bool, rng: np.random.Generator) -> np.ndarray:
    vectors = level.sample(rows, size := _VECTORS_PER_KERNEL * count, by_norm, rng)
    return to_numpy(_centres(vectors, Starts.among(size, count, level.vectors.shape[-1], rng, tries=1)))[0]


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
    return np.concatenate([known, *(fit_kernels(level, rows, share, by_norm, rng) for rows in classes if share)])


@compiled()
def _histograms(vectors: Tensor, hidden: Tensor, kernels: Tensor, assignment: Assignment, level: int) -> Tensor:
    weights = (1 - hidden[..., None]) + 1e-6
    return ops.sum(weights * assignment.responsibilities(level, vectors, kernels), (1, 2)) / ops.sum(weights, (1, 2))


def fit_occluders(
    levels: Sequence[Level],
    rows: np.ndarray,
    kernels: Sequence[Tensor],
    count: int,
    assignment: Assignment,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """`β` for each layer. If there is room, the first two images, white and noise, are occluders of their own."""
    histograms = []
    for at, (level, centres) in enumerate(zip(levels, kernels, strict=True)):
        chunks = (
            _histograms(take(level.vectors, x), level.hidden[x], centres, assignment, at) for x in in_chunks(rows)
        )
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
