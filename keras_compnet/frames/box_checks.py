"""Rules on which box may hide which. A detector's may be false or doubled, and an object may lie on another."""

from typing import NamedTuple

import numpy as np

from keras_compnet._core.math import weighted_mean
from keras_compnet._core.types import Tensor
from keras_compnet.structures import geometry

# All thresholds were chosen on validation frames of a kitchen, a tabletop and a street.
# A box cannot hide another if their IoU is above this, or if it would cover this share of what is seen of the other.
_DUPLICATE_IOU, _MAX_COVER, _MAX_VISIBLE_COVER = 0.75, 0.91, 0.93
# It still can if its unknown score is lower by this margin, since the other box may then be the mistaken one.
_DUPLICATE_MARGIN, _COVER_MARGIN, _MIN_SEEN_SHARE = 0.3, 0.2, 0.5
# Nor does a box hide anything if its unknown score is higher by this much, and less than this share of it is seen.
_FALSE_MARGIN, _FALSE_SEEN = 0.25, 0.6
# A visible box shows its object within this share of its side from each edge.
_EDGE_BAND = 0.15
_EDGES = (_EDGE_BAND - 1) * np.roll(np.eye(4, dtype="float32"), 2, axis=1)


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
    is_seen = weighted_mean(own.seen[:, None], geometry.coverage(others.boxes, boxes, size)) > _MIN_SEEN_SHARE
    lead = own.unknown[:, None] - others.unknown
    rules = [
        (geometry.iou(boxes, others.boxes) > _DUPLICATE_IOU, lead < _DUPLICATE_MARGIN),
        (covered > _MAX_COVER, lead < xp.where(is_seen, _COVER_MARGIN, 0.0)),
        (xp.sum(others.seen, axis=(2, 3)) < _FALSE_SEEN * xp.sum(others.amodal, axis=(2, 3)), lead < -_FALSE_MARGIN),
    ]
    # What is seen of an object cannot all be behind another, so it lies on that or in it, as a tie does on its wearer.
    found = covered > (_MAX_VISIBLE_COVER if visible_only else np.inf)
    for rule in rules:
        found = xp.logical_or(found, xp.logical_and(*rule))
    return found


def seen_at_edges(hidden: Tensor, boxes: Tensor, spans: Tensor) -> Tensor:
    """Lowers the odds of `hidden` within the visible `boxes`, until something is seen at each of their edges."""
    xp, size = geometry.namespace(hidden), hidden.shape[1:]
    bands = geometry.coverage(geometry.grown(boxes[:, None], _EDGES), spans[:, None], size)
    # Only the cells that hold most of each band count, since a band may be thinner than a cell.
    bands = bands >= 0.5 * xp.max(bands, axis=(2, 3), keepdims=True)
    # This is the visibility of the most visible cell on the least visible edge.
    least = xp.min(xp.max(xp.where(bands, 1 - hidden[:, None], 0.0), axis=(2, 3)), axis=1)[:, None, None]
    least = xp.clip(least, 1e-3, 0.5)
    lowered = hidden * least / (hidden * least + xp.maximum(1 - hidden, 1e-3) * (1 - least))
    return xp.where(xp.logical_and(geometry.coverage(boxes, spans, size) > 0.5, least < 0.5), lowered, hidden)
