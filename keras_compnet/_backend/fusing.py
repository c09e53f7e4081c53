"""Asks TensorFlow to compile the head's heavy operations with XLA, which Keras leaves off on a CPU.

They are only marked, so a graph stays exportable, and TensorFlow runs them as they are if their shapes keep changing.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import keras

from keras_compnet._core.types import Tensor

# Below this many entries, compiling takes longer than it saves.
_MIN_ENTRIES = 2**21
_suspended = contextvars.ContextVar("suspended", default=False)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Turns fusing off, for a graph that serves batches of many sizes, since XLA compiles anew for each."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def _is_worth_it(weight: Tensor) -> bool:
    if keras.backend.backend() != "tensorflow" or math.prod(weight.shape) < _MIN_ENTRIES or _suspended.get():
        return False
    import tensorflow as tf

    return tf.inside_function() and not tf.distribute.has_strategy() and not tf.config.list_logical_devices("GPU")


def fused(weight: Tensor) -> contextlib.AbstractContextManager:
    """An XLA scope for a batched product with `weight`, which is several times slower without it or oneDNN."""
    if not _is_worth_it(weight):
        return contextlib.nullcontext()
    import tensorflow as tf

    return tf.xla.experimental.jit_scope()
