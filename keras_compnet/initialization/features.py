"""Backbone features as the closed-form fit holds them: vectors on the device, and what it samples by on the host."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from keras import ops
from scipy import linalg

from keras_compnet._backend.compiling import compiled
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks, math
from keras_compnet._core.types import Tensor
from keras_compnet.head.colour_histogram import sampled
from keras_compnet.head.whitening import whitened
from keras_compnet.initialization.clustering import draw
from keras_compnet.structures.batches import Batch

Extract = Callable[[Sequence[np.ndarray]], Sequence[Tensor]]
Whitening = tuple[np.ndarray, np.ndarray]  # centre and projection
CHUNK = 32
_WHITENING_SAMPLE = 8000
# Beyond this many channels SciPy finds the leading axes, several times faster than a backend finds all of them.
_MAX_DEVICE_CHANNELS = 512


@dataclass
class Level:
    """One feature layer of several images."""

    vectors: Tensor  # (N, H, W, D); as the backbone gave them in a batch, and as the kernels take them once `joined`
    hidden: np.ndarray  # (N, H, W), the share of each cell known to be occluded
    weight: np.ndarray  # (N,), how many images each counts for
    norms: np.ndarray = None  # type: ignore[assignment]  # (N, H, W), before scaling
    colours: np.ndarray = None  # type: ignore[assignment]  # pixels for the discriminant, with the finest layer

    def __len__(self) -> int:
        return len(self.weight)

    def weights(self, rows: np.ndarray | slice, by_norm: bool) -> np.ndarray:
        """How much each cell counts in the fit."""
        visible = (1 - self.hidden[rows]) * self.weight[rows, None, None]
        return visible * self.norms[rows] / self.norms[rows].mean(axis=(1, 2), keepdims=True) if by_norm else visible

    def sample(self, rows: np.ndarray, count: int, by_norm: bool, rng: np.random.Generator) -> Tensor:
        """`count` unit vectors of the images `rows`, drawn in proportion to their `weights`."""
        images, places = divmod(draw(self.weights(rows, by_norm), count, rng), cells := self.norms[0].size)
        return unit_cells(self.vectors, rows[images] * cells + places)


@compiled("values", "rows")
def take(values: Tensor, rows: Tensor) -> Tensor:
    return ops.take(values, rows, axis=0)


@compiled("grids", "cells")
def unit_cells(grids: Tensor, cells: Tensor) -> Tensor:
    return math.unit(ops.take(ops.reshape(grids, (-1, grids.shape[-1])), cells, axis=0))


@compiled("parts")
def concatenated(parts: Sequence[Tensor]) -> Tensor:
    return ops.concatenate(parts)


def in_chunks(rows: np.ndarray) -> np.ndarray:
    """`rows` in chunks. The last chunk wraps round, so that all have one shape."""
    return np.resize(rows, (-(-len(rows) // CHUNK), CHUNK))


def hidden_cells(images: Sequence[Batch], grid: Sequence[int]) -> np.ndarray:
    hidden = np.zeros((len(images), *grid), "float32")
    for row, one in enumerate(images):
        if one.hidden is not None:
            rows, columns = map(math.area_matrix, one.hidden.shape[1:], grid)
            hidden[row] = np.clip(rows @ one.hidden[0].astype("float32") @ columns.T, 0, 1)
    return hidden


def extract_batches(
    extract: Extract, images: Sequence[Batch], batch_size: int, report: Callable[[int], object], colour: bool
) -> Iterator[list[Level]]:
    """Run the backbone over `images`, and `report` the size of each finished batch."""
    for start in range(0, len(images), batch_size):
        group = images[start : start + batch_size]
        weight = np.array([one.weight for one in group], "float32")
        grids = extract([one.images[0] for one in group])
        levels = [Level(grid, hidden_cells(group, grid.shape[1:3]), weight) for grid in grids]
        if colour:
            levels[0].colours = np.concatenate([sampled(one.images, grids[0].shape[1:3]) for one in group])
        yield levels
        report(len(group))


def as_arrays(batches: Sequence[Sequence[Level]]) -> list[np.ndarray]:
    """The arrays to cache: each layer's vectors and hidden shares, and then any colours."""
    levels = list(zip(*batches, strict=True))
    parts = [[getattr(x, name) for x in level] for level in levels for name in ("vectors", "hidden")]
    parts += [] if levels[0][0].colours is None else [[x.colours for x in levels[0]]]
    return [np.concatenate(list(map(to_numpy, part))) for part in parts]


