"""A loss on each cell by itself: on its class, and on whether it is hidden.

The class loss is met once a few cells give an image away, and those may be its background. This term is not.
"""

from keras import ops

from keras_compnet._core.types import Tensor

_MAP_WEIGHT = 2 / 3
# A cell behind thin bars is neither object nor occluder, and must go on giving evidence.
_MAX_MIXED_SHARE = 0.1


def cell_error(labels: Tensor, odds: Tensor, importance: Tensor, covered: Tensor, known: Tensor = None) -> Tensor:
    """For each image, the cross-entropy of its visible cells' classes plus that of its map.

    `labels` are one-hot, and `odds` are `(B, h, w, C)` log odds of each class against the occluder. `covered` is the
    share of each cell under a drawn occluder, and `known` that under the user's mask, which teaches nothing.
    """
    labels, object_odds = ops.cast(labels, "float32"), ops.logsumexp(odds, axis=-1)
    usable = ops.ones_like(covered) if known is None else 1 - known
    of_class = object_odds - ops.sum(odds * labels[:, None, None], axis=-1)
    visible = usable * (1 - covered) * (1.0 if importance is None else ops.stop_gradient(importance))
    of_map = ops.softplus(object_odds) - (1 - covered) * object_odds
    plain = usable * ops.cast(ops.minimum(covered, 1 - covered) < _MAX_MIXED_SHARE, "float32")
    # The floor is for an image with nothing visible.
    total = ops.maximum(ops.sum(visible, (1, 2)), 1e-6)
    return ops.sum(visible * of_class, (1, 2)) / total + _MAP_WEIGHT * ops.mean(plain * of_map, (1, 2))
