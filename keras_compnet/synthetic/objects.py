"""Drawn vehicles for the demo, examples and tests.

Colours and backgrounds are random and classes share parts, so a class is told by its layout.
"""

import numpy as np
from PIL import Image, ImageDraw

from keras_compnet._core import checks
from keras_compnet.synthetic.textures import smooth_field

__all__ = ["CLASS_NAMES", "draw_objects"]

# A part is a paint and an outline: (x, y) points in a 100 x 100 frame.
Part = tuple[str, np.ndarray]

_OVERSAMPLING = 3  # Pillow draws without anti-aliasing.


def _polygon(paint: str, *coordinates: float) -> Part:
    return paint, np.array(coordinates, float).reshape(-1, 2)


def _box(paint: str, left: float, top: float, right: float, bottom: float) -> Part:
    return _polygon(paint, left, top, right, top, right, bottom, left, bottom)


def _oval(paint: str, x: float, y: float, half_width: float, half_height: float) -> Part:
    turn = np.linspace(0, 2 * np.pi, 20, endpoint=False)
    return paint, np.stack([x + half_width * np.cos(turn), y + half_height * np.sin(turn)], axis=1)


def _wheels(y: float, radius: float, *xs: float) -> list[Part]:
    return [_oval(paint, x, y, r, r) for x in xs for paint, r in (("dark", radius), ("light", 0.45 * radius))]


_LAYOUTS: dict[str, list[Part]] = {
    "boat": [
        _polygon("trim", 46, 6, 46, 58, 10, 58),
        _polygon("light", 54, 14, 88, 58, 54, 58),
        _box("dark", 48, 4, 52, 68),
        _polygon("body", 4, 66, 96, 66, 78, 92, 18, 92),
        *(_oval("glass", x, 78, 5, 5) for x in (30, 48, 66)),
    ],
    "bus": [
        _box("body", 5, 12, 95, 80),
        *(_box("glass", x, y, x + 14, y + 14) for x in (11, 32, 53, 74) for y in (18, 44)),
        _box("trim", 5, 35, 95, 41),
        *_wheels(80, 12, 26, 74),
    ],
    "car": [
        _polygon("body", 3, 76, 4, 48, 16, 46, 28, 18, 62, 18, 76, 46, 95, 52, 97, 76),
        _polygon("glass", 23, 45, 32, 24, 43, 24, 43, 45),
        _polygon("glass", 49, 45, 49, 24, 59, 24, 69, 45),
        _box("trim", 36, 55, 64, 62),
        *_wheels(76, 14, 24, 76),
    ],
    "locomotive": [
        _polygon("trim", 68, 12, 88, 12, 83, 44, 73, 44),
        _oval("trim", 54, 42, 7, 11),
        _box("body", 36, 42, 92, 74),
        _box("body", 8, 16, 38, 74),
        _box("trim", 3, 9, 43, 17),
        _box("glass", 14, 24, 31, 42),
        *_wheels(76, 17, 24),
        *_wheels(83, 10, 56, 80),
    ],
    "plane": [
        _polygon("trim", 42, 48, 28, 6, 42, 6, 66, 48),
        _polygon("trim", 3, 22, 13, 22, 27, 50, 7, 52),
        _oval("body", 51, 51, 47, 14),
        _polygon("trim", 42, 57, 66, 57, 40, 95, 25, 95),
        _oval("dark", 56, 77, 9, 5),
        *(_oval("glass", x, 48, 4, 4) for x in (32, 44, 56, 68)),
        _box("glass", 78, 43, 89, 51),
    ],
    "truck": [
        _box("trim", 4, 12, 62, 68),
        _oval("light", 33, 38, 15, 12),
        _polygon("body", 66, 30, 85, 30, 96, 54, 96, 78, 4, 78, 4, 68, 66, 68),
        _polygon("glass", 71, 36, 82, 36, 89, 53, 71, 53),
        *_wheels(81, 11, 17, 41, 80),
    ],
}

CLASS_NAMES = tuple(_LAYOUTS)


def draw_background(size: int, rng: np.random.Generator) -> np.ndarray:
    """A mottled sky over a mottled ground."""
    sky, ground = rng.uniform(90, 210, (2, 1)) + rng.normal(0, 22, (2, 3))
    above = np.linspace(0, 1, size)[:, None, None] < rng.uniform(0.3, 0.9)
    mottle = sum(rng.uniform(2, 14) * smooth_field((size, size), (cells, cells), rng) for cells in (4, 12))
    return np.clip(np.where(above, sky, ground) + np.asarray(mottle)[..., None], 0, 255).astype(np.uint8)


def _paint(label: int, canvas: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Returns the canvas without its oversampling."""
    side, parts = canvas.width, _LAYOUTS[CLASS_NAMES[label]]
    paints = {
        "body": rng.uniform(30, 240, 3),
        "trim": rng.uniform(30, 240, 3),
        "glass": rng.uniform([160, 200, 220], [210, 240, 255]),
        "light": rng.uniform(205, 245, 3),
        "dark": rng.uniform(10, 50, 3),
    }
    angle = rng.normal(0, 0.05)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    stretch = rng.uniform(0.88, 1.04, 2) * [rng.choice([-1, 1]), 1]  # Mirroring makes two viewpoints.
    centre = rng.normal(50, 2, 2)
    pen = ImageDraw.Draw(canvas)
    for paint, outline in parts:
        points = ((outline - 50 + rng.normal(0, 0.7, 2)) * stretch @ rotation + centre) * side / 100
        pen.polygon(points.ravel().tolist(), tuple(paints[paint].astype(int).tolist()), (25, 25, 25), side // 80 + 1)
    return canvas.reduce(_OVERSAMPLING)


def cut_out(label: int, size: int, rng: np.random.Generator) -> Image.Image:
    """One vehicle on a transparent background, in a tight box."""
    piece = _paint(label, Image.new("RGBA", (size * _OVERSAMPLING,) * 2), rng)
    return piece.crop(piece.getbbox())


def draw_objects(count: int, *, size: int = 64, num_classes: int = 6, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Draw labelled vehicles.

    Args:
        count: How many.
        size: The side of each image, in pixels.
        num_classes: How many of `CLASS_NAMES` to use.
        seed: The same seed draws the same images.

    Returns:
        uint8 images `(count, size, size, 3)`, and their labels, which cycle through the classes.

    >>> draw_objects(4, num_classes=3)[1].tolist()
    [0, 1, 2, 0]
    """
    checks.count("size", size, 8)
    if checks.count("num_classes", num_classes) > len(CLASS_NAMES):
        raise ValueError(f"`num_classes` must be at most {len(CLASS_NAMES)}. Received: num_classes={num_classes}")
    rng = np.random.default_rng(seed)
    labels = np.arange(checks.count("count", count)) % num_classes
    drawn = [_paint(int(label), Image.fromarray(draw_background(size * _OVERSAMPLING, rng)), rng) for label in labels]
    return np.stack([np.asarray(one) for one in drawn]), labels
