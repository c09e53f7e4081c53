"""Splits a class so that near-duplicates, such as photos of one scene, stay on one side."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg
from scipy.spatial import distance

from keras_compnet.synthetic.textures import with_channels

_LEVELS, _SAMPLED_SIDE = 8, 48
# One cut through a large class would part its kinds, such as dark cars from light ones, and make the model too unsure.
_MAX_ROWS_PER_CUT = 48
# With the light taken out, each channel has this mean. That is done if it brings neighbours this much closer.
_MEAN_LEVEL, _CLOSER = 116, 0.8


def _colour_shares(image: np.ndarray, without_light: bool) -> np.ndarray:
    step = max(1, min(image.shape[:2]) // _SAMPLED_SIDE)
    pixels = with_channels(image[::step, ::step], 3).reshape(-1, 3)
    if without_light:
        pixels = pixels * (_MEAN_LEVEL / (np.abs(pixels.mean(axis=0)) + 1))
    red, green, blue = np.clip(pixels // (256 // _LEVELS), 0, _LEVELS - 1).astype("int16").T
    bins = red + _LEVELS * (green + _LEVELS * blue)
    return np.bincount(bins, minlength=_LEVELS**3) / len(bins)


def _smaller_side(histograms: np.ndarray) -> np.ndarray:
    """A quarter to a half of the rows, from one end of the direction in which they vary most."""
    used = histograms[:, histograms.any(axis=0)]
    along = linalg.svd(used - used.mean(axis=0), full_matrices=False)[0][:, 0]
    # The sign of a singular vector is arbitrary, so an even split is settled by the first image.
    along = along * (np.sign(np.sign(along).sum()) or np.sign(along[0]))
    return np.argsort(along, kind="stable")[: np.clip(np.sum(along < 0), len(histograms) // 4, len(histograms) // 2)]


def _gap(histograms: np.ndarray, held: np.ndarray) -> float:
    """The mean distance from a held row to the nearest of the others."""
    return float(distance.cdist(histograms[held], np.delete(histograms, held, axis=0)).min(axis=1).mean())


def _spacing(histograms: np.ndarray) -> float:
    """The mean distance from a row to its nearest neighbour."""
    return float(np.sort(distance.cdist(histograms, histograms), axis=1)[:, 1].mean())


def _held_rows(histograms: np.ndarray) -> np.ndarray:
    side = _smaller_side(histograms)
    if len(histograms) <= _MAX_ROWS_PER_CUT:
        return side
    groups = side, np.setdiff1d(np.arange(len(histograms)), side)
    finer = np.concatenate([rows[_held_rows(histograms[rows])] for rows in groups])
    # If the gap closes, the finer cuts went through scenes, such as the frames of one video.
    return finer if _gap(histograms, finer) > _gap(histograms, side) / 2 else side


def held_out_rows(images: Sequence[np.ndarray]) -> np.ndarray:
    """About a quarter to a half of the rows, cut off from the others by their colours.

    Random rows would each leave a twin behind, and a model that only remembers scenes would look perfect on them.
    """
    if len(images) < 4:
        return np.zeros(0, int)
    as_seen, unlit = (np.sqrt([_colour_shares(image, without) for image in images]) for without in (False, True))
    # Colour jitter gives twins different colours, and a cut by those would be no better than a random one.
    return _held_rows(unlit if _spacing(unlit) < _CLOSER * _spacing(as_seen) else as_seen)
