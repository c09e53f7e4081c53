"""Fits the head's scalar settings, its map and its unknown score to held-out images."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from scipy import optimize, special
from sklearn.linear_model import LinearRegression, LogisticRegression

from keras_compnet._core import devices
from keras_compnet._core.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.initialization.counts import Counts
from keras_compnet.initialization.features import Level, select
from keras_compnet.initialization.result import NOT_MEASURED, Calibration, assign_parts
from keras_compnet.layers.compnet_head import CompNetHead, head_with
from keras_compnet.layers.head_settings import HeadSettings
from keras_compnet.layers.occlusion_map import ROUNDS, OcclusionMap

# The first of each is the starting point. Concentrations are for the finest layer, prior log odds for each layer.
_CONCENTRATIONS = (20.0, 14.0, 28.0)
_SMOOTHINGS = (1.0, 2.5, 6.0)
_PRIOR_LOG_ODDS = (1.5, 0.5, 1.0, 2.0, 2.5)
_COARSE_CONCENTRATION = 0.75
# In the map's fit, all clean images together weigh this much beside the occluded ones.
_CLEAN_WEIGHT = 0.1
_CHUNK, _MOST_CLEAN, _FEWEST_TO_SEARCH = 32, 192, 32


class Choice(NamedTuple):
    loss: float
    concentration: float
    smoothing: float
    prior_log_odds: float
    temperature: float


class HeldOut(NamedTuple):
    """Clean images and occluded copies of them, none of which the fit has seen."""

    levels: Sequence[Level]
    labels: np.ndarray
    clean: int  # how many of them are clean; those come first


def fit_temperature(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """The cross-entropy at the best temperature, and that temperature."""
    scores = scores.astype("float64") - scores.max(axis=1, keepdims=True)
    # Platt's correction keeps the temperature finite when every image is classified correctly.
    doubt = 1 / (len(labels) + 2)
    wanted = (1 - doubt) * scores[np.arange(len(labels)), labels] + doubt * scores.mean(axis=1)

    def loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        return float(
            np.average(special.logsumexp(temperature * scores, axis=1) - temperature * wanted, weights=weights)
        )

    best = optimize.minimize_scalar(loss, bounds=(-3, 6), method="bounded")
    return float(best.fun), float(np.exp(best.x))


class _Probe(keras.Model):
    """Runs `function(head, vectors, norms)` over the held-out images, with the head's weights of the moment."""

    def __init__(self, head: CompNetHead, function: Callable) -> None:
        super().__init__(dtype="float32", name="probe")
        self.head, self.function, self.built = head, function, True
        # JAX would compile every operation by itself. Elsewhere, tracing costs more than it saves.
        self.run_eagerly = keras.backend.backend() != "jax"

    def call(self, inputs: Tensor) -> Tensor:
        return self.function(self.head, *inputs)

    def over(self, held: HeldOut) -> list[np.ndarray]:
        outputs, count = [], len(held.labels)
        for start in range(0, count, _CHUNK):
            # The last chunk wraps round, so that all have one shape.
            chunk = select(held.levels, np.arange(start, start + _CHUNK) % count)
            inputs = tuple(level.vectors for level in chunk), tuple(level.norms for level in chunk)
            outputs.append(devices.predict_once(self, inputs))
        return [np.concatenate(parts)[:count] for parts in zip(*outputs, strict=True)]


def _scores(priors: Sequence[float], head: CompNetHead, vectors: Sequence, norms: Sequence) -> tuple:
    objects, occluders, importance = head.combine(head.likelihoods(vectors), norms)
    occluders = occluders - head.reasoning.prior_log_odds
    return tuple(head.reasoning.reason(objects, occluders + prior, importance)["scores"] for prior in priors)


def _explanations(head: CompNetHead, vectors: Sequence, norms: Sequence) -> tuple:
    found = head.likelihoods(vectors)
    result = head.reasoning.reason(*head.combine(found, norms))
    cues = head.occlusion_map.cues(found, norms, vectors[0], result)
    return result["scores"], result["occlusion"], cues, head.novelty.mismatch(head.parts[-1], vectors[-1], result)


def _log_concentrations(settings: HeadSettings, levels: int, finest: float) -> list[float]:
    return [math.log(settings.concentration or finest * (_COARSE_CONCENTRATION if at else 1)) for at in range(levels)]


def _candidates(settings: HeadSettings, levels: int, search: bool) -> tuple[Sequence[float], ...]:
    """Concentrations, smoothings and prior log odds. Without `search`, only the starting points."""
    reach = None if search else 1
    priors = [levels * odds for odds in _PRIOR_LOG_ODDS[:reach]]
    return (
        [settings.concentration] if settings.concentration else _CONCENTRATIONS[:reach],
        _SMOOTHINGS[:reach] if settings.smoothing is None else [settings.smoothing],
        priors if settings.prior is None else [float(special.logit(settings.prior))],
    )


