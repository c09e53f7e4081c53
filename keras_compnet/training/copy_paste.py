"""Small scenes made of the training frames' own objects and background, in which it is known what hides what."""

import functools
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, special

from keras_compnet.layers import depth_order
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.occlusion.recipes import CLUTTER
from keras_compnet.occlusion.sampler import Occluder, OccluderSampler
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.instances import InstanceBank
from keras_compnet.synthetic import textures

_TRIES = 12
_SOLID = np.ones((1, 1))


class Sample(NamedTuple):
    pixels: np.ndarray
    box: np.ndarray  # the one that the model is given
    whole: np.ndarray  # the object's
    label: int
    amodal: np.ndarray  # of the whole object; this and `hidden` are masks of `pixels`
    hidden: np.ndarray


class CopyPaste:
    """`masks` span the objects' boxes, and `order_prior` is what is known of which box tends to be in front."""

    def __init__(
        self, bank: InstanceBank, masks: np.ndarray, order_prior: np.ndarray, own: OwnPictures, rng: np.random.Generator
    ) -> None:
        self.objects, self.occluders = bank.objects, OccluderSampler(rng, own, bank.backgrounds)
        self.order_prior, self.rng = order_prior, rng
        self.masks = [ndimage.binary_fill_holes(ndimage.gaussian_filter(mask, 0.8) > 0.35) for mask in masks]
        self.scales = np.log([geometry.area(one.box) for one in self.objects]) / 2

    def sample(self, index: int) -> Sample:
        rng, (pixels, whole, label) = self.rng, self.objects[index]
        amodal = _spread(self.masks[index], whole, pixels)
        amodal = amodal if amodal.any() else _spread(_SOLID, whole, pixels)
        if rng.random() < 0.4:
            # Without these, anything pasted would be in front.
            fill, alpha = self._placed(index, amodal, (0.1, 0.6), in_front=False)
            pixels = _blended(pixels, fill, alpha * (1 - ndimage.maximum_filter(amodal, 3)))
        hidden, kind = np.zeros_like(amodal), rng.random()
        for _ in range(rng.choice(3, p=(0.2, 0.7, 0.1))):
            fill, alpha = self._placed(index, amodal, (0.06, rng.choice([0.4, 0.85])), in_front=True)
            pixels, hidden = _blended(pixels, fill, alpha), np.maximum(hidden, alpha)
        box = _visible_box(whole, amodal > 0.5, hidden > 0.5) if kind < 0.5 else whole
        sample = Sample(pixels, geometry.grown(box, rng.normal(0, 0.02, 4)), whole, label, amodal, hidden)
        sample = _truncated(sample, rng) if kind > 0.9 else sample
        return _mirrored(sample) if rng.random() < 0.5 else sample

    def _placed(
        self, index: int, amodal: np.ndarray, cover: tuple[float, float], in_front: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The colours and the mask of something that overlaps that share of the object; or of nothing."""
        other = functools.partial(self._other_object, in_front=in_front)
        draw = (other, self._surface, self._slab)[self.rng.choice(3, p=(0.5, 0.2, 0.3))]
        for _ in range(_TRIES):
            alpha, paint = draw(index)
            if cover[0] <= (alpha * amodal).sum() / amodal.sum() <= cover[1]:
                return paint(), alpha
        return self.objects[index].pixels, np.zeros_like(amodal)

    def _other_object(self, index: int, in_front: bool) -> Occluder:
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
        odds = 0.1 + special.expit(
            (1 if in_front else -1) * depth_order.layout_features(places, box) @ self.order_prior
        )
        place, step = rng.choice(places, p=odds / odds.sum()), rng.choice([-1, 1])

        def paint() -> np.ndarray:
            left, top, right, bottom = geometry.whole_pixels(place).tolist()
            piece = geometry.crop(donor.pixels, donor.box, (bottom - top, right - left))[:, ::step]
            canvas = Image.fromarray(pixels)
            canvas.paste(Image.fromarray(piece), (left, top))
            return np.asarray(canvas)

        return Occluder(_spread(self.masks[other][:, ::step], place, pixels), paint)

    def _surface(self, index: int) -> Occluder:
        mask, paint = self.occluders.draw(CLUTTER, self.objects[index].pixels.shape[:2])
        return Occluder(mask.astype("float32"), paint)

    def _slab(self, index: int) -> Occluder:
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
        return Occluder(alpha, lambda: self.occluders.surface(CLUTTER, size))


def _spread(mask: np.ndarray, box: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return geometry.resampled(mask, box, geometry.bounds(pixels), pixels.shape[:2])


def _blended(pixels: np.ndarray, fill: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    soft = ndimage.gaussian_filter(alpha, 0.5)[..., None]
    return letterbox.as_uint8(soft * fill + (1 - soft) * pixels)


def _extent(mask: np.ndarray) -> np.ndarray:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float)


def _visible_box(whole: np.ndarray, amodal: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """The box that a detector would give. An edge that nothing hides stays where it is."""
    if not (visible := amodal & ~hidden).any():
        return whole
    seen = _extent(visible)
    box = np.where(seen == _extent(amodal), whole, seen)
    return box if (geometry.sides(box) >= 0.25 * geometry.sides(whole)).all() else whole


def _truncated(sample: Sample, rng: np.random.Generator) -> Sample:
    """With the frame's edge through the object."""
    side, window = int(rng.integers(4)), geometry.bounds(sample.pixels)
    window[side] = np.rint(sample.box[side] + rng.uniform(0.1, 0.65) * (sample.box[side - 2] - sample.box[side]))
    left, top, right, bottom = window.astype(int)
    pixels, amodal, hidden = (one[top:bottom, left:right] for one in (sample.pixels, sample.amodal, sample.hidden))
    box, whole = (one - (left, top, left, top) for one in (geometry.intersection(sample.box, window), sample.whole))
    return Sample(pixels, box, whole, sample.label, amodal, hidden) if geometry.area(box) else sample


def _mirrored(sample: Sample) -> Sample:
    width = sample.pixels.shape[1]
    box, whole = (np.array([width - one[2], one[1], width - one[0], one[3]]) for one in (sample.box, sample.whole))
    return Sample(sample.pixels[:, ::-1], box, whole, sample.label, sample.amodal[:, ::-1], sample.hidden[:, ::-1])
