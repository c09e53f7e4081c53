"""The forward pass for the boxes of a frame: each by itself, and then against its neighbours."""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.backbones.caching import features_of
from keras_compnet.backbones.shrinking import at_size
from keras_compnet.inference.network import Network, Outputs
from keras_compnet.layers import auxiliary_classifier
from keras_compnet.layers.box_crop import BoxCrop
from keras_compnet.layers.depth_order import InstanceMasks, overlap
from keras_compnet.layers.mask_head import MARGIN
from keras_compnet.layers.shape_priors import PATCH_MARGIN, PATCH_SIZE, SIZE
from keras_compnet.structures import geometry, letterbox

# A box is compared with this many others, those that overlap it most, so that the cost is linear.
NEIGHBOURS = 16
# A visible box grows over an edge that is at least this likely to cut the object.
_LIKELY_CUT = 0.3
# A box is scored again if others cover this share of it, and if this much would be left to score.
_WORTH_RESCORING, _LEAST_LEFT = 0.05, 0.1


def _inspect(
    network: Network, images: Tensor, sizes: Tensor, contexts: Tensor, boxes: Tensor, judged: Tensor
) -> Outputs:
    """What each box shows by itself. `contexts` are the boxes with their margins, if the box head has learnt."""
    found = network.forward(images, None, sizes, judged, explain=True)
    features, hidden = found["features"], math.resize(found["occlusion"], SIZE)
    labels = math.index_of_maximum(
        found["logits"] if judged is None else math.first_maximum(found["logits"]) + 2 * judged
    )
    if sizes is not None:
        features = [letterbox.align(grid, letterbox.extents_of(sizes, network.image_shape)) for grid in features]
    seen = {"logits": found["logits"], "unknown_score": found["unknown_score"], "labels": labels, "features": features}
    if contexts is None:
        return seen | {"hidden": hidden, "truncation": 0 * boxes, "deltas": 0 * boxes}
    best = hidden if judged is None else math.resize(network.judge(features, explain=True)["occlusion"], SIZE)
    around = features_of(at_size(network.extractor, tuple(contexts.shape[1:3])), contexts)
    inputs = network.box_head.inputs(around, boxes, labels)
    read = network.box_head(inputs, best)
    # What the best class explains and the given one cannot is something else, in front.
    read["hidden"] = 1 - (1 - read["hidden"]) * (1 - ops.relu(hidden - best))
    return seen | read | {"pooled": auxiliary_classifier.pooled(inputs)}


def amodal_masks(
    network: Network, patches: Tensor, bounds: Tensor, spans: Tensor, wholes: Tensor, labels: Tensor, hidden: Tensor
) -> Tensor:
    """`spans` are the parts of the boxes `wholes` that lie in `bounds`."""
    priors = network.box_head.shape_priors
    shapes = geometry.resampled(priors.of(labels)[0], wholes[:, None], spans[:, None], SIZE)
    in_frame = geometry.covered(bounds, geometry.grown(spans, PATCH_MARGIN), PATCH_SIZE)
    return priors(shapes, patches, in_frame, hidden, ops.mean(shapes, axis=1))[0]


def _settle(network: Network, own: InstanceMasks, neighbours: InstanceMasks, numbers: Tensor) -> Outputs:
    return network.box_head.depth_order(own, neighbours, numbers)


def _rescore(network: Network, features: Tensor, covered: Tensor, judged: Tensor, logits: Tensor) -> Outputs:
    """Without the pixels of the objects in front."""
    hidden = math.resize(covered, network.image_shape[:2], letterbox.resize_matrix)
    found = network.judge(features, hidden, None, judged, explain=True)
    # The first score keeps half of its say, since the order or a mask may be wrong.
    return {"logits": (logits + found["logits"]) / 2, "unknown_score": found["unknown_score"]}


def _conclude(
    network: Network, logits: Tensor, pooled: Tensor, amodal: Tensor, hidden: Tensor, unknown: Tensor
) -> Outputs:
    logits = logits if pooled is None else network.box_head.classifier(logits, pooled)
    return {
        "probabilities": math.class_probabilities(logits),
        "labels": math.index_of_maximum(logits),
        "occluded_fraction": ops.clip(math.weighted_mean(hidden, amodal), 0, 1),
        "rejected": unknown > network.head.novelty.threshold,
    }


