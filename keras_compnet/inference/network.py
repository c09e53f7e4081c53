"""The one forward pass, which `call`, `explain`, the feature cache and an export all go through."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_compnet._backend import devices
from keras_compnet._backend.compiling import kept_program
from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet._inputs.inpainting import backbone_pixels
from keras_compnet.backbones.caching import features_of
from keras_compnet.backbones.extractor import copy_extractor
from keras_compnet.fences.finder import FenceFinder
from keras_compnet.head.compnet_head import CompNetHead, head_with
from keras_compnet.refiner.map_refiner import MapRefiner
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch

Outputs = dict[str, Tensor]
MAPS = "occlusion", "surfaces", "objects", "gate"


@dataclasses.dataclass(frozen=True)
class Network:
    """A model's layers. It holds nothing of its own."""

    extractor: keras.Model
    head: CompNetHead
    finder: FenceFinder | None
    refiner: MapRefiner | None
    fill_hidden: bool
    _: dataclasses.KW_ONLY
    is_learnt: bool = False  # whether it is sure that the finder and the refiner have been trained
    is_exported: bool = False

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return tuple(self.extractor.inputs[0].shape[1:])

    @property
    def layers(self) -> list[keras.Layer]:
        return [field for field in vars(self).values() if isinstance(field, keras.Layer)]

    def replace(self, **parts: Tensor) -> Self:
        return dataclasses.replace(self, **parts)

    def learnt(self) -> Self:
        """The network without a finder or a refiner that `fit` has not trained yet."""
        finder, refiner = (one if one is not None and one.ready else None for one in (self.finder, self.refiner))
        return self.replace(finder=finder, refiner=refiner, is_learnt=True)

    @contextlib.contextmanager
    def on_one_device(self) -> Iterator[Self]:
        """Yields the `learnt` network, which is a copy on one device if the model is distributed."""
        with devices.undistributed() as was_distributed:
            yield (self._copy() if was_distributed else self).learnt()

    def _copy(self) -> Self:
        copy = self.replace(extractor=copy_extractor(self.extractor), **self.new_layers())
        for new, old in zip(copy.layers[1:], self.layers[1:], strict=True):
            new.copy_from(old)
        return copy

    def new_layers(self) -> dict[str, keras.Layer | None]:
        """Untrained layers of the same shapes, by their fields."""
        return {
            "head": head_with(self.head.settings, self.head.num_classes, self.head.shapes),
            "finder": None if self.finder is None else FenceFinder(self.image_shape),
            "refiner": None if self.refiner is None else MapRefiner(self.image_shape),
        }

    def compiled(self, function: Callable[..., Tensor], any_size: bool = False) -> Callable[..., Tensor]:
        """`function(network, ...)`, for batches of any size, and with `any_size` for images of any size too."""
        # The key holds every field, since the graph may depend on any of them.
        fields = (id(one) if isinstance(one, keras.Layer) else one for one in vars(self).values())
        key = function, *fields, *(layer.retired for layer in self.layers[1:])
        return kept_program(self.head, key, functools.partial(function, self), self.layers, any_size)

    def forward(
        self, images: Tensor, hidden: Tensor = None, sizes: Tensor = None, judged: Tensor = None, explain: bool = False
    ) -> Outputs:
        """The head's details, and the `features`. A cache runs the same stages one at a time."""
        pixels = self.pixels(images, hidden, sizes)
        cleared, fence = self.without_fences(pixels, sizes)
        features = self.head.with_colours(features_of(self.extractor, cleared), cleared)
        found = self.judge(features, hidden, sizes, judged, explain)
        if explain:
            found["occlusion"] = self.refine(pixels, found, fence, hidden, sizes)
        return found | {"features": features}

    def pixels(self, images: Tensor, hidden: Tensor = None, sizes: Tensor = None) -> Tensor:
        """The images with their known occluders inpainted, and with blank padding."""
        return backbone_pixels(images, hidden if self.fill_hidden else None, sizes)

    def without_fences(self, pixels: Tensor, sizes: Tensor = None) -> Sequence[Tensor]:
        """What the backbone sees, and the map of the fences that were inpainted for it."""
        return (
            (pixels, None)
            if self.finder is None
            else self.finder.clear(pixels, sizes, self.is_learnt, self.is_exported)
        )

    def judge(
        self,
        features: Sequence[Tensor],
        hidden: Tensor = None,
        sizes: Tensor = None,
        judged: Tensor = None,
        explain: bool = False,
    ) -> Outputs:
        """The head's details. The maps are for the class that a one-hot row of `judged` names, or else the best one."""
        extents = None if sizes is None else letterbox.extents_of(sizes, self.image_shape)
        return self.head.details(features, hidden, extents, explain, judged)

    def outline(self, pixels: Tensor, maps: Outputs, hidden: Tensor, sizes: Tensor, more: Sequence = ()) -> Tensor:
        """The head's map with the refiner's outlines."""
        return maps["occlusion"] if self.refiner is None else self.refiner.refine(pixels, maps, sizes, hidden, more)

    def refine(self, pixels: Tensor, maps: Outputs, fence: Tensor, hidden: Tensor, sizes: Tensor) -> Tensor:
        """The final map, from the head's `MAPS` and the finder's map."""
        occlusion = self.outline(pixels, maps, hidden, sizes)
        if fence is None:
            return occlusion
        occlusion = math.resize(occlusion, self.image_shape[:2])
        # The smears of inpainting look somewhat hidden, so beside a fence only what is surely hidden counts.
        # The refiner's smoothing spreads and sharpens them, and then the bar is higher still.
        sure = ops.square(ops.square(occlusion))
        sure = sure if self.refiner is None else sure + self.refiner.smoothing * (ops.square(sure) - sure)
        return ops.maximum(fence, occlusion + math.any_in_map(fence) * (sure - occlusion))

    def before_backbone(self, batch: Batch) -> tuple[Batch, np.ndarray | None]:
        """The first two stages, for a cache. Images keep their type, so that it knows those that have not changed."""
        if self.finder is None and not batch.hints:
            return batch, None
        found = self.compiled(Network._before_backbone)(batch.images, **batch.hints)
        fence = devices.to_numpy(found.get("fence"))
        return batch.replace(images=devices.to_numpy(found["images"]).astype(batch.images.dtype)), fence

    def _before_backbone(self, images: Tensor, hidden: Tensor = None, sizes: Tensor = None) -> Outputs:
        cleared, fence = self.without_fences(self.pixels(images, hidden, sizes), sizes)
        return {"images": cleared} | ({} if fence is None else {"fence": fence})
