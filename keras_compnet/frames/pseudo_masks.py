"""Visible masks from boxes alone: the object is what lies in its box and is unlike the margin.

Each cue gives log odds on a grid over the box and its margin. They are added, and a CRF aligns them with the edges.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse, special
from scipy.cluster import vq

from keras_compnet._core import math
from keras_compnet.frames.instances import InstanceCrop
from keras_compnet.frames.mask_head import MARGIN
from keras_compnet.structures import geometry

SIDE = 48
SIZE = SIDE, SIDE
_UNIT = np.array([0.0, 0.0, 1.0, 1.0])
_CONTEXT = geometry.grown(_UNIT, MARGIN)
_IN_BOX = geometry.coverage(_UNIT, _CONTEXT, SIZE).astype("float32")
_SHAPE_PRIOR = _IN_BOX * (0.15 + 0.75 * np.outer(*geometry.plain_profiles(_UNIT, _CONTEXT, SIZE))).astype("float32")
_RADII = np.square((np.arange(SIDE, dtype="float32") + 0.5 - SIDE / 2) * (2 + 4 * MARGIN) / SIDE)
# A logistic regression on true masks gives about these weights, on streets and on a tabletop alike.
_PRIOR = -0.45 - 1.15 * np.add.outer(_RADII, _RADII)
_GEODESIC, _COLOUR, _FEATURES, _CLASS_COLOUR, _CLASS_FEATURES = 0.87, 0.37, 0.5, 0.25, 0.19
_ROUNDS, _CRF_ROUNDS, _CRF_WEIGHT, _CRF_REACH = 2, 5, 3.0, 2
_COLOUR_AXES = np.array([[1 / 3, 1 / 3, 1 / 3], [1.5, 0, -1.5], [-1, 2, -1]], "float32")
_COLOURS, _COLOUR_SPREAD, _WIDE_BLUR = 32, 15.0, math.blur_matrix(SIDE, 0.15)


class PseudoMask(NamedTuple):
    odds: np.ndarray  # that the object is seen at a place of its box and margin
    typicality: np.ndarray  # a few figures that are lower, within a class, where more of the object is hidden


def _pooled(maps: np.ndarray, side: int) -> np.ndarray:
    matrix = math.area_matrix(SIDE, side)
    return (matrix @ maps @ matrix.T).reshape(*maps.shape[:-2], -1)


def _enlarged(cells: np.ndarray) -> np.ndarray:
    matrix = math.interpolation_matrix(side := round(len(cells) ** 0.5), SIDE)
    return matrix @ cells.reshape(side, side) @ matrix.T


def _geodesic(colours: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """The log of the geodesic distance from the margin: the least change of colour along any path."""
    cells = np.arange(SIDE**2).reshape(SIZE)
    ends = np.hstack([[cells[1:].ravel(), cells[:-1].ravel()], [cells[:, 1:].ravel(), cells[:, :-1].ravel()]])
    steps = np.linalg.norm(np.subtract(*colours.reshape(-1, 3)[ends]), axis=1) + 1e-3
    graph = sparse.csr_array((steps / (steps.mean() + 1), ends.astype("int32")), (SIDE**2,) * 2)
    if not outside.any():
        return np.full(SIZE, 1.5)
    distances = sparse.csgraph.dijkstra(graph, False, np.flatnonzero(outside), min_only=True)
    return np.log(np.minimum(distances, 30) + 0.5).reshape(SIZE)


def _around(planes: np.ndarray) -> np.ndarray:
    """Each cell's neighbours, along the two axes before the last two."""
    padding = [(0, 0)] * (planes.ndim - 2) + [(_CRF_REACH, _CRF_REACH)] * 2
    return sliding_window_view(np.pad(planes, padding, "edge"), SIZE, (-2, -1))


def _crf(odds: np.ndarray, colours: np.ndarray) -> np.ndarray:
    planes = np.ascontiguousarray(colours.transpose(2, 0, 1))
    distances = np.square(_around(planes) - planes[:, None, None]).sum(axis=0)
    nearest = distances[_CRF_REACH - 1 : _CRF_REACH + 2, _CRF_REACH - 1 : _CRF_REACH + 2]
    weights = np.exp(-np.minimum(distances / (nearest.mean() + 1), 20))
    weights[_CRF_REACH, _CRF_REACH] = 0
    weights *= _CRF_WEIGHT / (weights.sum(axis=(0, 1)) + 1)
    found = odds = odds.astype("float32")
    for _ in range(_CRF_ROUNDS):
        found = odds + np.einsum("ijhw,ijhw->hw", weights, _around(2 * special.expit(found) * _IN_BOX - 1))
    return found


