"""A backbone's early stages beside its feature grids, for the mask head and the detector."""

import keras
import numpy as np

from keras_compnet._core.types import Tensor
from keras_compnet.backbones.extractor import unwrapped
from keras_compnet.backbones.shrinking import cached_by_size

_STRIDES = 4, 8
# An early stage may have up to this many channels. Its own number is not known until the backbone is cut there.
EARLY_CHANNELS = 512


@cached_by_size
def with_stages(extractor: keras.Model, size: tuple[int, ...]) -> keras.Model:
    """A model that gives the last grids nearest to `_STRIDES`, then the finest and the coarsest of `extractor`.

    It takes images of `size`, shares the weights of `extractor`, and lives as long. Saved models rely on the choice.
    """
    images, found = keras.Input((*size, 3), dtype="float32"), []

    def record(layer: keras.Operation, *args: Tensor, **kwargs: Tensor) -> Tensor:
        found.append(layer(*args, **kwargs))
        return found[-1]

    outputs = keras.models.clone_model(unwrapped(extractor), images, lambda layer: layer, record).outputs
    shapes = ((one, getattr(one, "shape", ())) for one in keras.tree.flatten(found)[::-1])
    grids = [one for one, shape in shapes if len(shape) == 4 and all(shape[1:])]
    strides = np.array([size[0] / one.shape[1] for one in grids])
    early = [grids[np.abs(np.log(strides / wanted)).argmin()] for wanted in _STRIDES]
    # Each gets an output of its own, since one grid may be chosen for several stages.
    stages = [keras.layers.Identity()(grid) for grid in (*early, outputs[0], outputs[-1])]
    return keras.Model(images, stages)


def with_stages_at_any_size(extractor: keras.Model) -> keras.Model:
    """`with_stages` for images of any size, with the layers that it chooses at the extractor's own."""
    return _at_any_size(extractor, tuple(extractor.inputs[0].shape[1:3]))


@cached_by_size
def _at_any_size(extractor: keras.Model, size: tuple[int, ...]) -> keras.Model:
    images = keras.Input((None, None, 3), dtype="float32")
    return keras.models.clone_model(with_stages(extractor, size), images, lambda layer: layer)
