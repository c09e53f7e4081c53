"""A box's amodal mask without a mask head: what lies in it and is unlike its margin is the object."""

import numpy as np
from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Tensor

SIDE = 48
SIZE = SIDE, SIDE
_PAD, _COLOURS = 8, 32
# A patch is a box with this margin, at this size.
PATCH_MARGIN, PATCH_SIZE = _PAD / SIDE, (SIDE + 2 * _PAD,) * 2
_COLOUR_AXES = (np.array([[1 / 3, 1 / 3, 1 / 3], [1.5, 0, -1.5], [-1, 2, -1]]) / 14).astype("float32")
_WIDE_BLUR, _FINE_BLUR = math.blur_matrix(PATCH_SIZE[0], 0.14), math.blur_matrix(SIDE, 0.025)
_EDGES = np.pad(np.eye(SIDE, dtype="float32"), ((_PAD, _PAD), (0, 0)), "edge")
_MAX_ODDS, _OBJECT_FLOOR, _SHAPE_FLOOR = 3.0, 0.01 / _COLOURS, 0.04
_CENTRE = 1 - np.linspace(-1, 1, SIDE) ** 4
# This is the prior shape of an object that has only a box: it fills the middle, and seldom the corners.
PLAIN_SHAPE = (0.15 + 0.75 * np.outer(_CENTRE, _CENTRE)).astype("float32")


def _colour_odds(patches: Tensor, in_frame: Tensor, guess: Tensor, hidden: Tensor) -> Tensor:
    """Log odds of each pixel's colour under the object and under the background near it, given a `guess`."""
    colours = ops.matmul(ops.cast(patches, "float32"), _COLOUR_AXES.T)
    members = math.soft_assignment(ops.transpose(colours, (0, 3, 1, 2)), _COLOURS)
    inside = ops.pad(guess, ((0, 0), (_PAD, _PAD), (_PAD, _PAD)))[:, None]
    seen = (in_frame * (1 - math.resample(hidden, _EDGES, _EDGES)))[:, None]
    own = ops.sum(members * (inside * seen), axis=(2, 3), keepdims=True) + 1e-3
    around = math.resample_planes(members * (ops.square(1 - inside) * seen), *[_WIDE_BLUR[_PAD:-_PAD]] * 2) + 1e-5
    members, seen = (planes[:, :, _PAD:-_PAD, _PAD:-_PAD] for planes in (members, seen))
    as_object = ops.sum(members * own, axis=1) / ops.sum(own, axis=1)
    as_background = ops.sum(members * around, axis=1) / ops.sum(around, axis=1)
    odds = ops.log((as_object + _OBJECT_FLOOR) / (as_background + _OBJECT_FLOOR))
    return ops.clip(odds, -_MAX_ODDS, _MAX_ODDS) * seen[:, 0]


def amodal_masks(shapes: Tensor, patches: Tensor, in_frame: Tensor, hidden: Tensor) -> Tensor:
    """Each box gets that one of its `shapes` which suits its visible colours best, corrected by those colours."""
    odds = _colour_odds(patches, in_frame, ops.mean(shapes, axis=1), hidden)
    shapes = _SHAPE_FLOOR + (1 - 2 * _SHAPE_FLOOR) * shapes
    chosen = math.first_maximum(ops.sum(ops.log(1 + shapes * (ops.exp(odds[:, None]) - 1)), axis=(2, 3)))
    prior = math.logit(ops.sum(shapes * chosen[:, :, None, None], axis=1))
    return ops.sigmoid(prior + math.resample(odds, _FINE_BLUR, _FINE_BLUR))
