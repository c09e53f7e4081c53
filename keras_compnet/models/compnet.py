"""The compositional classifier."""

import dataclasses
import functools
import inspect
import threading
import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_compnet._core import checks, devices
from keras_compnet._core.types import Tensor
from keras_compnet._inputs import framing, reading
from keras_compnet._inputs.intake import Intake
from keras_compnet.backbones.caching import CachedBatches, FeatureCache, as_cache, crop_features
from keras_compnet.backbones.extractor import copy_extractor
from keras_compnet.inference.explanation import Explainer, Explanation, rejection_threshold
from keras_compnet.inference.exporting import serving_model
from keras_compnet.initialization import editing
from keras_compnet.initialization.joint import adapt_head
from keras_compnet.layers import migrations
from keras_compnet.layers.joint_head import JointHead
from keras_compnet.layers.novelty import NO_THRESHOLD
from keras_compnet.layers.part_model import PartModel
from keras_compnet.losses import ClassLoss, MixtureLoss
from keras_compnet.models import naming, training
from keras_compnet.models.recipes import Settings
from keras_compnet.models.training import PerExample
from keras_compnet.regularizers import squared_weights

_TERMS = ("class_loss", "weight_loss", "vmf_loss", "mixture_loss")
_DEFAULT_LEARNING_RATE = 1e-4

# Keras hands `compute_loss` only the probabilities, so `call` leaves the rest here. Replicas are threads.
_last_pass = threading.local()