def _log_ratio(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.clip(np.log((first + 1e-3) / (second + 1e-3)), -3, 3)


def _feature_odds(grid: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Log odds from each cell's likeness to the object's cells and the background's. Adjacent cells are left out."""
    side = len(grid)
    cells, near = grid.reshape(side**2, -1), np.abs(np.subtract.outer(*[np.arange(side)] * 2)) <= 1
    cells = cells / (np.linalg.norm(cells, axis=1, keepdims=True) + 1e-6)
    kernel, shares = np.exp(5 * (cells @ cells.T - 1)) * ~np.kron(near, near), _pooled(weights, side)
    own, other = np.log((shares + 1e-6) / (shares + 1e-6).sum(axis=1, keepdims=True) @ kernel)
    return _enlarged(own - other)


class _Object:
    def __init__(self, crop: InstanceCrop, grids: Sequence[np.ndarray]) -> None:
        context, self.grids = geometry.grown(crop.box, MARGIN), grids
        self.colours = geometry.crop(crop.pixels, context, SIZE).astype("float32") @ _COLOUR_AXES.T
        self.in_frame = geometry.coverage(geometry.bounds(crop.pixels), context, SIZE).astype("float32")
        self.prior = _PRIOR + _GEODESIC * _geodesic(self.colours, (_IN_BOX < 0.5) & (self.in_frame > 0.5))
        self.known = None if crop.mask is None else geometry.crop(crop.mask, context, SIZE)
        self.mask = _SHAPE_PRIOR if self.known is None else self.known
        rows, columns = geometry.plain_profiles(crop.neighbours, context, SIZE)
        self.overlap = np.sum(np.minimum(rows.T @ columns, 1) * _SHAPE_PRIOR) / _SHAPE_PRIOR.sum()

    def grid(self, level: int) -> np.ndarray:
        return self.grids[level].astype("float32")

    def members(self, palette: np.ndarray) -> np.ndarray:
        """The soft assignment of each pixel to the colours of `palette`. It is not kept, to save memory."""
        logits = (
            palette @ self.colours.reshape(-1, 3).T - np.square(palette).sum(axis=1)[:, None] / 2
        ) / _COLOUR_SPREAD**2
        shares = np.exp(np.maximum(logits - logits.max(axis=0), -20))
        return (shares / shares.sum(axis=0)).reshape(-1, *SIZE)

    @property
    def weights(self) -> np.ndarray:
        """The weight of each cell as part of the object, and as part of its background."""
        return np.stack([self.mask, np.square(1 - self.mask)]) * self.in_frame

    def own_odds(self, members: np.ndarray) -> np.ndarray:
        weights = self.weights
        own, near = np.tensordot(members, weights[0]) + 1e-3, _WIDE_BLUR @ (members * weights[1]) @ _WIDE_BLUR.T + 1e-5
        colour = _log_ratio(np.tensordot(own / own.sum(), members, 1), (members * near).sum(axis=0) / near.sum(axis=0))
        return _COLOUR * colour + _FEATURES * sum(_feature_odds(self.grid(level), weights) for level in (1, 2))


def _discriminant(objects: Sequence[_Object], level: int) -> tuple[np.ndarray, float]:
    """A diagonal linear discriminant between the cells of a class's objects and those of their backgrounds."""
    sums, totals, squares = 0.0, np.full((2, 1), 1e-6), []
    for one in objects:
        grid = one.grid(level)
        cells, weights = grid.reshape(-1, grid.shape[-1]), _pooled(one.weights, len(grid))
        sums, totals = sums + weights @ cells, totals + weights.sum(axis=1, keepdims=True)
        squares.append(np.square(cells).mean(axis=0))
    (own, other), variances = sums / totals, np.mean(squares, axis=0)
    kernel = (own - other) / (variances + 1e-3 * variances.mean() + 1e-9)
    return kernel, -kernel @ (own + other) / 2


def _one_round(objects: Sequence[_Object], palette: np.ndarray) -> list[PseudoMask]:
    counts = 1e-3 + np.sum([np.tensordot(one.weights, one.members(palette), ((1, 2), (1, 2))) for one in objects], 0)
    histograms = (counts / counts.sum(axis=1, keepdims=True)).astype("float32")
    discriminants = [_discriminant(objects, level) for level in (0, 1)]
    middles = np.array([one.grid(2)[1:-1, 1:-1].mean(axis=(0, 1)) for one in objects])
    middles /= np.linalg.norm(middles, axis=1, keepdims=True) + 1e-6
    found = []
    for one, likeness in zip(objects, middles @ middles.mean(axis=0), strict=True):
        members = one.members(palette)
        of_class = sum(_enlarged((one.grid(at) @ k + b).ravel()) for at, (k, b) in enumerate(discriminants))
        odds = one.prior + one.own_odds(members) + _CLASS_FEATURES * np.clip(of_class, -10, 10)
        odds = _crf(odds + _CLASS_COLOUR * _log_ratio(*np.tensordot(histograms, members, 1)), one.colours)
        one.mask = special.expit(odds) * _IN_BOX if one.known is None else one.known
        figures = one.mask.sum(), np.sum(of_class * _SHAPE_PRIOR), likeness, -one.overlap
        found.append(PseudoMask(np.where(_IN_BOX > 0.5, odds, -9).astype("float32"), np.array(figures)))
    return found


def pseudo_masks(
    crops: Sequence[InstanceCrop], grids: Sequence[Sequence[np.ndarray]], rng: np.random.Generator
) -> list[PseudoMask]:
    """`grids` are each crop's projected stages. What the objects of a class have in common counts too."""
    objects, labels = list(map(_Object, crops, grids)), np.array([one.label for one in crops])
    pixels = np.concatenate([rng.choice(one.colours.reshape(-1, 3), 32) for one in objects])
    palette = vq.kmeans(pixels, rng.choice(pixels, _COLOURS, replace=False), thresh=0.01)[0]
    found: dict[int, PseudoMask] = {}
    for rows in (np.flatnonzero(labels == label) for label in np.unique(labels)):
        for _ in range(_ROUNDS):
            found.update(zip(rows.tolist(), _one_round([objects[row] for row in rows], palette), strict=True))
    return [found[row] for row in range(len(crops))]
