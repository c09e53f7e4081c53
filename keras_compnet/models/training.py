"""What `CompNet.fit` does before it hands over to Keras: check, split, adapt and cache."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

import keras
import numpy as np

from keras_compnet._core import checks, devices
from keras_compnet._core.types import Config, DataSource, Labels, Masks
from keras_compnet._inputs import reading
from keras_compnet.backbones.caching import Cache, CachedBatches, FeatureCache, as_cache
from keras_compnet.models.adapting import fit_in_closed_form, require_adapted

if TYPE_CHECKING:
    from keras_compnet.models.compnet import CompNet


def checked(
    model: CompNet, x: DataSource, y: Labels | None, labelled: bool, size: int | None = None, steps: int | None = None
) -> DataSource:
    """`x` as `call` takes it. While `fit` runs, its validation data is not read again after every epoch."""
    if (id(x), id(y)) != model._untracked.validation:
        require_adapted(model)
        x = model._intake.inputs(x)
        model._intake.check(x, y, size, steps, labelled=labelled, replicas=devices.replicas(model))
    return x


def fit(
    model: CompNet, keras_fit: Callable, args: tuple, kwargs: Config, hidden: Masks | None, cache: Cache
) -> keras.callbacks.History:
    bound = inspect.signature(keras_fit).bind(*args, **kwargs)
    bound.apply_defaults()
    options = _prepared(model, dict(bound.arguments), hidden, as_cache(cache))
    if (validation := options["validation_data"]) is not None:
        model._untracked.validation = tuple(map(id, keras.utils.unpack_x_y_sample_weight(validation)[:2]))
    try:
        return keras_fit(**options)
    finally:
        model._untracked.validation = None


def _prepared(model: CompNet, options: Config, hidden: Masks | None, cache: FeatureCache | None) -> Config:
    if not model.compiled:
        raise ValueError("Call `compile()` before `fit()`. It needs no arguments.")
    if cache and model.extractor.trainable_weights:
        raise ValueError("`cache` needs a frozen backbone, since training one changes its features. Leave it out.")
    x, y, weights = model._intake.inputs(options["x"], hidden), options["y"], options["sample_weight"]
    y, weights = (np.asarray(part) if isinstance(part, list) else part for part in (y, weights))
    validation, steps, size = options["validation_data"], options["steps_per_epoch"], options["batch_size"] or 32
    if options["validation_split"] and validation is None:
        (x, y, weights), validation = _split_off_validation((x, y, weights), options["validation_split"])
    check = functools.partial(model._intake.check, labelled=True, replicas=devices.replicas(model))
    read = functools.partial(model._intake.read, labelled=True)
    if validation is not None:
        val_x, val_y, val_weights = keras.utils.unpack_x_y_sample_weight(validation)
        val_x, val_size = model._intake.inputs(val_x), options["validation_batch_size"] or size
        validation = keras.utils.pack_x_y_sample_weight(val_x, val_y, val_weights)
        check(val_x, val_y, val_size, options["validation_steps"])

    source = x, y, size, None if reading.has_length(x) else steps, weights
    if not model.adapted:
        _restore_backups(model, options["callbacks"])
    # `adapt` makes the same checks, apart from the split among devices.
    if model.adapted or devices.replicas(model) > 1:
        check(x, y, size, steps)
    if not model.adapted:
        reading.require_rereadable(x)
        fit_in_closed_form(model, functools.partial(read, *source), None, size, cache, options["verbose"])
    if cache:
        seed = model.seed if options["shuffle"] else None
        x, y, weights = CachedBatches(cache, model.extractor, read(*source), seed), None, None
        if validation is not None:
            stream = read(val_x, val_y, val_size, options["validation_steps"], val_weights)
            validation = CachedBatches(cache, model.extractor, stream)
    options.update(x=x, y=y, sample_weight=weights, validation_data=validation, validation_split=0.0)
    # Keras cannot shuffle a tf.data pipeline or endless data, and warns about its own default.
    options["shuffle"] = options["shuffle"] and not (hasattr(x, "cardinality") or reading.is_endless(x))
    return options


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


def _restore_backups(model: keras.Model, callbacks: list | keras.callbacks.CallbackList | None) -> None:
    """Restore now what `BackupAndRestore` would restore later, so that a resumed run does not adapt again."""
    for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            callback.set_model(model)
            callback.on_train_begin()