@keras.saving.register_keras_serializable(package="keras_compnet")
class CompNet(keras.Model):
    """A backbone with a compositional head. Make one with `build_compnet`.

    Takes RGB images in 0..255 and returns class probabilities. The images may come in a dict, as
    `"images"`, beside `"hidden"` (masks of known occlusion) and `"sizes"` (of padded crops).
    """

    def __init__(
        self,
        extractor: keras.Model,
        class_names: Sequence[str],
        settings: Settings,
        recipe: str = "default",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.extractor, self.settings, self.recipe, self.seed = extractor, settings, recipe, seed
        # Keras would track, and search on every save, anything set directly on the model.
        self._untracked = SimpleNamespace(class_names=checks.class_names(class_names), explainer=None)
        self.num_classes = len(class_names)
        self.image_shape = tuple(extractor.inputs[0].shape[1:])
        self._intake = Intake(self.image_shape, self.num_classes, settings.keep_aspect)
        self.head = self._new_head()
        self._terms = [keras.metrics.Mean(name=name, dtype="float32") for name in _TERMS]
        # The extractor scales pixels before it lowers their precision.
        self.autocast = False
        self.build((None, *self.image_shape))

    def _new_head(self) -> JointHead:
        return JointHead(self.num_classes, self.settings, [x.shape for x in self.extractor.outputs], name="head")

    def build(self, input_shape: Any) -> None:
        """The extractor and the head are built when they are made."""

    @property
    def class_names(self) -> list[str]:
        return list(self._untracked.class_names)

    @property
    def heads(self) -> list[PartModel]:
        """The `kernels`, `mixtures` and `occluders` of each feature layer, finest grid first."""
        return list(self.head.parts)

    @property
    def adapted(self) -> bool:
        return bool(devices.to_numpy(self.head.adapted.value))

    @property
    def rejection_threshold(self) -> float | None:
        threshold = float(devices.to_numpy(self.head.novelty.threshold.value))
        return threshold if threshold < NO_THRESHOLD else None

    def _require_adapted(self) -> None:
        if not self.adapted:
            raise RuntimeError("This model has seen no training images yet. Call `fit` or `adapt` first.")

    def _checked(
        self, x: Any, y: Any = None, size: int | None = None, steps: int | None = None, *, labelled: bool
    ) -> Any:
        self._require_adapted()
        x = self._intake.inputs(x)
        self._intake.check(x, y, size, steps, labelled=labelled, replicas=devices.replicas(self))
        return x

    def _details(self, inputs: Any) -> dict[str, Tensor]:
        inputs = inputs if isinstance(inputs, Mapping) else {"images": inputs}
        sizes = inputs.get("sizes")
        if "features" in inputs:
            features = inputs["features"]
        elif sizes is None:
            features = self.extractor(ops.cast(inputs["images"], "float32"))
        else:
            features = self.extractor(framing.blank_padding(inputs["images"], sizes))
        extents = None if sizes is None else framing.extents_of(sizes, self.image_shape)
        return self.head(keras.tree.flatten(features), hidden=inputs.get("hidden"), extents=extents)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, np.ndarray):
            self._require_adapted()
            inputs = self._intake.inputs(inputs)
            self._intake.check(inputs, None, None, None, labelled=False, replicas=1)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any) -> Tensor:
        details = self._details(inputs)
        probabilities = keras.activations.softmax(details["logits"])
        _last_pass.value = probabilities, details["visible_likelihood"], details["kernel_distance"]
        return probabilities

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        return keras.KerasTensor((keras.tree.flatten(inputs)[0].shape[0], self.num_classes), "float32")

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        """`L_class + γ1 L_weight + γ2 L_vmf + γ3 L_mix`. Each term is logged with its weight applied."""
        probabilities, likelihood, distance = _last_pass.__dict__.pop("value", (None, None, None))
        if probabilities is not y_pred:
            details = self._details(x)
            likelihood, distance = details["visible_likelihood"], details["kernel_distance"]
        mean, ones, settings = PerExample(dtype="float32"), ops.ones_like(distance), self.settings
        terms = [
            super().compute_loss(x, y, y_pred, sample_weight, training),
            settings.weight_decay * squared_weights(self.extractor) * mean(ones, ones),
            settings.vmf_weight * mean(ones, distance, sample_weight),
            settings.mixture_weight * MixtureLoss(dtype="float32")(y, likelihood, sample_weight),
        ]
        for tracker, term in zip(self._terms, terms, strict=True):
            # A loss is divided by the number of replicas, and so is the mean of ones.
            tracker.update_state(term / mean(ones, ones), sample_weight=ops.sum(ones))
        return sum(terms)

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As in Keras. The defaults are the recipe's optimizer, `ClassLoss` and accuracy."""
        if optimizer is None:
            paper = self.recipe == "paper"
            optimizer = keras.optimizers.Adagrad(0.01) if paper else keras.optimizers.Adam(_DEFAULT_LEARNING_RATE)
        if len(args) < 2:
            kwargs.setdefault("metrics", ["accuracy"])
        super().compile(optimizer, ClassLoss(dtype="float32") if loss is None else loss, *args, **kwargs)
        if self.extractor.trainable_weights:
            training.slow_down(self.optimizer, self.extractor.trainable_weights, self.settings.backbone_rate)

    def get_compile_config(self) -> dict[str, Any] | None:
        return training.portable(super().get_compile_config())

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        occluder_images: Any = None,
        hidden: Any = None,
        batch_size: int = 32,
        steps: int | None = None,
        cache: Any = None,
        verbose: Any = "auto",
    ) -> None:
        """Fit the head in closed form, on arrays, a batched `tf.data.Dataset` or a `PyDataset`.

        `occluder_images` (no objects in them) join the drawn occluders. `steps` limits the batches
        read from a dataset. If anything fails, the model is left as it was.
        """
        source = self._intake.inputs(x, hidden), y, batch_size, steps
        self._adapt(source, occluder_images, as_cache(cache), verbose)

    def _adapt(self, source: tuple, occluder_images: Any, cache: FeatureCache | None, verbose: Any) -> None:
        reading.require_rereadable(source[0])
        read = functools.partial(self._intake.read, *source, labelled=True)
        with devices.undistributed() as was_distributed:
            extract = crop_features(copy_extractor(self.extractor) if was_distributed else self.extractor, cache)
            head, names, size = self._new_head(), self.class_names, source[2]
            adapt_head(head, extract, read, names, self.image_shape, occluder_images, size, self.seed, verbose)
        self.head.set_weights(devices.from_first_process(head.get_weights()))

    def fit(self, *args: Any, hidden: Any = None, cache: Any = None, **kwargs: Any) -> keras.callbacks.History:
        """As in Keras, after `adapt` on the training data if the model has not had it.

        `hidden` holds masks of known occlusion for `x`. `cache` is `True`, a directory or a
        `FeatureCache`: the data is then read once, and every epoch reuses the backbone's features.
        """
        bound = inspect.signature(super().fit).bind(*args, **kwargs)
        bound.apply_defaults()
        options, cache = bound.arguments, as_cache(cache)
        if not self.compiled:
            raise ValueError("Call `compile()` before `fit()`. It needs no arguments.")
        if cache and self.extractor.trainable_weights:
            raise ValueError("`cache` needs a frozen backbone, since training one changes its features. Leave it out.")
        x, y, weights = self._intake.inputs(options["x"], hidden), options["y"], options["sample_weight"]
        y, weights = (np.asarray(part) if isinstance(part, list) else part for part in (y, weights))
        validation, steps, size = options["validation_data"], options["steps_per_epoch"], options["batch_size"] or 32
        if options["validation_split"] and validation is None:
            (x, y, weights), validation = training.split_off_validation((x, y, weights), options["validation_split"])
        check = functools.partial(self._intake.check, labelled=True, replicas=devices.replicas(self))
        read = functools.partial(self._intake.read, labelled=True)
        if validation is not None:
            val_x, val_y, val_weights = keras.utils.unpack_x_y_sample_weight(validation)
            val_x, val_size = self._intake.inputs(val_x), options["validation_batch_size"] or size
            validation = keras.utils.pack_x_y_sample_weight(val_x, val_y, val_weights)
            check(val_x, val_y, val_size, options["validation_steps"])

        source = x, y, size, None if reading.has_length(x) else steps, weights
        if not self.adapted:
            training.restore_backups(self, options["callbacks"])
        # `adapt` makes the same checks, apart from the split among devices.
        if self.adapted or devices.replicas(self) > 1:
            check(x, y, size, steps)
        if not self.adapted:
            self._adapt(source, None, cache, options["verbose"])
        if cache:
            seed = self.seed if options["shuffle"] else None
            x, y, weights = CachedBatches(cache, self.extractor, read(*source), seed), None, None
            if validation is not None:
                stream = read(val_x, val_y, val_size, options["validation_steps"], val_weights)
                validation = CachedBatches(cache, self.extractor, stream)
        options.update(x=x, y=y, sample_weight=weights, validation_data=validation, validation_split=0.0)
        # Keras cannot shuffle a tf.data pipeline or endless data, and warns about its own default.
        options["shuffle"] = options["shuffle"] and not (hasattr(x, "cardinality") or reading.is_endless(x))
        return super().fit(**options)

    def evaluate(self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        # `fit` passes this flag for validation data, which it has checked already.
        if "_use_cached_eval_dataset" not in kwargs:
            x = self._checked(x, y, batch_size, kwargs.get("steps"), labelled=True)
        return super().evaluate(x, y, batch_size, *args, **kwargs)

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> np.ndarray:
        x = self._checked(x, None, batch_size, kwargs.get("steps"), labelled=False)
        return checks.finite_scores(super().predict(x, batch_size, *args, **kwargs))

    def predict_on_batch(self, x: Any) -> np.ndarray:
        return checks.finite_scores(super().predict_on_batch(self._checked(x, labelled=False)))

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(self._checked(x, y, labelled=True), y, *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self._checked(x, y, labelled=True), y, *args, **kwargs)

    def explain(
        self, x: Any, *, hidden: Any = None, search: bool = False, batch_size: int = 32, cache: Any = None
    ) -> Explanation:
        """Classify arrays or a dataset, and show where each image is hidden and where its evidence lies.

        `search` also tries shifted and scaled views of each image, for crops that are not tight.
        """
        self._require_adapted()
        with devices.undistributed() as was_distributed:
            model = self._copy() if was_distributed else self
            if model._untracked.explainer is None:
                model._untracked.explainer = Explainer(model.extractor, model.head)
            source = self._intake.read(self._intake.inputs(x, hidden), None, batch_size, labelled=False)
            return model._untracked.explainer(source, as_cache(cache), search, self.rejection_threshold)

    def calibrate_rejection(self, x: Any, y: Any = None, *, false_rejection_rate: float = 0.05) -> None:
        """Set `rejection_threshold` on validation images of known classes. Labels are not needed.

        Images like these are then rejected at most at `false_rejection_rate`, on average.
        """
        rate = checks.between("false_rejection_rate", false_rejection_rate, 0, 1)
        # Batch by batch, since the maps of a whole set may not fit in memory.
        source = self._intake.read(self._intake.inputs(x), labelled=False)
        scores = np.concatenate([self.explain(batch.inputs).unknown_score for batch in source])
        self.head.novelty.threshold.assign(rejection_threshold(scores, rate))

    def add_classes(
        self,
        x: Any,
        y: Any = None,
        *,
        class_names: Sequence[str] | None = None,
        occluder_images: Any = None,
        hidden: Any = None,
        batch_size: int = 32,
        cache: Any = None,
        verbose: Any = "auto",
    ) -> "CompNet":
        """A new, uncompiled model that also knows the classes in these images. The old images are not needed.

        Labels are new names, or continue the numbering, or count `class_names` from zero.
        """
        self._require_adapted()
        reading.require_rereadable(x)
        source = functools.partial(self._intake.read, self._intake.inputs(x, hidden), y, batch_size, labelled=False)
        names, read = naming.new_classes(source, self.class_names, class_names)
        kernels = self.head.parts[0].num_kernels + len(names) * editing.kernels_for_each_class(self.head)
        model = self._like([*self.class_names, *names], num_kernels=kernels)
        extract, shape = crop_features(self.extractor, as_cache(cache)), self.image_shape
        editing.append_classes(
            self.head, model.head, extract, read, names, shape, occluder_images, batch_size, self.seed, verbose
        )
        self._warn_of_lost_threshold()
        return model

    def remove_classes(self, classes: str | int | Sequence[str | int]) -> "CompNet":
        """A new, uncompiled model without these names or labels. The rest are renumbered in their order."""
        self._require_adapted()
        labels = naming.remaining_labels(self.class_names, classes)
        model = self._like([self.class_names[label] for label in labels])
        editing.keep_classes(self.head, model.head, labels)
        self._warn_of_lost_threshold()
        return model

    def _warn_of_lost_threshold(self) -> None:
        if self.rejection_threshold is not None:
            warnings.warn("The new model rejects nothing until you call `calibrate_rejection` on it.", stacklevel=3)

    def _like(self, class_names: Sequence[str], **changes: Any) -> "CompNet":
        settings, extractor = dataclasses.replace(self.settings, **changes), copy_extractor(self.extractor)
        return CompNet(
            extractor, class_names, settings, self.recipe, self.seed, name=self.name, dtype=self.dtype_policy
        )

    def _copy(self) -> "CompNet":
        model = self._like(self.class_names)
        model.head.set_weights(self.head.get_weights())
        return model

    def export(self, filepath: Any, *args: Any, occlusion_map: bool = False, **kwargs: Any) -> None:
        """As in Keras, from float32 RGB in 0..255. `occlusion_map` gives outputs `probabilities` and `occlusion`."""
        self._require_adapted()
        serving_model(self.extractor, self.head, occlusion_map).export(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": migrations.current_format(),
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "extractor": keras.saving.serialize_keras_object(self.extractor),
            "class_names": self.class_names,
            "settings": dataclasses.asdict(self.settings),
            "recipe": self.recipe,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CompNet":
        config = dict(config)
        names = [field.name for field in dataclasses.fields(Settings)]
        settings = migrations.saved_settings(config.pop("settings"), config.pop("format_version"), names)
        extractor = keras.saving.deserialize_keras_object(config.pop("extractor"))
        return cls(extractor, settings=Settings(**settings), **config)
