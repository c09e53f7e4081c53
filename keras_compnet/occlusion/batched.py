"""Occludes whole batches inside a training step, from a bank of outlines and fills that is drawn once."""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from scipy import stats

from keras_compnet._core.types import Shape, Tensor
from keras_compnet.occlusion import recipes
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.occlusion.sampler import OccluderSampler, listed
from keras_compnet.structures import letterbox

_OUTLINES, _FILLS = listed(recipes.BANK.outlines), listed(recipes.BANK.fills)
# Foliage and the user's own pictures follow those entries, and keep their colours.
_FOLIAGE_ENTRIES, _OWN_ENTRIES = 48, 64
# The number of plans is a prime, so that stepping through them visits them all.
_PLANS, _STRIDE = 32749, 7919
_COVER = 0.1, 0.85
_SOURCES = {"drawn": 0.37, "neighbour": 0.29, "flat": 0.06, "white": 0.03, "foliage": 0.25}


class _Plans(NamedTuple):
    """Ways to occlude an image, a row for each. A window is a centre and a signed span for each axis."""

    outline: Tensor
    fill: Tensor
    cover: Tensor  # negative leaves the image clean
    from_neighbour: Tensor
    image_window: Tensor
    occluder_window: Tensor
    neighbour_window: Tensor
    mixing: Tensor  # of the fill's channels
    tint: Tensor


def _windows(low: float, high: float, rng: np.random.Generator, flips: bool = True) -> np.ndarray:
    spans = np.minimum(rng.uniform(low, high, (_PLANS, 1)) * np.exp(rng.normal(0, 0.05, (_PLANS, 2))), 1)
    centres = spans / 2 + (1 - spans) * rng.random((_PLANS, 2))
    return np.stack([centres, spans * (rng.choice([-1, 1], spans.shape) if flips else 1)], axis=-1)


def _draw_plans(share: float, own_fills: int, own_outlines: int, rng: np.random.Generator) -> _Plans:
    source = rng.choice(list(_SOURCES), _PLANS, p=list(_SOURCES.values()))
    outline, fill = rng.integers(len(_OUTLINES), size=_PLANS), rng.integers(len(_FILLS), size=_PLANS)
    swaps = np.eye(3)[rng.permuted(np.tile(np.arange(3), (_PLANS, 1)), axis=1)]
    mixing = swaps * rng.uniform(0.6, 1.2, (_PLANS, 1, 1)) * rng.uniform(0.85, 1.15, (_PLANS, 1, 3))
    mixing[np.isin(source, ["flat", "white"])] = 0
    tint = np.select([source[:, None] == "flat", source[:, None] == "white"], [rng.uniform(0, 255, (_PLANS, 3)), 255])
    leafy = source == "foliage"
    outline[leafy], fill[leafy] = (
        len(x) + rng.integers(_FOLIAGE_ENTRIES, size=leafy.sum()) for x in (_OUTLINES, _FILLS)
    )
    mixing[leafy] = np.eye(3)
    if own_fills:
        own, entry = rng.random(_PLANS) < 0.5, _FOLIAGE_ENTRIES + rng.integers(own_fills, size=_PLANS)
        source[own], mixing[own], tint[own], fill[own] = "drawn", np.eye(3), 0, len(_FILLS) + entry[own]
        # Cut-outs come first, and each keeps its own outline.
        outline = np.where(own & (entry < _FOLIAGE_ENTRIES + own_outlines), len(_OUTLINES) + entry, outline)
    cover = np.where(rng.random(_PLANS) < share, rng.uniform(*_COVER, _PLANS), -1)
    # Spans above one are cut to it, which keeps fine grain sharp in some of the fills.
    windows = _windows(0.8, 1.05, rng, flips=False), _windows(0.7, 1.3, rng), _windows(0.3, 0.9, rng)
    return _Plans(outline, fill, cover, source == "neighbour", *windows, mixing, tint)


