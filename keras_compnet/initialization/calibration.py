"""Fits the head's scalar settings, its map and its unknown score to held-out images."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy import optimize, special
from sklearn.linear_model import LinearRegression, LogisticRegression

from keras_compnet._core import devices
from keras_compnet._core.devices import to_numpy
from keras_compnet.initialization.features import Level, select
from keras_compnet.initialization.fit import Fit
from keras_compnet.layers.joint_head import JointHead
from keras_compnet.layers.occlusion_map import ROUNDS, OcclusionMap

# The first of each is the starting point. Concentrations are for the finest layer, prior log odds for each layer.
_CONCENTRATIONS = (20.0, 14.0, 28.0)
_SMOOTHINGS = (1.0, 2.0)
_PRIOR_LOG_ODDS = (1.5, 0.5, 1.0, 2.0, 2.5)
_COARSE_CONCENTRATION = 0.75
# In the map's fit, all clean images together weigh this much beside the occluded ones.
_CLEAN_WEIGHT = 0.1
_CHUNK = 32


class Choice(NamedTuple):
    loss: float
    concentration: float
    smoothing: float
    prior_log_odds: float
    temperature: float


@dataclass
class HeldOut:
    """Clean images and occluded copies of them, none of which the fit has seen."""

    levels: Sequence[Level]
    labels: np.ndarray
    clean: int  # how many of them are clean; those come first


def fit_temperature(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The cross-entropy at the best temperature, and that temperature."""
    scores = scores.astype("float64") - scores.max(axis=1, keepdims=True)
    # Platt's correction keeps the temperature finite when every image is classified correctly.
    doubt = 1 / (len(labels) + 2)
    wanted = (1 - doubt) * scores[np.arange(len(labels)), labels] + doubt * scores.mean(axis=1)

    def loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        return float(np.mean(special.logsumexp(temperature * scores, axis=1) - temperature * wanted))

    best = optimize.minimize_scalar(loss, bounds=(-3, 6), method="bounded")
    return float(best.fun), float(np.exp(best.x))


class _Probe(keras.Model):
    """Runs `function(head, vectors, norms)` over the held-out images, with the head's weights of the moment."""

    def __init__(self, head: JointHead, function: Callable) -> None:
        super().__init__(dtype="float32")
        self.head, self.function, self.built = head, function, True
        # JAX would compile every operation by itself. Elsewhere, tracing costs more than it saves.
        self.run_eagerly = keras.backend.backend() != "jax"

    def call(self, inputs: Any) -> Any:
        return self.function(self.head, *inputs)

    def over(self, held: HeldOut) -> list[np.ndarray]:
        outputs, count = [], len(held.labels)
        for start in range(0, count, _CHUNK):
            # The last chunk wraps round, so that all have one shape.
            chunk = select(held.levels, np.arange(start, start + _CHUNK) % count)
            inputs = tuple(level.vectors for level in chunk), tuple(level.norms for level in chunk)
            outputs.append(devices.predict_once(self, inputs))
        return [np.concatenate(parts)[:count] for parts in zip(*outputs, strict=True)]


def _scores(priors: Sequence[float], head: JointHead, vectors: Sequence, norms: Sequence) -> tuple:
    objects, occluders, importance = head.combine(head.likelihoods(vectors), norms)
    occluders = occluders - head.reasoning.prior_log_odds
    return tuple(head.reasoning.reason(objects, occluders + prior, importance)["scores"] for prior in priors)


def _explanations(head: JointHead, vectors: Sequence, norms: Sequence) -> tuple:
    found = head.likelihoods(vectors)
    result = head.reasoning.reason(*head.combine(found, norms))
    cues = head.occlusion_map.cues(found, norms, vectors[0], result)
    return result["scores"], result["occlusion"], cues, head.novelty.mismatch(head.parts[-1], vectors[-1], result)


def _set_concentration(head: JointHead, concentration: float) -> None:
    for level, part in enumerate(head.parts):
        calibrated = concentration * (_COARSE_CONCENTRATION if level else 1)
        part.kernels.set_concentration(head.settings.concentration or calibrated)


def _fit_map(layer: OcclusionMap, held: HeldOut, cues: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Fit each round on the maps of the round before, and return the last maps."""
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
    layer.kernel.assign(np.concatenate([regression.coef_ for regression in regressions]))
    layer.bias.assign(np.concatenate([regression.intercept_ for regression in regressions]))
    return maps


def _calibrate_explanations(head: JointHead, held: HeldOut) -> None:
    scores, maps, cues, mismatches = _Probe(head, _explanations).over(held)
    if head.settings.calibrate_map:
        maps = _fit_map(head.occlusion_map, held, cues, maps)
    correct = scores.argmax(axis=1) == held.labels
    if correct.any():
        slope = LinearRegression().fit(maps.mean(axis=(1, 2))[correct, None], mismatches[correct]).coef_[0]
        head.novelty.allowance.assign(np.clip(slope, 0, 1))


def calibrate(head: JointHead, fit: Fit, held: HeldOut, search: bool) -> None:
    """Set whatever the head's settings leave open. Without `search`, keep the starting points."""
    settings, reach = head.settings, None if search else 1
    concentrations = [settings.concentration] if settings.concentration else _CONCENTRATIONS[:reach]
    smoothings = _SMOOTHINGS[:reach] if settings.smoothing is None else [settings.smoothing]
    priors = [len(head.shapes) * odds for odds in _PRIOR_LOG_ODDS[:reach]]
    priors = priors if settings.prior is None else [float(special.logit(settings.prior))]

    probe = _Probe(head, functools.partial(_scores, priors))

    def attempt(concentration: float, smoothing: float) -> Choice:
        _set_concentration(head, concentration)
        fits = zip((fit_temperature(scores, held.labels) for scores in probe.over(held)), priors, strict=True)
        return min(Choice(loss, concentration, smoothing, prior, temperature) for (loss, temperature), prior in fits)

    fit.assign(head.parts, smoothings[0])
    best = min(attempt(concentration, smoothings[0]) for concentration in concentrations)
    for smoothing in smoothings[1:]:
        fit.assign(head.parts, smoothing)
        best = min(best, attempt(best.concentration, smoothing))
    if best.smoothing != smoothings[-1]:
        fit.assign(head.parts, best.smoothing)
    _set_concentration(head, best.concentration)
    head.reasoning.prior_log_odds.assign(best.prior_log_odds)
    head.temperature.assign(settings.temperature or best.temperature)
    head.smoothing.assign(best.smoothing)
    _calibrate_explanations(head, held)
