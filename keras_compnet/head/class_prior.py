"""How much each class is favoured before the image is seen."""

from typing import Any

import numpy as np

from keras_compnet.layers.base import Float32Layer

# A class weight of zero counts as this share of the largest one, so that the logits stay finite.
_MIN_WEIGHT = 1e-4
# Logit adjustment usually has a factor of 1. The closed form fits a small class's few training images better than it
# does new ones, so the loss must hold small classes back by more, or the epochs would favour the large ones.
_ADJUSTMENT = 1.5
# Classes count alike already, so this share of a log weight is left out where it only makes up for a class's size.
_ALREADY_EVEN = 0.75


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean()


class ClassPrior(Float32Layer):
    """Weighting a class by `w` is best met by adding `log w` to its logit, so that is done at once.

    Without weights, all classes are equally likely whatever their sizes. The loss keeps them so by logit adjustment:
    it adds the log of each class's size to its logit, and the model need not learn the sizes.
    """

    saved_as = "class_prior"

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log_weights = self.add_state("log_weights", (num_classes,), "zeros")
        self.adjustment = self.add_state("adjustment", (num_classes,), "zeros")  # of the logits, in the loss alone
        self.images = self.add_state("images", (), "ones")  # the number that the correction's prior is weighed against
        self.built = True

    def expect(self, counts: np.ndarray, weights: np.ndarray, earlier: float = 0) -> None:
        """Prepares for training on `counts` images of each class, which have these `weights`.

        What was learnt from a larger number of `earlier` images does not decay faster for there being fewer now.
        """
        sizes = _centred(np.log1p(np.maximum(counts, 0)))
        wanted = _centred(np.log(np.maximum(weights / (weights.max() or 1), _MIN_WEIGHT)))
        evened = _ALREADY_EVEN * _centred(np.clip(wanted - wanted[sizes.argmax()], 0, sizes.max() - sizes))
        self.log_weights.assign((wanted - evened).astype("float32"))
        self.adjustment.assign((_ADJUSTMENT * sizes + evened).astype("float32"))
        self.images.assign(np.float32(max(counts.sum(), earlier, 1)))
