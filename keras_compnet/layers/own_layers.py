"""Layers that the user puts in the place of the kernels, the mixtures or the occluders."""

import dataclasses
import inspect
import operator
from typing import Any

import keras
from keras import ops

from keras_compnet._backend.private import layers_within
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
    rule = f"`{argument}` is cloned as it is saved, by `get_config` and `from_config` of {type(layer).__name__}."
    try:
        config = keras.saving.serialize_keras_object(layer.get_config())
        if isinstance(layer, keras.Sequential):
            # Each feature layer has a grid of its own.
            config["layers"] = [one for one in config["layers"] if one["class_name"] != "InputLayer"]
        clone = type(layer).from_config(config | changes)
    except (TypeError, NotImplementedError) as error:
        cause = str(error).rpartition("Exception encountered: ")[2]
        raise ValueError(f"{rule} That failed: {cause}") from error
    for name in inspect.signature(type(layer).__init__).parameters:
        given, kept = (getattr(one, name, None) for one in (layer, clone))
        if isinstance(given, keras.Layer) and not isinstance(kept, keras.Layer):
            raise ValueError(f"{rule} They must serialize and deserialize the layer `{name}`.")
        if name not in config and operator.ne(*map(keras.saving.serialize_keras_object, (given, kept))):
            raise ValueError(f"{rule} The config lacks `{name}`.")
    return clone


def _keeps_features(layer: VMFKernel, shape: Shape) -> bool:
    """Whether the kernels meet the very features that the layer is given, so that they can be fitted to those."""
    if type(layer) is VMFKernel:
        return True
    features, compared = ops.ones((1, *shape), "float32"), []
    layer.on_features = lambda one: compared.append(one)
    layer(features)
    layer.on_features = None
    return all(one is features for one in compared)


def _occluder_model_in(layer: keras.Layer, num_kernels: int) -> OccluderModel | None:
    """The `OccluderModel` that `layer` is or holds. Its coefficients are frozen by default, so they must be set."""
    models = [one for one in layers_within(layer) if isinstance(one, OccluderModel) and one.built]
    known = next((one for one in models if one.num_kernels == num_kernels), None)
    if any(one is not known and not one.scaled_coefficients.trainable for one in models):
        raise ValueError(
            "`adapt` sets one `OccluderModel` in `occluder_layer`, and only if it gets the kernels' densities. Any "
            "other would stay at its random start, so give it `trainable=True`."
        )
    return known


def _output_shape(argument: str, layer: keras.Layer, shape: Shape, wanted: Shape) -> Shape:
    """The layer's output shape, checked against `wanted`, which has a name where any size will do."""
    is_stock = type(layer) in (VMFKernel, CompositionalMixture, OccluderModel)
    if not layer.built and (is_stock or isinstance(layer, keras.Sequential)):
        layer.build((None, *shape))
    if is_stock:
        found = tuple(layer.compute_output_shape((None, *shape))[1:])
    # Only a real call is sure to build the layers within it.
    elif ops.is_tensor(output := layer(ops.ones((1, *shape), "float32"))):
        found = tuple(output.shape[1:])
    else:
        raise ValueError(f"`{argument}` must return one tensor. Received: a {type(output).__name__}")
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
        kernels = kernels if kernels and _keeps_features(kernels, features) else None
        mixtures = known(
            mixtures, CompositionalMixture, grid=grid, num_kernels=size, num_classes=classes, num_mixtures=viewpoints
        )
        occluders = _occluder_model_in(occluders, size)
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
