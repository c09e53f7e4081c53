"""The audit on graded labels: the mistakes that it finds, and the grades that it fills in."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from steps import Row, backbone_of

from keras_compnet import data, evaluation
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.formats.listed import ListedBox
from quality.protocol import Protocol, percent

PLANTED = 0.03


def _audited(
    protocol: Protocol, annotations: Annotations, change: Callable[[int, int, ListedBox], ListedBox]
) -> evaluation.BoxReview:
    """With `change(frame, row, box)` in place of each box."""
    frames = enumerate(annotations.listed)
    changed = annotations.of([x._replace(boxes=[change(at, *one) for one in enumerate(x.boxes)]) for at, x in frames])
    with tempfile.TemporaryDirectory() as out:
        backbone = backbone_of(protocol.backbone)
        return evaluation.audit_boxes(changed, out, backbone=backbone, seed=protocol.seed, verbose=0)


def mistakes(protocol: Protocol, folder: Path) -> Iterator[Row]:
    annotations, rng, planted = data.read_boxes(folder, split="all"), np.random.default_rng(protocol.seed), {}

    def spoil(frame: int, row: int, box: ListedBox) -> ListedBox:
        kind = rng.choice(["class", "grade", "box", ""], p=[PLANTED] * 3 + [1 - 3 * PLANTED])
        if box.ignored or not kind or (kind == "grade" and box.grade not in (0, 2)):
            return box
        planted[frame, row] = kind
        if kind == "class":
            return box._replace(label=str(rng.choice([name for name in annotations.class_names if name != box.label])))
        if kind == "grade":
            return box._replace(grade=2 - box.grade)
        step = rng.uniform(0.25, 0.45) * np.exp(2j * np.pi * rng.random())
        shift = np.subtract(box.box[2:], box.box[:2]) * (step.real, step.imag)
        return box._replace(box=tuple((box.box + np.tile(shift, 2)).tolist()))

    review = _audited(protocol, annotations, spoil)
    for kind in ("class", "grade", "box"):
        order = np.argsort([-(row[f"{kind}_doubt"] or 0) for row in review.rows])
        wrong = np.array([planted.get(review.places[at]) == kind for at in order])
        cells = {"Planted": wrong.sum(), "Among the most doubted tenth": wrong[: len(wrong) // 10].sum()}
        yield "The audit: planted mistakes", {"Data": folder.name, "Mistake": kind} | cells


def agreement(protocol: Protocol, folder: Path) -> Iterator[Row]:
    annotations = data.read_boxes(folder, split="all")
    review = _audited(protocol, annotations, lambda frame, row, box: box._replace(grade=-1))
    grades = (annotations.listed[frame].boxes[box].grade for frame, box in review.places)
    graded = [(grade, row) for grade, row in zip(grades, review.rows, strict=True) if grade in (0, 1, 2)]
    said = np.array(
        [
            (grade > 0, row["model_grade"] > 0, row["box_overlap"] > review.thresholds[0])
            for grade, row in graded
            if row["model_grade"] is not None
        ]
    )
    # Both are scored on the boxes that the audit filled in, which are the easier ones.
    ours, plain = map(percent, (said[:, 1:] == said[:, :1]).mean(axis=0)) if len(said) else ("", "")
    cells = {"Graded boxes": len(graded), "Filled in, %": percent(len(said) / len(graded))}
    cells |= {"The audit agrees, %": ours, "Box overlap agrees, %": plain}
    yield "The audit: grades", {"Data": folder.name} | cells
