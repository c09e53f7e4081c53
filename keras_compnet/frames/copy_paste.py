"""Copy-paste augmentation: scenes of the training frames' objects and background, with known occlusion."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, special

from keras_compnet.frames import clutter, depth_order
from keras_compnet.frames.instances import InstanceBank
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.occlusion.recipes import CLUTTER
from keras_compnet.occlusion.sampler import Occluder, OccluderSampler
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.frames import UNGRADED
from keras_compnet.synthetic import textures

_TRIES, _CLUTTERED_SHARE = 12, 0.5
# These are the odds that a piece is another object, a surface, a wall or a post, or a lump of clutter. An object that
# was photographed alone gets the second row, since its frames show nothing of what may stand around it.
_ODDS = (0.6, 0.15, 0.25, 0.0), (0.3, 0.05, 0.15, 0.5)
_SOLID = np.ones((1, 1))


class Sample(NamedTuple):
    pixels: np.ndarray
    window: np.ndarray  # where the mask head looks
    box: np.ndarray  # the one that it is given
    whole: np.ndarray  # the object's
    neighbours: np.ndarray
    visible: np.ndarray  # this and the next two are masks of `pixels`
    hidden: np.ndarray
    others: np.ndarray  # what is seen of the pasted neighbours
    label: int
    visible_only: bool
    complete: bool  # or else more may be hidden, and `whole` may be too small
    grade: int


class _Piece(NamedTuple):
    occluder: Occluder
    box: np.ndarray | None = None  # if it is an object


class CopyPaste:
    """`masks` are the objects' visible ones, on their pixels. Only those that are `clear` are pasted, or pasted on."""

    def __init__(
        self,
        bank: InstanceBank,
        masks: Sequence[np.ndarray],
        clear: np.ndarray,
        order_prior: np.ndarray,
        own: OwnPictures,
        rng: np.random.Generator,
    ) -> None:
        self.objects, self.occluders = bank.objects, OccluderSampler(rng, own, bank.backgrounds)
        self.masks, self.clear, self.order_prior, self.rng = masks, clear, order_prior, rng
        self.alphas = [clutter.trimmed(one, mask) for one, mask in zip(self.objects, masks, strict=True)]
        self.scales = np.log([geometry.area(one.box) for one in self.objects]) / 2

    def sample(self, index: int) -> Sample:
        rng, one, mask = self.rng, self.objects[index], self.masks[index]
        whole = geometry.grown(one.box, np.nan_to_num(one.beyond))
        boxes, masks = (one.box, one.box, whole, one.neighbours), (mask, 0 * mask, 0 * mask)
        sample = Sample(one.pixels, *boxes, *masks, one.label, one.visible_only, self.clear[index], one.grade)
        if sample.complete:
            sample = self._pasted_on(index, sample._replace(visible_only=rng.random() < 0.3 + 0.45 * one.visible_only))
        # Labellers and detectors are off by a share of the box, and by a pixel or so, but not at the frame's edge.
        spread = 0.015 + np.tile(np.minimum(0.7 / geometry.sides(sample.box), 0.04), 2)
        box = window = geometry.grown(sample.box, spread * rng.normal(size=4) * (one.beyond == 0))
        growth = geometry.growth(sample.box, sample.whole)
        if growth.max() > 0.1 and rng.random() < 0.5:
            # This imitates the second pass, which looks at the box that the first has estimated.
            window = geometry.grown(box, growth * np.exp(rng.normal(0, 0.3, 4)))
        inside = geometry.intersection(np.stack([box, window]), geometry.bounds(sample.pixels))
        sample = sample._replace(pixels=clutter.relit(sample.pixels, rng), box=inside[0], window=inside[1])
        for _ in range(rng.choice(3, p=(0.86, 0.1, 0.04)) if sample.complete else 0):
            sample = _truncated(sample, rng)
        return _mirrored(sample) if rng.random() < 0.5 else sample

    def _pasted_on(self, index: int, sample: Sample) -> Sample:
        rng, pixels, amodal, others, neighbours = self.rng, sample.pixels, sample.visible, sample.others, []
        covered = np.zeros_like(amodal)
        if not len(sample.neighbours) and rng.random() < _CLUTTERED_SHARE:
            pixels = self._in_clutter(index)
        # Some pieces go behind the object, or the head would learn that anything pasted is in front.
        for in_front in [False] * (rng.random() < 0.35) + [True] * rng.choice(3, p=(0.22, 0.58, 0.2)):
            cover = (0.04, rng.choice([0.4, 0.85])) if in_front else (0.1, 0.6)
            if (piece := self._placed(index, cover, in_front)) is None:
                continue
            alpha, paint = piece.occluder
            alpha = alpha if in_front else alpha * (1 - self.alphas[index])
            pixels, others = _blended(pixels, paint(), alpha), others * (1 - alpha)
            covered = np.maximum(covered, alpha) if in_front else covered
            # Not every object has a box.
            if piece.box is not None and rng.random() < 0.75:
                neighbours.append(piece.box)
                others = others + alpha
        box = _visible_box(sample.whole, amodal > 0.5, covered > 0.5) if sample.visible_only else sample.whole
        return sample._replace(
            pixels=pixels,
            box=box,
            neighbours=np.vstack([*neighbours, sample.neighbours])[: depth_order.NEIGHBOURS],
            visible=amodal * (1 - covered),
            hidden=amodal * covered,
            others=others,
            grade=UNGRADED if covered.any() else sample.grade,
        )

    def _placed(self, index: int, cover: tuple[float, float], in_front: bool) -> _Piece | None:
        """A piece that overlaps a share of the object in the range `cover`, or None if no try does."""
        other, amodal = functools.partial(self._other_object, in_front=in_front), self.masks[index]
        odds = _ODDS[not len(self.objects[index].neighbours)]
        draw = (other, self._surface, self._wall_or_post, self._lump)[self.rng.choice(4, p=odds)]
        pieces = (draw(index) for _ in range(_TRIES))
        low, high = amodal.sum() * np.array(cover)
        return next((one for one in pieces if low <= (one.occluder.mask * amodal).sum() <= high), None)

    def _other_object(self, index: int, in_front: bool) -> _Piece:
        rng, pixels, box = self.rng, self.objects[index].pixels, self.objects[index].box
        scale = self.scales[index] + rng.uniform(-0.4, 0.7)
        # An object of about that size is preferred, since it is as sharp as its new surroundings.
        distances = np.abs(self.scales - scale) + 2 * rng.random(len(self.scales)) + 20 * ~self.clear
        distances[index] += 10
        other = int(distances.argmin())
        donor, step = self.objects[other], rng.choice([-1, 1])
        size = geometry.sides(donor.box) * np.exp(scale - self.scales[other])
        centres = (box[:2] + box[2:]) / 2 + rng.uniform(-0.45, 0.45, (_TRIES, 2)) * (size + geometry.sides(box))
        places = np.hstack([centres - size / 2, centres + size / 2])
        # On level ground, a piece in front mostly reaches lower than the object, and one behind it less low.
        odds = 0.03 + special.expit(
            (1 if in_front else -1) * depth_order.layout_features(places, box) @ self.order_prior
        )
        place = geometry.whole_pixels(rng.choice(places, p=odds / odds.sum()))

        def pasted(picture: np.ndarray, ground: np.ndarray) -> np.ndarray:
            canvas, piece = Image.fromarray(ground), geometry.crop(picture, donor.box, geometry.sides(place)[::-1])
            canvas.paste(Image.fromarray(piece[:, ::step]), place[:2].tolist())
            return np.asarray(canvas)

        mask = pasted(self.alphas[other], np.zeros(pixels.shape[:2], "float32"))
        return _Piece(Occluder(mask, lambda: pasted(donor.pixels, pixels)), place)

    def _in_clutter(self, index: int) -> np.ndarray:
        """The object before lumps of clutter, since clean pictures show it only on a plain background."""
        one, rng = self.objects[index], self.rng
        canvas = Image.fromarray(one.pixels)
        for _ in range(rng.integers(2, 9)):
            piece = clutter.lump(self.occluders, np.exp(self.scales[index]) * rng.uniform(0.5, 1.5))
            canvas.paste(piece, (rng.random(2) * canvas.size - np.divide(piece.size, 2)).astype(int).tolist(), piece)
        return _blended(np.asarray(canvas), one.pixels, self.alphas[index])

    def _lump(self, index: int) -> _Piece:
        one, rng = self.objects[index], self.rng
        piece = clutter.lump(self.occluders, np.exp(self.scales[index]) * rng.uniform(0.5, 1.5))
        layer = Image.new("RGBA", one.pixels.shape[1::-1])
        layer.paste(piece, (clutter.beside(one.box, rng) - np.divide(piece.size, 2)).astype(int).tolist())
        pixels = np.asarray(layer)
        return _Piece(Occluder(pixels[..., 3] / np.float32(255), lambda: pixels[..., :3]))

    def _surface(self, index: int) -> _Piece:
        mask, paint = self.occluders.draw(CLUTTER, self.objects[index].pixels.shape[:2])
        return _Piece(Occluder(mask.astype("float32"), paint))

    def _wall_or_post(self, index: int) -> _Piece:
        """A wall or a hedge that reaches in from one side, or a post across the object."""
        rng, pixels, box = self.rng, self.objects[index].pixels, self.objects[index].box
        shares, side, size = rng.uniform(0.05, 0.6, 4), int(rng.integers(4)), pixels.shape[:2]
        shares[side - 2] = -rng.uniform(0.3, 0.95)
        if rng.random() < 0.25:
            shares[side] = -1 - shares[side - 2] + rng.uniform(0.08, 0.3)
        alpha = geometry.resampled(_SOLID, geometry.grown(box, shares), geometry.bounds(pixels), size).astype("float32")
        if rng.random() < 0.4:
            ragged = ndimage.gaussian_filter(alpha, 0.05 * min(size)) + 0.12 * textures.smooth_field(size, (9, 9), rng)
            alpha = (ragged > 0.5).astype("float32")
        return _Piece(Occluder(alpha, lambda: self.occluders.surface(CLUTTER, size)))


