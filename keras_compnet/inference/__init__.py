"""From a fitted head to explanations, rejections and a serving graph."""

from keras_compnet.inference.explanation import Explanation

__all__ = ["Explanation"]
