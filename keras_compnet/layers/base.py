"""What the head's layers share: float32 maths, and weights that are distributions over kernels."""

import inspect
import itertools
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_compnet._core.math import product
from keras_compnet._core.types import Config, Hook, Shape, Tensor
from keras_compnet.constraints import ScaledSimplex
from keras_compnet.saving import migrations

Store = MutableMapping[str, Tensor]  # one layer's part of a file


class Retired(UserDict[str, np.ndarray]):
    """Weights that only an older file has. Graphs hold them as constants, and tell them by identity."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]


def _is_ours(method: Callable) -> bool:
    return method.__module__.startswith("keras_compnet.")


class Float32Layer(keras.layers.Layer):
    """Computes in float32 under any dtype policy, since log densities in the hundreds need the digits.

    Saves its weights by name beside the file's format, so that a later release can add some.
    """

    saved_as = ""  # what migrations call this layer
    saved_by_model = False  # for weights that older files hold among those of the model itself
    configured: tuple[str, ...] = ()  # the constructor's arguments, which `get_config` saves
    subclass_arguments: Mapping[str, Any] = {}  # those of the constructor of a user's subclass
    retired = Retired()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Keras saves a layer's arguments by itself only if `get_config` is not overridden, as it is here.
        layer = super().__new__(cls, *args, **kwargs)
        if _is_ours(cls.get_config) and not _is_ours(cls.__init__):
            signature = inspect.signature(cls.__init__)
            named = [name for name, one in signature.parameters.items() if one.kind != one.VAR_POSITIONAL][1:]
            given = dict(zip(named, args, strict=False)) | kwargs
            vars(layer)["subclass_arguments"] = {name: given[name] for name in named if name in given}
        return layer

    def __init__(self, **kwargs: Any) -> None:
        kwargs["dtype"] = "float32"
        super().__init__(**kwargs)

    def add_state(self, name: str, shape: Shape, initializer: Hook, trainable: bool = False, **kwargs: Any) -> Tensor:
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

    def add_projected(
        self, name: str, shape: Shape, initializer: Callable, constraint: Callable, **kwargs: Any
    ) -> Tensor:
        """A weight that satisfies `constraint` from the start."""

        def initialize(shape: Shape, dtype: str | None = None) -> Tensor:
            return constraint(initializer(shape, dtype=dtype))

        return self.add_state(name, shape, initialize, constraint=constraint, **kwargs)

    def arguments(self) -> Config:
        # Where a weight takes an argument's name, the argument is kept as `initial_NAME`.
        kept = {x: getattr(self, f"initial_{x}" if hasattr(self, f"initial_{x}") else x) for x in self.configured}
        return keras.saving.serialize_keras_object(kept)

    def get_config(self) -> Config:
        return keras.saving.serialize_keras_object(self.subclass_arguments) | super().get_config() | self.arguments()

    def _weights_by_name(self) -> dict[str, keras.Variable]:
        own: dict[str, keras.Variable] = {}
        super().save_own_variables(own)
        # The weights of a user's subclass may have no lasting name, and then go by their order.
        order = map(str, itertools.count())
        return {w.name if id(getattr(self, w.name, None)) == id(w) else next(order): w for w in own.values()}

    def save_own_variables(self, store: Store) -> None:
        if self.saved_by_model:
            return
        store["format_version"] = np.array(migrations.current_format())
        for name, weight in {**self._weights_by_name(), **self.retired}.items():
            store[name] = weight

    def load_own_variables(self, store: Store) -> None:
        if self.saved_by_model:
            return
        weights = self._weights_by_name()
        saved = {key: store[key] for key in list(store.keys()) if not migrations.is_dropped(f"{self.saved_as}/{key}")}
        version = int(saved.pop("format_version", 1))
        retired = {key: saved.pop(key) for key in list(saved) if migrations.is_retired(f"{self.saved_as}/{key}")}
        added = migrations.since(version).weights
        rest = added.get(f"{self.saved_as}/*")
        fills = {name: added.get(f"{self.saved_as}/{name}", rest) for name in weights}
        filled = {name: np.full(weights[name].shape, value) for name, value in fills.items() if value is not None}
        expected = [name for name in weights if name not in filled]
        if version == 1 and len(saved) == len(expected):
            saved = {name: saved[str(place)] for place, name in enumerate(expected)}
        if set(saved) != set(expected):
            # Keras retries a failed layer under other paths and shows the last error, so this names all causes.
            raise ValueError(
                f"The file does not hold the weights {expected} of layer {self.name!r}. It is damaged, or of another "
                "model, or of a newer format. Upgrade keras_compnet if it is newer."
            )
        for name, value in (saved | filled).items():
            weights[name].assign(value)
        self.keep_retired(retired)

    def keep_retired(self, arrays: Mapping[str, np.ndarray]) -> None:
        copies = {name: np.array(value, "float32") for name, value in arrays.items()}
        self.retired = Retired(copies) if copies else Float32Layer.retired

    def copy_from(self, other: "Float32Layer") -> None:
        self.set_weights(other.get_weights())
        self.retired = other.retired


class LayerList(Float32Layer):
    """Keras files the layers of a plain list under their class's name. Here they go under `stem`, which outlasts it."""

    def __init__(self, stem: str, layers: Sequence[keras.Layer]) -> None:
        super().__init__(name=f"{stem}s")
        self.places = [f"{stem}_{index}" if index else stem for index in range(len(layers))]
        for place, layer in zip(self.places, layers, strict=True):
            setattr(self, place, layer)
        self.built = True

    def __getitem__(self, index: int) -> keras.Layer:
        return getattr(self, self.places[index])


