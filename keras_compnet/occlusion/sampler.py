"""Draws every occluder of the library, by the tables in `recipes`."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_compnet.occlusion.pictures import OwnPictures, pile_cutouts, texture_fill
from keras_compnet.occlusion.recipes import Odds, Recipe, Row
from keras_compnet.structures import letterbox
from keras_compnet.synthetic import shapes, textures
from keras_compnet.synthetic.neighbours import neighbour
from keras_compnet.synthetic.textures import Size, with_channels
from keras_compnet.synthetic.wires import wires


class Occluder(NamedTuple):
    mask: np.ndarray  # boolean, or the covered share of each pixel
    paint: Callable[[], np.ndarray]  # gives its colours, which is slow, and needless if the mask is rejected


def listed(counts: Odds) -> list[str]:
    return [name for name, count in counts.items() for _ in range(int(count))]


class OccluderSampler:
    """Draws occluders by a recipe. Some fills are made of `photos`."""

    def __init__(self, rng: np.random.Generator, own: OwnPictures, photos: Sequence[np.ndarray] = ()) -> None:
        self.rng, self.own, self.photos = rng, own, photos

    def _index(self, weights: Sequence[float]) -> int:
        return int(self.rng.choice(len(weights), p=np.divide(weights, sum(weights)))) if len(weights) > 1 else 0

    def _pick(self, odds: Odds) -> str:
        return list(odds)[self._index(list(odds.values()))]

    def _row(self, recipe: Recipe) -> Row:
        """One of the recipe's rows, or its outlines with the user's pictures."""
        row = recipe.rows[self._index([one.weight for one in recipe.rows])]
        own = {kind: 1 for kind in recipe.own if getattr(self.own, kind)}
        return (
            Row(row.outlines, own) if own and (recipe.own_share == 1 or self.rng.random() < recipe.own_share) else row
        )

    def outline(self, name: str, size: Size) -> np.ndarray:
        return getattr(shapes, name)(size, self.rng)

    def fill(self, name: str, size: Size) -> np.ndarray:
        """An RGB uint8 fill. Any name that is not handled here is a function of `synthetic.textures`."""
        rng = self.rng
        if name == "textures":
            return texture_fill(self.own.textures, size, rng)
        if name == "cutouts":
            pile, mask = pile_cutouts(self.own.cutouts, np.ones(size, bool), 0.9, 1.5, rng)
            return np.where(mask[..., None], pile, self.fill("material", size))
        if name in ("photo", "scrambled"):
            if not len(self.photos):
                return self.fill("material", size)
            photo = np.clip(with_channels(self.photos[int(rng.integers(len(self.photos)))], 3), 0, 255)
            return letterbox.resize(photo, size) if name == "photo" else textures.scrambled(photo, size, rng)
        if name == "faded":
            # A fence is all of one material, so it varies less than a photo.
            fill, contrast = self.fill(self._pick({"dead_leaves": 1, "scrambled": 1}), size), rng.uniform(0.15, 0.5)
            return letterbox.as_uint8(contrast * fill + (1 - contrast) * fill.mean(axis=(0, 1)))
        if name == "dappled":
            fill = self.fill(self._pick({"material": 1, "dead_leaves": 1, "scrambled": 1}), size)
            light = shapes.speckle(size, rng) + textures.smooth_field(size, (70, 70), rng)
            return letterbox.as_uint8(fill * (1 + rng.uniform(0, 0.5) * light / light.std())[..., None])
        if name == "vegetation":
            return textures.as_vegetation(self.fill(self._pick({"dappled": 2, "dead_leaves": 1}), size), rng)
        return getattr(textures, name)(size, rng)

    def surface(self, recipe: Recipe, size: Size) -> np.ndarray:
        """An image that is all occluder."""
        return self.fill(self._pick(self._row(recipe).fills), size)

    def draw(self, recipe: Recipe, size: Size, region: np.ndarray | None = None) -> Occluder:
        """One occluder. The recipe's cover is a share of `region`, or else of the image."""
        row, (low, high) = self._row(recipe), recipe.cover
        fill, cover = self._pick(row.fills), self.rng.uniform(low, high)
        if fill == "cutouts":
            region = np.ones(size, bool) if region is None else region
            # The last piece overshoots, so stopping early keeps the covers spread over the range.
            pile, mask = pile_cutouts(self.own.cutouts, region, (low + cover) / 2, high, self.rng)
            return Occluder(mask, lambda: pile)
        if fill == "wires":
            alpha, colours = wires(size, self.rng)
            return Occluder(alpha, lambda: colours)
        if fill == "neighbour":
            mask, colours = neighbour(self.fill("photo", size), cover, self.rng)
            return Occluder(mask, lambda: colours)
        mask = shapes.cut(self.outline(self._pick(row.outlines), size), cover, region)
        return Occluder(mask, functools.partial(self.fill, fill, size))

    def occlude(
        self, image: np.ndarray, recipe: Recipe, region: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A copy of `image` behind an occluder, and its mask."""
        mask, paint = self.draw(recipe, image.shape[:2], region)
        colours = with_channels(paint(), image.shape[2])
        if mask.dtype == bool:
            return np.where(mask[..., None], colours, image), mask
        return np.rint(image + mask[..., None] * (colours.astype("float32") - image)).astype(image.dtype), mask > 0.5


def _shifted(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`photo` shifted and perhaps mirrored, since the head's maps of its own training images are not typical.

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
