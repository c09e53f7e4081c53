"""The compositional classifier."""

import dataclasses
import functools
import inspect
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_compnet import batches, checks, training
from keras_compnet.caching import CachedBatches, FeatureCache, as_cache, feature_function
from keras_compnet.explanation import Explanation, explanation_of
from keras_compnet.initialization.joint import adapt_head
from keras_compnet.layers.joint_head import JointHead
from keras_compnet.layers.part_model import PartModel
from keras_compnet.losses import ClassLoss, MixtureLoss
from keras_compnet.math import Tensor
from keras_compnet.recipes import Settings
from keras_compnet.regularizers import squared_weights
from keras_compnet.training import PerExample

FORMAT_VERSION = 1
_TERMS = ("class_loss", "weight_loss", "vmf_loss", "mixture_loss")
_DEFAULT_LEARNING_RATE = 1e-4

# Keras hands `compute_loss` only the probabilities, so `call` leaves the rest here. Replicas are threads.
_last_pass = threading.local()


@keras.saving.register_keras_serializable(package="keras_compnet")
class CompNet(keras.Model):
    """A backbone with a compositional head. Make one with `build_compnet`.

    Takes RGB images in 0..255, or `{"images": ..., "hidden": ...}` with masks of known occlusion, and
    returns class probabilities.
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
        return bool(batches.to_numpy(self.head.adapted.value))

    @property
    def rejection_threshold(self) -> float | None:
        threshold = float(batches.to_numpy(self.head.rejection_threshold.value))
        return threshold if threshold <= 0 else None

    def _require_adapted(self) -> None:
        if not self.adapted:
            raise RuntimeError("This model has seen no training images yet. Call `fit` or `adapt` first.")

    def _check(self, x: Any, y: Any = None, *, labelled: bool, steps: int | None = None) -> None:
        """Read through data that can be read again, so that bad input stops before it does harm."""
        if batches.is_rereadable(x):
            steps = steps or (1 if batches.is_endless(x) else None)
            deque(self._read(x, y, 256, steps, labelled=labelled), maxlen=0)

    def _read(self, *source: Any, labelled: bool) -> Iterator[batches.Batch]:
        return training.checked(batches.read(*source), self.image_shape, self.num_classes if labelled else None)

    def _details(self, inputs: Any) -> dict[str, Tensor]:
        inputs = inputs if isinstance(inputs, Mapping) else {"images": inputs}
        if "features" in inputs:
            features = inputs["features"]
        else:
            features = self.extractor(ops.cast(inputs["images"], "float32"))
        return self.head(keras.tree.flatten(features), hidden=inputs.get("hidden"))

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, np.ndarray):
            self._require_adapted()
            self._check(inputs, labelled=False)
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
        source = batches.with_hidden(x, hidden), y, batch_size, steps
        self._adapt(source, occluder_images, as_cache(cache), verbose)

    def _adapt(self, source: tuple, occluder_images: Any, cache: FeatureCache | None, verbose: Any) -> None:
        batches.require_rereadable(source[0])
        head, read = self._new_head(), functools.partial(batches.read, *source)
        extract = feature_function(self.extractor, cache)
        adapt_head(
            head, extract, read, self.class_names, self.image_shape, occluder_images, source[2], self.seed, verbose
        )
        self.head.set_weights(head.get_weights())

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
        x, y, weights = batches.with_hidden(options["x"], hidden), options["y"], options["sample_weight"]
        x, y, weights = (np.asarray(part) if isinstance(part, list) else part for part in (x, y, weights))
        validation, steps, size = options["validation_data"], options["steps_per_epoch"], options["batch_size"] or 32
        if options["validation_split"] and validation is None:
            (x, y, weights), validation = training.split_off_validation((x, y, weights), options["validation_split"])
            validation = keras.utils.pack_x_y_sample_weight(*validation)
        if validation is not None:
            val_x, val_y, val_weights = keras.utils.unpack_x_y_sample_weight(validation)
            self._check(val_x, val_y, labelled=True, steps=options["validation_steps"])

        source = x, y, size, None if batches.has_length(x) else steps, weights
        if not self.adapted:
            training.restore_backups(self, options["callbacks"])
        if self.adapted:
            self._check(x, y, labelled=True, steps=steps)
        else:
            self._adapt(source, None, cache, options["verbose"])
        if cache:
            seed = self.seed if options["shuffle"] else None
            x, y, weights = CachedBatches(cache, self.extractor, self._read(*source, labelled=True), seed), None, None
            if validation is not None:
                val_size = options["validation_batch_size"] or size
                read = self._read(val_x, val_y, val_size, options["validation_steps"], val_weights, labelled=True)
                validation = CachedBatches(cache, self.extractor, read)
        options.update(x=x, y=y, sample_weight=weights, validation_data=validation, validation_split=0.0)
        return super().fit(**options)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        # `fit` passes this flag for validation data, which it has checked already.
        if "_use_cached_eval_dataset" not in kwargs:
            self._require_adapted()
            self._check(x, y, labelled=True, steps=kwargs.get("steps"))
        return super().evaluate(x, y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        self._require_adapted()
        self._check(x, labelled=False, steps=kwargs.get("steps"))
        return super().predict(np.asarray(x) if isinstance(x, list) else x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> np.ndarray:
        self._require_adapted()
        self._check(x, labelled=False)
        return super().predict_on_batch(x)

    def explain(self, x: Any, *, hidden: Any = None, batch_size: int = 32, cache: Any = None) -> Explanation:
        """Classify arrays or a dataset, and show where each image is hidden and where its evidence lies."""
        self._require_adapted()
        extract = feature_function(self.extractor, as_cache(cache))
        if self._untracked.explainer is None:
            self._untracked.explainer = _Explainer(self.head)
        outputs = []
        for batch in self._read(batches.with_hidden(x, hidden), None, batch_size, labelled=False):
            masks = () if batch.hidden is None else (batch.hidden.astype("float32"),)
            outputs.append(self._untracked.explainer.predict_on_batch((tuple(extract(batch.images)), *masks)))
        joined = {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}
        if not np.isfinite(joined["logits"]).all():
            raise ValueError("The model gave NaN scores: its training diverged, or its backbone overflows.")
        return explanation_of(joined, self.image_shape, self.rejection_threshold)

    def calibrate_rejection(self, x: Any, y: Any = None, *, false_rejection_rate: float = 0.05) -> None:
        """Set `rejection_threshold` on validation images of known classes. Labels are not needed.

        Images like these are then rejected at most at `false_rejection_rate`, on average.
        """
        rate = checks.between("false_rejection_rate", false_rejection_rate, 0, 1)
        scores = np.sort(
            np.concatenate(
                [self.explain(b.images, hidden=b.hidden).unknown_score for b in self._read(x, labelled=False)]
            )
        )
        # The split-conformal quantile, which holds for new images and not only for these.
        rank = int(np.ceil((len(scores) + 1) * (1 - rate) - 1e-9))
        if rank > len(scores):
            raise ValueError(
                f"A false rejection rate of {rate} needs at least {int(np.ceil(1 / rate - 1e-9)) - 1} validation "
                f"images. Add some or raise the rate. Received: {len(scores)} images"
            )
        self.head.rejection_threshold.assign(scores[rank - 1])

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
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
        if (version := config.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(f"This model has format {version}, newer than {FORMAT_VERSION}. Upgrade keras_compnet.")
        extractor = keras.saving.deserialize_keras_object(config.pop("extractor"))
        return cls(extractor, settings=Settings(**config.pop("settings")), **config)


class _Explainer(keras.Model):
    """Gives the head's outputs a compiled predict function on any backend."""

    def __init__(self, head: JointHead) -> None:
        super().__init__(dtype="float32", name="explainer")
        self.head = head
        self.built = True

    def call(self, inputs: tuple) -> dict[str, Tensor]:
        return self.head(list(inputs[0]), hidden=inputs[1] if len(inputs) > 1 else None)
