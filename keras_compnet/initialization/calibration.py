"""Fits the head's scalar settings, its map and its unknown score to held-out images."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.head.discriminant import MIN_VISIBILITY, SHARE_EXPONENT
from keras_compnet.head.occlusion_map import ROUNDS
from keras_compnet.head.presence import Presence
from keras_compnet.head.settings import HeadSettings
from keras_compnet.initialization import trial
from keras_compnet.initialization.counts import Counts
from keras_compnet.initialization.decay import Examples, choose_decay
from keras_compnet.initialization.discriminant import Moments
from keras_compnet.initialization.features import Level
from keras_compnet.initialization.regression import fit_blend, fit_logistic, fit_temperatures
from keras_compnet.initialization.result import NOT_MEASURED, Analysis, Calibration, HeadFit, Parts
from keras_compnet.initialization.trial import HeadSpec, HeldOut

# The first of each is the starting point. Concentrations are for the finest layer, prior log odds for each layer.
_CONCENTRATIONS = (20.0, 14.0, 28.0)
_SMOOTHINGS = (1.0, 2.5, 6.0)
_PRIOR_LOG_ODDS = (1.5, 0.5, 1.0, 2.0, 2.5)
_COARSE_CONCENTRATION = 0.75
# In the map's fit, all clean images together weigh this much beside the occluded ones.
_CLEAN_WEIGHT = 0.1
# The same weight for the map of objects in front is higher, or it would mark part of every clean image as hidden.
_CLEAN_WEIGHT_FOR_OBJECTS = 2.0
# The head gets more images than the trial fit, and is right more often. Its temperature grows by this power of that.
_TEMPERATURE_POWER = 0.25
_MAX_CLEAN, _MAX_SEEN, _MIN_SEARCH_IMAGES, _MANY_CLASSES = 192, 512, 32, 4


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
    upright: int  # how many of the copies, the last ones, are behind another object

    def by_class(self, without: Sequence[int] | np.ndarray = ()) -> list[np.ndarray]:
        return [np.setdiff1d(np.flatnonzero(self.labels == label), without) for label in np.unique(self.labels)]


def _log_concentrations(settings: HeadSettings, levels: int, finest: float) -> list[float]:
    return [math.log(settings.concentration or finest * (_COARSE_CONCENTRATION if at else 1)) for at in range(levels)]


def _candidates(settings: HeadSettings, levels: int, search: bool) -> tuple[Sequence[float], ...]:
    """The concentrations, smoothings and prior log odds to try. Without `search`, only the starting points."""
    reach = None if search else 1
    priors = [(levels if settings.joint_layers else 1) * odds for odds in _PRIOR_LOG_ODDS[:reach]]
    return (
        [settings.concentration] if settings.concentration else _CONCENTRATIONS[:reach],
        _SMOOTHINGS[:reach] if settings.smoothing is None else [settings.smoothing],
        priors if settings.prior is None else [float(special.logit(settings.prior))],
    )


def _choose(
    spec: HeadSpec,
    parts_at: Callable[[float], Sequence[Parts]],
    held: HeldOut,
    concentrations: Sequence[Sequence[float]],
    smoothings: Sequence[float],
    priors: Sequence[float],
) -> tuple[Choice, Sequence[Parts]]:
    """The best log concentrations at the first smoothing, then the best smoothing; each with its best prior."""

    def attempt(scales: Sequence[Sequence[float]], amounts: Sequence[float]) -> tuple[Choice, Sequence[Parts]]:
        parts = [trial.as_stored(parts_at(amount)) for amount in amounts]
        weights = parts[0], [[one.mixtures for one in levels] for levels in parts], np.array(scales), np.array(priors)
        [scores] = held.through(functools.partial(trial.scores, spec, *weights))
        losses, temperatures = map(to_numpy, fit_temperatures(scores, held.labels, held.levels[0].weight[held.rows]))
        amount, scale, prior = np.unravel_index(at := losses.argmin(), (len(amounts), len(scales), len(priors)))
        return Choice(losses[at], scales[scale], amounts[amount], priors[prior], temperatures[at]), parts[amount]

    found = [attempt(concentrations, smoothings[:1])]
    found += [attempt([found[0][0].log_concentrations], smoothings[1:])] if smoothings[1:] else []
    return min(found, key=lambda one: one[0].loss)


def _image_weights(held: HeldOut, clean: float, surfaces: float, upright: float) -> np.ndarray:
    """Each image's weight, from the total weight of each kind of image, which is given as a number of images."""
    sizes = np.array([held.clean, len(held.rows) - held.clean - held.upright, held.upright])
    return np.repeat(np.array([clean, surfaces, upright]) / np.maximum(sizes, 1), sizes)


