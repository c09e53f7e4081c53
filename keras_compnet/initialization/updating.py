"""Adds images to classes that a head knows. Its weights stand in for the images that it has learnt before."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_compnet._backend.compiling import compiled
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.initialization.clustering import lloyd_rounds
from keras_compnet.initialization.counts import Counts
from keras_compnet.initialization.features import Level
from keras_compnet.initialization.mixtures import ClassFit
from keras_compnet.initialization.result import Parts

_VECTORS_PER_KERNEL = 24
# A position counts in full from this share of the mean count. Background has less than the object, but that much.
_FULL_WEIGHT_COUNT = 0.25


@compiled("vectors")
def _centres(vectors: Tensor, old: Tensor, weights: Tensor) -> Tensor:
    """Spherical k-means from the `old` centres, each of which counts as `weights` vectors in its own cluster."""
    return lloyd_rounds(vectors, old[None], weights[:, None] * old)[0]


def _kernel_use(parts: Parts, images: np.ndarray) -> np.ndarray:
    """How many images' worth of cells each kernel has had. The occluders count as one more class."""
    by_class = images[:, None] * parts.mixtures.mean(axis=(0, 1, 3))
    kernels = np.indices(by_class.shape)[1] if parts.supports is None else parts.supports.astype(int)
    by_objects = np.bincount(kernels.ravel(), by_class.ravel(), len(parts.directions))
    return by_objects + images.mean() * parts.occluders.mean(axis=0)


def moved_kernels(
    level: Level,
    rows: np.ndarray,
    parts: Parts,
    known: np.ndarray,
    added: float,
    by_norm: bool,
    rng: np.random.Generator,
) -> Tensor:
    """The kernels, moved towards `rows`, a sample of `added` images. Each class has had `known` images before."""
    count = _VECTORS_PER_KERNEL * len(parts.directions)
    weights = _kernel_use(parts, known) * count / added + 1e-3
    return _centres(level.sample(rows, count, by_norm, rng), parts.directions, weights)


def as_counts(parts: Sequence[Parts], known: np.ndarray) -> list[ClassFit]:
    """Counts that would give each class's `α`, so that new images join the viewpoints that it has."""
    return [
        ClassFit(
            [
                np.moveaxis(one.mixtures[:, :, label], 2, 0) * np.float32(images / one.mixtures.shape[3])
                for one in parts
            ],
            [one.supports[label].astype("int32") for one in parts if one.supports is not None],
        )
        for label, images in enumerate(known)
    ]


def _new_share(gains: Sequence[np.ndarray], known: np.ndarray, added: np.ndarray) -> np.ndarray:
    """`(H, W, C, 1, 1)`, from each class's gain in counts. It is zero where a mask hid all the new images."""
    seen = np.stack([gain.sum(axis=(0, 3)) for gain in gains], axis=-1)
    images = added * np.minimum(seen / (_FULL_WEIGHT_COUNT * seen.mean(axis=(0, 1)) + 1e-9), 1)
    return (images / (known + images)).astype("float32")[..., None, None]


def blended(
    old: Sequence[Parts], counts: Counts, known: np.ndarray, added: np.ndarray, smoothing: float
) -> list[Parts]:
    """`counts` began as `as_counts`. Only what came since is smoothed, or every addition would blur `α` further."""
    gains = [
        now._replace(counts=[np.maximum(to_numpy(b) - a, 0) for a, b in zip(start.counts, now.counts, strict=True)])
        for start, now in zip(as_counts(old, known), counts.classes, strict=True)
    ]
    found = []
    for level, new in enumerate(map(Parts.on_host, dataclasses.replace(counts, classes=gains).parts(smoothing))):
        share = _new_share([gain.counts[level] for gain in gains], known, added)
        found.append(new._replace(mixtures=(1 - share) * old[level].mixtures + share * new.mixtures))
    return found
