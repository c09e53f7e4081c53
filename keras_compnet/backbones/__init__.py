"""Turn any image model into a map from RGB pixels to grids of features."""

from keras_compnet.backbones.extractor import build_extractor

__all__ = ["build_extractor"]
