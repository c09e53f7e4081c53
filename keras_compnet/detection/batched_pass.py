"""Detects in a NumPy frame, through compiled stages."""

import itertools
from collections.abc import Iterator

import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import Tensor
from keras_compnet.detection.dense_head import MAX_SIZE, STRIDES
from keras_compnet.detection.detection_pass import DetectionPass, distinct, padded_side, pyramid_levels
from keras_compnet.detection.detector import DetectionNetwork
from keras_compnet.detection.proposals import Candidates, Plan, propose
from keras_compnet.frames.batched_pass import BatchedFramePass, not_known, with_usual_types
from keras_compnet.frames.inputs import checked_frame
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.explanations import FrameExplanation

# A larger level is searched in overlapping windows, so that the backbone's memory has a limit.
_WINDOW, _OVERLAP = 1280, 2 * STRIDES[-1] * (MAX_SIZE // STRIDES[-1] + 1)


def _spans(length: int) -> Iterator[tuple[slice, float, float]]:
    """Along one side: each window, and the range of centres that it answers for."""
    starts = range(0, max(length - _OVERLAP, 1), _WINDOW - _OVERLAP)
    borders = [-np.inf, *(start + _OVERLAP / 2 for start in starts[1:]), np.inf]
    return zip((slice(start, start + _WINDOW) for start in starts), borders, borders[1:], strict=False)


def candidates(network: DetectionNetwork, frame: np.ndarray) -> Candidates:
    """What the dense heads propose, best first. Duplicates and fragments have a score of zero."""
    assert network.detector is not None
    bounds, plan, found = geometry.bounds(frame), Plan.of(network.detector), []
    for level in range(int(pyramid_levels(geometry.size(bounds)))):
        step = np.float64(2**level)
        size = padded_side(bounds[:1:-1], step).astype(int)
        # The frame's own part is resized alone, so that no padding is blurred into it.
        part = np.maximum(np.rint(bounds[:1:-1] / step), 1).astype(int)
        image = letterbox.pad(letterbox.resize(frame, part) if level else frame, size)
        facts = np.array([[level == 0, geometry.size(bounds) / step]], "float32")
        for (down, top, bottom), (across, left, right) in itertools.product(*map(_spans, size)):
            rows = to_numpy(network.compiled(propose, any_size=True)(image[None, down, across], facts, plan))[0]
            boxes = rows[:, :8] + np.tile([across.start, down.start], 4)
            centres = (boxes[:, 4:6] + boxes[:, 6:]) / 2
            own = ((centres >= (left, top)) & (centres < (right, bottom))).all(axis=1)
            found.append(np.column_stack([boxes * np.tile(bounds[2:] / part[::-1], 4), rows[:, 8], rows[:, 9] * own]))
    return distinct(checks.finite_scores(np.concatenate(found)), bounds)


def _pass_over(network: DetectionNetwork, frame: np.ndarray, batch_size: int) -> DetectionPass:
    assert network.detector is not None
    return DetectionPass(BatchedFramePass(network, frame, None, batch_size), Plan.of(network.detector))


def checked_candidates(network: DetectionNetwork, frame: np.ndarray, limit: int, batch_size: int) -> Candidates:
    """The best few candidates, with their evidence for scores."""
    found = candidates(network, frame)
    found = Candidates(*(part[found.scores > 0][:limit] for part in found))
    return _pass_over(network, frame, batch_size).checked(found)[0] if len(found.scores) else found


def detect(network: DetectionNetwork, frame: Tensor, threshold: float, batch_size: int) -> FrameExplanation:
    """It checks the frame and the threshold, which come from the user."""
    frame, threshold = checked_frame(frame), checks.share("threshold", threshold)
    stages = _pass_over(network, frame, checks.count("batch_size", batch_size))
    found, count = stages.promising(candidates(network, frame), threshold)
    if count:
        found, seen, count = stages.passed(found, threshold)
    if count:
        fields = stages.explained(found, seen, bool(to_numpy(network.box_head.visible_only)))
    else:
        boxes = np.zeros((0, 4))
        fields = not_known(boxes, network.head.num_classes) | {"boxes": boxes, "scores": np.zeros(0, "float32")}
    return FrameExplanation(frame_size=frame.shape[:2], **with_usual_types(fields))
