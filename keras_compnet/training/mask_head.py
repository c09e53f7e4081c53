"""Fits the mask head, its projections and the auxiliary classifier to features of synthetic samples."""

import warnings
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops
from scipy import linalg
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from keras_compnet._backend import devices
from keras_compnet._core.types import Tensor
from keras_compnet.layers.mask_head import MaskHead, compressed

_EPOCHS, _BATCH, _FEWEST_TO_CLASSIFY = 24, 32, 48
# An edge cuts the object if that goes on by this log ratio.
_CUT = 0.1


def fit_projection(features: np.ndarray, units: int) -> tuple[np.ndarray, np.ndarray]:
    """Its centre and its axes."""
    vectors = devices.to_numpy(compressed(features)).reshape(-1, features.shape[-1])
    centre, size = vectors.mean(axis=0), vectors.shape[1]
    covariance = ((vectors - centre).T @ (vectors - centre) / len(vectors)).astype("float64")
    variances, axes = linalg.eigh(covariance, subset_by_index=(size - units, size - 1))
    variances = np.maximum(variances, 1e-6 * variances.max() + 1e-12)
    return centre, (axes * variances**-0.25 / np.sqrt(np.sqrt(variances).mean())).astype("float32")


def _map_loss(truth: Tensor, odds: Tensor) -> Tensor:
    """Only where the object is: behind it or before it, anything else looks the same."""
    return ops.mean(truth[..., 1] * ops.softplus(odds) - truth[..., 0] * odds, axis=(1, 2))


def _truncation_loss(growth: Tensor, odds: Tensor) -> Tensor:
    return ops.mean(ops.softplus(odds) - ops.cast(growth > _CUT, "float32") * odds, axis=1)


def _delta_loss(growth: Tensor, deltas: Tensor) -> Tensor:
    return 3 * ops.mean(ops.cast(growth > _CUT, "float32") * ops.abs(deltas - growth), axis=1)


@devices.retracing_unreported()
def fit_mask_head(
    inputs: Sequence[np.ndarray], masks: np.ndarray, growth: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """`masks` hold each cell's share of hidden object, and of object. `growth` takes a box to the whole one."""
    head = MaskHead([one.shape[-1] for one in inputs[:2]], int(rng.integers(2**31)))
    symbols = [keras.Input(one.shape[1:], dtype="float32") for one in inputs]
    model, steps = keras.Model(symbols, head(symbols)), _EPOCHS * max(1, len(masks) // _BATCH)
    rate = keras.optimizers.schedules.CosineDecay(1e-4, steps - steps // 10, 0, "rate", 3e-3, steps // 10)
    losses = [_map_loss, _truncation_loss, _delta_loss]
    model.compile(keras.optimizers.AdamW(rate, weight_decay=0.05), losses, auto_scale_loss=False)
    targets = masks / masks[..., 1].mean(), *[np.log1p(np.maximum(growth, 0))] * 2
    order = np.concatenate([rng.permutation(len(masks)) for _ in range(_EPOCHS)])
    for rows in np.resize(order, (steps, _BATCH)):
        model.train_on_batch(*([one[rows].astype("float32") for one in part] for part in (inputs, targets)))
    return head.get_weights()


def fit_classifier(features: np.ndarray, labels: np.ndarray, classes: int) -> list[np.ndarray]:
    """Its kernel, and which classes it knows: those with enough samples, if there are two."""
    kernel, known = (
        np.zeros((classes, features.shape[1])),
        np.bincount(labels, minlength=classes) >= _FEWEST_TO_CLASSIFY,
    )
    if known.sum() < 2:
        return [kernel, np.zeros(classes)]
    rows = known[labels]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found = LogisticRegression(C=0.1, class_weight="balanced", max_iter=300).fit(features[rows, :-1], labels[rows])
    weights = np.column_stack([found.coef_, found.intercept_])
    kernel[known] = weights if known.sum() > 2 else np.concatenate([-weights, weights]) / 2
    return [kernel, known.astype(float)]
