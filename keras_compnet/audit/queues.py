"""Chooses the doubts that people are shown: a queue of each kind, as long as its estimated number of errors needs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_compnet._core.types import Config
from keras_compnet.audit import grading
from keras_compnet.audit.review import BoxReview
from keras_compnet.labels.classes import allowed_classes
from keras_compnet.labels.formats.csv_columns import EDGES
from keras_compnet.labels.formats.listed import Change
from keras_compnet.labels.tracks import clips
from keras_compnet.structures.frames import UNTRACKED


class _Kind(NamedTuple):
    least: float  # the doubt that is worth showing at all
    typical: float  # about half of the real errors reach this doubt, so twice the number that do estimates them
    cards_per_error: int  # enough to hold about 19 in 20 of the errors


# These were chosen on errors that were planted in the training frames of a street.
_KINDS = {
    "class": _Kind(0.0, 0.95, 2),
    "grade": _Kind(0.0, 0.9, 2),
    "box": _Kind(0.2, 0.68, 6),
    "missing": _Kind(0.05, 0.7, 3),
    "surplus": _Kind(0.3, 0.95, 2),
}
_SPARE_CARDS = 10
MAX_BOXES, _USUAL_MAX_BOXES = 10_000, 5000


class Doubt(NamedTuple):
    score: float
    frame: int
    row: int | None  # of the review, or None for a missing box
    box: np.ndarray  # in pixels
    change: Change
    reason: str = ""
    track: int | None = None  # that a missing box would join

    @property
    def subject(self) -> tuple:
        return (self.frame, *self.box) if self.row is None else (self.row,)


class Queues(NamedTuple):
    shown: dict[str, list[Doubt]]  # by kind, the worst first
    errors: int  # the estimated number
    labelled: int  # the number of boxes that were judged
    more: int  # the number of further boxes that have some doubt

    def __str__(self) -> str:
        subjects = {doubt.subject for queue in self.shown.values() for doubt in queue}
        missing, wanted = len(self.shown["missing"]), min(len(subjects) + min(self.more, len(subjects) + 10), MAX_BOXES)
        text = f"The page shows {len(subjects) - missing} of the {self.labelled} labelled boxes"
        text += f", and {missing} that may be missing" * bool(missing) + f". About {self.errors} errors are likely."
        if self.more and wanted > len(subjects):
            return f"{text} {self.more} more boxes have smaller doubts. For some, run again with --doubtful {wanted}."
        return text + (f" To see {self.more} more, apply these and run again." if self.more else "")


def _edges(row: Config, prefix: str = "") -> np.ndarray:
    return np.array([row[prefix + edge] for edge in EDGES])


def _doubts(review: BoxReview) -> Iterator[tuple[str, Doubt]]:
    """Each change that the model would make."""
    two_grades = grading.has_two_grades(review.annotations)
    classes_of = allowed_classes(review.annotations)
    for at, (row, (frame, place)) in enumerate(zip(review.rows, review.places, strict=True)):
        listed, own = review.annotations.listed[frame], (frame, at, _edges(row))
        if row["class_doubt"] and row["predicted"] in classes_of(listed.source):
            yield "class", Doubt(row["class_doubt"], *own, Change(label=row["predicted"]))
        if row["grade_doubt"] and (grade := min(row["model_grade"], 1 if two_grades else 2)) != row["grade"]:
            yield "grade", Doubt(row["grade_doubt"], *own, Change(grade))
        if row.get("box_doubt") and not listed.boxes[place].derived:
            yield "box", Doubt(row["box_doubt"], *own, Change(box=tuple(_edges(row, "suggested_").tolist())))
        empty, repeated = row.get("empty_doubt") or 0, row.get("duplicate_doubt") or 0
        reason = (
            f"This box repeats box {row['duplicate_of']}." if repeated > empty else "This box seems to hold nothing."
        )
        yield "surplus", Doubt(max(empty, repeated), *own, Change(deleted=True), reason)
    for row, frame in zip(review.missing, review.missing_frames, strict=True):
        change, track = Change(label=row["label"], box=tuple(_edges(row).tolist())), row["track_id"]
        reason = "The detector found it." if track is None else f"Track {track} skips this frame."
        yield "missing", Doubt(row["missing_doubt"], frame, None, _edges(row), change, reason, track)


def _ranked(review: BoxReview) -> dict[str, list[Doubt]]:
    """A track stands once for its class and once for its grade, or it would fill those queues."""
    ranked, tracks, clip_of = defaultdict(list), set(), clips(review.annotations.listed)
    for kind, doubt in sorted(_doubts(review), key=lambda one: -one[1].score):
        track = UNTRACKED
        if doubt.row is not None and kind in ("class", "grade"):
            track = review.annotations.listed[doubt.frame].boxes[review.places[doubt.row][1]].track
        if doubt.score > _KINDS[kind].least and (
            track == UNTRACKED or (kind, clip_of[doubt.frame], track) not in tracks
        ):
            ranked[kind].append(doubt)
            tracks.add((kind, clip_of[doubt.frame], track))
    return {kind: ranked[kind] for kind in _KINDS}


def queues_of(review: BoxReview, count: int | None) -> Queues:
    """With a `count` of boxes, all queues grow or shrink in proportion."""
    ranked = _ranked(review)
    errors = {kind: 2 * sum(one.score >= _KINDS[kind].typical for one in queue) for kind, queue in ranked.items()}
    lengths = {kind: _KINDS[kind].cards_per_error * number + _SPARE_CARDS for kind, number in errors.items()}
    order = sorted((at / lengths[kind], kind, at) for kind, queue in ranked.items() for at in range(len(queue)))
    shown, subjects = {kind: list[Doubt]() for kind in ranked}, set[tuple]()
    for share, kind, at in order:
        subject = ranked[kind][at].subject
        is_full = len(subjects) >= (count or _USUAL_MAX_BOXES) and subject not in subjects
        if share < (math.inf if count else 1) and not is_full:
            shown[kind].append(ranked[kind][at])
            subjects.add(subject)
    every = {one.subject for queue in ranked.values() for one in queue}
    likely = sum(min(errors[kind], len(queue)) for kind, queue in ranked.items())
    return Queues(shown, likely, len(review.rows), len(every - subjects))
