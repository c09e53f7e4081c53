"""Trains the pixel maps on images whose true masks are known."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from keras_compnet._core.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.layers.colour_cues import fineness
from keras_compnet.layers.pixel_maps import UNITS, FenceFinder, MapRefiner, PixelMap

_PIXELS_EACH, _CHUNK, _ITERATIONS = 64, 16, 100
# The finder's threshold is at least the first, and so high that no more than this share of clean images pass it.
_LEAST_FINENESS, _FALSE_ALARMS = 0.12, 0.02


def in_chunks(count: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, count, _CHUNK)]


def _fit_round(
    layer: PixelMap, step: int, cues_of: Callable[[slice], Tensor], masks: np.ndarray, rng: np.random.Generator
) -> None:
    """`masks` are at the images' size, and are NaN where either answer is right."""
    terms, labels = [], []
    for rows in in_chunks(len(masks)):
        cues = to_numpy(cues_of(rows))
        images, places = np.arange(len(cues))[:, None], rng.random((2, len(cues), _PIXELS_EACH))
        down, across = (places * np.reshape(layer.grid, (2, 1, 1))).astype(int)
        terms.append(cues[images, :, down, across].reshape(-1, cues.shape[1]))
        down, across = (places * np.reshape(layer.frame, (2, 1, 1))).astype(int)
        labels.append(masks[rows][images, down, across].ravel())
    x, y = np.concatenate(terms), np.concatenate(labels)
    scaler, known = StandardScaler().fit(x), np.isfinite(y)
    network = MLPClassifier((UNITS,), solver="lbfgs", alpha=1.0, max_iter=_ITERATIONS, random_state=step)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        network.fit(scaler.transform(x[known]), y[known] > 0.5)
    kernel = network.coefs_[0].T / scaler.scale_
    found: Sequence = (
        np.pad(kernel, ((0, 0), (0, layer.kernel.shape[2] - kernel.shape[1]))),
        (network.intercepts_[0] - kernel @ scaler.mean_)[:, None],
        network.coefs_[1].T,
        network.intercepts_[1][0],
    )
    for weight, value in zip((layer.kernel, layer.bias, layer.output_kernel, layer.output_bias), found, strict=True):
        values = np.array(to_numpy(weight))
        values[step] = value
        weight.assign(values)


def fit_finder(images: np.ndarray, masks: np.ndarray, clean: np.ndarray, rng: np.random.Generator) -> FenceFinder:
    """A new finder. It leaves nearly all of `clean` alone, so objects that are striped themselves are safe."""
    finder = FenceFinder(images.shape[1:])
    for step in range(finder.rounds):
        _fit_round(finder, step, lambda rows, step=step: finder.cues(step, images[rows]), masks, rng)  # type: ignore[misc]
    alarms = np.concatenate([to_numpy(fineness(finder.guess(clean[rows]))) for rows in in_chunks(len(clean))])
    finder.threshold.assign(max(_LEAST_FINENESS, np.quantile(alarms, 1 - _FALSE_ALARMS, method="higher")))
    finder.learnt.assign(1.0)
    return finder


def fit_refiner(
    images: np.ndarray, masks: np.ndarray, coarse: np.ndarray, fences: np.ndarray | None, rng: np.random.Generator
) -> MapRefiner:
    """A new refiner, for the maps `coarse` and `fences` that a model gave for `images`."""
    refiner = MapRefiner(images.shape[1:])

    def cues_of(rows: slice) -> Tensor:
        return refiner.cues(images[rows], coarse[rows], None if fences is None else fences[rows])

    _fit_round(refiner, 0, cues_of, masks, rng)
    refiner.learnt.assign(1.0)
    return refiner
