"""Fits the head's scalar settings, its map and its unknown score to held-out images."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.initialization import trial
from keras_compnet.initialization.counts import Counts
from keras_compnet.initialization.features import Level
from keras_compnet.initialization.regression import fit_logistic, fit_temperatures
from keras_compnet.initialization.result import NOT_MEASURED, Calibration, Parts
from keras_compnet.initialization.trial import Form, HeldOut
from keras_compnet.layers.head_settings import HeadSettings
from keras_compnet.layers.occlusion_map import ROUNDS

# The first of each is the starting point. Concentrations are for the finest layer, prior log odds for each layer.
_CONCENTRATIONS = (20.0, 14.0, 28.0)
_SMOOTHINGS = (1.0, 2.5, 6.0)
_PRIOR_LOG_ODDS = (1.5, 0.5, 1.0, 2.0, 2.5)
_COARSE_CONCENTRATION = 0.75
# In the map's fit, all clean images together weigh this much beside the occluded ones.
_CLEAN_WEIGHT = 0.1
_MOST_CLEAN, _FEWEST_TO_SEARCH = 192, 32


class Choice(NamedTuple):
    loss: float
    log_concentrations: Sequence[float]
    smoothing: float
    prior_log_odds: float
    temperature: float


class Rows(NamedTuple):
    """Where each kind of image is in the levels."""

    labels: np.ndarray  # of the sample, which comes first
    held: np.ndarray
    occluders: np.ndarray
    copies: np.ndarray
    sources: np.ndarray  # the rows that those are copies of

    def by_class(self, without: Sequence[int] | np.ndarray = ()) -> list[np.ndarray]:
        return [np.setdiff1d(np.flatnonzero(self.labels == label), without) for label in np.unique(self.labels)]


def _log_concentrations(settings: HeadSettings, levels: int, finest: float) -> list[float]:
    return [math.log(settings.concentration or finest * (_COARSE_CONCENTRATION if at else 1)) for at in range(levels)]


def _candidates(settings: HeadSettings, levels: int, search: bool) -> tuple[Sequence[float], ...]:
    """Concentrations, smoothings and prior log odds. Without `search`, only the starting points."""
    reach = None if search else 1
    priors = [(levels if settings.joint_layers else 1) * odds for odds in _PRIOR_LOG_ODDS[:reach]]
    return (
        [settings.concentration] if settings.concentration else _CONCENTRATIONS[:reach],
        _SMOOTHINGS[:reach] if settings.smoothing is None else [settings.smoothing],
        priors if settings.prior is None else [float(special.logit(settings.prior))],
    )


def _choose(
    form: Form,
    counts: Counts,
    held: HeldOut,
    concentrations: Sequence[Sequence[float]],
    smoothings: Sequence[float],
    priors: Sequence[float],
) -> tuple[Choice, Sequence[Parts]]:
    """The best log concentrations at the first smoothing, then the best smoothing; each with its best prior."""

    def attempt(scales: Sequence[Sequence[float]], amounts: Sequence[float]) -> tuple[Choice, Sequence[Parts]]:
        parts = [trial.as_stored(counts.parts(amount)) for amount in amounts]
        weights = parts[0], [[one.mixtures for one in levels] for levels in parts], np.array(scales), np.array(priors)
        [scores] = held.through(functools.partial(trial.scores, form, *weights))
        losses, temperatures = map(to_numpy, fit_temperatures(scores, held.labels, held.levels[0].weight[held.rows]))
        amount, scale, prior = np.unravel_index(at := losses.argmin(), (len(amounts), len(scales), len(priors)))
        return Choice(losses[at], scales[scale], amounts[amount], priors[prior], temperatures[at]), parts[amount]

    found = [attempt(concentrations, smoothings[:1])]
    found += [attempt([found[0][0].log_concentrations], smoothings[1:])] if smoothings[1:] else []
    return min(found, key=lambda one: one[0].loss)


def _fit_map(form: Form, held: HeldOut, features: Tensor, maps: Tensor) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Fit each round on the maps of the round before. Returns the kernel, the bias and the last maps."""
    hidden, sizes = held.levels[0].hidden[held.rows], [held.clean, len(held.rows) - held.clean]
    weights = np.repeat([_CLEAN_WEIGHT * sizes[1] / sizes[0], 1], sizes)[:, None, None] * np.ones_like(hidden)
    kernels, biases = [], []
    for _ in range(ROUNDS):
        [terms] = held._replace(levels=held.levels[:1]).through(
            functools.partial(trial.map_terms, form), features, maps
        )
        kernel, bias, maps = fit_logistic(terms, hidden, weights)
        kernels.append(to_numpy(kernel))
        biases.append(to_numpy(bias))
    return np.array(kernels), np.array(biases), maps


