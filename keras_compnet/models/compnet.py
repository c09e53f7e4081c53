"""The compositional classifier. It owns the layers, and leaves the work to `inference` and `training`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_compnet._backend import devices
from keras_compnet._backend.compiling import BUILDING
from keras_compnet._backend.optimizer_state import reset_optimizer
from keras_compnet._core import checks
from keras_compnet._core.types import (
    AnyPath,
    Backbone,
    Config,
    DataSource,
    Inputs,
    Labels,
    Masks,
    Shape,
    Tensor,
    Verbosity,
)
from keras_compnet._inputs import reading
from keras_compnet._inputs.adapter import Data
from keras_compnet._inputs.labels import class_weights, judged_classes
from keras_compnet.backbones.caching import Cache, as_cache
from keras_compnet.backbones.extractor import copy_extractor
from keras_compnet.detection.batched_pass import detect
from keras_compnet.detection.detector import DetectionNetwork
from keras_compnet.detection.exporting import detection_model
from keras_compnet.frames import batched_pass
from keras_compnet.frames.box_head import BoxHead
from keras_compnet.frames.exporting import frame_model
from keras_compnet.frames.fitting import fit_box_head
from keras_compnet.head.compnet_head import head_with
from keras_compnet.inference import explaining, exporting
from keras_compnet.layers.base import Store
from keras_compnet.layers.part_model import PartModel
from keras_compnet.legacy.network import with_retired_weights
from keras_compnet.losses import ClassLoss
from keras_compnet.models import own_variables
from keras_compnet.models.adaptation import Adaptation, adaptation_of
from keras_compnet.models.blueprint import Blueprint, blueprint_of
from keras_compnet.models.guard import Guard
from keras_compnet.occlusion.generator import Occluders
from keras_compnet.structures.explanations import Explanation, FrameExplanation
from keras_compnet.training import editing, optimizers, rejection, stages, stock_callbacks
from keras_compnet.training.objective import Objective
from keras_compnet.training.own_occluders import OwnOccluders
from keras_compnet.training.session import FitSession
from keras_compnet.training.source import Source

Logs = float | list[float] | dict[str, float]


@keras.saving.register_keras_serializable(package="keras_compnet")
class CompNet(keras.Model):
    """A backbone with a compositional head. It takes the arguments of `build_compnet`, and so may a subclass.

    Takes RGB images in 0..255 and returns class probabilities. The images may come in a dict, as
    `"images"`, beside `"hidden"` (masks of known occlusion) and `"sizes"` (of padded crops).
    """

    def __init__(self, backbone: Backbone | Blueprint, *, name: str = "compnet", **options: Any) -> None:
        super().__init__(name=name, **{key: options.pop(key) for key in ("dtype", "trainable") if key in options})
        plan = backbone if isinstance(backbone, Blueprint) else blueprint_of(backbone, **options)
        self.extractor, self.settings, self.recipe, self.seed = plan.extractor, plan.settings, plan.recipe, plan.seed
        self.num_classes, self.image_shape = len(plan.class_names), plan.image_shape
        self.head = head_with(self.settings, self.num_classes, [grid.shape for grid in self.extractor.outputs])
        self.fence_finder, self.map_refiner = plan.pixel_networks()
        self.box_head = BoxHead(self.num_classes, self.head.shapes, name="box_head")
        self.detector = plan.detector(self.head.shapes)
        self.adapter = plan.adapter()
        self.occluders = OwnOccluders()
        self._objective = Objective(self.settings)
        self._guard = Guard(self.adapter, self.head, self.box_head, self._objective)
        # The extractor scales pixels before it lowers their precision.
        self.autocast = False
        self.build((None, *self.image_shape))

    def build(self, input_shape: Shape) -> None:
        """The layers are built when they are made."""

    @property
    def network(self) -> DetectionNetwork:
        crops = self.extractor, self.head, self.fence_finder, self.map_refiner, self.settings.fill_hidden
        frames = self.box_head, self.settings.keep_aspect, self.settings.check_boxes, self.detector
        return with_retired_weights(DetectionNetwork(*crops, *frames))

    @property
    def class_names(self) -> list[str]:
        return list(self.adapter.class_names)

    @property
    def heads(self) -> list[PartModel]:
        """The `kernels`, `mixtures` and `occluders` of each feature layer, finest grid first."""
        return list(self.head.parts)

    @property
    def adapted(self) -> bool:
        return bool(devices.to_numpy(self.head.adapted))

    @property
    def adaptation(self) -> Adaptation | None:
        """What `adapt` chose and measured, or None before it."""
        return adaptation_of(self.head, self.class_names, self.extractor) if self.adapted else None

    @property
    def rejection_threshold(self) -> float | None:
        return self.head.novelty.rejection_threshold

    @property
    def visible_only(self) -> bool:
        """Whether the boxes that it learnt from hold only what can be seen. False if it has seen no frames."""
        return bool(devices.to_numpy(self.box_head.visible_only))

    @property
    def has_detector(self) -> bool:
        """Whether it has learnt to `detect`."""
        return self.detector is not None and self.detector.ready

    # Keras's graph

    @property
    def input(self) -> keras.KerasTensor:
        return self.extractor.inputs[0]

    @functools.cached_property
    def output(self) -> keras.KerasTensor:
        # Not in the constructor: a saved model around this one finds its calls by their order.
        return self(self.input)

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return [self.input]

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return [self.output]

    @property
    def input_shape(self) -> Shape:
        return None, *self.image_shape

    @property
    def output_shape(self) -> Shape:
        return None, self.num_classes

    def compute_output_spec(self, inputs: Tensor, training: bool = False) -> keras.KerasTensor:
        return keras.KerasTensor((keras.tree.flatten(inputs)[0].shape[0], self.num_classes), "float32")

    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().__call__(self._guard.called_on(inputs), *args, **kwargs)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        self._guard.check_trace(training)
        probabilities, losses = self._objective.forward(self.network, inputs, training)
        self.add_loss(losses)
        return probabilities

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        adjusted = self._objective.adjusted(self.network, y_pred) if training else y_pred
        keras_loss = super().compute_loss(x, y, adjusted, sample_weight, training)
        terms = self._objective.terms(self.network, keras_loss, self.losses, x, y, y_pred, sample_weight, training)
        return self._objective.total(terms, y_pred, self._guard.session, training)

    def train_step(self, *arguments: Tensor) -> Tensor:
        """It takes `data`, or on JAX `state` and `data`."""
        return optimizers.slowed_step(self, super().train_step, arguments, self._objective.distiller)

    @property
    def metrics(self) -> list[keras.Metric]:
        return super().metrics + self._objective.trackers(self._guard.session)

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        # On JAX, a step can use only the variables that the model lists.
        return super().non_trainable_variables + getattr(self._objective.helper, "variables", [])

    # Training by gradients

    def compile(
        self,
        optimizer: keras.Optimizer | str | None = None,
        loss: Callable | str | None = None,
        loss_weights: Sequence[float] | None = None,
        metrics: Sequence | None = ("accuracy",),
        weighted_metrics: Sequence | None = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        """As in Keras, but it needs no arguments.

        Args:
            optimizer: By default Adam at 3e-4, or at 1e-3 with a trainable backbone; Adagrad at 0.01 for the paper
                recipe. A trainable backbone moves by at most `backbone_rate` times the steps of any optimizer.
            loss: The class term, by default `ClassLoss`. The model adds the others.
            metrics: By default, accuracy.
            loss_weights, weighted_metrics, run_eagerly, steps_per_execution, jit_compile, auto_scale_loss: As in Keras.

        >>> model.compile(keras.optimizers.AdamW(3e-4))
        """
        optimizer = optimizer or optimizers.default_optimizer(self.recipe, self._objective.distils(self.extractor))
        if self.num_classes == 1:
            metrics, weighted_metrics = map(optimizers.with_class_accuracy, (metrics, weighted_metrics))
        loss = ClassLoss(dtype="float32") if loss is None else loss
        execution = run_eagerly, steps_per_execution, jit_compile, auto_scale_loss
        super().compile(optimizer, loss, loss_weights, metrics, weighted_metrics, *execution)
        self._objective.distiller = None

    def fit(
        self,
        x: DataSource = None,
        y: Labels | None = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbosity = "auto",
        callbacks: stock_callbacks.Callbacks = None,
        validation_split: float = 0.0,
        validation_data: DataSource | None = None,
        shuffle: bool = True,
        class_weight: Mapping[int | str, float] | None = None,
        sample_weight: Tensor = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
        *,
        occluders: Occluders | None = None,
        occluder_images: DataSource | None = None,
        hidden: Masks | None = None,
        cache: Cache = None,
        adapt: bool = True,
    ) -> keras.callbacks.History:
        """As in Keras, after `adapt` on the training data if the model has not had it.

        An adapted model goes on from its weights, unless every class now has four times its earlier images.
        The first call also trains the map's refiner, on occluded copies of some of the images.
        A trainable backbone learns from occluded copies that each step makes, and `recalibrate` follows.
        Given a dataset of `data.from_boxes`, it also calls `learn_scenes`.

        Args:
            x, y, batch_size, epochs, verbose, callbacks, validation_split, validation_data, shuffle: As in Keras.
            sample_weight, initial_epoch, steps_per_epoch: Likewise.
            validation_steps, validation_batch_size, validation_freq: Likewise.
            class_weight: By class name or number.
            occluders, occluder_images: As for `adapt`. By default, the model's own.
            hidden: Masks of known occlusion, for an array `x`.
            cache: `True`, a folder or a `FeatureCache`. Every epoch then reuses the backbone's features, unless the
                images differ from pass to pass, as with random augmentation.
            adapt: If false, an adapted model never starts afresh, however many images there are.

        Returns:
            Keras's `History`, with each term of the loss.

        >>> model.compile()
        >>> model.fit(images, labels, epochs=2, cache=True, verbose=0).epoch
        [0, 1]
        """
        if not self.compiled:
            raise ValueError("Call `compile()` before `fit()`. It needs no arguments.")
        if not adapt:
            self._guard.require_adapted()
        own, size = self.occluders.updated(occluders, occluder_images, self.image_shape), batch_size or 32
        train = Data(self.adapter.labelled(x, hidden), y, size, steps_per_epoch, sample_weight)
        held_out = Data(validation_data, None, validation_batch_size or size, validation_steps)
        run, replicas = range(initial_epoch, epochs), devices.replicas(self)
        session = FitSession.of(self.adapter, replicas, train, held_out, validation_split, run)
        source = self._source(train, own, verbose, cache)._replace(read=session.read)
        new_occluders = occluders is not None and not own.restores(self.occluders)
        stages.check_fit(self.network, source, new_occluders)
        weights, callbacks = class_weights(class_weight, self.class_names), stock_callbacks.ready_to_monitor(callbacks)
        session.check(self.adapted)
        # The teacher is copied before a backup is restored, so that a resumed run has that of the interrupted one.
        distiller = self._objective.new_distiller(self, own)
        iteration = int(devices.to_numpy(self.optimizer.iterations))
        with self._guard.fitting(session):
            stock_callbacks.restore_backups(self, callbacks)
            asked = adapt, new_occluders, weights or {}, self.settings.occluded_share
            afresh, copies, ending = stages.before_epochs(self.network, session, source, *asked)
            if afresh:
                reset_optimizer(self)
            self.occluders = own
            self._guard.begin_epochs(self.network, ending, callbacks)
            if source.cache:
                session.use_cache(self.network, source.cache, self.seed if shuffle else None)
            if distiller:
                distiller.begin(self.optimizer, iteration, session.steps_per_epoch, run)
            arguments = session.arguments(shuffle, lambda: self.stop_training)
            with self._objective.using(self, distiller, copies), arguments as data:
                data |= {"batch_size": batch_size, "validation_batch_size": validation_batch_size}
                data |= {"validation_freq": validation_freq, "class_weight": weights}
                history = super().fit(**data, verbose=verbose, callbacks=callbacks)
        ending.after_epochs(self.network)
        return history

    def train_on_batch(
        self,
        x: Inputs,
        y: Labels | None = None,
        sample_weight: Tensor = None,
        class_weight: Mapping[int | str, float] | None = None,
        return_dict: bool = False,
    ) -> Logs:
        weights = class_weights(class_weight, self.class_names)
        with self._guard.checking(self, Data(x, y, weights=sample_weight), labelled=True) as x:
            if self.compiled:
                stages.mark_stale(self.network)
                self._objective.join_open_run(self)
            return super().train_on_batch(x, y, sample_weight, weights, return_dict)

    # Training in closed form

    def _source(self, data: Data, occluders: OwnOccluders, verbose: Verbosity, cache: Cache = None) -> Source:
        read = functools.partial(self.adapter.for_backbone, *data, labelled=True)
        size, distils = checks.count("batch_size", data.batch_size), self._objective.distils(self.extractor)
        return Source(read, self.class_names, occluders, size, self.seed, verbose, as_cache(cache), distils)

    def adapt(
        self,
        x: DataSource,
        y: Labels | None = None,
        *,
        occluders: Occluders | None = None,
        occluder_images: DataSource | None = None,
        hidden: Masks | None = None,
        batch_size: int = 32,
        steps: int | None = None,
        cache: Cache = None,
        verbose: Verbosity = "auto",
    ) -> None:
        """Fit the whole head in closed form. If anything fails, the model is left as it was.

        Given a dataset of `data.from_boxes`, it also does what `learn_scenes` does.

        Args:
            x, y: Images and labels, or a batched `tf.data.Dataset` or `PyDataset` of both. It must be rereadable.
            occluders: Your own textures and cut-outs, which join the drawn occluders: a folder, paths, uint8 arrays of
                any size, or an `OcclusionGenerator`. A picture with a transparent background is a cut-out.
                The model uses them from then on, unless it is given others. Its files do not hold them, so a loaded
                model asks for them again where it needs them.
            occluder_images: Images without objects, of the model's size, for the occluder model alone. Kept likewise.
            hidden: Masks of known occlusion, for an array `x`.
            batch_size: Images in each call of the backbone.
            steps: The most batches to read from a dataset.
            cache: `True`, a folder or a `FeatureCache`, to keep the backbone's features.
            verbose: Whether to show progress.

        >>> model.adapt(images, labels, verbose=0)
        >>> model.adaptation.images_per_class
        {'boat': 16, 'bus': 16, 'car': 16}
        """
        reading.require_rereadable(x)
        kept = self.occluders if occluders is None and occluder_images is None else OwnOccluders()
        own = kept.updated(occluders, occluder_images, self.image_shape)
        data = Data(self.adapter.labelled(x, hidden), y, batch_size, steps)
        stages.adapt(self.network, x, self._source(data, own, verbose, cache))
        self.occluders = own
        reset_optimizer(self)

    def recalibrate(
        self,
        x: DataSource,
        y: Labels | None = None,
        *,
        occluders: Occluders | None = None,
        occluder_images: DataSource | None = None,
        hidden: Masks | None = None,
        batch_size: int = 32,
        steps: int | None = None,
        verbose: Verbosity = "auto",
    ) -> None:
        """Fit the occluders, discriminant, prior, temperature, map and unknown score to a trained backbone.

        The mixtures keep what they have learnt. So do the discriminant and the temperature, if the backbone has just
        been fine-tuned on fewer than 1,024 images.
        `fit` does this at its end and for each checkpoint. Call it yourself after `train_on_batch`.

        Args:
            x, y: The training data, as for `adapt`.
            occluders, occluder_images: As for `adapt`. By default, the model's own.
            hidden, batch_size, steps, verbose: As for `adapt`.

        >>> model.recalibrate(images, labels, verbose=0)
        """
        self._guard.require_adapted()
        own = self.occluders.updated(occluders, occluder_images, self.image_shape)
        data = Data(self.adapter.labelled(x, hidden), y, batch_size, steps)
        stages.recalibrate(self.network, x, self._source(data, own, verbose))
        self.occluders = own

    def learn_scenes(
        self,
        boxes: DataSource,
        *,
        samples: int | None = None,
        occluders: Occluders | None = None,
        batch_size: int = 32,
        verbose: Verbosity = "auto",
    ) -> None:
        """Learn from frames what `explain_boxes` needs: the objects' masks, real occluders, and what is in front.

        `fit` and `adapt` do this when their dataset comes from `data.from_boxes`. Call it for a model that learnt its
        classes from crops. A model with a detector also learns to detect their classes.

        Args:
            boxes: What `data.from_boxes` returned. Its classes are matched to the model's by name.
            samples: The most copy-paste samples to learn from, which set the time that it takes. By default 4,096.
            occluders, batch_size, verbose: As for `recalibrate`.

        >>> from keras_compnet import data
        >>> model.learn_scenes(data.from_boxes("frames", class_names=model.class_names), verbose=0)
        """
        source = self._source(Data(boxes, None, batch_size), self.occluders.updated(occluders), verbose)
        samples = None if samples is None else checks.count("samples", samples)
        if not stages.learn_frames(self.network, fit_box_head, boxes, source, samples):
            raise ValueError(f"`boxes` must be what `data.from_boxes` returned. Received: a {type(boxes).__name__}")
        self.occluders = source.occluders

    def add_images(
        self,
        x: DataSource,
        y: Labels | None = None,
        *,
        occluders: Occluders | None = None,
        occluder_images: DataSource | None = None,
        hidden: Masks | None = None,
        batch_size: int = 32,
        cache: Cache = None,
        verbose: Verbosity = "auto",
    ) -> Self:
        """Learn further images of any of the model's classes in closed form, without the earlier ones.

        Each counts as much as an earlier image. Whitening and calibration stay.

        Args:
            x, y: Images and labels, as for `adapt`. Labels may also be class names.
            occluders, occluder_images, hidden, batch_size, cache, verbose: As for `adapt`.

        Returns:
            This model, changed.

        >>> more, kinds = draw_objects(12, size=32, num_classes=3, seed=2)
        >>> model.add_images(more[kinds == 1], ["bus"] * 4, verbose=0).adaptation.images_per_class
        {'boat': 16, 'bus': 20, 'car': 16}
        """
        self._guard.require_adapted()
        reading.require_rereadable(x)
        data = Data(self.adapter.labelled(x, hidden), judged_classes(y, self.class_names), batch_size)
        own = self.occluders.updated(occluders, occluder_images, self.image_shape)
        stages.add_images(self.network, self._source(data, own, verbose, cache))
        self.occluders = own
        reset_optimizer(self)
        return self

    def add_classes(
        self,
        x: DataSource,
        y: Labels | None = None,
        *,
        class_names: Sequence[str] | None = None,
        occluders: Occluders | None = None,
        occluder_images: DataSource | None = None,
        hidden: Masks | None = None,
        batch_size: int = 32,
        cache: Cache = None,
        verbose: Verbosity = "auto",
    ) -> Self:
        """Learn further classes, without the images of the old ones. A detector learns them too, if `x` has frames.

        Args:
            x, y: Images of the new classes. A loader's dataset brings their names. Other labels are new names, or
                continue the numbering, or count `class_names` from zero.
            class_names: Of the new classes alone.
            occluders, occluder_images, hidden, batch_size, cache, verbose: As for `adapt`.

        Returns:
            A new, uncompiled model.

        >>> more, kinds = draw_objects(48, size=32, num_classes=4)
        >>> model.add_classes(more[kinds == 3], ["locomotive"] * 12, verbose=0).class_names
        ['boat', 'bus', 'car', 'locomotive']
        """
        self._guard.require_adapted()
        own = self.occluders.updated(occluders, occluder_images, self.image_shape)
        inputs = self.adapter.inputs(x, hidden)
        read = functools.partial(self.adapter.for_backbone, inputs, y, batch_size, labelled=False)
        names, renumbered = editing.new_classes(x, read, self.class_names, class_names)
        model = self._with_classes([*self.class_names, *names], own)
        source = Source(renumbered, names, own, batch_size, self.seed, verbose, as_cache(cache))
        editing.add(model.network, self.network, x, source, model.class_names)
        return model

    def remove_classes(self, classes: str | int | Sequence[str | int]) -> Self:
        """Forget classes. The rest are renumbered in their order.

        Args:
            classes: A name or a label, or a list of them.

        Returns:
            A new, uncompiled model.

        >>> model.remove_classes("bus").class_names
        ['boat', 'car']
        """
        self._guard.require_adapted()
        labels = editing.remaining_labels(self.class_names, classes)
        model = self._with_classes([self.class_names[label] for label in labels], self.occluders)
        editing.keep(model.network, self.network, labels)
        return model

    def _with_classes(self, class_names: list[str], occluders: OwnOccluders) -> Self:
        """A copy that has learnt nothing but its backbone."""
        settings = editing.settings_for(self.settings, self.head, len(class_names))
        heads = editing.dense_heads_for(self.detector, len(class_names) > self.num_classes)
        plan = Blueprint(copy_extractor(self.extractor), class_names, settings, self.recipe, self.seed, heads)
        copy = type(self)(plan, **Blueprint.others(self.get_config()))
        copy.occluders = occluders
        return copy

    def calibrate_rejection(self, x: DataSource, *, false_rejection_rate: float = 0.05) -> None:
        """Set `rejection_threshold`, above which `explain` marks an image as rejected.

        Args:
            x: Validation images of known classes.
            false_rejection_rate: Images like these are then rejected at most at this rate, on average.

        >>> model.calibrate_rejection(draw_objects(30, size=32, num_classes=3, seed=1)[0], false_rejection_rate=0.1)
        >>> model.explain(np.full((1, 32, 32, 3), 255)).rejected.tolist()
        [True]
        """
        rate = checks.between("false_rejection_rate", false_rejection_rate, 0, 1)
        self._guard.require_calibrated()
        rejection.set_threshold(self.network, self.adapter.read(self.adapter.inputs(x), labelled=False), rate)

    # Inference

    def evaluate(
        self,
        x: DataSource = None,
        y: Labels | None = None,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        sample_weight: Tensor = None,
        steps: int | None = None,
        callbacks: stock_callbacks.Callbacks = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Logs:
        validating = self._guard.session.validating() if self._guard.session else contextlib.nullcontext()
        data = Data(x, y, batch_size or 32, steps, sample_weight)
        with self._guard.checking(self, data, labelled=True) as x, validating:
            return super().evaluate(x, y, batch_size, verbose, sample_weight, steps, callbacks, return_dict, **kwargs)

    def test_on_batch(
        self, x: Inputs, y: Labels | None = None, sample_weight: Tensor = None, return_dict: bool = False
    ) -> Logs:
        with self._guard.checking(self, Data(x, y, weights=sample_weight), labelled=True) as x:
            return super().test_on_batch(x, y, sample_weight, return_dict)

    def predict(
        self,
        x: DataSource,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        callbacks: stock_callbacks.Callbacks = None,
    ) -> np.ndarray:
        self._guard.require_calibrated()
        with self._guard.checking(self, Data(x, None, batch_size or 32, steps), labelled=False) as x:
            probabilities = super().predict(x, batch_size, verbose, steps, callbacks)
        return checks.finite_scores(probabilities)

    def make_predict_function(self, force: bool = False) -> object:
        with BUILDING:  # Or threads that make their first call together would each trace their own.
            return super().make_predict_function(force)

    def predict_on_batch(self, x: Inputs) -> np.ndarray:
        self._guard.require_calibrated()
        with self._guard.checking(self, Data(x), labelled=False) as x:
            return checks.finite_scores(super().predict_on_batch(x))

    def explain(
        self,
        x: DataSource,
        *,
        labels: Labels | None = None,
        hidden: Masks | None = None,
        batch_size: int = 32,
        cache: Cache = None,
    ) -> Explanation:
        """Classify images, and show where each is hidden and where its evidence lies.

        Args:
            x: Images, or a batched dataset.
            labels: Each image's class, as a number or a name, or -1 if it is not known. The maps and the unknown score
                are then those of that class. `labels` and `probabilities` in the result stay the model's own.
            hidden, batch_size, cache: As for `adapt`.

        Returns:
            An `Explanation` with a row for each image.

        >>> model.explain(images[:2]).occlusion.shape
        (2, 32, 32)
        """
        self._guard.require_calibrated()
        if reading.is_empty(x):
            return explaining.of_no_images(self.network)
        source = self.adapter.read(self.adapter.inputs(x, hidden), None, batch_size, labelled=False)
        given = judged_classes(labels, self.class_names)
        with self.network.on_one_device() as network:
            return explaining.explain(network, source, given, as_cache(cache))

    def explain_boxes(
        self,
        frame: Tensor,
        boxes: Tensor,
        labels: Labels | None = None,
        *,
        masks: Tensor = None,
        visible_only: bool | None = None,
        batch_size: int = 32,
    ) -> FrameExplanation:
        """Give each box of a frame its class, how much of it is hidden, and by which other box.

        Args:
            frame: One RGB image in 0..255, of any size.
            boxes: `(N, 4)` of left, top, right and bottom, in pixels; or `supervision.Detections`.
            labels: As for `explain`.
            masks: A segmenter's visible masks, boolean `(N, H, W)`, to complete. An empty one is not known. By default,
                those of the `Detections`.
            visible_only: The boxes hold only what can be seen, as a detector's do. Estimate the whole ones.
                By default, the boxes are of the kind that the model learnt from: see its `visible_only`.
            batch_size: Boxes in each call of the backbone.

        Returns:
            A `FrameExplanation` with a row for each box.

        >>> found = model.explain_boxes(np.hstack(images[:2]), [[0, 0, 32, 32], [32, 0, 64, 32]])
        >>> found.occluded_by.tolist(), found.visible_masks.shape
        ([-1, -1], (2, 32, 64))
        """
        self._guard.require_calibrated(frames=True)
        visible_only = self._guard.kind_of_box(visible_only)
        given = judged_classes(labels, self.class_names)
        with self.network.on_one_device() as network:
            return batched_pass.explain_boxes(network, frame, boxes, given, masks, visible_only, batch_size)

    def detect(self, frame: Tensor, threshold: float = 0.5, *, batch_size: int = 32) -> FrameExplanation:
        """Find the objects in a frame, each with its whole box, its masks and its hidden share.

        Args:
            frame: One RGB image in 0..255, of any size.
            threshold: The lowest score to keep. A score estimates the probability that a detection is right.
            batch_size: Boxes in each call of the backbone.

        Returns:
            A `FrameExplanation` with `scores`, the best detection first.

        >>> frames = keras_compnet.data.from_boxes("frames", image_size=(32, 32))
        >>> model = keras_compnet.build_compnet(backbone, class_names=frames.class_names, detector=True)
        >>> model.adapt(frames.train, verbose=0)
        >>> model.detect(keras_compnet.data.read_image("frames/images/0.png")).visible_masks.shape[1:]
        (48, 80)
        """
        self._guard.require_detector(self.detector)
        self._guard.require_calibrated(frames=True)
        with self.network.on_one_device() as network:
            return detect(network, frame, threshold, batch_size)

    def summary(
        self,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
        layer_range: Sequence[str] | None = None,
    ) -> None:
        """Keras's table, and then `adaptation`.

        Args:
            line_length, positions, print_fn, expand_nested, show_trainable, layer_range: As in Keras.

        >>> model.summary()  # doctest: +ELLIPSIS
        Model: "compnet"
        ...
        Images for each class: 'boat' 16, ...
        Pixel scaling: left to the first layer, Rescaling ...
        """
        super().summary(line_length, positions, print_fn, expand_nested, show_trainable, layer_range)
        (print_fn or print)(str(self.adaptation or "Not adapted yet."))

    # Files

    def export(
        self,
        filepath: AnyPath,
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Sequence | None = None,
        *,
        occlusion_map: bool = False,
        unknown_score: bool = False,
        known_masks: bool = False,
        boxes: bool = False,
        visible_only: bool | None = None,
        detect: bool = False,
        threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        """As in Keras, for float32 RGB in 0..255. The export carries `class_names`.

        Args:
            filepath, verbose, input_signature, **kwargs: As in Keras.
            format: By default "onnx" for a `.onnx` file, "litert" for a `.tflite` one, and otherwise a SavedModel.
            occlusion_map: Give the outputs `probabilities` and `occlusion`, and not the probabilities alone.
            unknown_score: Likewise for `unknown_score` and, if there is a `rejection_threshold`, `rejected`.
            known_masks: Take a second input `hidden`: `(batch, height, width)` float32 masks of known occlusion.
            boxes: Take one `frame` of any size and its `boxes`, and give the fields of `explain_boxes`.
            visible_only: For those boxes, as for `explain_boxes`.
            detect, threshold: Take one `frame` of any size, and give the fields of `detect` at that threshold.

        >>> model.export("served", verbose=False)
        """
        if detect:
            self._guard.require_detector(self.detector)
        self._guard.require_calibrated(frames=boxes or detect)
        visible_only = self._guard.kind_of_box(visible_only) if boxes else bool(visible_only)
        least = checks.share("threshold", threshold) if detect else None
        signature = exporting.Signature(occlusion_map, unknown_score, known_masks, boxes, visible_only, least)
        graph: Callable = detection_model if detect else frame_model if boxes else exporting.crop_model
        options = kwargs | {"input_signature": input_signature}
        exporting.export_model(graph, self.network.learnt(), self.class_names, signature, filepath, format, options)
        if verbose or verbose is None:
            print(f"Saved {filepath}")

    def save(self, filepath: AnyPath, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any) -> None:
        write = functools.partial(super().save, overwrite=overwrite, zipped=zipped, **kwargs)
        self._guard.save(self.network, write, filepath, overwrite)

    def save_weights(self, filepath: AnyPath, overwrite: bool = True, max_shard_size: float | None = None) -> None:
        write = functools.partial(super().save_weights, overwrite=overwrite, max_shard_size=max_shard_size)
        self._guard.save(self.network, write, filepath, overwrite)

    def quantize(self, mode: str | None = None, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(exporting.NO_QUANTIZATION)

    def save_own_variables(self, store: Store) -> None:
        super().save_own_variables(store)
        own_variables.save(store, self, self.box_head, self.occluders)

    def load_own_variables(self, store: Store) -> None:
        saved = {key: np.asarray(store[key]) for key in list(store.keys())}
        self.occluders = self.occluders.loaded(own_variables.load(saved, self, self.network))
        super().load_own_variables(saved)

    def get_compile_config(self) -> Config | None:
        return optimizers.portable(super().get_compile_config())

    def compile_from_config(self, config: Config) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def get_config(self) -> Config:
        heads = self.detector.count if self.detector else 0
        plan = Blueprint(self.extractor, self.class_names, self.settings, self.recipe, self.seed, heads)
        return plan.get_config() | {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(Blueprint.from_config(config), **Blueprint.others(config))
