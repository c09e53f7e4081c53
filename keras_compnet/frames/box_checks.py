"""What a frame's boxes can and cannot mean. A detector's may be false or doubled, and an object may lie on another."""

from typing import NamedTuple

import numpy as np

from keras_compnet._core.math import weighted_mean
from keras_compnet._core.types import Tensor
from keras_compnet.structures import geometry

# All were chosen on validation frames of a kitchen, a tabletop and a street.
# A box hides nothing of another that it nearly copies, by their IoU, or that it would cover nearly all that is seen of.
_NEAR_COPY, _COVERS, _COVERS_VISIBLE = 0.75, 0.91, 0.93
# Unless its unknown score is lower by this much: then the other may be what is mistaken.
_LEAD_OVER_COPY, _LEAD_OVER_PLAIN, _PLAINLY_SEEN = 0.3, 0.2, 0.5
# Nor does a box hide anything if its unknown score is higher by this much, and less than this share of it is seen.
_FALSE_LAG, _FALSE_SEEN = 0.25, 0.6
# A visible box shows its object within this share of its side from each edge.
_BAND = 0.15
_EDGES = (_BAND - 1) * np.roll(np.eye(4, dtype="float32"), 2, axis=1)


class Claims(NamedTuple):
    """What each box shows by itself, before it is compared with others. Both maps span the box."""

    boxes: Tensor
    amodal: Tensor  # the probability that its object is there, seen or not
    seen: Tensor
    unknown: Tensor  # the unknown score, which is low if the box holds an object of a known class


def cannot_hide(others: Claims, own: Claims, visible_only: bool) -> Tensor:
    """`(B, K)`, for `B` boxes with `K` others each: whether the other is no occluder of this object."""
    xp, size, boxes = geometry.namespace(others.boxes), own.seen.shape[1:], own.boxes[:, None]
    covered = weighted_mean(geometry.resampled(others.amodal, others.boxes, boxes, size), own.seen[:, None])
    plainly = weighted_mean(own.seen[:, None], geometry.coverage(others.boxes, boxes, size)) > _PLAINLY_SEEN
    lead = own.unknown[:, None] - others.unknown
    rules = [
        (geometry.iou(boxes, others.boxes) > _NEAR_COPY, lead < _LEAD_OVER_COPY),
        (covered > _COVERS, lead < xp.where(plainly, _LEAD_OVER_PLAIN, 0.0)),
        (xp.sum(others.seen, axis=(2, 3)) < _FALSE_SEEN * xp.sum(others.amodal, axis=(2, 3)), lead < -_FALSE_LAG),
    ]
    # What is seen of an object cannot all be behind another, so it lies on that or in it, as a tie does on its wearer.
    found = covered > (_COVERS_VISIBLE if visible_only else np.inf)
    for rule in rules:
        found = xp.logical_or(found, xp.logical_and(*rule))
    return found


def seen_at_edges(hidden: Tensor, boxes: Tensor, spans: Tensor) -> Tensor:
    """Lowers the odds of `hidden` within the visible `boxes`, until something is seen at each of their edges."""
    xp, size = geometry.namespace(hidden), hidden.shape[1:]
    bands = geometry.coverage(geometry.grown(boxes[:, None], _EDGES), spans[:, None], size)
    # The cells that hold most of each band, which may be thinner than one.
    bands = bands >= 0.5 * xp.max(bands, axis=(2, 3), keepdims=True)
    # On the edge that shows least, how much the most visible place shows.
    least = xp.min(xp.max(xp.where(bands, 1 - hidden[:, None], 0.0), axis=(2, 3)), axis=1)[:, None, None]
    least = xp.clip(least, 1e-3, 0.5)
    lowered = hidden * least / (hidden * least + xp.maximum(1 - hidden, 1e-3) * (1 - least))
    return xp.where(xp.logical_and(geometry.coverage(boxes, spans, size) > 0.5, least < 0.5), lowered, hidden)
