"""Cuts boxes out of a frame inside a graph."""

from collections.abc import Sequence

from keras import ops

from keras_compnet._core.types import Tensor
from keras_compnet.layers.base import Float32Layer
from keras_compnet.structures import geometry
from keras_compnet.structures.letterbox import PADDING


def _filter(span: Tensor, window: Tensor, limit: Tensor, count: Tensor, canvas: int) -> Tensor:
    """Pillow's weights for `count` of `canvas` pixels, on those of `window` that lie below `limit`."""
    scale = (span[1] - span[0]) / count
    steps = ops.arange(canvas, dtype="float32")[:, None] + 0.5
    places = ops.cast(ops.arange(window[0], window[1]), "float32") + 0.5
    weights = ops.relu(1 - ops.abs(places - span[0] - steps * scale) / ops.maximum(scale, 1))
    weights = ops.where(steps < count, weights / ops.maximum(ops.sum(weights, axis=1, keepdims=True), 1e-9), 0.0)
    return weights[:, ops.maximum(-window[0], 0) : limit - window[0]]


class BoxCrop(Float32Layer):
    """`geometry.crop` for each box, to within one grey level. A box costs in proportion to its area."""

    def __init__(self, canvas: Sequence[int]) -> None:
        super().__init__()
        self.canvas, self.built = tuple(canvas), True

    def call(self, frame: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
        """Each crop has its row of `sizes`, and lies on grey in the top left corner of the canvas."""
        height, width = ops.shape(frame)[:2]

        def crop(row: Tensor) -> Tensor:
            box, window = row[:4], geometry.whole_pixels(row[:4])
            down = _filter(box[1::2], window[1::2], height, row[4], self.canvas[0])
            across = _filter(box[0::2], window[0::2], width, row[5], self.canvas[1])
            left, top, right, bottom = ops.unstack(ops.maximum(window, 0), 4)
            planes = ops.transpose(frame[top:bottom, left:right], (2, 0, 1)) - PADDING
            # Pillow rounds after each direction.
            narrow = ops.floor(ops.matmul(planes, ops.transpose(across)) + 0.5)
            return ops.reshape(ops.floor(ops.matmul(down[None], narrow) + 0.5), (3, *self.canvas))

        return ops.transpose(ops.map(crop, ops.concatenate([boxes, sizes], axis=1)), (0, 2, 3, 1)) + PADDING
