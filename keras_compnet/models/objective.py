"""The forward pass of a `CompNet`, and the four terms of its loss."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

import keras
from keras import ops

from keras_compnet._core.types import Tensor
from keras_compnet._inputs import framing
from keras_compnet.losses import MixtureLoss
from keras_compnet.regularizers import squared_weights

if TYPE_CHECKING:
    from keras_compnet.models.compnet import CompNet

TERMS = ("class_loss", "weight_loss", "vmf_loss", "mixture_loss")

# Keras hands `compute_loss` only the probabilities, so `forward` leaves the rest here. Replicas are threads.
_last_pass = threading.local()


class _PerExample(keras.losses.Loss):
    """Reduces ready values as Keras reduces any loss, across sample weights and replicas."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def _details(model: CompNet, inputs: Tensor) -> dict[str, Tensor]:
    inputs = inputs if isinstance(inputs, Mapping) else {"images": inputs}
    sizes = inputs.get("sizes")
    if "features" in inputs:
        features = inputs["features"]
    elif sizes is None:
        features = model.extractor(ops.cast(inputs["images"], "float32"))
    else:
        features = model.extractor(framing.blank_padding(inputs["images"], sizes))
    extents = None if sizes is None else framing.extents_of(sizes, model.image_shape)
    return model.head.details(keras.tree.flatten(features), hidden=inputs.get("hidden"), extents=extents)


def forward(model: CompNet, inputs: Tensor) -> Tensor:
    details = _details(model, inputs)
    _last_pass.value = keras.activations.softmax(details["logits"]), details
    return _last_pass.value[0]


def total_loss(model: CompNet, class_loss: Tensor, x: Tensor, y: Tensor, y_pred: Tensor, weights: Tensor) -> Tensor:
    """`L_class + γ1 L_weight + γ2 L_vmf + γ3 L_mix`. Each term is logged with its weight applied."""
    probabilities, details = _last_pass.__dict__.pop("value", (None, None))
    details = details if probabilities is y_pred else _details(model, x)
    mean = _PerExample(name="per_example", dtype="float32")
    ones, settings = ops.ones_like(details["kernel_distance"]), model.settings
    terms = [
        class_loss,
        settings.weight_decay * squared_weights(model.extractor) * mean(ones, ones),
        settings.vmf_weight * mean(ones, details["kernel_distance"], weights),
        settings.mixture_weight * MixtureLoss(dtype="float32")(y, details["visible_likelihood"], weights),
    ]
    for tracker, term in zip(model._terms, terms, strict=True):
        # A loss is divided by the number of replicas, and so is the mean of ones.
        tracker.update_state(term / mean(ones, ones), sample_weight=ops.sum(ones))
    return sum(terms)
