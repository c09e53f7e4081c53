"""The passes over a data set's frames. Each goes part by part, so memory stays flat and a stop loses little."""

from collections.abc import Iterable, Iterator, Sequence

import keras
import numpy as np
from tqdm.auto import tqdm

from keras_compnet._core.types import Config, Verbosity
from keras_compnet._inputs.frames import in_frame
from keras_compnet.data.annotations import Annotations, stream
from keras_compnet.evaluation.audit import judges
from keras_compnet.evaluation.audit.descriptors import Describer, view_of
from keras_compnet.evaluation.audit.halves import explain_half
from keras_compnet.evaluation.audit.progress import Progress
from keras_compnet.evaluation.framewise import overlaps
from keras_compnet.models.compnet import CompNet
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import Frame

_BOXES_A_PART, _TO_PROJECT, _TO_MISPLACE = 128, 128, 800


def _rows(frame: Frame) -> np.ndarray:
    return np.flatnonzero(~frame.ignored & in_frame(frame.boxes, frame.image))


class Passes:
    def __init__(
        self, annotations: Annotations, progress: Progress, skip_broken: bool, seed: int, verbose: Verbosity
    ) -> None:
        self.annotations, self.progress, self.skip_broken = annotations, progress, skip_broken
        self.seed, self.verbose = seed, verbose
        counts = np.array([sum(not box.ignored for box in frame.boxes) for frame in annotations.listed], int)
        self.count, self.wanted = counts.sum(), np.flatnonzero(counts)
        part_of = np.cumsum(counts[self.wanted]) // _BOXES_A_PART
        self.parts = [part.tolist() for part in np.split(self.wanted, np.flatnonzero(np.diff(part_of)) + 1)]

    def frames(self, numbers: Iterable[int]) -> Iterator[tuple[int, Frame]]:
        found = stream(self.annotations, numbers, lambda _, frame: frame, self.skip_broken)
        return ((number, frame) for number, frame in found if frame is not None)

    def _counted(self, title: str) -> Iterator[tuple[int, list[int]]]:
        with tqdm(desc=title, total=len(self.wanted), unit=" frames", disable=not (self.verbose and title)) as bar:
            for at, part in enumerate(self.parts):
                yield at, part
                bar.update(len(part))

    def describer(self, extractor: keras.Model, size: tuple[int, ...]) -> Describer:
        rng, views = np.random.default_rng(self.seed), list[np.ndarray]()
        for _, frame in self.frames(rng.permutation(self.wanted).tolist()):
            rows = rng.permutation(_rows(frame))[: max(2, _TO_PROJECT // len(self.wanted))]
            views += [view_of(frame.image, box, size) for box in frame.boxes[rows]]
            if len(views) >= _TO_PROJECT:
                break
        if not views:
            raise ValueError(f"Found no box to judge in {self.annotations.layout.root}.")
        return Describer(extractor, size, views)

    def _described(self, describer: Describer, numbers: Sequence[int]) -> dict[str, np.ndarray]:
        found: dict[str, list] = {name: [] for name in ("places", "boxes", "sides", "overlaps", "of", "growth")}
        views, wrong_views = list[np.ndarray](), list[np.ndarray]()
        for number, frame in self.frames(numbers):
            rows, rng = _rows(frame), np.random.default_rng([self.seed, number])
            for row, box, overlap in zip(rows, frame.boxes[rows], overlaps(frame.boxes[rows]), strict=True):
                if rng.random() < _TO_MISPLACE / self.count:
                    wrong = judges.misplaced(box, rng)
                    found["of"] += [len(views)] * len(wrong)
                    found["growth"] += list(geometry.growth(wrong, box))
                    wrong_views += [view_of(frame.image, one, describer.size) for one in wrong]
                sides = geometry.sides(geometry.intersection(box, geometry.bounds(frame.image)))
                for name, value in {"places": (number, row), "boxes": box, "sides": sides, "overlaps": overlap}.items():
                    found[name].append(value)
                views.append(view_of(frame.image, box, describer.size))
        arrays = {name: np.array(rows) for name, rows in found.items()}
        return arrays | {"descriptors": describer(views), "misplaced": describer(wrong_views)}

    def described(self, describer: Describer, title: str) -> Iterator[dict[str, np.ndarray]]:
        """For each part: a row for each box; and `misplaced` copies, with their `growth` and the row they are `of`."""
        for at, part in self._counted(title):
            if len((arrays := self.progress.step(f"boxes-{at}.npz", self._described, describer, part))["places"]):
                yield arrays

    def _explained(self, models: Sequence[CompNet], halves: dict[int, dict[int, int]], numbers: Sequence[int]) -> list:
        found = []
        for number, frame in self.frames(filter(halves.__contains__, numbers)):
            own: dict[int, Config] = {}
            for half in set(halves[number].values()):
                rows = [row for row, its in halves[number].items() if its == half]
                own |= explain_half(models[half], number, frame, rows)
            found += [own[row] for row in sorted(own)]
        return found

    def explained(self, models: Sequence[CompNet], places: np.ndarray, half_of: np.ndarray) -> list[Config]:
        """For each of `places`, what the model of its half finds."""
        halves: dict[int, dict[int, int]] = {}
        for (number, row), half in zip(places.tolist(), half_of.tolist(), strict=True):
            halves.setdefault(number, {})[row] = half
        steps = (
            self.progress.step(f"masks-{at}.json", self._explained, models, halves, part)
            for at, part in self._counted("4/5 masks")
        )
        return [one for step in steps for one in step]
