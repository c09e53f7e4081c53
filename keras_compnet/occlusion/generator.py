"""Seeded occluders of a chosen kind and cover, with their true masks."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TypeAlias

import numpy as np

from keras_compnet._core import checks
from keras_compnet._inputs.pixel_range import check_overshoot
from keras_compnet.occlusion import pictures
from keras_compnet.occlusion.recipes import BY_KIND, Cover
from keras_compnet.occlusion.sampler import OccluderSampler

Levels = Mapping[str, Cover] | Iterable[str]

KINDS = tuple(BY_KIND)
LEVELS: dict[str, Cover] = {"L1": (0.2, 0.4), "L2": (0.4, 0.6), "L3": (0.6, 0.8)}
_ATTEMPTS = 50


def checked_cover(level: str | Cover) -> Cover:
    if isinstance(level, str):
        return LEVELS[checks.one_of("level", level, LEVELS)]
    bounds = list(level) if isinstance(level, Iterable) else []
    if len(bounds) != 2 or not all(isinstance(bound, Real) for bound in bounds) or not 0 <= bounds[0] < bounds[1] <= 1:
        raise ValueError(
            f"A level must be one of {list(LEVELS)}, or (low, high) with 0 <= low < high <= 1. "
            f"Received: level={level!r}"
        )
    return float(bounds[0]), float(bounds[1])


def checked_levels(levels: Levels) -> dict[str, Cover]:
    if isinstance(levels, Mapping):
        return {str(name): checked_cover(cover) for name, cover in levels.items()}
    names = [levels] if isinstance(levels, str) else levels
    return {name: LEVELS[checks.one_of("levels", name, LEVELS)] for name in names}


def checked_kinds(kinds: Iterable[str]) -> tuple[str, ...]:
    names = [kinds] if isinstance(kinds, str) else kinds
    return tuple(dict.fromkeys(checks.one_of("kinds", name, KINDS) for name in names))


def checked_image(image: np.ndarray) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim != 3 or image.shape[-1] != 3 or not image.size or image.dtype.kind not in "uif":
        raise ValueError(
            f"An image must be numbers of shape (height, width, 3). Received: shape={image.shape}, dtype={image.dtype}"
        )
    check_overshoot(image)
    return image


class OcclusionGenerator:
    """Hides a share of an image. It needs no files, but uses yours where you give them.

    Args:
        textures: Photos for the kind `"texture"`: a folder, or a list of paths or uint8 RGB arrays.
        objects: Cut-outs for the kind `"object"`, likewise, with a transparent background (RGBA).
        seed: The same seed and the same calls give the same occluders.

    >>> image, mask = OcclusionGenerator().occlude(np.zeros((64, 64, 3), "uint8"), "fence", "L2")
    >>> bool(0.4 <= mask.mean() < 0.6)
    True
    """

    def __init__(
        self, *, textures: pictures.Pictures | None = None, objects: pictures.Pictures | None = None, seed: int = 0
    ) -> None:
        self.seed = checks.count("seed", seed, 0)
        self._rng = np.random.default_rng(self.seed)
        self.pictures = pictures.OwnPictures(
            () if textures is None else pictures.load_textures(textures),
            () if objects is None else pictures.load_cutouts(objects),
        )

    def occlude(
        self,
        image: np.ndarray,
        kind: str,
        level: str | Cover,
        object_mask: np.ndarray | None = None,
        *,
        key: Sequence[int] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Hide part of one image.

        Args:
            image: `(height, width, 3)` RGB in 0..255. The copy keeps its dtype.
            kind: One of `KINDS`.
            level: A name in `LEVELS`, or `(low, high)`. The cover is at least `low` and below `high`.
            object_mask: `(height, width)`, non-zero on the object. The cover is then a share of the object.
            key: Non-negative integers. The draw then depends on them and the seed, not on earlier calls.

        Returns:
            The occluded copy, and the boolean mask of its hidden pixels.

        >>> occluded, mask = OcclusionGenerator().occlude(images[0], "white", (0.1, 0.2))
        >>> np.unique(occluded[mask]).tolist()
        [255]
        """
        image = checked_image(image)
        checks.one_of("kind", kind, KINDS)
        low, high = checked_cover(level)
        region = np.ones(image.shape[:2], bool) if object_mask is None else np.asarray(object_mask) != 0
        if region.shape != image.shape[:2] or not region.any():
            raise ValueError(
                f"`object_mask` must have the image's shape {image.shape[:2]} and mark at least one pixel. "
                f"Received: shape={region.shape}, marked={region.sum()}"
            )
        rng = self._rng if key is None else np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
        sampler, recipe = OccluderSampler(rng, self.pictures), BY_KIND[kind]._replace(cover=(low, high))
        # Whole pixels and whole cut-outs can miss the range, so a draw may have to be repeated.
        for _ in range(_ATTEMPTS):
            occluded, mask = sampler.occlude(image, recipe, region)
            if low <= mask[region].mean() < high:
                return occluded.astype(image.dtype, copy=False), mask
        raise ValueError(
            f"No {kind} occluder hid {low:.0%} to {high:.0%} of the region in {_ATTEMPTS} draws. Use a wider level, "
            f"a larger object or more solid cut-outs. Received: region of {region.sum()} pixels"
        )


Occluders: TypeAlias = pictures.Pictures | OcclusionGenerator


def generator_of(occluders: Occluders | None, seed: int = 0) -> OcclusionGenerator:
    if isinstance(occluders, OcclusionGenerator):
        return occluders
    generator = OcclusionGenerator(seed=seed)
    if occluders is not None:
        generator.pictures = pictures.load_occluders(occluders)
    return generator
