"""Joins all the evidence of an audit into its rows."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from keras_compnet._core.types import Config
from keras_compnet._inputs.class_order import composed
from keras_compnet.audit import doubts, grading, judges
from keras_compnet.audit.boxes import JudgedBoxes
from keras_compnet.audit.framewise import box_columns, label_columns, rounded
from keras_compnet.audit.missing import Proposal
from keras_compnet.audit.outlines import Outline
from keras_compnet.audit.proposing import Candidates
from keras_compnet.audit.review import BoxReview
from keras_compnet.audit.second_opinion import SecondOpinion
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.formats.csv_columns import EDGES
from keras_compnet.structures.frames import GRADE_BORDERS

MISSING_COLUMNS = "path", *EDGES, "label", "missing_doubt", "score", "track_id"
_WITHOUT_MASKS = dict.fromkeys(("occluded_fraction", "truncated_fraction", "occluded_by"))


def _missing_row(annotations: Annotations, one: Proposal) -> Config:
    path, edges = str(annotations.image_of(annotations.listed[one.frame])), one.box.round(2).tolist()
    return dict(zip(MISSING_COLUMNS, (path, *edges, one.label, rounded(one.doubt), one.score, one.track), strict=True))


def review_of(
    annotations: Annotations, boxes: JudgedBoxes, others: Candidates, explained: Sequence[Config]
) -> BoxReview:
    """The review of all boxes. `explained` is empty if the masks were skipped."""
    names, count = sorted({composed(box.label) for box in boxes.listed} - {""}), len(boxes.listed)
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers.get(composed(box.label), -1) for box in boxes.listed])
    opinion, folds = SecondOpinion(others.frames, boxes.places), boxes.folds_near(others.numbers, others.boxes)
    every = (
        np.vstack([boxes.features, others.features]),
        np.r_[labels, np.full(len(folds), -1)],
        np.r_[boxes.folds, folds],
    )
    found, weights = (
        judges.class_probabilities(*every, len(names)),
        opinion.class_weights(labels, len(names), others.classes),
    )
    classes = found[:count] * weights[:count] / np.sum(found[:count] * weights[:count], axis=1, keepdims=True)
    # A class that is too rare for the classifier may still be one that the detector knows.
    guesses = (np.nan_to_num(found[count:]) + 0.05) * weights[count:] ** 2
    odds, other_odds = boxes.object_log_odds(others.features, folds)
    proposals = others.proposals(other_odds, [names[row.argmax()] if names else "" for row in guesses])
    empty, (repeated, twins) = doubts.empty_doubt(odds + opinion.object_log_odds()), boxes.duplicates(opinion.is_met)
    two_grades = grading.has_two_grades(annotations)
    above, shares, blanks = boxes.grades(explained, two_grades)
    (box_doubts, better), rows = opinion.box_doubts(*boxes.box_suggestions()), []
    paths = functools.cache(lambda frame: annotations.image_of(annotations.listed[frame]))
    for at, (listed, (frame, _), box) in enumerate(zip(boxes.listed, boxes.places, boxes.arrays["boxes"], strict=True)):
        judged, grade = bool(names) and not np.isnan(classes[at, 0]), int((above[at] > 0.5).sum())
        row = box_columns(paths(frame), listed.id, box)
        row |= label_columns(composed(listed.label), listed.grade, names[classes[at].argmax()] if judged else None)
        row |= {"confidence": rounded(classes[at].max()) if judged else None}
        row |= explained[at]["measures"] | {"occluded_fraction": rounded(shares[at])} if explained else _WITHOUT_MASKS
        row["box_overlap"] = rounded(boxes.arrays["overlaps"][at, 0])
        # A model's grade beside a person's is only a second opinion, so it needs no further evidence.
        blank = blanks[at].grade if listed.grade not in (0, 1, 2) else ""
        row |= {"model_grade": None if blank else grade, "left_blank": blank or None}
        row["class_doubt"] = rounded(doubts.class_doubt(classes[at], labels[at])) if judged and listed.label else None
        doubt = doubts.grade_doubt(above[at], listed.grade, two_grades)
        row["grade_doubt"] = None if math.isnan(doubt) else rounded(doubt)
        row["box_doubt"] = rounded(box_doubts[at])
        row |= {f"suggested_{edge}": round(x, 2) for edge, x in zip(EDGES, better[at].tolist(), strict=True)}
        row |= {"empty_doubt": rounded(empty[at]), "duplicate_doubt": rounded(repeated[at])}
        row["duplicate_of"] = boxes.listed[twins[at]].id if row["duplicate_doubt"] else None
        row |= {"track_id": listed.track if listed.track >= 0 else None, "split": annotations.listed[frame].split}
        rows.append(row | {"fold": int(boxes.folds[at])})
    outlines = [Outline(*explained[at]["outline"]) if explained else None for at in range(len(rows))]
    review = BoxReview(rows, GRADE_BORDERS, annotations, boxes.places, labels, outlines, blanks, detailed=True)
    review.missing = [_missing_row(annotations, one) for one in proposals]
    review.missing_frames = [one.frame for one in proposals]
    return review
