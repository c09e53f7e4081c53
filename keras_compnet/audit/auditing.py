"""Audits labelled boxes by cross-validation, without a trained model."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath, Backbone, Config, Verbosity
from keras_compnet._inputs.class_order import composed
from keras_compnet.audit import doubts, evidence, folder, grading, judges
from keras_compnet.audit.descriptors import Describer, view_of
from keras_compnet.audit.filling import Blanks, without_placeholders
from keras_compnet.audit.framewise import box_columns, check_box_counts, label_columns, rounded
from keras_compnet.audit.halves import fit_half
from keras_compnet.audit.outlines import Outline
from keras_compnet.audit.passes import Passes, image_digests
from keras_compnet.audit.progress import Progress, fingerprint
from keras_compnet.audit.review import BoxReview
from keras_compnet.audit.review_page import review_page
from keras_compnet.backbones.caching import fingerprint_of
from keras_compnet.backbones.extractor import build_extractor
from keras_compnet.backbones.shrinking import context_size
from keras_compnet.labels import tracks
from keras_compnet.labels.annotations import Annotations, read_boxes
from keras_compnet.labels.formats.csv_columns import EDGES
from keras_compnet.models.builder import build_compnet
from keras_compnet.models.compnet import CompNet
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import GRADE_BORDERS, Frame

_FOLDS, _PCA_SAMPLES = 5, 3000
# Raise this when a step's results change, so that an older run is not resumed.
_VERSION = 2
_WITHOUT_MASKS = dict.fromkeys(("occluded_fraction", "truncated_fraction", "occluded_by"))


def _check_groups(groups: Sequence[int], annotations: Annotations) -> None:
    if len(set(groups)) < 2:
        raise ValueError(
            f"An audit learns from some frames to judge the others, but {annotations.layout.root} has boxes of one "
            "frame or one track at most. With a trained model, use `review_boxes` or `annotate`."
        )


class _Boxes:
    """Every box that can be judged, as rows of arrays. The descriptors stay on disk."""

    def __init__(self, passes: Passes, describer: Describer) -> None:
        self.passes, self.describer, listed = passes, describer, passes.annotations.listed
        kept, start, rng = defaultdict(list), 0, np.random.default_rng(passes.seed)
        for part in passes.described(describer, "1/5 features"):
            for name in ("places", "boxes", "sides", "overlaps"):
                kept[name].append(part[name])
            # The box regressor learns from the misplaced copies and from the labelled boxes that they were made from.
            own = np.unique(of := part["of"].astype(int))
            kept["samples"].append(np.concatenate([part["descriptors"][own], part["misplaced"]]))
            kept["growth"].append(np.concatenate([np.zeros((len(own), 4)), part["growth"].reshape(-1, 4)]))
            kept["of"].append(start + np.r_[own, of])
            sampled = rng.random(len(part["places"])) < _PCA_SAMPLES / passes.count
            kept["pca_sample"].append(part["descriptors"][sampled])
            start += len(part["places"])
        self.arrays = {name: np.concatenate(parts) for name, parts in kept.items()}
        self.places = [(frame, row) for frame, row in self.arrays["places"].tolist()]
        self.listed, groups = [listed[frame].boxes[row] for frame, row in self.places], tracks.groups(listed, 2)
        _check_groups([groups[frame][row] for frame, row in self.places], passes.annotations)
        # The folds depend on the labels alone, so a box stays in its half whichever images can be read.
        every = [(at, row) for at, frame in enumerate(listed) for row, box in enumerate(frame.boxes) if not box.ignored]
        index, own = dict(zip(every, range(len(every)), strict=True)), np.array([groups[at][row] for at, row in every])
        rows = [index[place] for place in self.places]
        self.halves, self.folds = (judges.folds_of(own, count)[rows] for count in (2, _FOLDS))

    def descriptors(self) -> Iterator[np.ndarray]:
        return (part["descriptors"] for part in self.passes.described(self.describer, ""))

    def box_suggestions(self) -> tuple[np.ndarray, np.ndarray]:
        """Each box's doubt, and a box that fits its object better."""
        arrays, boxes, start = self.arrays, self.arrays["boxes"], 0
        fit = judges.BoxFit(arrays["samples"], arrays["growth"], self.folds[arrays["of"]], self.folds.max() + 1)
        misses, first = np.zeros(len(boxes)), boxes.copy()
        for descriptors in self.descriptors():
            rows = slice(start, start := start + len(descriptors))
            misses[rows], growth = fit(descriptors, self.folds[rows])
            first[rows] = geometry.grown(boxes[rows], growth)
        better, still_misses, doubted = first.copy(), misses.copy(), defaultdict(list)
        for row in np.flatnonzero(misses > 0.5).tolist():
            doubted[self.places[row][0]].append(row)

        def predict_fit(frame: Frame, some: list[int]) -> tuple[np.ndarray, np.ndarray]:
            views = [view_of(frame.image, box, self.describer.size) for box in better[some]]
            return fit(self.describer(views), self.folds[some])

        for number, frame in self.passes.frames(doubted):
            # One regression step corrects only a part of the error, and more than two let the box drift.
            some = doubted[number]
            better[some] = geometry.grown(first[some], predict_fit(frame, some)[1])
            still_misses[some] = predict_fit(frame, some)[0]
            # A suggested box may reach no further out of the frame than the labelled box does.
            limits = np.array([geometry.hull(box, geometry.bounds(frame.image)) for box in boxes[some]])
            inside = geometry.intersection(better[some], limits)
            better[some] = np.where(geometry.area(inside)[:, None] > 0, inside, boxes[some])
        return doubts.box_doubt(boxes, first, misses, still_misses), better

    def smoothed(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        return tracks.smoothed(values, self.passes.annotations.listed, self.places)

    def grades(
        self, features: np.ndarray, explained: Sequence[Config], two_grades: bool
    ) -> tuple[np.ndarray, np.ndarray, list[Blanks]]:
        """Each box's probability of being above each grade border, its hidden share, and its reasons for blanks."""
        cues = np.column_stack([np.full(len(features), np.nan), self.arrays["overlaps"][:, 0]])
        sure_masks = np.array([one["sure"] for one in explained] or [False] * len(features))
        if explained:
            shares = self.smoothed([one["measures"]["occluded_fraction"] for one in explained])
            cues = np.column_stack([shares, [one["overlap"] for one in explained]])
        layout = np.hstack([np.sqrt(self.arrays["overlaps"]), np.log(self.arrays["sides"] + 1) / 4])
        targets = np.array([grading.above_borders(box.grade, two_grades) for box in self.listed], float)
        found = judges.grade_probabilities(features, layout - layout.mean(axis=0), cues, targets, self.folds)
        above, cued = np.column_stack([self.smoothed(one) for one in found.T]), judges.cue_log_odds(cues, 0) > 0
        appearance = judges.appearance_log_odds(features, cued, self.folds)
        measured = np.column_stack([cues[:, 0], self.arrays["overlaps"].max(axis=1)])
        above[:, 0], reasons = evidence.for_grades(above[:, 0], targets[:, 0], measured, cued, appearance, sure_masks)
        above, of_grades = np.minimum.accumulate(above, axis=1), reasons.tolist()
        if not explained:
            return above, cues[:, 0], [Blanks(one, evidence.NO_MASKS, evidence.NO_MASKS) for one in of_grades]
        known = np.where(np.isnan(targets[:, 0]) & (reasons == ""), above[:, 0] > 0.5, targets[:, 0])
        others = evidence.for_shares(cues[:, 0], known, sure_masks).tolist(), evidence.for_masks(sure_masks).tolist()
        return above, cues[:, 0], list(map(Blanks, of_grades, *others))


def _review(boxes: _Boxes, explained: Sequence[Config]) -> BoxReview:
    """The review of all boxes. `explained` is empty if the masks were skipped."""
    annotations, features = boxes.passes.annotations, judges.reduced(boxes.arrays["pca_sample"], boxes.descriptors())
    names = sorted({composed(box.label) for box in boxes.listed} - {""})
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers.get(composed(box.label), -1) for box in boxes.listed])
    classes = judges.class_probabilities(features, labels, boxes.folds, len(names))
    two_grades = grading.has_two_grades(annotations)
    above, shares, blanks = boxes.grades(features, explained, two_grades)
    (box_doubts, better), rows = boxes.box_suggestions(), []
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
        row |= {"track_id": listed.track if listed.track >= 0 else None, "split": annotations.listed[frame].split}
        rows.append(row | {"fold": int(boxes.folds[at])})
    outlines = [Outline(*explained[at]["outline"]) if explained else None for at in range(len(rows))]
    return BoxReview(rows, GRADE_BORDERS, annotations, boxes.places, labels, outlines, blanks, detailed=True)


