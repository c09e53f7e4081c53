"""A small network that reads the features of a box and its margin: where is the object hidden, and does it go on?"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops
from scipy import linalg, special

from keras_compnet._core import devices
from keras_compnet._core.compiling import program_of
from keras_compnet._core.math import area_matrix, interpolation_matrix
from keras_compnet._core.types import Tensor

MARGIN, GRID = 0.25, 14
_GRIDS, _CHANNELS, _WIDTH, _DROPOUT, _BATCH = (GRID, GRID // 2), 128, 32, 0.3, 32
# A side is cut short if the object goes on by this log ratio; the second is a typical one.
_CUT, _TYPICAL_CUT = 0.1, 0.35


class Projection(NamedTuple):
    """Takes one feature layer to its leading axes, partly whitened."""

    centre: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray) -> "Projection":
        vectors = _compressed(features).reshape(-1, features.shape[-1])
        centre, size = vectors.mean(axis=0), vectors.shape[1]
        covariance = ((vectors - centre).T @ (vectors - centre) / len(vectors)).astype("float64")
        variances, axes = linalg.eigh(covariance, subset_by_index=(max(size - _CHANNELS, 0), size - 1))
        variances = np.maximum(variances, 1e-6 * variances.max() + 1e-12)
        return cls(centre, (axes * variances**-0.25 / np.sqrt(np.sqrt(variances).mean())).astype("float32"))

    def __call__(self, features: np.ndarray, side: int) -> np.ndarray:
        grids = (_compressed(features) - self.centre) @ self.axes
        if grids.shape[1:3] == (side, side):
            return grids
        rows, columns = (
            (area_matrix if size > side else interpolation_matrix)(size, side) for size in grids.shape[1:3]
        )
        return np.einsum("ih,bhjd->bijd", rows, columns @ grids, optimize=True)


def _compressed(features: np.ndarray) -> np.ndarray:
    return np.copysign(np.sqrt(np.abs(features)), features)


def projected(projections: Sequence[Projection], features: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The finest and the coarsest layer, which may be the same one."""
    return [one(grid, side) for one, grid, side in zip(projections, (features[0], features[-1]), _GRIDS, strict=True)]


class Reading(NamedTuple):
    hidden: np.ndarray  # (N, GRID, GRID) log odds, over the box and its margin
    goes_on: np.ndarray  # (N, 4), the probability that the object goes on beyond each edge
    reach: np.ndarray  # (N, 4), how far if it does, as a share of the box


def build(channels: Sequence[int], seed: int) -> keras.Model:
    """Saved models hold its weights by their layers' names, so a change needs a migration."""
    seeds = iter(np.random.default_rng(seed).integers(2**31, size=32).tolist())
    plain = {"dtype": "float32"}

    def learnt(kind: type, name: str, *args: int, **kwargs: str) -> keras.Layer:
        start = keras.initializers.VarianceScaling(1 / 3, distribution="uniform", seed=next(seeds))
        return kind(*args, name=name, kernel_initializer=start, **kwargs, **plain)

    def convolution(name: str, **kwargs: str) -> keras.Layer:
        return learnt(layers.Conv2D, name, _WIDTH, 3, padding="same", data_format="channels_last", **kwargs)

    def dropped(x: Tensor) -> Tensor:
        shape = (None, *[1] * (len(x.shape) - 2), None)
        return layers.Dropout(_DROPOUT, shape, seed=next(seeds), **plain)(x)

    def halved(x: Tensor) -> Tensor:
        return layers.AveragePooling2D(2, padding="same", data_format="channels_last", **plain)(x)

    def resized(x: Tensor, side: int) -> Tensor:
        return ops.image.resize(x, (side, side), data_format="channels_last")

    shapes = [*zip(_GRIDS, _GRIDS, channels, strict=True), (GRID, GRID, 3)]
    fine, coarse, known = inputs = [keras.Input(shape, dtype="float32") for shape in shapes]
    cells = learnt(layers.Dense, "fine", _WIDTH)(dropped(fine)) + learnt(layers.Dense, "known", _WIDTH)(known)
    grid = ops.relu(halved(ops.relu(cells)) + learnt(layers.Dense, "coarse", _WIDTH)(dropped(coarse)))
    for name in ("near", "far"):
        grid = grid + convolution(name, activation="relu")(grid)
    layout = dropped(layers.Reshape((16 * _WIDTH,), **plain)(halved(grid)))
    gist = learnt(layers.Dense, "gist", 2 * _WIDTH, activation="relu")(layout)
    expected = layers.Reshape((4, 4, _WIDTH), **plain)(learnt(layers.Dense, "expected", 16 * _WIDTH)(gist))
    grid = convolution("merged")(grid + resized(expected, _GRIDS[1]))
    hidden = learnt(layers.Dense, "hidden", 1)(ops.relu(resized(grid, GRID) + cells))
    edges = learnt(layers.Dense, "edges", 8)(ops.concatenate([gist, layout], axis=1))
    return keras.Model(inputs, [hidden, edges], name="scene_reader")


