import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_compnet._core import checks
from keras_compnet._core.math import first_maximum
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.layers.base import Float32Layer


class _Scores(NamedTuple):
    objects: Tensor  # (B, P, C M)
    baselines: Tensor  # (B, P, N), with the prior
    share: Tensor  # (B, 1, P), each position's weight in the mean
    visible: Tensor  # (B, 1, P)
    by_occluder: Tensor  # (B, N, C M)
    by_mixture: Tensor  # (B, C, M)
    scores: Tensor  # (B, C)


def judged_or_best(judged: Tensor, scores: Tensor) -> Tensor:
    """One-hot classes: those of `judged`, and the best of `scores` where it names none."""
    best = first_maximum(scores)
    return best if judged is None else judged + (1 - ops.sum(judged, axis=1, keepdims=True)) * best


def _with_surrogate_gradient(evidence: Tensor, margin: Tensor) -> Tensor:
    """`evidence`, with the gradient of a softened mean `margin` where it is zero.

    A mixture that loses to the occluder at every position, as all do at a random start, would otherwise never learn.
    """
    soft = ops.softplus(margin)
    return evidence + ops.cast(evidence <= 0, "float32") * (soft - ops.stop_gradient(soft))


@keras.saving.register_keras_serializable(package="keras_compnet")
class OcclusionReasoning(Float32Layer):
    """Lets object and occluder compete at each position: `s_y = max_m mean_p max(E + log(1 − π), O + log π)`.

    Maps `[E, O]`, of shapes `(B, H, W, C, M)` and `(B, H, W, N)`, to `(B, C)` scores. The call also
    takes two optional `(B, H, W)` maps: `importance`, which weights the mean over positions, and
    `hidden`, which is 1 where a position is known to be occluded.

    Args:
        prior: `π`.
        occluder_choice: Pick the occluder `n` at each `"position"`, or once for the `"image"`.
        return_maps: Return a dict of `scores`; `occlusion`, `(B, H, W)`, the posterior probability
            under the winning class and mixture; `mixtures`, `(B, C)`, each class's best; and
            `visible_likelihood`, `(B, C)`, the input of `MixtureLoss`.

    >>> OcclusionReasoning()([keras.ops.ones((2, 3, 5, 4, 2)), keras.ops.ones((2, 3, 5, 1))]).shape == (2, 4)
    True
    """

    saved_as = "reasoning"
    configured = ("prior", "occluder_choice", "return_maps")

    def __init__(
        self, *, prior: float = 0.6, occluder_choice: str = "position", return_maps: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.initial_prior = checks.between("prior", prior, 0, 1)
        self.occluder_choice = checks.one_of("occluder_choice", occluder_choice, ["position", "image"])
        self.return_maps = return_maps

    def build(self, input_shape: Sequence[Shape]) -> None:
        if len(input_shape) != 2:
            raise ValueError(f"OcclusionReasoning takes a list [objects, occluders]. Received shapes: {input_shape}")
        objects, occluders = input_shape
        checks.rank("OcclusionReasoning", objects, "batch, height, width, classes, mixtures", slice(1, None))
        checks.rank("OcclusionReasoning", occluders, "batch, height, width, occluders", slice(1, None))
        if tuple(objects[1:3]) != tuple(occluders[1:3]):
            raise ValueError(f"Both inputs must be on the same grid. Received shapes: {input_shape}")
        self.prior_log_odds = self.add_state(
            "prior_log_odds", (), math.log(self.initial_prior / (1 - self.initial_prior))
        )

    @property
    def prior(self) -> Tensor:
        return ops.sigmoid(self.prior_log_odds)

    def cell_odds(self, objects: Tensor, occluders: Tensor) -> Tensor:
        """`(B, H, W, C)` log odds of each class against an occluder, when every cell picks its own `m` and `n`."""
        return ops.max(objects, axis=-1) - ops.max(occluders, axis=-1, keepdims=True) - self.prior_log_odds

    def _compete(self, objects: Tensor, occluders: Tensor, importance: Tensor, hidden: Tensor, revive: bool) -> _Scores:
        _, height, width, classes, mixtures = objects.shape
        positions = height * width
        objects = ops.reshape(objects, (-1, positions, classes * mixtures))
        occluders = ops.reshape(occluders, (-1, positions, occluders.shape[-1]))
        if self.occluder_choice == "position":
            occluders = ops.max(occluders, axis=-1, keepdims=True)
        baselines = occluders + self.prior_log_odds
        share = ops.ones_like(ops.swapaxes(baselines[..., :1], 1, 2))
        visible = share if hidden is None else 1 - ops.reshape(hidden, (-1, 1, positions))
        if importance is not None:
            share = ops.reshape(importance, (-1, 1, positions)) + 1e-12
        share = share / ops.sum(share, axis=-1, keepdims=True)

        # max(E, R) = R + relu(E - R), and the second term is the evidence for the object.
        weights = share * visible
        evidence = ops.concatenate(
            [ops.matmul(weights, ops.relu(objects - baselines[..., n, None])) for n in range(baselines.shape[-1])],
            axis=1,
        )
        if revive:
            evidence = _with_surrogate_gradient(
                evidence, ops.matmul(weights, objects) - ops.swapaxes(ops.matmul(weights, baselines), 1, 2)
            )
        by_occluder = evidence + ops.swapaxes(ops.matmul(share, baselines), 1, 2)
        by_mixture = ops.reshape(ops.max(by_occluder, axis=1), (-1, classes, mixtures))
        scores = ops.max(by_mixture, axis=-1) - ops.softplus(self.prior_log_odds)
        return _Scores(objects, baselines, share, visible, by_occluder, by_mixture, scores)

    def scores(
        self, objects: Tensor, occluders: Tensor, importance: Tensor = None, hidden: Tensor = None, revive: bool = False
    ) -> Tensor:
        return self._compete(objects, occluders, importance, hidden, revive).scores

    def reason(
        self,
        objects: Tensor,
        occluders: Tensor,
        importance: Tensor = None,
        hidden: Tensor = None,
        judged: Tensor = None,
        revive: bool = False,
    ) -> dict[str, Tensor]:
        """Everything that the competition yields. A compiled graph drops what goes unused.

        The maps are those of the best class, or of the class that a one-hot row of `judged` names. `revive` is for
        weights that may have started at random.
        """
        _, height, width, classes, mixtures = objects.shape
        scored, positions = self._compete(objects, occluders, importance, hidden, revive), height * width
        objects, baselines, share, visible, by_occluder, by_mixture, scores = scored
        is_best, is_class = first_maximum(by_mixture), judged_or_best(judged, scores)
        is_winner = ops.reshape(is_class[..., None] * is_best, (-1, classes * mixtures, 1))
        if baselines.shape[-1] > 1:
            chosen = ops.swapaxes(first_maximum(ops.swapaxes(by_occluder, 1, 2)), 1, 2)
            baseline, winning_occluder = ops.matmul(baselines, chosen), ops.matmul(chosen, is_winner)
        else:
            baseline, winning_occluder = baselines, ops.ones_like(is_winner[:, :1])
        seen = ops.matmul(visible, objects * ops.cast(objects >= baseline, "float32")) / positions
        margin = ops.matmul(objects, is_winner) - ops.matmul(baselines, winning_occluder)
        margin, share, visible = (ops.reshape(x, (-1, height, width)) for x in (margin, share, visible))
        return {
            "scores": scores,
            "occlusion": 1 - visible * ops.sigmoid(margin),
            "mixtures": ops.argmax(by_mixture, axis=-1),
            "visible_likelihood": ops.sum(ops.reshape(seen, (-1, classes, mixtures)) * is_best, axis=-1),
            "evidence": share * visible * ops.relu(margin),
            "is_class": is_class,
            "winner": is_winner,
            "winning_occluder": winning_occluder,
        }

    def call(self, inputs: Sequence[Tensor], importance: Tensor = None, hidden: Tensor = None) -> Tensor:
        if not self.return_maps:
            return self.scores(inputs[0], inputs[1], importance, hidden, revive=True)
        result = self.reason(inputs[0], inputs[1], importance, hidden, revive=True)
        return {name: result[name] for name in ("scores", "occlusion", "mixtures", "visible_likelihood")}