def from_arrays(arrays: Sequence[np.ndarray], batch_size: int) -> list[list[Level]]:
    batches = []
    for start in range(0, len(arrays[0]), batch_size):
        parts = [one[start : start + batch_size] for one in arrays]
        pairs = zip(parts[::2], parts[1::2], strict=False)
        batches.append([Level(vectors, hidden, np.ones(len(hidden), "float32")) for vectors, hidden in pairs])
        if len(parts) % 2:
            batches[-1][0].colours = parts[-1]
    return batches


@compiled("grids")
def _whitened(grids: Tensor, whitening: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return whitened(grids, *whitening) if whitening else grids, math.lengths(grids)[..., 0]


def joined(batches: list[list[Level]], whitenings: Sequence[Whitening]) -> list[Level]:
    """One whitened level for each feature layer. It empties `batches`, so that their memory is freed as it goes."""
    levels = []
    for whitening in whitenings or [()] * len(batches[0]):  # type: ignore[list-item]
        parts, on_device = [batch.pop(0) for batch in batches], tuple(map(ops.convert_to_tensor, whitening))
        for part in parts:
            part.vectors, part.norms = _whitened(part.vectors, on_device)
        hidden, weight, norms = (
            np.concatenate([to_numpy(getattr(part, name)) for part in parts]) for name in ("hidden", "weight", "norms")
        )
        levels.append(
            Level(concatenated([part.vectors for part in parts]), hidden, weight, checks.finite_features(norms))
        )
        if parts[0].colours is not None:
            levels[-1].colours = np.concatenate([part.colours for part in parts])
    return levels


@compiled("vectors", "of_objects", "of_all")
def _principal_axes(vectors: Tensor, of_objects: Tensor, of_all: Tensor) -> tuple[Tensor, Tensor]:
    centre = ops.matmul(of_objects[None], vectors)[0]
    spread = (vectors - centre) * ops.sqrt(of_all)[:, None]
    return centre, ops.einsum("nd,ne->de", spread, spread)


_eigh = compiled()(lambda matrix: ops.eigh(matrix))


def _projection(covariance: Tensor, units: int) -> np.ndarray:
    matrix = checks.finite_features(to_numpy(covariance))
    if len(matrix) <= _MAX_DEVICE_CHANNELS:
        variances, axes = (to_numpy(part)[..., -units:] for part in _eigh(covariance))
    else:
        variances, axes = linalg.eigh(matrix, subset_by_index=(max(len(matrix) - units, 0), len(matrix) - 1))
    return (axes * (np.maximum(variances, 0) + 0.1 * matrix.diagonal().mean() + 1e-12) ** -0.25).astype("float32")


def fit_whitening(clean: Sequence[Level], occluded: Sequence[Level], units: int, rng: np.random.Generator) -> Whitening:
    """A centre and projection that damp the directions in which objects and occluders vary most."""
    count, vectors, shares = min(_WHITENING_SAMPLE, 4 * sum(one.hidden.size for one in clean)), [], []
    for batches, odds in (
        (clean, [one.weights(slice(None), False) for one in clean]),
        (occluded, [one.hidden**4 for one in occluded]),
    ):
        # Every batch gives as many vectors, so that all have one shape. Their weights make up for that.
        each, totals = -(-count // len(batches)), np.array([part.sum() + 1e-12 for part in odds])
        vectors += [unit_cells(one.vectors, draw(part, each, rng)) for one, part in zip(batches, odds, strict=True)]
        shares.append(np.repeat(totals / totals.sum() / each, each))
    of_objects = np.concatenate([shares[0], 0 * shares[1]])
    centre, covariance = _principal_axes(concatenated(vectors), of_objects, np.concatenate(shares) / 2)
    return to_numpy(centre), _projection(covariance, units)