def weights_of(network: keras.Model) -> dict[str, keras.Variable]:
    return {f"{layer.name}.{weight.name}": weight for layer in network.layers for weight in layer.trainable_weights}


def rebuilt(weights: Mapping[str, np.ndarray]) -> keras.Model:
    network = build([len(weights[f"{name}.kernel"]) for name in ("fine", "coarse")], 0)
    for name, weight in weights_of(network).items():
        weight.assign(weights[name])
    return network


def _outputs(network: keras.Model, inputs: list[Tensor]) -> list[Tensor]:
    return network(inputs, training=False)


def read(network: keras.Model, inputs: Sequence[np.ndarray]) -> Reading:
    hidden, edges = map(devices.to_numpy, program_of(network, _outputs)(list(inputs)))
    reach = np.expm1(np.clip(edges[:, 4:] / 4 + _TYPICAL_CUT, 0, 1.5))
    return Reading(hidden[..., 0], special.expit(edges[:, :4]), reach)


def _map_loss(truth: Tensor, odds: Tensor) -> Tensor:
    """Only where the object is: behind it or before it, anything else looks the same."""
    return ops.mean(truth[..., 1:] * ops.softplus(odds) - truth[..., :1] * odds, axis=(1, 2, 3))


def _edge_loss(growth: Tensor, edges: Tensor) -> Tensor:
    cut, odds = ops.cast(growth > _CUT, "float32"), edges[:, :4]
    distance = ops.abs(edges[:, 4:] / 4 + _TYPICAL_CUT - growth)
    return ops.mean(ops.softplus(odds) - cut * odds + 3 * cut * distance, axis=1)


@devices.retracing_unreported()
def train(
    inputs: Sequence[np.ndarray], masks: np.ndarray, growth: np.ndarray, epochs: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """`masks` hold each cell's share of hidden object, and of object. `growth` takes a box to the whole one."""
    network = build([one.shape[-1] for one in inputs[:2]], int(rng.integers(2**31)))
    steps = epochs * max(1, len(masks) // _BATCH)
    rate = keras.optimizers.schedules.CosineDecay(1e-4, steps - steps // 10, 0, "rate", 3e-3, steps // 10)
    network.compile(keras.optimizers.AdamW(rate, weight_decay=0.05), [_map_loss, _edge_loss], auto_scale_loss=False)
    targets = masks / masks[..., 1].mean(), np.log1p(np.maximum(growth, 0))
    order = np.concatenate([rng.permutation(len(masks)) for _ in range(epochs)])
    for rows in np.resize(order, (steps, _BATCH)):
        network.train_on_batch(*([one[rows].astype("float32") for one in part] for part in (inputs, targets)))
    return {name: np.array(devices.to_numpy(weight)) for name, weight in weights_of(network).items()}
