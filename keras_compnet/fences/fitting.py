"""Gives the fence finder its trained weights, and sets its gates on the user's images."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from keras_compnet._backend import devices
from keras_compnet._backend.compiling import program_of
from keras_compnet.fences.finder import SEGMENTER, FenceFinder
from keras_compnet.fences.segmenter import WEIGHTS_FILE
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.occlusion.recipes import FENCE, FOLIAGE, PAINTED, SOLID, WIRE
from keras_compnet.occlusion.sampler import OccluderSampler, occluded_copies
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import in_groups

# The gates learn from the photos, and from this many rounds of these copies. None stands for no occluder.
_GATE_MIX, _GATE_ROUNDS = [WIRE, None, FOLIAGE, SOLID, FENCE, None, WIRE, FOLIAGE, PAINTED] * 2, 28
# The first gate lets pass at most this share of the photos, and asks for these log odds even if none would pass.
_FALSE_ALARM_RATE, _MIN_LOG_ODDS = 0.01, 0.5
# Where something hides the object anyway, a missed fence costs more than pixels that are painted over in vain.
_MIN_LOG_ODDS_IF_OCCLUDED = -1.0


def _gates(finder: FenceFinder, sampler: OccluderSampler) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the thresholds of the two logistic regressions that decide whether an image has a fence."""
    summarize, count = program_of(finder, FenceFinder.summarize), len(sampler.photos)
    found = [summarize(np.stack(group)) for group in in_groups(sampler.photos, len(_GATE_MIX))]
    found += [summarize(occluded_copies(_GATE_MIX, sampler)[0]) for _ in range(_GATE_ROUNDS)]
    features, kinds = np.concatenate(list(map(devices.to_numpy, found))), [None] * count + _GATE_MIX * _GATE_ROUNDS
    fenced, clean = np.array([(kind in (WIRE, FENCE, PAINTED, FOLIAGE), kind is None) for kind in kinds]).T
    centre, scales = features.mean(axis=0, dtype="float64"), features.std(axis=0) + 0.05
    features, rows = (features - centre) / scales, fenced | clean
    regression = LogisticRegression(C=0.05, class_weight="balanced", solver="newton-cholesky")
    # On the photos that it has learnt from, a gate would look stricter than it is.
    odds = cross_val_predict(regression, features[rows], fenced[rows], cv=4, method="decision_function")[:count]
    # This is the split-conformal quantile, whose rate holds for new photos too.
    least = max(np.sort(odds)[-max(int(_FALSE_ALARM_RATE * (count + 1)), 1)], _MIN_LOG_ODDS)
    gates, thresholds = [], []
    for among, log_odds in ((rows, least), (~clean, _MIN_LOG_ODDS_IF_OCCLUDED)):
        gates.append(regression.fit(features[among], fenced[among]).coef_[0] / scales)
        thresholds.append(gates[-1] @ centre - regression.intercept_[0] + log_odds)
    return np.transpose(gates), np.array(thresholds)


def fit_finder(photos: Sequence[np.ndarray], own: OwnPictures, seed: int) -> list[np.ndarray]:
    """A `FenceFinder`'s weights. It leaves nearly all of `photos` alone, so that striped objects are safe."""
    finder = FenceFinder(photos[0].shape)
    with np.load(WEIGHTS_FILE) as trained:
        finder.segmenter.set_weights([trained[weight.name] for weight in finder.segmenter.weights])
    resized = [letterbox.resize(photo, finder.size) for photo in photos]
    gates, thresholds = _gates(finder, OccluderSampler(np.random.default_rng(seed), own, resized))
    finder.gates.assign(gates.astype("float32"))
    finder.gate_thresholds.assign(thresholds.astype("float32"))
    finder.learnt.assign(float(SEGMENTER))
    return finder.get_weights()
