from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet._inputs import framing
from keras_compnet.layers.base import Float32Layer, LayerList
from keras_compnet.layers.migrations import UNKNOWN
from keras_compnet.layers.novelty import Novelty
from keras_compnet.layers.occlusion_map import OcclusionMap
from keras_compnet.layers.occlusion_reasoning import OcclusionReasoning
from keras_compnet.layers.part_model import Likelihoods, PartModel
from keras_compnet.layers.whitening import Whitening
from keras_compnet.models.recipes import Settings


def _enlarge(values: Tensor, grid: Shape) -> Tensor:
    for axis, size in enumerate(grid, 1):
        if values.shape[axis] != size:
            values = ops.take(values, math.nearest_cells(values.shape[axis], size), axis=axis)
    return values


def _mean_distance(closest: Tensor, hidden: Tensor) -> Tensor:
    if hidden is None:
        return 1 - ops.mean(closest, (1, 2))
    seen = 1 - math.resize(hidden, closest.shape[1:], math.area_matrix)
    return ops.sum(seen * (1 - closest), (1, 2)) / ops.maximum(ops.sum(seen, (1, 2)), 1e-6)


class JointHead(Float32Layer):
    """Everything in a `CompNet` after the backbone.

    Each feature layer has its own parts. Their log-likelihoods add on the finest grid, so that all
    layers share one viewpoint, and one occlusion variable at each position.
    """

    saved_as = "head"

    def __init__(self, num_classes: int, settings: Settings, shapes: Sequence[Shape], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes, self.settings = num_classes, settings
        self.shapes = tuple(tuple(shape) for shape in shapes)
        self.grid = self.shapes[0][1:3]
        whitenings = [
            Whitening(min(shape[-1], settings.whitened_channels), name=f"whitening_{level}")
            for level, shape in enumerate(self.shapes)
            if settings.whiten
        ]
        parts = [
            PartModel(
                num_classes,
                settings.num_kernels or 0,
                settings.num_mixtures,
                settings.num_occluders,
                concentration=settings.concentration or 20.0,
                trainable_concentration=settings.trainable_concentration,
                kernels_per_class=settings.kernels_per_class,
                kernel_initializer="ones",
                coefficient_initializer="ones",
                name=f"parts_{level}",
            )
            for level in range(len(self.shapes))
        ]
        self.whitenings, self.parts = LayerList("whitening", whitenings), LayerList("part_model", parts)
        self.reasoning = OcclusionReasoning(
            prior=settings.prior or 0.5, occluder_choice=settings.occluder_choice, name="reasoning"
        )
        self.occlusion_map = OcclusionMap(len(self.shapes), self.grid, name="occlusion_map")
        self.novelty = Novelty(name="novelty")
        self.build(self.shapes)

    def build(self, input_shape: Sequence[Shape]) -> None:
        for level, shape in enumerate(input_shape):
            if self.settings.whiten:
                self.whitenings[level].build(shape)
                shape = self.whitenings[level].compute_output_shape(shape)
            self.parts[level].build(shape)
        first = self.parts[0]
        self.reasoning.build(
            [layer.compute_output_shape(input_shape[0]) for layer in (first.mixtures, first.occluders)]
        )
        self.temperature = self.add_state("temperature", (), self.settings.temperature or 1.0)
        self.smoothing = self.add_state("smoothing", (), "ones")
        self.adapted = self.add_state("adapted", (), "zeros")
        self.held_out_accuracy = self.add_state("held_out_accuracy", (2,), UNKNOWN)  # clean, and occluded
        self.images_per_class = self.add_state("images_per_class", (self.num_classes,), UNKNOWN)

    def prepare(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The vectors that the kernels see, and the norms of the raw features, for each layer."""
        features = [ops.cast(level, "float32") for level in features]
        norms = [math.lengths(level)[..., 0] for level in features]
        if self.settings.whiten:
            features = [whitening(level) for whitening, level in zip(self.whitenings, features, strict=True)]
        return list(features), norms

    def likelihoods(self, vectors: Sequence[Tensor], view: Tensor = None) -> list[Likelihoods]:
        """Relative to the uniform density, which removes a constant in the hundreds from scores and losses."""
        return [
            part.likelihoods(level, math.log_sphere_area(part.kernels.dimension), view)
            for part, level in zip(self.parts, vectors, strict=True)
        ]

    def combine(self, levels: Sequence[Likelihoods], norms: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Joint `E` and `O`, and each position's importance."""
        objects, occluders = (sum(_enlarge(level[which], self.grid) for level in levels) for which in (0, 1))
        return objects, occluders, math.resize(norms[-1], self.grid) if self.settings.weight_by_norm else None

    def cells(self, hidden: Tensor) -> Tensor:
        """The hidden share of each cell, from a mask of pixels."""
        return None if hidden is None else math.resize(ops.cast(hidden, "float32"), self.grid, math.area_matrix)

    def call(
        self,
        inputs: Sequence[Tensor],
        hidden: Tensor = None,
        extents: Tensor = None,
        view: Tensor = None,
        explain: bool = False,
    ) -> dict[str, Tensor]:
        """The logits, with what the loss needs or, if `explain`, with what an `Explanation` needs."""
        if extents is not None:
            inputs = [framing.align(level, extents) for level in inputs]
            hidden = None if hidden is None else framing.align(hidden[..., None], extents)[..., 0]
        vectors, norms = self.prepare(inputs)
        levels, hidden = self.likelihoods(vectors, view), self.cells(hidden)
        result = self.reasoning.reason(*self.combine(levels, norms), hidden)
        outputs = {"logits": self.temperature * result["scores"]}
        if not explain:
            distance = sum(_mean_distance(level.closest, hidden) for level in levels)
            return outputs | {"visible_likelihood": result["visible_likelihood"], "kernel_distance": distance}
        occlusion = result["occlusion"]
        if self.settings.calibrate_map:
            cues = self.occlusion_map.cues(levels, norms, vectors[0], result)
            occlusion = self.occlusion_map(cues, vectors[0], occlusion)
            occlusion = occlusion if hidden is None else 1 - (1 - hidden) * (1 - occlusion)
        mismatch = self.novelty.mismatch(self.parts[-1], vectors[-1], result, view)
        return outputs | {
            "mixtures": result["mixtures"],
            "occlusion": occlusion,
            "evidence": result["evidence"],
            "unknown_score": self.novelty(mismatch, ops.mean(occlusion, axis=(1, 2))),
            "parts": ops.argmax(self.parts[0].kernels.similarities(vectors[0]), axis=-1),
            "part_similarity": levels[0].closest,
        }