def _with_explanations(scales: Calibration, form: Form, parts: Sequence[Parts], held: HeldOut) -> Calibration:
    """`scales`, with the map, the unknown score's allowance and the accuracy that they give."""
    weights = parts, np.array(scales.log_concentrations), np.array(scales.prior_log_odds)
    scores, maps, features, mismatches = held.through(functools.partial(trial.explanations, form, *weights))
    if form.head.settings.calibrate_map:
        kernel, bias, maps = _fit_map(form, held, features, maps)
        scales = scales._replace(map_kernel=kernel, map_bias=bias)
    correct = to_numpy(scores).argmax(axis=1) == held.labels
    if correct.any():
        shares = to_numpy(maps).mean(axis=(1, 2))[correct]
        shares -= shares.mean()
        slope = shares @ to_numpy(mismatches)[correct] / (shares @ shares + 1e-9)
        scales = scales._replace(allowance=np.clip(slope, 0, 1))
    kinds = np.split(correct, [held.clean])
    accuracy, images = np.array([[one.mean(), len(one)] for one in kinds]).T
    return scales._replace(held_out_accuracy=accuracy, held_out_images=images)


def calibrate(
    form: Form, levels: Sequence[Level], rows: Rows, rng: np.random.Generator, kept: Calibration | None = None
) -> Calibration:
    """Choose what the settings leave open. The concentrations and smoothing of `kept` are not chosen again."""
    settings = form.head.settings
    concentrations, smoothings, priors = _candidates(settings, len(levels), len(rows.held) >= _FEWEST_TO_SEARCH)
    scales = [_log_concentrations(settings, len(levels), one) for one in concentrations]
    if kept:
        # The trial has other kernels than the head, so they share the mean concentration.
        scales, smoothings = [[float(np.mean(one)) for one in kept.log_concentrations]], [float(kept.smoothing)]
    counts = Counts.of(levels, rows.by_class(rows.held), rows.occluders, settings, rng)
    clean = rows.held[:_MOST_CLEAN] if len(rows.held) else np.unique(rows.sources)
    labels = rows.labels[np.concatenate([clean, rows.sources])]
    held = HeldOut(levels, np.concatenate([clean, rows.copies]), labels, len(clean))
    if form.head.num_classes > 1:
        choice, parts = _choose(form, counts, held, scales, smoothings, priors)
    else:
        # One class has no cross-entropy to choose by. The map's regression makes up for a prior that is off.
        choice, parts = Choice(0, scales[0], smoothings[0], priors[0], 1), trial.as_stored(counts.parts(smoothings[0]))
    chosen = Calibration(*choice[1:-1], settings.temperature or choice.temperature)
    found = _with_explanations(chosen, form, parts, held)
    return found if len(rows.held) else found._replace(held_out_accuracy=NOT_MEASURED, held_out_images=NOT_MEASURED)


def as_set(settings: HeadSettings, levels: int) -> Calibration:
    """For settings that leave nothing open."""
    concentration, smoothing, prior = (values[0] for values in _candidates(settings, levels, False))
    return Calibration(
        _log_concentrations(settings, levels, concentration), smoothing, prior, settings.temperature or 1
    )
