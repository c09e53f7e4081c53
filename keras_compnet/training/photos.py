"""A sample of the training images, and occluded copies of it, for the networks that judge pixels."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from keras_compnet._core.types import Shape
from keras_compnet._inputs import sketch
from keras_compnet.initialization.sampling import weighted_crops
from keras_compnet.occlusion.layer import occlusion_suspended
from keras_compnet.occlusion.recipes import Recipe
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch
from keras_compnet.training.source import Source

_PHOTOS = 256


def _lot(one: Batch) -> float:
    """Drawn from the pixels, so that a resumed run, whose data is shuffled otherwise, gets the same sample."""
    return -math.log(float(sketch.hash_of(one)) + 1e-12) / one.weight


@occlusion_suspended()
def sample_photos(source: Source, image_shape: Shape) -> list[np.ndarray]:
    # Copies, since a view would keep its whole batch in memory.
    sample = heapq.nsmallest(_PHOTOS, (one[[0]] for one in weighted_crops(source.read())), key=_lot)
    return [letterbox.resize(one.images[0], image_shape) for one in sample]


def _shifted(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """And perhaps mirrored, since the head knows its training images too well for its maps to be typical.

    It is never resampled: softer photos would teach the networks that whatever is sharp is an occluder.
    """
    (height, width), (down, across) = photo.shape[:2], np.array(photo.shape[:2]) // 12
    padded = np.pad(photo, [(down, down), (across, across), (0, 0)], "reflect")
    top, left = rng.integers(2 * down + 1), rng.integers(2 * across + 1)
    return padded[top : top + height, left : left + width][:, :: rng.choice([-1, 1])]


def occluded_copies(recipes: Sequence[Recipe | None], sampler: OccluderSampler) -> tuple[np.ndarray, np.ndarray]:
    """An image and its true mask for each recipe. None leaves the image clean."""
    photos, rng = sampler.photos, sampler.rng
    images = np.stack([_shifted(photos[int(rng.integers(len(photos)))], rng) for _ in recipes])
    masks = np.zeros(images.shape[:3], bool)
    for row, recipe in enumerate(recipes):
        if recipe is not None:
            images[row], masks[row] = sampler.occlude(images[row], recipe)
    return images, masks
