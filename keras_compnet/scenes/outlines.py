"""Each class's shapes, learnt from boxes alone: what lies in a box and is unlike its margin is the object."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from keras_compnet._core.math import blur_matrix
from keras_compnet.initialization.clustering import cluster
from keras_compnet.scenes import geometry

SHAPES, SIDE = 4, 48
_RING, _COLOURS, _ROUNDS = 8, 32, 5
_WHOLE = SIDE + 2 * _RING
_AXES = (np.array([[1 / 3, 1 / 3, 1 / 3], [1.5, 0, -1.5], [-1, 2, -1]]) / 14).astype("float32")
_NEAR, _SMOOTH = blur_matrix(_WHOLE, 0.14), blur_matrix(SIDE, 0.025)
_INSIDE = np.s_[..., _RING:-_RING, _RING:-_RING]
_MOST_ODDS, _OBJECT_FLOOR, _SHAPE_FLOOR, _BORROWED = 3.0, 0.01, 0.04, 2.0
_CENTRE = 1 - np.linspace(-1, 1, SIDE) ** 4
# What is known of an object that has only a box: it fills the middle, and seldom the corners.
PLAIN_SHAPE = (0.15 + 0.75 * np.outer(_CENTRE, _CENTRE)).astype("float32")


class Colours:
    """A box and its margin, with each pixel assigned softly to colours sampled from them."""

    def __init__(self, picture: np.ndarray, box: np.ndarray) -> None:
        wide, size = geometry.grown(box, _RING / SIDE), (_WHOLE, _WHOLE)
        looks = geometry.view(picture, wide, size).reshape(-1, 3) @ _AXES.T
        self.seen = geometry.moved(np.ones((1, 1)), geometry.bounds(picture), wide, size)
        steps = np.arange(_COLOURS) + 0.5
        samples = looks[(steps * _WHOLE // _COLOURS * _WHOLE + steps * 0.618034 % 1 * _WHOLE // 1).astype(int)]
        logits = samples @ looks.T - np.square(samples).sum(axis=1, keepdims=True) / 2
        # The floor avoids denormal numbers, which are very slow.
        weights = np.exp(np.maximum(logits - logits.max(axis=0), -20))
        self.members = (weights / weights.sum(axis=0)).reshape(-1, *size)

    def odds(self, guess: np.ndarray, hidden: np.ndarray | float = 0.0) -> np.ndarray:
        """Log odds of each pixel's colour under the object and under the background near it, given a `guess`."""
        members, inside = self.members, np.pad(guess, _RING)
        seen = self.seen * (1 - np.pad(np.broadcast_to(hidden, guess.shape), _RING, "edge"))
        own = np.tensordot(members, (inside * seen).astype("float32")) + 1e-3
        around = _NEAR @ (members * (np.square(1 - inside) * seen).astype("float32")) @ _NEAR.T + 1e-5
        as_object = np.tensordot(own / own.sum(), members, 1)
        as_background = (members * around).sum(axis=0) / around.sum(axis=0)
        odds = np.log((as_object + _OBJECT_FLOOR / _COLOURS) / (as_background + _OBJECT_FLOOR / _COLOURS))
        return (np.clip(odds, -_MOST_ODDS, _MOST_ODDS) * seen)[_INSIDE]


def _softened(shapes: np.ndarray) -> np.ndarray:
    return _SHAPE_FLOOR + (1 - 2 * _SHAPE_FLOOR) * shapes


def posterior(shape: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """The probability that each pixel of one box is the object."""
    return special.expit(special.logit(_softened(shape)) + _SMOOTH @ odds @ _SMOOTH.T).astype("float32")


def fits(shapes: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """The log-likelihood of one box's colours under each shape."""
    return np.log1p(_softened(shapes) * np.expm1(odds)).sum(axis=(1, 2))


def fit_shapes(boxes: Sequence[Colours], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`SHAPES` shapes for the boxes of one class, by EM, and each box's own mask."""
    masks = np.tile(PLAIN_SHAPE, (len(boxes), 1, 1))
    shapes, chosen = masks[:1], np.zeros(len(boxes), int)
    for step in range(_ROUNDS):
        odds = [one.odds(mask) for one, mask in zip(boxes, masks, strict=True)]
        if step > 2:
            chosen = np.array([fits(shapes, one).argmax() for one in odds])
        masks = np.stack([posterior(shapes[at], one) for at, one in zip(chosen, odds, strict=True)])
        if step == 2:
            chosen = cluster(masks[:, ::2, ::2].reshape(len(masks), -1), SHAPES, rng)
        members = (chosen == np.arange(SHAPES)[:, None]).astype("float32")
        totals = np.tensordot(members, masks, 1) + _BORROWED * masks.mean(axis=0)
        shapes = totals / (members.sum(axis=1) + _BORROWED)[:, None, None]
    return shapes, masks
