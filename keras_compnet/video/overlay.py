"""Draws a frame's objects into its pixels. Pillow does it, since a Matplotlib figure is too slow for video."""

import functools
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from keras_compnet.structures.explanations import FrameExplanation

_HIDDEN_COLOUR = np.array([255, 0, 153])
_COLOURS = "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#9a9b1c", "#17a2b0"
_UNTRACKED_COLOUR = "#7f7f7f"


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has few letters beyond English.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def drawn(image: np.ndarray, found: FrameExplanation, tracks: Sequence[int], captions: Sequence[str]) -> np.ndarray:
    """A copy of `image` with the hidden parts tinted, and each whole box and its caption in its track's colour."""
    pixels = image.copy()
    for row in range(len(found)):
        window, _, hidden = found.masks_of(row)
        pixels[window][hidden] = (pixels[window][hidden] + _HIDDEN_COLOUR) // 2
    canvas, size = Image.fromarray(pixels), max(10, max(image.shape) // 60)
    pen, font = ImageDraw.Draw(canvas), _font(size)
    for box, track, caption in zip(found.amodal_boxes.tolist(), tracks, captions, strict=True):
        colour = _UNTRACKED_COLOUR if track < 0 else _COLOURS[track % len(_COLOURS)]
        pen.rectangle(box, outline=colour, width=size // 6)
        _, _, width, height = font.getbbox(caption)
        left, top = max(0, min(box[0], canvas.width - width)), max(0, box[1] - height - 2)
        pen.rectangle((left, top, left + width, top + height + 2), colour)
        pen.text((left, top), caption, "white", font)
    return np.asarray(canvas)
