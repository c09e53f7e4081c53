"""Samples an `InstanceBank`, whose size does not grow with the number of frames."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from keras_compnet.frames.clutter import busiest
from keras_compnet.frames.depth_order import NEIGHBOURS
from keras_compnet.frames.instances import LONGEST_SIDE, InstanceBank, InstanceCrop, LabelledFrame, Pair
from keras_compnet.frames.mask_head import nearness
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import UNGRADED, Frame

_OBJECTS, _MIN_PER_CLASS, _BACKGROUNDS, _KNOWN_PAIRS, _OPEN_PAIRS = 600, 4, 192, 1024, 96
_OVERLAP, _MIN_SIDE, _TRIES = 0.15, 4, 16
# A box that leaves the frame by less than this share was only drawn loosely.
_OVERSHOOT, _MIN_INSIDE = 0.08, 0.05
# Each box that is looked at is compared with all others, so a crowded frame offers only some.
_MAX_PER_FRAME = 128
_EMPTY_SHARE = 0.2


def _beyond(frame: Frame, row: int) -> np.ndarray:
    """The growth of each edge past the frame: from a box that reaches out, or else from the labelled truncation."""
    box, bounds = frame.boxes[row], geometry.bounds(frame.image)
    cut, stated = geometry.cut_sides(box, bounds), geometry.growth(geometry.intersection(box, bounds), box)
    inside = np.maximum(1 - np.broadcast_to(frame.truncation, len(frame.boxes))[row], _MIN_INSIDE)
    return np.where(stated > _OVERSHOOT, stated, np.where(cut, inside ** (-1 / max(cut.sum(), 1)) - 1, 0))


def frame_odds(frames: Sequence[LabelledFrame]) -> np.ndarray:
    """How often to draw each frame: more often if it has a rare class, and seldom if it has no object."""
    classes = [set(frame.labels.tolist()) - {-1} for frame in frames]
    counts = Counter(itertools.chain(*classes))
    odds = np.array([max((counts[label] ** -0.5 for label in own), default=0.0) for own in classes])
    empty = odds == 0
    odds[empty] = min(odds.max(), _EMPTY_SHARE * odds.sum() / max(empty.sum(), 1)) or 1
    return odds / odds.sum()


class InstanceSampler:
    def __init__(self, classes: int, seed: int, visible_only: bool) -> None:
        self.quota, self.visible_only = max(_OBJECTS // classes, _MIN_PER_CLASS), visible_only
        self.rng = np.random.default_rng(seed)
        self.heaps: dict[Hashable, list[tuple]] = defaultdict(list)
        self.arrivals = itertools.count()

    def _offer(self, kind: Hashable, limit: int, source: set, make: Callable, *given: object, rank: int = 0) -> None:
        """Each heap keeps a random few of the lowest `rank`. An item is made only if it gets in."""
        heap, priority = self.heaps[kind], -rank - self.rng.random()
        if (len(heap) < limit or priority > heap[0][0]) and (item := make(*given)) is not None:
            push = heapq.heappush if len(heap) < limit else heapq.heapreplace
            push(heap, (priority, next(self.arrivals), source, item))

    def _rows(self, labels: np.ndarray) -> list[int]:
        rows: list[int] = []
        for label in np.unique(labels[labels >= 0]):
            members = np.flatnonzero(labels == label)
            if len(members) > _MAX_PER_FRAME:
                members = self.rng.choice(members, _MAX_PER_FRAME, replace=False)
            rows += members.tolist()
        return sorted(rows)

    def _background(self, image: np.ndarray, boxes: np.ndarray, near: np.ndarray) -> np.ndarray | None:
        """A piece of the frame that holds little of any box."""
        extent = geometry.bounds(image)[2:]
        size = np.minimum(np.sqrt(geometry.area(near)) * self.rng.uniform(0.7, 1.7, (_TRIES, 1)), extent)
        corners = np.clip(near[:2] + size * self.rng.normal(0, (3, 1.5), (_TRIES, 2)), 0, extent - size)
        windows = np.hstack([corners, corners + size])
        free = windows[geometry.shared_area(windows[:, None], boxes).sum(axis=1) <= 0.02 * geometry.area(windows)]
        if not len(free):
            return None
        best = busiest(image, free)
        return geometry.crop(image, best, np.ceil(np.minimum(geometry.sides(best)[::-1], LONGEST_SIDE)).astype(int))

    def add(self, groups: Sequence[int] | int, frame: Frame, labels: np.ndarray) -> None:
        """`groups` say which boxes are held out together. `labels` are -1 for boxes that are not trained on."""
        sources = np.broadcast_to(groups, len(labels)).tolist()
        image, grades, decoders = frame.image, frame.grades, frame.mask_decoders
        boxes = geometry.intersection(frame.boxes, geometry.bounds(image))
        labels = np.where(geometry.sides(boxes).min(axis=1) < _MIN_SIDE, -1, labels)
        areas, single = np.maximum(geometry.area(boxes), 1), ~frame.ignored & (geometry.area(boxes) > 0)

        def instance(row: int) -> InstanceCrop:
            others = boxes[single]
            near = nearness(boxes[row], others)
            nearest = np.argsort(-near, kind="stable")[: min(NEIGHBOURS, np.count_nonzero(near))]
            facts = labels[row], grades[row], _beyond(frame, row), self.visible_only
            mask = decoders[row]() if row in decoders else None
            return InstanceCrop.of(image, boxes[row], others[nearest], mask, *facts, path=str(frame.path))

        def pair(rows: list[int], known: bool) -> Pair:
            return Pair(boxes[rows], [] if known else list(map(instance, rows)))

        for row in self._rows(labels):
            label, box, source = int(labels[row]), boxes[row], {sources[row]}
            shared = geometry.shared_area(box, boxes) * single
            shared[row] = 0
            overlapped = grades[row] == UNGRADED and shared.max() > _OVERLAP * areas[row]
            # Clear and occluded objects have a heap each, so neither crowds the other out. Those with masks go first.
            kind = label, bool(_beyond(frame, row).any() or grades[row] > 0 or overlapped)
            self._offer(kind, self.quota, source, instance, row, rank=row not in decoders)
            self._offer("background", _BACKGROUNDS, source, self._background, image, boxes, box)
            for other in np.flatnonzero(shared > _OVERLAP * np.minimum(areas[row], areas))[-NEIGHBOURS:]:
                # What lies across an unoccluded object is behind it.
                if grades[row] == 0 and grades[other] > 0:
                    self._offer("known", _KNOWN_PAIRS, {*source, sources[other]}, pair, [row, other], True)
                elif other > row and labels[other] >= 0 and grades[row] == grades[other] <= 0:
                    self._offer("open", _OPEN_PAIRS, {*source, sources[other]}, pair, [row, other], False)

    def bank(self, without: Collection[int], classes: np.ndarray) -> InstanceBank:
        """The bank of the groups that are not in `without`, with each label as its place in `classes`."""

        def kept(kind: Hashable) -> list:
            return [item for _, _, source, item in sorted(self.heaps[kind], reverse=True) if source.isdisjoint(without)]

        objects = [item for kind in itertools.product(classes.tolist(), (False, True)) for item in kept(kind)]
        backgrounds, known, unknown = map(kept, ("background", "known", "open"))
        bank = InstanceBank(objects, backgrounds, known + unknown[: max(0, _OPEN_PAIRS - len(known))])
        return bank.renumbered({label: place for place, label in enumerate(classes.tolist())})
