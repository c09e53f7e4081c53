"""The same backbone for smaller images, which it passes sooner."""

from types import SimpleNamespace

import keras
import numpy as np

from keras_compnet.backbones.caching import run_extractor


def at_size(extractor: keras.Model, size: tuple[int, int]) -> keras.Model:
    """It shares the weights of `extractor`, and lives as long."""
    if size == tuple(extractor.inputs[0].shape[1:3]):
        return extractor
    known = vars(extractor).setdefault("_sizes", SimpleNamespace(models={})).models
    if size not in known:
        plain, images = keras.Model(extractor.inputs[0], extractor.outputs), keras.Input((*size, 3), dtype="float32")
        known[size] = keras.models.clone_model(plain, images, clone_function=lambda layer: layer)
    return known[size]


def shrinks_to(extractor: keras.Model, size: tuple[int, int]) -> bool:
    """Not if it has position embeddings, say, or resizes its input. Only running it tells."""
    try:
        grids = run_extractor(at_size(extractor, size), np.zeros((1, *size, 3), "uint8"))
    except Exception:  # Each backend has errors of its own for a wrong shape.
        return False
    return 0 < grids[-1].shape[1] < extractor.outputs[-1].shape[1]
