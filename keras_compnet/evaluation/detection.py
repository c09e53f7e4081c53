"""Scores detectors on labelled frames: average precision, and recall at each level of occlusion."""

import contextlib
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tqdm.auto import tqdm

from keras_compnet._core.tables import as_csv, as_text
from keras_compnet._core.types import AnyPath, Config, DataSource, Verbosity
from keras_compnet._inputs.class_order import composed
from keras_compnet.detection.batched_pass import candidates
from keras_compnet.detection.detector import Detector
from keras_compnet.detection.fitting import fit_detector
from keras_compnet.frames.fitting import Options
from keras_compnet.frames.inputs import MAX_BOXES, checked_frame, in_frame, instance_bank_of
from keras_compnet.labels.annotations import Annotations, read_split, stream
from keras_compnet.models.compnet import CompNet
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import UNGRADED, Frame, grade_of

# From an image to the boxes, the labels and the scores of its detections.
Detect = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]
LEVELS = "clear", "partly", "largely"
_LOWEST_SCORE, _FALSE_IN_A_FRAME = 0.01, 1


@dataclass(frozen=True, repr=False)
class DetectionReport:
    """What `evaluate_detection` returns. It prints as a table.

    Each of the `rows` has a `detector`, its `ap`, `ap50` and `ap75`, and its `recall_clear`, `recall_partly` and
    `recall_largely`. All are shares, or None where there is no object.
    """

    rows: list[Config]
    objects: dict[str, int]  # at each level of occlusion
    estimated: int  # how many of them have their level from the model, since the labels give none

    def __str__(self) -> str:
        header = ["Detector", "AP", "AP50", "AP75", *(f"{name} ({count})" for name, count in self.objects.items())]
        note = f" The model graded {self.estimated} objects that the labels do not." * bool(self.estimated)
        table = as_text(header, [row.values() for row in self.rows])
        return f"{table}\nThe last columns are recall by occlusion, at one false detection of a class in a frame.{note}"

    def __repr__(self) -> str:
        return str(self)

    def to_csv(self) -> str:
        """Write the `rows` as CSV.

        Returns:
            The text.

        >>> evaluate_detection(model, "frames", {"Nothing": lambda image: ([], [], [])}, verbose=0).to_csv()[:16]
        'detector,ap,ap50'
        """
        return as_csv(self.rows)


