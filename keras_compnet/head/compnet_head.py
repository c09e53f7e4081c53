import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._backend.private import resolved_seed
from keras_compnet._core import checks, math
from keras_compnet._core.types import Config, Shape, Tensor
from keras_compnet.head import colour_histogram
from keras_compnet.head.class_prior import ClassPrior
from keras_compnet.head.discriminant import Discriminant, Pooled, pool
from keras_compnet.head.novelty import Novelty
from keras_compnet.head.occlusion_map import OcclusionMap
from keras_compnet.head.presence import Presence
from keras_compnet.head.settings import HOOKS, HeadSettings
from keras_compnet.head.whitening import Whitening
from keras_compnet.layers.base import Float32Layer, LayerList
from keras_compnet.layers.occlusion_reasoning import OcclusionReasoning, judged_or_best
from keras_compnet.layers.own_layers import OWN_LAYERS
from keras_compnet.layers.part_model import Likelihoods, PartModel
from keras_compnet.saving import migrations
from keras_compnet.structures import letterbox


class Group(NamedTuple):
    """Feature layers that share a viewpoint and an occlusion variable, on the finest grid."""

    objects: Tensor
    occluders: Tensor
    importance: Tensor  # of each position, or None


def _enlarge(values: Tensor, grid: Shape) -> Tensor:
    for axis, size in enumerate(grid, 1):
        if values.shape[axis] != size:
            values = math.gather(values, math.nearest_cells(values.shape[axis], size), axis)
    return values


def _mean_distance(closest: Tensor, hidden: Tensor) -> Tensor:
    if hidden is None:
        return 1 - ops.mean(closest, (1, 2))
    seen = 1 - math.resize(hidden, closest.shape[1:], math.area_matrix)
    return math.weighted_mean(1 - closest, seen)


def _part_model(settings: HeadSettings, num_classes: int, level: int) -> PartModel:
    names = "trainable_concentration", "kernels_per_class", "simplex_gradient", *HOOKS, *OWN_LAYERS
    options = {name: getattr(settings, name) for name in names}
    if settings.kernel_layer is None:
        # It is seeded, because the processes of a distributed run must create equal weights.
        options["kernel_initializer"] = keras.initializers.RandomNormal(seed=resolved_seed(None) + level)
    if settings.kernel_layer is None or settings.concentration:
        options["concentration"] = settings.concentration or 20.0
    sizes = settings.num_kernels or 0, settings.num_mixtures, settings.num_occluders
    return PartModel(num_classes, *sizes, name=f"parts_{level}", **options)


