"""The audit on graded labels: the mistakes and missing boxes that it finds, and the grades that it fills in."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from steps import Row, backbone_of

from keras_compnet import data, evaluation
from keras_compnet.audit.detections import matches
from keras_compnet.audit.queues import queues_of
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.formats.listed import ListedBox
from keras_compnet.structures import geometry
from quality.protocol import Protocol, percent

PLANTED, REMOVED, MIN_HEIGHT = 0.03, 0.1, 25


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
    shown = queues_of(review, None).shown
    for kind in ("class", "grade", "box"):
        order = np.argsort([-(row[f"{kind}_doubt"] or 0) for row in review.rows])
        wrong = np.array([planted.get(review.places[at]) == kind for at in order])
        cells = {"Planted": wrong.sum(), "Among the most doubted tenth": wrong[: len(wrong) // 10].sum()}
        cells["In its queue"] = sum(planted.get(review.places[one.row]) == kind for one in shown[kind])
        cells["The queue's length"] = len(shown[kind])
        yield "The audit: planted mistakes", {"Data": folder.name, "Mistake": kind} | cells


def agreement(protocol: Protocol, folder: Path, predictions: Path | None) -> Iterator[Row]:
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
    for name, labels in {"People's grades": annotations, "Our hidden share": review}.items() if predictions else ():
        header, [overall, *_] = evaluation.recall_by_occlusion(labels, predictions, verbose=0).table()
        cells = dict(zip(header[1:], overall[1:], strict=True))
        yield "The audit: a detector's recall", {"Data": folder.name, "Levels from": name} | cells


def missing(protocol: Protocol, folder: Path, predictions: Path | None) -> Iterator[Row]:
    """The baseline is the same queue in the order of the detector's scores."""
    annotations, rng = data.read_boxes(folder, split="all"), np.random.default_rng(protocol.seed)
    listed, removed = [], []
    for number, frame in enumerate(annotations):
        gone = (
            ~frame.ignored
            & (geometry.sides(frame.boxes)[:, 1] >= MIN_HEIGHT)
            & (rng.random(len(frame.boxes)) < REMOVED)
        )
        removed += [(number, box) for box in frame.boxes[gone]]
        own = annotations.listed[number]
        listed.append(own._replace(boxes=[box for box, is_gone in zip(own.boxes, gone, strict=True) if not is_gone]))
    with tempfile.TemporaryDirectory() as out:
        options = {"predictions": predictions, "detect": not predictions, "masks": False, "seed": protocol.seed}
        review = evaluation.audit_boxes(
            annotations.of(listed), out, backbone=backbone_of(protocol.backbone), verbose=0, **options
        )
    boxes = [np.array([row[edge] for edge in ("xmin", "ymin", "xmax", "ymax")]) for row in review.missing]
    overlaps = [
        [(at == frame) * geometry.iou(box, truth) for frame, truth in removed]
        for at, box in zip(review.missing_frames, boxes, strict=True)
    ]
    overlaps, shown = np.reshape(overlaps, (len(boxes), len(removed))), len(queues_of(review, None).shown["missing"])

    def average_precision(order: np.ndarray) -> str:
        right = matches(overlaps[order]) >= 0
        return percent((right.cumsum() / np.arange(1, len(right) + 1))[right].sum() / max(len(removed), 1))

    cells = {"Removed": len(removed), "AP": average_precision(np.arange(len(boxes)))}
    cells["AP by the score"] = average_precision(np.argsort([-(row["score"] or 0) for row in review.missing]))
    cells |= {"In the queue": np.sum(matches(overlaps[:shown]) >= 0), "The queue's length": shown}
    yield (
        "The audit: missing boxes",
        {"Data": folder.name, "Detector": predictions.stem if predictions else "ours"} | cells,
    )
