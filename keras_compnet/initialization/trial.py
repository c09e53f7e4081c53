"""Runs a head on the held-out images with weights that it does not have, so that nothing is changed or copied."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.compiling import compiled
from keras_compnet._core.types import Tensor
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.head.settings import HOOKS
from keras_compnet.initialization.features import Level, concatenated, in_chunks, take
from keras_compnet.initialization.parts import Assignment
from keras_compnet.initialization.result import Analysis, Parts


class HeadSpec:
    """A head's structure, without its weights. Heads of one structure share their compiled functions."""

    def __init__(self, head: CompNetHead) -> None:
        settings = dataclasses.replace(head.settings, **dict.fromkeys(HOOKS))  # type: ignore[arg-type]
        self.head, self.assignment = head, Assignment.of(head)
        # The user's layers have weights of their own, which a compiled function holds as they are.
        self.signature = object() if settings.own_layers else (type(head), settings, head.num_classes, head.shapes)

    def with_weights(
        self, parts: Sequence[Parts], log_concentrations: Tensor, prior_log_odds: Tensor
    ) -> keras.StatelessScope:
        """A scope in which the head has these weights. `parts` are as `as_stored` gives them."""
        values = [(self.head.reasoning.prior_log_odds, prior_log_odds)]
        for at, (layer, found) in enumerate(zip(self.head.parts, parts, strict=True)):
            for name, weight in layer.stock.weights().items():
                is_scale = name == "scale"
                values.append(
                    (
                        weight,
                        ops.broadcast_to(log_concentrations[at], weight.shape) if is_scale else getattr(found, name),
                    )
                )
        return keras.StatelessScope(values)


@compiled()
def as_stored(parts: Sequence[Parts]) -> list[Parts]:
    return [
        Parts(
            ops.transpose(directions),
            alpha * float(alpha.shape[-1]),
            None if supports is None else ops.cast(supports, "float32"),
            beta * float(beta.shape[-1]),
        )
        for directions, alpha, supports, beta in parts
    ]


class HeldOut(NamedTuple):
    """Clean images and occluded copies of them, none of which the fit has seen."""

    levels: Sequence[Level]
    rows: np.ndarray
    labels: np.ndarray
    clean: int  # how many of them are clean; those come first
    upright: int = 0  # and how many are behind another object; those come last

    def without_upright(self) -> "HeldOut":
        kept = slice(len(self.rows) - self.upright)
        return HeldOut(self.levels, self.rows[kept], self.labels[kept], self.clean)

    def through(self, function: Callable[..., Sequence[Tensor]], *more: Tensor) -> list[Tensor]:
        """`function(vectors, norms, *more)`, a chunk at a time. `more` have a row for each image."""
        outputs, places = [], np.arange(len(self.rows))
        for chunk in in_chunks(places):
            vectors = [take(level.vectors, self.rows[chunk]) for level in self.levels]
            norms = [level.norms[self.rows[chunk]] for level in self.levels]
            outputs.append(function(vectors, norms, *(take(part, chunk) for part in more)))
        return [take(concatenated(parts), places) for parts in zip(*outputs, strict=True)]


@compiled()
def scores(
    spec: HeadSpec,
    shared: Sequence[Parts],
    mixtures: Sequence[Sequence[Tensor]],
    log_concentrations: Tensor,
    priors: Tensor,
    vectors: Sequence[Tensor],
    norms: Sequence[Tensor],
) -> list[Tensor]:
    """`(B, candidates, C)`, for each of the `mixtures`, with each row of `log_concentrations`, with each prior.

    They are one function so that the compiler finds what they have in common, the cosines above all.
    """
    head, found, zero = spec.head, [], ops.zeros((), "float32")
    for alphas, scales in itertools.product(mixtures, ops.unstack(log_concentrations)):
        parts = [one._replace(mixtures=alpha) for one, alpha in zip(shared, alphas, strict=True)]
        with spec.with_weights(parts, scales, zero):
            groups = head.combine(head.likelihoods(vectors), norms)
            for prior in ops.unstack(priors):
                found.append(sum(head.reasoning.scores(x.objects, x.occluders + prior, x.importance) for x in groups))
    return [ops.stack(found, axis=1)]


@compiled()
def explanations(
    spec: HeadSpec,
    parts: Sequence[Parts],
    log_concentrations: Tensor,
    prior_log_odds: Tensor,
    expected_evidence: Tensor,
    vectors: Sequence[Tensor],
    norms: Sequence[Tensor],
    judged: Tensor,
) -> list[Tensor]:
    """The scores; and for the `judged` class the posterior map, the calibrated maps' features, and the mismatch."""
    head = spec.head
    with spec.with_weights(parts, log_concentrations, prior_log_odds):
        found = head.likelihoods(vectors)
        result = head.reason(head.combine(found, norms), None, judged)
        features = head.occlusion_map.features(found, norms, vectors[0], result)
        mismatch = head.novelty.mismatch(head.parts[-1], vectors[-1], result)
    with keras.StatelessScope([(head.presence.expected_evidence, expected_evidence)]):
        terms = head.presence.terms(features, result["evidence"], result["is_class"])
    return [result["scores"], result["occlusion"], features, terms, mismatch]


@compiled()
def discriminant_terms(
    spec: HeadSpec,
    analysis: Analysis,
    share_exponent: Tensor,
    min_visibility: Tensor,
    vectors: Sequence[Tensor],
    norms: Sequence[Tensor],
    maps: Tensor,
    colours: Tensor = None,
) -> list[Tensor]:
    """The discriminant's `terms` and its `gain`."""
    layer = spec.head.discriminant
    scales = (layer.share_exponent, share_exponent), (layer.min_visibility, min_visibility)
    with keras.StatelessScope([*analysis.weights_in(spec.head), *scales]):
        pooled = spec.head.pooled(vectors, norms, colours, maps)
        return [*layer.terms(pooled), layer.gain(pooled)]


@compiled()
def map_terms(spec: HeadSpec, vectors: Sequence[Tensor], _: Sequence[Tensor], features: Tensor, maps: Tensor) -> list:
    return [spec.head.occlusion_map.terms(features, vectors[0], maps)]
