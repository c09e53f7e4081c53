"""Splits a class so that near-duplicates, such as photos of one scene, stay on one side."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from keras_compnet.synthetic.training import with_channels

_LEVELS, _SAMPLED_SIDE = 8, 48


def _colour_shares(image: np.ndarray) -> np.ndarray:
    step = max(1, min(image.shape[:2]) // _SAMPLED_SIDE)
    pixels = with_channels(image[::step, ::step], 3).reshape(-1, 3)
    bins = np.clip(pixels // (256 // _LEVELS), 0, _LEVELS - 1).astype(int) @ _LEVELS ** np.arange(3)
    return np.bincount(bins, minlength=_LEVELS**3) / len(bins)


def least_like_the_rest(images: Sequence[np.ndarray]) -> np.ndarray:
    """A quarter to a half of the rows: the smaller side of the direction in which the colours vary most.

    Random rows would each leave a twin behind, and a model that only remembers scenes would look perfect on them.
    """
    if len(images) < 4:
        return np.zeros(0, int)
    looks = np.sqrt([_colour_shares(image) for image in images])
    along = linalg.svd(looks - looks.mean(axis=0), full_matrices=False)[0][:, 0]
    # The sign of a singular vector is arbitrary, so an even split is settled by the first image.
    along = along * (np.sign(np.sign(along).sum()) or np.sign(along[0]))
    return np.argsort(along, kind="stable")[: np.clip(np.sum(along < 0), len(images) // 4, len(images) // 2)]
