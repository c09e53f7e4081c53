"""The stages that an image goes through."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

from keras_compnet._core.compiling import kept_program, program_of
from keras_compnet._core.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet._inputs import framing
from keras_compnet._inputs.batches import Batch
from keras_compnet.backbones.caching import features_of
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

    def run(
        self, images: Tensor, hidden: Tensor = None, sizes: Tensor = None, judged: Tensor = None, explain: bool = True
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The head's details and the features, for stages that have `learnt` and pixels as the backbone takes them."""
        finder, extractor, head, refiner = self
        fence = None if finder is None else finder.find(images, sizes)
        features = features_of(extractor, images if finder is None else finder.painted_if_any(images, fence, sizes))
        extents = None if sizes is None else framing.extents_of(sizes, images.shape[1:3])
        found = head.details(features, hidden, extents, None, explain, judged)
        if explain and refiner is not None:
            found["occlusion"] = refiner.refine(images, found["occlusion"], fence, sizes, hidden)
        return found, features

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`program_of`, for a function of all the stages."""
        used = [stage for stage in self if stage is not None]
        return kept_program(self.head, (function, *map(id, used)), functools.partial(function, self), used)


def without_fences(finder: FenceFinder | None, batch: Batch) -> tuple[Batch, Tensor]:
    """The batch as the backbone must see it, and the map of its fences if the finder has learnt to find them."""
    if finder is None or not finder.ready:
        return batch, None
    fence = program_of(finder, FenceFinder.find)(batch.images, batch.sizes)
    if not (rows := np.flatnonzero(to_numpy(fence).any(axis=(1, 2, 3)))).size:
        return batch, fence
    # In their own type, so that a cache knows the images that have not changed.
    images, fenced = batch.images.copy(), batch[rows]
    images[rows] = to_numpy(program_of(finder, FenceFinder.painted)(fenced.images, to_numpy(fence)[rows], fenced.sizes))
    return batch.replace(images=images), fence
