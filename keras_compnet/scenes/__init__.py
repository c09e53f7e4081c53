"""Frames and boxes: outlines, what hides what, and masks back on the frame."""

from keras_compnet.scenes.result import FrameExplanation

__all__ = ["FrameExplanation"]
