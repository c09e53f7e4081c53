"""What each cell of a scene should say, and the dense head's loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_compnet._core.types import Tensor
from keras_compnet.detection.dense_head import MAX_SIZE, MIN_SIZE, STRIDE
from keras_compnet.detection.scenes import BACKGROUND, IGNORED, Instance, Scene
from keras_compnet.structures import geometry

# An object is ignored if less than this share of it is seen, or lies in the scene.
_MIN_SEEN, _MIN_INSIDE = 0.2, 0.4
# Objects are learnt up to the first size. From the second they are background, since a coarser level finds them.
_LARGEST, _TOO_LARGE = 1.25 * MAX_SIZE, 1.45 * MAX_SIZE
_MIN_CENTRALITY = 0.05
_OBJECT_WEIGHT, _BACKGROUND_WEIGHT, _BOX_WEIGHT, _LAPLACE_WEIGHT, _VISIBLE_WEIGHT = 0.2, 0.03, 0.17, 0.25, 0.3


class Targets(NamedTuple):
    """Each is a grid of cells."""

    labels: Tensor  # a class, `BACKGROUND` or `IGNORED`
    weights: Tensor  # of the cell's votes for the whole box and for the visible one
    wholes: Tensor
    visibles: Tensor

    @classmethod
    def of(cls, scene: Scene) -> "Targets":
        """The cells on the visible part of an object vote for it, so two objects that overlap each have their own."""
        grid = scene.picture.height // STRIDE, scene.picture.width // STRIDE
        bounds = geometry.bounds(scene.owners)

        def shares(region: np.ndarray) -> np.ndarray:
            return region.reshape(grid[0], STRIDE, -1).sum(axis=1).reshape(*grid, STRIDE).sum(axis=2) / STRIDE**2

        labels = np.where(shares(scene.owners == IGNORED) > 0, IGNORED, BACKGROUND)
        best, weights, boxes = np.zeros(grid), np.zeros((*grid, 2)), np.tile([0.0, 0, 1, 1], (2, *grid, 1))
        for number, one in enumerate(scene.instances):
            region, whole = scene.owners == number, geometry.intersection(one.box, bounds)
            if not region.any() or geometry.size(whole) > _TOO_LARGE:
                continue
            seen = shares(region)
            labels[(seen > 0.1) & (best == 0)] = IGNORED
            if not is_findable(one, region) or not MIN_SIZE <= geometry.size(whole) <= _LARGEST:
                continue
            visible = visible_box(one, region)
            centrality = seen * (np.outer(*geometry.plain_profiles(visible, bounds, grid)) ** 2 + 1e-6)
            centrality /= centrality.max()
            own = (centrality > _MIN_CENTRALITY) & (centrality > best)
            # Small objects have few cells, so each of theirs counts more.
            weight = centrality[own, None] / np.sqrt(centrality.sum()) * one.knows
            best[own], labels[own], weights[own] = centrality[own], one.label, weight
            boxes[0][own], boxes[1][own] = whole, visible
        return cls(*(np.asarray(part, "float16") for part in (labels, weights, *boxes)))


def visible_box(instance: Instance, region: np.ndarray) -> np.ndarray:
    """The part of its box that holds `region`. That gets a margin, since a region may not reach its box's edges."""
    box = geometry.intersection(instance.box, geometry.bounds(region))
    seen = geometry.intersection(box, geometry.grown(geometry.extent(region).astype(float), 0.08))
    return seen if region.sum() < 0.9 * instance.pixels and geometry.area(seen) else box


def is_findable(instance: Instance, region: np.ndarray) -> bool:
    inside = geometry.shared_area(instance.box, geometry.bounds(region)) / max(geometry.area(instance.box), 1)
    return bool(inside >= _MIN_INSIDE and region.sum() >= max(_MIN_SEEN * instance.pixels, 1))


def loss_of(outputs: Sequence[Tensor], targets: Targets) -> Tensor:
    """Each scene's loss.

    The class term is the quality focal loss, under which a score estimates its box's IoU. The whole box's edges also
    have a Laplace likelihood, so that each cell learns how far to trust each of its edges.
    """
    logits, wholes, visibles, spreads = outputs
    whole_weights, visible_weights = ops.unstack(targets.weights, 2, axis=-1)
    whole_iou, visible_iou = geometry.iou(wholes, targets.wholes), geometry.iou(visibles, targets.visibles)
    classes = ops.cast(ops.equal(targets.labels[..., None], np.arange(logits.shape[-1], dtype="float32")), "float32")
    wanted = classes * ops.stop_gradient(ops.where(whole_weights > 0, whole_iou, visible_iou))[..., None]
    focal = ops.sum(ops.square(wanted - ops.sigmoid(logits)) * (ops.softplus(logits) - wanted * logits), axis=-1)
    background = _BACKGROUND_WEIGHT * ops.cast(ops.equal(targets.labels, float(BACKGROUND)), "float32")
    focal = focal * (background + _OBJECT_WEIGHT * ops.maximum(whole_weights, visible_weights))
    whole_errors, visible_errors = (
        ops.abs(found - true) / ops.tile(geometry.sides(true) + STRIDE / 2, (1, 1, 1, 2))
        for found, true in ((wholes, targets.wholes), (visibles, targets.visibles))
    )
    laplace = ops.mean(whole_errors / spreads + ops.log(50 * spreads), axis=-1)
    boxes = whole_weights * (1 - whole_iou + _LAPLACE_WEIGHT * laplace)
    boxes = boxes + _VISIBLE_WEIGHT * visible_weights * (1 - visible_iou + ops.mean(visible_errors, axis=-1))
    return ops.sum(focal + _BOX_WEIGHT * boxes, axis=(1, 2))
