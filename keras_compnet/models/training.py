"""What `CompNet.fit` does around Keras's: check, split, adapt and cache before it, and recalibrate after it."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import keras
import numpy as np

from keras_compnet._core import checks, devices
from keras_compnet._core.types import Config, DataSource, Labels, Masks
from keras_compnet._inputs import reading
from keras_compnet._inputs.batches import Batch
from keras_compnet.backbones.caching import Cache, CachedBatches, FeatureCache, as_cache
from keras_compnet.layers.pixel_maps import PixelMap
from keras_compnet.models import fine_tuning
from keras_compnet.models.adapting import Source, calibrate_again, fit_in_closed_form, later_occluders, require_adapted
from keras_compnet.models.copying import explainer_of
from keras_compnet.models.pixel_training import learn_pixel_maps
from keras_compnet.models.scene_training import update_scenes
from keras_compnet.occlusion.generator import Occluders
from keras_compnet.occlusion.pictures import OwnPictures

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
    model: CompNet,
    keras_fit: Callable,
    args: tuple,
    kwargs: Config,
    occluders: Occluders | None,
    hidden: Masks | None,
    cache: Cache,
) -> keras.callbacks.History:
    bound = inspect.signature(keras_fit).bind(*args, **kwargs)
    bound.apply_defaults()
    if not model.compiled:
        raise ValueError("Call `compile()` before `fit()`. It needs no arguments.")
    if (cache := as_cache(cache)) and model.extractor.trainable_weights:
        raise ValueError("`cache` needs a frozen backbone, since training one changes its features. Leave it out.")
    own, occluder_images = later_occluders(model, occluders)
    if occluders is not None and model.adapted and not model.extractor.trainable_weights and not _pixel_maps(model):
        warnings.warn("In this model only `adapt` uses `occluders`, so pass them to it.", stacklevel=3)
    # First, so that a resumed run has the backbone that the interrupted one began with.
    with fine_tuning.run(model, own) as begin:
        options, source = _prepared(model, dict(bound.arguments), own, occluders is not None, hidden, cache)
        if (validation := options["validation_data"]) is not None:
            model._untracked.validation = tuple(map(id, keras.utils.unpack_x_y_sample_weight(validation)[:2]))
        steps = options["steps_per_epoch"] or reading.batch_count(options["x"], source.batch_size)
        begin(steps * options["initial_epoch"], steps * options["epochs"])
        try:
            history = keras_fit(**options)
        finally:
            model._untracked.validation = None
    if model.extractor.trainable_weights and model.settings.calibrated:
        _recalibrate(model, options["x"], source._replace(occluder_images=occluder_images))
    update_scenes(model, bound.arguments["x"], own, source.batch_size, source.verbose)
    return history


def _pixel_maps(model: CompNet) -> list[PixelMap]:
    return [layer for layer in (model.fence_finder, model.map_refiner) if layer is not None]


def _without_fences(model: CompNet, batches: Iterable[Batch]) -> Iterator[Batch]:
    with explainer_of(model) as explainer:
        remove = explainer.without_fences
    for batch in batches:
        with devices.undistributed():
            batch = remove(batch)[0]
        yield batch


def _recalibrate(model: CompNet, x: DataSource, source: Source) -> None:
    """Data that was good enough to train on, such as that of only some classes, must not fail a finished run."""
    try:
        if not reading.is_rereadable(x):
            raise ValueError("This data cannot be read again.")
        calibrate_again(model, source)
    except ValueError as error:
        warnings.warn(f"The model is trained, but you must call `recalibrate` yourself. {error}", stacklevel=4)


def _prepared(
    model: CompNet, options: Config, own: OwnPictures, relearn: bool, hidden: Masks | None, cache: FeatureCache | None
) -> tuple[Config, Source]:
    x, y, weights = model._intake.inputs(options["x"], hidden), options["y"], options["sample_weight"]
    y, weights = (np.asarray(part) if isinstance(part, list) else part for part in (y, weights))
    validation, steps, size = options["validation_data"], options["steps_per_epoch"], options["batch_size"] or 32
    if options["validation_split"] and validation is None:
        (x, y, weights), validation = _split_off_validation((x, y, weights), options["validation_split"])
    check = functools.partial(model._intake.check, labelled=True, replicas=devices.replicas(model))
    read = functools.partial(model._intake.for_backbone, labelled=True)
    if validation is not None:
        val_x, val_y, val_weights = keras.utils.unpack_x_y_sample_weight(validation)
        val_x, val_size = model._intake.inputs(val_x), options["validation_batch_size"] or size
        validation = keras.utils.pack_x_y_sample_weight(val_x, val_y, val_weights)
        check(val_x, val_y, val_size, options["validation_steps"])

    one_pass = functools.partial(read, x, y, size, None if reading.has_length(x) else steps, weights)
    source = Source(one_pass, own, size, options["verbose"], cache)
    if not model.adapted or model.extractor.trainable_weights:
        _restore_backups(model, options["callbacks"])
    # `adapt` makes the same checks, apart from the split among devices.
    if model.adapted or devices.replicas(model) > 1:
        check(x, y, size, steps)
    if not model.adapted:
        reading.require_rereadable(x)
        fit_in_closed_form(model, source)
    if (relearn or not all(layer.ready for layer in _pixel_maps(model))) and reading.is_rereadable(x):
        learn_pixel_maps(model, source, fences=relearn)
    if not model.extractor.trainable_weights:
        # Now, so that every checkpoint has them.
        update_scenes(model, x, own, size, source.verbose)
    if cache:
        seed = model.seed if options["shuffle"] else None
        x, y, weights = CachedBatches(cache, model.extractor, _without_fences(model, one_pass()), seed), None, None
        if validation is not None:
            stream = read(val_x, val_y, val_size, options["validation_steps"], val_weights)
            validation = CachedBatches(cache, model.extractor, _without_fences(model, stream))
    options.update(x=x, y=y, sample_weight=weights, validation_data=validation, validation_split=0.0)
    # Keras cannot shuffle a tf.data pipeline or endless data, and warns about its own default.
    options["shuffle"] = options["shuffle"] and not (hasattr(x, "cardinality") or reading.is_endless(x))
    return options, source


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
