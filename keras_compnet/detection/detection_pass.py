"""The forward pass from a frame to its detections, for NumPy arrays and for a graph alike."""

import keras
import numpy as np
from keras import ops

from keras_compnet._core.math import class_probabilities
from keras_compnet._core.types import Tensor
from keras_compnet.detection.dense_head import MAX_SIZE, STRIDES
from keras_compnet.detection.detector import DetectionNetwork
from keras_compnet.detection.proposals import MAX_CANDIDATES, Candidates, Plan, heads_of
from keras_compnet.frames.frame_pass import FramePass
from keras_compnet.inference.network import Outputs
from keras_compnet.structures import geometry

# Two candidates of one class are one object if their visible boxes or their whole ones overlap by this much.
_VISIBLE_IOU, _WHOLE_IOU = 0.5, 0.75
# A candidate is a fragment of a better one of its class if this much of its visible box lies in the other's.
_FRAGMENT_SHARE = 0.8
# Two of any classes are one object if their visible boxes overlap by this much. The worse one is a second guess at its
# class, and keeps this share of its score (Soft-NMS), which puts it below the default threshold.
_SAME_PIXELS_IOU, _SECOND_GUESS = 0.7, 0.49
# A candidate is a part of a far larger one if that object is seen over most of it, and scores nearly as well.
_PART_AREA, _PART_SEEN, _PART_SCORE = 0.35, 0.7, 0.8
_SUPPRESSION_ROUNDS, _MIN_SIDE, _MIN_SCORE = 4, 4, 0.12
# These weigh the logs of the class probability and of the share that the class's mixtures explain.
_CLASS_WEIGHT, _EXPLAINED_WEIGHT = 0.2, 0.3


def pyramid_levels(size: Tensor) -> Tensor:
    """How many levels, each half as large as the last, bring an object as large as the frame down to `MAX_SIZE`."""
    xp = geometry.namespace(size)
    return 1 + xp.maximum(xp.ceil(xp.log(size / MAX_SIZE) / np.log(2, dtype="float32")), 0)


def padded_side(side: Tensor, step: Tensor) -> Tensor:
    """The side of the level whose pixels are `step` of the frame's."""
    return STRIDES[-1] * geometry.namespace(side, step).ceil(side / step / STRIDES[-1])


def _unsuppressed(suppresses: Tensor) -> Tensor:
    """Greedy non-maximum suppression in matrix form (Cluster-NMS): one for each row that is kept, and else zero."""
    xp = geometry.namespace(suppresses)
    order = xp.cumsum(1 + 0 * xp.sum(suppresses, axis=0))
    suppresses, kept = suppresses * xp.clip(order[None] - order[:, None], 0, 1), 1 + 0 * order
    for _ in range(_SUPPRESSION_ROUNDS):
        kept = 1 - xp.max(suppresses * kept[:, None], axis=0)
    return kept


def _as_float(condition: Tensor) -> Tensor:
    return condition.astype("float32") if isinstance(condition, np.ndarray) else ops.cast(condition, "float32")


def _rows_of(parts: Tensor, rows: Tensor) -> Tensor:
    return keras.tree.map_structure(lambda part: geometry.namespace(part, rows).take(part, rows, axis=0), parts)


def best_rows(scores: Tensor, least: Tensor, most: int = MAX_CANDIDATES) -> tuple[Tensor, Tensor]:
    """The rows of at least that score, best first, and their number. No stage takes an empty batch, so one stays."""
    xp = geometry.namespace(scores)
    order, count = xp.argsort(-scores), xp.minimum(xp.sum(_as_float(scores >= least)), most)
    count = int(count) if xp is np else ops.cast(count, "int32")
    return order[: xp.maximum(count, 1)], count


def distinct(rows: Tensor, bounds: Tensor) -> Candidates:
    """The candidates of all levels within the frame, best first. A duplicate or a fragment gets a score of zero."""
    xp, found = geometry.namespace(rows), Candidates.of(rows)
    wholes = geometry.intersection(found.wholes, bounds)
    visibles = geometry.intersection(found.visibles, wholes)
    visibles = xp.where(xp.min(geometry.sides(visibles), axis=1, keepdims=True) < 1, wholes, visibles)
    large = xp.min(geometry.sides(wholes), axis=1, keepdims=True) >= xp.minimum(xp.min(bounds[2:]), _MIN_SIDE)
    scores = found.scores * _as_float(large[:, 0])
    found = Candidates(xp.where(large, wholes, bounds), xp.where(large, visibles, bounds), found.labels, scores)
    wholes, visibles, labels, scores = _rows_of(found, best_rows(scores, _MIN_SCORE, 4 * MAX_CANDIDATES)[0])
    inside = geometry.shared_area(visibles[:, None], visibles[None]) / geometry.area(visibles)[None]
    same = _as_float(geometry.iou(visibles[:, None], visibles[None]) > _VISIBLE_IOU)
    same += _as_float(geometry.iou(wholes[:, None], wholes[None]) > _WHOLE_IOU) + _as_float(inside > _FRAGMENT_SHARE)
    same = xp.minimum(same, 1) * _as_float(xp.equal(labels[:, None], labels[None]))
    return Candidates(wholes, visibles, labels, scores * _unsuppressed(same) * _as_float(scores >= _MIN_SCORE))


