"""Decides what a review fills into the labels, and which of their values it keeps."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from keras_compnet._core.tables import as_csv
from keras_compnet._core.types import Config
from keras_compnet.audit import grading
from keras_compnet.audit.outlines import Outline
from keras_compnet.labels import writing
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.formats import segmentations
from keras_compnet.labels.formats.listed import Change, ListedBox, ListedFrame
from keras_compnet.structures.frames import UNCLEAR, UNGRADED, grade_of

# If this many boxes all have grade 0, the grade is a tool's default: people would have marked one as occluded.
_MIN_PLACEHOLDER_BOXES = 20
_FILLED, _GIVEN = "filled", "given"
Place = tuple[int, int]  # the numbers of a frame and of its box


def without_placeholders(annotations: Annotations) -> Annotations:
    """The labels without the defaults that tools write for ungraded boxes: not occluded, unknown or fully visible."""

    def scope(frame: ListedFrame) -> object:
        return frame.source if annotations.format in ("mot", "cvat", "coco") else None

    boxes: dict[object, list[ListedBox]] = defaultdict(list)
    for frame in annotations.listed:
        boxes[scope(frame)] += [box for box in frame.boxes if not box.ignored]
    blanks: dict[object, Config] = defaultdict(dict)
    for key, own in boxes.items():
        given = [box.grade for box in own if box.grade != UNGRADED]
        if {box.visibility for box in own if not math.isnan(box.visibility)} == {1}:
            blanks[key] |= {"visibility": math.nan} | ({"grade": UNGRADED} if annotations.format == "mot" else {})
        if len(given) >= _MIN_PLACEHOLDER_BOXES and not any(given) and annotations.format != "mot":
            blanks[key]["grade"] = UNGRADED
        if given and set(given) == {UNCLEAR}:
            blanks[key]["grade"] = UNGRADED
    if not blanks:
        return annotations
    if ungraded := [key or annotations.layout.root for key, blank in blanks.items() if "grade" in blank]:
        warnings.warn(f"No box of {ungraded[0]} is marked as occluded, so all count as not yet graded.", stacklevel=1)
    return annotations.of(
        [one._replace(boxes=[x._replace(**blanks[scope(one)]) for x in one.boxes]) for one in annotations.listed]
    )


class Blanks(NamedTuple):
    """For each value that a review can fill in, the reason to leave it blank for one box, or ""."""

    grade: str = ""
    share: str = ""
    mask: str = ""


class Filling:
    """The `edits` that a review makes to a copy, the table of its boxes, and a count of each outcome.

    Only a `detailed` review gives masks, and hidden shares in every format. No value is adjusted to suit another.
    """

    def __init__(
        self,
        annotations: Annotations,
        boxes: Iterable[tuple[Place, Config, Blanks, Outline | None]],
        thresholds: tuple[float, float],
        keep_graded: bool,
        detailed: bool,
    ) -> None:
        self.annotations, self.listed = annotations, without_placeholders(annotations).listed
        self.thresholds, self.keep_graded, self.detailed = thresholds, keep_graded, detailed
        self.format, self.two_grades = annotations.format, grading.has_two_grades(annotations)
        self._rows: list[Config] = []
        self._changes: dict[Place, Change] = {}
        self._masks: dict[Place, tuple[Outline, bool, bool, int | None]] = {}  # the arguments of `_with_masks`
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        for one in boxes:
            self._add(*one)

    def _fills(self, what: str, given: bool, reason: str) -> bool:
        self.outcomes[what][_GIVEN if given else reason or _FILLED] += 1
        return not (given or reason)

    def _add(self, place: Place, row: Config, blanks: Blanks, outline: Outline | None) -> None:
        frame = self.listed[place[0]]
        box, change = frame.boxes[place[1]], Change(estimated=self.detailed)
        graded, share = box.grade in (0, 1, 2), row["occluded_fraction"]
        if new := self._fills("Grades", graded and self.keep_graded, blanks.grade):
            change = change._replace(grade=row["model_grade"])
        grade = change.grade if new else row["grade"]
        self._rows.append(row | {"occluded": grade})
        if not frame.grades:  # The frame's format has no field for occlusion.
            return
        reason = blanks.share or self._grade_conflict(share, grade, self.two_grades and not new)
        # An infinite visibility marks a value that the file states in another form, such as `hidden_share`.
        has_share = math.isinf(box.visibility) or (math.isfinite(box.visibility) and not new)
        if self.format in ("mot", "cvat"):
            # MOT has one field for both, so there a share cannot stand beside a grade that is kept.
            if self._fills("Hidden shares", has_share or (self.format == "mot" and graded and not new), reason):
                change = change._replace(visibility=(1 - share) * (1 - row["truncated_fraction"]))
        elif self.detailed and self.format != "kitti" and self._fills("Hidden shares", has_share, reason):
            change = change._replace(hidden_share=share)
        if self.detailed and self.format == "coco":
            fills = self._fills("Masks", bool(box.segmentation), blanks.mask)
            if outline and not blanks.mask:
                self._masks[place] = outline, fills, not reason, grade
        self._changes[place] = change

    def edits(self) -> writing.Edits:
        found = self._changes | {place: _with_masks(self._changes[place], *one) for place, one in self._masks.items()}
        changes = {place: change for place, change in found.items() if change != Change(estimated=self.detailed)}
        return writing.as_stored(self.annotations, changes)

    def to_csv(self) -> str:
        """The review's rows as CSV, with the column `occluded` so that the table can be read as labels."""
        return as_csv(self._rows, quote_text=True)

    def _grade_conflict(self, share: float | None, grade: int | None, two_grades: bool) -> str:
        if share is None or grade not in (0, 1, 2):
            return "the box has no grade"
        implied = grade_of(share, self.thresholds)
        return "" if grade == (min(implied, 1) if two_grades else implied) else "the share does not suit the grade"

    def __str__(self) -> str:
        lines = []
        for what, counts in self.outcomes.items():
            left = {reason: count for reason, count in counts.most_common() if reason not in (_FILLED, _GIVEN)}
            lines.append(f"{what}: {counts[_FILLED]} filled in, {counts[_GIVEN]} given, {sum(left.values())} left.")
            lines += [f"  {count} left because {reason}." for reason, count in left.items()]
        if not all(frame.grades for frame in self.listed):
            lines.append("The label files have no field for occlusion, so it is only in the table.")
        return "\n".join(lines)


def _with_masks(change: Change, outline: Outline, visible_too: bool, whole_too: bool, grade: int | None) -> Change:
    visible, hidden = outline.on_frame(outline.visible), outline.on_frame(outline.hidden)
    whole = segmentations.encoded(visible | hidden) if whole_too else None
    # An unoccluded object is seen whole.
    seen = whole if whole and grade == 0 else segmentations.encoded(visible)
    return change._replace(visible_mask=seen if visible_too else None, amodal_mask=whole)
