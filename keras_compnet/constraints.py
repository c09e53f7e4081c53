"""Projections that keep the head's weights valid after every optimizer step."""

import keras
from keras import ops

from keras_compnet._core.math import unit
from keras_compnet._core.types import Config, Hook, Tensor

__all__ = ["ScaledSimplex", "UnitColumns"]


class _Projection(keras.constraints.Constraint):
    """Runs the user's own constraint `first`, so that the projection has the last word."""

    def __init__(self, first: Hook = None) -> None:
        self.first = keras.constraints.get(first)

    def __call__(self, weight: Tensor) -> Tensor:
        return self.project(self.first(weight) if self.first else ops.convert_to_tensor(weight))

    def project(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def get_config(self) -> Config:
        return {"first": keras.constraints.serialize(self.first)}


@keras.saving.register_keras_serializable(package="keras_compnet")
class UnitColumns(_Projection):
    """Scales each column to unit length.

    Args:
        first: A constraint to apply before it.

    >>> keras.ops.convert_to_numpy(UnitColumns()(np.array([[0.0], [4.0]], "float32"))).tolist()
    [[0.0], [1.0]]
    """

    def project(self, weight: Tensor) -> Tensor:
        return unit(weight, axis=0)


@keras.saving.register_keras_serializable(package="keras_compnet")
class ScaledSimplex(_Projection):
    """Positive with mean one over the last axis: a distribution times its length.

    At this scale a step of Adam's usual size is a small change to a coefficient. On the plain
    simplex it would be as large as the coefficient itself.

    Args:
        first: A constraint to apply before it.

    >>> keras.ops.convert_to_numpy(ScaledSimplex()(np.array([2.0, 6.0], "float32"))).tolist()
    [0.5, 1.5]
    """

    def project(self, weight: Tensor) -> Tensor:
        weight = ops.maximum(weight, 1e-6)
        return weight * (1 / ops.mean(weight, axis=-1, keepdims=True))
