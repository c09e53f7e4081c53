"""Matches the classes of a loader's dataset to those of a model, by name."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from keras_compnet._backend.private import parents_of
from keras_compnet._core import checks
from keras_compnet._core.types import DataSource, Tensor

_SHOWN = 20  # the number of class names in an error message


def composed(name: str) -> str:
    # macOS may store "é" as "e" and an accent; a model must know its classes on any system.
    return unicodedata.normalize("NFC", name)


def _loaders_names(dataset: Any) -> Iterator[list[str]]:
    if (names := getattr(dataset, "class_names", None)) is not None:
        # Given a list of labels, Keras's loader keeps those as they are, and lists the numbers that occur as names.
        paths = getattr(dataset, "file_paths", None)
        if paths is None or not set(names).isdisjoint(PurePath(paths[0]).parts):
            yield list(map(str, names))
    else:
        for parent in parents_of(dataset):
            yield from _loaders_names(parent)


def class_numbers(theirs: Sequence[str], ours: Sequence[str]) -> list[int]:
    """Our number for each of their classes. A numeral that the other side lacks stands for a class without a name."""
    theirs, ours = list(map(composed, theirs)), list(map(composed, ours))
    ours_unnamed, places = all(map(str.isdecimal, ours)), {name: number for number, name in enumerate(ours)}
    if set(theirs) <= set(ours):
        numbers = [places[name] for name in theirs]
        # Numerals sort as "1", "10", "2", and a model that was built by `num_classes` may have learnt them so.
        if not ours_unnamed or ours == sorted(ours) or numbers == list(range(len(theirs))):
            return numbers
        problem = "Their names are numerals, so they may be meant as names or as places."
    elif ours_unnamed and len(theirs) >= len(ours):
        return list(range(len(theirs)))
    elif len(theirs) == len(ours) and all(
        one == other or (one not in places and (one.isdecimal() or other.isdecimal()))
        for one, other in zip(theirs, ours, strict=True)
    ):
        return list(range(len(ours)))
    elif ours_unnamed:
        problem = "The model's classes have no names, and the dataset has fewer, so its labels may have shifted."
    else:
        unknown = next(name for name in theirs if name not in places)
        problem = f"The model has no class {unknown!r}. {checks.suggestion(unknown, ours)}".strip()
    raise ValueError(
        f"The dataset's classes do not match the model's. {problem} Give the same `class_names` to the loader and to "
        f"`build_compnet`. Received: a dataset of {theirs[:_SHOWN]} and a model of {ours[:_SHOWN]}"
    )


class DataClasses(NamedTuple):
    """What the labels of some data stand for. Our loaders and Keras's say so in the attribute `class_names`."""

    orders: list[list[str]]  # the class names of each loader that the data comes from
    derived: bool  # whether it has been changed since, which may have renumbered the labels

    @classmethod
    def of(cls, x: DataSource) -> "DataClasses":
        is_pipeline = hasattr(x, "cardinality") or bool(parents_of(x))
        return cls(list(_loaders_names(x)) if is_pipeline else [], not hasattr(x, "class_names"))

    @property
    def names(self) -> list[str] | None:
        """The class names, or None if there are none or the labels may have been renumbered."""
        return self.orders[0] if self.orders and not self.derived else None

    def numbers_in(self, class_names: Sequence[str]) -> np.ndarray | None:
        """A model's number for each label, or None if the labels are right as they are."""
        for names in self.orders:
            numbers = class_numbers(names, class_names)
            if numbers == list(range(len(names))):
                continue
            if not self.derived:
                return np.array(numbers)
            raise ValueError(
                "This dataset was derived from one that numbers its classes otherwise than the model, so it is not "
                "sure what its labels mean. Pass `class_names=model.class_names` to the loader, or set the derived "
                f"dataset's `class_names` to its labels' names. Received: a dataset from {names[:_SHOWN]} and a model "
                f"of {list(class_names)[:_SHOWN]}"
            )
        return None


def in_order_of(class_names: Sequence[str], x: Any) -> DataSource:
    """`x`, with its labels as a model of `class_names` numbers them."""
    labelled = isinstance(parts := getattr(x, "element_spec", None), tuple) and len(parts) > 1
    if not labelled or (numbers := DataClasses.of(x).numbers_in(class_names)) is None:
        return x
    import tensorflow as tf

    def renumber(inputs: Tensor, labels: Tensor, *weights: Tensor) -> tuple:
        if labels.shape.rank == 2 and labels.dtype.is_floating and labels.shape[1] == len(numbers):
            return inputs, labels @ tf.one_hot(numbers, len(class_names), dtype=labels.dtype), *weights
        return inputs, tf.gather(numbers, tf.cast(labels, "int32")), *weights

    renumbered = x.map(renumber)
    renumbered.class_names = list(class_names)
    return renumbered
