"""What an image's own colours say about which of its pixels are an occluder. Maps are `(B, D, H, W)`."""

import numpy as np
from keras import ops

from keras_compnet._core.math import area_matrix, blur_matrix, resample_planes, resize_planes, size_of, soft_assignment
from keras_compnet._core.types import Tensor

# `image_features` has 12 planes, and `guess_features` 10.
FEATURES = 22
_COLOURS, _REGIONS = 16, (8, 8)
# The opponent axes are brightness, red against blue, and green against both, in units of a clearly visible difference.
_COLOUR_AXES = (np.array([[1 / 3, 1 / 3, 1 / 3], [2, 0, -2], [-1.5, 3, -1.5]]) / 18).astype("float32")
_GRAIN_WEIGHT, _MIN_GRAIN, _MIN_SHARE = 0.6, 0.02, 1e-4
# The bilateral filter reaches this share of the side.
_REACH = 0.12


def blurred(maps: Tensor, width: float) -> Tensor:
    """The maps under a Gaussian blur. `width` is a share of the side, and counts as at least most of a pixel."""
    return resample_planes(maps, *(blur_matrix(side, max(width, 0.45 / side)) for side in size_of(maps)))


def _mean(maps: Tensor) -> Tensor:
    return ops.mean(maps, axis=(2, 3), keepdims=True)


def _total(maps: Tensor) -> Tensor:
    return ops.sum(maps, axis=1, keepdims=True)


class Palette:
    """Assigns each pixel softly to a few colours and grains, sampled from its own `(B, 3, H, W)` image."""

    def __init__(self, pixels: Tensor) -> None:
        self.size, self.count = size_of(pixels), int(np.prod(size_of(pixels)))
        colours = ops.reshape(ops.matmul(_COLOUR_AXES, self._flat(pixels)), (-1, 3, *self.size))
        self.grain = ops.log(blurred(_total(ops.square(colours - blurred(colours, 0.008))), 0.008) + _MIN_GRAIN)
        self.members = soft_assignment(ops.concatenate([colours, _GRAIN_WEIGHT * self.grain], axis=1), _COLOURS)
        self.shares = resize_planes(self.members, _REGIONS, area_matrix) + _MIN_SHARE

    def _flat(self, maps: Tensor) -> Tensor:
        return ops.reshape(maps, (-1, maps.shape[1], self.count))

    def _by_colour(self, *tables: Tensor) -> Tensor:
        """Each pixel's value in each `(B, colours, 1, 1)` table."""
        rows = ops.swapaxes(ops.concatenate(tables, axis=2)[..., 0], 1, 2)
        return ops.reshape(ops.matmul(rows, self._flat(self.members)), (-1, len(tables), *self.size))

    def _by_colour_and_region(self, table: Tensor) -> Tensor:
        return _total(self.members * resize_planes(table, self.size))

    def _everywhere(self, *values: Tensor) -> Tensor:
        return ops.tile(ops.concatenate(values, axis=1), (1, 1, *self.size))

    def smoothed(self, maps: Tensor) -> Tensor:
        """A joint bilateral filter: each pixel takes the mean of the `maps` over nearby pixels of its own colour."""
        sums = resize_planes(self.members * maps, _REGIONS, area_matrix) + _MIN_SHARE * _mean(maps)
        return self._by_colour_and_region(blurred(sums, _REACH) / blurred(self.shares, _REACH))

    def image_features(self) -> Tensor:
        """Features of how widely each colour is spread. A fence has its colours in every region, unlike an object."""
        overall, nearby = _mean(self.shares), [blurred(self.shares, width) for width in (0.05, 0.15)]
        shared = [ops.exp(_mean(ops.log(shares))) for shares in nearby]
        variety = blurred(_total(ops.square(self.shares)), 0.05)
        by_colour = self._by_colour(*(one / overall for one in (*shared, _mean(self.shares * variety))))
        spread = by_colour[:, :1]
        return ops.concatenate(
            [
                by_colour,
                *(self._by_colour_and_region(one / (one + here)) for one, here in zip(shared, nearby, strict=True)),
                blurred(spread, 0.01),
                blurred(spread, 0.06),
                self.grain,
                blurred(self.grain, 0.06),
                self._everywhere(*map(_total, shared), _mean(self.grain)),
            ],
            axis=1,
        )

    def guess_features(self, guess: Tensor) -> Tensor:
        """Features of a `guess`: its shape, and whether a pixel's colour is the occluder's or the nearby object's."""
        hidden = resize_planes(self.members * guess, _REGIONS, area_matrix) + _MIN_SHARE / 2
        occluder, behind = _mean(hidden), blurred(self.shares - hidden, 0.08)
        likely = occluder / _total(occluder)
        posterior = self._by_colour_and_region(likely / (likely + behind / _total(behind)))
        broad = blurred(guess, 0.05)
        detail = blurred(ops.abs(guess - broad), 0.1)
        return ops.concatenate(
            [
                ops.log((guess + 1e-3) / (1 + 1e-3 - guess)),
                self._by_colour(occluder / _mean(self.shares)),
                posterior,
                blurred(posterior, 0.01),
                blurred(guess, 0.008),
                blurred(guess, 0.02),
                broad,
                detail,
                self._everywhere(_mean(guess), _mean(detail)),
            ],
            axis=1,
        )
