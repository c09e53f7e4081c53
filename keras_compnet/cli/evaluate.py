"""`keras-compnet evaluate`."""

import contextlib
import json
from argparse import Namespace

import numpy as np

from keras_compnet import CompNet
from keras_compnet._core.tables import as_csv
from keras_compnet.data import Annotations, from_boxes
from keras_compnet.evaluation import (
    BoxReview,
    DetectionReport,
    detector_baseline,
    evaluate,
    evaluate_detection,
    review_boxes,
)
from keras_compnet.evaluation.report import OUTCOME, Report
from keras_compnet.evaluation.streams import REAL
from keras_compnet.labels.annotations import read_split
from keras_compnet.occlusion.generator import generator_of
from keras_compnet.saving.outputs import Output, claiming

from . import inputs


def run(arguments: Namespace) -> str:
    with claiming(arguments.html) if arguments.html else contextlib.nullcontext() as output:
        return _evaluate(arguments, output)


def _add_real_levels(report: Report, review: BoxReview) -> None:
    """Adds each grade above 0 as a level of real occlusion. The boxes of a frame count as one source."""
    for grade in sorted({row["grade"] for row in review.rows if row["grade"]}):
        outcomes = [
            (frame, label, report.class_names.index(row["predicted"]), row["confidence"])
            for row, (frame, _), label in zip(review.rows, review.places, review.labels, strict=True)
            if row["grade"] == grade and label >= 0
        ]
        if outcomes:
            report.outcomes[f"grade {grade}", REAL] = np.array(outcomes, OUTCOME)


def _detection(model: CompNet, annotations: Annotations, arguments: Namespace) -> DetectionReport:
    """The baseline learns from other frames than it is scored on, so there is none if there are no others."""
    verbose, names, baseline = 0 if arguments.quiet else "auto", model.class_names, {}
    training = arguments.baseline_from and read_split(arguments.baseline_from, None, None, "train", None, names, None)
    if not training and all(frame.split not in ("", "train") for frame in annotations.listed):
        with contextlib.suppress(ValueError):  # It has no such split.
            training = inputs.read_labels(arguments.data, Namespace(**vars(arguments) | {"split": "train"}), names)
    if training:
        options = {"class_names": names, "visible_only": model.visible_only, "skip_broken": arguments.skip_broken}
        boxes = from_boxes(training, image_size=model.image_shape[:2], **options)
        baseline["Baseline"] = detector_baseline(model, boxes, verbose=verbose)
    else:
        print("For a baseline detector, pass the training frames as --baseline-from.")
    frames = annotations.sample(arguments.max_images, arguments.seed)
    return evaluate_detection(model, frames, baseline, skip_broken=arguments.skip_broken, verbose=verbose)


def _evaluate(arguments: Namespace, output: Output | None) -> str:
    source = inputs.locate_data(arguments.data, inputs.split_of(arguments))
    occluders = arguments.occluders and generator_of(arguments.occluders)
    model = inputs.load_compnet(arguments.model)
    if arguments.baseline_from and not model.has_detector:
        raise ValueError(f"--baseline-from is for a model with a detector, and {arguments.model} has none.")
    options = {"image_size": model.image_shape[:2], "keep_aspect": model.settings.keep_aspect}
    annotations = inputs.read_frames(source, arguments, model.class_names)
    skip, names = arguments.skip_broken, model.class_names
    images = inputs.load_data(
        source, annotations, arguments.columns, None, class_names=names, skip_broken=skip, **options
    ).all
    unsplit = annotations and annotations.format != "csv" and not any(frame.split for frame in annotations.listed)
    print(f"Evaluating on {source}" + ", all of it, since it has no splits" * bool(unsplit))
    seed, verbose = arguments.seed, 0 if arguments.quiet else "auto"
    report = evaluate(model, images, occluders=occluders, max_images=arguments.max_images, seed=seed, verbose=verbose)
    review, grades = None, []
    if annotations and any(box.grade >= 0 for frame in annotations.listed for box in frame.boxes):
        frames = annotations.sample(arguments.max_images, seed)
        review = review_boxes(model, frames, use_labels=False, skip_broken=skip, verbose=verbose)
        _add_real_levels(report, review)
        grades = review.by_grade()
    detection = _detection(model, annotations, arguments) if annotations and model.has_detector else None
    if output:
        from .html_report import page

        with output.replacing(arguments.html) as partial:
            text = page(
                f"{arguments.model.name} on {source}", model, report, images, occluders, seed, grades, detection
            )
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        print(f"Saved {arguments.html}")
    if arguments.format == "json":
        more = ({"grades": grades} if review else {}) | ({"detection": vars(detection)} if detection else {})
        return json.dumps(report.to_dict() | more, allow_nan=False)
    if arguments.format == "csv":
        return as_csv(report.to_dict()["rows"] + (detection.rows if detection else [])).rstrip("\n")
    return "\n\n".join(str(one) for one in (report, review, detection) if one)
