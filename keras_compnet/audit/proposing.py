"""Chooses the detections and the gaps of tracks that the audit looks at, and fits their boxes to the labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_compnet.audit import judges, missing
from keras_compnet.audit.detections import LOOSE_IOU, Detector, Located, matches
from keras_compnet.audit.passes import Passes
from keras_compnet.labels import tracks
from keras_compnet.labels.annotations import Annotations, stream
from keras_compnet.labels.formats.listed import ListedBox
from keras_compnet.structures import geometry

# A detection is looked at if it loosely meets a labelled box. So are the best of the others: two for each labelled box
# of the frame, and this many more.
_SPARE_DETECTIONS, _FOLDS = 10, 5


class Gap(NamedTuple):
    frame: int
    box: np.ndarray  # in pixels
    listed: ListedBox
    length: int


def locate(
    passes: Passes, annotations: Annotations, judged: Iterable[int], detector: Detector | None
) -> tuple[list[Located], list[Gap]]:
    """The frames that the detector has seen, and the uncovered gaps of tracks. `judged` are the frames with boxes."""
    gaps, seen = tracks.gaps(annotations.listed), set(detector.frames if detector else ())
    # A gap is read as one more box of its frame, which brings it to the pixels of the upright image.
    more = [
        frame._replace(boxes=[*frame.boxes, *(x for x, _ in gaps.get(at, ()))])
        for at, frame in enumerate(annotations.listed)
    ]
    numbers = sorted((seen | set(gaps)) - (set(passes.wanted.tolist()) - set(judged)))
    frames, found = list[Located](), list[Gap]()
    # The audit has not needed the frames without boxes so far, so one that cannot be read only gets a warning.
    for number, frame in passes.counted(stream(annotations.of(more), numbers, lambda _, x: x, True), len(numbers)):
        if frame is None:
            continue
        count = len(annotations.listed[number].boxes)
        one = Located.of(number, frame, detector.detect(number, frame) if detector and number in seen else None)
        one = one._replace(boxes=frame.boxes[:count], ignored=frame.ignored[:count])
        own = zip(frame.boxes[count:], gaps.get(number, ()), strict=True)
        found += [Gap(number, box, *facts) for box, facts in own if missing.is_uncovered(one, box[None])[0]]
        frames += [one] * (number in seen)
    return frames, found


def _loosely_met(one: Located, boxes: np.ndarray) -> np.ndarray:
    return matches(one.overlaps(boxes), LOOSE_IOU)


def _shortlist(one: Located) -> Located:
    assert one.found is not None
    is_met = _loosely_met(one, one.found.boxes) >= 0
    is_free = ~is_met & (one.ignored_share(one.found.boxes) < 0.9)
    is_free &= geometry.shared_area(one.found.boxes, one.bounds) > 0
    is_free &= np.cumsum(is_free) <= _SPARE_DETECTIONS + 2 * len(one.boxes)
    return one._replace(found=one.found.take(np.flatnonzero(is_met | is_free)))


class Candidates:
    """The detections that are worth a look, and then the gaps, as rows of arrays.

    A detector may box objects otherwise than the labels do, such as a rider without the bicycle. So its boxes are moved
    by a regression that learns from those that meet a label, and `frames` has them as they are then.
    """

    def __init__(
        self,
        annotations: Annotations,
        frames: Sequence[Located],
        gaps: Sequence[Gap],
        describe: Callable[[Mapping[int, np.ndarray]], np.ndarray],
    ) -> None:
        """`describe` gives the features of boxes, which come by frame."""
        found = [(one, one.found) for one in map(_shortlist, frames) if one.found is not None]
        self.gaps, self.count = gaps, sum(len(own.boxes) for _, own in found)
        of_gaps: dict[int, list[np.ndarray]] = {}
        for gap in gaps:
            of_gaps.setdefault(gap.frame, []).append(gap.box)
        wanted = {one.number: own.boxes for one, own in found}, {at: np.array(own) for at, own in of_gaps.items()}
        self.features = np.concatenate([describe(boxes) for boxes in wanted])
        self.numbers = np.array([at for boxes in wanted for at, own in boxes.items() for _ in own], int)
        self.boxes = np.concatenate([np.zeros((0, 4)), *(own for boxes in wanted for own in boxes.values())])
        self.classes = [name for _, own in found for name in own.classes.tolist()] + [""] * len(gaps)
        self.scores = [score for _, own in found for score in own.scores.tolist()]
        self.folds = judges.folds_of(np.array(tracks.frame_groups(annotations.listed)), _FOLDS)[self.numbers]
        growth, rows = np.full((self.count, 4), np.nan), [slice(0)]
        for one, own in found:
            rows.append(slice(rows[-1].stop, rows[-1].stop + len(own.boxes)))
            met = _loosely_met(one, own.boxes)
            labelled = geometry.intersection(one.boxes[met[met >= 0]], one.bounds)
            growth[rows[-1]][met >= 0] = geometry.growth(own.boxes[met >= 0], labelled)
        growth = judges.held_out_growth(self.features[: self.count], growth, self.folds[: self.count])
        self.frames = []
        for (one, own), place in zip(found, rows[1:], strict=True):
            moved = geometry.intersection(geometry.grown(own.boxes, growth[place]), one.bounds)
            self.boxes[place] = np.where(geometry.area(moved)[:, None] > 0, moved, own.boxes)
            self.frames.append(one._replace(found=own._replace(boxes=self.boxes[place])))

    def proposals(self, odds: np.ndarray, labels: Sequence[str]) -> list[missing.Proposal]:
        """The boxes that may be missing, given each row's log odds of being an object, and its likeliest class."""
        own, found = slice(self.count), []
        if self.count:
            doubts = missing.detection_doubts(self.frames, self.features[own], odds[own], self.folds[own])
            rows = zip(self.numbers.tolist(), self.boxes, doubts.tolist(), labels, self.scores, strict=False)
            found = [missing.Proposal(*row) for row in rows]
        for gap, log_odds in zip(self.gaps, odds[self.count :], strict=True):
            doubt = missing.gap_doubt(log_odds, gap.length)
            found.append(missing.Proposal(gap.frame, gap.box, doubt, gap.listed.label, track=gap.listed.track))
        return missing.distinct(found)
