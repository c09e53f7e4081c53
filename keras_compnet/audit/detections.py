"""A detector's boxes beside the labelled ones: which meet, and which of its classes stand for which of theirs."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.listing import SUFFIXES, visible_children
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.classes import numbered_classes
from keras_compnet.labels.formats.values import natural_key
from keras_compnet.labels.predictions import Predictions
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import Frame

# A detection finds a labelled box at the first IoU. At the second it is likely of that object, but boxes it otherwise.
MATCH_IOU, LOOSE_IOU, MAX_IN_A_FRAME = 0.5, 0.3, 3000


class Detections(NamedTuple):
    """Those of one frame, best first."""

    boxes: np.ndarray  # in the pixels of the upright image
    classes: np.ndarray  # as the detector calls them
    scores: np.ndarray

    @classmethod
    def of(cls, boxes: Sequence | np.ndarray, classes: Sequence[str], scores: Sequence[float]) -> "Detections":
        found = cls(np.array(boxes, float).reshape(-1, 4), np.array(classes, str), np.array(scores, float))
        order = np.argsort(-found.scores, kind="stable")
        return found.take(order[geometry.area(found.boxes[order]) > 0][:MAX_IN_A_FRAME])

    def take(self, rows: np.ndarray) -> "Detections":
        return Detections(*(part[rows] for part in self))


class Detector(NamedTuple):
    frames: Sequence[int]  # the numbers of the frames that it has seen
    detect: Callable[[int, Frame], Detections]
    names: Callable[[int], Mapping[str, str]]  # for a frame, what its classes mean if it learnt from these labels


class Located(NamedTuple):
    """A frame's boxes and detections, without its image."""

    number: int
    bounds: np.ndarray  # the box of the whole frame
    boxes: np.ndarray
    ignored: np.ndarray
    found: Detections | None  # None if the detector has not seen the frame

    @classmethod
    def of(cls, number: int, frame: Frame, found: Detections | None) -> "Located":
        return cls(number, geometry.bounds(frame.image), frame.boxes, frame.ignored, found)

    def overlaps(self, boxes: np.ndarray) -> np.ndarray:
        """The IoU of each of `boxes` with each labelled object. Tools differ on what lies outside the frame."""
        ours, theirs = (geometry.intersection(one, self.bounds) for one in (boxes, self.boxes))
        return geometry.iou(ours[:, None], theirs) * ~self.ignored

    def ignored_share(self, boxes: np.ndarray) -> np.ndarray:
        shared = geometry.shared_area(boxes[:, None], self.boxes[self.ignored]).sum(axis=1)
        return np.minimum(shared / geometry.area(boxes), 1)


def matches(overlaps: np.ndarray, least: float = MATCH_IOU) -> np.ndarray:
    """For each detection, best first, the labelled box that it is the first to meet, or -1."""
    found, free = np.full(len(overlaps), -1), np.ones(overlaps.shape[1])
    for row in np.flatnonzero(overlaps.max(axis=1, initial=0) >= least):
        if (left := overlaps[row] * free).max() >= least:
            found[row], free[left.argmax()] = left.argmax(), 0
    return found


def _images_beside(paths: Iterable[Path]) -> list[Path]:
    """All images in the folders of `paths`, since a detector has also seen those that have no labels."""
    every = (file for folder in {path.parent for path in paths} for file in visible_children(folder))
    return sorted((file for file in every if file.suffix.lower() in SUFFIXES), key=lambda one: natural_key(str(one)))


def from_file(annotations: Annotations, predictions: Predictions) -> Detector:
    """A split or a folder without a single detection counts as not seen, since people often predict only one."""
    listed, paths = annotations.listed, {}
    for number, frame in enumerate(listed):
        with contextlib.suppress(ValueError, OSError):  # A missing image is reported when its frame is loaded.
            paths[number] = annotations.image_of(frame)
    if predictions.format == annotations.format == "coco":
        given = predictions.of_images([*paths.values()], [listed[number].image_id for number in paths])
        boxes = dict(zip(paths, given, strict=True))
    else:
        if predictions.format == "mot" and len(folders := sorted({path.parent for path in paths.values()})) > 1:
            raise ValueError(f"{predictions.path} is of one clip, but the labels have {folders[0]} and {folders[1]}.")
        images = _images_beside(paths.values())
        by_image = dict(zip(images, predictions.of_images(images), strict=True))
        boxes = {number: by_image.get(path, ()) for number, path in paths.items()}
    seen = {(listed[number].split, paths[number].parent) for number in paths if boxes[number]}
    if not seen:
        raise ValueError(f"{predictions.path} has no boxes for any frame of {annotations.layout.root}.")
    names = {file: numbered_classes(annotations, file) for file in {frame.source for frame in listed}}

    def detect(number: int, frame: Frame) -> Detections:
        placed = predictions.placed(own := boxes[number], frame.path, frame.image)
        return Detections.of(placed.boxes, placed.labels, [1 if one.score is None else one.score for one in own])

    frames = [number for number, path in paths.items() if (listed[number].split, path.parent) in seen]
    return Detector(frames, detect, lambda number: names[listed[number].source])


def _pairs(annotations: Annotations, frames: Iterable[Located]) -> Iterator[tuple[int, str, str]]:
    """For each detection that meets a labelled box: the frame, the detector's class and the label."""
    for one in frames:
        if one.found is not None:
            for theirs, row in zip(one.found.classes.tolist(), matches(one.overlaps(one.found.boxes)), strict=True):
                if row >= 0:
                    yield one.number, theirs, composed(annotations.listed[one.number].boxes[row].label)


def class_pairs(annotations: Annotations, frames: Sequence[Located], detector: Detector) -> set[tuple[str, str]]:
    """Which of the detector's classes stand for which labels.

    The labels' own numbering holds if most boxes that meet bear it out. Otherwise each of the detector's classes stands
    for the label that it meets most often, and for those that meet it most often and that no other stands for.
    """
    met = list(_pairs(annotations, frames))
    agreeing = sum(composed(detector.names(number).get(theirs, "")) == label for number, theirs, label in met)
    if 2 * agreeing > len(met):
        names = {id(own): own for own in map(detector.names, detector.frames)}.values()
        return {(theirs, composed(label)) for own in names for theirs, label in own.items()}
    labels, classes = defaultdict[str, Counter](Counter), defaultdict[str, Counter](Counter)
    for _, theirs, label in met:
        labels[theirs][label] += 1
        classes[label][theirs] += 1
    usual = {theirs: own.most_common(1)[0][0] for theirs, own in labels.items()}
    return {
        *usual.items(),
        *((x.most_common(1)[0][0], label) for label, x in classes.items() if label not in usual.values()),
    }