def detector_baseline(model: CompNet, boxes: DataSource, *, verbose: Verbosity = "auto") -> Detect:
    """Train the detector's dense head on the frames as they are, with no copy-paste and no compositional check.

    Args:
        model: It lends its backbone and its classes, and is not changed.
        boxes: What `data.from_boxes` returned.
        verbose: Whether to show progress.

    Returns:
        A detector for `evaluate_detection`.

    >>> from keras_compnet import data
    >>> baseline = detector_baseline(model, data.from_boxes("frames", class_names=model.class_names), verbose=0)
    >>> evaluate_detection(model, "frames", {"Baseline": baseline}, verbose=0).rows[0]["detector"]
    'Baseline'
    """
    if (bank := instance_bank_of(boxes, model.class_names)) is None:
        raise ValueError(f"`boxes` must be what `data.from_boxes` returned. Received: a {type(boxes).__name__}")
    with model.network.on_one_device() as local:
        network = local.replace(detector=(detector := Detector(1, model.num_classes, model.head.shapes)))
        detector.set_weights(fit_detector(network, bank, Options(OwnPictures, 32, model.seed, verbose), True, False))

    def detect(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = candidates(network, checked_frame(image))
        parts = found.visibles if bank.visible_only else found.wholes, found.labels.astype(int), found.scores
        return parts[0][found.scores > 0], parts[1][found.scores > 0], parts[2][found.scores > 0]

    return detect


def _entry(frame: int, label: int, box: np.ndarray, **others: Any) -> Config:
    bbox = [*map(float, box[:2]), *map(float, geometry.sides(box))]
    return {"image_id": frame, "category_id": int(label), "bbox": bbox, "area": bbox[2] * bbox[3], **others}


def _truth(model: CompNet, index: int, frame: Frame, visible_only: bool) -> list[Config]:
    """COCO entries. A crowd, an ignored box or one of another class is a crowd of every class, so it does not count."""
    numbers = {composed(name): number for number, name in enumerate(model.class_names)}
    labels = np.where(frame.ignored, -1, [numbers.get(composed(name), -1) for name in frame.labels]).astype(int)
    inside, grades = in_frame(frame.boxes, frame.image), frame.grades.copy()
    if (ungraded := (grades == UNGRADED) & (labels >= 0) & inside).any():
        rows = np.flatnonzero(~frame.ignored & inside)[:MAX_BOXES]
        found = model.explain_boxes(frame.image, frame.boxes[rows], labels[rows], visible_only=visible_only)
        grades[rows] = np.where(ungraded[rows], list(map(grade_of, found.occluded_fraction)), grades[rows])
    boxes = geometry.intersection(frame.boxes, geometry.bounds(frame.image))
    return [
        _entry(index, label, boxes[row], iscrowd=int(labels[row] < 0), level=grades[row], estimated=ungraded[row])
        for row in np.flatnonzero(inside)
        for label in (numbers.values() if labels[row] < 0 else [labels[row]])
    ]


def _as_coco(entries: list[Config], frames: list[int], classes: int) -> COCO:
    coco = COCO()
    # pycocotools takes the id 0 for "no match".
    coco.dataset = {"annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)]}
    coco.dataset |= {"images": [{"id": one} for one in frames], "categories": [{"id": x} for x in range(classes)]}
    coco.createIndex()
    return coco


def _scored(truth: list[Config], found: list[Config], frames: list[int], classes: int) -> Config:
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(_as_coco(truth, frames, classes), _as_coco(found, frames, classes), "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl, scorer.params.maxDets = [[0, np.inf]], ["all"], [100]
        scorer.evaluate()
        scorer.accumulate()
    # Its axes are the IoUs from 0.5 to 0.95, the recalls and the classes. A class without objects has -1.
    precision = np.ma.masked_less(scorer.eval["precision"], 0)
    met = np.zeros(len(truth) + 1, bool)
    for label in range(classes):
        if results := [one for one in scorer.evalImgs if one and one["category_id"] == label]:
            columns = [(one["dtScores"], one["dtMatches"][0], one["dtIgnore"][0]) for one in results]
            scores, matches, ignored = np.concatenate(columns, axis=1)
            ranked = matches[ignored == 0][np.argsort(-scores[ignored == 0], kind="stable")].astype(int)
            met[ranked[np.cumsum(ranked == 0) <= _FALSE_IN_A_FRAME * len(frames)]] = True
    row: Config = {"ap": precision.mean(), "ap50": precision[0].mean(), "ap75": precision[5].mean()}
    for level, name in enumerate(LEVELS):
        own = [hit for hit, one in zip(met[1:], truth, strict=True) if not one["iscrowd"] and one["level"] == level]
        row[f"recall_{name}"] = np.mean(own) if own else None
    return {name: None if value is None else float(value) for name, value in row.items()}


def evaluate_detection(
    model: CompNet,
    labels: AnyPath | Annotations,
    others: Mapping[str, Detect] | None = None,
    *,
    skip_broken: bool = False,
    verbose: Verbosity = "auto",
) -> DetectionReport:
    """Measure average precision by pycocotools, and recall at each level of occlusion.

    Args:
        model: Its detector is scored, if it has one. It also grades the occlusion of boxes that have no grade.
        labels: Frames with boxes of the kind that the model learnt from: what `read_boxes` returned, or a path, whose
            test split is read if it has splits. Boxes of other classes, crowds and ignored regions count as neither
            objects nor background.
        others: More detectors by name, such as a `detector_baseline`. Each takes an image, and returns its boxes,
            their labels as the model numbers them, and their scores.
        skip_broken: Warn of an unreadable frame and go on.
        verbose: Whether to show progress.

    Returns:
        A `DetectionReport`. Recall counts an IoU of 0.5, at one false detection of each class in a frame.

    >>> nothing = lambda image: ([], [], [])
    >>> evaluate_detection(model, "frames", {"Nothing": nothing}, verbose=0).rows[0]["ap50"]
    0.0
    """
    if not isinstance(labels, Annotations):
        labels = read_split(labels, None, None, "test", None, model.class_names, None)
    if not {*map(composed, labels.class_names)} & {*map(composed, model.class_names)}:
        raise ValueError(f"The labels have none of the model's classes. Received: {labels.class_names[:20]}")

    def own(image: np.ndarray) -> tuple:
        found = model.detect(image, _LOWEST_SCORE)
        return found.boxes, found.labels, found.scores

    detectors = ({"CompNet": own} if model.has_detector or not others else {}) | dict(others or {})
    truth, frames, found = list[Config](), list[int](), {name: list[Config]() for name in detectors}
    decoded = stream(labels, range(len(labels)), lambda _, frame: frame, skip_broken)
    for index, frame in tqdm(decoded, "Detecting", len(labels), unit=" frames", disable=not verbose):
        if frame is not None:
            frames.append(index)
            for name, detect in detectors.items():
                rows = zip(*detect(frame.image), strict=True)
                found[name] += [_entry(index, label, np.asarray(box), score=float(p)) for box, label, p in rows]
            truth += _truth(model, index, frame, model.visible_only)
    objects = [one for one in truth if not one["iscrowd"]]
    if not objects:
        raise ValueError("No frame that could be read has an object of the model's classes.")
    return DetectionReport(
        [{"detector": name} | _scored(truth, rows, frames, model.num_classes) for name, rows in found.items()],
        {name: sum(int(one["level"]) == level for one in objects) for level, name in enumerate(LEVELS)},
        sum(bool(one["estimated"]) for one in objects),
    )
