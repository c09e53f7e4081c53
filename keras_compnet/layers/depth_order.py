"""Which of two overlapping boxes is in front, and what that leaves of each."""

from typing import Any, NamedTuple

from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.structures import geometry

FEATURES = 5
_SAMPLES, _NEAR, _APPEARANCE_WEIGHT = (12, 12), 0.1, 0.5
# A box is named as the occluder if it covers this share of an object. Learnt masks run small, so any touch counts.
_LEAST_COVER = 0.002
# Boxes with a higher IoU are a detector's two reports of one object.
_SAME_OBJECT = 0.9


class InstanceMasks(NamedTuple):
    """Both maps span the box."""

    boxes: Tensor
    amodal: Tensor  # the probability that the object is there, seen or not
    hidden: Tensor  # the probability that it is hidden, if it is there


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """The area that two boxes share, or zero if they hold the same object."""
    shared = geometry.shared_area(first, second)
    union = geometry.area(first) + geometry.area(second) - shared
    return geometry.namespace(shared).where(shared > _SAME_OBJECT * union, 0.0, shared)


def layout_features(first: Tensor, second: Tensor) -> Tensor:
    """Which box's each edge lies further on, and which is larger. Swapping the boxes changes the sign."""
    xp = geometry.namespace(first, second)
    scale = _NEAR * (geometry.sides(first) + geometry.sides(second)) / 2
    edges = (first - second) / xp.concatenate([scale, scale], axis=-1)
    larger = xp.log(geometry.area(first) / geometry.area(second))
    return xp.tanh(xp.concatenate([edges, larger[..., None]], axis=-1))


def appearance_odds(first: InstanceMasks, second: InstanceMasks) -> Tensor:
    """Log odds that the first is in front: it explains the pixels that both claim, and the second does not."""
    shared = geometry.intersection(first.boxes, second.boxes)
    weights, odds = 1.0, []
    for boxes, amodal, hidden in (first, second):
        weights = weights * geometry.resampled(amodal, boxes, shared, _SAMPLES)
        odds.append(math.logit(geometry.resampled(hidden, boxes, shared, _SAMPLES), 1e-4))
    return _APPEARANCE_WEIGHT * math.weighted_mean(odds[1] - odds[0], weights + 1e-3)


class DepthOrder(Float32Layer):
    """Holds the prior on which box is in front, as weights on `layout_features`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel = self.add_state("kernel", (FEATURES,), "zeros")
        self.built = True

    def call(self, own: InstanceMasks, neighbours: InstanceMasks, numbers: Tensor) -> dict[str, Tensor]:
        """For `B` boxes with `(B, K)` neighbours, which have `numbers`.

        It gives where each is `hidden`, where it is `covered` by the others, and the one that hides most of it, or -1.
        """
        one = InstanceMasks(*(part[:, None] for part in own))
        prior = ops.sum(layout_features(neighbours.boxes, one.boxes) * self.kernel, axis=-1)
        behind = ops.sigmoid(appearance_odds(neighbours, one) + prior)[..., None, None]
        meets = ops.cast(overlap(one.boxes, neighbours.boxes) > 0, "float32")[..., None, None]
        theirs = meets * geometry.resampled(neighbours.amodal, neighbours.boxes, one.boxes, own.amodal.shape[1:])
        free = ops.prod(1 - theirs * ops.clip(2 * behind - 0.5, 0, 1), axis=1)
        # What looked like an occluder there may be the object behind.
        hidden = own.hidden * ops.prod(1 - theirs * ops.clip(1 - 2 * behind, 0, 1), axis=1)
        in_front = theirs * ops.cast(behind > 0.5, "float32")
        shares = math.weighted_mean(in_front, one.amodal)
        occluder = ops.sum(math.first_maximum(shares) * ops.cast(numbers, "float32"), axis=1)
        return {
            "hidden": 1 - (1 - hidden) * free,
            "covered": ops.max(in_front, axis=1),
            "occluded_by": ops.where(ops.max(shares, axis=1) >= _LEAST_COVER, occluder, -1.0),
        }
