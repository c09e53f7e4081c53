"""Images that the library draws itself. Needs NumPy and Pillow, not Keras."""

from keras_compnet.synthetic import objects

__all__ = ["objects"]
