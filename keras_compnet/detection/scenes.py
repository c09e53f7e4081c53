"""The dense head's training images: windows of the training frames, with objects and clutter pasted in."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_compnet.detection.dense_head import MAX_SIZE, MIN_SIZE, STRIDES
from keras_compnet.frames import clutter
from keras_compnet.frames.instances import InstanceCrop, LabelledFrame
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.frames import Frame

# These own the pixels that no object does.
BACKGROUND, IGNORED = -1, -2
# These shares of the windows, and of the pasted objects, have the scale at which `detect` meets such objects.
_USUAL_WINDOWS, _USUAL_OBJECTS = 0.7, 0.8
_SCALE_JITTER, _MIRRORED_SHARE, _LIGHT_JITTER = 0.2, 0.25, 1.8
# These are the odds that none, one, two or three lumps lie in front of an object.
_IN_FRONT = 0.2, 0.45, 0.28, 0.07
_PIECES, _PIECE_SIDE, _TRIES, _OVERLAP, _MAX_WHOLE_SIDE = 768, 96, 12, 0.15, 1280


class Cutout(NamedTuple):
    picture: Image.Image  # RGBA
    box: np.ndarray
    label: int

    @classmethod
    def of(cls, crop: InstanceCrop, mask: np.ndarray) -> "Cutout":
        alpha = letterbox.as_uint8(255 * clutter.trimmed(crop, mask))
        return cls(Image.fromarray(np.dstack([crop.pixels, alpha])), clutter.fitted(crop.box, crop.mask), crop.label)


class Instance(NamedTuple):
    label: int  # or -1, if it is neither to be found nor background
    box: np.ndarray
    pixels: int  # how many it had before anything was pasted on it
    clear: bool  # whether nothing hid it then
    visible_only: bool  # the kind of its box

    @property
    def knows(self) -> tuple[bool, bool]:
        """Whether `box` is the whole box, and whether it was that of the visible part."""
        return self.clear or not self.visible_only, self.clear or self.visible_only


class Scene:
    """An image, and for each pixel the number of the instance that is seen there."""

    def __init__(self, image: np.ndarray) -> None:
        self.picture, self.owners = Image.fromarray(image), np.full(image.shape[:2], BACKGROUND, "int16")
        self.instances: list[Instance] = []
        self.unsure = np.zeros(image.shape[:2], bool)  # where an object without a mask may be

    def add(
        self, label: int, box: np.ndarray, region: np.ndarray, clear: bool = True, visible_only: bool = False
    ) -> None:
        self.owners[region] = len(self.instances) if label >= 0 else IGNORED
        self.instances.append(Instance(label, box, int(region.sum()), clear, visible_only))

    def paste(self, piece: Image.Image, corner: np.ndarray, behind: bool = False) -> np.ndarray:
        """Returns the region that the RGBA `piece` covers, which is background until it is given to `add`."""
        corner, region = np.rint(corner).astype(int), np.zeros(self.owners.shape, bool)
        place = geometry.intersection(np.hstack([corner, corner + piece.size]), np.array([0, 0, *self.picture.size]))
        if geometry.area(place):
            piece = piece.crop((place - np.tile(corner, 2)).tolist())
            window = np.s_[place[1] : place[3], place[0] : place[2]]
            free = (self.owners[window] == BACKGROUND) & ~self.unsure[window]
            alpha = np.asarray(piece.getchannel("A")) * (free | (not behind))
            self.picture.paste(piece, place.tolist(), Image.fromarray(alpha))
            region[window] = alpha > 127
            self.owners[region] = BACKGROUND
        return region


def _is_clear(grade: int, box: np.ndarray, others: np.ndarray) -> bool:
    """Whether nothing hides an object, by its grade or else by the other boxes."""
    return bool(grade == 0 or (grade < 0 and geometry.shared_area(box, others).sum() <= _OVERLAP * geometry.area(box)))


def pasted_share(objects: Sequence[InstanceCrop]) -> float:
    """Real occlusion teaches more than pasted occlusion, so the more of it the frames have, the less is pasted."""
    return float(np.mean([_is_clear(one.grade, one.box, one.neighbours) for one in objects])) ** 4


def clutter_of(frames: Iterable[Frame], count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Pieces of `count` frames that hold no box."""
    pieces = []
    for frame in frames:
        extent = geometry.bounds(frame.image)[2:]
        typical = np.median(geometry.size(frame.boxes)) if len(frame.boxes) else extent.min() / 4
        for _ in range(min(_PIECES // count + 1, 24)):
            sides = np.clip(max(typical, MIN_SIZE) * np.exp(rng.normal(0, 0.4, (_TRIES, 1))), 1, extent.min())
            corners = rng.random((_TRIES, 2)) * (extent - sides)
            windows = np.hstack([corners, corners + sides])
            if len(free := windows[geometry.shared_area(windows[:, None], frame.boxes).sum(axis=1) == 0]):
                pieces.append(geometry.crop(frame.image, clutter.busiest(frame.image, free), (_PIECE_SIDE,) * 2))
    return pieces


class SceneSampler:
    """Without `occluders` it pastes nothing. The sizes of the boxes in `frames` set those of the pasted objects.

    Things are pasted into `pasted_share` of the scenes.
    """

    def __init__(
        self,
        frames: Sequence[LabelledFrame],
        cutouts: Sequence[Cutout],
        occluders: OccluderSampler | None,
        rng: np.random.Generator,
        pasted_share: float = 1.0,
    ) -> None:
        self.cutouts, self.occluders, self.rng, self.pasted_share = cutouts, occluders, rng, pasted_share
        self.labels, self.sizes = np.concatenate([(one.labels, one.sizes) for one in frames], axis=1)
        labels = np.array([one.label for one in cutouts], int)
        self.odds = np.bincount(labels)[labels] ** -0.75
        self.outlines = [one.picture.getchannel("A").crop(geometry.grown(one.box, 0.1).tolist()) for one in cutouts]

    def windows(self, source: LabelledFrame, count: int, size: Sequence[int]) -> Iterator[Scene]:
        """Scenes of `size` pixels, as a level of the image pyramid shows them."""
        frame, rng = _with_fitted_boxes(source.load()), self.rng
        bounds, shrunk = geometry.bounds(frame.image), functools.cache(functools.partial(_shrunk, frame))
        objects = geometry.intersection(frame.boxes, bounds)[source.labels >= 0]
        for _ in range(count):
            anchor = rng.choice(objects) if len(objects) else None
            # Objects that are far too large teach the head that a part of one is no object.
            length = self._size_of(-1) if anchor is None else geometry.size(anchor)
            scale = self._scale(length, _USUAL_WINDOWS, max(2.6 * MAX_SIZE, length))
            sides = np.divide(size[::-1], scale)
            # A window may reach past the frame, as the padding of an image does.
            room = np.maximum(bounds[2:] + rng.integers(STRIDES[-1]) / scale - sides, 0)
            corner = rng.random(2) * room
            if anchor is not None and rng.random() < 0.6:
                corner = np.clip((anchor[:2] + anchor[2:]) / 2 - sides * rng.uniform(0.15, 0.85, 2), 0, room)
            # A window of a large photo may be far larger still, so it is cut from a smaller copy.
            factor = 2 ** max(int(-np.log2(2 * scale)), 0)
            window, mirrored = np.hstack([corner, corner + sides]) / factor, rng.random() < _MIRRORED_SHARE
            yield self._filled(_cut(shrunk(factor), source, window, size, mirrored), None)

    def wholes(self, source: LabelledFrame) -> Iterator[Scene]:
        """The whole frame as it is, and then with things pasted in."""
        frame = source.load()
        scale = min(1, _MAX_WHOLE_SIDE / max(frame.image.shape))
        size = np.ceil(scale * np.array(frame.image.shape[:2])).astype(int)
        yield _cut(frame, source, geometry.bounds(frame.image), size, False)
        yield self._filled(_cut(frame, source, geometry.bounds(frame.image), size, False), scale)

    def _size_of(self, label: int) -> float:
        own = (self.labels == label) & (label >= 0)
        return max(self.rng.choice(self.sizes[own if own.any() else self.labels >= 0]), 1)

    def _scale(self, size: float, usual_share: float, largest: float) -> float:
        """Mostly the level of the pyramid at which the head sees an object of `size` best, and otherwise any scale."""
        if self.rng.random() < usual_share:
            level = max(np.ceil(np.log2(max(size, 1) / (0.85 * MAX_SIZE))), 0)
            return 2.0**-level * np.exp(self.rng.normal(0, _SCALE_JITTER))
        # The ends of the range are the hardest to learn, so they are drawn more often.
        return (MIN_SIZE + 2) * (largest / (MIN_SIZE + 2)) ** self.rng.beta(0.6, 0.6) / max(size, 1)

    def _filled(self, scene: Scene, scale: float | None) -> Scene:
        """The scene in other light, with things pasted in. `scale` is that of the frame, if all of it is shown."""
        rng, extent, side = self.rng, np.array(scene.picture.size), min(scene.picture.size)

        def lumps(centres: Iterable[np.ndarray], low: float, high: float, behind: bool) -> None:
            for centre in centres:
                assert self.occluders is not None
                piece = clutter.lump(self.occluders, rng.uniform(low, high), self.outlines)
                scene.paste(piece, centre - np.array(piece.size) / 2, behind)

        if rng.random() < self.pasted_share and self.occluders is not None:
            # Half of the scenes get a new background, since the training frames may all be from one place.
            lumps(extent * rng.random((rng.integers(6, 14) * rng.integers(2), 2)), 0.27 * side, 0.67 * side, True)
            lumps(extent * rng.random((rng.integers(6), 2)), 0.09 * side, 0.5 * side, True)
            for _ in range(rng.integers(1, 5) if self.cutouts else 0):
                self._add_object(scene, scale)
            for one in (one for one in scene.instances if one.label >= 0 and one.pixels and one.clear):
                # Some lumps go behind the object, or the head would learn that anything pasted is in front.
                for behind, count in ((True, rng.integers(3)), (False, rng.choice(4, p=_IN_FRONT))):
                    size = min(geometry.size(one.box), side)
                    lumps((clutter.beside(one.box, rng) for _ in range(count)), 0.4 * size, 1.1 * size, behind)
        scene.picture = Image.fromarray(clutter.relit(np.asarray(scene.picture), rng, _LIGHT_JITTER))
        return scene

    def _add_object(self, scene: Scene, scale: float | None) -> None:
        rng = self.rng
        picture, box, label = self.cutouts[rng.choice(len(self.cutouts), p=self.odds / self.odds.sum())]
        size = self._size_of(label)
        size *= scale or self._scale(size, _USUAL_OBJECTS, MAX_SIZE)
        scales = size / geometry.size(box) * np.exp(rng.normal(0, 0.04, 2))
        if rng.random() < _MIRRORED_SHARE:
            picture, box = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT), geometry.mirrored(box, picture.width)
        pixels = np.array(clutter.turned(picture, scales * picture.size, rng.normal(0, 3)))
        pixels[..., :3] = clutter.relit(pixels[..., :3], rng)
        box, others = box * np.tile(scales, 2), [one.box for one in scene.instances if one.label >= 0 and one.pixels]
        centres = rng.uniform(0.1, 0.9, (3, 2)) * scene.picture.size
        centre = centres[0]
        if others:
            # Most objects get a free place, and some overlap another.
            distances = np.linalg.norm(centres[:, None] - np.reshape(others, (-1, 2, 2)).mean(axis=1), axis=2)
            beside = clutter.beside(others[rng.integers(len(others))], rng)
            centre = beside if rng.random() < 0.25 else centres[distances.min(axis=1).argmax()]
        corner = np.rint(centre - (box[:2] + box[2:]) / 2)
        scene.add(label, box + np.tile(corner, 2), scene.paste(Image.fromarray(pixels), corner))


def _with_fitted_boxes(frame: Frame) -> Frame:
    decoders = frame.mask_decoders
    boxes = [clutter.fitted(box, decoders[row]() if row in decoders else None) for row, box in enumerate(frame.boxes)]
    return dataclasses.replace(frame, boxes=np.reshape(boxes, (-1, 4)))


def _shrunk(frame: Frame, factor: int) -> Frame:
    def decoder(row: int) -> Callable[[], np.ndarray]:
        return lambda: frame.mask_decoders[row]()[factor // 2 :: factor, factor // 2 :: factor]

    image, decoders = (
        np.asarray(Image.fromarray(frame.image).reduce(factor)),
        {x: decoder(x) for x in frame.mask_decoders},
    )
    return dataclasses.replace(frame, image=image, boxes=frame.boxes / factor, mask_decoders=decoders)


def _cut(frame: Frame, source: LabelledFrame, window: np.ndarray, size: Sequence[int], mirrored: bool) -> Scene:
    """A window of the frame, with its objects. One without a mask is taken to fill the middle of its box."""
    step, labels, grades = -1 if mirrored else 1, source.labels, frame.grades
    scene = Scene(np.ascontiguousarray(geometry.crop(frame.image, window, size)[:, ::step]))
    boxes = geometry.intersection(frame.boxes, geometry.bounds(frame.image))
    # Ignored regions go first, and then the objects from the farthest to the nearest, as far as that is known.
    order = np.lexsort((boxes[:, 3], -grades, labels >= 0))
    for row in order[geometry.shared_area(boxes[order], window) > 0].tolist():
        if labels[row] < 0:
            region = geometry.coverage(boxes[row], window, size) > 0
        elif row in frame.mask_decoders:
            region = geometry.crop(frame.mask_decoders[row](), window, size) > 0.5
        else:
            region = np.outer(*geometry.plain_profiles(boxes[row], window, size)) > 0.6
            scene.unsure |= geometry.coverage(boxes[row], window, size)[:, ::step] > 0
        clear = _is_clear(grades[row], boxes[row], np.delete(boxes, row, axis=0))
        box = (boxes[row] - np.tile(window[:2], 2)) * np.tile(np.divide(size[::-1], geometry.sides(window)), 2)
        box = geometry.mirrored(box, size[1]) if mirrored else box
        scene.add(int(labels[row]), box, region[:, ::step], clear, source.visible_only)
    return scene
