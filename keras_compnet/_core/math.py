"""The von Mises-Fisher density and other tensor maths, in `keras.ops`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import activations, backend, ops

from keras_compnet._core.types import Shape, Tensor

# A sum of densities is floored here, so that its logarithm and gradient stay finite in float32.
TINY = 1e-30
# From this Bessel order up, four terms of Debye's expansion are exact to float32.
_DEBYE_ORDER = 7
# The rows are the polynomials of those terms, as coefficients of t to t^12.
_DEBYE_TERMS = np.array(
    [
        [3, 0, -5, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        [0, 81, 0, -462, 0, 385, 0, 0, 0, 0, 0, 0],
        [0, 0, 30375, 0, -369603, 0, 765765, 0, -425425, 0, 0, 0],
        [0, 0, 0, 4465125, 0, -94121676, 0, 349922430, 0, -446185740, 0, 185910725],
    ]
) / np.array([[24], [1152], [414720], [39813120]])


def namespace(*arrays: Tensor) -> Any:
    """NumPy for its own arrays, and otherwise `keras.ops`, whose functions have the same names."""
    return np if all(isinstance(one, np.ndarray | np.generic) for one in arrays) else ops


def size_of(maps: Tensor) -> tuple[int, int]:
    """The last two axes, as numbers that NumPy takes: PyTorch gives tensors while it traces for an export."""
    return int(maps.shape[-2]), int(maps.shape[-1])


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take` for a vector of indices. On PyTorch, Keras's own cannot be exported."""
    if backend.backend() == "torch":
        return ops.convert_to_tensor(x).index_select(axis, ops.convert_to_tensor(indices, "int64"))
    return ops.take(x, indices, axis=axis)


def lengths(x: Tensor, axis: int = -1) -> Tensor:
    """Euclidean norms, floored so that a zero vector has a finite gradient. Keeps the axis."""
    return ops.sqrt(ops.maximum(ops.sum(ops.square(x), axis=axis, keepdims=True), 1e-12))


def unit(x: Tensor, axis: int = -1) -> Tensor:
    """Scale to unit length; a zero vector stays zero."""
    return x * (1 / lengths(x, axis))


def log_sphere_area(dimension: int) -> float:
    """`log Z` at concentration zero; minus the log of the uniform density."""
    return math.log(2) + dimension / 2 * math.log(math.pi) - math.lgamma(dimension / 2)


def _log_bessel_growth(concentration: Tensor, order: float) -> Tensor:
    """`log(Γ(v + 1) (2 / x)^v I_v(x))` by Debye's expansion, arranged to avoid cancellation."""
    squared = ops.square(concentration / order)
    root = ops.sqrt(1 + squared)
    excess = squared / (1 + root)

    series = _DEBYE_TERMS.T @ order ** -np.arange(1.0, 5)
    powers = ops.power(1 / root[..., None], np.arange(1, 13, dtype="float32"))
    terms = ops.multiply(powers, series.astype("float32"))
    leading = order * (excess - ops.log1p(excess / 2)) - ops.log1p(squared) / 4
    return leading + ops.log1p(ops.sum(terms, axis=-1)) - math.log1p(series.sum())


def log_normalizer(concentration: Tensor, dimension: int) -> Tensor:
    """`log Z` of the vMF density on the unit sphere in `dimension` dimensions. Differentiable."""
    concentration = ops.cast(concentration, "float32")
    order = dimension / 2 - 1
    steps = max(0, math.ceil(_DEBYE_ORDER - order))
    growth = _log_bessel_growth(concentration, order + steps)
    if steps:
        # Low orders are reached by the downward recurrence, which is the stable direction.
        ratio = ops.exp(_log_bessel_growth(concentration, order + steps + 1) - growth)
        for higher in order + np.arange(steps, 0, -1):
            gain = ops.square(concentration) * ratio / float(4 * higher * (higher + 1))
            growth, ratio = growth + ops.log1p(gain), 1 / (1 + gain)
    return growth + log_sphere_area(dimension)


def scaled_densities(log_densities: Tensor) -> tuple[Tensor, Tensor]:
    """Return `exp(log_densities - shift)` and `shift`, the maximum over kernels."""
    shift = ops.stop_gradient(ops.max(log_densities, axis=-1, keepdims=True))
    return ops.exp(log_densities - shift), shift


def one_hot(labels: Tensor, predictions: Tensor) -> Tensor:
    """Integer or one-hot `labels`, in the shape of `(B, C)` predictions."""
    classes = predictions.shape[-1]
    if len(labels.shape) == 2 and labels.shape[-1] == classes > 1:
        return labels
    return ops.one_hot(ops.cast(ops.reshape(labels, (-1,)), "int32"), classes, dtype=predictions.dtype)


def any_in_map(maps: Tensor) -> Tensor:
    """`(B, 1, 1)`: one for each of the `(B, H, W)` maps that marks anything, and otherwise zero."""
    return ops.cast(ops.max(maps, axis=(1, 2), keepdims=True) > 0, "float32")


def class_probabilities(logits: Tensor) -> Tensor:
    """A softmax, without Keras's warning where there is only one class."""
    return activations.softmax(logits) if logits.shape[-1] > 1 else 1 + 0 * logits


def are_probabilities(outputs: Tensor) -> Tensor:
    """Whether all rows are distributions. The tolerance admits a softmax computed in bfloat16."""
    return ops.logical_and(ops.all(outputs >= 0), ops.all(ops.abs(ops.sum(outputs, axis=-1) - 1) < 0.02))


def index_of_maximum(x: Tensor) -> Tensor:
    """`argmax` over the last axis. On TensorFlow, Keras's own uses an operation that LiteRT lacks."""
    if backend.backend() == "tensorflow":
        return ops.squeeze(ops.top_k(x, 1)[1], -1)
    return ops.argmax(x, axis=-1)