def _through(pictures: Tensor, windows: Tensor, size: Shape) -> Tensor:
    """Each of the `(B, H, W, D)` pictures as its window shows it, at `size`."""
    matrices = []
    for axis in (0, 1):
        steps, cells = (ops.arange(size[axis], dtype="float32") + 0.5) / size[axis] - 0.5, pictures.shape[axis + 1]
        centres = (windows[:, axis, :1] + windows[:, axis, 1:] * steps) * cells - 0.5
        matrices.append(letterbox.interpolation(centres, cells - 1.0, cells))
    down = ops.einsum("bih,bhwd->biwd", matrices[0], ops.cast(pictures, "float32"))
    return ops.einsum("bjw,biwd->bijd", matrices[1], down)


def _constant(values: np.ndarray, dtype: str) -> keras.Variable:
    return keras.Variable(values.astype(dtype), dtype=dtype, trainable=False, autocast=False)


class BatchOccluder:
    """The result depends on the seed, the step and the pixels alone, so it is the same on every backend and device."""

    def __init__(self, size: Shape, share: float, own: OwnPictures, seed: int) -> None:
        rng, self.size = np.random.default_rng(seed), (size[0], size[1])
        sampler = OccluderSampler(rng, own)
        # Outlines are stored as ranks, so that the pixels below any value cover that share of the image.
        leaves = [np.resize(listed(names), _FOLIAGE_ENTRIES).tolist() for names in recipes.FOLIAGE.rows[0][:2]]
        ranks = (stats.rankdata(sampler.outline(name, self.size)) for name in _OUTLINES + leaves[0])
        outlines = [one.reshape(self.size) / one.size for one in ranks]
        fills = [sampler.fill(name, self.size) for name in _FILLS + leaves[1]]
        drawn_fills, drawn_outlines = len(fills), len(outlines)
        for _ in range(_OWN_ENTRIES if own.cutouts else 0):
            mask, paint = sampler.draw(recipes.BY_KIND["object"], self.size)
            fills.append(paint())
            outlines.append(1.0 - mask)
        fills += [sampler.fill("textures", self.size) for _ in range(_OWN_ENTRIES if own.textures else 0)]
        plans = _draw_plans(share, len(fills) - drawn_fills, len(outlines) - drawn_outlines, rng)
        self.outlines, self.fills = (_constant(np.stack(bank), "float16") for bank in (outlines, fills))
        self.plans = _Plans(*(_constant(column, "float32") for column in plans))
        self.variables = [self.outlines, self.fills, *self.plans]

    def __call__(self, images: Tensor, step: Tensor, crop: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The clean images, slightly cropped if `crop`; their occluded copies; and the `(B, H, W)` masks."""
        checksums = ops.sum(ops.cast(images[:, ::5, ::5], "int32"), axis=(1, 2, 3))
        rows = (checksums % _PLANS + ops.cast(step, "int32") % _PLANS * _STRIDE) % _PLANS
        plan = _Plans(*(ops.take(column, rows, axis=0) for column in self.plans))
        outlines = ops.take(self.outlines, ops.cast(plan.outline, "int32"), axis=0)[..., None]
        hidden = _through(outlines, plan.occluder_window, self.size) < plan.cover[:, None, None, None]

        drawn = _through(ops.take(self.fills, ops.cast(plan.fill, "int32"), axis=0), plan.occluder_window, self.size)
        # A piece of another image, on its side, looks real but not like a class. Pairs stay on one device.
        places = ops.cumsum(ops.ones_like(rows)) - 1
        neighbours = ops.take(images, ops.minimum(places + 1 - 2 * (places % 2), ops.max(places)), axis=0)
        pieces = _through(ops.swapaxes(neighbours, 1, 2), plan.neighbour_window, self.size)
        fills = ops.where(plan.from_neighbour[:, None, None, None] > 0, pieces, drawn)
        fills = ops.clip(ops.einsum("bhwc,bcd->bhwd", fills, plan.mixing) + plan.tint[:, None, None], 0, 255)

        clean = _through(images, plan.image_window, self.size) if crop else images
        return clean, ops.where(hidden, fills, clean), ops.cast(hidden[..., 0], "float32")
