"""The user's own textures and cut-outs: loading them and placing them on a canvas."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from keras_compnet._inputs.image_files import read_image
from keras_compnet._inputs.listing import find_images
from keras_compnet.synthetic.textures import Size

Pictures = str | os.PathLike | Iterable[str | os.PathLike | np.ndarray]

# Pictures stay in memory and are resized for every draw, so camera-sized files are shrunk once.
LONGEST_SIDE = 512
MAX_PIECES = 30
MAX_OCCLUDERS = 256


def _listed(name: str, pictures: Pictures, *channels: int) -> Iterator[os.PathLike | np.ndarray]:
    """Yields file paths and checked arrays."""
    items = list(pictures) if isinstance(pictures, Iterable) and not isinstance(pictures, str) else [pictures]
    if not items:
        raise ValueError(f"`{name}` must hold at least one picture, or be None for drawn ones. Received: {name}=[]")
    for item in items:
        if isinstance(item, str | os.PathLike):
            yield from find_images([item])
            continue
        array = np.asarray(item)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[-1] not in channels or not array.size:
            depth = " or ".join(map(str, channels))
            raise ValueError(
                f"`{name}` must be a folder, or a list of paths or of uint8 (height, width, {depth}) arrays. "
                f"Received: shape={array.shape}, dtype={array.dtype}"
            )
        yield array


def _shrunk(picture: Image.Image) -> Image.Image:
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return picture


def load_textures(pictures: Pictures) -> list[Image.Image]:
    return [
        _shrunk(Image.fromarray(item if isinstance(item, np.ndarray) else read_image(item)))
        for item in _listed("textures", pictures, 3)
    ]


def _read_with_alpha(path: os.PathLike, name: str = "objects") -> Image.Image:
    try:
        with Image.open(path) as file:
            return ImageOps.exif_transpose(file).convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"An occluder must be a readable image: {error}. Received: {name}={str(path)!r}") from error


def load_cutouts(pictures: Pictures) -> list[Image.Image]:
    cutouts = []
    for index, item in enumerate(_listed("objects", pictures, 4)):
        cutout = _shrunk(Image.fromarray(item) if isinstance(item, np.ndarray) else _read_with_alpha(item))
        solid = _solid(cutout)
        if solid.all() or not solid.any():
            raise ValueError(
                "A cut-out needs an opaque object on a transparent background, as in a PNG; pass plain photos as "
                f"`textures`. Received: objects[{index}]={'an array' if isinstance(item, np.ndarray) else item}"
            )
        cutouts.append(cutout.crop(Image.fromarray(solid).getbbox()))
    return cutouts


def _solid(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.getchannel("A")) >= 128


def texture_fill(textures: Sequence[Image.Image], size: Size, rng: np.random.Generator) -> np.ndarray:
    texture = textures[int(rng.integers(len(textures)))]
    extent = np.array(texture.size) * rng.uniform(0.7, 1)
    corner = (texture.size - extent) * rng.random(2)
    return np.asarray(texture.resize(size[::-1], Image.Resampling.BILINEAR, box=(*corner, *(corner + extent))))


def pile_cutouts(
    cutouts: Sequence[Image.Image], region: np.ndarray, enough: float, limit: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pastes whole cut-outs until the share `enough` of `region` is hidden, skipping any that reach `limit`."""
    canvas, cover = Image.new("RGBA", region.shape[::-1]), 0.0
    for _ in range(MAX_PIECES):
        cutout = cutouts[int(rng.integers(len(cutouts)))]
        area = (limit - cover) * region.sum() * rng.uniform(0.6, 1.6)
        scale = min(np.sqrt(area / _solid(cutout).sum()), 1.2 * max(region.shape) / max(cutout.size))
        width, height = (max(1, round(side * scale)) for side in cutout.size)
        piece = cutout.resize((width, height), Image.Resampling.BILINEAR)
        row, column = divmod(int(rng.choice(np.flatnonzero(region & ~_solid(canvas)))), region.shape[1])
        trial = canvas.copy()
        # The edge is hard, so that the mask is exactly the pixels that changed.
        trial.paste(piece, (column - width // 2, row - height // 2), Image.fromarray(_solid(piece)))
        if (trial_cover := _solid(trial)[region].mean()) < limit:
            canvas, cover = trial, trial_cover
        if cover >= enough:
            break
    return np.asarray(canvas)[..., :3], _solid(canvas)


class OwnPictures(NamedTuple):
    textures: Sequence[Image.Image] = ()
    cutouts: Sequence[Image.Image] = ()


def _texture_or_cutout(item: os.PathLike | np.ndarray) -> Image.Image:
    """The picture as RGBA if part of it is transparent, and otherwise as RGB."""
    if isinstance(item, np.ndarray):
        picture, name = Image.fromarray(item).convert("RGBA"), "an array"
    else:
        picture, name = _read_with_alpha(item, "occluders"), str(item)
    solid = _solid(_shrunk(picture))
    if not solid.any():
        raise ValueError(f"An occluder is wholly transparent. Received: occluders={name}")
    if not solid.all():
        return picture.crop(Image.fromarray(solid).getbbox())
    # `read_image` also converts colour profiles and deep pixels.
    return picture.convert("RGB") if isinstance(item, np.ndarray) else _shrunk(Image.fromarray(read_image(item)))


def load_occluders(pictures: Pictures) -> OwnPictures:
    """At most `MAX_OCCLUDERS` pictures: the first of an iterator, which may be endless, or else an even spread."""
    if isinstance(pictures, Iterator):
        pictures = list(itertools.islice(pictures, MAX_OCCLUDERS))
    items = list(_listed("occluders", pictures, 3, 4))
    chosen = np.unique(np.linspace(0, len(items) - 1, MAX_OCCLUDERS).round().astype(int))
    loaded = [_texture_or_cutout(items[index]) for index in chosen]
    return OwnPictures(*([one for one in loaded if one.mode == mode] for mode in ("RGB", "RGBA")))
