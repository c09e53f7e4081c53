"""The stages that an image goes through, and the compiled functions that run them one at a time."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

from keras_compnet._core import devices
from keras_compnet._core.types import Tensor
from keras_compnet._inputs.batches import Batch
from keras_compnet.layers.compnet_head import CompNetHead
from keras_compnet.layers.pixel_maps import FenceFinder, MapRefiner


class Stages(NamedTuple):
    finder: FenceFinder | None
    extractor: keras.Model
    head: CompNetHead
    refiner: MapRefiner | None

    def learnt(self) -> "Stages":
        """Without the pixel maps that `fit` has not trained yet."""
        finder, refiner = (one if one is not None and one.ready else None for one in (self.finder, self.refiner))
        return self._replace(finder=finder, refiner=refiner)


class Compiled(keras.Model):
    """Gives a function of a layer's weights a compiled predict function on any backend."""

    def __init__(self, layer: keras.Layer, function: Callable[..., Tensor]) -> None:
        super().__init__(dtype="float32", name="explainer")
        self.layer, self.function, self.built = layer, function, True

    def call(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.function(**inputs)

    def run(self, **inputs: Tensor) -> Tensor:
        given = {name: part for name, part in inputs.items() if part is not None}
        return devices.predict_once(self, keras.tree.map_structure(lambda x: np.asarray(x, "float32"), given))


class FenceRemover:
    """Paints over the fences of a batch, once its finder has learnt to."""

    def __init__(self, finder: FenceFinder | None) -> None:
        self.finder, self.compiled = finder, None if finder is None else Compiled(finder, finder.clear)

    def __call__(self, batch: Batch) -> tuple[Batch, np.ndarray | None]:
        """The batch as the backbone must see it, and the map of its fences."""
        if self.finder is None or self.compiled is None or not self.finder.ready:
            return batch, None
        images, fence = self.compiled.run(images=batch.images, sizes=batch.sizes)
        # In their own type, so that a cache knows the images that have not changed.
        return batch.replace(images=images.astype(batch.images.dtype)), fence
