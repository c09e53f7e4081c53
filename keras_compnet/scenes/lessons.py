"""Small scenes made of the training frames' own objects and background, in which it is known what hides what."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, special

from keras_compnet._inputs import framing
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.scenes import geometry, order
from keras_compnet.scenes.sampling import Scenery
from keras_compnet.synthetic import shapes, textures

_TRIES = 12
_SOLID = np.ones((1, 1))
# A mask, after the function that paints it: most masks are rejected, and painting is slow.
Piece = tuple[Callable[[], np.ndarray], np.ndarray]


class Lesson(NamedTuple):
    pixels: np.ndarray
    box: np.ndarray  # the one that the model is given
    whole: np.ndarray  # the object's
    label: int
    outline: np.ndarray  # of the whole object; this and `hidden` are masks of `pixels`
    hidden: np.ndarray


class Teacher:
    """`masks` span the objects' boxes, and `habits` are what is known of which box tends to be in front."""

    def __init__(
        self, scenery: Scenery, masks: np.ndarray, habits: np.ndarray, own: OwnPictures, rng: np.random.Generator
    ) -> None:
        self.objects, self.backgrounds = scenery.objects, scenery.backgrounds
        self.habits, self.own, self.rng = habits, own, rng
        self.masks = [ndimage.binary_fill_holes(ndimage.gaussian_filter(mask, 0.8) > 0.35) for mask in masks]
        self.scales = np.log([geometry.area(one.box) for one in self.objects]) / 2

    def lesson(self, index: int) -> Lesson:
        rng, (pixels, whole, label) = self.rng, self.objects[index]
        outline = _spread(self.masks[index], whole, pixels)
        outline = outline if outline.any() else _spread(_SOLID, whole, pixels)
        if rng.random() < 0.4:
            # Without these, anything pasted would be in front.
            fill, alpha = self._placed(index, outline, (0.1, 0.6), in_front=False)
            pixels = _blended(pixels, fill, alpha * (1 - ndimage.maximum_filter(outline, 3)))
        hidden, kind = np.zeros_like(outline), rng.random()
        for _ in range(rng.choice(3, p=(0.2, 0.7, 0.1))):
            fill, alpha = self._placed(index, outline, (0.06, rng.choice([0.4, 0.85])), in_front=True)
            pixels, hidden = _blended(pixels, fill, alpha), np.maximum(hidden, alpha)
        box = _visible_box(whole, outline > 0.5, hidden > 0.5) if kind < 0.5 else whole
        lesson = Lesson(pixels, geometry.grown(box, rng.normal(0, 0.02, 4)), whole, label, outline, hidden)
        lesson = _truncated(lesson, rng) if kind > 0.9 else lesson
        return _mirrored(lesson) if rng.random() < 0.5 else lesson

    def _placed(
        self, index: int, outline: np.ndarray, cover: tuple[float, float], in_front: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The colours and the mask of something that overlaps that share of the object; or of nothing."""
        other = functools.partial(self._other_object, in_front=in_front)
        draw = (other, self._surface, self._slab)[self.rng.choice(3, p=(0.5, 0.2, 0.3))]
        for _ in range(_TRIES):
            paint, alpha = draw(index)
            if cover[0] <= (alpha * outline).sum() / outline.sum() <= cover[1]:
                return paint(), alpha
        return self.objects[index].pixels, np.zeros_like(outline)

    def _other_object(self, index: int, in_front: bool) -> Piece:
        rng, (pixels, box, _) = self.rng, self.objects[index]
        scale = self.scales[index] + rng.uniform(-0.3, 0.6)
        # One of about that size already, which is as sharp as its new surroundings.
        distances = np.abs(self.scales - scale) + 0.5 * rng.random(len(self.scales))
        distances[index] += 10
        other = int(distances.argmin())
        donor = self.objects[other]
        size = geometry.sides(donor.box) * np.exp(scale - self.scales[other])
        centres = (box[:2] + box[2:]) / 2 + rng.uniform(-0.45, 0.45, (_TRIES, 2)) * (size + geometry.sides(box))
        places = np.hstack([centres - size / 2, centres + size / 2])
        # Mostly where the frames have their nearer objects, or their farther ones.
        odds = 0.1 + special.expit((1 if in_front else -1) * order.cues(places, box) @ self.habits)
        place, step = rng.choice(places, p=odds / odds.sum()), rng.choice([-1, 1])

        def paint() -> np.ndarray:
            left, top, right, bottom = geometry.whole_pixels(place).tolist()
            piece = geometry.view(donor.pixels, donor.box, (bottom - top, right - left))[:, ::step]
            canvas = Image.fromarray(pixels)
            canvas.paste(Image.fromarray(piece), (left, top))
            return np.asarray(canvas)

        return paint, _spread(self.masks[other][:, ::step], place, pixels)

    def _fill(self, size: textures.Size) -> np.ndarray:
        rng = self.rng
        if self.own.given and rng.random() < 0.5:
            return self.own.surface(size, rng)
        if self.backgrounds and rng.random() < 0.6:
            return framing.resize(self.backgrounds[int(rng.integers(len(self.backgrounds)))], size)
        return (textures.material if rng.random() < 0.7 else textures.dead_leaves)(size, rng)

    def _surface(self, index: int) -> Piece:
        rng, size = self.rng, self.objects[index].pixels.shape[:2]
        field = (shapes.blobs, shapes.box, shapes.bars, shapes.speckle)[rng.choice(4, p=(0.55, 0.15, 0.15, 0.15))]
        return lambda: self._fill(size), shapes.cut(field(size, rng), rng.uniform(0.1, 0.6)).astype("float32")

    def _slab(self, index: int) -> Piece:
        """A wall or a hedge that reaches in from one side, or a post across the object."""
        rng, (pixels, box, _) = self.rng, self.objects[index]
        shares, side, size = rng.uniform(0.05, 0.6, 4), int(rng.integers(4)), pixels.shape[:2]
        shares[side - 2] = -rng.uniform(0.3, 0.95)
        if rng.random() < 0.2:
            shares[side] = -1 - shares[side - 2] + rng.uniform(0.08, 0.3)
        alpha = _spread(_SOLID, geometry.grown(box, shares), pixels)
        if rng.random() < 0.4:
            ragged = ndimage.gaussian_filter(alpha, 0.05 * min(size)) + 0.12 * textures.smooth_field(size, (9, 9), rng)
            alpha = (ragged > 0.5).astype("float32")
        return lambda: self._fill(size), alpha


def _spread(mask: np.ndarray, box: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return geometry.moved(mask, box, geometry.bounds(pixels), pixels.shape[:2])


def _blended(pixels: np.ndarray, fill: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    soft = ndimage.gaussian_filter(alpha, 0.5)[..., None]
    return framing.as_uint8(soft * fill + (1 - soft) * pixels)


def _extent(mask: np.ndarray) -> np.ndarray:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float)


def _visible_box(whole: np.ndarray, outline: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """The box that a detector would give. An edge that nothing hides stays where it is."""
    if not (visible := outline & ~hidden).any():
        return whole
    seen = _extent(visible)
    box = np.where(seen == _extent(outline), whole, seen)
    return box if (geometry.sides(box) >= 0.25 * geometry.sides(whole)).all() else whole


def _truncated(lesson: Lesson, rng: np.random.Generator) -> Lesson:
    """With the frame's edge through the object."""
    side, window = int(rng.integers(4)), geometry.bounds(lesson.pixels)
    window[side] = np.rint(lesson.box[side] + rng.uniform(0.1, 0.65) * (lesson.box[side - 2] - lesson.box[side]))
    left, top, right, bottom = window.astype(int)
    pixels, outline, hidden = (one[top:bottom, left:right] for one in (lesson.pixels, lesson.outline, lesson.hidden))
    box, whole = (one - (left, top, left, top) for one in (geometry.intersection(lesson.box, window), lesson.whole))
    return Lesson(pixels, box, whole, lesson.label, outline, hidden) if geometry.area(box) else lesson


def _mirrored(lesson: Lesson) -> Lesson:
    width = lesson.pixels.shape[1]
    box, whole = (np.array([width - one[2], one[1], width - one[0], one[3]]) for one in (lesson.box, lesson.whole))
    return Lesson(lesson.pixels[:, ::-1], box, whole, lesson.label, lesson.outline[:, ::-1], lesson.hidden[:, ::-1])