def _explained(boxes: _Boxes, build: Callable[[list[str]], CompNet], visible_only: bool) -> list[Config]:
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
            print(f"{2 + half}/5 learning the masks of half of the boxes")
        sides = {boxes.places[at]: boxes.arrays["sides"][at].min() for at in np.flatnonzero(boxes.halves != half)}

        def fit(sides: dict = sides) -> CompNet:
            progress.forget("masks-*")
            return fit_half(build, passes.annotations, sides, visible_only, passes.seed, passes.verbose)

        models.append(progress.step(f"half-{half}.keras", fit))
    return passes.explained(models, boxes.arrays["places"], boxes.halves)


def audit_boxes(
    annotations: AnyPath | Annotations,
    out: AnyPath,
    *,
    backbone: Backbone = "ResNet50",
    keep_graded: bool = True,
    masks: bool = True,
    doubtful: int = 300,
    visible_only: bool | None = None,
    skip_broken: bool = False,
    seed: int = 0,
    verbose: Verbosity = "auto",
    **options: Any,
) -> BoxReview:
    """Fill in occlusion where there is evidence, and look for mistakes, without a trained model. A stopped run resumes.

    Args:
        annotations: From `data.read_boxes`, or a path for it, of which all splits are then read.
        out: The folder for `boxes.csv`, `review.html` and the copy of the labels, `labels/`. Only files that an
            earlier audit wrote there, and that nobody has changed, are replaced.
        backbone: As for `build_compnet`.
        keep_graded: In the copy, fill in only the boxes that have no grade.
        masks: If false, skip the masks and hidden shares, which take most of the time. Grades are then filled in only
            if people have given enough others to learn from.
        doubtful: The most boxes on the page.
        visible_only, skip_broken: As for `data.from_boxes`.
        seed: Seeds the samples that the models learn from.
        verbose: Whether to show progress.
        **options: `weights`, `input_shape`, `feature_layers` or `preprocessing`, as for `build_compnet`.

    Returns:
        A `BoxReview`, whose `rows` are those of `boxes.csv`.

    >>> review = audit_boxes("frames", "audit", backbone=backbone, verbose=0)
    >>> all(0 <= row["box_doubt"] <= 1 for row in review.rows)
    True
    """
    annotations = annotations if isinstance(annotations, Annotations) else read_boxes(annotations, split="all")
    out, doubtful, seed = Path(out).expanduser(), checks.count("doubtful", doubtful), checks.count("seed", seed, 0)
    check_box_counts(annotations)
    _check_groups([group for frame in tracks.groups(annotations.listed, 2) for group in frame], annotations)
    with folder.opened(annotations, out, folder.LABELS, [folder.TABLE, folder.PAGE]) as target:
        annotations = without_placeholders(annotations)
        images = image_digests(annotations, skip_broken)
        kind = annotations.visible_only if visible_only is None else bool(visible_only)
        extractor = build_extractor(backbone, **options)
        size = tuple(extractor.inputs[0].shape[1:3]) if options.get("input_shape") else context_size(extractor)
        progress = Progress(out, fingerprint(annotations, _VERSION, fingerprint_of(extractor), size, kind, seed))
        passes = Passes(annotations, images, progress, skip_broken, seed, verbose)
        boxes = _Boxes(passes, passes.describer(extractor, size))

        options["input_shape"] = *size, 3

        def build(names: list[str]) -> CompNet:
            return build_compnet(backbone, class_names=names, seed=seed, **options)

        explained = _explained(boxes, build, kind) if masks else []
        if verbose:
            print("5/5 judging and writing")
        review = _review(boxes, explained)
        review.filling = filling = review.filled(keep_graded)
        target.write(filling.edits(), {folder.TABLE: filling.to_csv(), folder.PAGE: review_page(review, doubtful)})
        progress.remove()
    return review
