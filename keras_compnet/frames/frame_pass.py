"""The forward pass for the boxes of a frame: each by itself, and then against its neighbours."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.backbones.caching import features_of
from keras_compnet.backbones.stages import with_stages
from keras_compnet.frames.box_checks import Claims, cannot_hide, seen_at_edges
from keras_compnet.frames.box_crop import BoxCrop
from keras_compnet.frames.box_head import MASKS, NOTHING
from keras_compnet.frames.depth_order import NEIGHBOURS, InstanceMasks, overlap
from keras_compnet.frames.mask_head import FAR_BOX, GRID, MARGIN, Layout, nearness
from keras_compnet.frames.network import FrameNetwork
from keras_compnet.frames.plain_masks import PATCH_MARGIN, PATCH_SIZE, SIZE, amodal_masks
from keras_compnet.inference.network import Outputs
from keras_compnet.structures import geometry, letterbox

# A visible box grows over an edge that is at least this likely to cut the object.
_MIN_CUT_PROBABILITY = 0.3
# A box is scored again if others cover this share of it, and if this much would be left to score.
_MIN_COVERED, _MIN_LEFT = 0.05, 0.1
# The second pass over a visible box moves an edge by at most this share.
_MAX_CORRECTION = 0.2
# As a box's shorter side grows between these lengths, in pixels, its hidden map fades in.
_MIN_SIDE, _FULL_SIDE = 4, 10
# The compositional head's map is the weaker of the two, but it makes different mistakes.
_EVIDENCE_WEIGHT = 0.15
# Real occluders are harder to tell from background than pasted ones, and blurred masks leave some doubt everywhere.
_AMODAL_BIAS, _SHARPENING = 1.25, 1.5


def _classify(network: FrameNetwork, images: Tensor, sizes: Tensor, judged: Tensor) -> tuple[Outputs, Tensor]:
    """What each crop shows, with the map of the class that it is `judged` for; and the map of its best class."""
    found = network.forward(images, None, sizes, judged, explain=True)
    features, hidden = found["features"], math.resize(found["occlusion"], SIZE)
    labels = math.index_of_maximum(
        found["logits"] if judged is None else math.first_maximum(found["logits"]) + 2 * judged
    )
    if sizes is not None:
        features = [letterbox.align(grid, letterbox.extents_of(sizes, network.image_shape)) for grid in features]
    seen = {"logits": found["logits"], "unknown_score": found["unknown_score"], "labels": labels, "features": features}
    best = hidden if judged is None else math.resize(network.judge(features, explain=True)["occlusion"], SIZE)
    return seen | {"hidden": hidden}, best


def _inspect(
    network: FrameNetwork, images: Tensor, sizes: Tensor, judged: Tensor, contexts: Tensor, boxes: Tensor
) -> Outputs:
    """The first pass's outputs without a mask head. `contexts` are the boxes with margins, for a coarse head."""
    seen, best = _classify(network, images, sizes, judged)
    return network.without_mask_head(seen, best, contexts, boxes)


def _outline(
    network: FrameNetwork,
    patches: Tensor,
    bounds: Tensor,
    spans: Tensor,
    wholes: Tensor,
    labels: Tensor,
    hidden: Tensor,
) -> Tensor:
    """Amodal masks without a mask head. `spans` are the parts of the boxes `wholes` that lie in `bounds`."""
    shapes = geometry.resampled(network.shapes_of(labels), wholes[:, None], spans[:, None], SIZE)
    in_frame = geometry.covered(bounds, geometry.grown(spans, PATCH_MARGIN), PATCH_SIZE)
    return amodal_masks(shapes, patches, in_frame, hidden)


def _describe(
    network: FrameNetwork, images: Tensor, sizes: Tensor, judged: Tensor, contexts: Tensor, windows: Tensor
) -> Outputs:
    """The first pass's outputs, with the mask head's inputs from the backbone."""
    seen, best = _classify(network, images, sizes, judged)
    stages = features_of(with_stages(network.extractor, tuple(contexts.shape[1:3])), contexts)
    looks = network.box_head.looks(stages, contexts)
    return seen | {
        "looks": looks,
        "windows": windows,
        "unexplained": ops.relu(seen["hidden"] - best),
        "hidden": best,
    }


