"""Measures how much of what any detector misses is hidden."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from keras_compnet._core.types import AnyPath, Verbosity
from keras_compnet.audit import detections
from keras_compnet.audit.auditing import audit_boxes
from keras_compnet.audit.filling import without_placeholders
from keras_compnet.audit.recall import RecallReport, recall_report
from keras_compnet.audit.review import BoxReview
from keras_compnet.labels.annotations import Annotations, read_boxes, stream
from keras_compnet.labels.predictions import read_predictions
from keras_compnet.structures.frames import Frame

# If people have graded this share of the boxes, the rest are not worth the minutes that an audit takes.
_ENOUGH_GRADES = 0.9


def recall_by_occlusion(
    labels: AnyPath | Annotations | BoxReview,
    predictions: AnyPath,
    *,
    threshold: float | None = None,
    skip_broken: bool = False,
    verbose: Verbosity = "auto",
    **options: Any,
) -> RecallReport:
    """Measure a detector's recall for each level of occlusion and each class, with the objects' size held fixed.

    A box's level is people's grade, or else the model's. If more than a tenth of the boxes have no grade, and `labels`
    is no review, this audits them first, which takes minutes.

    Args:
        labels: From `data.read_boxes`, or a path for it; or what `audit_boxes` or `review_boxes` returned.
        predictions: The detector's boxes on those frames: COCO results, YOLO's folder or MOT text. A split or a folder
            of images without any is left out.
        threshold: The lowest score that counts. By default all of the file's boxes do.
        skip_broken: Warn of an unreadable frame and go on.
        verbose: Whether to show progress.
        **options: For `audit_boxes`, such as `backbone`.

    Returns:
        A `RecallReport`. An object is found if a detection of its class has an IoU of 0.5 with it.

    >>> with open("results.json", "w") as file:
    ...     print('[{"image_id": 0, "category_id": 0, "bbox": [4, 4, 20, 20], "score": 0.9}]', file=file)
    >>> recall_by_occlusion("frames", "results.json").levels
    ('clear', 'occluded')
    """
    review = labels if isinstance(labels, BoxReview) else None
    labels = labels.annotations if isinstance(labels, BoxReview) else labels
    annotations = without_placeholders(labels if isinstance(labels, Annotations) else read_boxes(labels, split="all"))
    detector = detections.from_file(annotations, read_predictions(Path(predictions).expanduser()))
    seen = [annotations.listed[number] for number in detector.frames]
    graded = [box.grade in (0, 1, 2) for frame in seen for box in frame.boxes if not box.ignored]
    estimates = review.estimated_grades() if review else {}
    if not review and graded and np.mean(graded) < _ENOUGH_GRADES:
        with tempfile.TemporaryDirectory() as out:
            review = audit_boxes(annotations.of(seen), out, skip_broken=skip_broken, verbose=verbose, **options)
        estimates = {(detector.frames[at], row): grade for (at, row), grade in review.estimated_grades().items()}

    def located(number: int, frame: Frame) -> detections.Located:
        return detections.Located.of(number, frame, detector.detect(number, frame))

    frames = [one for _, one in stream(annotations, detector.frames, located, skip_broken) if one]
    report = recall_report(
        annotations, frames, detections.class_pairs(annotations, frames, detector), estimates, threshold
    )
    if report is None:
        raise ValueError(f"No box of {annotations.layout.root} that the detector has seen has a grade of occlusion.")
    return report