def _evidence(
    network: DetectionNetwork, scores: Tensor, judged: Tensor, logits: Tensor, hidden: Tensor, plan: Plan
) -> Tensor:
    """The log of the dense head's score, lowered as far as the compositional head doubts that the object is there."""
    known = ops.concatenate([head.known[None] for head in heads_of(network, plan)])
    # A dense head has never seen the classes of another, so only the compositional head can tell those apart.
    kin = ops.matmul(ops.matmul(judged, ops.transpose(known)), known)
    probability, of_its_head = (ops.sum(class_probabilities(logits) * classes, axis=1) for classes in (judged, kin))
    explained = ops.clip(1 - ops.mean(hidden, axis=(1, 2)), 0, 1)
    checked = _CLASS_WEIGHT * ops.log(probability + 1e-2) + _EXPLAINED_WEIGHT * ops.log(explained + 1e-2)
    return ops.log(scores * of_its_head + 1e-9) + ops.minimum(checked, 0.0)


def calibrated(network: DetectionNetwork, evidence: Tensor, judged: Tensor, plan: Plan) -> Tensor:
    curves = ops.matmul(judged, sum(head.known[:, None] * head.calibration[None] for head in heads_of(network, plan)))
    return ops.sigmoid(curves[:, 0] * (evidence - curves[:, 1]))


class DetectionPass:
    """Checks candidates, and explains those that pass. The backbone sees each box once for both."""

    def __init__(self, frame_pass: FramePass, plan: Plan) -> None:
        self.frame_pass, self.plan = frame_pass, plan

    def judged(self, found: Candidates) -> Tensor:
        classes = np.arange(self.frame_pass.network.head.num_classes, dtype="float32")
        return _as_float(geometry.namespace(found.labels).equal(found.labels[:, None], classes))

    def scores(self, found: Candidates, evidence: Tensor) -> Tensor:
        return self.frame_pass.run(calibrated, evidence, self.judged(found), self.plan) * _as_float(found.scores > 0)

    def promising(self, found: Candidates, threshold: float) -> tuple[Candidates, Tensor]:
        """Those that could reach the threshold or own a part that does, and their number. No check raises a score."""
        bounds = self.scores(found, geometry.namespace(found.scores).log(found.scores + 1e-9))
        rows, count = best_rows(bounds, max(_PART_SCORE * threshold, 1e-9))
        return _rows_of(found, rows), count

    def checked(self, found: Candidates) -> tuple[Candidates, Outputs]:
        """The candidates, best first, with their evidence for scores; and what the backbone saw of them."""
        xp, judged = geometry.namespace(found.scores), self.judged(found)
        seen = self.frame_pass.look(found.wholes, judged, False)
        hidden = seen["hidden"] + seen.get("unexplained", 0.0)
        evidence = self.frame_pass.run(_evidence, found.scores, judged, seen["logits"], hidden, self.plan)
        return _rows_of((found._replace(scores=evidence), seen), xp.argsort(-evidence))

    def _parts(self, found: Candidates, scores: Tensor, seen: Outputs) -> Tensor:
        """Which are parts of another, as a fine level of the pyramid finds. An object in front of it is no part."""
        xp, areas = geometry.namespace(scores), geometry.area(found.wholes)
        maps = self.frame_pass.seen_alone(seen, found.wholes)[:, None]
        shares = xp.mean(geometry.resampled(maps, found.wholes[:, None], found.visibles[None], (4, 4)), axis=(2, 3))
        owns = _as_float(shares > _PART_SEEN) * _as_float(areas[None] < _PART_AREA * areas[:, None])
        return xp.max(owns * _as_float(scores[:, None] >= _PART_SCORE * scores[None]), axis=0)

    def passed(self, found: Candidates, threshold: float) -> tuple[Candidates, Outputs, Tensor]:
        """Those that pass the check with their calibrated scores, what the backbone saw of them, and their number."""
        found, seen = self.checked(found)
        scores = self.frame_pass.run(calibrated, found.scores, self.judged(found), self.plan)
        same = _as_float(geometry.iou(found.visibles[:, None], found.visibles[None]) > _SAME_PIXELS_IOU)
        scores = scores * (_SECOND_GUESS + (1 - _SECOND_GUESS) * _unsuppressed(same))
        rows, count = best_rows(scores * (1 - self._parts(found, scores, seen)), max(threshold, 1e-9))
        return *_rows_of((found._replace(scores=scores), seen), rows), count

    def explained(self, found: Candidates, seen: Outputs, visible_only: bool) -> Outputs:
        """The fields of a `FrameExplanation`. Its `boxes` are of the kind that the model learnt from."""
        fields = self.frame_pass(found.wholes, self.judged(found), False, None, seen)
        own = {"boxes": found.visibles if visible_only else found.wholes, "labels": found.labels}
        return fields | own | {"scores": found.scores}
