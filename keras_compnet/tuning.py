"""A KerasTuner search over the settings of a CompNet."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import keras
import keras_tuner
import numpy as np

from keras_compnet._backend.private import resolved_seed
from keras_compnet._core import checks
from keras_compnet._core.types import Backbone, Config, DataSource
from keras_compnet._inputs.reading import read
from keras_compnet.backbones import hub
from keras_compnet.backbones.caching import FeatureCache, as_cache
from keras_compnet.backbones.extractor import build_extractor, load_backbone
from keras_compnet.callbacks import OcclusionMonitor
from keras_compnet.models.builder import build_compnet
from keras_compnet.models.compnet import CompNet
from keras_compnet.training import recipes

__all__ = ["OCCLUDED_ACCURACY", "CompNetHyperModel"]

OCCLUDED_ACCURACY = keras_tuner.Objective("val_occluded_accuracy", "max")

# None is the recipe's own choice, so the untuned model is always in the space.
_SPACE: dict[str, list] = {
    "num_kernels": [None, 256, 1024],
    "num_mixtures": [None, 1, 3],
    "concentration": [None, 10.0, 20.0, 40.0],
    "prior": [None, 0.3, 0.5, 0.7],
    "vmf_weight": [None, 0.3],
    "mixture_weight": [None, 0.0, 1.0],
    "learning_rate": [None, 1e-4, 1e-3],
}
_SET_BY_LAYERS = {"kernel_layer": ["num_kernels", "concentration"], "mixture_layer": ["num_mixtures"]}


class CompNetHyperModel(keras_tuner.HyperModel):
    """Builds and fits CompNets from one set of backbone weights. Those that leave it frozen share a `FeatureCache`.

    Each epoch's logs gain `val_occluded_accuracy`, the objective `OCCLUDED_ACCURACY`.

    Args:
        backbone: As for `build_compnet`. It is loaded once.
        space: Values to try for `learning_rate`, `trainable_backbone`, `feature_layers` or any setting of
            `build_compnet`, by name. Each list replaces the default for that name. None in a list leaves the
            choice to the recipe.
        cache: Defaults to one in memory.
        **fixed: Arguments for `build_compnet`, or `learning_rate`. What is given here is not searched.

    >>> import keras_tuner
    >>> hypermodel = CompNetHyperModel(backbone, num_classes=3, num_kernels=32)
    >>> tuner = keras_tuner.RandomSearch(hypermodel, OCCLUDED_ACCURACY, max_trials=1, directory="search")
    >>> tuner.search(images[:36], labels[:36], validation_data=(images[36:], labels[36:]), verbose=0)
    >>> tuner.get_best_models()[0].adapted
    True
    """

    def __init__(
        self,
        backbone: Backbone,
        *,
        space: Mapping[str, Sequence] | None = None,
        cache: FeatureCache | None = None,
        **fixed: Any,
    ) -> None:
        super().__init__()
        chosen = {name: _checked_values(name, values, fixed) for name, values in (space or {}).items()}
        settled = {*fixed, *(name for layer, names in _SET_BY_LAYERS.items() if fixed.get(layer) for name in names)}
        self.space = {name: list(values) for name, values in _SPACE.items() if name not in settled} | chosen
        self.cache = as_cache(True if cache is None else cache)
        self._backbone = load_backbone(backbone, fixed.get("input_shape"), fixed.get("weights", "imagenet"))
        # A preset publishes its scaling; the loaded model, which each trial copies, does not know it.
        if hub.is_preset(backbone) and fixed.get("preprocessing", "auto") == "auto":
            fixed["preprocessing"] = hub.scaling(hub.parts_of(self._backbone, []), str(backbone))
        self._learning_rate = _checked_rate(fixed.pop("learning_rate", None))
        # Resolve the seed now, since the tuner clears Keras's global seed before each trial.
        self._fixed: Config = fixed | {"seed": resolved_seed(fixed.get("seed"))}
        self._monitor: tuple[DataSource, OcclusionMonitor] | None = None

        def layer_names(feature_layers: str | Sequence[str] | None) -> list[str]:
            options = {name: fixed[name] for name in ("input_shape", "preprocessing") if name in fixed}
            return list(build_extractor(self._backbone, feature_layers=feature_layers, **options).output_names)

        # A wrong name fails here, and not in whichever trial first draws it.
        for feature_layers in chosen.get("feature_layers", []):
            layer_names(feature_layers)
        if "feature_layers" not in {*fixed, *chosen} and len(names := layer_names(None)) > 1:
            self.space["feature_layers"] = [None, *names]

    def settings(self, hp: keras_tuner.HyperParameters) -> Config:
        """Translate a trial's hyperparameters.

        Args:
            hp: Such as `tuner.get_best_hyperparameters()[0]`.

        Returns:
            The searched arguments, as `build_compnet` takes them.

        >>> import keras_tuner
        >>> CompNetHyperModel(backbone, space={"prior": [0.4]}).settings(keras_tuner.HyperParameters())["prior"]
        0.4
        """
        return {name: _choose(hp, name, values) for name, values in self.space.items() if name != "learning_rate"}

    def learning_rate(self, hp: keras_tuner.HyperParameters) -> float | None:
        """Translate a trial's learning rate, which is no argument of `build_compnet`.

        Args:
            hp: As for `settings`.

        Returns:
            The rate of `compile`'s default optimizer, or None for that optimizer's own.

        >>> import keras_tuner
        >>> CompNetHyperModel(backbone, space={"learning_rate": [1e-3]}).learning_rate(keras_tuner.HyperParameters())
        0.001
        """
        values = self.space.get("learning_rate")
        return self._learning_rate if values is None else _checked_rate(_choose(hp, "learning_rate", values))

    def build(self, hp: keras_tuner.HyperParameters) -> CompNet:
        model = build_compnet(self._backbone, **self._fixed, **self.settings(hp))
        model.compile()
        if (rate := self.learning_rate(hp)) is not None:
            model.optimizer.learning_rate = rate
        # The tuner loads a trial's weights into this model, and they include the optimizer's variables.
        model.optimizer.build(model.trainable_variables)
        return model

    def fit(
        self, hp: keras_tuner.HyperParameters, model: CompNet, *args: Any, **kwargs: Any
    ) -> keras.callbacks.History:
        """Takes the arguments of `tuner.search`. An `OcclusionMonitor` among the callbacks replaces the default."""
        if kwargs.get("epochs", 1) < 1:
            raise keras_tuner.errors.FatalValueError(
                f"A trial is scored and saved after each epoch, so it needs one. Received: epochs={kwargs['epochs']}"
            )
        cache = None if model.extractor.trainable_weights else as_cache(kwargs.get("cache", self.cache))
        kwargs["cache"] = cache
        given = kwargs.pop("callbacks", None) or []
        monitors = [callback for callback in given if isinstance(callback, OcclusionMonitor)]
        others = [callback for callback in given if callback not in monitors]
        monitors = monitors or [self._default_monitor(model, kwargs)]
        for monitor in monitors:
            monitor.cache = cache
        kwargs["callbacks"] = [*monitors, *others]
        return model.fit(*args, **kwargs)

    def _default_monitor(self, model: CompNet, options: Config) -> OcclusionMonitor:
        """One monitor for every trial, so that all are scored on the same occluded images."""
        validation_data, steps = options.get("validation_data"), options.get("validation_steps")
        if validation_data is None:
            raise keras_tuner.errors.FatalValueError(
                "Trials are scored on occluded copies of validation images: pass `validation_data` to `search`, "
                "or an `OcclusionMonitor` among its callbacks. Received: validation_data=None"
            )
        if self._monitor is None or self._monitor[0] is not validation_data:
            x, y = validation_data[:2] if isinstance(validation_data, tuple | list) else (validation_data, None)
            self._monitor = validation_data, OcclusionMonitor(read(model.adapter.labelled(x), y, steps=steps))
        return self._monitor[1]


def _checked_rate(rate: object) -> float | None:
    return None if rate is None else checks.between("learning_rate", rate, 0)


def _checked_values(name: str, values: Sequence, fixed: Config) -> list:
    if name in fixed:
        raise ValueError(f"`{name}` must be either fixed or in `space`, not both. Received: {name}={fixed[name]!r}")
    if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
        raise ValueError(f"`space` must give a non-empty list of values for each name. Received: {name}={values!r}")
    listed = [value.item() if isinstance(value, np.generic) else value for value in values]
    for value in listed:
        if name == "learning_rate":
            _checked_rate(value)
        elif name == "trainable_backbone":
            if value not in (False, True, None):
                raise ValueError(f"`trainable_backbone` must be true or false. Received: {name}={value!r}")
        elif name != "feature_layers":
            recipes.resolve("default", 2, {name: value})
    return listed


def _choose(hp: keras_tuner.HyperParameters, name: str, values: list) -> object:
    # A Choice holds numbers of one type, or strings.
    if isinstance(values[0], Real) and not isinstance(values[0], bool) and len(set(map(type, values))) == 1:
        return hp.Choice(name, values)
    by_label = {_label(value): value for value in values}
    picked = hp.Choice(name, list(by_label))
    # `picked` is already a value if the tuner was given its own hyperparameter of this name.
    return by_label.get(picked, picked)


def _label(value: object) -> str:
    if value is None:
        return "recipe"
    if hasattr(value, "get_config"):
        # Its `repr` holds an address, which a resumed search would not know.
        return f"{type(value).__name__}({value.get_config()})"
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return "+".join(value) if isinstance(value, list | tuple) else str(value)
