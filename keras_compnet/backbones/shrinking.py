"""The same backbone for smaller images, on which it runs faster."""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import keras
import numpy as np

from keras_compnet._backend.compiling import BUILDING
from keras_compnet._backend.devices import shape_errors
from keras_compnet.backbones.caching import run_extractor
from keras_compnet.backbones.extractor import unwrapped

_SIDE_SHARE, _MIN_SIDE = 4 / 7, 128


def cached_by_size(build: Callable[..., keras.Model]) -> Callable[..., keras.Model]:
    """A decorator that runs `build(extractor, size)` once for each size. The model lives as long as the extractor."""

    @functools.wraps(build)
    def cached(extractor: keras.Model, size: tuple[int, ...]) -> keras.Model:
        models = vars(extractor).setdefault("_by_size", SimpleNamespace(models={})).models
        with BUILDING:
            if (build, size) not in models:
                models[build, size] = build(extractor, size)
        return models[build, size]

    return cached


@cached_by_size
def at_size(extractor: keras.Model, size: tuple[int, ...]) -> keras.Model:
    """A model that shares the weights of `extractor`, and takes images of `size`."""
    if size == tuple(extractor.inputs[0].shape[1:3]):
        return extractor
    plain, images = unwrapped(extractor), keras.Input((*size, 3), dtype="float32")
    return keras.models.clone_model(plain, images, clone_function=lambda layer: layer)


def context_size(extractor: keras.Model) -> tuple[int, ...]:
    """The size of the mask head's crops: a third of the pixels does as well, if a test run of the backbone works."""
    own = tuple(extractor.inputs[0].shape[1:3])
    size = tuple(32 * round(side * _SIDE_SHARE / 32) for side in own)
    if min(size) < _MIN_SIDE:
        return own
    try:
        grids = run_extractor(at_size(extractor, size), np.zeros((1, *size, 3), "uint8"))
    except shape_errors():  # as from position embeddings
        return own
    return size if 0 < grids[-1].shape[1] < extractor.outputs[-1].shape[1] else own