def _segment(network: FrameNetwork, looks: Sequence[Tensor], labels: Tensor, layout: Layout, given: Tensor) -> Outputs:
    head, classes = network.box_head, ops.one_hot(labels, network.head.num_classes)
    planes = layout.planes(ops.convert_to_tensor(head.depth_order.kernel))
    return head.segment([*looks, planes, given, classes], layout.windows)


def _seen_alone(
    network: FrameNetwork, looks: Sequence[Tensor], labels: Tensor, layout: Layout, given: Tensor
) -> Tensor:
    """Where in its box each object is, and where it is seen, for a `layout` without neighbours."""
    logits = _segment(network, looks, labels, layout, given)["maps"]
    spans = geometry.grown(layout.windows, MARGIN)[:, None], layout.windows[:, None]
    _, visible, hidden = ops.unstack(geometry.resampled(ops.softmax(logits, axis=1), *spans, GRID), 3, axis=1)
    return [visible + hidden, visible]


def _maps(network: FrameNetwork, seen: Outputs, boxes: Tensor, spans: Tensor) -> list[Tensor]:
    """The mask head's amodal and hidden maps, resampled over `spans`."""
    windows = seen["windows"]
    logits = geometry.resampled(seen["maps"], geometry.grown(windows, MARGIN)[:, None], spans[:, None], SIZE)
    background, visible, hidden = ops.unstack(logits, 3, axis=1)
    best, unexplained = (geometry.resampled(seen[name], windows, spans, SIZE) for name in ("hidden", "unexplained"))
    odds = hidden - visible + _EVIDENCE_WEIGHT * math.logit(best, 1e-2)
    amodal = ops.sigmoid(visible - background + ops.softplus(odds + _AMODAL_BIAS))
    hidden = 1 - ops.sigmoid(-_SHARPENING * odds) * (1 - unexplained)
    legible = (ops.min(geometry.sides(boxes), axis=1) - _MIN_SIDE) / (_FULL_SIDE - _MIN_SIDE)
    return [amodal, hidden * ops.clip(legible, 0, 1)[:, None, None]]


def _order(
    network: FrameNetwork, own: InstanceMasks, neighbours: InstanceMasks, numbers: Tensor, layout: Layout
) -> Outputs:
    return network.box_head.depth_order(own, neighbours, numbers, None if layout is None else layout.visible_only)


def _rescore(network: FrameNetwork, features: Tensor, covered: Tensor, judged: Tensor, logits: Tensor) -> Outputs:
    """The logits and the unknown score, computed again without the pixels of the objects in front."""
    hidden = math.resize(covered, network.image_shape[:2], letterbox.resize_matrix)
    found = network.judge(features, hidden, None, judged, explain=True)
    # The first score keeps half of the weight, since the order or a mask may be wrong.
    return {"logits": (logits + found["logits"]) / 2, "unknown_score": found["unknown_score"]}


def _conclude(
    network: FrameNetwork, logits: Tensor, pooled: Tensor, amodal: Tensor, hidden: Tensor, unknown: Tensor
) -> Outputs:
    logits = logits if pooled is None else network.box_head.classifier(logits, pooled)
    return {
        "probabilities": math.class_probabilities(logits),
        "labels": math.index_of_maximum(logits),
        "occluded_fraction": ops.clip(math.weighted_mean(hidden, amodal), 0, 1),
        "rejected": unknown > network.head.novelty.threshold,
    }


class Learnt(NamedTuple):
    """The box head's state that decides the graph's shape, and so is read before it is traced."""

    kind: int
    context_size: tuple[int, ...]

    @classmethod
    def of(cls, network: FrameNetwork) -> "Learnt":
        return cls(network.box_head.kind, tuple(map(int, to_numpy(network.box_head.context_size))))


