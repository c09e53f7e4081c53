"""Tells pixels that were scaled from those in 0..255, dark ones included."""

import numpy as np

# ImageNet's mean and deviation take 255 to 2.64. Resampling overshoots, and noise adds values below zero.
_HIGHEST, _HIGHEST_SCALED, _HIGHEST_STANDARDIZED = 512, 2.65, 16
_HIGHEST_CENTRED, _WELL_BELOW_ZERO, _SHARE_BELOW = 240, -40, 0.02


def range_fault(images: np.ndarray) -> str | None:
    """A message, unless the pixels look like 0..255. NaN is an error."""
    if images.dtype == np.uint8 or not images.size:
        return None
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("Some pixels are NaN or infinite. Repair or drop those images.")
    if high > _HIGHEST:
        return "The images go far above 255, as 16-bit ones do. Scale them to 0..255."
    reach = max(high, -low)
    small = reach <= _HIGHEST_SCALED or (reach <= _HIGHEST_STANDARDIZED and low < -0.3 * high)
    # A dark photo has whole numbers, and none below zero.
    if small and (low < 0 or (images % 1).any()):
        how = "to 0..1 or -1..1, or by a mean and a deviation"
    elif high < _HIGHEST_CENTRED and low < _WELL_BELOW_ZERO and np.mean(images < _WELL_BELOW_ZERO) > _SHARE_BELOW:
        how = "by `preprocess_input`, or by taking off a mean"
    else:
        return None
    return (
        f"The images look already scaled, {how}. Pass RGB in 0..255: the backbone's own scaling is inside the model, "
        "or goes there as `preprocessing`."
    )
