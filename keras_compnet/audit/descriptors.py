"""Describes a box and its margin by one vector, from three stages of the backbone. It uses no labels."""

from collections.abc import Iterable, Iterator, Sequence

import keras
import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks, math
from keras_compnet.backbones.caching import run_extractor
from keras_compnet.backbones.stages import with_stages
from keras_compnet.frames.mask_fitting import fit_projection
from keras_compnet.frames.mask_head import MARGIN
from keras_compnet.frames.projection import Projection, compressed
from keras_compnet.structures import geometry
from keras_compnet.structures.batches import in_groups

_COMPONENTS, _GRID_SIDE, _BATCH_SIZE = (32, 64, 128), 4, 32


def view_of(image: np.ndarray, box: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return geometry.crop(image, geometry.grown(box, MARGIN), size)


class Describer:
    """Turns crops into descriptors. It fits each stage's projection and scale to the sample `views`."""

    def __init__(self, extractor: keras.Model, size: tuple[int, ...], views: Iterable[np.ndarray]) -> None:
        self.size, self.backbone = size, with_stages(extractor, size)
        stages = [np.concatenate(parts) for parts in zip(*self._stages(views), strict=True)]
        self.axes = [
            fit_projection(Projection(x.shape[-1], units), x) for x, units in zip(stages, _COMPONENTS, strict=True)
        ]
        projected = self._projected(stages)
        self.mean = np.hstack([one.mean(axis=0) for one in projected])
        self.scale = np.hstack(
            [np.full(x.shape[1], np.sqrt(x.var(axis=0).sum() * len(stages)) + 1e-6) for x in projected]
        )

    def _stages(self, views: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        for group in in_groups(views, _BATCH_SIZE):
            yield [checks.finite_features(to_numpy(x)) for x in run_extractor(self.backbone, np.stack(group))[1:]]

    def _projected(self, stages: Sequence[np.ndarray]) -> list[np.ndarray]:
        found = []
        for grid, (centre, axes) in zip(stages, self.axes, strict=True):
            rows, columns = (math.area_matrix(side, _GRID_SIDE) for side in grid.shape[1:3])
            pooled = np.einsum("ih,nhwc,jw->nijc", rows, to_numpy(compressed(grid)), columns, optimize=True)
            found.append(((pooled - centre) @ axes).reshape(len(grid), -1))
        return found

    def __call__(self, views: Sequence[np.ndarray]) -> np.ndarray:
        """A descriptor of about unit length for each view."""
        rows = [np.hstack(self._projected(stages)) for stages in self._stages(views)]
        return ((np.concatenate([np.zeros((0, len(self.mean))), *rows]) - self.mean) / self.scale).astype("float16")
