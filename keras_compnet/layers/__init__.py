"""The layers of a compositional head. Each works alone in any Keras model."""

import importlib
from typing import TYPE_CHECKING

from keras_compnet.layers.compositional_head import CompositionalHead
from keras_compnet.layers.compositional_mixture import CompositionalMixture
from keras_compnet.layers.occluder_model import OccluderModel
from keras_compnet.layers.occlusion_reasoning import OcclusionReasoning
from keras_compnet.layers.vmf_kernel import VMFKernel

if TYPE_CHECKING:
    from keras_compnet.head.compnet_head import CompNetHead

__all__ = [
    "CompNetHead",
    "CompositionalHead",
    "CompositionalMixture",
    "OccluderModel",
    "OcclusionReasoning",
    "VMFKernel",
]


def __getattr__(name: str) -> type:
    # `CompNetHead` is built from these layers, so importing it above would be a circle.
    if name != "CompNetHead":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("keras_compnet.head.compnet_head").CompNetHead