def _fit_map(spec: HeadSpec, held: HeldOut, features: Tensor, maps: Tensor) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Fit each round on the maps of the round before. Returns the kernel, the bias and the last maps."""
    hidden, copies = held.levels[0].hidden[held.rows], len(held.rows) - held.clean - held.upright
    weights = _image_weights(held, _CLEAN_WEIGHT * copies, copies, 0)[:, None, None] * np.ones_like(hidden)
    kernels, biases = [], []
    for _ in range(ROUNDS):
        [terms] = held._replace(levels=held.levels[:1]).through(
            functools.partial(trial.map_terms, spec), features, maps
        )
        kernel, bias, maps = fit_logistic(terms, hidden, weights)
        kernels.append(to_numpy(kernel))
        biases.append(to_numpy(bias))
    return np.array(kernels), np.array(biases), maps


def _with_objects(scales: Calibration, held: HeldOut, terms: Tensor, surfaces: Tensor) -> Calibration:
    """`scales`, with the map of objects in front and the gate between it and that of `surfaces`."""
    hidden, count = held.levels[0].hidden[held.rows], held.upright
    weights = _image_weights(held, _CLEAN_WEIGHT_FOR_OBJECTS * count, 0, count)[:, None, None] * np.ones_like(hidden)
    objects = fit_logistic(terms, hidden, weights)[:2]
    is_surface, weights = _image_weights(held, 0, 1, 0) > 0, _image_weights(held, 2 * count, 3 * count, count)
    gate = fit_logistic(Presence.gate_terms(surfaces), is_surface, weights)[:2]
    names = "objects_kernel", "objects_bias", "gate_kernel", "gate_bias"
    return scales._replace(**dict(zip(names, map(to_numpy, (*objects, *gate)), strict=True)))


def _terms(spec: HeadSpec, analysis: Analysis, images: HeldOut, scores: Tensor, maps: Tensor) -> list[np.ndarray]:
    """The `(N, 3, C)` scores of the mixtures, the whole object and the tiles, and the inputs of the correction."""
    colours = [images.levels[0].colours[images.rows]] if spec.head.settings.colour else []
    of_chunk = functools.partial(
        trial.discriminant_terms, spec, analysis, *map(np.array, (SHARE_EXPONENT, MIN_VISIBILITY))
    )
    terms, inputs, gain = map(to_numpy, images.through(of_chunk, maps, *colours))
    return [np.concatenate([gain * to_numpy(scores)[:, None], terms], axis=1), inputs]


def _blended(held: HeldOut, terms: np.ndarray, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """The factors that make logits of the `terms`, and the weights of the images that set the confidence."""
    weights = held.levels[0].weight[held.rows]
    factors = fit_blend(terms, held.labels, weights, temperature)
    # Behind an object of another class either answer is fair, so those copies do not set the confidence.
    weights = weights * (_image_weights(held, 1, 1, 0) > 0)
    return factors * fit_blend((factors @ terms)[:, None], held.labels, weights, 1.0), weights


def _with_explanations(
    scales: Calibration,
    spec: HeadSpec,
    parts: Sequence[Parts],
    held: HeldOut,
    evidence: np.ndarray,
    analysis: Analysis | None,
    seen: HeldOut | None = None,
) -> Calibration:
    """`scales`, with the maps, the blend, the unknown score's allowance and the accuracy that they give.

    Given the images that the trial fit has `seen`, it also chooses the decay.
    """
    fitted = parts, np.array(scales.log_concentrations), np.array(scales.prior_log_odds), evidence
    explanations, classes = functools.partial(trial.explanations, spec, *fitted), spec.head.num_classes

    def explained(judged: np.ndarray) -> tuple:
        scores, maps, features, terms, mismatches = held.through(explanations, judged)
        *regression, maps = _fit_map(spec, held, features, maps) if spec.head.settings.calibrate_map else (0, 0, maps)
        return to_numpy(scores), regression, maps, terms, mismatches

    scores, regression, maps, terms, mismatches = explained(np.zeros((len(held.rows), classes)))
    if analysis:
        first_choice, (of_held, inputs) = scores.argmax(axis=1), _terms(spec, analysis, held, scores, maps)
        factors, weights = _blended(held, of_held, scales.temperature)
        # The blend is relative to the temperature, so that a given one still holds.
        scores, blend = factors @ of_held, factors / scales.temperature
        scales = scales._replace(
            blend=np.array([1 - blend[0], *blend[1:]]), share_exponent=SHARE_EXPONENT, min_visibility=MIN_VISIBILITY
        )
        if seen:
            finest, of_mixtures = seen.levels[0], seen.through(explanations, np.zeros((len(seen.rows), classes)))[0]
            of_seen, own = _terms(spec, analysis, seen, of_mixtures, finest.hidden[seen.rows])
            train = Examples(own, (factors @ of_seen).astype("float32"), seen.labels, finest.weight[seen.rows])
            scales = scales._replace(decay=choose_decay(train, Examples(inputs, scores, held.labels, weights)))
        if (scores.argmax(axis=1) != first_choice).any():
            # In use, the maps are those of the class that the whole model picks.
            _, regression, maps, terms, mismatches = explained(scores.argmax(axis=1)[:, None] == np.arange(classes))
    scales = scales._replace(map_kernel=regression[0], map_bias=regression[1])
    if held.upright:
        scales = _with_objects(scales, held, terms, maps)
    correct = (scores.argmax(axis=1) == held.labels)[: len(held.rows) - held.upright]
    if len(right := np.flatnonzero(correct)):
        shares = to_numpy(maps).mean(axis=(1, 2))[right]
        shares -= shares.mean()
        slope = shares @ to_numpy(mismatches)[right] / (shares @ shares + 1e-9)
        scales = scales._replace(allowance=np.clip(slope, 0, 1))
    kinds = np.split(correct, [held.clean])
    accuracy, images = np.array([[one.mean(), len(one)] for one in kinds]).T
    return scales._replace(held_out_accuracy=accuracy, held_out_images=images)


def _held_out(levels: Sequence[Level], rows: Rows, first_class: int = 0) -> HeldOut:
    clean = rows.held[:_MAX_CLEAN] if len(rows.held) else np.unique(rows.sources)
    labels = first_class + rows.labels[np.concatenate([clean, rows.sources])]
    return HeldOut(levels, np.concatenate([clean, rows.copies]), labels, len(clean), rows.upright)


def is_outgrown(known: int, added: int) -> bool:
    """Whether maps that were calibrated on `known` classes are wrong with `added` more.

    They compare the occluder with the average class, which is then another.
    """
    return known < _MANY_CLASSES or added >= known


def calibrate_added(
    spec: HeadSpec, levels: Sequence[Level], rows: Rows, rng: np.random.Generator, old: HeadFit
) -> Calibration:
    """The calibration of `old`, fitted again on the new classes alone, with the old ones as their rivals."""
    settings, kept, known = spec.head.settings, old.calibration, len(old.images_per_class)
    counts = Counts.of(levels, rows.by_class(rows.held), rows.occluders, settings, spec.assignment, rng, old.parts)
    both = HeadFit(
        parts=[one.on_host() for one in counts.parts(float(kept.smoothing))], expectation=counts.expectation()
    )
    both, held = both.after(old), _held_out(levels, rows, known)
    # The new kernels get the mean concentration.
    scales = kept._replace(log_concentrations=[float(np.mean(one)) for one in kept.log_concentrations])
    analysis = None
    if len(rows.by_class()) >= known:
        # Most of the classes are new, so the confidence is set again too. One class had nothing to set it by.
        fixed: tuple = [scales.log_concentrations], [float(kept.smoothing)], [float(kept.prior_log_odds)]
        choice = _choose(spec, lambda _: both.parts, held.without_upright(), *fixed)[0]
        scales = scales._replace(temperature=choice.temperature, blend=np.zeros(3), share_exponent=0.0)
        if old.analysis and known > 1 and len(rows.held):
            rest = np.setdiff1d(np.arange(len(rows.labels)), rows.held)
            new = Moments(len(counts.classes), old.analysis, settings, levels, rest, rows.labels[rest]).analysis()
            analysis = new.after(old.analysis)
    evidence = both.expectation.evidence  # type: ignore[union-attr]
    found = _with_explanations(scales, spec, trial.as_stored(both.parts), held, evidence, analysis)
    found = found._replace(temperature=settings.temperature or found.temperature)
    return found._replace(
        log_concentrations=kept.log_concentrations, held_out_accuracy=NOT_MEASURED, held_out_images=NOT_MEASURED
    )


def calibrate(
    spec: HeadSpec, levels: Sequence[Level], rows: Rows, rng: np.random.Generator, kept: HeadFit | None = None
) -> Calibration:
    """Choose what the settings leave open. The concentrations, smoothing and expectation of `kept` stay."""
    settings = spec.head.settings
    concentrations, smoothings, priors = _candidates(settings, len(levels), len(rows.held) >= _MIN_SEARCH_IMAGES)
    scales = [_log_concentrations(settings, len(levels), one) for one in concentrations]
    if kept:
        # The trial has other kernels than the head, so they share the mean concentration.
        scales = [[float(np.mean(one)) for one in kept.calibration.log_concentrations]]
        smoothings = [float(kept.calibration.smoothing)]
    counts = Counts.of(levels, rows.by_class(rows.held), rows.occluders, settings, spec.assignment, rng)
    held = _held_out(levels, rows)
    if spec.head.num_classes > 1:
        choice, parts = _choose(spec, counts.parts, held.without_upright(), scales, smoothings, priors)
    else:
        # One class has no cross-entropy to choose by. The map's regression makes up for a prior that is off.
        choice, parts = Choice(0, scales[0], smoothings[0], priors[0], 1), trial.as_stored(counts.parts(smoothings[0]))
    expected = (kept and kept.expectation) or counts.expectation()
    analysis = seen = None
    # On its own training images the discriminant would look perfect.
    if settings.discriminant and len(rows.held) and spec.head.num_classes > 1:
        rest = np.setdiff1d(np.arange(len(rows.labels)), rows.held)
        analysis = Moments(spec.head.num_classes, expected, settings, levels, rest, rows.labels[rest]).analysis()
        if len(rows.held) >= _MIN_SEARCH_IMAGES:
            some = rest[np.unique(np.linspace(0, len(rest) - 1, _MAX_SEEN).astype(int))]
            seen = HeldOut(levels, some, rows.labels[some], len(some))
    found = _with_explanations(Calibration(*choice[1:]), spec, parts, held, expected.evidence, analysis, seen)
    gain = (len(rows.labels) / (len(rows.labels) - len(rows.held))) ** _TEMPERATURE_POWER
    found = found._replace(temperature=settings.temperature or gain * found.temperature)
    return found if len(rows.held) else found._replace(held_out_accuracy=NOT_MEASURED, held_out_images=NOT_MEASURED)


def as_set(settings: HeadSettings, levels: int) -> Calibration:
    """The calibration for settings that leave nothing to choose."""
    concentration, smoothing, prior = (values[0] for values in _candidates(settings, levels, False))
    return Calibration(
        _log_concentrations(settings, levels, concentration), smoothing, prior, settings.temperature or 1
    )
