"""The loss of a `CompNet`: `L_class + γ1 L_weight + γ2 L_vmf + γ3 L_mix`, regularizers and the terms of fine-tuning."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence

import keras
from keras import ops

from keras_compnet._backend import devices
from keras_compnet._core.math import class_probabilities, one_hot
from keras_compnet._core.types import Tensor
from keras_compnet.inference.network import Network, Outputs
from keras_compnet.layers.base import Float32Layer
from keras_compnet.losses import MixtureLoss
from keras_compnet.regularizers import squared_weights
from keras_compnet.training.cell_loss import cell_error
from keras_compnet.training.distillation import Distiller
from keras_compnet.training.occluded_copies import OccludedCopies
from keras_compnet.training.optimizers import suit_warm_up
from keras_compnet.training.own_occluders import OwnOccluders
from keras_compnet.training.recipes import Settings
from keras_compnet.training.session import FitSession

TERMS = ("class_loss", "weight_loss", "vmf_loss", "mixture_loss", "regularization_loss")


class _PerExample(keras.losses.Loss):
    """Reduces ready values as Keras reduces any loss, across sample weights and replicas."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def _details(network: Network, inputs: Tensor, distiller: Distiller | None = None) -> Outputs:
    parts = dict(inputs) if isinstance(inputs, Mapping) else {"images": inputs}
    hints = parts.get("hidden"), parts.get("sizes")
    if "features" in parts:
        return network.judge(keras.tree.flatten(parts["features"]), *hints)
    return (
        distiller.forward(network, parts["images"], *hints) if distiller else network.forward(parts["images"], *hints)
    )


