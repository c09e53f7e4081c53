"""What models of formats 6 to 8 learnt from frames: where a box's object is hidden, on a coarse grid."""

from collections.abc import Mapping, Sequence

import numpy as np
from keras import ops

from keras_compnet._core import math
from keras_compnet._core.types import Tensor
from keras_compnet.frames.mask_head import MARGIN
from keras_compnet.frames.plain_masks import SIDE
from keras_compnet.structures import geometry

GRID, _WIDTH = 14, 32
_BOX = np.array([0.0, 0.0, 1.0, 1.0])
_CONTEXT = geometry.grown(_BOX, MARGIN)
_TO_CONTEXT = geometry.interpolation(SIDE, _BOX[::2], _CONTEXT[::2], GRID)
_TO_BOX = geometry.interpolation(GRID, _CONTEXT[::2], _BOX[::2], SIDE)
_TYPICAL_DELTA, _SHARPENING, _HEAD_SHARE, _ASPECT_WEIGHT = 0.35, 1.5, 0.25, 3.0


def _halved(grid: Tensor) -> Tensor:
    return ops.average_pool(grid, 2, 2, "same", data_format="channels_last")


def _resized(grid: Tensor, side: int) -> Tensor:
    return ops.image.resize(grid, (side, side), data_format="channels_last")


class CoarseHead:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights

    def _linear(self, name: str, x: Tensor) -> Tensor:
        kernel, bias = (ops.convert_to_tensor(self.weights[f"coarse_head.{name}_{x}"]) for x in ("kernel", "bias"))
        if len(kernel.shape) == 2:
            return ops.matmul(x, kernel) + bias
        return ops.conv(x, kernel, padding="same", data_format="channels_last") + bias

    def __call__(
        self, fine: Tensor, coarse: Tensor, priors: Sequence[Tensor], boxes: Tensor, occlusion: Tensor
    ) -> dict[str, Tensor]:
        """`priors` are the shapes and the typical aspect of each box's class, and whether those are known."""
        (shapes, typical, known), aspects = priors, geometry.log_aspect(boxes)
        expected = math.resample(ops.mean(shapes, axis=1), _TO_CONTEXT, _TO_CONTEXT)
        ratios = [ops.clip(one, -2, 2)[:, None, None] + 0 * expected for one in (aspects, known * (aspects - typical))]
        cells = self._linear("fine", fine) + self._linear("known", 2 * ops.stack([expected, *ratios], axis=-1))
        grid = ops.relu(_halved(ops.relu(cells)) + self._linear("coarse", coarse))
        for name in ("near", "far"):
            grid = grid + ops.relu(self._linear(name, grid))
        layout = ops.reshape(_halved(grid), (-1, 16 * _WIDTH))
        gist = ops.relu(self._linear("gist", layout))
        expected = ops.reshape(self._linear("expected", gist), (-1, 4, 4, _WIDTH))
        grid = self._linear("merged", grid + _resized(expected, GRID // 2))
        odds = math.resample(self._linear("hidden", ops.relu(_resized(grid, GRID) + cells))[..., 0], _TO_BOX, _TO_BOX)
        edges = self._linear("edges", ops.concatenate([gist, layout], axis=1))
        means = [ops.mean(one, axis=(1, 2)) for one in (fine[:, 3:11, 3:11], coarse[:, 2:5, 2:5])]
        aspect = _ASPECT_WEIGHT * ratios[0][:, 0, :1]
        return {
            "hidden": ops.sigmoid(_SHARPENING * (odds + _HEAD_SHARE * (math.logit(occlusion, 1e-3) - odds))),
            "truncation": ops.sigmoid(edges[:, :4]),
            "growth": ops.exp(ops.clip(edges[:, 4:] / 4 + _TYPICAL_DELTA, 0, 1.5)) - 1,
            "pooled": ops.concatenate([*means, aspect, ops.ones_like(aspect)], axis=1),
        }
