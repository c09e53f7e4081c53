"""Checks a dataset's batches on their way into Keras. Reading them beforehand might use them up."""

import itertools
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

import keras

from keras_compnet._core.types import DataSource, Tensor
from keras_compnet._inputs import reading


class Watch:
    """Wraps data as `watched`. As a context, it raises a check's own error in place of what the backend made of it."""

    def __init__(self, data: Any, check: Callable[[Tensor], object]) -> None:
        self.data, self.check, self.seen = data, check, False
        self.failure: Exception | None = None

    def __call__(self, item: Tensor) -> Tensor:
        self.seen = True
        try:
            self.check(item)
        except Exception as error:
            self.failure = self.failure or error
            raise
        return item

    @property
    def watched(self) -> DataSource:
        if isinstance(self.data, keras.utils.PyDataset):
            return _WatchedBatches(self)
        if isinstance(self.data, Iterator):
            return (self(item) for item in self.data)
        return self.data.map(self._in_graph)

    def _in_graph(self, *parts: Tensor) -> Tensor:
        import tensorflow as tf

        def check(*values: Tensor) -> bool:
            return self(tf.nest.pack_sequence_as(parts, values)) is not None

        with tf.control_dependencies([tf.numpy_function(check, tf.nest.flatten(parts), tf.bool)]):
            passed = tf.nest.map_structure(tf.identity, parts)
        return passed if len(parts) > 1 else passed[0]

    def __enter__(self) -> "Watch":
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

    def require_images(self) -> None:
        # A PyDataset's workers may be other processes.
        if not self.seen and not isinstance(self.data, keras.utils.PyDataset):
            raise ValueError(reading.NOTHING_TO_READ)


class _WatchedBatches(keras.utils.PyDataset):
    def __init__(self, watch: Watch) -> None:
        super().__init__(watch.data.workers, watch.data.use_multiprocessing, watch.data.max_queue_size)
        self.watch = watch

    @property
    def num_batches(self) -> int | None:
        return self.watch.data.num_batches

    def __getitem__(self, index: int) -> Tensor:
        return self.watch(self.watch.data[index])

    def on_epoch_begin(self) -> None:
        self.watch.data.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.watch.data.on_epoch_end()
