"""A detector's recall at each level of occlusion, with the objects' size held fixed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from keras_compnet._core.tables import as_csv, as_text
from keras_compnet._core.types import Config
from keras_compnet._inputs.class_order import composed
from keras_compnet.audit import grading
from keras_compnet.audit.detections import Located, matches
from keras_compnet.audit.framewise import box_columns
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.tracks import clips
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import UNTRACKED

_MAX_SIZE_GROUPS, _OBJECTS_PER_GROUP, _TAIL_PROBABILITY = 8, 8, 0.025
# A level with fewer objects than this takes no part in the choice of sizes, which it would narrow too much.
_MIN_OBJECTS = 5


class _Object(NamedTuple):
    label: str
    level: int
    size: float
    is_found: bool
    source: int  # its track, or else a number of its own


@dataclass(frozen=True, repr=False)
class RecallReport:
    """What `recall_by_occlusion` returns. It prints as a table.

    Each of the `rows` has a `label`, which is None for all classes together, a `level`, and the number of `objects`.
    Its `recall` is at equal size, with the 95% interval from `low` to `high`, and is None if the level has no object of
    a size that the others have too. `plain_recall` is the share of all its objects that were found.
    """

    rows: list[Config]
    misses: list[Config]  # the `path`, `id`, corners, `label` and `level` of each object that was not found
    levels: tuple[str, ...]
    estimated: int  # how many objects have their level from the model, since people gave none
    left_out: int  # how many have no level at all
    lowest_score: float | None  # of the detections that count
    false_in_a_frame: float  # the mean number of detections that meet no object, crowd or ignored region

    def table(self) -> tuple[list[str], list[list[str]]]:
        def cell(row: Config) -> str:
            shown = "-" if row["recall"] is None else "{:.0f} [{:.0f}, {:.0f}]"
            return shown.format(*(100 * (row[key] or 0) for key in ("recall", "low", "high"))) + f" of {row['objects']}"

        cells = {(row["label"], row["level"]): cell(row) for row in self.rows}
        labels = dict.fromkeys(row["label"] for row in self.rows)
        lines = [["all" if x is None else x, *(cells.get((x, level), "-") for level in self.levels)] for x in labels]
        return ["Class", *self.levels], lines

    def notes(self) -> str:
        scores = "" if self.lowest_score is None else f" with scores from {self.lowest_score:.2f}"
        return (
            f"The detections{scores} count, and {self.false_in_a_frame:.1f} of them in a frame are false."
            + f" The model graded {self.estimated} objects that people did not." * bool(self.estimated)
            + f" {self.left_out} objects have no grade, and are left out." * bool(self.left_out)
        )

    def __repr__(self) -> str:
        title = "The detector's recall in %, at equal size, with 95% intervals and the number of objects"
        return f"{title}\n{as_text(*self.table())}\n{self.notes()}"

    def to_csv(self) -> str:
        """Write the `rows` as CSV.

        Returns:
            The text.

        >>> with open("results.json", "w") as file:
        ...     print('[{"image_id": 0, "category_id": 0, "bbox": [4, 4, 20, 20], "score": 0.9}]', file=file)
        >>> from keras_compnet.evaluation import recall_by_occlusion
        >>> recall_by_occlusion("frames", "results.json").to_csv().splitlines()[0]
        'label,level,objects,recall,low,high,plain_recall'
        """
        return as_csv(self.rows)


def size_weights(sizes: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Weights under which each level has the same distribution of sizes (direct standardisation).

    The sizes are parted into groups. Each group weighs as much as the fewest objects that a level has in it.
    """
    counts = np.bincount(levels)
    compared = counts >= min(_MIN_OBJECTS, counts.max())
    number = int(np.clip(counts[compared].min() // _OBJECTS_PER_GROUP, 2, _MAX_SIZE_GROUPS))
    borders = np.quantile(sizes, np.linspace(0, 1, number + 1)[1:-1])
    groups, table = np.searchsorted(borders, sizes), np.zeros((len(counts), number))
    np.add.at(table, (levels, groups), 1)
    weights = table[compared].min(axis=0)
    complete = ((table > 0) | (weights == 0)).all(axis=1)
    return weights[groups] / table[levels, groups] * complete[levels]


def estimate(is_found: np.ndarray, weights: np.ndarray, sources: np.ndarray) -> Config:
    """The weighted recall with its Clopper-Pearson interval, for the effective number of independent objects."""
    if not weights.any():
        return dict.fromkeys(("recall", "low", "high"))
    recall, totals = float(np.average(is_found, weights=weights)), np.bincount(sources, weights)
    hits, misses = np.multiply([recall, 1 - recall], totals.sum() ** 2 / np.square(totals).sum())
    low = stats.beta.ppf(_TAIL_PROBABILITY, hits, misses + 1) if is_found[weights > 0].any() else 0.0
    high = 1.0 if is_found[weights > 0].all() else stats.beta.isf(_TAIL_PROBABILITY, hits + 1, misses)
    return {"recall": recall, "low": float(low), "high": float(high)}


def _rows(label: str | None, objects: Sequence[_Object], names: Sequence[str]) -> Iterator[Config]:
    _, levels, sizes, is_found, sources = map(np.array, zip(*objects, strict=True))
    weights = size_weights(sizes, levels)
    for level in np.unique(levels):
        own = levels == level
        row = {"label": label, "level": names[level], "objects": int(own.sum())}
        yield row | estimate(is_found[own], weights[own], sources[own]) | {"plain_recall": float(is_found[own].mean())}


def recall_report(
    annotations: Annotations,
    frames: Iterable[Located],
    pairs: Set[tuple[str, str]],
    estimates: Mapping[tuple[int, int], int],
    threshold: float | None,
) -> RecallReport | None:
    """It is None if no object has a level. `estimates` are the model's grades, by frame and box."""
    graded = any(box.grade in (0, 1, 2) for frame in annotations.listed for box in frame.boxes)
    names = ("clear", "occluded") if graded and grading.has_two_grades(annotations) else ("clear", "partly", "largely")
    objects, misses, sources, clip_of = list[_Object](), list[Config](), dict[object, int](), clips(annotations.listed)
    false, scores, estimated, left_out = list[int](), list[float](), 0, 0
    for one in frames:
        if one.found is None:
            continue
        listed, found = annotations.listed[one.number], one.found
        found = found if threshold is None else found.take(found.scores >= threshold)
        labels = [composed(box.label) for box in listed.boxes]
        allowed = [[(theirs, label) in pairs for label in labels] for theirs in found.classes.tolist()]
        met = matches(one.overlaps(found.boxes) * np.reshape(allowed, (len(found.boxes), len(labels))))
        false.append(int(np.sum((met < 0) & (one.ignored_share(found.boxes) < 0.5))))
        scores += found.scores[-1:].tolist()
        sizes = geometry.size(geometry.intersection(one.boxes, one.bounds))
        for row in np.flatnonzero(~one.ignored & (sizes > 0)).tolist():
            box = listed.boxes[row]
            level = box.grade if box.grade in (0, 1, 2) else estimates.get((one.number, row))
            left_out, estimated = left_out + (level is None), estimated + (level not in (None, box.grade))
            if level is not None:
                source = (one.number, row) if box.track == UNTRACKED else (clip_of[one.number], box.track)
                level, number = min(level, len(names) - 1), sources.setdefault(source, len(sources))
                objects.append(_Object(labels[row], level, sizes[row], row in met, number))
                if row not in met:
                    where = box_columns(annotations.image_of(listed), box.id, one.boxes[row])
                    misses.append(where | {"label": labels[row], "level": names[level]})
    if not objects:
        return None
    rows = list(_rows(None, objects, names))
    for label in sorted({one.label for one in objects}):
        rows += _rows(label, [one for one in objects if one.label == label], names)
    return RecallReport(rows, misses, names, estimated, left_out, min(scores, default=None), float(np.mean(false)))
