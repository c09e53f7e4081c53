"""Finds objects without a box, among a detector's boxes and in the gaps of tracks.

A detection that meets a labelled box shows what the detection of a real object looks like. So a classifier learns to
tell those from the others, and an uncovered detection that it takes for one is likely an object whose label is
missing. This is positive-unlabelled learning.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats
from sklearn.preprocessing import SplineTransformer

from keras_compnet.audit import judges
from keras_compnet.audit.detections import LOOSE_IOU, MATCH_IOU, Located, matches
from keras_compnet.structures import geometry

_MAX_IGNORED_SHARE, _MIN_SIDE, _MIN_EXAMPLES, _MIN_DOUBT = 0.5, 3, 10, 0.01
# An object seldom vanishes for one frame, but each further frame makes it likelier that it was out of sight.
_GAP_LOG_ODDS, _GAP_DECAY = 1.5, 0.9
# Odds that would be those of certainty in theory give a doubt of 0.75, so that the surest keep their order.
_OMISSION_WEIGHT = 3
# A detection beside a label that has no other is most often that label's object. The classifier may be this unsure.
_NEAR_WEIGHT, _CONFIRMING_LOG_ODDS = 0.3, 1.0


class Proposal(NamedTuple):
    frame: int
    box: np.ndarray
    doubt: float
    label: str
    score: float | None = None  # the detector's
    track: int | None = None  # that skips the frame


def _most(shares: np.ndarray) -> np.ndarray:
    return shares.max(axis=1, initial=0)


def is_uncovered(one: Located, boxes: np.ndarray) -> np.ndarray:
    """Which boxes no label, crowd or ignored region covers."""
    is_large = geometry.sides(geometry.intersection(boxes, one.bounds)).min(axis=1) >= _MIN_SIDE
    return is_large & (_most(one.overlaps(boxes)) < MATCH_IOU) & (one.ignored_share(boxes) < _MAX_IGNORED_SHARE)


def _layout(one: Located, boxes: np.ndarray, met: np.ndarray) -> np.ndarray:
    """How each detection lies among the better ones and the labelled boxes, as if its own label were missing."""
    others = ~one.ignored & (np.arange(len(one.boxes)) != met[:, None])
    shared, overlaps = geometry.shared_area(boxes[:, None], one.boxes) * others, one.overlaps(boxes) * others
    is_met, area = np.isin(np.arange(len(one.boxes)), met), geometry.area(boxes)[:, None]
    better = np.tri(len(boxes), k=-1)
    return np.column_stack(
        [
            _most(overlaps * is_met),
            # A labelled box without a detection may only be a little off.
            _most(overlaps * ~is_met),
            _most(shared / area),
            _most(shared / np.maximum(geometry.area(one.boxes), 1)),
            one.ignored_share(boxes),
            _most(geometry.iou(boxes[:, None], boxes) * better),
            _most(geometry.shared_area(boxes[:, None], boxes) / area * better),
            np.log(geometry.sides(boxes)),
            geometry.log_aspect(boxes),
            boxes[:, 3] / one.bounds[3],
        ]
    )


def detection_doubts(
    frames: Sequence[Located], features: np.ndarray, odds: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """For each detection of the `frames`, about the probability that it is an object that lacks a label.

    `odds` are the log odds of an object, from the classifier that has learnt from the labelled boxes alone.
    """
    found = [(one, one.found) for one in frames if one.found is not None]
    met = [matches(one.overlaps(own.boxes)) for one, own in found]
    layout = np.vstack([_layout(one, own.boxes, rows) for (one, own), rows in zip(found, met, strict=True)])
    is_met, is_open = np.concatenate(met) >= 0, np.concatenate([is_uncovered(one, own.boxes) for one, own in found])
    scores, usable = np.concatenate([own.scores for _, own in found]), is_met | is_open
    classes = np.unique(np.concatenate([own.classes for _, own in found]), return_inverse=True)[1]
    hits, counts = np.bincount(classes, is_met)[classes], np.bincount(classes, usable)[classes]
    # Objects of a class that never meets a label, such as a stock detector's chairs, are not wanted.
    is_open &= hits > 0
    is_near = np.concatenate([matches(one.overlaps(own.boxes), LOOSE_IOU) >= 0 for one, own in found])
    confirmed = is_open * np.where(is_near, _NEAR_WEIGHT, 1) * special.expit(odds + _CONFIRMING_LOG_ODDS)
    if min(is_met.sum(), is_open.sum()) < _MIN_EXAMPLES or len(set(folds[usable])) < 2:
        confidence = np.searchsorted(np.sort(scores[is_met]), scores, "right") + 1
        return confirmed * np.minimum(4 * confidence / (is_met.sum() + 1), 1)
    # Only the order of the scores counts, since each detector has its own scale.
    ranks, rates = stats.rankdata(scores) / (len(scores) + 1), (hits + 1) / (counts + 2)
    looks = judges.held_out_log_odds(features, is_met, usable, folds, 2)
    inputs = np.column_stack([special.logit(ranks), special.logit(rates), layout, odds, looks])
    curves = SplineTransformer(n_knots=3, degree=2).fit(inputs[usable]).transform(inputs)
    final = judges.held_out_log_odds(np.nan_to_num(curves), is_met, usable, folds, 1)
    # The surest detections are all objects, so those without a label give the rate of omissions (Elkan and Noto).
    sure = final >= np.median(final[is_met])
    omitted = (np.sum(sure & is_open) + 1) / np.sum(sure & is_met)
    return confirmed * special.expit(final + np.log(_OMISSION_WEIGHT * omitted))


def gap_doubt(odds: float, length: int) -> float:
    return float(special.expit(odds + _GAP_LOG_ODDS)) * _GAP_DECAY ** (length - 1)


def distinct(proposals: Sequence[Proposal]) -> list[Proposal]:
    """One proposal for each object, the worst first. A track's goes before a detector's, and takes its higher doubt."""
    kept: Mapping[int, list[Proposal]] = {one.frame: [] for one in proposals}
    for one in sorted(proposals, key=lambda one: (one.track is None, -one.doubt)):
        own = kept[one.frame]
        twins = (at for at, other in enumerate(own) if geometry.iou(other.box, one.box) >= MATCH_IOU)
        if one.track is None and (at := next(twins, None)) is not None:
            own[at] = own[at]._replace(doubt=max(own[at].doubt, one.doubt))
        elif one.doubt >= _MIN_DOUBT or one.track is not None:
            own.append(one)
    return sorted((one for own in kept.values() for one in own if one.doubt >= _MIN_DOUBT), key=lambda one: -one.doubt)