def _choose_scales(trial: CompNetHead, counts: Counts, held: HeldOut, search: bool) -> Choice:
    """Tries values on `trial`, and leaves it with the parts of the best smoothing."""
    concentrations, smoothings, priors = _candidates(trial.settings, len(held.levels), search)
    probe = _Probe(trial, functools.partial(_scores, priors))

    def attempt(concentration: float, smoothing: float) -> Choice:
        Calibration(_log_concentrations(trial.settings, len(held.levels), concentration)).assign(trial)
        fits = zip(
            (fit_temperature(scores, held.labels, held.levels[0].weight) for scores in probe.over(held)),
            priors,
            strict=True,
        )
        return min(Choice(loss, concentration, smoothing, prior, temperature) for (loss, temperature), prior in fits)

    assign_parts(trial, counts.parts(smoothings[0]))
    best = min(attempt(concentration, smoothings[0]) for concentration in concentrations)
    for smoothing in smoothings[1:]:
        assign_parts(trial, counts.parts(smoothing))
        best = min(best, attempt(best.concentration, smoothing))
    if best.smoothing != smoothings[-1]:
        assign_parts(trial, counts.parts(best.smoothing))
    return best


def _choose_prior(kept: Calibration, trial: CompNetHead, counts: Counts, held: HeldOut, search: bool) -> Calibration:
    """With its temperature, at the concentrations and smoothing of `kept`."""
    # The trial has other kernels than the head, so they share the mean concentration.
    scales = Calibration([float(np.mean(one)) for one in kept.log_concentrations], kept.smoothing)
    assign_parts(trial, counts.parts(float(kept.smoothing)))
    scales.assign(trial)
    priors = _candidates(trial.settings, len(held.levels), search)[2]
    fits = (
        fit_temperature(scores, held.labels, held.levels[0].weight)
        for scores in _Probe(trial, functools.partial(_scores, priors)).over(held)
    )
    (_, temperature), prior = min(zip(fits, priors, strict=True))
    return scales._replace(prior_log_odds=prior, temperature=trial.settings.temperature or temperature)


def _fit_map(layer: OcclusionMap, held: HeldOut, cues: np.ndarray, maps: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fit each round on the maps of the round before. Returns the kernel, the bias and the last maps."""
    finest, regressions = held.levels[0], []
    sizes = [held.clean, len(held.labels) - held.clean]
    weights = np.repeat([_CLEAN_WEIGHT * sizes[1] / sizes[0], 1], sizes)[:, None, None]
    # Each cell appears as hidden and as visible, weighted by how much of it is each.
    weights = np.ravel([weights * finest.hidden, weights * (1 - finest.hidden)])
    for _ in range(ROUNDS):
        terms = to_numpy(layer.terms(cues, finest.vectors, maps)).reshape(maps.size, -1).astype("float64")
        regression = LogisticRegression(solver="newton-cholesky")
        regressions.append(regression.fit(np.tile(terms, (2, 1)), np.repeat([1, 0], len(terms)), weights))
        maps = regression.predict_proba(terms)[:, 1].reshape(maps.shape).astype("float32")
    return np.concatenate([x.coef_ for x in regressions]), np.concatenate([x.intercept_ for x in regressions]), maps


def _with_explanations(scales: Calibration, trial: CompNetHead, held: HeldOut) -> Calibration:
    """`scales`, with the map, the unknown score's allowance and the accuracy that they give."""
    scales.assign(trial)
    scores, maps, cues, mismatches = _Probe(trial, _explanations).over(held)
    if trial.settings.calibrate_map:
        kernel, bias, maps = _fit_map(trial.occlusion_map, held, cues, maps)
        scales = scales._replace(map_kernel=kernel, map_bias=bias)
    correct = scores.argmax(axis=1) == held.labels
    if correct.any():
        slope = LinearRegression().fit(maps.mean(axis=(1, 2))[correct, None], mismatches[correct]).coef_[0]
        scales = scales._replace(allowance=np.clip(slope, 0, 1))
    return scales._replace(held_out_accuracy=np.array([part.mean() for part in np.split(correct, [held.clean])]))


def calibrate(
    levels: Sequence[Level],
    labels: np.ndarray,
    occluders: Sequence[Level],
    held: np.ndarray,
    copies: Sequence[Level],
    sources: np.ndarray,
    settings: HeadSettings,
    rng: np.random.Generator,
    kept: Calibration | None = None,
) -> Calibration:
    """Choose what `settings` leave open, on the rows `held` and on the occluded `copies` of the rows `sources`.

    The concentrations and smoothing of `kept` are not chosen again.
    """

    def scales(concentration: float, smoothing: float, prior_log_odds: float, temperature: float = 1.0) -> Calibration:
        concentrations = _log_concentrations(settings, len(levels), concentration)
        return Calibration(concentrations, smoothing, prior_log_odds, settings.temperature or temperature)

    if not copies:
        return scales(*(values[0] for values in _candidates(settings, len(levels), False)))
    rest, clean = np.setdiff1d(np.arange(len(labels)), held), held[:_MOST_CLEAN] if len(held) else np.unique(sources)
    counts = Counts.of(select(levels, rest), labels[rest], occluders, settings, rng)
    both = [level[clean].followed_by(copy) for level, copy in zip(levels, copies, strict=True)]
    held_out = HeldOut(both, labels[np.concatenate([clean, sources])], len(clean))
    # The features are whitened already.
    trial = head_with(dataclasses.replace(settings, whiten=False), len(counts.classes), [x.vectors.shape for x in both])
    search = len(held) >= _FEWEST_TO_SEARCH
    if kept:
        chosen = _choose_prior(kept, trial, counts, held_out, search)
    else:
        chosen = scales(*_choose_scales(trial, counts, held_out, search)[1:])
    found = _with_explanations(chosen, trial, held_out)
    return found if len(held) else found._replace(held_out_accuracy=NOT_MEASURED)