class FramePass:
    """The pass as one graph, for an export. `network` comes from `Network.learnt`; `head` describes its box head."""

    def __init__(self, network: FrameNetwork, head: Learnt, frame: Tensor, bounds: Tensor) -> None:
        self.network = network if head.kind == NOTHING else network.replace(refiner=None)
        self.head, self.frame, self.bounds = head, frame, bounds

    def crop(self, boxes: Tensor, canvas: Sequence[int], sizes: Tensor = None) -> Tensor:
        sizes = ops.ones_like(boxes[:, :2]) * np.array(canvas, "float32") if sizes is None else sizes
        return BoxCrop(canvas)(self.frame, boxes, sizes)

    def run(self, function: Callable, *rows: Tensor) -> Tensor:
        """The result of `function(network, *rows)`. A subclass may compile it."""
        return function(self.network, *rows)

    def by_rows(self, function: Callable, *rows: Tensor) -> Tensor:
        """`function(*rows)`, of which each row depends on those rows alone."""
        return function(*rows)

    def where(self, chosen: Tensor, function: Callable, rows: Sequence[Tensor], otherwise: Outputs) -> Outputs:
        """The result of `by_rows` in the rows that are `chosen`, and `otherwise` in the rest."""

        def merged(new: Tensor, old: Tensor) -> Tensor:
            return ops.where(ops.reshape(chosen, (-1, *[1] * (len(new.shape) - 1))), new, old)

        return keras.tree.map_structure(merged, function(*rows), otherwise)

    def given(self, rows: Tensor, contexts: Tensor) -> Tensor:
        """The `given_planes` of the boxes, which are zero here, since a graph takes no masks."""
        return 0 * contexts[:, :1, None, None] + np.zeros((*GRID, 2), "float32")

    def completed(self, masks: InstanceMasks, rows: Tensor) -> InstanceMasks:
        """`masks`, corrected to agree with the masks that the user gave."""
        return masks

    def kept(self, completed: Tensor, settled: Tensor, rows: Tensor) -> Tensor:
        """`completed` for the boxes that were given a mask, and `settled` for the others."""
        return settled

    def _run_backbone(self, windows: Tensor, layout: Layout | None, judged: Tensor) -> Outputs:
        xp, size = geometry.namespace(windows), self.network.image_shape[:2]
        # Crops are cut to the nearest pixel, as the loaders cut them, unless that leaves none.
        nearest = xp.round(windows)
        cuts = xp.where(geometry.area(nearest)[:, None] > 0, nearest, geometry.whole_pixels(windows))
        sizes = None
        if self.network.keep_aspect:
            width, height = (geometry.sides(cuts)[:, axis] for axis in (0, 1))
            scale = xp.minimum(size[0] / height, size[1] / width)
            sizes = xp.maximum(xp.round(xp.stack([height * scale, width * scale], axis=1)), 1)
        crops, margins = (self.crop(cuts, size, sizes), sizes, judged), geometry.grown(windows, MARGIN)
        contexts = None if self.head.kind == NOTHING else self.crop(margins, self.head.context_size)
        return self.run(_inspect if layout is None else _describe, *crops, contexts, windows)

    def _run_mask_head(
        self, function: Callable, looks: Sequence[Tensor], labels: Tensor, layout: Layout, rows: Tensor
    ) -> Tensor:
        return self.run(function, looks, labels, layout, self.given(rows, geometry.grown(layout.windows, MARGIN)))

    def _segmented(self, seen: Outputs, layout: Layout | None, rows: Tensor) -> Outputs:
        """`seen`, with the mask head's outputs in the place of its inputs."""
        if layout is None:
            return seen
        inputs = seen["looks"], seen["labels"], layout._replace(windows=seen["windows"]), rows
        read = self.by_rows(functools.partial(self._run_mask_head, _segment), *inputs)
        return {name: part for name, part in seen.items() if name != "looks"} | read

    def _second_pass(self, windows: Tensor, layout: Layout | None, judged: Tensor, rows: Tensor) -> Outputs:
        return self._segmented(self._run_backbone(windows, layout, judged), layout, rows)

    def _claims(self, seen: Outputs, boxes: Tensor, layout: Layout | None, rows: Tensor) -> Claims:
        if layout is None or not self.network.check_boxes:
            return Claims(boxes, 1 + 0 * seen["hidden"], 1 - seen["hidden"], seen["unknown_score"])
        amodal, visible = self.by_rows(
            functools.partial(self._run_mask_head, _seen_alone), seen["looks"], seen["labels"], layout, rows
        )
        return Claims(boxes, amodal, visible, seen["unknown_score"])

    def _masks(self, seen: Outputs, boxes: Tensor, spans: Tensor, wholes: Tensor) -> InstanceMasks:
        segmented = self.head.kind == MASKS
        amodal, hidden = self.run(_maps, seen, boxes, spans) if segmented else (None, seen["hidden"])
        # What a box has grown by is hidden.
        hidden = 1 - (1 - hidden) * geometry.covered(boxes, spans, SIZE)
        if not segmented:
            patches, bounds = self.crop(geometry.grown(spans, PATCH_MARGIN), PATCH_SIZE), self.bounds + 0 * spans
            amodal = self.run(_outline, patches, bounds, spans, wholes, seen["labels"], hidden)
        return InstanceMasks(spans, amodal, hidden)

    def _nearest(self, measure: Callable, boxes: Tensor, claims: Claims, visible_only: bool) -> tuple[Tensor, Tensor]:
        """For each box, the numbers of its neighbours and their boxes. Far ones stand for those that cannot hide it."""
        xp = geometry.namespace(boxes)
        spare = 0 * boxes[:1] + np.tile(FAR_BOX, (NEIGHBOURS, 1))
        others, given = (xp.concatenate([one, spare]) for one in (boxes, claims.boxes))
        every = [given, *(xp.concatenate([part, *[0 * part[:1]] * NEIGHBOURS]) for part in claims[1:])]

        def nearest(some: Tensor, own: Claims) -> tuple[Tensor, Tensor]:
            order = xp.argsort(-measure(some[:, None], others[None]), axis=1)
            numbers = xp.reshape(order[:, :NEIGHBOURS], (-1, NEIGHBOURS))
            near, *theirs = (xp.take(part, numbers, axis=0) for part in (others, *every))
            if not self.network.check_boxes:
                return numbers, near
            return numbers, xp.where(
                cannot_hide(Claims(*theirs), own, visible_only)[..., None], 0 * near + FAR_BOX, near
            )

        return self.by_rows(nearest, boxes, claims)

    def _layout(self, boxes: Tensor, visible_only: bool) -> Layout | None:
        """The boxes' `Layout`, still without neighbours, or None if there is no mask head."""
        if self.head.kind != MASKS:
            return None
        far = 0 * boxes[:, None] + np.tile(FAR_BOX, (NEIGHBOURS, 1))
        return Layout(boxes, boxes, self.bounds + 0 * boxes, far, 0 * boxes[:, 0] + float(visible_only))

    def _among_neighbours(self, layout: Layout, claims: Claims, visible_only: bool) -> Layout:
        xp, near = geometry.namespace(layout.boxes), self._nearest(nearness, layout.boxes, claims, visible_only)[1]
        is_near = nearness(layout.boxes[:, None], near)[..., None] > 0
        return layout._replace(neighbours=xp.where(is_near, near, layout.neighbours))

    def _order(self, masks: InstanceMasks, layout: Layout | None, claims: Claims, visible_only: bool) -> Outputs:
        xp, (numbers, near) = geometry.namespace(masks.boxes), self._nearest(overlap, masks.boxes, claims, visible_only)
        others = [xp.concatenate([maps, *[0 * maps[:1]] * NEIGHBOURS]) for maps in masks[1:]]

        def settle(own: InstanceMasks, numbers: Tensor, near: Tensor, layout: Layout | None) -> Outputs:
            neighbours = InstanceMasks(near, *(xp.take(part, numbers, axis=0) for part in others))
            return self.run(_order, own, neighbours, numbers, layout)

        meets = xp.max(overlap(masks.boxes[:, None], near), axis=1) > 0
        alone = {"amodal": masks.amodal, "hidden": masks.hidden, "covered": 0 * masks.hidden}
        alone["occluded_by"] = 0 * masks.boxes[:, 0] - 1
        return self.where(meets, settle, (masks, numbers, near, layout), alone)

    def look(self, boxes: Tensor, judged: Tensor, visible_only: bool) -> Outputs:
        """What the backbone and the compositional head make of each box by itself."""
        inside = geometry.intersection(boxes, self.bounds)
        return self.by_rows(self._run_backbone, inside, self._layout(inside, visible_only), judged)

    def seen_alone(self, seen: Outputs, boxes: Tensor) -> Tensor:
        """For the whole `boxes` of a `look`, which lie in the frame: where in each its own object is seen."""
        return self._claims(seen, boxes, self._layout(boxes, False), None).seen

    def __call__(
        self, boxes: Tensor, judged: Tensor, visible_only: bool, rows: Tensor = None, seen: Outputs | None = None
    ) -> Outputs:
        """The fields of a `FrameExplanation`, for at least one box. `rows` number the given masks.

        `seen` is the result of `look`, if the caller has it already.
        """
        xp, cut = geometry.namespace(boxes), geometry.cut_sides(boxes, self.bounds)
        spans = inside = geometry.intersection(boxes, self.bounds)
        layout = self._layout(inside, visible_only)
        seen = seen or self.look(boxes, judged, visible_only)
        claims = self._claims(seen, inside, layout, rows)
        layout = layout and self._among_neighbours(layout, claims, visible_only)
        seen = self._segmented(seen, layout, rows)
        # Beyond the frame's edge a box is believed if it reaches there, and otherwise estimated.
        stated = geometry.growth(inside, boxes)
        estimated = xp.where(seen["truncation"] > _MIN_CUT_PROBABILITY, xp.maximum(seen["growth"], 0.0), 0.0)
        growth = xp.where(stated > 0, stated, estimated if visible_only else xp.where(cut, estimated, 0.0))
        wholes, amodal_boxes = geometry.grown(inside, growth), boxes
        if visible_only:
            spans, grew = geometry.intersection(wholes, self.bounds), xp.where(cut, 0.0, growth) > 0
            seen = self.where(xp.any(grew, axis=1), self._second_pass, (spans, layout, judged, rows), seen)
            if self.head.kind == MASKS:
                again = geometry.grown(spans, xp.clip(seen["growth"], -_MAX_CORRECTION, _MAX_CORRECTION))
                moved = xp.logical_and(grew, geometry.growth(spans, wholes) <= 0)
                growth = xp.where(moved, xp.maximum(geometry.growth(inside, again), 0.0), growth)
                wholes = geometry.grown(inside, growth)
                spans = geometry.intersection(wholes, self.bounds)
            amodal_boxes = xp.where(stated > 0, boxes, spans)
        maps = {name: part for name, part in seen.items() if name != "features"}
        masks = self.completed(self.by_rows(self._masks, maps, boxes, spans, wholes), rows)
        settled = self._order(masks, layout, claims, visible_only)
        if visible_only and self.network.check_boxes:
            settled["hidden"] = self.by_rows(seen_at_edges, settled["hidden"], inside, spans)
        settled["hidden"] = self.kept(masks.hidden, settled["hidden"], rows)
        share = xp.mean(settled["covered"], axis=(1, 2))
        scores = self.where(
            xp.logical_and(share > _MIN_COVERED, share < 1 - _MIN_LEFT),
            functools.partial(self.run, _rescore),
            (seen["features"], settled["covered"], judged, seen["logits"]),
            {"logits": seen["logits"], "unknown_score": seen["unknown_score"]},
        )
        rows = scores["logits"], seen.get("pooled"), settled["amodal"], settled["hidden"], scores["unknown_score"]
        return self.run(_conclude, *rows) | {
            "amodal_boxes": amodal_boxes,
            "truncated_fraction": xp.clip(1 - geometry.area(spans) / geometry.area(wholes), 0, 1),
            "occluded_by": settled["occluded_by"],
            "unknown_score": scores["unknown_score"],
            "mask_boxes": spans,
            "amodal_maps": settled["amodal"],
            "hidden_maps": settled["hidden"],
        }
