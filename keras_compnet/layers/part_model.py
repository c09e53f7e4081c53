"""The kernels, the mixtures and the occluders of one feature layer."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_compnet._backend.devices import float32_policy
from keras_compnet._backend.private import layers_within, resolved_seed
from keras_compnet._core import checks
from keras_compnet._core.types import Config, Shape, Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.layers.compositional_mixture import CompositionalMixture
from keras_compnet.layers.occluder_model import OccluderModel
from keras_compnet.layers.own_layers import OWN_LAYERS, Stock, cloned
from keras_compnet.layers.vmf_kernel import VMFKernel


class Likelihoods(NamedTuple):
    objects: Tensor  # E, (B, H, W, C, M)
    occluders: Tensor  # O, (B, H, W, N)
    similarities: Tensor  # (B, H, W, K): the cosines, or p(k | f) for kernels that have no directions

    @property
    def closest(self) -> Tensor:
        return ops.max(self.similarities, axis=-1)


def _own(argument: str, layer: keras.Layer, kind: type, options: Config, name: str) -> keras.Layer:
    """A clone of the user's `layer`. A subclass of `kind` also gets those of `options` that are set."""
    options = {key: value for key, value in options.items() if value}
    if not isinstance(layer, kind):
        # The paper's recipe sets these two by itself.
        if unused := sorted(options.keys() - {"concentration", "simplex_gradient"}):
            raise ValueError(f"{unused} are arguments of {kind.__name__}, but `{argument}` is no subclass of that.")
        options = {}
    return cloned(argument, layer, name=name, **options)


class PartModel(Float32Layer):
    def __init__(
        self, num_classes: int, num_kernels: int, num_mixtures: int, num_occluders: int, **kwargs: Any
    ) -> None:
        given = {name: cloned(name, layer) for name in OWN_LAYERS if (layer := kwargs.pop(name, None)) is not None}
        kernel_options = {name: kwargs.pop(name) for name in VMFKernel.configured if name in kwargs}
        mixture_options = {name: kwargs.pop(name) for name in CompositionalMixture.configured if name in kwargs}
        super().__init__(**kwargs)
        self.num_classes, self.num_kernels = num_classes, num_kernels
        self.num_mixtures, self.num_occluders = num_mixtures, num_occluders
        if "kernel_layer" in given:
            self.kernels = _own("kernel_layer", given["kernel_layer"], VMFKernel, kernel_options, "kernels")
        else:
            self.kernels = VMFKernel(num_kernels, name="kernels", **kernel_options)
        if "mixture_layer" in given:
            self.mixtures = _own(
                "mixture_layer", given["mixture_layer"], CompositionalMixture, mixture_options, "mixtures"
            )
        else:
            self.mixtures = CompositionalMixture(num_classes, num_mixtures, name="mixtures", **mixture_options)
        if "occluder_layer" in given:
            self.occluders = _own("occluder_layer", given["occluder_layer"], OccluderModel, {}, "occluders")
        else:
            # It is seeded, because the processes of a distributed run must create equal weights.
            start = keras.initializers.RandomUniform(0.5, 1.5, seed=resolved_seed(None))
            self.occluders = OccluderModel(num_occluders, coefficient_initializer=start, name="occluders")
        self.own = frozenset(given)

    def build(self, input_shape: Shape) -> None:
        checks.rank(type(self).__name__, input_shape, "batch, height, width, channels", slice(1, None))
        # The sublayers of a user's layer compute in float32 too: those that it has, and those that it builds.
        for layer in (self.kernels, self.mixtures, self.occluders):
            for inner in layers_within(layer):
                inner.dtype_policy = "float32"
        with float32_policy():
            self.stock = Stock.of(self.kernels, self.mixtures, self.occluders, tuple(input_shape[1:]), self.num_classes)
        self.kernels.regularized_by_head = "kernel_layer" in self.own and self.stock.kernels is not None
        self.num_kernels, self.num_mixtures, self.num_occluders, _ = self.stock.sizes.values()

    def output_shapes(self) -> list[Shape]:
        grid = None, *self.stock.features[:2]
        return [(*grid, self.num_classes, self.num_mixtures), (*grid, self.num_occluders)]

    def own_weights(self) -> list[keras.Variable]:
        """The weights that the closed-form fit leaves to the optimizer."""
        known = set(map(id, self.stock.weights().values()))
        return [weight for weight in self.weights if id(weight) not in known]

    def likelihoods(self, features: Tensor, offset: float = 0.0, detached: bool = False) -> Likelihoods:
        """The log-likelihoods `E` and `O`, each plus `offset`, and the similarities to the kernels.

        If `detached`, their gradient stops before the kernels.
        """
        cosines = self.kernels.similarities(features) if self.stock.kernels else None
        # Our own kernels would only compute those cosines again.
        densities = self.kernels(features) if "kernel_layer" in self.own else self.kernels.log_densities(cosines)
        densities = ops.stop_gradient(densities) if detached else densities
        objects, occluders = (layer(densities) + offset for layer in (self.mixtures, self.occluders))
        return Likelihoods(objects, occluders, ops.softmax(densities) if cosines is None else cosines)

    def check_own_layers(self) -> None:
        """Names a layer of the user's that gives NaN or infinity, which would otherwise fail deep within the fit."""
        if self.own:
            densities = self.kernels(keras.random.normal((2, *self.stock.features), dtype="float32", seed=0))
            for name, found in zip(
                OWN_LAYERS, (densities, self.mixtures(densities), self.occluders(densities)), strict=True
            ):
                if not ops.all(ops.isfinite(found)):
                    raise ValueError(
                        f"`{name}` gives NaN or infinity. To rule something out, use a value such as -1e4."
                    )

    def regularize(self, found: Likelihoods) -> None:
        if self.stock.kernels:
            self.kernels.regularize(found.closest)

    def arguments(self) -> Config:
        config: Config = {"num_classes": self.num_classes, "num_occluders": self.num_occluders}
        for name, layer in zip(OWN_LAYERS, (self.kernels, self.mixtures, self.occluders), strict=True):
            if name in self.own:
                config[name] = keras.saving.serialize_keras_object(cloned(name, layer))
            elif layer is not self.occluders:
                config |= layer.arguments()
        return config
