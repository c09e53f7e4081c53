"""What copy-paste makes its pieces from: objects without their rim of background, and lumps of clutter."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

from keras_compnet.frames.instances import InstanceCrop
from keras_compnet.occlusion.recipes import CLUTTER
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.structures import geometry, letterbox

_SIDE, _MAX_MARGIN, _DARK_SHARE = 96, 0.1, 0.15
# A mask's rim is this share of its object's size. There, a pixel stays if it differs by this much from the outside.
_RIM, _RIM_CONTRAST, _MIN_KEPT = 0.09, 30.0, 0.3


def relit(pixels: np.ndarray, rng: np.random.Generator, strength: float = 1.0) -> np.ndarray:
    """The image with a random exposure, colour cast and gamma."""
    gains = np.exp(strength * (rng.normal(0, 0.12) + rng.normal(0, 0.03, 3)))
    curve = np.linspace(0, 1, 256) ** np.exp(strength * rng.normal(0, 0.12))
    table = letterbox.as_uint8(255 * gains[:, None] * curve)
    return np.asarray(Image.fromarray(pixels).point(table.ravel().tolist()))


def trimmed(crop: InstanceCrop, mask: np.ndarray) -> np.ndarray:
    """The mask without the rim of background that a loose outline leaves, which would give a pasted object away."""
    depth, nearest = ndimage.distance_transform_edt(mask > 0.5, return_indices=True)
    pixels = ndimage.gaussian_filter(crop.pixels.astype("float32"), (0.7, 0.7, 0))
    contrast = np.linalg.norm(pixels - pixels[tuple(nearest)], axis=-1)
    rim = _RIM * geometry.size(crop.box)
    kept = mask * np.clip(np.maximum(contrast / _RIM_CONTRAST - 0.5, depth - rim), 0, 1).astype("float32")
    return kept if kept.sum() > _MIN_KEPT * mask.sum() else mask


def fitted(box: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """The extent of a labelled mask, if the box only adds a margin to it. A larger gap may be a hidden part."""
    if mask is None or not mask.any():
        return box
    extent = geometry.extent(mask).astype(float)
    return extent if np.abs(geometry.growth(extent, box)).max() <= _MAX_MARGIN else box


def busiest(image: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """That of the first few windows with the most contrast, since it looks most like another object."""

    def contrast(window: np.ndarray) -> float:
        left, top, right, bottom = geometry.whole_pixels(window)
        step = (right - left) // 16 + 1
        pixels = image[top:bottom:step, left:right:step]
        return pixels.std(axis=(0, 1)).sum() + pixels.std()

    return max(windows[:4], key=contrast)


def beside(box: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A point near the edge of the box. Things that stand in front of an object mostly hide its lower part."""
    direction = rng.normal((0, 0.5), 1)
    return (box[:2] + box[2:]) / 2 + direction / np.abs(direction).max() * rng.uniform(0.25, 0.7) * geometry.sides(box)


def turned(picture: Image.Image, sides: np.ndarray, angle: float) -> Image.Image:
    picture = picture.resize(np.maximum(np.rint(sides), 1).astype(int).tolist(), Image.Resampling.BILINEAR)
    return picture.rotate(angle, Image.Resampling.BILINEAR)


def lump(occluders: OccluderSampler, size: float, outlines: Sequence[Image.Image] = ()) -> Image.Image:
    """An RGBA piece of about `size` pixels: background in other colours, or a drawn occluder or one of the user's.

    Some get one of the objects' `outlines`, so that no outline gives a pasted object away.
    """
    rng = occluders.rng
    if rng.random() < 0.2:
        mask, paint = occluders.draw(CLUTTER._replace(cover=(0.3, 0.7)), (_SIDE // 2,) * 2)
        colours, alpha, size = paint(), Image.fromarray((255 * mask).astype("uint8")), 1.3 * size
    else:
        colours = np.rot90(occluders.fill("photo", (_SIDE, _SIDE)), int(rng.integers(4)))
        colours = relit(colours[..., rng.permutation(3)] if rng.random() < 0.5 else colours, rng, 3)
        colours = colours // rng.integers(2, 6, dtype="uint8") if rng.random() < _DARK_SHARE else colours
        if len(outlines) and rng.random() < 0.3:
            alpha = outlines[int(rng.integers(len(outlines)))]
        else:
            # A superellipse is anything from a diamond to a box.
            line = np.abs(np.linspace(-1.25, 1.25, _SIDE)) ** np.exp(rng.uniform(0.4, 2.2))
            alpha = Image.fromarray(np.uint8(255) * (line + line[:, None] < 1)).filter(ImageFilter.BoxBlur(0.7))
    piece = Image.fromarray(colours).convert("RGBA")
    piece.putalpha(alpha.resize(piece.size, Image.Resampling.BILINEAR))
    return turned(piece, 1.25 * size * np.exp(rng.normal(0, 0.3) * np.array([1, -1])), rng.normal(0, 12))
