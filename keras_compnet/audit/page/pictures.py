"""The pictures inside the page. The more there are, the smaller each is, so that the page's size has a limit."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_compnet.audit.outlines import Outline
from keras_compnet.structures import geometry

# A view shows a box with this share of its sides around it, and at least this many pixels down and across.
MARGIN, SMALLEST_VIEW = 0.6, 64
MAX_BYTES = 30 * 2**20
_MAX_OVERVIEW_SIDE, _MAX_DETAIL_SIDE, _MAX_TINT_SIDE, _USUAL_BYTES_PER_PIXEL = 1280, 560, 96, 0.25
_CLEAR_AND_PINK = [0, 0, 0, 0, 255, 0, 200, 100]


class Picture(NamedTuple):
    url: str
    window: list[float]  # the part of the frame that it shows
    scale: float  # its pixels for each of the frame's


def _url(picture: Image.Image, kind: str) -> str:
    picture.save(stream := io.BytesIO(), kind, quality=72, optimize=True)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def _within(image: np.ndarray, window: np.ndarray, longest: int, limit: float) -> Picture:
    """The window as a JPEG whose URL has at most `limit` bytes, unless it is tiny already."""
    sides = geometry.sides(window)
    scale = min(1, longest / sides.max(), np.sqrt(limit / _USUAL_BYTES_PER_PIXEL / sides.prod()))
    while True:
        size = np.maximum(np.rint(scale * sides[::-1]), 1).astype(int)
        url = _url(Image.fromarray(geometry.crop(image, window, size)), "jpeg")
        if len(url) <= limit or size.max() <= 16:
            return Picture(url, window.tolist(), float(scale))
        scale *= 0.92 * np.sqrt(limit / len(url))


def overview(image: np.ndarray, limit: float) -> Picture:
    return _within(image, geometry.bounds(image), _MAX_OVERVIEW_SIDE, limit)


def detail(image: np.ndarray, box: np.ndarray, limit: float) -> Picture | None:
    """The box in its surroundings, or None if they lie outside the frame."""
    margins = np.maximum(MARGIN * geometry.sides(box), (SMALLEST_VIEW - geometry.sides(box)) / 2)
    window = geometry.intersection(np.rint(box + np.r_[-margins, margins]), geometry.bounds(image))
    return _within(image, window, _MAX_DETAIL_SIDE, limit) if geometry.area(window) else None


def tint(outline: Outline | None) -> Picture | None:
    """The hidden part of an object, in pink on a clear ground."""
    if not outline or not outline.hidden:
        return None
    window = geometry.extent(mask := outline.on_frame(outline.hidden)).astype(float)
    scale = min(1, _MAX_TINT_SIDE / geometry.sides(window).max())
    size = np.ceil(scale * geometry.sides(window)[::-1]).astype(int)
    picture = Image.fromarray((geometry.crop(mask, window, size) > 0.5).astype("uint8"))
    picture.putpalette(_CLEAR_AND_PINK, "RGBA")
    return Picture(_url(picture, "png"), window.tolist(), scale)
