"""Runs a frame's boxes through compiled stages, a batch at a time, and only those that need each."""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import Tensor
from keras_compnet.inference.explaining import one_hot_or_none
from keras_compnet.inference.frames import FramePass, context_size_of
from keras_compnet.inference.network import Network, Outputs
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.explanations import FrameExplanation


def _rows_of(parts: Tensor, rows: slice | np.ndarray) -> Tensor:
    return keras.tree.map_structure(lambda part: None if part is None else part[rows], parts)


class BatchedFramePass(FramePass):
    def __init__(self, network: Network, frame: np.ndarray, batch_size: int) -> None:
        super().__init__(network, context_size_of(network), frame, geometry.bounds(frame))
        self.batch_size = batch_size

    def crop(self, boxes: Tensor, canvas: Sequence[int], sizes: Tensor = None) -> Tensor:
        """By Pillow itself, since a graph would be compiled for each size of frame on JAX."""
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


def explain_boxes(
    network: Network,
    frame: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray | None,
    visible_only: bool,
    batch_size: int,
) -> FrameExplanation:
    frame_pass, judged = BatchedFramePass(network, frame, batch_size), one_hot_or_none(labels, network.head.num_classes)
    # Without boxes, the whole frame gives the shapes and types of the result.
    found = frame_pass(boxes, judged, visible_only) if len(boxes) else frame_pass(frame_pass.bounds[None], None, False)
    checks.finite_scores(found["probabilities"])
    for name, dtype in {"labels": int, "occluded_by": int, "truncated_fraction": np.float32}.items():
        found[name] = found[name].astype(dtype)
    return FrameExplanation(boxes=boxes, frame_size=frame.shape[:2], **_rows_of(found, slice(len(boxes))))
