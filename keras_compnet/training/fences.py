"""Fits the fence finder and the map's refiner, on occluded copies of a sample of the training images."""

import functools
import heapq
import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Shape, Tensor
from keras_compnet._inputs import sketch
from keras_compnet.backbones.caching import feature_function
from keras_compnet.inference.explaining import unrefined
from keras_compnet.inference.network import Network
from keras_compnet.initialization.sampling import weighted_crops
from keras_compnet.layers.colour_features import fineness
from keras_compnet.layers.fences import UNITS, FenceFinder, MapRefiner, PixelClassifier
from keras_compnet.occlusion.layer import occlusion_suspended
from keras_compnet.occlusion.recipes import BUSH, FENCE, SOLID, Recipe
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch
from keras_compnet.training.source import Source

_PHOTOS, _FENCE_SAMPLES, _CLEAN_CHECKS, _MAP_SAMPLES = 256, 512, 128, 256
_PIXELS_EACH, _CHUNK, _ITERATIONS = 64, 16, 100
# The finder's threshold is at least the first, and so high that no more than this share of clean images pass it.
_LEAST_FINENESS, _FALSE_ALARMS = 0.12, 0.02
# None is a clean image.
_FOR_FINDER = [FENCE, None, FENCE, SOLID, FENCE, None, FENCE, BUSH]
_FOR_REFINER = [SOLID, None, SOLID, FENCE, SOLID, BUSH, SOLID, BUSH]


def _lot(one: Batch) -> float:
    """Drawn from the pixels, so that a resumed run, whose data is shuffled otherwise, gets the same sample."""
    return -math.log(float(sketch.hash_of(one)) + 1e-12) / one.weight


@occlusion_suspended()
def sample_photos(source: Source, image_shape: Shape) -> list[np.ndarray]:
    # Copies, since a view would keep its whole batch in memory.
    sample = heapq.nsmallest(_PHOTOS, (one[[0]] for one in weighted_crops(source.read())), key=_lot)
    return [letterbox.resize(one.images[0], image_shape) for one in sample]


def _shifted(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """And perhaps mirrored, since the head knows its training images too well for its maps to be typical.

    It is never resampled: softer photos would teach the networks that whatever is sharp is an occluder.
    """
    (height, width), (down, across) = photo.shape[:2], np.array(photo.shape[:2]) // 12
    padded = np.pad(photo, [(down, down), (across, across), (0, 0)], "reflect")
    top, left = rng.integers(2 * down + 1), rng.integers(2 * across + 1)
    return padded[top : top + height, left : left + width][:, :: rng.choice([-1, 1])]


def _samples(recipes: Sequence[Recipe | None], sampler: OccluderSampler) -> tuple[np.ndarray, np.ndarray]:
    """An image and its true mask for each recipe."""
    photos, rng = sampler.photos, sampler.rng
    images = np.stack([_shifted(photos[int(rng.integers(len(photos)))], rng) for _ in recipes])
    masks = np.zeros(images.shape[:3], "float16")
    for row, recipe in enumerate(recipes):
        if recipe is not None:
            images[row], masks[row] = sampler.occlude(images[row], recipe)
    return images, masks


def _chunks(count: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, count, _CHUNK)]


def _fit_round(
    layer: PixelClassifier,
    step: int,
    features_of: Callable[[slice], Tensor],
    masks: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """`masks` are at the images' size, and are NaN where either answer is right."""
    terms, labels = [], []
    for rows in _chunks(len(masks)):
        features = to_numpy(features_of(rows))
        images, places = np.arange(len(features))[:, None], rng.random((2, len(features), _PIXELS_EACH))
        down, across = (places * np.reshape(layer.grid, (2, 1, 1))).astype(int)
        terms.append(features[images, :, down, across].reshape(-1, features.shape[1]))
        down, across = (places * np.reshape(layer.image_size, (2, 1, 1))).astype(int)
        labels.append(masks[rows][images, down, across].ravel())
    x, y = np.concatenate(terms), np.concatenate(labels)
    scaler, known = StandardScaler().fit(x), np.isfinite(y)
    network = MLPClassifier((UNITS,), solver="lbfgs", alpha=1.0, max_iter=_ITERATIONS, random_state=step)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(scaler.transform(x[known]), y[known] > 0.5)
    kernel = network.coefs_[0].T / scaler.scale_
    for weight, value in (
        (layer.kernel, np.pad(kernel, ((0, 0), (0, layer.kernel.shape[2] - kernel.shape[1])))),
        (layer.bias, (network.intercepts_[0] - kernel @ scaler.mean_)[:, None]),
        (layer.output_kernel, network.coefs_[1].T),
        (layer.output_bias, network.intercepts_[1][0]),
    ):
        values = np.array(to_numpy(weight))
        values[step] = value
        weight.assign(values)
    layer.learnt.assign(1.0)


def fit_finder(network: Network, photos: Sequence[np.ndarray], source: Source) -> list[np.ndarray]:
    """Its weights. It leaves nearly all of `photos` alone, so objects that are striped themselves are safe."""
    finder, rng = FenceFinder(network.image_shape), np.random.default_rng(source.seed)
    recipes = _FOR_FINDER * (_FENCE_SAMPLES // len(_FOR_FINDER))
    images, masks = _samples(recipes, OccluderSampler(rng, source.occluders.pictures, photos))
    # Other occluders are no fences, but on most of their pixels a mistake is free.
    free = np.where(rng.random(masks.shape[1:]) < 0.9, np.nan, 0)
    for mask in (mask for mask, recipe in zip(masks, recipes, strict=True) if recipe is not FENCE):
        mask[...] = np.where(mask > 0, free, 0)

    def features_of(step: int, rows: slice) -> Tensor:
        return finder.features(step, images[rows])

    for step in range(finder.rounds):
        _fit_round(finder, step, functools.partial(features_of, step), masks, rng)
    clean = np.stack(photos[-_CLEAN_CHECKS:])
    alarms = np.concatenate([to_numpy(fineness(finder.guess(clean[rows]))) for rows in _chunks(len(clean))])
    finder.threshold.assign(max(_LEAST_FINENESS, np.quantile(alarms, 1 - _FALSE_ALARMS, method="higher")))
    return finder.get_weights()


def fit_refiner(network: Network, photos: Sequence[np.ndarray], source: Source) -> list[np.ndarray]:
    """Its weights, for the maps that the rest of `network` gives."""
    refiner, rng = MapRefiner(network.image_shape), np.random.default_rng([source.seed, 1])
    recipes = _FOR_REFINER * (_MAP_SAMPLES // len(_FOR_REFINER))
    images, masks = _samples(recipes, OccluderSampler(rng, source.occluders.pictures, photos))
    extract = feature_function(network.extractor, source.cache)

    def features_of(rows: slice) -> Tensor:
        found = unrefined(network, Batch(images[rows]), extract)
        return refiner.features(images[rows], found["occlusion"], found["fence"])

    _fit_round(refiner, 0, features_of, masks, rng)
    return refiner.get_weights()
