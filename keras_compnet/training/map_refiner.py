"""Fits the map's refiner, on occluded copies of a sample of the training images."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from keras_compnet._backend.devices import to_numpy
from keras_compnet.backbones.caching import feature_function
from keras_compnet.inference.explaining import unrefined
from keras_compnet.inference.network import Network
from keras_compnet.layers.map_refiner import MapRefiner
from keras_compnet.layers.pixel_classifier import UNITS
from keras_compnet.occlusion.recipes import BUSH, FENCE, SOLID
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.structures.batches import Batch
from keras_compnet.training.photos import occluded_copies
from keras_compnet.training.source import Source

_SAMPLES, _PIXELS_EACH, _CHUNK, _ITERATIONS = 256, 64, 16, 100
# None is a clean image.
_RECIPES = [SOLID, None, SOLID, FENCE, SOLID, BUSH, SOLID, BUSH]


def fit_refiner(network: Network, photos: Sequence[np.ndarray], source: Source) -> list[np.ndarray]:
    """Its weights, for the maps that the rest of `network` gives."""
    refiner, rng = MapRefiner(network.image_shape), np.random.default_rng([source.seed, 1])
    sampler = OccluderSampler(rng, source.occluders.pictures, photos)
    extract, terms, labels = feature_function(network.extractor, source.cache), [], []
    for _ in range(_SAMPLES // _CHUNK):
        images, masks = occluded_copies(_RECIPES * (_CHUNK // len(_RECIPES)), sampler)
        found = unrefined(network, Batch(images), extract)
        features = to_numpy(refiner.features(images, found["surfaces"], found["fence"] and found["fence"].cells))
        rows, places = np.arange(_CHUNK)[:, None], rng.random((2, _CHUNK, _PIXELS_EACH))
        down, across = (places * np.reshape(refiner.grid, (2, 1, 1))).astype(int)
        terms.append(features[rows, :, down, across].reshape(-1, features.shape[1]))
        down, across = (places * np.reshape(refiner.image_size, (2, 1, 1))).astype(int)
        labels.append(masks[rows, down, across].ravel())
    scaler = StandardScaler()
    found = MLPClassifier((UNITS,), solver="lbfgs", alpha=1.0, max_iter=_ITERATIONS, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found.fit(scaler.fit_transform(np.concatenate(terms)), np.concatenate(labels))
    kernel = found.coefs_[0].T / scaler.scale_
    bias = found.intercepts_[0] - kernel @ scaler.mean_
    return [kernel[None], bias[None, :, None], found.coefs_[1].T[None], found.intercepts_[1], np.ones(())]
