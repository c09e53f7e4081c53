"""Tells look-alike classes apart: linear discriminant analysis of the visible cells, colour included."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from scipy import special

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.head import colour_histogram
from keras_compnet.layers.base import Float32Layer

# The first region is the object as a whole. The others tile the crop, and so know where a part belongs.
_TILES, _OVERLAP = 3, 0.35
REGIONS = 1 + _TILES**2
# A crop is centred on its object, while the things around it may be of the same class in every training image.
_CENTRING = 2.0
# Coarser layers and colour have this weight beside the finest layer.
_SCALE = 0.7
# Scores shrink with this power of the visible share.
_EXPONENT = 0.25
# Every term of a class score shrinks with the visible share, and faster than accuracy does. So a calibrated score is
# divided by this power of that share, to which the floor is added.
SHARE_EXPONENT, _SHARE_FLOOR = 0.25, 0.02
# A cell that the map calls hidden keeps this weight. Behind a fence or foliage, it may call every cell hidden.
MIN_VISIBILITY = 0.03
# Each tile's descriptor is scaled by its small share of the crop, so the correction gets it enlarged by this gain.
_REGION_GAINS = np.array([1] + [4] * _TILES**2, "float32")[:, None]
# The correction is stored in units of this many logits, where a step of Adam's usual size is a useful change.
_UNIT = 16.0
# This decay holds where too few images can be held out to choose one.
DEFAULT_DECAY = 0.1


def _places(cells: int) -> np.ndarray:
    return (np.arange(cells) + 0.5) / cells * 2 - 1


def object_region(presence: np.ndarray) -> np.ndarray:
    """One map for all classes, from their `(C, h, w)` presence."""
    rows, columns = map(_places, presence.shape[1:])
    return presence.mean(axis=0) * np.exp(-_CENTRING * (rows[:, None] ** 2 + columns**2))


def _tiles(grid: Shape) -> np.ndarray:
    """`(tiles, cells)`, which add up to one in each cell."""
    sides = (special.softmax(-0.5 * ((_places(_TILES)[:, None] - _places(n)) / _OVERLAP) ** 2, axis=0) for n in grid)
    return np.kron(*sides).astype("float32")


class Pooled(NamedTuple):
    """Cells are on the finest grid, and flattened."""

    descriptors: Tensor  # (B, regions, D)
    masses: Tensor  # (B, regions, 1), the visible share of the whole object, and of the crop in each tile
    shares: Tensor  # (B, regions, cells), of each cell in a descriptor
    cells: Sequence[Tensor]  # (B, its own cells, channels) for each feature layer, and then the colours


def _flat(grid: Tensor) -> Tensor:
    return ops.reshape(grid, (-1, int(grid.shape[1]) * int(grid.shape[2]), grid.shape[3]))


def _membership(grid: Shape, coarser: Shape) -> np.ndarray:
    """`(cells, coarser cells)`."""
    sides = zip(map(int, grid), map(int, coarser), strict=True)
    return np.kron(*(np.eye(few, dtype="float32")[math.nearest_cells(few, many)] for many, few in sides))


def pool(
    vectors: Sequence[Tensor], colours: Tensor, importance: Tensor, visible: Tensor, region: Tensor, constancy: Tensor
) -> Pooled:
    """`importance` and `visible` weigh the cells, and `region` is an `object_region`."""
    grid = tuple(map(int, visible.shape[1:]))
    importance, visible = (ops.reshape(maps, (-1, 1, grid[0] * grid[1])) for maps in (importance + 1e-12, visible))
    parts = importance * ops.reshape(region, (1, 1, -1)), ops.multiply(importance, _tiles(grid))
    weights = visible * ops.concatenate([one / ops.sum(one, axis=(1, 2), keepdims=True) for one in parts], axis=1)
    masses = ops.sum(weights, axis=2, keepdims=True)
    shares, cells = weights / (masses + 1e-9), [_flat(math.unit(level)) for level in vectors]
    means = [ops.matmul(shares, cells[0])]
    for level, flat in zip(vectors[1:], cells[1:], strict=True):
        means.append(_SCALE * ops.matmul(ops.matmul(shares, _membership(grid, level.shape[1:3])), flat))
    if colours is not None:
        seen = ops.sum(weights[:, 1:], axis=1, keepdims=True)
        colours = colour_histogram.under_white_light(colours, seen, constancy)
        cells.append(_flat(colour_histogram.histograms(colours)))
        means.append(_SCALE * ops.sqrt(ops.matmul(shares, cells[-1]) + 1e-8))
    return Pooled(ops.concatenate(means, axis=2), masses, shares, cells)


def _by_region(values: Tensor, matrices: Tensor) -> Tensor:
    """`(B, regions, n)` values, each through its region's matrix."""
    return ops.swapaxes(ops.matmul(ops.swapaxes(values, 0, 1), matrices), 0, 1)


def _strengths(masses: Tensor) -> Tensor:
    parts = masses[:, :1], masses[:, 1:]
    return ops.concatenate([x * (ops.sum(x, axis=1, keepdims=True) + 1e-6) ** (_EXPONENT - 1) for x in parts], axis=1)


