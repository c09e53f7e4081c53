"""`keras-compnet evaluate`."""

import contextlib
import json
from argparse import Namespace

import numpy as np

from keras_compnet.evaluation import BoxReview, evaluate, review_boxes
from keras_compnet.evaluation.report import OUTCOME, Report
from keras_compnet.evaluation.streams import REAL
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


def _evaluate(arguments: Namespace, output: Output | None) -> str:
    source = inputs.locate_data(arguments.data, inputs.split_of(arguments))
    occluders = arguments.occluders and generator_of(arguments.occluders)
    model = inputs.load_compnet(arguments.model)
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
    if output:
        from .html_report import page

        with output.replacing(arguments.html) as partial:
            text = page(f"{arguments.model.name} on {source}", model, report, images, occluders, seed, grades)
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        print(f"Saved {arguments.html}")
    if arguments.format == "json":
        return json.dumps(report.to_dict() | ({"grades": grades} if review else {}), allow_nan=False)
    return report.to_csv().rstrip("\n") if arguments.format == "csv" else f"{report}" + f"\n\n{review}" * bool(review)
