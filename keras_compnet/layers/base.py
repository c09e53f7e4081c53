"""What the head's layers share: float32 maths, and weights that are distributions over kernels."""

from typing import Any

import keras
from keras import ops

from keras_compnet.constraints import ScaledSimplex
from keras_compnet.math import Shape, Tensor


class Float32Layer(keras.layers.Layer):
    """Computes in float32 under any dtype policy: log densities in the hundreds need the digits."""

    def __init__(self, **kwargs: Any) -> None:
        kwargs["dtype"] = "float32"
        super().__init__(**kwargs)

    def add_state(self, name: str, shape: Shape, initializer: Any, trainable: bool = False, **kwargs: Any) -> Any:
        # Constraints assign inside each replica, which a mirrored variable allows only with an aggregation.
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=keras.initializers.Constant(initializer) if isinstance(initializer, float) else initializer,
            trainable=trainable,
            autocast=False,
            aggregation="only_first_replica",
            **kwargs,
        )

    def add_projected(self, name: str, shape: Shape, initializer: Any, constraint: Any, **kwargs: Any) -> Any:
        """A weight that satisfies `constraint` from the start."""

        def initialize(shape: Shape, dtype: Any = None) -> Tensor:
            return constraint(initializer(shape, dtype=dtype))

        return self.add_state(name, shape, initialize, constraint=constraint, **kwargs)


class CoefficientLayer(Float32Layer):
    """Holds mixing coefficients over the kernels."""

    def __init__(self, initializer: Any, regularizer: Any, constraint: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.coefficient_initializer = keras.initializers.get(initializer or keras.initializers.RandomUniform(0.5, 1.5))
        self.coefficient_regularizer = keras.regularizers.get(regularizer)
        self.coefficient_constraint = keras.constraints.get(constraint)

    def add_coefficients(self, shape: Shape) -> None:
        self.scaled_coefficients = self.add_projected(
            "scaled_coefficients",
            shape,
            self.coefficient_initializer,
            ScaledSimplex(self.coefficient_constraint),
            regularizer=self.coefficient_regularizer,
            trainable=True,
        )

    @property
    def coefficients(self) -> Tensor:
        """The coefficients on the simplex, over the last axis."""
        return ops.divide(self.scaled_coefficients, self.scaled_coefficients.shape[-1])

    def set_coefficients(self, values: Any) -> None:
        """Assign coefficients that sum to one over the last axis."""
        self.scaled_coefficients.assign(values * self.scaled_coefficients.shape[-1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "coefficient_initializer": keras.initializers.serialize(self.coefficient_initializer),
            "coefficient_regularizer": keras.regularizers.serialize(self.coefficient_regularizer),
            "coefficient_constraint": keras.constraints.serialize(self.coefficient_constraint),
        }
