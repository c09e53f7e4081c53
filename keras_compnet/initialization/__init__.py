"""The closed-form fit that gradient descent starts from."""

from keras_compnet.initialization.stacked import adapt_layers

__all__ = ["adapt_layers"]
