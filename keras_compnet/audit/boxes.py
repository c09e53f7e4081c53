"""The labelled boxes of an audit as rows of arrays, with the held-out judgements that rest on their descriptors."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from keras_compnet._core.types import Config
from keras_compnet.audit import doubts, evidence, grading, judges
from keras_compnet.audit.descriptors import Describer, view_of
from keras_compnet.audit.filling import Blanks
from keras_compnet.audit.passes import Passes
from keras_compnet.labels import tracks
from keras_compnet.labels.annotations import Annotations
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import Frame

_FOLDS, _PCA_SAMPLES = 5, 3000


def check_groups(groups: Sequence[int], annotations: Annotations) -> None:
    if len(set(groups)) < 2:
        raise ValueError(
            f"An audit learns from some frames to judge the others, but {annotations.layout.root} has boxes of one "
            "frame or one track at most. With a trained model, use `review_boxes` or `annotate`."
        )


class JudgedBoxes:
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
            kept["backgrounds"].append(part["backgrounds"])
            kept["beside"].append(start + part["beside"].astype(int))
            sampled = rng.random(len(part["places"])) < _PCA_SAMPLES / passes.count
            kept["pca_sample"].append(part["descriptors"][sampled])
            start += len(part["places"])
        self.arrays = {name: np.concatenate(parts) for name, parts in kept.items()}
        self.places = [(frame, row) for frame, row in self.arrays["places"].tolist()]
        self.listed, groups = [listed[frame].boxes[row] for frame, row in self.places], tracks.groups(listed, 2)
        check_groups([groups[frame][row] for frame, row in self.places], passes.annotations)
        # The folds depend on the labels alone, so a box stays in its half whichever images can be read.
        every = [(at, row) for at, frame in enumerate(listed) for row, box in enumerate(frame.boxes) if not box.ignored]
        index, own = dict(zip(every, range(len(every)), strict=True)), np.array([groups[at][row] for at, row in every])
        rows = [index[place] for place in self.places]
        self.halves, self.folds = (judges.folds_of(own, count)[rows] for count in (2, _FOLDS))
        # Axes from the objects alone would lack the directions in which background differs from them.
        self.reduce = judges.reducer(np.concatenate([self.arrays["pca_sample"], self.arrays["backgrounds"]]))
        self.features = np.concatenate([self.reduce(part) for part in self.descriptors()])

    def object_log_odds(self, others: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Held-out log odds that each box, and each of the features `others`, shows an object and not background."""
        backgrounds, count = self.reduce(self.arrays["backgrounds"]), len(self.features)
        kinds = np.repeat([1, 0, -1], [count, len(backgrounds), len(others)])
        folds = np.r_[self.folds, self.folds[self.arrays["beside"]], folds]
        features = np.concatenate([self.features, backgrounds, others])
        odds = judges.held_out_log_odds(features, kinds == 1, kinds >= 0, folds, 20, balanced=True)
        return odds[kinds == 1], odds[kinds < 0]

    def folds_near(self, frames: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """For boxes of those frames, the fold of the labelled box that each overlaps most."""
        own = defaultdict(list)
        for row, (frame, _) in enumerate(self.places):
            own[frame].append(row)
        # A frame without boxes takes the fold of one near it, which is likely of the same video.
        numbers = np.array(sorted(own))
        nearest = numbers[np.minimum(np.searchsorted(numbers, frames), len(numbers) - 1)]
        rows = [
            own[at][geometry.iou(box, self.arrays["boxes"][own[at]]).argmax()]
            for at, box in zip(nearest, boxes, strict=True)
        ]
        return self.folds[np.array(rows, int)]

    def duplicates(self, is_met: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each box's doubt that it repeats another of its frame, and that box's row. `is_met` is by a detection."""
        found, twins = np.zeros(len(self.places)), np.zeros(len(self.places), int)
        for _, group in itertools.groupby(range(len(self.places)), lambda row: self.places[row][0]):
            rows = np.array(list(group))
            found[rows], own = doubts.duplicate_doubts(
                self.arrays["boxes"][rows], [self.listed[x] for x in rows], is_met[rows]
            )
            twins[rows] = rows[own]
        return found, twins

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

    def grades(self, explained: Sequence[Config], two_grades: bool) -> tuple[np.ndarray, np.ndarray, list[Blanks]]:
        """Each box's probability of being above each grade border, its hidden share, and its reasons for blanks."""
        features = self.features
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
