"""`keras-compnet predict`, on a video, frames or photos, with the model's detections or those of another detector."""

import contextlib
import dataclasses
from argparse import Namespace
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from keras_compnet import CompNet
from keras_compnet.audit.framewise import Explained, explain_frame, rounded
from keras_compnet.labels.formats.csv_columns import EDGES
from keras_compnet.labels.predictions import Predictions, read_predictions, unlabelled_frame
from keras_compnet.structures.frames import UNTRACKED
from keras_compnet.video.smoothing import smoothed

from . import preflight
from .clips import Picture, Source, source_of
from .outputs import Pictures
from .predict_boxes import frame_rows

_THRESHOLD = 0.5
_MEASURES = "label confidence occluded_fraction truncated_fraction occluded_by unknown_score rejected".split()


class Found(NamedTuple):
    picture: Picture
    one: Explained
    scores: Sequence[float | None]  # for each box of the frame
    tracks: np.ndarray  # for each box that was explained


class Detecting:
    """The files are matched and checked when it is made, so that a mistake is reported before the model loads."""

    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        self.predictions: Predictions | None = arguments.predictions and read_predictions(arguments.predictions)
        if arguments.visible_only is not None and not self.predictions:
            raise ValueError("--visible-only goes with labels or --predictions. The model detects whole boxes.")
        self.visible_only = bool(self.predictions) and arguments.visible_only is not False
        self.source: Source = source_of(arguments, self.predictions)
        self.tracker = None
        if self.source.rate and not (self.predictions and self.predictions.tracked):
            from keras_compnet.video.tracking import Tracker

            self.tracker = Tracker(self.source.rate)

    @property
    def columns(self) -> list[str]:
        return [
            *("path", "frame", "time", "track_id", "id", *EDGES, "score"),
            *["detector_class"] * bool(self.predictions),
            *_MEASURES,
            *[f"amodal_{edge}" for edge in EDGES] * self.visible_only,
            "probabilities",
            *["overlay"] * bool(self.arguments.overlays),
            *["mask"] * bool(self.arguments.masks),
        ]

    def _detected(self, model: CompNet, picture: Picture) -> tuple[Explained, list[float | None]]:
        threshold = self.arguments.threshold
        found = model.detect(picture.image, threshold=_THRESHOLD if threshold is None else threshold)
        names, untracked = [model.class_names[label] for label in found.labels], np.full(len(found), UNTRACKED)
        frame = unlabelled_frame(picture.path, picture.image, found.amodal_boxes.astype(float), names, untracked)
        one = Explained(picture.number, frame, np.arange(len(found)), found.labels, found, False)
        assert found.scores is not None
        return one, list(map(rounded, found.scores))

    def _given(self, model: CompNet, picture: Picture) -> tuple[Explained, list[float | None]]:
        assert self.predictions
        lowest, boxes = self.arguments.threshold, self.source.given.get(picture.number, ())
        boxes = [box for box in boxes if lowest is None or box.score is None or box.score >= lowest]
        frame = self.predictions.placed(boxes, picture.path, picture.image)
        return explain_frame(model, picture.number, frame, False, self.visible_only), [box.score for box in boxes]

    def _found(self, model: CompNet) -> Iterator[Found]:
        pictures, length, quiet = self.source.pictures, self.source.length, self.arguments.quiet
        with tqdm(pictures, "Predicting", length, unit=" frames", delay=2, disable=quiet) as progress:
            for picture in progress:
                one, scores = self._given(model, picture) if self.predictions else self._detected(model, picture)
                if self.tracker and picture.time is not None:
                    yield Found(picture, one, scores, self.tracker.update(one.found.amodal_boxes, picture.time))
                else:
                    yield Found(picture, one, scores, one.frame.track_ids[one.places])

    def rows(self, model: CompNet, pictures: Pictures, overlay: Path | None) -> Generator[dict, None, None]:
        """A row for each box. The video `overlay` is complete once they have all been taken."""
        if not self.predictions and not model.has_detector:
            raise ValueError(
                f"{self.arguments.model} has no detector. Train one with `keras-compnet train --detector`, or pass "
                "another detector's boxes as --predictions."
            )
        in_video = preflight.video_of(self.arguments)
        with contextlib.ExitStack() as stack:
            if overlay and self.source.rate:
                from keras_compnet.video.files import writing

                add_to_video = stack.enter_context(writing(overlay, self.source.rate))
            found = self._found(model)
            as_found = ((frame, frame.one.found.occluded_fraction) for frame in found)
            for (picture, one, scores, tracks), shares in smoothed(found, _measured) if self.source.rate else as_found:
                one = one._replace(found=dataclasses.replace(one.found, occluded_fraction=shares))
                one.frame.track_ids[one.places] = tracks
                prefix = f"{picture.number:06d}-" if in_video else ""
                when = {"frame": picture.number, "time": None if picture.time is None else round(picture.time, 4)}
                for place, row in frame_rows(model, one, self.arguments, pictures, prefix=prefix):
                    track = int(one.frame.track_ids[place])
                    row |= {"track_id": None if track == UNTRACKED else track, "score": scores[place]}
                    yield row | when | {"detector_class": one.frame.labels[place] or None}
                if overlay:
                    add_to_video(picture.time or 0, _overlay(model, one, tracks))


def _measured(frame: Found) -> tuple[np.ndarray, np.ndarray]:
    return frame.tracks, frame.one.found.occluded_fraction


def _overlay(model: CompNet, one: Explained, tracks: np.ndarray) -> np.ndarray:
    from keras_compnet.video.overlay import drawn

    captions = [
        f"#{track} " * (track != UNTRACKED) + f"{model.class_names[label][:30]}, {share:.0%} hidden"
        for track, label, share in zip(tracks.tolist(), one.found.labels, one.found.occluded_fraction, strict=True)
    ]
    return drawn(one.frame.image, one.found, tracks.tolist(), captions)
