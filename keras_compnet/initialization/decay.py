"""Chooses how strongly the discriminant's trained correction is drawn back to the closed form."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from keras_compnet.initialization.regression import fit_blend

_DECAYS, _STEPS = (10.0, 1.0, 0.3, 0.1, 0.03), 25
# The weakest decay whose held-out cross-entropy is within this much of the best is chosen, since a weak one lets the
# epochs learn from augmented images, which the trial does not have.
_TOLERANCE = 0.02


class Examples(NamedTuple):
    inputs: np.ndarray  # (N, D), of the correction
    logits: np.ndarray  # (N, C), of the closed form
    labels: np.ndarray
    weights: np.ndarray


def _trained(examples: Examples, decay: float, start: np.ndarray) -> np.ndarray:
    """The correction that the epochs would end at."""
    targets = np.eye(examples.logits.shape[1], dtype="float32")[examples.labels]
    fixed = examples.logits + np.log1p(examples.weights @ targets)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(fixed + examples.inputs @ flat.reshape(start.shape).astype("float32"), axis=1)
        slope = examples.inputs.T @ (examples.weights[:, None] * (np.exp(logs) - targets))
        return decay * (flat @ flat) / 2 - examples.weights @ (targets * logs).sum(axis=1), slope.ravel() + decay * flat

    found = optimize.minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": _STEPS})
    return found.x.reshape(start.shape)


def _cross_entropy(held: Examples, correction: np.ndarray) -> float:
    """At the best temperature, since the held-out images are unlike the rest and would always call for less."""
    logits = held.logits + held.inputs @ correction
    logits = logits * fit_blend(logits[:, None], held.labels, held.weights, 1.0)
    return -np.average(special.log_softmax(logits, axis=1)[np.arange(len(logits)), held.labels], weights=held.weights)


def choose_decay(train: Examples, held: Examples) -> float:
    # The best correction lies in the span of the training inputs, which has far fewer dimensions than they have.
    variances, axes = linalg.eigh(train.inputs @ train.inputs.T)
    basis = train.inputs.T @ (axes / np.sqrt(np.maximum(variances, 1e-4 * variances.max() + 1e-12)))
    train, held = (one._replace(inputs=one.inputs @ basis) for one in (train, held))
    correction, losses = np.zeros((len(axes), train.logits.shape[1])), {}
    for decay in _DECAYS:
        correction = _trained(train, decay, correction)
        losses[decay] = _cross_entropy(held, correction)
    return min(decay for decay, loss in losses.items() if loss <= min(losses.values()) + _TOLERANCE)
