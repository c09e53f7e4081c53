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
_LARGE = 2**21
# These only pass a buffer on, and XLA would copy it.
_ALIASES = ("Reshape", "ReadVariableOp", "Identity", "IdentityN")
_suspended = contextvars.ContextVar("suspended", default=False)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For a graph that serves batches of many sizes, since XLA compiles anew for each."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def _is_worth_it(weight: Tensor) -> bool:
    if keras.backend.backend() != "tensorflow" or math.prod(weight.shape) < _LARGE or _suspended.get():
        return False
    import tensorflow as tf

    return tf.inside_function() and not tf.distribute.has_strategy() and not tf.config.list_logical_devices("GPU")


def fused(weight: Tensor) -> contextlib.AbstractContextManager:
    """For a batched product with `weight`, which is several times slower where TensorFlow leaves oneDNN off."""
    if not _is_worth_it(weight):
        return contextlib.nullcontext()
    import tensorflow as tf

    return tf.xla.experimental.jit_scope()


def fuse_update(weight: Tensor) -> None:
    """Marks what has been traced so far on tensors like `weight`: a dozen passes of the optimizer become one or two.

    A constraint calls this, as the only part of a layer that runs after whichever optimizer the user chose.
    """
    if not _is_worth_it(weight):
        return
    import tensorflow as tf

    for operation in tf.compat.v1.get_default_graph().get_operations():
        if operation.type not in _ALIASES and any(
            tensor.shape.num_elements() == weight.shape.num_elements()
            for tensor in (*operation.inputs, *operation.outputs)
        ):
            operation._set_attr("_XlaCompile", tf.compat.v1.AttrValue(b=True))