def first_maximum(x: Tensor) -> Tensor:
    """`one_hot(argmax(x))` over the last axis.

    Comparing `x` with its maximum is not safe: a compiler may compute `x` twice, and round it differently each time.
    """
    return ops.cast(ops.equal(index_of_maximum(x)[..., None], np.arange(int(x.shape[-1]), dtype="int32")), "float32")


def blur_matrix(length: int, width: float) -> np.ndarray:
    """Rows of Gaussian weights that sum to one; `width` is a share of `length`."""
    offsets = np.subtract.outer(np.arange(length), np.arange(length))
    weights = np.exp(-0.5 * (offsets / max(width * length, 1e-3)) ** 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype("float32")


def nearest_cells(source: int, target: int) -> np.ndarray:
    """For each of `target` cells along a side, the one of `source` cells that holds its centre."""
    return ((np.arange(target) + 0.5) * int(source) / target).astype("int32")


def interpolation_matrix(source: int, target: int) -> np.ndarray:
    """`(target, source)` weights of linear interpolation between cell centres."""
    centres = np.clip((np.arange(target) + 0.5) * source / target - 0.5, 0, source - 1)
    return np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(source))).astype("float32")


def area_matrix(source: int, target: int) -> np.ndarray:
    """`(target, source)` weights that average the source cells under each target cell."""
    edges = np.arange(target + 1) * source / target
    overlap = np.minimum(edges[1:, None], np.arange(source) + 1) - np.maximum(edges[:-1, None], np.arange(source))
    return (np.maximum(overlap, 0) * target / source).astype("float32")


def resample(maps: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """Apply one matrix down and another across `(B, H, W)` maps."""
    return ops.squeeze(resample_planes(ops.expand_dims(maps, 1), rows, columns), 1)


def resample_planes(planes: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """`resample` for `(B, D, H, W)` planes. It transposes nothing, which matters at the size of an image."""
    _, depth, height, width = planes.shape
    across = ops.matmul(ops.reshape(planes, (-1, width)), ops.convert_to_tensor(columns.T))
    down = ops.matmul(ops.convert_to_tensor(rows[None]), ops.reshape(across, (-1, height, len(columns))))
    return ops.reshape(down, (-1, depth, len(rows), len(columns)))


def resize_planes(
    planes: Tensor, size: Shape, matrix: Callable[[int, int], np.ndarray] = interpolation_matrix
) -> Tensor:
    return resample_planes(planes, *map(matrix, size_of(planes), size))


def resize(maps: Tensor, grid: Shape, matrix: Callable[[int, int], np.ndarray] = interpolation_matrix) -> Tensor:
    grid = tuple(map(int, grid))
    return maps if size_of(maps) == grid else resample(maps, *map(matrix, size_of(maps), grid))


def regrid(grids: Tensor, side: int) -> Tensor:
    """`(B, H, W, D)` grids at `side` by `side` cells: averaged if they have more, and interpolated if fewer."""
    sizes = int(grids.shape[1]), int(grids.shape[2])
    if sizes == (side, side):
        return grids
    matrices = ((area_matrix if size > side else interpolation_matrix)(size, side) for size in sizes)
    return ops.transpose(resample_planes(ops.transpose(grids, (0, 3, 1, 2)), *matrices), (0, 2, 3, 1))


def logit(probabilities: Tensor, floor: float = 1e-6) -> Tensor:
    probabilities = ops.clip(probabilities, floor, 1 - floor)
    return ops.log(probabilities / (1 - probabilities))


def soft_assignment(planes: Tensor, count: int) -> Tensor:
    """`(B, count, H, W)`: each pixel's share in `count` pixels that are sampled from its own `(B, D, H, W)` image."""
    depth, (height, width) = planes.shape[1], size_of(planes)
    flat = ops.reshape(planes, (-1, depth, height * width))
    # A golden-ratio lattice covers the image evenly, and no fence lines up with it.
    steps = np.arange(count) + 0.5
    places = (steps * height // count) * width + (steps * 0.618034 % 1 * width) // 1
    samples = ops.swapaxes(gather(flat, places.astype("int32"), 2), 1, 2)
    logits = ops.matmul(samples, flat) - ops.sum(ops.square(samples), axis=2, keepdims=True) / 2
    # The floor avoids denormal numbers, which are very slow.
    weights = ops.exp(ops.maximum(logits - ops.max(logits, axis=1, keepdims=True), -20.0))
    return ops.reshape(weights * (1 / ops.sum(weights, axis=1, keepdims=True)), (-1, count, height, width))


def weighted_mean(maps: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean over the last two axes of arrays or tensors. It is zero where nothing has weight."""
    xp = namespace(maps, weights)
    return xp.sum(xp.multiply(maps, weights), axis=(-2, -1)) / xp.maximum(xp.sum(weights, axis=(-2, -1)), 1e-6)


def product(grid: Tensor, matrix: Tensor) -> Tensor:
    """The product of the last axis of `grid` with `matrix`, computed as one flat matrix product."""
    flat = ops.matmul(ops.reshape(grid, (-1, matrix.shape[0])), matrix)
    return ops.reshape(flat, (-1, *ops.shape(grid)[1:-1], matrix.shape[1]))


def dot(values: Tensor, weights: Tensor) -> Tensor:
    """The dot product over the last axis. It uses `matmul`, since LiteRT loses the batch in multiplying by zeros."""
    return ops.reshape(product(values, ops.reshape(weights, (values.shape[-1], 1))), (-1, *values.shape[1:-1]))


def either(first: Tensor, second: Tensor) -> Tensor:
    """The probability of at least one of two independent events. The `second` may be None."""
    return first if second is None else 1 - (1 - second) * (1 - first)