def _blended(pixels: np.ndarray, fill: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    soft = ndimage.gaussian_filter(alpha, 0.5)[..., None]
    return letterbox.as_uint8(soft * fill + (1 - soft) * pixels)


def _visible_box(whole: np.ndarray, amodal: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """The box that a detector would give. An edge that nothing hides stays where it is."""
    if not (visible := amodal & ~covered).any():
        return whole
    seen = geometry.extent(visible)
    box = np.where(seen == geometry.extent(amodal), whole, seen)
    return box if (geometry.sides(box) >= 0.2 * geometry.sides(whole)).all() else whole


def _truncated(sample: Sample, rng: np.random.Generator) -> Sample:
    """The sample, cropped so that the frame's edge cuts through the object."""
    side, frame = int(rng.integers(4)), geometry.bounds(sample.pixels)
    frame[side] = np.rint(sample.box[side] + rng.uniform(0.0, 0.85) * (sample.box[side - 2] - sample.box[side]))
    left, top, right, bottom = frame.astype(int)
    if geometry.sides(geometry.intersection(sample.box, frame)).min() < 3:
        return sample
    parts = {name: getattr(sample, name)[top:bottom, left:right] for name in ("pixels", "visible", "hidden", "others")}
    origin = np.tile(frame[:2], 2)
    parts |= {name: geometry.intersection(getattr(sample, name), frame) - origin for name in ("window", "box")}
    neighbours = geometry.intersection(sample.neighbours, frame) - origin
    return sample._replace(**parts, whole=sample.whole - origin, neighbours=neighbours[geometry.area(neighbours) > 0])


def _mirrored(sample: Sample) -> Sample:
    parts = {name: getattr(sample, name)[:, ::-1] for name in ("pixels", "visible", "hidden", "others")}
    for name in ("window", "box", "whole", "neighbours"):
        parts[name] = geometry.mirrored(getattr(sample, name), sample.pixels.shape[1])
    return sample._replace(**parts)
