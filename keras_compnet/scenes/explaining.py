"""Explains the boxes of a frame: each by itself, and then against the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_compnet._core.devices import to_numpy
from keras_compnet._inputs import framing
from keras_compnet._inputs.batches import Batch, join
from keras_compnet._inputs.image_files import crop_image
from keras_compnet.inference.explanation import Explainer, Seen
from keras_compnet.scenes import claims, geometry, order, outlines, voting
from keras_compnet.scenes.model import UNIT_BOX, SceneModel
from keras_compnet.scenes.result import FrameExplanation

# A visible box grows over an edge that is at least this likely to cut the object.
_LIKELY_CUT = 0.3
# A box is scored again if others cover this share of it, and if this much would be left to score.
_WORTH_RESCORING, _LEAST_LEFT = 0.05, 0.1


class _Look(NamedTuple):
    """What one box shows by itself."""

    seen: Seen
    logits: np.ndarray
    unknown_score: float
    hidden: np.ndarray
    votes: np.ndarray = np.array([np.nan])
    goes_on: np.ndarray = np.zeros(4)
    reach: np.ndarray = np.zeros(4)


def _on_claim_grid(maps: np.ndarray) -> np.ndarray:
    return np.stack([geometry.moved(one, UNIT_BOX, UNIT_BOX, claims.SIZE) for one in maps])


def _row(seen: Seen, index: int) -> Seen:
    return Seen(seen.batch[index : index + 1], [grid[index : index + 1] for grid in seen.features], None)


def _joined(seen: Sequence[Seen]) -> Seen:
    batches, features, _ = zip(*seen, strict=True)
    return Seen(join(batches), list(map(np.concatenate, zip(*features, strict=True))), None)


class FrameExplainer(NamedTuple):
    explainer: Explainer
    scenes: SceneModel | None
    keep_aspect: bool
    threshold: float | None
    batch_size: int

    def _crop(self, frame: np.ndarray, box: np.ndarray) -> Batch:
        """As the loaders cut it."""
        crop, size = crop_image(frame, box.tolist()), self.explainer.frame
        one = Batch((crop if crop.size else crop_image(frame, geometry.whole_pixels(box).tolist()))[None])
        if not self.keep_aspect:
            return one.resized(size)
        return one.resized(framing.fitted_size(one.images.shape[1:], size)).padded(size)

    def _groups(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]

    def _looks(self, frame: np.ndarray, boxes: np.ndarray, given: np.ndarray) -> list[_Look]:
        explainer, plain = self.explainer, self.scenes is None
        found, seen = explainer.at_once(join([self._crop(frame, box) for box in boxes]), given, refine=plain)
        labels = np.where(given < 0, found["logits"].argmax(axis=1), given)
        hidden, framed = _on_claim_grid(found["occlusion"]), []
        if self.scenes is not None:
            reading, votes = self.scenes.read(explainer.stages.extractor, [frame] * len(boxes), boxes, labels)
            # What the best class explains and the given one cannot is something else, in front.
            agrees = (labels == found["logits"].argmax(axis=1)).all()
            best = hidden if agrees else _on_claim_grid(explainer.judge(seen, refine=False)["occlusion"])
            hidden = 1 - (1 - claims.hidden_in_box(reading, best)) * (1 - np.maximum(hidden - best, 0))
            framed = [votes, *reading[1:]]
        rows = zip(found["logits"], found["unknown_score"], hidden, *framed, strict=True)
        seen = seen._replace(features=list(map(to_numpy, seen.features)))
        return [_Look(_row(seen, at), *row) for at, row in enumerate(rows)]

    def _all_looks(self, frame: np.ndarray, boxes: np.ndarray, given: np.ndarray, rows: np.ndarray) -> dict[int, _Look]:
        found = (look for group in self._groups(rows) for look in self._looks(frame, boxes[group], given[group]))
        return dict(zip(rows.tolist(), found, strict=True))

    def _rescored(
        self, looks: Sequence[_Look], covered: np.ndarray, given: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Logits and unknown scores, without the pixels of the objects in front. The features are those of before."""
        logits, unknown = np.array([one.logits for one in looks]), np.array([one.unknown_score for one in looks])
        shares = covered.mean(axis=(1, 2))
        for group in self._groups(np.flatnonzero((shares > _WORTH_RESCORING) & (shares < 1 - _LEAST_LEFT))):
            seen, frame = _joined([looks[row].seen for row in group]), self.explainer.frame
            sizes = np.tile(frame, (len(group), 1)) if seen.batch.sizes is None else seen.batch.sizes
            masks = [framing.pad(framing.resize(*one), frame) for one in zip(covered[group], sizes, strict=True)]
            seen = seen._replace(batch=seen.batch.replace(hidden=np.stack(masks)))
            found = self.explainer.judge(seen, given[group], refine=False)
            # The first score keeps half of its say, since the order or an outline may be wrong.
            logits[group], unknown[group] = (logits[group] + found["logits"]) / 2, found["unknown_score"]
        return voting.with_vote(logits, np.array([one.votes for one in looks])), unknown

    def __call__(self, frame: np.ndarray, boxes: np.ndarray, given: np.ndarray, visible_only: bool) -> FrameExplanation:
        """`given` is each box's class, or -1."""
        if not len(boxes):
            return self._nothing(frame)
        bounds, cut = geometry.bounds(frame), geometry.cut_sides(boxes, frame)
        spans = inside = geometry.intersection(boxes, bounds)
        found = self._all_looks(frame, spans, given, np.arange(len(boxes)))
        goes_on, reach = (np.array([getattr(one, name) for one in found.values()]) for name in ("goes_on", "reach"))
        # Beyond the frame's edge a box is believed if it reaches there, and otherwise estimated.
        stated = geometry.growth(inside, boxes)
        growth = np.where(stated > 0, stated, reach * (goes_on > _LIKELY_CUT) * (cut | visible_only))
        wholes, amodal = geometry.grown(inside, growth), boxes
        if visible_only:
            spans = geometry.intersection(wholes, bounds)
            amodal = np.where(stated > 0, boxes, spans)
            found |= self._all_looks(frame, spans, given, np.flatnonzero((growth * ~cut).any(axis=1)))
        looks, asked = list(found.values()), []
        for look, span, whole, box, label in zip(looks, spans, wholes, boxes, given, strict=True):
            label = look.logits.argmax() if label < 0 else label
            shapes = outlines.PLAIN_SHAPE[None] if self.scenes is None else self.scenes.shapes[label]
            hidden = 1 - (1 - look.hidden) * geometry.moved(np.ones((1, 1)), box, span, claims.SIZE)
            asked.append(claims.claim_of(frame, span, whole, shapes, hidden))
        habits = np.zeros(order.CUES) if self.scenes is None else self.scenes.habits
        hidden, covered, occluders = claims.settled(asked, order.in_front(asked, habits))
        logits, unknown = self._rescored(looks, covered, given)
        shapes = np.array([one.outline for one in asked])
        return FrameExplanation(
            boxes=boxes,
            amodal_boxes=amodal,
            probabilities=special.softmax(logits, axis=1),
            labels=logits.argmax(axis=1),
            occluded_fraction=np.average(hidden, (1, 2), shapes).clip(0, 1),
            truncated_fraction=(1 - geometry.area(spans) / geometry.area(wholes)).clip(0, 1).astype("float32"),
            occluded_by=occluders,
            unknown_score=unknown,
            rejected=unknown > (np.inf if self.threshold is None else self.threshold),
            frame_size=frame.shape[:2],
            _spans=spans,
            _outlines=shapes,
            _hidden=hidden,
        )

    def _nothing(self, frame: np.ndarray) -> FrameExplanation:
        boxes, whole, shares, maps = np.zeros((0, 4)), np.zeros(0, int), np.zeros(0, "float32"), np.zeros((0, 1, 1))
        probabilities = np.zeros((0, self.explainer.stages.head.num_classes), "float32")
        rows = boxes, boxes, probabilities, whole, shares, shares, whole, shares, np.zeros(0, bool)
        return FrameExplanation(*rows, frame.shape[:2], boxes, maps, maps)
