"""The images that the closed-form fit draws: occluders to learn from, and occluded copies to calibrate on."""

import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from keras_compnet._core.types import Shape
from keras_compnet.initialization.sampling import labels_of
from keras_compnet.occlusion import recipes
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.occlusion.sampler import OccluderSampler, listed
from keras_compnet.structures.batches import Batch
from keras_compnet.synthetic.textures import with_channels

_OWN_SURFACES, _OUTLINE_WIDTH = 48, 1 / 28


class Drawing(NamedTuple):
    """Occluders, and occluded copies of the rows `sources` of the sample. They depend on these fields alone."""

    sample: Sequence[Batch]
    sources: np.ndarray
    shape: Shape
    own: OwnPictures
    recipe: recipes.Recipe
    seed: int
    edges: bool  # whether the occluders are patches with an outline, or fill their images
    upright: int = 0  # how many of the copies, the last ones, are behind another training image

    @property
    def surface_count(self) -> int:
        return len(listed(recipes.SURFACES)) * (1 + self.edges) + _OWN_SURFACES * any(self.own)

    def _patch(self, sampler: OccluderSampler, fill: np.ndarray) -> Batch:
        """A patch of `fill` on another surface. To a middle layer, an outline looks more like a part than an inside."""
        mask, paint = sampler.draw(recipes.PATCHES, self.shape[:2])
        near = ndimage.maximum_filter(mask, [1 + 2 * round(side * _OUTLINE_WIDTH) for side in mask.shape])
        return Batch(np.where(mask[..., None], fill, with_channels(paint(), self.shape[2]))[None], hidden=~near[None])

    def images(self) -> list[Batch]:
        photos, size = [one.images[0] for one in self.sample], self.shape[:2]
        sampler = OccluderSampler(np.random.default_rng([self.seed, 1]), self.own, photos)
        drawn = []
        for name in listed(recipes.SURFACES) * (1 + self.edges):
            fill = with_channels(sampler.fill(name, size), self.shape[2])
            drawn.append(self._patch(sampler, fill) if self.edges else Batch(fill[None]))
        own = self.recipe._replace(own_share=1)
        drawn += [Batch(sampler.surface(own, size)[None]) for _ in range(self.surface_count - len(drawn))]
        surfaces, behind = np.split(self.sources, [len(self.sources) - self.upright])
        copies = [sampler.occlude(photos[row], self.recipe) for row in surfaces]
        labels, others = labels_of(self.sample), np.unique(self.sources)
        for turn, row in enumerate(behind):
            # The occluder is a held-out image, which the trial fit has not seen. Every other one is of the same class.
            fronts = others[(labels[others] == labels[row]) | bool(turn % 2)]
            sampler.photos = [photos[one] for one in fronts if one != row or len(fronts) == 1]
            copies.append(sampler.occlude(photos[row], recipes.UPRIGHT))
        return drawn + [Batch(image[None], hidden=mask[None]) for image, mask in copies]

    def digest(self) -> bytes:
        pictures = [(one.mode, one.size, zlib.crc32(one.tobytes())) for one in itertools.chain(*self.own)]
        sample = [(one.images.shape, zlib.crc32(np.ascontiguousarray(one.images).data)) for one in self.sample]
        fields = sample, self.sources.tolist(), self.shape, pictures, self.recipe, self.seed, self.edges
        return repr(
            (fields, self.upright, labels_of(self.sample).tolist(), self.surface_count, _code_checksum())
        ).encode()


@functools.cache
def _code_checksum() -> int:
    """A checksum that changes with the code that draws, so that a cache does not outlive that code."""
    image = Batch(np.arange(768).reshape(1, 16, 16, 3).astype("uint8"), np.zeros(1, int))
    drawing = Drawing([image], np.zeros(24, int), (16, 16, 3), OwnPictures(), recipes.SOLID_OR_DIFFUSE, 0, True, 4)
    return zlib.crc32(b"".join(part.tobytes() for one in drawing.images() for part in one.parts.values()))
