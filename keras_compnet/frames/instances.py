"""What is kept of the training frames: some objects with their surroundings, background, and overlapping pairs."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_compnet.structures import geometry
from keras_compnet.structures.frames import Frame

LONGEST_SIDE = 160
_MARGIN = 0.35


class InstanceCrop(NamedTuple):
    pixels: np.ndarray
    box: np.ndarray  # in `pixels`, as are the `neighbours` and the `mask`
    label: int
    grade: int
    beyond: np.ndarray  # how far the object goes on past the frame, as growth of each edge. NaN if that is not known
    visible_only: bool
    neighbours: np.ndarray
    mask: np.ndarray | None  # the labels' visible mask
    path: str = ""  # of its frame

    @property
    def truncated(self) -> bool:
        return bool(self.beyond.any())

    @classmethod
    def of(
        cls,
        frame: np.ndarray,
        box: np.ndarray,
        others: np.ndarray,
        mask: np.ndarray | None,
        *facts: object,
        path: str = "",
    ) -> "InstanceCrop":
        """A crop that is never enlarged, so that what is pasted on it is as blurred. `facts` are the next fields."""
        window = geometry.whole_pixels(geometry.intersection(geometry.grown(box, _MARGIN), geometry.bounds(frame)))
        scale = min(1, LONGEST_SIDE / geometry.sides(box).max())
        size = np.maximum(np.rint(scale * geometry.sides(window)), 1).astype(int)
        boxes = (np.vstack([box, others]) - np.tile(window[:2], 2)) * np.tile(size / geometry.sides(window), 2)
        mask = None if mask is None else geometry.crop(mask, window, size[::-1]) > 0.5
        known = mask if mask is not None and mask.any() else None
        return cls._make([geometry.crop(frame, window, size[::-1]), boxes[0], *facts, boxes[1:], known, path])


class Pair(NamedTuple):
    """Two boxes that overlap."""

    boxes: np.ndarray
    crops: list[InstanceCrop]  # empty if the first is known to be in front


class LabelledFrame(NamedTuple):
    """A training frame for the detector. It stays on disk, so it costs a model without one nothing."""

    load: Callable[[], Frame]
    path: str  # empty if it has no object, and has not been opened yet
    labels: np.ndarray  # -1 for a box that is not trained on
    sizes: np.ndarray  # the root of each box's area
    size: float  # that of the frame's
    visible_only: bool


class InstanceBank(NamedTuple):
    objects: list[InstanceCrop]
    backgrounds: list[np.ndarray]
    pairs: list[Pair]
    frames: Sequence[LabelledFrame] = ()

    @property
    def labels(self) -> np.ndarray:
        return np.array([one.label for one in self.objects], int)

    @property
    def visible_only(self) -> bool:
        """Whether most of its boxes hold only the visible part of their object."""
        return bool(np.mean([one.visible_only for one in self.objects]) > 0.5)

    def renumbered(self, numbers: Mapping[int, int]) -> "InstanceBank":
        """The bank with each label replaced by its entry in `numbers`, and without the classes that have none."""

        def changed(crops: list[InstanceCrop]) -> list[InstanceCrop]:
            return [one._replace(label=int(numbers[one.label])) for one in crops if one.label in numbers]

        whole = [pair for pair in self.pairs if all(one.label in numbers for one in pair.crops)]
        pairs = [Pair(boxes, changed(crops)) for boxes, crops in whole]
        frames = [
            one._replace(labels=np.array([numbers.get(label, -1) for label in one.labels.tolist()], int))
            for one in self.frames
        ]
        return InstanceBank(changed(self.objects), self.backgrounds, pairs, frames)
