"""What a review fills into the labels, and what of theirs it keeps."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence

from keras_compnet._core.types import Config
from keras_compnet.data.annotations import Annotations
from keras_compnet.data.formats import segmentations
from keras_compnet.data.formats.listed import Change, ListedBox, ListedFrame
from keras_compnet.evaluation import grading
from keras_compnet.evaluation.outlines import Outline
from keras_compnet.structures.frames import UNGRADED

# Among so many boxes, people would have called one occluded.
_TOO_MANY_ZEROS = 20
Places = Sequence[tuple[int, int]]


def without_placeholders(annotations: Annotations) -> Annotations:
    """Tools write "not occluded" or "fully visible" for every box that nobody has graded."""

    def home(frame: ListedFrame) -> object:
        return frame.source if annotations.format in ("mot", "cvat", "coco") else None

    boxes: dict[object, list[ListedBox]] = defaultdict(list)
    for frame in annotations.listed:
        boxes[home(frame)] += [box for box in frame.boxes if not box.ignored]
    blanks: dict[object, Config] = defaultdict(dict)
    for key, own in boxes.items():
        given = [box.grade for box in own if box.grade != UNGRADED]
        if {box.visibility for box in own if not math.isnan(box.visibility)} == {1}:
            blanks[key] |= {"visibility": math.nan} | ({"grade": UNGRADED} if annotations.format == "mot" else {})
        if len(given) >= _TOO_MANY_ZEROS and not any(given) and annotations.format != "mot":
            blanks[key]["grade"] = UNGRADED
    if not blanks:
        return annotations
    if ungraded := [key or annotations.layout.root for key, blank in blanks.items() if "grade" in blank]:
        warnings.warn(f"No box of {ungraded[0]} is marked as occluded, so all count as not yet graded.", stacklevel=1)
    return annotations.of(
        [one._replace(boxes=[x._replace(**blanks[home(one)]) for x in one.boxes]) for one in annotations.listed]
    )


def _boxes(annotations: Annotations, places: Places) -> list[ListedBox]:
    listed = without_placeholders(annotations).listed
    return [listed[frame].boxes[row] for frame, row in places]


def _is_kept(box: ListedBox, row: Config, keep_graded: bool) -> bool:
    return row["model_grade"] is None or (keep_graded and box.grade in (0, 1, 2))


def grades(annotations: Annotations, rows: Sequence[Config], places: Places, keep_graded: bool) -> list[int | None]:
    pairs = zip(_boxes(annotations, places), rows, strict=True)
    return [row["grade" if _is_kept(box, row, keep_graded) else "model_grade"] for box, row in pairs]


def changes(
    annotations: Annotations,
    rows: Sequence[Config],
    places: Places,
    thresholds: tuple[float, float],
    outlines: Sequence[Outline] | None,
    keep_graded: bool,
) -> dict[tuple[int, int], Change]:
    """With `outlines`, the hidden shares and the masks too. A share never contradicts the grade beside it."""
    found, two_grades, kind = {}, grading.has_two_grades(annotations), annotations.format
    for at, (box, row) in enumerate(zip(_boxes(annotations, places), rows, strict=True)):
        if row["model_grade"] is None or kind == "yolo":
            continue
        kept = _is_kept(box, row, keep_graded)
        grade = box.grade if kept else row["model_grade"]
        share = grading.within_grade(row["occluded_fraction"], grade, thresholds, two_grades and kept)
        change = Change(None if kept else grade)
        # An attribute of that name which holds no number is the user's own.
        if kind in ("mot", "cvat") and (
            math.isnan(box.visibility) or (not keep_graded and math.isfinite(box.visibility))
        ):
            change = change._replace(visibility=(1 - share) * (1 - row["truncated_fraction"]))
        if outlines and kind in ("coco", "voc", "csv"):
            change = change._replace(hidden_share=share)
        if outlines and kind == "coco":
            visible, hidden = map(outlines[at].on_frame, outlines[at][2:])
            # An unoccluded object is seen whole.
            masks = map(segmentations.encoded, (visible if grade else visible | hidden, visible | hidden))
            change = change._replace(visible_mask=next(masks), amodal_mask=next(masks))
        found[places[at]] = change
    return found
