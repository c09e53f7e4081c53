"""The occluders that `adapt` learns from and calibrates on."""

from collections.abc import Sequence

import numpy as np

from keras_compnet.synthetic import shapes, textures

_SURFACES = [textures.white] + [textures.noise] * 3 + [textures.material] * 16 + [textures.dead_leaves] * 28
SURFACE_COUNT = len(_SURFACES)
_PATCHES = [textures.white, textures.noise, textures.material, textures.material, textures.dead_leaves]


def with_channels(fill: np.ndarray, channels: int) -> np.ndarray:
    return fill[..., np.arange(channels) % fill.shape[-1]]


def occluder_surfaces(shape: tuple[int, ...], rng: np.random.Generator) -> list[np.ndarray]:
    """Images that hold no object. The first is white and the second is noise."""
    return [with_channels(draw((shape[0], shape[1]), rng), shape[2]) for draw in _SURFACES]


def occluded_copy(
    image: np.ndarray, donors: Sequence[np.ndarray], rng: np.random.Generator, diffuse_share: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Hide 20 to 80% of `image` behind a drawn surface or a scrambled piece of a donor; return it and its mask."""
    size, choice = image.shape[:2], rng.integers(len(_PATCHES) + 3)
    if choice < len(_PATCHES):
        fill = _PATCHES[choice](size, rng)
    else:
        donor = donors[int(rng.integers(len(donors)))]
        fill = textures.scrambled(np.clip(with_channels(donor, 3), 0, 255), size, rng)
    outline = shapes.box if rng.random() < (0.7 if choice < 4 else 0.15) else shapes.blobs
    if diffuse_share and rng.random() < diffuse_share:
        outline = shapes.bars if rng.random() < 0.5 else shapes.speckle
    mask = shapes.cut(outline(size, rng), rng.uniform(0.2, 0.8))
    return np.where(mask[..., None], with_channels(fill, image.shape[2]), image), mask
