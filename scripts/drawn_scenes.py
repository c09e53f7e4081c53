"""Random pictures with the statistics of photos, for the fence finder to learn what is not a fence.

They extend the dead leaves model: shapes of power-law sizes, which are shaded, textured, striped or lettered.
"""

import io
import string

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from keras_compnet.synthetic import textures
from keras_compnet.synthetic.objects import CLASS_NAMES, cut_out

SIDE = 256


class Scenes:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.materials = [textures.material((SIDE, SIDE), rng).astype("float32") for _ in range(200)]
        self.shadings = [textures.smooth_field((SIDE, SIDE), (n, n), rng) for n in rng.integers(3, 14, 60)]
        self.fonts = [ImageFont.load_default(size) for size in (8, 11, 15, 22, 32, 48)]
        self.tint, self.saturation = np.zeros(3), 0.0

    def _pick(self, items: list) -> object:
        return items[self.rng.integers(len(items))]

    def _colour(self) -> tuple[int, ...]:
        hue = self.tint + self.rng.normal(0, 60, 3) * (self.saturation if self.rng.random() < 0.85 else 1)
        return tuple(np.clip(self.rng.uniform(0, 255) + hue, 0, 255).astype(int).tolist())

    def _surface(self, width: int, height: int) -> Image.Image:
        rng = self.rng
        top, left = rng.integers(SIDE - height + 1), rng.integers(SIDE - width + 1)
        material, shading = (
            self._pick(bank)[top : top + height, left : left + width] for bank in (self.materials, self.shadings)
        )
        roughness = rng.uniform(0, 1.3) if rng.random() < 0.25 else rng.uniform(0, 0.15)
        lit = np.multiply(self._colour(), 1 + rng.uniform(0, 0.25) * shading[..., None], dtype="float32")
        surface = Image.fromarray((lit + roughness * (material - material.mean())).clip(0, 255).astype("uint8"))
        if min(width, height) > 16 and max(width, height) < 0.6 * SIDE and rng.random() < 0.45:
            self._pick([self._windows, self._letters, self._spokes])(ImageDraw.Draw(surface), width, height)
        return surface

    def _windows(self, pen: ImageDraw.ImageDraw, width: int, height: int) -> None:
        """Rows of windows or, with one row or column, stripes."""
        steps = [
            side if self.rng.random() < 0.35 else self.rng.uniform(4, max(side / 2, 5)) for side in (width, height)
        ]
        (across, down), colour = self.rng.uniform(0.3, 0.95, 2) * steps, self._colour()
        for left in np.arange(1, width, steps[0]):
            for top in np.arange(1, height, steps[1]):
                pen.rectangle((left, top, left + across, top + down), colour)

    def _letters(self, pen: ImageDraw.ImageDraw, width: int, height: int) -> None:
        rows = (
            "".join(self.rng.choice(list(string.ascii_letters + " " * 9), 20)) for _ in range(self.rng.integers(1, 6))
        )
        pen.text((2, self.rng.uniform(0, height / 2)), "\n".join(rows), self._colour(), self._pick(self.fonts))

    def _spokes(self, pen: ImageDraw.ImageDraw, width: int, height: int) -> None:
        colour, thickness = self._colour(), int(self.rng.integers(1, 4))
        for turn in np.linspace(0, 2 * np.pi, self.rng.integers(5, 24)):
            pen.line(
                (width / 2, height / 2, width * (0.5 + np.cos(turn)), height * (0.5 + np.sin(turn))), colour, thickness
            )
        pen.ellipse((0, 0, width, height), None, self._colour(), 2 * thickness)

    def _add_shape(self, canvas: Image.Image, size: float) -> None:
        rng = self.rng
        width, height = np.clip(size * np.exp(rng.normal(0, 0.55, 2)), 3, SIDE).astype(int).tolist()
        piece, kind = self._surface(width, height), rng.random()
        outline = Image.new("L", piece.size, 255 * (kind < 0.35))
        if kind > 0.75:
            ImageDraw.Draw(outline).ellipse((0, 0, width, height), 255)
        elif kind > 0.35:
            turns = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 14)))
            corners = 0.5 + rng.uniform(0.3, 0.5, len(turns)) * np.array([np.cos(turns), np.sin(turns)])
            ImageDraw.Draw(outline).polygon((corners.T * piece.size).ravel().tolist(), 255)
        if rng.random() < 0.3:
            outline = outline.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 3)))
        piece.putalpha(outline)
        if rng.random() < 0.5:
            piece = piece.rotate(rng.normal(0, 25), Image.Resampling.BILINEAR, expand=True)
        canvas.paste(piece, (rng.integers(SIDE, size=2) - np.array(piece.size) // 2).tolist(), piece)

    def _add_strokes(self, canvas: Image.Image) -> None:
        """A few poles, cables, highlights or branches, which are thin but no fence."""
        rng, pen, colour = self.rng, ImageDraw.Draw(canvas), self._colour()
        for _ in range(rng.integers(1, 4)):
            start = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]) + rng.normal(0, 0.1)
            turns = start + np.cumsum(rng.normal(0, rng.choice([0, 0.1, 0.4]), 8))
            steps = rng.uniform(3, 22) * np.stack([np.cos(turns), np.sin(turns)], axis=1)
            points = rng.uniform(-20, SIDE, 2) + np.cumsum(steps, axis=0)
            pen.line(points.ravel().tolist(), colour, int(rng.integers(1, 7)))

    def draw(self, side: int) -> np.ndarray:
        rng = self.rng
        self.tint, self.saturation = rng.normal(0, 14, 3), rng.uniform(0, 1) ** 2
        canvas = self._surface(SIDE, SIDE)
        count = int(np.exp(rng.uniform(np.log(12), np.log(200))))
        sizes = np.minimum(SIDE / count**0.5 / np.sqrt(rng.uniform(2e-3, 1, count)), SIDE)
        for size in np.sort(sizes * np.exp(rng.normal(0, 0.2, count)))[::-1]:
            self._add_shape(canvas, size)
            if rng.random() < 3 / count:
                self._add_strokes(canvas)
            if rng.random() < 0.2 / count:
                vehicle = cut_out(int(rng.integers(len(CLASS_NAMES))), int(rng.integers(80, SIDE)), rng)
                canvas.paste(vehicle, rng.integers(-20, SIDE // 2, 2).tolist(), vehicle)
        picture = np.asarray(canvas.resize((side, side), Image.Resampling.LANCZOS)) / 255
        picture = 255 * rng.uniform(0.5, 1.3) * picture ** np.exp(rng.normal(0.1, 0.3))
        return photographed(picture, np.exp(rng.uniform(0, 1.7)) if rng.random() < 0.5 else 1, rng)


def photographed(picture: np.ndarray, enlargement: float, rng: np.random.Generator) -> np.ndarray:
    """`picture` as a crop of a noisy JPEG file that had to be enlarged by that factor."""
    image, stream = Image.fromarray(picture.clip(0, 255).astype("uint8")), io.BytesIO()
    small = image.resize([round(side / enlargement) for side in image.size], Image.Resampling.BICUBIC)
    noise = rng.uniform(0, 2) ** 2 * rng.standard_normal((*small.size[::-1], 1), "float32")
    noisy = Image.fromarray((np.asarray(small) + noise).clip(0, 255).astype("uint8"))
    noisy.save(stream, "JPEG", quality=int(rng.integers(55, 98)))
    return np.asarray(Image.open(stream).resize(image.size, Image.Resampling.BILINEAR))
