"""Fits the head's scalar settings, its map and its unknown score to held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops
from scipy import optimize, special
from sklearn.linear_model import LinearRegression, LogisticRegression

from keras_compnet.batches import to_numpy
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

    clean: Sequence[Level]
    occluded: Sequence[Level]
    labels: np.ndarray  # the clean images', then the occluded ones'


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


def _chunks(levels: Sequence[Level]) -> list[list[Level]]:
    return [select(levels, slice(start, start + _CHUNK)) for start in range(0, len(levels[0]), _CHUNK)]


def _likelihoods(head: JointHead, chunk: Sequence[Level]) -> tuple[list, list]:
    found = head.likelihoods([ops.convert_to_tensor(level.vectors) for level in chunk])
    return found, [ops.convert_to_tensor(level.norms) for level in chunk]


def _set_concentration(head: JointHead, concentration: float) -> None:
    for level, part in enumerate(head.parts):
        calibrated = concentration * (_COARSE_CONCENTRATION if level else 1)
        part.kernels.set_concentration(head.settings.concentration or calibrated)


def _try(head: JointHead, held: HeldOut, concentration: float, smoothing: float, priors: Sequence[float]) -> Choice:
    _set_concentration(head, concentration)
    current = float(to_numpy(head.reasoning.prior_log_odds.value))
    scores: list[list[np.ndarray]] = [[] for _ in priors]
    for levels in (held.clean, held.occluded):
        for chunk in _chunks(levels):
            objects, occluders, importance = head.combine(*_likelihoods(head, chunk))
            for rows, prior in zip(scores, priors, strict=True):
                rows.append(
                    to_numpy(head.reasoning.reason(objects, occluders + (prior - current), importance)["scores"])
                )
    fits = [fit_temperature(np.concatenate(rows), held.labels) for rows in scores]
    return min(Choice(loss, concentration, smoothing, prior, t) for (loss, t), prior in zip(fits, priors, strict=True))


def _calibrate_explanations(head: JointHead, held: HeldOut) -> None:
    groups = held.clean, held.occluded
    chunks = [chunk for levels in groups for chunk in _chunks(levels)]
    cues, maps, mismatches, labels = [], [], [], []
    for chunk in chunks:
        found, norms = _likelihoods(head, chunk)
        result = head.reasoning.reason(*head.combine(found, norms))
        cues.append(head.occlusion_map.cues(found, norms, chunk[0].vectors, result))
        maps.append(to_numpy(result["occlusion"]))
        mismatches.append(to_numpy(head.novelty.mismatch(head.parts[-1], chunk[-1].vectors, result)))
        labels.append(to_numpy(result["scores"]).argmax(axis=1))
    if head.settings.calibrate_map:
        sizes = [levels[0].hidden.size for levels in groups]
        weights = np.repeat([_CLEAN_WEIGHT * sizes[1] / sizes[0], 1], sizes)
        maps = _fit_map(head.occlusion_map, [chunk[0] for chunk in chunks], cues, maps, weights)
    correct = np.concatenate(labels) == held.labels
    if correct.any():
        shares = np.concatenate(maps).mean(axis=(1, 2))[correct, None]
        slope = LinearRegression().fit(shares, np.concatenate(mismatches)[correct]).coef_[0]
        head.novelty.allowance.assign(np.clip(slope, 0, 1))


def _fit_map(layer: OcclusionMap, chunks: Sequence[Level], cues: list, maps: list, weights: np.ndarray) -> list:
    """Fit each round on the maps of the round before, and return the last maps."""
    hidden, regressions = np.concatenate([chunk.hidden.ravel() for chunk in chunks]), []
    for _ in range(ROUNDS):
        terms = [to_numpy(layer.terms(c, chunk.vectors, m)) for c, chunk, m in zip(cues, chunks, maps, strict=True)]
        cells = np.concatenate(terms, dtype="float64").reshape(len(hidden), -1)
        # Each cell appears as hidden and as visible, weighted by how much of it is each.
        regression = LogisticRegression(solver="newton-cholesky").fit(
            np.tile(cells, (2, 1)), np.repeat([1, 0], len(cells)), np.ravel([weights * hidden, weights * (1 - hidden)])
        )
        maps = [special.expit(x @ regression.coef_[0] + regression.intercept_[0]).astype("float32") for x in terms]
        regressions.append(regression)
    layer.kernel.assign(np.concatenate([regression.coef_ for regression in regressions]))
    layer.bias.assign(np.concatenate([regression.intercept_ for regression in regressions]))
    return maps


def calibrate(head: JointHead, fit: Fit, held: HeldOut, search: bool) -> None:
    """Set whatever the head's settings leave open. Without `search`, keep the starting points."""
    settings, reach = head.settings, None if search else 1
    concentrations = [settings.concentration] if settings.concentration else _CONCENTRATIONS[:reach]
    smoothings = _SMOOTHINGS[:reach] if settings.smoothing is None else [settings.smoothing]
    priors = [len(head.parts) * odds for odds in _PRIOR_LOG_ODDS[:reach]]
    priors = priors if settings.prior is None else [float(special.logit(settings.prior))]

    fit.assign(head.parts, smoothings[0])
    best = min(_try(head, held, concentration, smoothings[0], priors) for concentration in concentrations)
    for smoothing in smoothings[1:]:
        fit.assign(head.parts, smoothing)
        best = min(best, _try(head, held, best.concentration, smoothing, priors))
    if best.smoothing != smoothings[-1]:
        fit.assign(head.parts, best.smoothing)
    _set_concentration(head, best.concentration)
    head.reasoning.prior_log_odds.assign(best.prior_log_odds)
    head.temperature.assign(settings.temperature or best.temperature)
    head.smoothing.assign(best.smoothing)
    _calibrate_explanations(head, held)
