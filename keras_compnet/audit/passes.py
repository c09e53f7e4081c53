"""The passes over a data set's frames. Each goes part by part, so memory stays flat and a stop loses little."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
from tqdm.auto import tqdm

from keras_compnet._core.types import Config, T, Verbosity
from keras_compnet.audit import judges
from keras_compnet.audit.descriptors import Describer, view_of
from keras_compnet.audit.detections import Detections, Detector
from keras_compnet.audit.framewise import overlaps
from keras_compnet.audit.halves import detect_with_halves, explain_half
from keras_compnet.audit.progress import Progress
from keras_compnet.frames.inputs import usable_rows
from keras_compnet.labels.annotations import Annotations, skip_frame, stream
from keras_compnet.models.compnet import CompNet
from keras_compnet.saving.outputs import digest_of
from keras_compnet.structures import geometry
from keras_compnet.structures.batches import in_groups
from keras_compnet.structures.frames import Frame

_BOXES_PER_PART, _PROJECTION_SAMPLES, _MISPLACED_SAMPLES, _BACKGROUND_SAMPLES = 128, 128, 800, 800
_FRAMES_PER_PART = 8


def image_digests(annotations: Annotations, skip_broken: bool) -> dict[int, str]:
    """The image digest of each frame that has a box to judge. A missing image is reported here, before any work."""
    found = {}
    for number, frame in enumerate(annotations.listed):
        try:
            if not all(box.ignored for box in frame.boxes):
                found[number] = digest_of(annotations.image_of(frame))[:16]
        except (ValueError, OSError) as error:
            skip_frame(error, skip_broken)
    return found


def _by_frame(places: Sequence[tuple[int, int]], half_of: np.ndarray) -> dict[int, dict[int, int]]:
    """For each frame, the half that each of its boxes is in."""
    halves: dict[int, dict[int, int]] = {}
    for (number, row), half in zip(places, half_of.tolist(), strict=True):
        halves.setdefault(number, {})[row] = half
    return halves


class Passes:
    def __init__(
        self,
        annotations: Annotations,
        images: Mapping[int, str],
        progress: Progress,
        skip_broken: bool,
        seed: int,
        verbose: Verbosity,
    ) -> None:
        self.annotations, self.progress, self.skip_broken = annotations, progress, skip_broken
        self.images, self.seed, self.verbose = images, seed, verbose
        counts = np.array([sum(not box.ignored for box in frame.boxes) for frame in annotations.listed], int)
        self.count, self.wanted = counts.sum(), np.flatnonzero(counts)
        part_of = np.cumsum(counts[self.wanted]) // _BOXES_PER_PART
        self.parts = [part.tolist() for part in np.split(self.wanted, np.flatnonzero(np.diff(part_of)) + 1)]

    def frames(self, numbers: Iterable[int], skip_broken: bool = False) -> Iterator[tuple[int, Frame]]:
        """The decoded frames. Only the first pass may skip any, since later ones need a result for all its boxes."""
        found = stream(self.annotations, filter(self.images.__contains__, numbers), lambda _, frame: frame, skip_broken)
        return ((number, frame) for number, frame in found if frame is not None)

    def _name(self, kind: str, numbers: Iterable[int], suffix: str) -> str:
        """A step's file name, which matches an earlier run's only for the same frames with the same images."""
        images = [(number, self.images.get(number)) for number in numbers]
        return f"{kind}-{hashlib.sha256(ascii(images).encode()).hexdigest()[:16]}{suffix}"

    def _parts_with_progress(self, title: str) -> Iterator[list[int]]:
        with tqdm(desc=title, total=len(self.wanted), unit=" frames", disable=not (self.verbose and title)) as bar:
            for part in self.parts:
                yield part
                bar.update(len(part))

    def counted(self, frames: Iterable[T], count: int) -> Iterable[T]:
        return tqdm(frames, "frames", count, unit=" frames", delay=2, disable=not self.verbose)

    def describer(self, extractor: keras.Model, size: tuple[int, ...]) -> Describer:
        """A describer fitted on saved views, so that a resumed run projects on the same axes as its earlier steps."""
        return Describer(extractor, size, self.progress.step("views.npz", self._views, size)["views"])

    def _views(self, size: tuple[int, ...]) -> dict[str, np.ndarray]:
        rng, views = np.random.default_rng(self.seed), list[np.ndarray]()
        for _, frame in self.frames(rng.permutation(self.wanted).tolist(), self.skip_broken):
            rows = rng.permutation(usable_rows(frame))[: max(2, _PROJECTION_SAMPLES // len(self.wanted))]
            views += [view_of(frame.image, box, size) for box in frame.boxes[rows]]
            if len(views) >= _PROJECTION_SAMPLES:
                break
        if not views:
            raise ValueError(f"Found no box to judge in {self.annotations.layout.root}.")
        self.progress.forget("boxes-*")
        return {"views": np.stack(views)}

    def _described(self, describer: Describer, numbers: Sequence[int]) -> dict[str, np.ndarray]:
        found: dict[str, list] = {
            name: [] for name in ("places", "boxes", "sides", "overlaps", "of", "growth", "beside")
        }
        views, wrong_views, backgrounds = (list[np.ndarray]() for _ in range(3))
        skipped = self.images.keys() & numbers
        for number, frame in self.frames(numbers, self.skip_broken):
            skipped.remove(number)
            rows, (rng, other) = (
                usable_rows(frame),
                map(np.random.default_rng, ([self.seed, number], [self.seed, number, 1])),
            )
            for row, box, overlap in zip(rows, frame.boxes[rows], overlaps(frame.boxes[rows]), strict=True):
                if rng.random() < _MISPLACED_SAMPLES / self.count:
                    wrong = judges.misplaced(box, rng)
                    found["of"] += [len(views)] * len(wrong)
                    found["growth"] += list(geometry.growth(wrong, box))
                    wrong_views += [view_of(frame.image, one, describer.size) for one in wrong]
                if (
                    other.random() < _BACKGROUND_SAMPLES / self.count
                    and (empty := judges.elsewhere(box, frame.boxes, geometry.bounds(frame.image), other)) is not None
                ):
                    found["beside"].append(len(views))
                    backgrounds.append(view_of(frame.image, empty, describer.size))
                sides = geometry.sides(geometry.intersection(box, geometry.bounds(frame.image)))
                for name, value in {"places": (number, row), "boxes": box, "sides": sides, "overlaps": overlap}.items():
                    found[name].append(value)
                views.append(view_of(frame.image, box, describer.size))
        arrays = {name: np.array(rows) for name, rows in found.items()} | {"skipped": np.array(len(skipped))}
        return arrays | {
            "descriptors": describer(views),
            "misplaced": describer(wrong_views),
            "backgrounds": describer(backgrounds),
        }

    def described(self, describer: Describer, title: str) -> Iterator[dict[str, np.ndarray]]:
        """Each part's arrays: a row for each box, `misplaced` copies with their `growth` and source row, `of`, and
        `backgrounds` with the row that each lies `beside`.
        """
        for part in self._parts_with_progress(title):
            name = self._name("boxes", part, ".npz")
            step = functools.partial(self.progress.step, name, self._described, describer, part)
            # A frame that an earlier run skipped is tried again, and is reported again.
            if title and self.progress.has(name) and step()["skipped"]:
                self.progress.forget(name)
            arrays = step()
            if len(arrays["places"]):
                yield arrays

    def _explained(self, models: Sequence[CompNet], halves: dict[int, dict[int, int]], numbers: Sequence[int]) -> list:
        found = []
        for number, frame in self.frames(numbers):
            own: dict[int, Config] = {}
            for half in set(halves[number].values()):
                rows = [row for row, its in halves[number].items() if its == half]
                own |= explain_half(models[half], number, frame, rows)
            found += [own[row] for row in sorted(own)]
        return found

    def explained(self, models: Sequence[CompNet], places: np.ndarray, half_of: np.ndarray) -> list[Config]:
        """For each of `places`, what the model of its half finds."""
        halves = _by_frame(places.tolist(), half_of)
        parts = (list(filter(halves.__contains__, part)) for part in self._parts_with_progress("4/5 masks"))
        steps = (self.progress.step(self._name("masks", x, ".json"), self._explained, models, halves, x) for x in parts)
        return [one for step in steps for one in step]

    def _detected(self, models: Sequence[CompNet], frame: Frame, halves: Mapping[int, int], usual: int) -> list:
        return [part.tolist() for part in detect_with_halves(models, frame, halves, usual)]

    def detector(
        self,
        annotations: Annotations,
        models: Sequence[CompNet],
        places: Sequence[tuple[int, int]],
        half_of: np.ndarray,
    ) -> Detector:
        """The `models` as one detector. A frame without boxes goes to the model that has not learnt from its video."""
        halves, listed = _by_frame(places, half_of), annotations.listed
        of_videos = {listed[number].video: min(own.values()) for number, own in halves.items()}

        def detect(number: int, frame: Frame) -> Detections:
            name, usual = (
                f"detections-{number}-{digest_of(frame.path)[:16]}.json",
                of_videos.get(listed[number].video, 0),
            )
            return Detections.of(
                *self.progress.step(name, self._detected, models, frame, halves.get(number, {}), usual)
            )

        names = {name: name for name in annotations.class_names}
        return Detector(range(len(listed)), detect, lambda _: names)

    def features_of(
        self, annotations: Annotations, describer: Describer, reduce: Callable, boxes: Mapping[int, np.ndarray]
    ) -> np.ndarray:
        """The reduced descriptors of further boxes, which come by frame."""

        def described(numbers: Sequence[int]) -> dict[str, np.ndarray]:
            frames = stream(annotations, numbers, lambda _, frame: frame, False)
            views = [view_of(frame.image, box, describer.size) for at, frame in frames if frame for box in boxes[at]]
            return {"descriptors": describer(views)}

        found = [reduce(describer([]))]
        for numbers in in_groups(self.counted((at for at in boxes if len(boxes[at])), len(boxes)), _FRAMES_PER_PART):
            digest = hashlib.sha256(b"".join(boxes[at].tobytes() for at in numbers)).hexdigest()[:16]
            step = self.progress.step(self._name(f"boxes-{digest}", numbers, ".npz"), described, numbers)
            found.append(reduce(step["descriptors"]))
        return np.concatenate(found)
