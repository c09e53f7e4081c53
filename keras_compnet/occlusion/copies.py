"""Occluded copies of photos with their true masks, for the networks that judge pixels."""

from collections.abc import Sequence

import numpy as np

from keras_compnet.occlusion.recipes import Recipe
from keras_compnet.occlusion.sampler import OccluderSampler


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