class FramePass:
    """As one graph, for an export. `network` has `learnt`, and `context_size` is None unless its box head has too."""

    def __init__(self, network: Network, context_size: Sequence[int] | None, frame: Tensor, bounds: Tensor) -> None:
        self.network = network if context_size is None else network.replace(refiner=None)
        self.context_size, self.frame, self.bounds = context_size, frame, bounds

    def crop(self, boxes: Tensor, canvas: Sequence[int], sizes: Tensor = None) -> Tensor:
        sizes = ops.ones_like(boxes[:, :2]) * np.array(canvas, "float32") if sizes is None else sizes
        return BoxCrop(canvas)(self.frame, boxes, sizes)

    def run(self, function: Callable, *rows: Tensor) -> Tensor:
        """`function(network, *rows)`."""
        return function(self.network, *rows)

    def by_rows(self, function: Callable, *rows: Tensor) -> Tensor:
        """`function(*rows)`, of which each row depends on those rows alone."""
        return function(*rows)

    def where(self, chosen: Tensor, function: Callable, rows: Sequence[Tensor], otherwise: Outputs) -> Outputs:
        """`by_rows` for the rows that are `chosen`."""

        def merged(new: Tensor, old: Tensor) -> Tensor:
            return ops.where(ops.reshape(chosen, (-1, *[1] * (len(new.shape) - 1))), new, old)

        return keras.tree.map_structure(merged, function(*rows), otherwise)

    def _inspect(self, boxes: Tensor, judged: Tensor) -> Outputs:
        xp, size = geometry.namespace(boxes), self.network.image_shape[:2]
        # As the loaders cut them, to the nearest pixel, unless that leaves none.
        nearest = xp.round(boxes)
        windows = xp.where(geometry.area(nearest)[:, None] > 0, nearest, geometry.whole_pixels(boxes))
        sizes = None
        if self.network.keep_aspect:
            width, height = (geometry.sides(windows)[:, axis] for axis in (0, 1))
            scale = xp.minimum(size[0] / height, size[1] / width)
            sizes = xp.maximum(xp.round(xp.stack([height * scale, width * scale], axis=1)), 1)
        contexts = self.context_size and self.crop(geometry.grown(boxes, MARGIN), self.context_size)
        return self.run(_inspect, self.crop(windows, size, sizes), sizes, contexts, boxes, judged)

    def _masks(self, boxes: Tensor, spans: Tensor, wholes: Tensor, labels: Tensor, hidden: Tensor) -> InstanceMasks:
        # What a box has grown by is hidden.
        hidden = 1 - (1 - hidden) * geometry.covered(boxes, spans, SIZE)
        patches, bounds = self.crop(geometry.grown(spans, PATCH_MARGIN), PATCH_SIZE), self.bounds + 0 * spans
        return InstanceMasks(spans, self.run(amodal_masks, patches, bounds, spans, wholes, labels, hidden), hidden)

    def _settle(self, masks: InstanceMasks) -> Outputs:
        xp = geometry.namespace(masks.boxes)
        # Rows that meet no box, so that each has a full set of neighbours.
        outside = xp.concatenate([0 * self.bounds[:2] - 2, 0 * self.bounds[:2] - 1])[None]
        spare = (outside, 0 * masks.amodal[:1], 0 * masks.hidden[:1])
        others = [xp.concatenate([part, *[row] * NEIGHBOURS]) for part, row in zip(masks, spare, strict=True)]

        def nearest(boxes: Tensor) -> Outputs:
            shared = overlap(boxes[:, None], others[0][None])
            numbers = xp.argsort(-shared, axis=1)[:, :NEIGHBOURS]
            return {"numbers": xp.reshape(numbers, (-1, NEIGHBOURS)), "any": xp.max(shared, axis=1) > 0}

        def settle(own: InstanceMasks, numbers: Tensor) -> Outputs:
            return self.run(_settle, own, InstanceMasks(*(xp.take(part, numbers, axis=0) for part in others)), numbers)

        near = self.by_rows(nearest, masks.boxes)
        alone = {"hidden": masks.hidden, "covered": 0 * masks.hidden, "occluded_by": 0 * masks.boxes[:, 0] - 1}
        return self.where(near["any"], settle, (masks, near["numbers"]), alone)

    def __call__(self, boxes: Tensor, judged: Tensor, visible_only: bool) -> Outputs:
        """The fields of a `FrameExplanation`, for at least one box."""
        xp, cut = geometry.namespace(boxes), geometry.cut_sides(boxes, self.bounds)
        spans = inside = geometry.intersection(boxes, self.bounds)
        seen = self.by_rows(self._inspect, inside, judged)
        # Beyond the frame's edge a box is believed if it reaches there, and otherwise estimated.
        stated, estimated = (
            geometry.growth(inside, boxes),
            xp.where(seen["truncation"] > _LIKELY_CUT, seen["deltas"], 0.0),
        )
        growth = xp.where(stated > 0, stated, estimated if visible_only else xp.where(cut, estimated, 0.0))
        wholes, amodal_boxes = geometry.grown(inside, growth), boxes
        if visible_only:
            spans = geometry.intersection(wholes, self.bounds)
            amodal_boxes = xp.where(stated > 0, boxes, spans)
            seen = self.where(xp.max(xp.where(cut, 0.0, growth), axis=1) > 0, self._inspect, (spans, judged), seen)
        masks = self.by_rows(self._masks, boxes, spans, wholes, seen["labels"], seen["hidden"])
        settled = self._settle(masks)
        share = xp.mean(settled["covered"], axis=(1, 2))
        scores = self.where(
            xp.logical_and(share > _WORTH_RESCORING, share < 1 - _LEAST_LEFT),
            functools.partial(self.run, _rescore),
            (seen["features"], settled["covered"], judged, seen["logits"]),
            {"logits": seen["logits"], "unknown_score": seen["unknown_score"]},
        )
        rows = scores["logits"], seen.get("pooled"), masks.amodal, settled["hidden"], scores["unknown_score"]
        return self.run(_conclude, *rows) | {
            "amodal_boxes": amodal_boxes,
            "truncated_fraction": xp.clip(1 - geometry.area(spans) / geometry.area(wholes), 0, 1),
            "occluded_by": settled["occluded_by"],
            "unknown_score": scores["unknown_score"],
            "mask_boxes": spans,
            "amodal_maps": masks.amodal,
            "hidden_maps": settled["hidden"],
        }


def context_size_of(network: Network) -> tuple[int, ...] | None:
    return tuple(map(int, to_numpy(network.box_head.context_size))) if network.box_head.ready else None
