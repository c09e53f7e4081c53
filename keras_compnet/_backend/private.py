"""Every use of a private name of Keras, TensorFlow or KerasTuner, where there is no public way."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from keras_compnet._core import checks


def resolved_seed(seed: int | None) -> int:
    """`seed`, or else that of `keras.utils.set_random_seed`, or else 0.

    A drawn seed would differ between processes that must agree, and between runs that share a cache.
    """
    if seed is not None:
        return checks.count("seed", seed, 0)
    try:
        from keras.src.utils.rng_utils import get_random_seed  # Keras has no public way to ask.
    except ImportError:
        # Loading a model comes through here too, and must outlast the private name.
        warnings.warn("This Keras does not tell its global seed, so the seed is 0 unless you pass one.", stacklevel=2)
        return 0
    return get_random_seed() or 0


@contextlib.contextmanager
def keeping_weights(model: keras.Model) -> Iterator[None]:
    """On JAX, `predict` and `evaluate` take the values out of a model, and do not put them back if they fail."""
    on_jax = keras.backend.backend() == "jax"
    before = [(one, one.value) for one in (*model.variables, *model.metrics_variables)] if on_jax else []
    try:
        yield
    except BaseException:
        if before and getattr(model, "_jax_state", None):
            model.jax_state_sync()
        for variable, value in before:
            if variable._value is None:
                variable._value = value
        model._jax_state_synced = True
        raise


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and all of its sublayers. Only a model lists them in public."""
    return layer._flatten_layers()


def parents_of(dataset: Any) -> list[Any]:
    """The datasets that a `tf.data` pipeline is made from. Its options would keep only one parent's."""
    if hasattr(dataset, "_original_dataset"):
        return [dataset._original_dataset]
    return dataset._inputs() if hasattr(dataset, "cardinality") else []
