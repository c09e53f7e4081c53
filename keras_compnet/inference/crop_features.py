"""The features of crops, for the closed-form fit."""

import hashlib
from collections.abc import Sequence

import numpy as np

from keras_compnet._backend.compiling import compiled, stacked
from keras_compnet._core.types import Tensor
from keras_compnet.backbones.caching import FeatureCache, fingerprint_of, run_extractor
from keras_compnet.inference.network import Network
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch

_align = compiled("grids", "extents")(letterbox.align)


class CropFeatures:
    """Runs the backbone on a list of crops, any of which may be smaller than the network's input.

    The cache also keeps features under the recipe of their images, which then need not be drawn again.
    """

    def __init__(self, network: Network, cache: FeatureCache | None) -> None:
        self.network, self.cache = network, cache
        self.fingerprint = fingerprint_of(network.extractor) if cache else b""

    def __call__(self, crops: Sequence[np.ndarray], cached: bool = True) -> list[Tensor]:
        size, sizes = self.network.image_shape[:2], np.array([one.shape[:2] for one in crops])
        padded = (sizes != size).any()
        batch = Batch(np.stack([letterbox.pad(one, size) for one in crops]), sizes=sizes if padded else None)
        images = self.network.before_backbone(batch)[0].images
        if self.cache and cached:
            entries = self.cache.fetch(self.network.extractor, self.fingerprint, images)[1]
            grids = [stacked(level) for level in zip(*entries, strict=True)]
        else:
            grids = run_extractor(self.network.extractor, images)
        return [_align(grid, sizes / size) for grid in grids] if padded else grids

    def key_of(self, recipe: bytes) -> str:
        finder = self.network.finder
        weights = [] if finder is None else [*finder.get_weights(), *finder.retired.values()]
        return hashlib.sha256(
            b"".join([b"drawn", self.fingerprint, *(one.tobytes() for one in weights), recipe])
        ).hexdigest()