@keras.saving.register_keras_serializable(package="keras_compnet")
class CompNetHead(Float32Layer):
    """Everything in a `CompNet` after the backbone. It is at its best after `initialization.adapt_layers`.

    Maps `(B, H, W, D)` features, or a list of such grids with the finest first, to `(B, C)` probabilities. Each
    grid has its own whitening and `parts`. Their log-likelihoods add on the finest grid, so that all share one
    viewpoint, and one occlusion variable at each position. With `joint_layers=False` each has its own, and their
    scores add. The call also takes `hidden`, a `(B, height, width)` mask of known occlusion at any resolution.
    With `colour=True` it needs the `images` as well, RGB in 0..255.

    Args:
        num_classes: `C`.
        return_maps: Return a dict of `probabilities`; `occlusion`, the calibrated map on the finest grid;
            `unknown_score`, `(B,)`; and `mixtures` and `visible_likelihood`, as from `OcclusionReasoning`.
        **kwargs: The settings in docs/settings.md, with the default recipe's defaults but for `colour`. They include
            the layers' regularizers and constraints, such as `kernel_regularizer`, which apply to every grid; and
            `kernel_layer`, `mixture_layer` and `occluder_layer`, which are cloned for each.

    >>> CompNetHead(4, num_kernels=8)([keras.ops.ones((2, 6, 6, 8)), keras.ops.ones((2, 3, 3, 16))]).shape == (2, 4)
    True
    """

    saved_as = "head"
    configured = ("num_classes", "return_maps")

    def __init__(self, num_classes: int, *, return_maps: bool = False, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in HeadSettings.names() if name in kwargs}
        super().__init__(**kwargs)
        self.num_classes, self.return_maps = checks.count("num_classes", num_classes), return_maps
        self.settings = HeadSettings(**given).sized(self.num_classes)

    def build(self, input_shape: Shape) -> None:
        shapes, settings = input_shape if isinstance(input_shape[-1], list | tuple) else (input_shape,), self.settings
        for shape in shapes:
            checks.rank("CompNetHead", shape, "batch, height, width, channels", slice(1, None))
        self.shapes: Shape = tuple((None, *shape[1:]) for shape in shapes)
        self.grid = tuple(shapes[0][1:3])
        if any(shape[1] * shape[2] > self.grid[0] * self.grid[1] for shape in shapes):
            raise ValueError(f"CompNetHead takes the finest grid first. Received: input_shape={input_shape}")
        self.input_spec = [keras.InputSpec(shape=shape) for shape in self.shapes]
        whitenings, parts, prepared = [], [], []
        for level, shape in enumerate(self.shapes):
            if settings.whiten:
                whitenings.append(Whitening(min(shape[-1], settings.whitened_channels), name=f"whitening_{level}"))
                whitenings[-1].build(shape)
                shape = whitenings[-1].compute_output_shape(shape)
            part = _part_model(settings, self.num_classes, level)
            part.build(shape)
            parts.append(part)
            prepared.append(shape)
        if any(part.stock.sizes != parts[0].stock.sizes for part in parts):
            raise ValueError("Your layers must give as many kernels, mixtures and occluders on every feature layer.")
        self.settings = dataclasses.replace(settings, **parts[0].stock.sizes)
        self.whitenings, self.parts = LayerList("whitening", whitenings), LayerList("part_model", parts)
        self.reasoning = OcclusionReasoning(
            prior=settings.prior or 0.5, occluder_choice=settings.occluder_choice, name="reasoning"
        )
        self.reasoning.build(parts[0].output_shapes())
        self.occlusion_map = OcclusionMap(len(shapes), self.grid, name="occlusion_map")
        self.presence = Presence(self.num_classes, self.grid, self.occlusion_map.feature_count, name="presence")
        self.discriminant: Any = None
        if settings.discriminant:
            options = settings.colour, settings.train_discriminant
            self.discriminant = Discriminant(self.num_classes, prepared, *options, name="discriminant")
        self.novelty = Novelty(name="novelty")
        self.temperature = self.add_state("temperature", (), settings.temperature or 1.0)
        self.smoothing = self.add_state("smoothing", (), "ones")
        self.adapted = self.add_state("adapted", (), "zeros")
        self.stale = self.add_state("stale", (), "zeros")  # whether training has outdated the calibration
        self.held_out_accuracy = self.add_state("held_out_accuracy", (2,), migrations.UNKNOWN)  # clean, and occluded
        self.images_per_class = self.add_state("images_per_class", (self.num_classes,), migrations.UNKNOWN)
        self.held_out_images = self.add_state("held_out_images", (2,), migrations.UNKNOWN)  # behind each accuracy
        self.class_prior = ClassPrior(self.num_classes, name="class_prior")

    def held_out_estimate(self) -> str:
        """The accuracy that the closed-form fit measured, in words, or nothing if it measured none."""
        shares, counts = to_numpy(self.held_out_accuracy), to_numpy(self.held_out_images)
        if shares[0] == migrations.UNKNOWN or self.num_classes == 1:
            return ""
        clean, occluded = ("an unknown number of" if count == migrations.UNKNOWN else int(count) for count in counts)
        return f"{shares[0]:.1%} of {clean} clean images, {shares[1]:.1%} of {occluded} occluded copies"

    @property
    def has_directions(self) -> bool:
        return all(part.stock.kernels for part in self.parts)

    def prepare(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The vectors that the kernels see, and the norms of the raw features, for each layer."""
        features = [ops.cast(level, "float32") for level in features]
        norms = [math.lengths(level)[..., 0] for level in features]
        if self.settings.whiten:
            features = [whitening(level) for whitening, level in zip(self.whitenings, features, strict=True)]
        return list(features), norms

    def likelihoods(self, vectors: Sequence[Tensor], detached: bool = False) -> list[Likelihoods]:
        """Relative to the uniform density, which removes a constant in the hundreds from scores and losses."""
        return [
            part.likelihoods(level, math.log_sphere_area(part.stock.features[-1]), detached)
            for part, level in zip(self.parts, vectors, strict=True)
        ]

    def combine(self, levels: Sequence[Likelihoods], norms: Sequence[Tensor]) -> list[Group]:
        importance = math.resize(norms[-1], self.grid) if self.settings.weight_by_norm else None
        objects = [_enlarge(level.objects, self.grid) for level in levels]
        occluders = [_enlarge(level.occluders, self.grid) for level in levels]
        if self.settings.joint_layers:
            return [Group(sum(objects), sum(occluders), importance)]
        return [Group(*pair, importance) for pair in zip(objects, occluders, strict=True)]

    def reason(
        self, groups: Sequence[Group], hidden: Tensor = None, judged: Tensor = None, revive: bool = False
    ) -> dict[str, Tensor]:
        """`OcclusionReasoning.reason` for all groups, with a `winner` and `winning_occluder` for each feature layer."""
        if len(groups) > 1:
            # Every group explains the class that they choose together.
            judged = judged_or_best(judged, sum(self.reasoning.scores(*group, hidden) for group in groups))
        found = [self.reasoning.reason(*group, hidden, judged, revive) for group in groups]
        result = {name: sum(one[name] for one in found) for name in ("scores", "visible_likelihood", "evidence")}
        result |= {
            "occlusion": sum(one["occlusion"] for one in found) / len(found),
            **{name: found[0][name] for name in ("mixtures", "is_class")},
        }
        by_layer = found * (len(self.shapes) // len(groups))
        return result | {name: [one[name] for one in by_layer] for name in ("winner", "winning_occluder")}

    def cells(self, hidden: Tensor, extents: Tensor = None) -> Tensor:
        """The hidden share of each cell, from a mask of pixels."""
        if hidden is None:
            return None
        hidden = hidden if extents is None else letterbox.align(hidden[..., None], extents)[..., 0]
        return math.resize(ops.cast(hidden, "float32"), self.grid, math.area_matrix)

    def with_colours(self, features: Sequence[Tensor], images: Tensor) -> list[Tensor]:
        """The inputs of `details`."""
        if not self.settings.colour:
            return list(features)
        if images is None:
            raise ValueError(
                "With `colour=True`, call the head with the `images` too: `head(features, images=images)`."
            )
        return [*features, colour_histogram.sampled(images, self.grid)]

    def surfaces(
        self, levels: Sequence[Likelihoods], norms: Sequence[Tensor], vectors: Sequence[Tensor], result: dict
    ) -> tuple[Tensor, Tensor]:
        """The map of what is unlike any class, and the features that it is made from."""
        if not self.settings.calibrate_map:
            return result["occlusion"], None
        features = self.occlusion_map.features(levels, norms, vectors[0], result)
        return self.occlusion_map(features, vectors[0], result["occlusion"]), features

    def pooled(
        self, vectors: Sequence[Tensor], norms: Sequence[Tensor], colours: Tensor, maps: Tensor, hidden: Tensor = None
    ) -> Pooled:
        """The discriminant's input. A cell that the `maps` mark counts for little, and a `hidden` one not at all."""
        importance = math.resize(norms[-1], self.grid) if self.settings.weight_by_norm else ops.ones_like(maps)
        visible = ops.square(1 - ops.stop_gradient(maps))
        visible = visible + (1 - visible) * self.discriminant.min_visibility
        visible = visible if hidden is None else visible * ops.square(1 - hidden)
        return pool(vectors, colours, importance, visible, self.discriminant.region, self.discriminant.constancy)

    def details(
        self,
        inputs: Sequence[Tensor],
        hidden: Tensor = None,
        extents: Tensor = None,
        explain: bool = False,
        judged: Tensor = None,
        revive: bool = False,
    ) -> dict[str, Tensor]:
        """The logits, with what the loss needs or, if `explain`, with what an `Explanation` needs."""
        if extents is not None:
            inputs = [letterbox.align(level, extents) for level in inputs]
        vectors, norms = self.prepare(inputs[: len(self.shapes)])
        levels, hidden = self.likelihoods(vectors), self.cells(hidden, extents)
        groups = self.combine(levels, norms)
        result = self.reason(groups, hidden, None, revive)
        scores, pooled = result["scores"], None
        if self.discriminant:
            surfaces = self.surfaces(levels, norms, vectors, result)[0]
            pooled = self.pooled(vectors, norms, inputs[-1] if self.settings.colour else None, surfaces, hidden)
            scores = self.discriminant.scores(pooled, scores, self.temperature)
        logits = self.temperature * scores + self.class_prior.log_weights
        outputs = {"logits": logits, "visible_likelihood": result["visible_likelihood"], "levels": levels}
        if not explain:
            # Kernels without directions have no cosines to raise.
            distance = sum(_mean_distance(level.closest, hidden) for level in levels) * float(self.has_directions)
            if self.settings.detach_mixture_loss:
                again = self.reason(self.combine(self.likelihoods(vectors, detached=True), norms), hidden)
                outputs["visible_likelihood"] = again["visible_likelihood"]
            return outputs | {"kernel_distance": distance, "groups": groups, "regions": pooled}
        # The maps are those of the class that all terms choose together.
        result = self.reason(groups, hidden, judged_or_best(judged, logits))
        evidence = result["evidence"]
        if pooled is not None:
            evidence = self.discriminant.evidence(pooled, result["is_class"], evidence, self.temperature)
        maps = self._maps(*self.surfaces(levels, norms, vectors, result), result, hidden)
        mismatch = self.novelty.mismatch(self.parts[-1], vectors[-1], result)
        return {
            **outputs,
            **maps,
            "mixtures": result["mixtures"],
            "evidence": evidence,
            "unknown_score": self.novelty(mismatch, ops.mean(maps["surfaces"], axis=(1, 2))),
            "parts": math.index_of_maximum(levels[0].similarities),
            "part_similarity": levels[0].closest,
        }

    def _maps(self, surfaces: Tensor, features: Tensor, result: dict, hidden: Tensor) -> dict[str, Tensor]:
        """`occlusion` is the maps of `surfaces` and of `objects`, mixed by the `gate`."""
        presence, objects, gate = self.presence, surfaces, ops.ones_like(surfaces[:, :1, :1])
        if features is not None:
            surfaces = objects = math.either(surfaces, hidden)
            if self.settings.learn_presence:
                objects = presence.objects(presence.terms(features, result["evidence"], result["is_class"]))
                objects, gate = math.either(objects, hidden), presence.gate(surfaces)
        maps = {"surfaces": surfaces, "objects": objects, "gate": gate}
        maps["presence"] = presence.of_class(presence.probabilities, result["is_class"])
        return maps | {"occlusion": objects + gate * (surfaces - objects)}

    def regularize(self, details: dict[str, Tensor]) -> None:
        for part, level in zip(self.parts, details["levels"], strict=True):
            part.regularize(level)

    def decay_loss(self) -> Tensor:
        """What draws the discriminant back to the closed form. The more images there are, the less it counts."""
        return self.discriminant.penalty() / self.class_prior.images if self.discriminant else ops.zeros((), "float32")

    def call(self, inputs: Tensor, hidden: Tensor = None, images: Tensor = None) -> Tensor:
        inputs = self.with_colours(keras.tree.flatten(inputs), images)
        found = self.details(inputs, hidden, explain=self.return_maps, revive=True)
        self.regularize(found)
        if self.discriminant:
            self.add_loss(self.decay_loss())
        probabilities = math.class_probabilities(found["logits"])
        if not self.return_maps:
            return probabilities
        names = "occlusion", "unknown_score", "mixtures", "visible_likelihood"
        return {"probabilities": probabilities} | {name: found[name] for name in names}

    def get_config(self) -> Config:
        return super().get_config() | migrations.settings_config(self.settings)

    @classmethod
    def from_config(cls, config: Config) -> "CompNetHead":
        rest, settings = migrations.split_config(config, HeadSettings.names())
        # Keras restores a hand-stacked model's optimizer by position, and before format 13 that had no such weight.
        settings["train_discriminant"] &= config["format_version"] >= 13
        return cls(**rest, **settings)


def head_with(settings: HeadSettings, num_classes: int, shapes: Sequence[Shape]) -> CompNetHead:
    head = CompNetHead(num_classes, name="head", **{name: getattr(settings, name) for name in HeadSettings.names()})
    head.build(tuple(shapes))
    return head
