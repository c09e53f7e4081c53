"""`CompNet` and `build_compnet`."""

from keras_compnet.models.adaptation import Adaptation
from keras_compnet.models.builder import build_compnet
from keras_compnet.models.compnet import CompNet

__all__ = ["Adaptation", "CompNet", "build_compnet"]
