"""What one call of `fit` holds: its data, split, checked and perhaps cached, on the way to Keras."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import Config, DataSource
from keras_compnet._inputs import reading
from keras_compnet._inputs.adapter import Data, DataAdapter
from keras_compnet._inputs.repeats import MAX_IMAGES, identity, until_repeating
from keras_compnet.backbones.caching import FeatureCache
from keras_compnet.backbones.replay import CachedBatches
from keras_compnet.inference.network import Network
from keras_compnet.structures.batches import Batch


class FitSession:
    def __init__(
        self, adapter: DataAdapter, replicas: int, train: Data, validation: Data | None, epochs: range
    ) -> None:
        self.adapter, self.replicas, self.epochs = adapter, replicas, epochs
        self.train, self.validation = train, validation
        self.is_validating = False
        self._cached_train: Data | None = None
        self._read_ahead = 0  # the most batches that a pass has taken from a stream
        self._given_to_keras: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, adapter: DataAdapter, replicas: int, train: Data, validation: Data, split: float, epochs: range
    ) -> "FitSession":
        """The session for the arguments of `fit`. The `x` of `validation` is its `validation_data`."""
        y, weights = (np.asarray(part) if isinstance(part, list) else part for part in (train.y, train.weights))
        parts, held = (train.x, y, weights), validation.x
        if split and held is None:
            parts, held = _split_off_validation(parts, split)
        train = train._replace(x=parts[0], y=parts[1], weights=parts[2])
        if held is None:
            return cls(adapter, replicas, train, None, epochs)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(held)
        return cls(adapter, replicas, train, validation._replace(x=adapter.labelled(x), y=y, weights=weights), epochs)

    @property
    def ends(self) -> bool:
        """Whether `read` goes to the end of the data."""
        return reading.has_length(self.train.x) or self.train.steps is None

    def check(self, adapted: bool) -> None:
        """Checks the data now, so that a mistake does not cost an epoch. `adapt` checks what it reads."""
        if self.validation is not None and _can_be_read_ahead(self.validation.x):
            self.adapter.check(*self.validation, labelled=True, replicas=self.replicas)
        if _can_be_read_ahead(self.train.x) and (self.replicas > 1 or (adapted and reading.is_array(self.train.x))):
            self.adapter.check(*self.train._replace(steps=None), labelled=True, replicas=self.replicas)

    def read(self, distinct: bool = True) -> Iterable[Batch]:
        """The training images that the epochs will see, once."""
        if self.ends or self.train.steps is None:
            return self.adapter.for_backbone(*self.train._replace(steps=None), labelled=True)
        every_epoch = self.train._replace(steps=self.train.steps * max(self.epochs.stop, 1))
        return until_repeating(
            self._counted(self.adapter.for_backbone(*every_epoch, labelled=True)), self.train.steps, distinct
        )

    def _counted(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for count, batch in enumerate(batches, 1):
            self._read_ahead = max(self._read_ahead, count)
            yield batch

    def use_cache(self, network: Network, cache: FeatureCache, seed: int | None) -> None:
        """Caches features where that changes only the time. Without a `seed`, training images keep their order."""

        def cached(data: Data, read: Callable[[], Iterable[Batch]], seed: int | None, steps: int | None) -> Data:
            if not _repeats(data, read):
                return data
            with network.on_one_device() as local:
                batches = (local.replace(fill_hidden=False).before_backbone(batch)[0] for batch in read())
                colours = functools.partial(local.head.with_colours, [])
                return Data(CachedBatches(cache, local.extractor, batches, seed, steps, colours), None, data.batch_size)

        self._cached_train = cached(self.train, lambda: self.read(False), seed, self.train.steps)
        if (held_out := self.validation) is not None:
            self.validation = cached(held_out, lambda: self.adapter.for_backbone(*held_out, labelled=True), None, None)

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch, or zero if that is not known."""
        return self.train.steps or reading.batch_count(self.train.x, self.train.batch_size)

    @contextlib.contextmanager
    def arguments(self, shuffle: bool, stopped: Callable[[], bool]) -> Iterator[Config]:
        """The data arguments of Keras's `fit`. Datasets are checked as it reads them."""

        def least_batches() -> int:
            planned = len(self.epochs) * (self.train.steps or 1)
            return min(planned, 1 if stopped() else max(self._read_ahead, 1))

        def checked(data: Data, least: Callable[[], int]) -> Data:
            if reading.is_array(data.x) or isinstance(data.x, CachedBatches):
                return data
            checking = self.adapter.checking(data, labelled=True, replicas=self.replicas, least=least)
            return data._replace(x=stack.enter_context(checking))

        with contextlib.ExitStack() as stack:
            train = checked(self._cached_train or self.train, least_batches)
            # Keras cannot shuffle a stream, and warns about its own default.
            shuffle = shuffle and not _is_stream(train.x) and not isinstance(train.x, CachedBatches)
            found = {
                "x": train.x,
                "y": train.y,
                "sample_weight": train.weights,
                "steps_per_epoch": train.steps,
                "shuffle": shuffle,
                "initial_epoch": self.epochs.start,
                "epochs": self.epochs.stop,
            }
            if self.validation is not None:
                x, y, _, found["validation_steps"], weights = checked(self.validation, lambda: 0)
                found["validation_data"] = keras.utils.pack_x_y_sample_weight(x, y, weights)
                self._given_to_keras = id(x), id(y)
            yield found

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        self.is_validating = True
        try:
            yield
        finally:
            self.is_validating = False

    def has_checked(self, x: DataSource, y: object) -> bool:
        """Whether this is the validation data, which Keras hands to `evaluate` after each epoch."""
        return (id(x), id(y)) == self._given_to_keras


def _repeats(data: Data, read: Callable[[], Iterable[Batch]]) -> bool:
    """Whether one pass holds all that the epochs would see, which it does not with random augmentation."""
    ends = data.steps is None or reading.has_length(data.x)
    if reading.is_array(data.x) or not reading.is_rereadable(data.x):
        return ends
    first = {identity(one) for batch in read() for one in batch}
    if not ends and len(first) >= MAX_IMAGES:
        return False
    reading.call_epoch_hooks(data.x)
    return first == {identity(one) for batch in read() for one in batch}


def _is_stream(x: DataSource) -> bool:
    return hasattr(x, "cardinality") or isinstance(x, Iterator) or reading.is_endless(x)


def _can_be_read_ahead(x: DataSource) -> bool:
    """A pipeline that does not know its length may draw on a generator, which reading would use up."""
    return reading.is_array(x) or (hasattr(x, "cardinality") and reading.is_rereadable(x) and reading.has_length(x))


def _split_off_validation(data: tuple, fraction: float) -> tuple[tuple, tuple]:
    """Keras's `validation_split`, done early so that `adapt` never sees the validation rows."""
    checks.between("validation_split", fraction, 0, 1)
    if not reading.is_array(data[0]):
        raise ValueError("`validation_split` needs arrays. With a dataset, pass `validation_data`.")
    total = len(keras.tree.flatten(data[0])[0])
    cut = int(np.floor(total * (1 - fraction)))
    if not 0 < cut < total:
        raise ValueError(f"`validation_split={fraction}` leaves one side of {total} images empty. Change it.")
    first = keras.tree.map_structure(lambda part: None if part is None else part[:cut], data)
    return first, keras.tree.map_structure(lambda part: None if part is None else part[cut:], data)
