"""Tells pixels that were scaled from those in 0..255, dark ones included."""

import numpy as np

# ImageNet's mean and deviation take 255 to 2.64. Resampling overshoots, and noise adds values below zero.
_MAX_VALUE, _MAX_SCALED, _MAX_STANDARDIZED = 512, 2.65, 16
_MAX_CENTRED, _NOISE_FLOOR, _MAX_SHARE_BELOW_FLOOR = 240, -40, 0.02
_ROUNDING = -1e-3
_ADVICE = "Pass RGB in 0..255: the backbone's own scaling is inside the model, or goes there as `preprocessing`."


def check_finite(images: np.ndarray) -> None:
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise ValueError("Some pixels are NaN or infinite, and must be in 0..255. Repair or drop those images.")


class PixelRange:
    """Checks one pass over some data, batch by batch.

    A nearly black image looks like one in 0..1, so such images are refused only if no other is brighter: at the `end`,
    or once there are more than `patience` of them.
    """

    def __init__(self, patience: float = np.inf) -> None:
        self.patience, self.bright, self.suspects = patience, False, 0

    def add(self, images: np.ndarray) -> None:
        if images.dtype == np.uint8 or not images.size:
            self.bright |= bool(images.size)
            return
        low, high = float(images.min()), float(images.max())
        check_finite(np.array([low, high]))
        if high > _MAX_VALUE:
            raise ValueError("The images go far above 255, as 16-bit ones do. Scale them to 0..255.")
        if high < _MAX_CENTRED and low < _NOISE_FLOOR and np.mean(images < _NOISE_FLOOR) > _MAX_SHARE_BELOW_FLOOR:
            raise ValueError(
                f"The images look already scaled, by `preprocess_input` or by taking off a mean. {_ADVICE}"
            )
        reach = max(high, -low)
        if reach > _MAX_SCALED and (reach > _MAX_STANDARDIZED or low >= -0.3 * high):
            self.bright = True
        # A dark photo has whole numbers, and none below zero, until it is resized.
        elif not self.bright and (low < 0 or (images % 1).any()):
            self.suspects += len(images)
        if self.suspects > self.patience:
            self.end()

    def end(self) -> None:
        if self.suspects and not self.bright:
            raise ValueError(
                f"The images look already scaled, to 0..1 or -1..1, or by a mean and a deviation. {_ADVICE} If they "
                "are all nearly black, pass them as uint8."
            )


def check_overshoot(image: np.ndarray) -> None:
    """Refuses pixels that lie further outside 0..255 than resampling takes them. A dark image passes."""
    if not _ROUNDING < image.min() <= image.max() <= 255:
        check_pixels(image[None])


def check_pixels(*batches: np.ndarray) -> None:
    """Refuses scaled pixels in data that is all in memory."""
    pixels = PixelRange()
    for images in batches:
        pixels.add(images)
    pixels.end()
