"""Layers that the user puts in the place of the kernels, the mixtures or the occluders."""

import dataclasses
import inspect
from typing import Any

import keras
from keras import ops

from keras_compnet._core.types import Config, Shape
from keras_compnet.layers.compositional_mixture import CompositionalMixture
from keras_compnet.layers.occluder_model import OccluderModel
from keras_compnet.layers.vmf_kernel import VMFKernel

OWN_LAYERS = "kernel_layer", "mixture_layer", "occluder_layer"
SIZES = "num_kernels", "num_mixtures", "num_occluders", "kernels_per_class"


def cloned(argument: str, layer: keras.Layer | Config, **changes: Any) -> keras.Layer:
    """A new, unbuilt layer from the config of the one that was passed as `argument`."""
    layer = keras.saving.deserialize_keras_object(layer) if isinstance(layer, dict) else layer
    if not isinstance(layer, keras.Layer):
        raise ValueError(f"`{argument}` must be an instance of a Keras layer. Received: {argument}={layer!r}")
    rule = f"`{argument}` is cloned, so `get_config` of {type(layer).__name__} must give its constructor's arguments."
    try:
        config = layer.get_config()
        clone = type(layer).from_config(config | changes)
    except (TypeError, NotImplementedError) as error:
        raise ValueError(f"{rule} {error}") from error
    for name in inspect.signature(type(layer).__init__).parameters.keys() - config.keys():
        given, kept = (keras.saving.serialize_keras_object(getattr(one, name, None)) for one in (layer, clone))
        if given != kept:
            raise ValueError(f"{rule} It lacks `{name}`.")
    return clone


def _output_shape(argument: str, layer: keras.Layer, shape: Shape, wanted: Shape) -> Shape:
    """The layer's output shape, checked against `wanted`, which has a name where any size will do."""
    if type(layer) in (VMFKernel, CompositionalMixture, OccluderModel):
        if not layer.built:
            layer.build((None, *shape))
        found = tuple(layer.compute_output_shape((None, *shape))[1:])
    else:
        # Only a real call is sure to build the layers within it.
        found = tuple(getattr(layer(ops.ones((1, *shape), "float32")), "shape", ())[1:])
    if len(found) != len(wanted) or any(
        size != x for size, x in zip(wanted, found, strict=True) if isinstance(size, int)
    ):
        takes, gives = (", ".join(map(str, ("batch", *sizes))) for sizes in (shape, wanted))
        raise ValueError(f"`{argument}` must map ({takes}) to ({gives}). Received: an output of shape {(None, *found)}")
    return found


@dataclasses.dataclass(frozen=True)
class Stock:
    """What the library knows of three layers. A layer is None here unless its weights mean what the paper's do."""

    kernels: VMFKernel | None
    mixtures: CompositionalMixture | None
    occluders: OccluderModel | None
    features: Shape  # (H, W, D)
    num_classes: int
    num_kernels: int
    num_mixtures: int
    num_occluders: int
    kernels_per_class: int | None

    @classmethod
    def of(
        cls, kernels: keras.Layer, mixtures: keras.Layer, occluders: keras.Layer, features: Shape, classes: int | None
    ) -> "Stock":
        """The record of three layers, which this builds and whose outputs it checks."""
        grid = tuple(features[:2])
        densities = _output_shape("kernel_layer", kernels, features, (*grid, "kernels"))
        objects = _output_shape("mixture_layer", mixtures, densities, (*grid, classes or "classes", "mixtures"))
        count = _output_shape("occluder_layer", occluders, densities, (*grid, "occluders"))[-1]

        def known(layer: keras.Layer, kind: type, **sizes: object) -> Any:
            # A subclass may have passed other shapes on to the layer that it extends.
            same = isinstance(layer, kind) and all(getattr(layer, name, None) == size for name, size in sizes.items())
            return layer if same else None

        size, (classes, viewpoints) = densities[-1], objects[2:]
        kernels = known(kernels, VMFKernel, dimension=features[-1], num_kernels=size)
        mixtures = known(
            mixtures, CompositionalMixture, grid=grid, num_kernels=size, num_classes=classes, num_mixtures=viewpoints
        )
        occluders = known(occluders, OccluderModel, num_kernels=size)
        count = occluders.num_occluders if occluders else count
        sparse = mixtures.kernels_per_class if mixtures else None
        return cls(kernels, mixtures, occluders, tuple(features), classes, size, viewpoints, count, sparse)

    @property
    def sizes(self) -> Config:
        return {name: getattr(self, name) for name in SIZES}

    def weights(self) -> dict[str, keras.Variable]:
        """The weights that the closed-form fit sets."""
        found = {"directions": self.kernels.directions, "scale": self.kernels.log_concentration} if self.kernels else {}
        found |= {"mixtures": self.mixtures.scaled_coefficients} if self.mixtures else {}
        found |= {"supports": self.mixtures.support} if self.mixtures and self.kernels_per_class else {}
        return found | ({"occluders": self.occluders.scaled_coefficients} if self.occluders else {})