class UNet(Float32Layer):
    """The base of the small U-Nets, whose dense layers and 3x3 convolutions are weights NAME_kernel and NAME_bias."""

    def add_layers(self, shapes: Mapping[str, Shape], seed: int | None, initializer: Callable[..., Hook]) -> None:
        """Each kernel starts from `initializer(name, seed)`. Without a `seed`, all weights are zero and frozen."""
        learns, seeds = seed is not None, np.random.default_rng(seed).integers(2**31, size=len(shapes)).tolist()
        for (name, shape), own_seed in zip(shapes.items(), seeds, strict=True):
            start = initializer(name, own_seed) if learns else "zeros"
            setattr(self, f"{name}_kernel", self.add_state(f"{name}_kernel", shape, start, learns))
            setattr(self, f"{name}_bias", self.add_state(f"{name}_bias", shape[-1:], "zeros", learns))

    def _linear(self, name: str, x: Tensor, strides: int = 1) -> Tensor:
        """A dense layer if the kernel has one row for each channel of `x`, and otherwise a convolution."""
        kernel, bias, channels = getattr(self, f"{name}_kernel"), getattr(self, f"{name}_bias"), int(x.shape[-1])
        if tuple(kernel.shape[:-1]) == (channels,):
            return product(x, kernel) + bias
        kernel = ops.reshape(kernel, (3, 3, channels, kernel.shape[-1]))
        return ops.conv(x, kernel, strides, "same", data_format="channels_last") + bias

    @staticmethod
    def _doubled(grid: Tensor, interpolation: str) -> Tensor:
        size = [2 * int(side) for side in grid.shape[1:3]]
        return ops.image.resize(grid, size, interpolation, data_format="channels_last")


class CoefficientLayer(Float32Layer):
    """Holds mixing coefficients over the kernels."""

    configured: tuple[str, ...] = ("coefficient_initializer", "coefficient_regularizer", "coefficient_constraint")

    def __init__(self, initializer: Hook, regularizer: Hook, constraint: Hook, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.coefficient_initializer = keras.initializers.get(initializer or keras.initializers.RandomUniform(0.5, 1.5))
        self.coefficient_regularizer = keras.regularizers.get(regularizer)
        self.coefficient_constraint = keras.constraints.get(constraint)

    def add_coefficients(self, shape: Shape, trainable: bool = True) -> None:
        self.scaled_coefficients = self.add_projected(
            "scaled_coefficients",
            shape,
            self.coefficient_initializer,
            ScaledSimplex(self.coefficient_constraint),
            regularizer=self.coefficient_regularizer,
            trainable=trainable,
        )

    @property
    def coefficients(self) -> Tensor:
        """The coefficients on the simplex, over the last axis."""
        return ops.divide(self.scaled_coefficients, self.scaled_coefficients.shape[-1])

    def set_coefficients(self, values: Tensor) -> None:
        """Assign coefficients that sum to one over the last axis."""
        self.scaled_coefficients.assign(values * self.scaled_coefficients.shape[-1])
