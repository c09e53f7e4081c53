"""Audits labelled boxes by cross-validation, without a trained model."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.tables import as_csv
from keras_compnet._core.types import AnyPath, Backbone, Verbosity
from keras_compnet.audit import detections, folder, proposing
from keras_compnet.audit.boxes import JudgedBoxes, check_groups
from keras_compnet.audit.filling import without_placeholders
from keras_compnet.audit.framewise import check_box_counts
from keras_compnet.audit.halves import fit_half
from keras_compnet.audit.handover import write_handover
from keras_compnet.audit.page.building import review_page
from keras_compnet.audit.passes import Passes, image_digests
from keras_compnet.audit.progress import Progress, fingerprint
from keras_compnet.audit.queues import MAX_BOXES, queues_of
from keras_compnet.audit.recall import recall_report
from keras_compnet.audit.recall_page import recall_page
from keras_compnet.audit.review import BoxReview
from keras_compnet.audit.verdicts import MISSING_COLUMNS, review_of
from keras_compnet.backbones.caching import fingerprint_of
from keras_compnet.backbones.extractor import build_extractor
from keras_compnet.backbones.shrinking import context_size
from keras_compnet.labels import tracks
from keras_compnet.labels.annotations import Annotations, read_boxes
from keras_compnet.labels.predictions import read_predictions
from keras_compnet.models.builder import build_compnet
from keras_compnet.models.compnet import CompNet

# Raise this when a step's results change, so that an older run is not resumed.
_VERSION = 3
_OWN_THRESHOLD = 0.5


def _half_models(
    boxes: JudgedBoxes, build: Callable[[list[str]], CompNet], visible_only: bool, detect: bool
) -> list[CompNet]:
    passes, progress, models = boxes.passes, boxes.passes.progress, []
    read = {frame: passes.images[frame] for frame, _ in boxes.places}
    if progress.have_changed(read):
        warnings.warn(
            f"Some images have changed since {progress.root} was made. Learning the masks again.", stacklevel=1
        )
        progress.forget("half-*")
    progress.remember(read)
    for half in (0, 1):
        if passes.verbose:
            print(f"{2 + half}/5 learning from half of the boxes")
        sides = {boxes.places[at]: boxes.arrays["sides"][at].min() for at in np.flatnonzero(boxes.halves != half)}

        def fit(sides: dict = sides) -> CompNet:
            progress.forget("masks-*")
            progress.forget("detections-*")
            return fit_half(build, passes.annotations, sides, visible_only, passes.seed, passes.verbose)

        models.append(progress.step(f"half-{half}{'-detector' * detect}.keras", fit))
    return models


def _write(review: BoxReview, target: folder.AuditFolder, doubtful: int | None, has_searched: bool) -> None:
    assert review.filling
    review.shown = str(queues := queues_of(review, doubtful))
    texts = {folder.TABLE: review.filling.to_csv(), folder.PAGE: review_page(review, queues, target.path)}
    if has_searched:
        texts[folder.MISSING] = as_csv(review.missing, quote_text=True, columns=MISSING_COLUMNS)
    if review.recall:
        texts[folder.RECALL] = recall_page(review.recall)
    target.write(review.filling.edits(), texts, functools.partial(write_handover, review, queues))


def audit_boxes(
    annotations: AnyPath | Annotations,
    out: AnyPath,
    *,
    backbone: Backbone = "ResNet50",
    predictions: AnyPath | None = None,
    detect: bool = False,
    threshold: float | None = None,
    keep_graded: bool = True,
    masks: bool = True,
    doubtful: int | None = None,
    visible_only: bool | None = None,
    skip_broken: bool = False,
    seed: int = 0,
    verbose: Verbosity = "auto",
    **options: Any,
) -> BoxReview:
    """Fill in occlusion where there is evidence, and look for mistakes, without a trained model. A stopped run resumes.

    Args:
        annotations: From `data.read_boxes`, or a path for it, of which all splits are then read.
        out: The folder for `boxes.csv`, `review.html`, the copy of the labels and the rest. Only files that an
            earlier audit wrote there, and that nobody has changed, are replaced.
        backbone: As for `build_compnet`.
        predictions: A detector's boxes on these frames: COCO results, YOLO's folder or MOT text. With them the audit
            looks for missing boxes, and measures the detector's recall.
        detect: Do so with a detector of our own, which is trained on each half of the labels for the other half.
        threshold: The lowest score that counts towards the recall. By default it is 0.5 for our own detector, and all
            `predictions` count.
        keep_graded: In the copy, fill in only the boxes that have no grade.
        masks: If false, skip the masks and hidden shares, which take most of the time. Grades are then filled in only
            if people have given enough others to learn from.
        doubtful: The number of boxes on the page, up to 10,000. By default it follows the estimated number of errors.
        visible_only, skip_broken: As for `data.from_boxes`.
        seed: Seeds the samples that the models learn from.
        verbose: Whether to show progress.
        **options: `weights`, `input_shape`, `feature_layers` or `preprocessing`, as for `build_compnet`.

    Returns:
        A `BoxReview`, whose `rows` are those of `boxes.csv`, and whose `missing` are those of `missing.csv`.

    >>> review = audit_boxes("frames", "audit", backbone=backbone, verbose=0)
    >>> all(0 <= row["box_doubt"] <= 1 for row in review.rows)
    True
    """
    given = annotations if isinstance(annotations, Annotations) else read_boxes(annotations, split="all")
    out, seed = Path(out).expanduser(), checks.count("seed", seed, 0)
    if doubtful is not None and checks.count("doubtful", doubtful) > MAX_BOXES:
        raise ValueError(f"The page holds at most {MAX_BOXES} boxes. Received: doubtful={doubtful}")
    if predictions is not None and detect:
        raise ValueError("Pass either `predictions` or `detect`, since the audit weighs one detector.")
    if threshold is not None and predictions is None and not detect:
        raise ValueError("`threshold` and --threshold are a detector's score, so they need predictions or detect.")
    check_box_counts(given)
    check_groups([group for frame in tracks.groups(given.listed, 2) for group in frame], given)
    unlisted, annotations = tracks.unlisted_frames(given.listed, given.format), without_placeholders(given)
    every = annotations.of([*annotations.listed, *unlisted])
    detector = (
        None if predictions is None else detections.from_file(every, read_predictions(Path(predictions).expanduser()))
    )
    with folder.opened(given, out, folder.LABELS, folder.OTHERS) as target:
        images = image_digests(annotations, skip_broken)
        kind = annotations.visible_only if visible_only is None else bool(visible_only)
        extractor = build_extractor(backbone, **options)
        size = tuple(extractor.inputs[0].shape[1:3]) if options.get("input_shape") else context_size(extractor)
        progress = Progress(out, fingerprint(annotations, _VERSION, fingerprint_of(extractor), size, kind, seed))
        passes = Passes(annotations, images, progress, skip_broken, seed, verbose)
        boxes = JudgedBoxes(passes, passes.describer(extractor, size))

        options["input_shape"] = *size, 3

        def build(names: list[str]) -> CompNet:
            return build_compnet(backbone, class_names=names, seed=seed, detector=bool(detect), **options)

        models = _half_models(boxes, build, kind, bool(detect)) if masks or detect else []
        explained = passes.explained(models, boxes.arrays["places"], boxes.halves) if masks else []
        if verbose:
            print("5/5 judging and writing")
        if detect:
            detector = passes.detector(every, models, boxes.places, boxes.halves)
            threshold = _OWN_THRESHOLD if threshold is None else threshold
        frames, gaps = proposing.locate(passes, every, (frame for frame, _ in boxes.places), detector)
        describe = functools.partial(passes.features_of, every, boxes.describer, boxes.reduce)
        review = review_of(every, boxes, proposing.Candidates(every, frames, gaps, describe), explained)
        if detector:
            pairs = detections.class_pairs(every, frames, detector)
            review.recall = recall_report(every, frames, pairs, review.estimated_grades(), threshold)
        review.filling = review.filled(keep_graded)
        # The page and the copy with doubts show each grade as the file has it, even if that is only a tool's default.
        review.annotations = given.of([*given.listed, *unlisted])
        _write(review, target, doubtful, bool(detector or gaps))
        progress.remove()
    return review
