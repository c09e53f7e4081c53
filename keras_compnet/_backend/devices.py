"""What differs between the backends and their devices: values, tracing and distribution."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator

import keras
import numpy as np

from keras_compnet._core.types import T, Tensor

# `only_for` has a cheaper branch for when at most one row in this many is chosen.
_ROWS_PER_CHOSEN = 8


def to_numpy(value: Tensor) -> Tensor:
    if value is None or isinstance(value, np.ndarray):
        return value
    if isinstance(value, keras.Variable) and keras.backend.backend() == "tensorflow":
        # Inside a strategy's scope, NumPy cannot convert a mirrored scalar by itself.
        return np.asarray(value.numpy())
    value = value.value if isinstance(value, keras.Variable) else value
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)


def has_values(value: Tensor) -> bool:
    """Whether `value` holds numbers, which the symbolic tensors that a model is traced on do not."""
    if _on_jax():
        import jax

        return isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
    if keras.backend.backend() == "torch" and keras.ops.is_tensor(value):
        import torch

        return not value.is_meta and not torch.compiler.is_compiling()
    return isinstance(value, np.ndarray) or (keras.ops.is_tensor(value) and hasattr(value, "numpy"))


def value_outside_trace(variable: keras.Variable) -> np.ndarray | None:
    """What a variable holds now, even while a graph is traced; None if the backend hides it."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.init_scope():
            return to_numpy(variable) if tf.executing_eagerly() else None
    return to_numpy(variable.value) if has_values(variable.value) else None


def _on_jax() -> bool:
    return keras.backend.backend() == "jax"


def shape_errors() -> tuple[type[Exception], ...]:
    """What the backend raises for tensors whose shapes do not fit together."""
    if keras.backend.backend() != "tensorflow":
        return ValueError, TypeError if _on_jax() else RuntimeError
    import tensorflow as tf

    return ValueError, tf.errors.InvalidArgumentError


def only_if(condition: Tensor, compute: Callable[[], Tensor], otherwise: Tensor) -> Tensor:
    """`compute()` if `condition`, or else `otherwise`. A PyTorch export keeps one branch, so it always computes."""
    if keras.backend.backend() == "torch":
        import torch

        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            return compute()
    return keras.ops.cond(condition, compute, lambda: otherwise)


def only_for(chosen: Tensor, function: Callable[..., list], rows: list[Tensor], otherwise: list[Tensor]) -> list:
    """`function(*rows)` in the rows that are `chosen`, and `otherwise` in the rest.

    A compiler needs fixed shapes, so it runs on no rows, on a fixed share of them, or on all.
    """
    ops, flags = keras.ops, keras.ops.cast(chosen, "int32")

    def on_all() -> list[Tensor]:
        pairs = zip(function(*rows), otherwise, strict=True)
        return [ops.where(ops.reshape(chosen, (-1, *[1] * (len(new.shape) - 1))), new, old) for new, old in pairs]

    count, places = ops.shape(flags)[0], ops.cumsum(ops.ones_like(flags)) - 1
    room = (count + _ROWS_PER_CHOSEN - 1) // _ROWS_PER_CHOSEN

    def on_few() -> list[Tensor]:
        first = ops.argsort(ops.cast(places - count * flags, "float32"))[:room]
        pairs = zip(function(*(ops.take(part, first, axis=0) for part in rows)), otherwise, strict=True)
        source = places + flags * (count + ops.cumsum(flags) - 1 - places)
        return [ops.take(ops.concatenate([old, new]), source, axis=0) for new, old in pairs]

    return only_if(ops.sum(flags) > 0, lambda: ops.cond(ops.sum(flags) > room, on_all, on_few), otherwise)


@contextlib.contextmanager
def exporting_onnx() -> Iterator[None]:
    with warnings.catch_warnings():
        # Keras probes NumPy for a name that it no longer has.
        warnings.filterwarnings("ignore", ".*np.object", FutureWarning)
        if keras.backend.backend() == "torch":
            import torch

            # It warns that each size becomes a constant, which all are but the batch's.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
        yield


def replicas(model: keras.Model) -> int:
    """The number of devices that each batch is split among."""
    if distribution := keras.distribution.distribution():
        mesh = distribution.device_mesh
        return math.prod(
            size for size, axis in zip(mesh.shape, mesh.axis_names, strict=True) if axis == distribution.batch_dim_name
        )
    return getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1)


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager:
    """The scope in which variables must be made to join a model under `tf.distribute`."""
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


@contextlib.contextmanager
def undistributed() -> Iterator[bool]:
    """Suspend `keras.distribution`, and yield whether it was active."""
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        yield distribution is not None
    finally:
        keras.distribution.set_distribution(distribution)


def is_multiprocess() -> bool:
    if keras.distribution.distribution() is None or not _on_jax():
        return False
    import jax

    return jax.process_count() > 1


def from_first_process(weights: T) -> T:
    """The first process's `weights`. Workers may have read their data in different orders, but must start alike."""
    if not is_multiprocess():
        return weights
    from jax import tree
    from jax.experimental import multihost_utils

    return tree.map(np.asarray, multihost_utils.broadcast_one_to_all(weights))


def _not_about_retracing(record: logging.LogRecord) -> bool:
    return "triggered tf.function retracing" not in record.getMessage()


@contextlib.contextmanager
def retracing_unreported() -> Iterator[None]:
    """TensorFlow counts the traces of all Keras models together, and warns although each traces at most twice."""
    logger = logging.getLogger("tensorflow")
    logger.addFilter(_not_about_retracing)
    try:
        yield
    finally:
        logger.removeFilter(_not_about_retracing)


@retracing_unreported()
def predict_once(model: keras.Model, inputs: Tensor) -> Tensor:
    """`predict_on_batch`, which under `tf.distribute` returns the batch once for each replica."""
    count = len(keras.tree.flatten(inputs)[0])
    return keras.tree.map_structure(lambda output: output[:count], model.predict_on_batch(inputs))


@contextlib.contextmanager
def float32_policy() -> Iterator[None]:
    """Layers that are made within compute in float32, whatever the global dtype policy."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
