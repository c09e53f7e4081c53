"""The layers of a compositional head. Each works alone in any Keras model."""

from keras_compnet.layers.compnet_head import CompNetHead
from keras_compnet.layers.compositional_head import CompositionalHead
from keras_compnet.layers.compositional_mixture import CompositionalMixture
from keras_compnet.layers.occluder_model import OccluderModel
from keras_compnet.layers.occlusion_reasoning import OcclusionReasoning
from keras_compnet.layers.vmf_kernel import VMFKernel

__all__ = [
    "CompNetHead",
    "CompositionalHead",
    "CompositionalMixture",
    "OccluderModel",
    "OcclusionReasoning",
    "VMFKernel",
]
