"""The model's verdict on every labelled box, beside the labellers'."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from keras_compnet._core import checks
from keras_compnet._core.tables import as_text
from keras_compnet._core.types import AnyPath, Config, Verbosity
from keras_compnet.audit import doubts, grading
from keras_compnet.audit.filling import Blanks, Filling
from keras_compnet.audit.framewise import box_columns, explain_frames, label_columns, measures_of, overlaps, rounded
from keras_compnet.audit.outlines import Outline
from keras_compnet.audit.recall import RecallReport
from keras_compnet.labels import tracks, writing
from keras_compnet.labels.annotations import Annotations, read_boxes
from keras_compnet.models.compnet import CompNet
from keras_compnet.saving.outputs import Output, claiming
from keras_compnet.structures.frames import GRADE_BORDERS, grade_of

_KINDS = "class", "grade", "box", "empty", "duplicate"
_TABLE = "occlusion.csv"


def claiming_target(annotations: Annotations, path: Path) -> AbstractContextManager[Output]:
    """A claim on `path`, which raises if `BoxReview.write` cannot use it."""
    if path.suffix.lower() == ".csv":
        writing.check_apart(annotations, path)
        return claiming(path)
    if annotations.format == "yolo" and path.suffix.lower() == ".txt":
        raise ValueError(f"YOLO has no field for occlusion. Name a folder or a .csv file: {path}")
    return writing.claiming_copy(annotations, path, [_TABLE] * (annotations.format in ("yolo", "csv")))


def _shares(rows: list[Config]) -> list[float]:
    return [row["occluded_fraction"] for row in rows if row["occluded_fraction"] is not None]


def _mean(values: list) -> float | None:
    return rounded(np.mean(values)) if values else None


@dataclass(repr=False, eq=False)
class BoxReview:
    """What `review_boxes` and `audit_boxes` return. It prints as a table, by the labellers' grade."""

    rows: list[Config]  # one for each box; docs/audit.md has the keys
    thresholds: tuple[float, float]  # the hidden shares above which the model's grade is 1, and 2
    annotations: Annotations
    places: list[tuple[int, int]]  # each row's frame, and its box there
    labels: np.ndarray  # each row's class in the file, as the model numbers it, or -1
    outlines: list[Outline | None]
    blanks: list[Blanks]
    detailed: bool = False  # whether a copy gets the hidden shares and the masks too
    filling: Filling | None = None  # what `audit_boxes` filled into its copy of the labels
    missing: list[Config] = field(default_factory=list)  # the rows of the audit's missing.csv
    missing_frames: list[int] = field(default_factory=list)
    recall: RecallReport | None = None  # of the detector that the audit was given
    shown: str = ""  # how much of the review the audit's page shows

    def estimated_grades(self) -> dict[tuple[int, int], int]:
        """The model's grade by frame and box: that of the hidden share, or without masks the one it is sure of."""
        grades = (
            row["model_grade"]
            if row["occluded_fraction"] is None
            else grade_of(row["occluded_fraction"], self.thresholds)
            for row in self.rows
        )
        return {place: grade for place, grade in zip(self.places, grades, strict=True) if grade is not None}

    def agreement(self) -> Config:
        """How often the model says "occluded or not" as the labellers do.

        Returns:
            The number of graded `boxes`, and the shares of them on which the `model` and, as a baseline, the
            `box_overlap` agree. The shares are None without grades.

        >>> 0 <= review_boxes(model, "frames", verbose=0).agreement()["model"] <= 1
        True
        """
        rows = [row for row in self.rows if row["grade"] in (0, 1, 2) and row["model_grade"] is not None]
        found = {"model": ("model_grade", 0), "box_overlap": ("box_overlap", GRADE_BORDERS[0])}
        return {"boxes": len(rows)} | {
            name: _mean([(row[key] > border) == (row["grade"] > 0) for row in rows])
            for name, (key, border) in found.items()
        }

    def by_grade(self) -> list[Config]:
        """The boxes of the model's classes, grouped by the labellers' grade.

        Returns:
            For each `grade`: the number of `boxes`, their `accuracy` and mean `occluded_fraction`, and the `auroc` of
            that share against grade 0. The grade of ungraded boxes is None.

        >>> [one["grade"] for one in review_boxes(model, "frames", verbose=0).by_grade()]
        [0, 1]
        """
        groups: dict[int | None, list[Config]] = {}
        for row in (row for row, label in zip(self.rows, self.labels, strict=True) if label >= 0):
            groups.setdefault(row["grade"], []).append(row)
        clear, table = _shares(groups.get(0, [])), []
        for grade in sorted(groups, key=str):
            shares = _shares(groups[grade])
            auroc = roc_auc_score([0] * len(clear) + [1] * len(shares), clear + shares) if clear and grade else None
            right = [row["predicted"] == row["label"] for row in groups[grade] if row["predicted"] is not None]
            table.append({"grade": grade, "boxes": len(groups[grade]), "accuracy": _mean(right)})
            table[-1] |= {"occluded_fraction": _mean(shares), "auroc": auroc and rounded(auroc)}
        return table

    def doubtful(self, count: int = 20) -> list[Config]:
        """The boxes whose labels disagree most with the model.

        Args:
            count: The most to list.

        Returns:
            Some of `rows`, the worst first.

        >>> len(review_boxes(model, "frames", verbose=0).doubtful(2)) <= 2
        True
        """
        worst = np.array([max(row.get(f"{kind}_doubt") or 0 for kind in _KINDS) for row in self.rows])
        return [self.rows[at] for at in np.argsort(-worst, kind="stable")[: checks.count("count", count)] if worst[at]]

    def filled(self, keep_graded: bool) -> Filling:
        """The values that a copy of the labels gets. They print as counts of what is filled in, or left and why."""
        boxes = zip(self.places, self.rows, self.blanks, self.outlines, strict=True)
        return Filling(self.annotations, boxes, self.thresholds, keep_graded, self.detailed)

    def write(self, path: AnyPath, *, keep_graded: bool = True) -> None:
        """Fill the model's grades into a copy of the label files, or save all of `rows` as CSV.

        Args:
            path: A `.csv` file, or as for `data.write_boxes`. The folder of a YOLO or CSV copy gets the rows too, as
                `occlusion.csv`.
            keep_graded: Fill in only the boxes that have no grade, or KITTI's "unknown".

        >>> review_boxes(model, "frames", verbose=0).write("graded/instances.json")
        """
        with claiming_target(self.annotations, path := Path(path).expanduser()) as output:
            self.write_to(output, path, self.filled(keep_graded))

    def write_to(self, output: Output, path: Path, filling: Filling) -> None:
        with output.replacing(path) as partial:
            if path.suffix.lower() != ".csv":
                writing.write_copy(self.annotations, filling.edits(), partial)
            if path.suffix.lower() == ".csv" or (partial.is_dir() and self.annotations.format in ("yolo", "csv")):
                table = partial / _TABLE if partial.is_dir() else partial
                table.write_text(filling.to_csv(), "utf-8", "backslashreplace")

    def __repr__(self) -> str:
        partly, largely = self.thresholds
        lines = [f"{len(self.rows)} boxes. Thresholds: partly occluded above {partly:.3f}, largely above {largely:.3f}"]
        if table := self.by_grade():
            rows = [
                [None if x["grade"] is None else str(x["grade"]), str(x["boxes"]), *[*x.values()][2:]] for x in table
            ]
            lines.append(as_text(table[0], rows))
        if (found := self.agreement())["boxes"]:
            lines.append(
                f"Occluded or not: the model agrees with {found['model']:.1%} of {found['boxes']} grades, and box "
                f"overlap alone with {found['box_overlap']:.1%}."
            )
        return "\n".join(lines)


