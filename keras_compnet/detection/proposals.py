"""From one level of the image pyramid to the dense heads' candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.devices import shape_errors, to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.backbones.caching import features_of, run_extractor
from keras_compnet.backbones.stages import with_stages, with_stages_at_any_size
from keras_compnet.detection.dense_head import MAX_SIZE, STRIDES, DenseHead, resized
from keras_compnet.detection.detector import DetectionNetwork, Detector
from keras_compnet.structures import geometry, letterbox

# Each head offers this many candidates in each image, and a frame has at most this many detections.
MAX_CANDIDATES = 128
# Below this size an object is left to the finer level, if there is one. Above the other it is left to the coarser.
_SMALLEST, _LARGEST = 0.33 * MAX_SIZE, 1.1 * MAX_SIZE
_VOTING_IOU, _PRECISION_POWER = 0.42, 3
# A size that is unusual for its class lowers a score by up to 28%, and by less if the class comes in many sizes.
_SIZE_VARIANCE, _SIZE_FLOOR, _SIZE_WEIGHT = 0.05, 0.45, 0.42


class Plan(NamedTuple):
    """The detector's state that decides the graph's shape, and so is read before it is traced."""

    heads: tuple[int, ...]
    tiled: bool

    @classmethod
    def of(cls, detector: Detector) -> "Plan":
        return cls(detector.used, bool(to_numpy(detector.tiled)))


class Candidates(NamedTuple):
    wholes: Tensor
    visibles: Tensor
    labels: Tensor
    scores: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Candidates":
        return cls(rows[:, :4], rows[:, 4:8], rows[:, 8], rows[:, 9])


def needs_tiles(extractor: keras.Model) -> bool:
    """Whether the backbone fails on images of other sizes than its own, as one with position embeddings does."""
    size = 2 * np.array(extractor.inputs[0].shape[1:3]) // STRIDES[-1] * STRIDES[-1] + (0, STRIDES[-1])
    errors: tuple[type[Exception], ...] = *shape_errors(), TypeError
    try:
        grids = run_extractor(with_stages_at_any_size(extractor), np.zeros((1, *size, 3), "uint8"))
        run_extractor(with_stages_at_any_size(extractor), np.zeros((1, STRIDES[-1], STRIDES[-1], 3), "uint8"))
    except errors:
        return True
    return len(grids[-1]) != 1 or grids[-1].shape[1] <= extractor.outputs[-1].shape[1]


def stages_of(extractor: keras.Model, images: Tensor, tiled: bool) -> list[Tensor]:
    """The three grids that a dense head reads. If `tiled`, the backbone runs on tiles, and their grids are joined."""
    if not tiled:
        return features_of(with_stages_at_any_size(extractor), images)[1:]
    (_, height, width, _), size = ops.shape(images), tuple(extractor.inputs[0].shape[1:3])
    rows, columns = (height + size[0] - 1) // size[0], (width + size[1] - 1) // size[1]
    padded = resized(ops.cast(images, "float32") - letterbox.PADDING, (rows * size[0], columns * size[1]), (1.0, 1.0))
    tiles = ops.transpose(ops.reshape(padded + letterbox.PADDING, (-1, size[0], columns, size[1] * 3)), (0, 2, 1, 3))
    grids = features_of(with_stages(extractor, size), ops.reshape(tiles, (-1, *size, 3)))[1:]

    def joined(grid: Tensor, stride: int) -> Tensor:
        down, across, depth = grid.shape[1:]
        lines = ops.transpose(ops.reshape(grid, (-1, columns, down, across * depth)), (0, 2, 1, 3))
        whole = ops.reshape(lines, (-1, rows * down, columns * across, depth))
        return resized(whole, (height // stride, width // stride), (stride * down / size[0], stride * across / size[1]))

    return [joined(grid, stride) for grid, stride in zip(grids, STRIDES, strict=True)]


def _peaks(head: DenseHead, looks: Sequence[Tensor], is_finest: Tensor, frame_size: Tensor) -> Tensor:
    """The local maxima of the scores, as rows of `Candidates`. Each box is the mean of the votes that agree with it."""
    logits, wholes, visibles, spreads = head(looks)
    size, classes = geometry.size(wholes)[..., None], logits.shape[-1]
    in_range = ops.logical_and(size >= _SMALLEST * (1 - is_finest), size <= _LARGEST)
    variances = head.sizes[:, 1] + _SIZE_VARIANCE
    usual = ops.exp(-ops.square(ops.log(size / frame_size + 1e-6) - head.sizes[:, 0]) / variances / 2)
    prior = ops.power(_SIZE_FLOOR + (1 - _SIZE_FLOOR) * usual, _SIZE_WEIGHT * _SIZE_VARIANCE / variances)
    scores = ops.sigmoid(logits) * prior * ops.cast(in_range, "float32") * head.known
    is_peak = scores >= ops.max_pool(scores, 3, 1, "same", data_format="channels_last")
    peaks = ops.concatenate([ops.reshape(scores * ops.cast(is_peak, "float32"), (-1,)), ops.zeros(MAX_CANDIDATES) - 1])
    best, places = ops.top_k(peaks, MAX_CANDIDATES)
    places = ops.where(best >= 0, places, 0)
    cells, labels = places // classes, places % classes
    wholes, visibles, precisions = (ops.reshape(x, (-1, 4)) for x in (wholes, visibles, spreads**-_PRECISION_POWER))
    agrees = geometry.iou(ops.take(wholes, cells, axis=0)[:, None], wholes[None]) > _VOTING_IOU
    votes = ops.take(ops.transpose(ops.reshape(ops.square(scores), (-1, classes))), labels, axis=0) + 1e-12
    votes = votes * ops.cast(agrees, "float32")
    voted = ops.matmul(votes, wholes * precisions) / (ops.matmul(votes, precisions) + 1e-20)
    seen = ops.matmul(votes, visibles) / (ops.sum(votes, axis=1, keepdims=True) + 1e-20)
    return ops.concatenate([voted, seen, ops.cast(labels, "float32")[:, None], best[:, None]], axis=1)


def heads_of(network: DetectionNetwork, plan: Plan) -> list[DenseHead]:
    assert network.detector is not None
    return [network.detector.dense_heads[place] for place in plan.heads]


def propose(network: DetectionNetwork, image: Tensor, facts: Tensor, plan: Plan) -> Tensor:
    """The rows of `Candidates` for a batch of one image, whose sides are multiples of the coarsest stride.

    `facts` holds whether this is the finest level, and the size of the whole frame at this level.
    """
    stages, heads = stages_of(network.extractor, image, plan.tiled), heads_of(network, plan)
    return ops.concatenate([_peaks(head, head.looks(stages, image), facts[0, 0], facts[0, 1]) for head in heads])[None]
