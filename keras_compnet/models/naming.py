"""Works out which classes a call to `add_classes` or `remove_classes` means."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from keras_compnet._core import checks
from keras_compnet._inputs.class_order import DataClasses
from keras_compnet._inputs.labels import decoded
from keras_compnet.structures.batches import Batch


def new_classes(
    source: Callable[[], Iterable[Batch]], known: Sequence[str], names: Sequence[str] | None, classes: DataClasses
) -> tuple[list[str], Callable[[], Iterator[Batch]]]:
    """The new classes' names, and `source` with their labels numbered from zero."""
    found = np.unique(np.concatenate([decoded(batch.labels) for batch in source()]))
    numbers = np.arange(len(found))
    if found.dtype.kind == "U":
        if names is not None:
            raise ValueError("The labels are names already. Leave `class_names` out.")
        names = found.tolist()
    elif classes.names and (names is None or set(names) == {classes.names[label] for label in found}):
        names = [classes.names[label] for label in found] if names is None else checks.class_names(names)
        numbers = np.array([names.index(classes.names[label]) for label in found])
    else:
        if names is not None and any(set(order) == set(names) for order in classes.orders):
            classes.numbers_in(names)  # which refuses another order
        first = 0 if names is not None and found[0] == 0 else len(known)
        if not np.array_equal(found, first + np.arange(len(found))):
            raise ValueError(
                f"New labels must continue the numbering from {len(known)} without a gap, or be names, or number "
                f"`class_names` from 0. Received: labels={found[:20].tolist()}"
            )
        names = [str(len(known) + row) for row in range(len(found))] if names is None else checks.class_names(names)
        if len(names) != len(found):
            raise ValueError(f"`class_names` must name the {len(found)} new classes alone. Received: {names}")
    checks.class_names([*known, *names])

    def renumbered() -> Iterator[Batch]:
        return (batch.replace(labels=numbers[np.searchsorted(found, decoded(batch.labels))]) for batch in source())

    return list(names), renumbered


def remaining_labels(known: Sequence[str], removed: str | int | Sequence[str | int]) -> list[int]:
    """`removed` is a name or a label, or a list of them."""
    dropped = set()
    for item in [removed] if isinstance(removed, str | int | np.integer) else removed:
        if isinstance(item, str):
            dropped.add(known.index(checks.one_of("classes", item, known)))
        elif checks.count("classes", item, 0) < len(known):
            dropped.add(int(item))
        else:
            raise ValueError(f"A label is out of range: this model has {len(known)} classes. Received: label={item}")
    if len(dropped) == len(known):
        raise ValueError(f"At least one of the {len(known)} classes must remain. Received: classes={removed!r}")
    return [label for label in range(len(known)) if label not in dropped]