class Objective:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.distiller: Distiller | None = None  # that of a run of fine-tuning
        self.copies: OccludedCopies | None = None  # those of a `fit` with a frozen backbone
        self._retired = Float32Layer.retired
        self._trackers = [keras.metrics.Mean(name=name, dtype="float32") for name in TERMS]
        # Keras hands `compute_loss` only the probabilities, so `forward` leaves the rest here. Replicas are threads.
        self._last = threading.local()

    @property
    def helper(self) -> Distiller | OccludedCopies | None:
        """What gives the training steps their occluded images. It has `variables`, `trackers` and a `step`."""
        return self.distiller or self.copies

    def distils(self, extractor: keras.Model) -> bool:
        return bool(extractor.trainable_weights and self.settings.restoration_weight)

    def new_distiller(self, model: keras.Model, occluders: OwnOccluders) -> Distiller | None:
        if not self.distils(model.extractor):
            return None
        with devices.scope_of(model):
            return Distiller(model.extractor, self.settings.occluded_share, occluders.pictures, model.seed)

    def use(self, model: keras.Model, distiller: Distiller | None) -> None:
        """Keras's graphs hold the distiller and an older file's fence finder, so they go when either changes."""
        retired = getattr(model.fence_finder, "retired", Float32Layer.retired)
        if distiller is not self.distiller or retired is not self._retired:
            self.distiller, self._retired = distiller, retired
            model.train_function = model.test_function = model.predict_function = None

    @contextlib.contextmanager
    def using(self, model: keras.Model, distiller: Distiller | None, copies: Sequence[Tensor]) -> Iterator[None]:
        """For the epochs of one `fit`. `copies` are the arrays of `OccludedCopies`, if there are any."""
        self.use(model, distiller)
        suit_warm_up(model)
        if copies:
            with devices.scope_of(model):
                self.copies = OccludedCopies(copies, int(devices.to_numpy(model.optimizer.iterations)))
            model.train_function = model.test_function = model.predict_function = None
        try:
            yield
        finally:
            self.use(model, None)
            if copies:
                self.copies = model.train_function = model.test_function = model.predict_function = None

    def join_open_run(self, model: keras.Model) -> None:
        """A loop of `train_on_batch` is one run, of unknown length, until the next `compile` or `fit`."""
        suit_warm_up(model)
        if self.distiller is None and (distiller := self.new_distiller(model, model.occluders)):
            distiller.begin(model.optimizer, int(devices.to_numpy(model.optimizer.iterations)), 0, range(0))
            self.use(model, distiller)

    def trackers(self, session: FitSession | None) -> list[keras.Metric]:
        # Validation images are not occluded, so they lack the helper's terms.
        is_training = session is not None and not session.is_validating
        return self._trackers + (self.helper.trackers if self.helper and is_training else [])

    def total(self, terms: Sequence[Tensor], y_pred: Tensor, session: FitSession | None, training: bool) -> Tensor:
        """The sum of the `terms`, each of which it logs."""
        ones = ops.ones_like(y_pred[:, 0])
        # A loss is divided by the number of replicas, and so is the mean of ones.
        share = _PerExample(name="per_example", dtype="float32")(ones, ones)
        for tracker, term in zip(self.trackers(session), terms, strict=False):
            tracker.update_state(term / share, sample_weight=ops.sum(ones))
        if training and self.helper:
            # Counting in `forward` would have the replicas take turns, and mix up their `losses`.
            self.helper.step.assign_add(1.0)
        return sum(terms)

    def forward(self, network: Network, inputs: Tensor, training: bool) -> tuple[Tensor, list[Tensor]]:
        """The probabilities, and the terms that need no labels."""
        details = _details(network, inputs, self.distiller if training else None)
        network.head.regularize(details)
        probabilities = class_probabilities(details["logits"])
        unlabelled = [self.settings.vmf_weight * ops.mean(details["kernel_distance"])]
        if network.extractor.trainable_weights or network.head.discriminant:
            unlabelled.append(self._weight_loss(network))
        self._last.outputs, self._last.unlabelled = (probabilities, details), unlabelled
        return probabilities, unlabelled

    def _weight_loss(self, network: Network) -> Tensor:
        return self.settings.weight_decay * squared_weights(network.extractor) + network.head.decay_loss()

    def adjusted(self, network: Network, y_pred: Tensor) -> Tensor:
        """The probabilities that a training step's class loss gets: with the classes' sizes as their prior."""
        probabilities, details = vars(self._last).get("outputs", (None, Outputs()))
        if probabilities is not y_pred:
            return y_pred
        return class_probabilities(details["logits"] + network.head.class_prior.adjustment)

    def terms(
        self,
        network: Network,
        keras_loss: Tensor,
        added: Sequence[Tensor],
        x: Tensor,
        y: Tensor,
        y_pred: Tensor,
        weights: Tensor,
        training: bool,
    ) -> list[Tensor]:
        """The `TERMS` in order, then the helper's. `keras_loss` is the class term plus those `added`.

        The terms of `forward` are taken anew, since only now are the sample weights known.
        """
        probabilities, details = vars(self._last).pop("outputs", (None, None))
        details = details if probabilities is y_pred else _details(network, x)
        own = set(map(id, getattr(self._last, "unlabelled", [])))
        mean, ones = _PerExample(name="per_example", dtype="float32"), ops.ones_like(details["kernel_distance"])
        # Each replica takes its share of an added loss, as it does when Keras sums them.
        shares = [(id(loss) in own, ops.sum(ops.cast(loss, "float32")) * mean(ones, ones)) for loss in added]
        terms = [
            keras_loss - sum(share for _, share in shares),
            self._weight_loss(network) * mean(ones, ones),
            self.settings.vmf_weight * mean(ones, details["kernel_distance"], weights),
            self.settings.mixture_weight * MixtureLoss(dtype="float32")(y, details["visible_likelihood"], weights),
            sum((share for is_own, share in shares if not is_own), ops.zeros((), "float32")),
        ]
        if "restoration_error" in details:
            cells = cell_error(one_hot(y, y_pred), *details["cells"])
            terms.append(self.settings.restoration_weight * mean(ones, details["restoration_error"], weights))
            terms.append(self.settings.cell_weight * mean(ones, cells, weights))
        elif training and self.copies:
            terms.append(self.copies.loss(network.head) * mean(ones, ones))
        return terms
