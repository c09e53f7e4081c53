"""Hide part of an image, to test a classifier or to train one."""

from keras_compnet.occlusion.generator import KINDS, LEVELS, OcclusionGenerator
from keras_compnet.occlusion.layer import RandomOcclusion

__all__ = ["KINDS", "LEVELS", "OcclusionGenerator", "RandomOcclusion"]
