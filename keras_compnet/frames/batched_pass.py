"""Runs a frame's boxes through compiled stages, a batch at a time, and only those that need each."""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import Tensor
from keras_compnet.frames.depth_order import InstanceMasks
from keras_compnet.frames.frame_pass import FramePass, Learnt
from keras_compnet.frames.inputs import checked_boxes, checked_frame, checked_masks, in_frame
from keras_compnet.frames.mask_head import GRID, given_planes
from keras_compnet.frames.network import FrameNetwork
from keras_compnet.frames.plain_masks import SIZE
from keras_compnet.inference.explaining import one_hot_or_none
from keras_compnet.inference.network import Outputs
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.explanations import FrameExplanation

# This keeps a sliver between two outlines that nearly agree from counting as hidden.
_BACKGROUND_FLOOR = 0.05
# The mask head overestimates what is hidden when it has no mask to go by, so a given mask scales that down by this.
_HIDDEN_DISCOUNT = 0.5


def _rows_of(parts: Tensor, rows: slice | np.ndarray) -> Tensor:
    return keras.tree.map_structure(lambda part: None if part is None else part[rows], parts)


class BatchedFramePass(FramePass):
    def __init__(self, network: FrameNetwork, frame: np.ndarray, masks: np.ndarray | None, batch_size: int) -> None:
        super().__init__(network, Learnt.of(network), frame, geometry.bounds(frame))
        self.batch_size, self.masks = batch_size, masks
        if masks is not None:
            self.known, self.union = masks.max(axis=(1, 2), keepdims=True), masks.max(axis=0)

    def given(self, rows: Tensor, contexts: Tensor) -> Tensor:
        if self.masks is None:
            return super().given(rows, contexts)
        own = np.stack([geometry.crop(self.masks[row], box, GRID) for row, box in zip(rows, contexts, strict=True)])
        every = np.stack([geometry.crop(self.union, box, GRID) for box in contexts])
        return given_planes(own, np.maximum(every - own, 0), self.known[rows])

    def completed(self, masks: InstanceMasks, rows: Tensor) -> InstanceMasks:
        if self.masks is None:
            return masks
        pairs = zip(rows, masks.boxes, strict=True)
        seen = np.stack([geometry.crop(self.masks[row], box, masks.amodal.shape[1:]) for row, box in pairs])
        # This is the probability that a pixel which is not seen belongs to the object.
        unseen = _HIDDEN_DISCOUNT * masks.amodal * masks.hidden
        unseen = (1 - seen) * unseen / (unseen + 1 - masks.amodal + _BACKGROUND_FLOOR)
        amodal, hidden = seen + unseen, unseen / np.maximum(seen + unseen, 1e-6)
        return InstanceMasks(masks.boxes, self.kept(amodal, masks.amodal, rows), self.kept(hidden, masks.hidden, rows))

    def kept(self, completed: Tensor, settled: Tensor, rows: Tensor) -> Tensor:
        return settled if self.masks is None else np.where(self.known[rows], completed, settled)

    def crop(self, boxes: Tensor, canvas: Sequence[int], sizes: Tensor = None) -> Tensor:
        """The crops, cut by Pillow, since on JAX a graph would be compiled for each size of frame."""
        sizes = [canvas] * len(boxes) if sizes is None else sizes.astype(int)
        crops = (geometry.crop(self.frame, box, size) for box, size in zip(boxes, sizes, strict=True))
        return np.stack([letterbox.pad(one, canvas) for one in crops])

    def run(self, function: Callable, *rows: Tensor) -> Tensor:
        return keras.tree.map_structure(to_numpy, self.network.compiled(function)(*rows))

    def by_rows(self, function: Callable, *rows: Tensor) -> Tensor:
        starts = range(0, len(keras.tree.flatten(rows)[0]), self.batch_size)
        parts = [function(*_rows_of(rows, slice(start, start + self.batch_size))) for start in starts]
        return keras.tree.map_structure(lambda *pieces: np.concatenate(pieces), *parts)

    def where(self, chosen: Tensor, function: Callable, rows: Sequence[Tensor], otherwise: Outputs) -> Outputs:
        def merged(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            result = old.copy()
            result[chosen] = new
            return result

        if not chosen.any():
            return otherwise
        return keras.tree.map_structure(merged, self.by_rows(function, *_rows_of(rows, chosen)), otherwise)


def with_usual_types(fields: Outputs) -> Outputs:
    checks.finite_scores(fields["probabilities"])
    types = {"labels": int, "occluded_by": int, "truncated_fraction": np.float32}
    return fields | {name: fields[name].astype(dtype) for name, dtype in types.items()}


def not_known(boxes: np.ndarray, classes: int) -> Outputs:
    """The fields of a `FrameExplanation` for boxes without pixels."""
    count = len(boxes)
    fields = {name: np.full(count, -1) for name in ("labels", "occluded_by")} | {"rejected": np.ones(count, bool)}
    for name in ("occluded_fraction", "truncated_fraction", "unknown_score"):
        fields[name] = np.full(count, np.nan, "float32")
    for name, shape in {"probabilities": (classes,), "amodal_maps": SIZE, "hidden_maps": SIZE}.items():
        fields[name] = np.zeros((count, *shape), "float32")
    return fields | {"amodal_boxes": boxes.copy(), "mask_boxes": np.zeros((count, 4))}


def explain_boxes(
    network: FrameNetwork,
    frame: Tensor,
    boxes: Tensor,
    labels: np.ndarray | None,
    masks: Tensor,
    visible_only: bool,
    batch_size: int,
) -> FrameExplanation:
    """The explanation of a frame's boxes. It checks the frame, the boxes and the masks, which come from the user."""
    frame, batch_size = checked_frame(frame), checks.count("batch_size", batch_size)
    detections = boxes if hasattr(boxes, "xyxy") else None
    boxes = checked_boxes(boxes, frame)
    if labels is not None and len(labels) != len(boxes):
        raise ValueError(f"`labels` must hold a class for each of {len(boxes)} boxes. Received: {len(labels)} labels")
    masks = checked_masks(getattr(detections, "mask", None) if masks is None else masks, boxes, frame)
    every = not_known(boxes, network.head.num_classes)
    if len(rows := np.flatnonzero(in_frame(boxes, frame))):
        judged = one_hot_or_none(None if labels is None else labels[rows], network.head.num_classes)
        found = BatchedFramePass(network, frame, masks, batch_size)(boxes[rows], judged, visible_only, rows)
        found["occluded_by"] = np.append(rows, -1)[with_usual_types(found)["occluded_by"]]
        for name, part in found.items():
            every[name][rows] = part
    return FrameExplanation(boxes=boxes, frame_size=frame.shape[:2], given_masks=masks, detections=detections, **every)