class Discriminant(Float32Layer):
    """A region's score is the cosine with the class's mean, where the spread within classes is whitened.

    `adapt` sets those weights, and a further class needs only its means. The optimizer trains a linear `correction` to
    the logits, which starts at zero and decays towards it.
    """

    saved_as = "discriminant"

    def __init__(
        self, num_classes: int, shapes: Sequence[Shape], colour: bool, learns: bool = True, **kwargs: Any
    ) -> None:
        """`shapes` are those of the vectors, finest grid first."""
        super().__init__(**kwargs)
        self.shapes, size = tuple(map(tuple, shapes)), sum(one[-1] for one in shapes) + colour * colour_histogram.BINS
        self.region = self.add_state("region", shapes[0][1:3], "ones")
        self.centre = self.add_state("centre", (REGIONS, size), "zeros")
        self.projection = self.add_state("projection", (size, size), "zeros")
        self.means = self.add_state("means", (REGIONS, size, num_classes), "zeros")  # centred and projected
        # What the mixtures' score gives up of its weight, and the weights of the whole and of the tiles.
        self.blend = self.add_state("blend", (3,), "zeros")
        self.correction = self.add_state("correction", (REGIONS, size, num_classes), "zeros", trainable=learns)
        self.decay = self.add_state("decay", (), DEFAULT_DECAY)  # the precision of the correction's Gaussian prior
        # This is a weight, so that loaded means are always read as they were learnt: 1 with colour constancy, else 0.
        self.constancy = self.add_state("constancy", (), "zeros")
        self.share_exponent = self.add_state("share_exponent", (), "zeros")
        self.min_visibility = self.add_state("min_visibility", (), "zeros")
        self.built = True

    def gain(self, pooled: Pooled) -> Tensor:
        """The `(B, 1, 1)` factor on an image's scores, which keeps the confidence right when little is visible."""
        return ops.exp(-self.share_exponent * ops.log(pooled.masses[:, :1] + _SHARE_FLOOR))

    def _projected(self, pooled: Pooled) -> Tensor:
        centred = ops.reshape(pooled.descriptors - self.centre, (-1, self.centre.shape[1]))
        return ops.reshape(ops.matmul(centred, self.projection), (-1, *self.centre.shape))

    def terms(self, pooled: Pooled) -> tuple[Tensor, Tensor]:
        """The `(B, 2, C)` scores of the whole and of the tiles, and the flat inputs of the correction."""
        directions = math.unit(self._projected(pooled)) * _strengths(pooled.masses) * self.gain(pooled)
        scores = _by_region(directions, self.means) / math.lengths(self.means, 1)[:, 0]
        inputs = ops.reshape(ops.multiply(directions, _REGION_GAINS), (-1, REGIONS * self.means.shape[1]))
        return ops.concatenate([scores[:, :1], ops.sum(scores[:, 1:], axis=1, keepdims=True)], axis=1), inputs

    def learnt(self, inputs: Tensor) -> Tensor:
        """What the correction adds to the logits."""
        return _UNIT * ops.matmul(inputs, ops.reshape(self.correction, (inputs.shape[1], -1)))

    def scores(self, pooled: Pooled, of_mixtures: Tensor, temperature: Tensor) -> Tensor:
        terms, inputs = self.terms(pooled)
        learnt, of_mixtures = self.learnt(inputs) / temperature, of_mixtures * self.gain(pooled)[:, 0]
        return (1 - self.blend[0]) * of_mixtures + math.dot(ops.swapaxes(terms, 1, 2), self.blend[1:]) + learnt

    def penalty(self) -> Tensor:
        """Minus the log of the correction's prior, but for a constant."""
        return self.decay * (_UNIT**2 / 2) * ops.sum(ops.square(self.correction))

    def evidence(self, pooled: Pooled, is_class: Tensor, of_mixtures: Tensor, temperature: Tensor) -> Tensor:
        """`(B, h, w)`: each cell's part in the score of a one-hot class."""
        size, classes = self.means.shape[1:]
        means, learnt = (
            ops.reshape(ops.matmul(is_class, ops.transpose(ops.reshape(x, (-1, classes)))), (-1, REGIONS, size))
            for x in (self.means, self.correction)
        )
        blend = ops.concatenate([self.blend[1:2], *[self.blend[2:]] * (REGIONS - 1)])[:, None]
        filters = blend * math.unit(means) + ops.multiply(learnt, _REGION_GAINS) * (_UNIT / temperature)
        slopes = ops.matmul(ops.reshape(filters, (-1, size)), ops.transpose(self.projection))
        factors = _strengths(pooled.masses) / math.lengths(self._projected(pooled))
        slopes = factors * ops.reshape(slopes, (-1, REGIONS, size))
        by_cell, start, grid = -ops.sum(slopes * self.centre, axis=2, keepdims=True), 0, self.shapes[0][1:3]
        for at, cells in enumerate(pooled.cells):
            own, start = np.s_[..., start : start + cells.shape[2]], start + cells.shape[2]
            # The root of a mean is that mean over its root.
            scale = _SCALE**2 / pooled.descriptors[own] if at == len(self.shapes) else _SCALE if at else 1.0
            part = ops.matmul(slopes[own] * scale, ops.swapaxes(cells, 1, 2))
            is_coarser = 0 < at < len(self.shapes)
            by_cell = by_cell + (ops.matmul(part, _membership(grid, self.shapes[at][1:3]).T) if is_coarser else part)
        own_part = ops.reshape(ops.sum(pooled.shares * by_cell, axis=1), (-1, *grid))
        return self.gain(pooled) * ((1 - self.blend[0]) * of_mixtures + own_part)
