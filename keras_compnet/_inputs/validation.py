"""Checks a dataset's batches on their way into Keras. Reading them beforehand might use them up."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

import keras

from keras_compnet._backend import devices
from keras_compnet._core.types import DataSource, Tensor
from keras_compnet._inputs import reading


class ValidatedDataset:
    """Wraps data as `dataset`. As a context manager, it raises a failed check's error in place of the backend's."""

    def __init__(self, data: Any, check: Callable[[Tensor], object]) -> None:
        self.data, self.check, self.seen = data, check, 0
        self.failure: Exception | None = None

    def __call__(self, item: Tensor) -> Tensor:
        self.seen += 1
        try:
            self.check(item)
        except Exception as error:
            self.failure = self.failure or error
            raise
        return item

    @property
    def dataset(self) -> DataSource:
        if isinstance(self.data, keras.utils.PyDataset):
            return _ValidatedBatches(self)
        if isinstance(self.data, Iterator):
            return (self(item) for item in self.data)
        checked = self.data.map(self._in_graph)
        if not devices.is_multiprocess():
            return checked
        # Keras needs the batch size to share batches out, and TensorFlow cannot tell it through any `map`.
        sizes = [len(keras.tree.flatten(first)[0]) for first in self.data.take(1)]
        return checked.unbatch().batch(max(sizes, default=1))

    def _in_graph(self, *parts: Tensor) -> Tensor:
        import tensorflow as tf

        leaves = tf.nest.flatten(parts)
        dense = [at for at, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)]

        def check(*values: Tensor) -> bool:
            known = dict(zip(dense, values, strict=True))
            return self(tf.nest.pack_sequence_as(parts, [known.get(at) for at in range(len(leaves))])) is not None

        with tf.control_dependencies([tf.numpy_function(check, [leaves[at] for at in dense], tf.bool)]):
            passed = tf.nest.pack_sequence_as(
                parts, [tf.identity(x) if at in dense else x for at, x in enumerate(leaves)]
            )
        return passed if len(parts) > 1 else passed[0]

    def __enter__(self) -> "ValidatedDataset":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception) and self.failure:
            raise self.failure from None
        if isinstance(error, Exception) and not self.seen and reading.is_rereadable(self.data):
            # Tracing failed before any batch came, perhaps on their shape.
            first = list(itertools.islice(reading.items_of(self.data), 1))
            if not first:
                raise ValueError(reading.NOTHING_TO_READ) from None
            self.check(first[0])

    def expect(self, batches: int) -> None:
        # A PyDataset's workers may be other processes.
        if self.seen >= batches or isinstance(self.data, keras.utils.PyDataset):
            return
        if not self.seen:
            raise ValueError(reading.NOTHING_TO_READ)
        warnings.warn(
            f"Training got only {self.seen} batches, where the closed-form fit had read {batches} before it. If "
            "the dataset draws on a generator that they used up, give `from_generator` a function that starts anew.",
            stacklevel=1,
        )


class _ValidatedBatches(keras.utils.PyDataset):
    def __init__(self, validated: ValidatedDataset) -> None:
        super().__init__(validated.data.workers, validated.data.use_multiprocessing, validated.data.max_queue_size)
        self.validated = validated

    @property
    def num_batches(self) -> int | None:
        return self.validated.data.num_batches

    def __getitem__(self, index: int) -> Tensor:
        return self.validated(self.validated.data[index])

    def on_epoch_begin(self) -> None:
        self.validated.data.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.validated.data.on_epoch_end()
