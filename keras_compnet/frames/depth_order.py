"""Which of two overlapping boxes is in front, and what that leaves of each."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.structures import geometry

# As weights of `layout_features`, the rule that the box that reaches lower is nearer.
LEVEL_GROUND = np.array([0.0, 0.0, 0.0, 2.0, 0.0], "float32")
# A box is compared with this many others, those that overlap it most, so that the cost is linear.
NEIGHBOURS = 16
OVERLAP_GRID, _EDGE_SCALE, APPEARANCE_WEIGHT, _NESTED_ODDS = (12, 12), 0.1, 0.5, 4.0
# These log odds shift a mask head's maps: to hidden where a nearer object is seen, to visible over a farther one,
# and to present where a nearer object leaves no background to be seen.
_HIDDEN_ODDS, _VISIBLE_ODDS, _AMODAL_ODDS = 8.0, 3.0, 2.0
# Under a nearer object, the probability of being hidden is at least this.
_MIN_HIDDEN = 0.003
# A box is named as the occluder if it covers this share of an object. Learnt masks run small, so any touch counts.
_MIN_COVER = 0.002
# Boxes with a higher IoU are a detector's two reports of one object.
_SAME_OBJECT_IOU = 0.9


class InstanceMasks(NamedTuple):
    """The masks of some objects, as two maps that span each box."""

    boxes: Tensor
    amodal: Tensor  # the probability that the object is there, seen or not
    hidden: Tensor  # the probability that it is hidden, if it is there


def same_object(first: Tensor, second: Tensor) -> Tensor:
    return geometry.iou(first, second) > _SAME_OBJECT_IOU


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """The area that two boxes share, or zero if they hold the same object."""
    shared = geometry.shared_area(first, second)
    return geometry.namespace(shared).where(same_object(first, second), 0.0, shared)


def layout_features(first: Tensor, second: Tensor) -> Tensor:
    """The differences of two boxes' edges and of their log areas. Swapping the boxes changes the sign."""
    xp = geometry.namespace(first, second)
    scale = _EDGE_SCALE * (geometry.sides(first) + geometry.sides(second)) / 2
    edges = (first - second) / xp.concatenate([scale, scale], axis=-1)
    larger = xp.log(geometry.area(first) / geometry.area(second))
    return xp.tanh(xp.concatenate([edges, larger[..., None]], axis=-1))


def prior_odds(first: Tensor, second: Tensor, kernel: Tensor, visible_only: Tensor) -> Tensor:
    """The prior log odds that the first is in front. What is seen wholly within another's box is seldom behind it."""
    xp, shared = geometry.namespace(first, second, kernel), geometry.shared_area(first, second)
    within = [xp.square(xp.square(shared / geometry.area(box))) for box in (first, second)]
    by_layout = xp.sum(layout_features(first, second) * kernel, axis=-1)
    return by_layout + _NESTED_ODDS * visible_only * (within[0] - within[1])


def appearance_odds(first: InstanceMasks, second: InstanceMasks) -> Tensor:
    """Log odds that the first is in front: it explains the pixels that both claim, and the second does not."""
    shared = geometry.intersection(first.boxes, second.boxes)
    weights, odds = 1.0, []
    for boxes, amodal, hidden in (first, second):
        weights = weights * geometry.resampled(amodal, boxes, shared, OVERLAP_GRID)
        odds.append(math.logit(geometry.resampled(hidden, boxes, shared, OVERLAP_GRID), 1e-4))
    return APPEARANCE_WEIGHT * math.weighted_mean(odds[1] - odds[0], weights + 1e-3)


def _moved(chances: Tensor, log_odds: Tensor) -> Tensor:
    raised = chances * ops.exp(log_odds)
    return raised / (raised + ops.relu(1 - chances))


class DepthOrder(Float32Layer):
    """Holds the prior on which box is in front, as weights on `layout_features`. Older files may use all five."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel = self.add_state("kernel", LEVEL_GROUND.shape, "zeros")
        self.built = True

    def call(
        self, own: InstanceMasks, neighbours: InstanceMasks, numbers: Tensor, visible_only: Tensor = None
    ) -> dict[str, Tensor]:
        """Orders `B` boxes against `(B, K)` neighbours, which have `numbers`. Only a mask head passes `visible_only`.

        It gives each one's maps, where it is `covered` by the others, and the one that hides most of it, or -1.
        """
        one, size = InstanceMasks(*(part[:, None] for part in own)), own.amodal.shape[1:]
        kind = 0.0 if visible_only is None else visible_only[:, None]
        odds = appearance_odds(neighbours, one) + prior_odds(neighbours.boxes, one.boxes, self.kernel, kind)
        behind = ops.sigmoid(odds)[..., None, None]
        meets = ops.cast(overlap(one.boxes, neighbours.boxes) > 0, "float32")[..., None, None]
        theirs = meets * geometry.resampled(neighbours.amodal, neighbours.boxes, one.boxes, size)
        nearer, surely = ops.cast(behind > 0.5, "float32"), ops.clip(2 * behind - 0.5, 0, 1)
        claims = in_front = theirs * nearer
        if visible_only is None:
            # What looked like an occluder there may be the object behind.
            hidden = own.hidden * ops.prod(1 - theirs * ops.clip(1 - 2 * behind, 0, 1), axis=1)
            amodal, hidden = own.amodal, 1 - (1 - hidden) * ops.prod(1 - theirs * surely, axis=1)
        else:
            # The power leaves out a blurred border, which would eat into what is left of the object behind.
            seen = ops.square(ops.square(neighbours.amodal * (1 - neighbours.hidden)))
            under = ops.max(meets * surely * geometry.resampled(seen, neighbours.boxes, one.boxes, size), axis=1)
            over = ops.max(theirs * (1 - surely), axis=1)
            amodal = _moved(own.amodal, _AMODAL_ODDS * under)
            hidden = _moved(ops.maximum(own.hidden, _MIN_HIDDEN * under), _HIDDEN_ODDS * under - _VISIBLE_ODDS * over)
            # Two masks may stop short of each other, and what is hidden in a nearer box is most likely hidden by it.
            claims = in_front + 0.2 * meets * nearer * geometry.coverage(neighbours.boxes, one.boxes, size) * one.hidden
        shares = math.weighted_mean(claims, one.amodal)
        occluder = ops.sum(math.first_maximum(shares) * ops.cast(numbers, "float32"), axis=1)
        return {
            "amodal": amodal,
            "hidden": hidden,
            "covered": ops.max(in_front, axis=1),
            "occluded_by": ops.where(ops.max(shares, axis=1) >= _MIN_COVER, occluder, -1.0),
        }
