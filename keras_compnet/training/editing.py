"""Adds and removes classes, by filling the layers of a new network from those of the old one."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import Config, DataSource
from keras_compnet._inputs.class_order import DataClasses
from keras_compnet._inputs.labels import decoded
from keras_compnet._inputs.reading import require_rereadable
from keras_compnet.detection.detector import DetectionNetwork, Detector
from keras_compnet.frames.fitting import fit_box_head
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.initialization.driver import adapt_head
from keras_compnet.initialization.parts import kernels_for_each_class
from keras_compnet.initialization.result import HeadFit
from keras_compnet.layers.own_layers import cloned
from keras_compnet.legacy.network import with_retired_weights
from keras_compnet.structures.batches import Batch
from keras_compnet.training.recipes import Settings
from keras_compnet.training.source import Source
from keras_compnet.training.stages import learn_frames, learn_head

_NO_EDITING = (
    "Your layers have weights for each class that the library does not know, so it cannot add or remove one. Build a "
    "new model with the classes that you want."
)


def new_classes(
    x: DataSource, source: Callable[[], Iterable[Batch]], known: Sequence[str], names: Sequence[str] | None
) -> tuple[list[str], Callable[[], Iterator[Batch]]]:
    """The new classes' names, and `source`, which reads `x`, with their labels numbered from zero."""
    require_rereadable(x)
    classes = DataClasses.of(x)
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
    """The labels of the classes that remain. `removed` is a name or a label, or a list of them."""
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


def settings_for(settings: Settings, head: CompNetHead, num_classes: int) -> Settings:
    """The settings for `num_classes`. An added class gets kernels, unless the user's weights may depend on them."""
    part, changes = head.parts[0], Config()
    if settings.mixture_layer is not None:
        if part.stock.mixtures is None:
            raise ValueError(_NO_EDITING)
        changes["mixture_layer"] = cloned("mixture_layer", settings.mixture_layer, num_classes=num_classes)
    if (added := num_classes - head.num_classes) > 0 and head.has_directions and not part.own_weights():
        changes["num_kernels"] = part.num_kernels + added * kernels_for_each_class(part.num_kernels, head.num_classes)
        if settings.kernel_layer is not None:
            changes["kernel_layer"] = cloned("kernel_layer", settings.kernel_layer, num_kernels=changes["num_kernels"])
    return dataclasses.replace(settings, **changes)


def _inherit(new: DetectionNetwork, old: DetectionNetwork, labels: Sequence[int]) -> None:
    """Copies all but the head's fit. Each class of `new` is that of `labels` in `old`, or a new one if that is -1."""
    for layer, source in ((new.finder, old.finder), (new.refiner, old.refiner)):
        if layer is not None and source is not None:
            layer.copy_from(source)
    for part, earlier in zip(new.head.parts, old.head.parts, strict=True):
        for weight, learnt in zip(part.own_weights(), earlier.own_weights(), strict=True):
            if tuple(weight.shape) != tuple(learnt.shape):
                raise ValueError(_NO_EDITING)
            weight.assign(to_numpy(learnt))
    new.box_head.inherit(old.box_head, np.array(labels))
    if new.detector and old.detector:
        new.detector.inherit(old.detector, np.array(labels))
    if old.head.novelty.rejection_threshold is not None:
        warnings.warn("The new model rejects nothing until you call `calibrate_rejection` on it.", stacklevel=4)


def dense_heads_for(detector: Detector | None, added: bool) -> int:
    """How many heads the new model's detector has: one more if classes are added."""
    return 0 if detector is None else detector.count + added


def add(new: DetectionNetwork, old: DetectionNetwork, x: DataSource, source: Source, names: list[str]) -> None:
    """`source` has the added classes, and `names` are all of the new model's."""
    _inherit(new, old, [*range(old.head.num_classes), *[-1] * len(source.class_names)])
    learn_head(with_retired_weights(new), adapt_head, source, given=HeadFit.of(old.head))
    # The frames have the dataset's names, which `class_names` may have replaced.
    theirs, count = list(DataClasses.of(x).names or ()), len(source.class_names)
    if theirs and not set(source.class_names) <= set(theirs):
        names = [
            *(f"{name} (earlier)" if name in theirs[-count:] else name for name in names[:-count]),
            *theirs[-count:],
        ]
    if old.detector and not learn_frames(new, fit_box_head, x, source._replace(class_names=names)):
        warnings.warn("`detect` finds the new classes only after `learn_scenes` on their frames.", stacklevel=3)


def keep(new: DetectionNetwork, old: DetectionNetwork, labels: list[int]) -> None:
    _inherit(new, old, labels)
    HeadFit.of(old.head).keeping(labels).assign(new.head)
