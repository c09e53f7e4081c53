"""The small convex fits of the calibration. The larger two take fixed numbers of steps, so that they compile."""

import numpy as np
from keras import ops
from scipy import optimize, special

from keras_compnet._backend.compiling import compiled
from keras_compnet._core.math import first_maximum
from keras_compnet._core.types import Tensor

_LOG_TEMPERATURES, _BISECTIONS = (-3.0, 6.0), 16
# The mixtures keep at least this share of their own temperature, since only they reason about occluders.
_MIN_MIXTURE_WEIGHT = 0.2
_NEWTON_STEPS, _STEP_LENGTHS = 12, np.array([2, 1, 0.25, 0], "float32")


@compiled("scores", "labels", "weights")
def fit_temperatures(scores: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The cross-entropy of each candidate of `(N, candidates, C)` scores at its best temperature, and that one."""
    scores, shares = scores - ops.max(scores, axis=2, keepdims=True), weights[:, None] / ops.sum(weights)
    # Platt's correction keeps the temperature finite when every image is classified correctly.
    smoothing = 1 / (ops.sum(weights) + 2)
    own = ops.sum(scores * ops.one_hot(labels, scores.shape[2], dtype="float32")[:, None], axis=2)
    wanted = (1 - smoothing) * own + smoothing * ops.mean(scores, axis=2)

    def halve(_: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        middle, reach = state
        expected = ops.sum(ops.softmax(ops.exp(middle)[:, None] * scores) * scores, axis=2)
        return middle - reach * ops.sign(ops.sum(shares * (expected - wanted), axis=0)), reach / 2

    low, high = _LOG_TEMPERATURES
    start = tuple(ops.full(scores.shape[1:2], value, "float32") for value in ((low + high) / 2, (high - low) / 4))
    temperatures = ops.exp(ops.fori_loop(0, _BISECTIONS, halve, start)[0])
    losses = ops.logsumexp(temperatures[:, None] * scores, axis=2) - temperatures * wanted
    return ops.sum(shares * losses, axis=0), temperatures


@compiled("terms", "targets", "weights")
def fit_logistic(terms: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel, bias and predictions, by Newton's method on soft `targets`. Half the squared kernel is a penalty."""
    size = terms.shape[-1]
    flat, targets, weights = ops.reshape(terms, (-1, size)), ops.ravel(targets), ops.ravel(weights)
    # The terms are centred, since float32 would lose the curvature beside the means.
    mean = ops.mean(flat, axis=0)
    x = ops.transpose(ops.concatenate([flat - mean, ops.ones_like(flat[:, :1])], axis=1))
    penalty = ops.convert_to_tensor(np.append(np.ones(size), 1e-6).astype("float32"))

    def step(_: Tensor, known: Tensor) -> Tensor:
        odds = ops.matmul(known[None], x)
        likely = ops.sigmoid(odds)
        slope = ops.matmul(x, ops.transpose(weights * (likely - targets))) + (penalty * known)[:, None]
        curvature = ops.matmul(x * (weights * likely * (1 - likely)), ops.transpose(x)) + ops.diag(penalty)
        moves = ops.multiply(_STEP_LENGTHS[:, None], ops.transpose(ops.solve(curvature, slope)))
        tried, moved = known - moves, odds - ops.matmul(moves, x)
        losses = ops.sum(weights * (ops.softplus(moved) - targets * moved), axis=1)
        losses = losses + ops.sum(penalty * ops.square(tried), axis=1) / 2
        return ops.sum(first_maximum(-losses)[:, None] * tried, axis=0)

    found = ops.fori_loop(0, _NEWTON_STEPS, step, ops.zeros((size + 1,), "float32"))
    predictions = ops.reshape(ops.sigmoid(ops.matmul(found[None], x)), (-1, *terms.shape[1:-1]))
    return found[:-1], found[-1] - ops.sum(found[:-1] * mean), predictions


def fit_blend(terms: np.ndarray, labels: np.ndarray, weights: np.ndarray, start: float) -> np.ndarray:
    """Factors for `(N, terms, C)` scores, by cross-entropy. None is negative, and the first is a temperature."""
    terms, shares = (terms - terms.mean(axis=2, keepdims=True)).astype("float64"), weights / weights.sum()
    scales = np.sqrt(np.square(terms).mean(axis=(0, 2))) + 1e-9
    terms /= scales[:, None]
    wanted = (1 - 1 / (weights.sum() + 2)) * terms[np.arange(len(labels)), :, labels]

    def loss(factors: np.ndarray) -> tuple[float, np.ndarray]:
        logits = factors @ terms
        expected = np.einsum("ntc,nc->nt", terms, special.softmax(logits, axis=1))
        return shares @ (special.logsumexp(logits, axis=1) - wanted @ factors), shares @ (expected - wanted)

    first = start * scales[0] * np.eye(len(scales))[0]
    bounds = [(_MIN_MIXTURE_WEIGHT * one, None) for one in first]
    return optimize.minimize(loss, first, jac=True, bounds=bounds).x / scales
