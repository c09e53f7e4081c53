"""Occluded copies of training photos, with their true masks, from which the pixel maps learn."""

from collections.abc import Callable, Sequence

import numpy as np

from keras_compnet._core.types import Shape
from keras_compnet._inputs import framing
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.synthetic import shapes, textures
from keras_compnet.synthetic.textures import Size
from keras_compnet.synthetic.training import with_channels

Lesson = tuple[np.ndarray, np.ndarray]
Photos = Sequence[np.ndarray]


def stretched(image: np.ndarray, shape: Shape) -> np.ndarray:
    """uint8, at the height and width of `shape`, whatever the channels."""
    channels = [framing.resize(image[..., [at] * 3], shape)[..., 0] for at in range(image.shape[2])]
    return np.stack(channels, axis=-1)


def _new_view(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shifted and perhaps mirrored, since the head knows its training images too well for its maps to be typical.

    It is never resampled: softer photos would teach the networks that whatever is sharp is an occluder.
    """
    (height, width), (down, across) = photo.shape[:2], np.array(photo.shape[:2]) // 12
    padded = np.pad(photo, [(down, down), (across, across), (0, 0)], "reflect")
    top, left = rng.integers(2 * down + 1), rng.integers(2 * across + 1)
    return padded[top : top + height, left : left + width][:, :: rng.choice([-1, 1])]


def _varied(size: Size, donors: Photos, rng: np.random.Generator) -> np.ndarray:
    """A fill with the variety of a photo."""
    donor = with_channels(donors[int(rng.integers(len(donors)))], 3)
    return textures.dead_leaves(size, rng) if rng.random() < 0.5 else textures.scrambled(donor, size, rng)


def _behind(image: np.ndarray, fill: np.ndarray, outline: np.ndarray, rng: np.random.Generator) -> Lesson:
    mask = shapes.cut(outline, rng.uniform(0.15, 0.8))
    return np.where(mask[..., None], with_channels(framing.as_uint8(fill), image.shape[2]), image), mask


def _fenced(image: np.ndarray, donors: Photos, own: OwnPictures, rng: np.random.Generator) -> Lesson:
    size = image.shape[0], image.shape[1]
    if own.textures and rng.random() < 0.5:
        fill = own.texture(size, rng)
    elif rng.random() < 0.5:
        fill = textures.material(size, rng)
    else:
        # A fence is all of one stuff, so it varies less than a photo.
        fill, contrast = _varied(size, donors, rng), rng.uniform(0.15, 0.5)
        fill = contrast * fill + (1 - contrast) * fill.mean(axis=(0, 1))
    return _behind(image, fill, shapes.bars(size, rng), rng)


def _ragged(image: np.ndarray, donors: Photos, own: OwnPictures, rng: np.random.Generator) -> Lesson:
    """Dappled clumps with many gaps, as of a bush."""
    size = image.shape[0], image.shape[1]
    fill = textures.material(size, rng) if rng.random() < 1 / 3 else _varied(size, donors, rng)
    light = shapes.speckle(size, rng) + textures.smooth_field(size, (70, 70), rng)
    gaps, clumps = shapes.speckle(size, rng), shapes.blobs(size, rng)
    outline = gaps / gaps.std() + rng.uniform(0, 1.5) * clumps / clumps.std()
    return _behind(image, fill * (1 + rng.uniform(0, 0.5) * light / light.std())[..., None], outline, rng)


def _clean(image: np.ndarray, donors: Photos, own: OwnPictures, rng: np.random.Generator) -> Lesson:
    return image, np.zeros(image.shape[:2], bool)


def _solid(image: np.ndarray, donors: Photos, own: OwnPictures, rng: np.random.Generator) -> Lesson:
    return own.occluded_copy(image, donors, rng)


def _lessons(kinds: Sequence[Callable], photos: Photos, own: OwnPictures, rng: np.random.Generator) -> Lesson:
    drawn = [kind(_new_view(photos[int(rng.integers(len(photos)))], rng), photos, own, rng) for kind in kinds]
    images, masks = map(np.stack, zip(*drawn, strict=True))
    return images, masks.astype("float16")


def fence_lessons(photos: Photos, count: int, own: OwnPictures, rng: np.random.Generator) -> Lesson:
    """Half have a fence. Other occluders are no fences, but most of their pixels are NaN: a mistake there is free."""
    kinds = [_fenced, _clean, _fenced, _solid, _fenced, _clean, _fenced, _ragged] * (count // 8)
    images, masks = _lessons(kinds, photos, own, rng)
    free = np.where(rng.random(masks.shape[1:]) < 0.9, np.nan, 0)
    for mask, kind in zip(masks, kinds, strict=True):
        if kind is not _fenced:
            mask[...] = np.where(mask > 0, free, 0)
    return images, masks


def map_lessons(photos: Photos, count: int, own: OwnPictures, rng: np.random.Generator) -> Lesson:
    kinds = [_solid, _clean, _solid, _fenced, _solid, _ragged, _solid, _ragged] * (count // 8)
    return _lessons(kinds, photos, own, rng)
