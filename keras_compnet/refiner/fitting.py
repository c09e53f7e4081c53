"""Fits the map's refiner, on occluded copies of a sample of the training images."""

import warnings
from collections.abc import Callable

import numpy as np
from keras import ops
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet.occlusion.recipes import FENCE, FOLIAGE, SOLID
from keras_compnet.occlusion.sampler import OccluderSampler, occluded_copies
from keras_compnet.refiner.map_refiner import INPUTS, UNITS, MapRefiner, palette_of

_SAMPLES, _PIXELS_EACH, _CHUNK, _ITERATIONS = 256, 64, 16, 100
# None stands for a clean image.
_RECIPES = [SOLID, None, SOLID, FENCE, SOLID, FOLIAGE, SOLID, FOLIAGE]


def fit_refiner(sampler: OccluderSampler, maps_of: Callable[..., Tensor]) -> list[np.ndarray]:
    """A `MapRefiner`'s weights. `maps_of` gives the head's coarse maps for a batch of images."""
    refiner, rng, terms, labels = MapRefiner(sampler.photos[0].shape), sampler.rng, [], []
    for _ in range(_SAMPLES // _CHUNK):
        images, masks = occluded_copies(_RECIPES * (_CHUNK // len(_RECIPES)), sampler)
        palette = palette_of(ops.convert_to_tensor(images, "float32"))
        features = np.concatenate(list(map(to_numpy, refiner.features(palette, maps_of(images)))), axis=1)
        rows, places = np.arange(_CHUNK)[:, None], rng.random((2, _CHUNK, _PIXELS_EACH))
        down, across = (places * np.reshape(refiner.grid, (2, 1, 1))).astype(int)
        terms.append(features[rows, :, down, across].reshape(-1, features.shape[1]))
        down, across = (places * np.reshape(images.shape[1:3], (2, 1, 1))).astype(int)
        labels.append(masks[rows, down, across].ravel())
    scaler = StandardScaler()
    found = MLPClassifier((UNITS,), solver="lbfgs", alpha=1.0, max_iter=_ITERATIONS, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found.fit(scaler.fit_transform(np.concatenate(terms)), np.concatenate(labels))
    kernel = found.coefs_[0].T / scaler.scale_
    bias = found.intercepts_[0] - kernel @ scaler.mean_
    kernel = np.pad(kernel, ((0, 0), (0, INPUTS - kernel.shape[1])))
    return [kernel[None], bias[None, :, None], found.coefs_[1].T[None], found.intercepts_[1], *np.ones(2)]