def review_boxes(
    model: CompNet,
    annotations: AnyPath | Annotations,
    *,
    thresholds: tuple[float, float] | None = None,
    use_labels: bool = True,
    visible_only: bool | None = None,
    skip_broken: bool = False,
    verbose: Verbosity = "auto",
) -> BoxReview:
    """Grade the occlusion of every box, and find the boxes on which the labellers and the model disagree.

    Args:
        model: A fitted CompNet.
        annotations: From `data.read_boxes`, or a path for it, of which all splits are then read.
        thresholds: The hidden shares that begin grades 1 and 2. By default they are fitted to the graded boxes.
        use_labels: Judge each box's occlusion for the class in the file, and not for the one predicted.
        visible_only: As for `explain_boxes`.
        skip_broken: Warn of unreadable frames and go on without them.
        verbose: Whether to show progress.

    Returns:
        A `BoxReview`. Boxes of classes that the model lacks can hide others, but get no grade.

    >>> sorted(review_boxes(model, "frames", thresholds=(0.1, 0.5), verbose=0).rows[0])[:3]
    ['box_overlap', 'class_doubt', 'confidence']
    """
    if thresholds is not None and not (np.shape(thresholds) == (2,) and 0 <= thresholds[0] <= thresholds[1] <= 1):
        raise ValueError(f"`thresholds` must be two rising shares in 0..1. Received: thresholds={thresholds!r}")
    if not isinstance(annotations, Annotations):
        annotations = read_boxes(annotations, split="all", class_names=model.class_names)
    rows: list[Config] = []
    places, labels, margins, outlines, names = [], [], [], [], model.class_names
    for one in explain_frames(model, annotations, use_labels, visible_only, skip_broken, verbose):
        under = overlaps(one.frame.boxes[one.places])[:, 0]
        for row, (place, label, odds) in enumerate(zip(one.places, one.labels, one.found.probabilities, strict=True)):
            name = names[label] if label >= 0 else one.frame.labels[place]
            columns = box_columns(one.frame.path, one.frame.ids[place], one.frame.boxes[place])
            columns |= label_columns(name, one.frame.grades[place], names[odds.argmax()])
            rows.append(columns | measures_of(one, row, model) | {"box_overlap": rounded(under[row])})
            outlines.append(Outline.of(one.found, row))
            places.append((one.number, int(place)))
            labels.append(label)
            margins.append(rounded(doubts.class_doubt(odds, label)) if label >= 0 else 0.0)
    shares = tracks.smoothed([row["occluded_fraction"] for row in rows], annotations.listed, places)
    rows = [row | {"occluded_fraction": rounded(share)} for row, share in zip(rows, shares, strict=True)]
    judged = [label >= 0 or not row["label"] for row, label in zip(rows, labels, strict=True)]
    if not any(judged):
        raise ValueError(f"No box is of the model's classes, {names[:20]}. Received: {annotations.class_names[:20]}")
    pairs = [
        (x["occluded_fraction"], x["grade"])
        for x, ok in zip(rows, judged, strict=True)
        if ok and x["grade"] in (0, 1, 2)
    ]
    fractions, grades = np.array(pairs, float).reshape(-1, 2).T
    low, high = grading.fit_thresholds(fractions, grades) if thresholds is None else map(float, thresholds)
    two_grades = grading.has_two_grades(annotations)
    for result, known, doubt in zip(rows, judged, margins, strict=True):
        share = result["occluded_fraction"]
        result["model_grade"] = grade_of(share, (low, high)) if known else None
        result["grade_doubt"] = rounded(known * doubts.share_doubt(share, result["grade"], (low, high), two_grades))
        result["class_doubt"] = doubt
    blanks = [Blanks() if known else Blanks(*["the model lacks its class"] * 3) for known in judged]
    return BoxReview(rows, (low, high), annotations, places, np.array(labels), [*outlines], blanks)
