"""Random fills for occluders: uint8 RGB arrays of a given (height, width)."""

import numpy as np
from PIL import Image, ImageDraw

Size = tuple[int, int]


def white(size: Size, rng: np.random.Generator) -> np.ndarray:
    return np.full((*size, 3), 255, np.uint8)


def noise(size: Size, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 256, (*size, 3), dtype=np.uint8)


def smooth_field(size: Size, cells: Size, rng: np.random.Generator) -> np.ndarray:
    """Gaussian noise with about `cells` independent values down and across."""
    coarse = Image.fromarray(rng.standard_normal(cells, dtype=np.float32))
    return np.asarray(coarse.resize(size[::-1], Image.Resampling.BICUBIC))


def _colours(count: int, rng: np.random.Generator) -> np.ndarray:
    """A palette around one tint, mostly muted as real surfaces are."""
    saturation = rng.uniform(0, 1) ** 2
    tint = rng.normal(0, 45, 3) + rng.normal(0, 60, (count, 3))
    return np.clip(rng.uniform(20, 235, (count, 1)) + saturation * tint, 0, 255)


def paint(size: Size, rng: np.random.Generator) -> np.ndarray:
    """One colour, which may be a bright one, with a little shade and the sensor's noise."""
    colour = _colours(1, rng)[0] if rng.random() < 0.5 else rng.uniform(0, 255, 3)
    shading = rng.uniform(0, 10) * smooth_field(size, (4, 4), rng)[..., None]
    return np.clip(colour + shading + rng.normal(0, rng.uniform(0, 5), (*size, 3)), 0, 255).astype(np.uint8)


def dead_leaves(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Overlapping discs and boxes with power-law sizes, which mimic the statistics of photos."""
    count = int(rng.integers(60, 400))
    radii = np.minimum(rng.uniform(0.015, 0.06) / np.sqrt(rng.uniform(1e-3, 1, count)), 0.4) * max(size)
    halves = radii[:, None] * np.exp(rng.normal(0, rng.uniform(0, 0.7), (count, 2)))
    centres = rng.uniform(0, 1, (count, 2)) * size[::-1]
    colours = _colours(count, rng).astype(int).tolist()
    canvas = Image.new("RGB", size[::-1], tuple(colours[0]))
    pen = ImageDraw.Draw(canvas)
    for box, colour in zip(np.hstack([centres - halves, centres + halves]).tolist(), colours, strict=True):
        (pen.ellipse if rng.random() < 0.6 else pen.rectangle)(box, fill=tuple(colour))
    grain = rng.uniform(0, 12) * smooth_field(size, (size[0] // 2 + 1, size[1] // 2 + 1), rng)
    shading = rng.uniform(0, 25) * smooth_field(size, (5, 5), rng)
    return np.clip(np.asarray(canvas) + (grain + shading)[..., None], 0, 255).astype(np.uint8)


def material(size: Size, rng: np.random.Generator) -> np.ndarray:
    """A rough, creased or woven surface: filtered noise, sometimes with periodic ridges."""
    peak, spread, stretch = rng.uniform(3, 7), rng.uniform(0.7, 2.5), np.exp(rng.normal(0, 0.4))
    relief = np.zeros(size, np.float32)
    for octave in range(2, 8):
        layer = smooth_field(size, (max(2, int(2**octave * stretch)), max(2, int(2**octave / stretch))), rng)
        relief += np.exp(-0.5 * ((octave - peak) / spread) ** 2) * (np.abs(layer) if rng.random() < 0.3 else layer)
    relief = (relief - relief.mean()) / (relief.std() + 1e-6)
    if rng.random() < 0.4:
        rows, columns = np.ogrid[: size[0], : size[1]]
        angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])
        frequency = 2 * np.pi / np.exp(rng.uniform(np.log(3), np.log(30)))
        relief *= rng.uniform(0.2, 0.8)
        for turn in (angle, angle + np.pi / 2)[: rng.integers(1, 3)]:
            relief += np.sin(frequency * (rows * np.sin(turn) + columns * np.cos(turn)) + 0.5 * relief)
    return np.clip(_colours(1, rng)[0] + rng.uniform(8, 50) * relief[..., None], 0, 255).astype(np.uint8)


def leaves(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Dead leaves in greens."""
    brightness = dead_leaves(size, rng).mean(axis=-1, keepdims=True)
    return (brightness * rng.uniform([0.3, 0.65, 0.15], [0.6, 0.9, 0.35])).astype(np.uint8)


def as_vegetation(fill: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`fill` in the colours of plants, from deep green to straw and bark, with some of its own variety left."""
    brightness = fill.mean(axis=-1, keepdims=True)
    tint = rng.uniform([0.35, 1, 0.15], [1.15, 1, 0.85]) * rng.uniform(0.35, 1.1)
    variety = (fill - brightness) * max(rng.uniform(-0.3, 0.6), 0)
    return np.clip(brightness * tint + variety, 0, 255).astype(np.uint8)


def scrambled(photo: np.ndarray, size: Size, rng: np.random.Generator) -> np.ndarray:
    """Part of a photo, turned and recoloured so that it looks real but no longer like its class."""
    height, width = (max(1, int(side * rng.uniform(0.3, 0.8))) for side in photo.shape[:2])
    top, left = rng.integers(photo.shape[0] - height + 1), rng.integers(photo.shape[1] - width + 1)
    part = np.rot90(photo[top : top + height, left : left + width], int(rng.integers(1, 4)))[..., rng.permutation(3)]
    return np.asarray(Image.fromarray(part.astype(np.uint8)).resize(size[::-1], Image.Resampling.BILINEAR))


def with_channels(fill: np.ndarray, channels: int) -> np.ndarray:
    return fill[..., np.arange(channels) % fill.shape[-1]]
