"""The model's verdict on every labelled box, beside the labellers'."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from keras_compnet._core import checks
from keras_compnet._core.tables import as_csv, as_text
from keras_compnet._core.types import AnyPath, Config, Verbosity
from keras_compnet.data.annotations import Annotations, read_boxes
from keras_compnet.data.regrading import WRITERS, copies_of, write_boxes
from keras_compnet.evaluation import grading
from keras_compnet.evaluation.framewise import explain_frames, measures_of, place_of, rounded
from keras_compnet.evaluation.report import OUTCOME, Report
from keras_compnet.evaluation.streams import REAL
from keras_compnet.models.compnet import CompNet
from keras_compnet.saving.files import replacing
from keras_compnet.structures.frames import UNGRADED

_TABLE = "occlusion.csv"


def targets_of(annotations: Annotations, path: Path) -> Path | None:
    """Refuses a `path` that `BoxReview.write` cannot use, and returns that of the table, if it will write one."""
    if path.suffix.lower() == ".csv":
        if path.resolve() in (one.resolve() for one in annotations.layout.files):
            raise ValueError(f"{path} would replace the labels that were read. Choose another name.")
        return path
    if annotations.format not in WRITERS and path.suffix.lower() == ".txt":
        raise ValueError(f"{annotations.format} has no field for occlusion. Name a folder or a .csv file: {path}")
    copies_of(annotations, path)
    return None if annotations.format in WRITERS else path / _TABLE


@dataclass(repr=False, eq=False)
class BoxReview:
    """What `review_boxes` returns. It prints as a table, by the labellers' grade."""

    rows: list[Config]  # one for each box; docs/frames.md has the keys
    thresholds: tuple[float, float]  # the hidden shares above which the model's grade is 1, and 2
    annotations: Annotations
    places: list[tuple[int, int]]  # each row's frame, and its box there
    _labels: np.ndarray  # each row's class in the file, as the model numbers it, or -1

    def by_grade(self) -> list[Config]:
        """The boxes of the model's classes, grouped by the labellers' grade.

        Returns:
            For each `grade`: the number of `boxes`, their `accuracy` and mean `occluded_fraction`, and the `auroc` of
            that share against grade 0. The grade of ungraded boxes is None.

        >>> [one["grade"] for one in review_boxes(model, "frames", verbose=0).by_grade()]
        [0, 1]
        """
        groups: dict[int | None, list[Config]] = {}
        for row in (row for row, label in zip(self.rows, self._labels, strict=True) if label >= 0):
            groups.setdefault(row["grade"], []).append(row)
        clear, table = [row["occluded_fraction"] for row in groups.get(0, [])], []
        for grade in sorted(groups, key=str):
            shares = [row["occluded_fraction"] for row in groups[grade]]
            auroc = roc_auc_score([0] * len(clear) + [1] * len(shares), clear + shares) if clear and grade else None
            accuracy = np.mean([row["predicted"] == row["label"] for row in groups[grade]])
            table.append({"grade": grade, "boxes": len(shares), "accuracy": rounded(accuracy)})
            table[-1] |= {"occluded_fraction": rounded(np.mean(shares)), "auroc": auroc and rounded(auroc)}
        return table

    def add_to(self, report: Report) -> None:
        """Each grade above 0 as a level of real occlusion. The boxes of a frame count as one source."""
        for grade in sorted({row["grade"] for row in self.rows if row["grade"]}):
            outcomes = [
                (frame, label, report.class_names.index(row["predicted"]), row["confidence"])
                for row, (frame, _), label in zip(self.rows, self.places, self._labels, strict=True)
                if row["grade"] == grade and label >= 0
            ]
            if outcomes:
                report.outcomes[f"grade {grade}", REAL] = np.array(outcomes, OUTCOME)

    def doubtful_rows(self, count: int) -> list[int]:
        doubts = np.array([max(row["grade_doubt"], row["class_doubt"]) for row in self.rows])
        return [int(at) for at in np.argsort(-doubts, kind="stable")[: checks.count("count", count)] if doubts[at] > 0]

    def doubtful(self, count: int = 20) -> list[Config]:
        """The boxes whose grade or class disagrees most with the model.

        Args:
            count: The most to list.

        Returns:
            Some of `rows`, the worst first.

        >>> len(review_boxes(model, "frames", verbose=0).doubtful(2)) <= 2
        True
        """
        return [self.rows[at] for at in self.doubtful_rows(count)]

    def write(self, path: AnyPath, *, keep_graded: bool = False) -> None:
        """Save the model's grades in a copy of the label files, or all of `rows` as CSV.

        Args:
            path: A `.csv` file, or as for `data.write_boxes`. YOLO has no field for occlusion, so the folder of its
                copy gets `occlusion.csv`.
            keep_graded: In a copy, fill in only the boxes that have no grade, or KITTI's "unknown".

        >>> review_boxes(model, "frames", verbose=0).write("graded/instances.json")
        """
        path = Path(path).expanduser()
        if (table := targets_of(self.annotations, path)) != path:
            grades = [np.full(len(frame.boxes), UNGRADED) for frame in self.annotations.listed]
            for row, (frame, box) in zip(self.rows, self.places, strict=True):
                if row["model_grade"] is not None and not (keep_graded and row["grade"] in (0, 1, 2)):
                    grades[frame][box] = row["model_grade"]
            write_boxes(self.annotations, path, grades)
        if table:
            table.parent.mkdir(parents=True, exist_ok=True)
            with replacing(table) as partial:
                partial.write_text(as_csv(self.rows, quote_text=True), "utf-8", "backslashreplace")

    def __repr__(self) -> str:
        partly, largely = self.thresholds
        lines = [f"{len(self.rows)} boxes. Thresholds: partly occluded above {partly:.3f}, largely above {largely:.3f}"]
        if table := self.by_grade():
            rows = [
                [None if x["grade"] is None else str(x["grade"]), str(x["boxes"]), *[*x.values()][2:]] for x in table
            ]
            lines.append(as_text(table[0], rows))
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
        annotations: From `data.read_boxes`, or a path for it.
        thresholds: The hidden shares that begin grades 1 and 2. By default they are fitted to the graded boxes.
        use_labels: Judge each box's occlusion for the class in the file, and not for the one predicted.
        visible_only: As for `explain_boxes`.
        skip_broken: Warn of unreadable frames and go on without them.
        verbose: Whether to show progress.

    Returns:
        A `BoxReview`. Boxes of classes that the model lacks can hide others, but get no grade.

    >>> sorted(review_boxes(model, "frames", thresholds=(0.1, 0.5), verbose=0).rows[0])[:3]
    ['class_doubt', 'confidence', 'grade']
    """
    if thresholds is not None and not (np.shape(thresholds) == (2,) and 0 <= thresholds[0] <= thresholds[1] <= 1):
        raise ValueError(f"`thresholds` must be two rising shares in 0..1. Received: thresholds={thresholds!r}")
    if not isinstance(annotations, Annotations):
        annotations = read_boxes(annotations, class_names=model.class_names)
    rows, places, labels, doubts, names = [], [], [], [], model.class_names
    for one in explain_frames(model, annotations, use_labels, visible_only, skip_broken, verbose):
        for row, (place, label, odds) in enumerate(zip(one.places, one.labels, one.found.probabilities, strict=True)):
            grade = None if one.frame.grades[place] == UNGRADED else int(one.frame.grades[place])
            said = {"label": names[label] if label >= 0 else one.frame.labels[place], "grade": grade}
            predicted = {"predicted": names[odds.argmax()]}
            rows.append(place_of(one, row) | said | predicted | measures_of(one, row, model))
            places.append((one.number, int(place)))
            labels.append(label)
            doubts.append(rounded(odds.max() - odds[label]) if label >= 0 else 0.0)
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
    two_grades = annotations.format != "kitti" and 2 not in grades
    for result, known, doubt in zip(rows, judged, doubts, strict=True):
        share = result["occluded_fraction"]
        result["model_grade"] = (share > low) + (share > high) if known else None
        result["grade_doubt"] = rounded(known * grading.disagreement(share, result["grade"], (low, high), two_grades))
        result["class_doubt"] = doubt
    return BoxReview(rows, (low, high), annotations, places, np.array(labels))
