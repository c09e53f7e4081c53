"""The colours in each cell of a feature grid. A backbone's late layers keep little of them."""

import numpy as np
from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor

# A cell is sampled at this many pixels each way, into this many bins for each chroma axis and for brightness.
_SAMPLES, _CHROMA_BINS, _BRIGHTNESS_BINS = 2, 8, 3
BINS = _CHROMA_BINS**2 * _BRIGHTNESS_BINS
# Chroma is the log of red against blue and of green against both, which shadows keep. The floor damps dark noise.
_CHROMA, _FLOOR = np.array([[1, -1], [0, 2], [-1, -1]], "float32") / 1.6, 16.0
# Colour constancy brings each channel's norm to this level. The logs of its gains have limits, since a crop that one
# red or dark object fills says little about the light.
_WHITE, _MAX_CAST, _MAX_EXPOSURE = 0.65, 0.35, 0.7


def sampled(images: Tensor, grid: Shape) -> Tensor:
    """A few pixels from each cell of `(B, H, W, 3)` images: all that `histograms` reads."""
    for axis, cells in enumerate(grid, 1):
        places = math.nearest_cells(images.shape[axis], _SAMPLES * cells)
        images = images.take(places, axis) if isinstance(images, np.ndarray) else math.gather(images, places, axis)
    return images


def under_white_light(samples: Tensor, weights: Tensor, amount: Tensor = 1.0) -> Tensor:
    """`samples` without the light's cast and strength, by the shades of grey method of colour constancy.

    The light is taken to be the 4-norm of each channel, over cells with the `(B, 1, cells)` `weights`. An `amount` of
    zero leaves the samples as they are.
    """
    samples = ops.maximum(ops.cast(samples, "float32"), 0.0)
    rows, columns = (int(side) // _SAMPLES for side in samples.shape[1:3])
    powers = ops.reshape(ops.square(ops.square(samples / 255 + 0.01)), (-1, _SAMPLES, columns * _SAMPLES * 3))
    powers = ops.mean(ops.reshape(ops.mean(powers, axis=1), (-1, rows * columns, _SAMPLES, 3)), axis=2)
    light = ops.log(ops.matmul(weights + 1e-9, powers) / ops.sum(weights + 1e-9, axis=2, keepdims=True)) / 4
    level = ops.mean(light, axis=2, keepdims=True)
    exposure = ops.clip(float(np.log(_WHITE)) - level, -_MAX_EXPOSURE, _MAX_EXPOSURE)
    return samples * ops.exp((ops.clip(level - light, -_MAX_CAST, _MAX_CAST) + exposure) * amount)[:, None]


def _soft_bins(values: Tensor, count: int) -> Tensor:
    return ops.relu(1 - ops.abs((count - 1) * ops.clip(values, 0, 1) - ops.arange(count, dtype="float32")))


def histograms(samples: Tensor) -> Tensor:
    """`(B, h, w, BINS)`, from what `sampled` gives."""
    rows, columns = (int(side) // _SAMPLES for side in samples.shape[1:3])
    pixels = ops.reshape(ops.cast(samples, "float32"), (-1, _SAMPLES, columns, 3 * _SAMPLES))
    pixels = ops.maximum(ops.reshape(ops.swapaxes(pixels, 1, 2), (-1, 3)), 0.0)
    chroma = ops.matmul(ops.log(pixels + _FLOOR), _CHROMA) + 0.5
    first, second = (_soft_bins(chroma[:, axis, None], _CHROMA_BINS) for axis in (0, 1))
    shades = _soft_bins(ops.max(pixels, axis=1, keepdims=True) / 255, _BRIGHTNESS_BINS)
    rest = ops.concatenate([second * shades[:, at, None] for at in range(_BRIGHTNESS_BINS)], axis=1)
    first, rest = (ops.reshape(part, (-1, _SAMPLES**2, part.shape[1])) for part in (first, rest))
    return ops.reshape(ops.matmul(ops.swapaxes(first, 1, 2), rest) / _SAMPLES**2, (-1, rows, columns, BINS))
