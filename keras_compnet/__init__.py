"""Compositional CNNs for Keras 3: classifiers that survive occlusion and show where it is."""

from keras_compnet import data, evaluation, initialization, layers, losses, occlusion, regularizers
from keras_compnet.backbones.caching import FeatureCache
from keras_compnet.cli.version import __version__
from keras_compnet.inference.explanation import Explanation
from keras_compnet.layers import CompositionalHead, CompositionalMixture, OccluderModel, OcclusionReasoning, VMFKernel
from keras_compnet.models.builder import build_compnet
from keras_compnet.models.compnet import CompNet

__all__ = [
    "CompNet",
    "CompositionalHead",
    "CompositionalMixture",
    "Explanation",
    "FeatureCache",
    "OccluderModel",
    "OcclusionReasoning",
    "VMFKernel",
    "__version__",
    "build_compnet",
    "data",
    "evaluation",
    "initialization",
    "layers",
    "losses",
    "occlusion",
    "regularizers",
]
