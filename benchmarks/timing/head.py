"""Times `CompositionalHead` against its two matrix products in NumPy, and against a broadcast-and-sum head."""

import math
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops
from steps import Row, in_new_process

from keras_compnet import CompositionalHead
from keras_compnet._core.math import TINY, scaled_densities
from keras_compnet._core.types import Tensor
from keras_compnet.losses import ClassLoss
from timing.measuring import Setup, best_seconds, peak

SHAPE, KERNELS, MIXTURES, CLASSES = (32, 14, 14, 512), 512, 4, (12, 100)


class BroadcastHead(keras.layers.Wrapper):
    """The same scores, through a tensor of batch x positions x classes x mixtures x kernels."""

    def call(self, features: Tensor) -> Tensor:
        head = self.layer
        log_densities = head.kernels(features)
        densities, shift = scaled_densities(log_densities)
        mixed = ops.sum(densities[:, :, :, None, None] * head.mixtures.coefficients, axis=-1)
        return head.reasoning([ops.log(mixed + TINY) + shift[..., None], head.occluders(log_densities)])


def _ratios(classes: int, shape: tuple[int, ...], kernels: int, rounds: int) -> Row:
    rng = np.random.default_rng(0)
    batch, positions, depth = shape[0], math.prod(shape[1:3]), shape[3]
    features = np.maximum(rng.standard_normal(shape, "float32"), 0)
    tensor, labels = ops.convert_to_tensor(features), ops.convert_to_tensor(np.arange(batch) % classes)
    head = CompositionalHead(classes, kernels, MIXTURES)
    model = keras.Sequential([keras.Input(shape[1:]), head])
    # With no `jit_compile` argument: this is what a user gets without asking.
    model.compile("adam", ClassLoss(temperature=2))

    directions = rng.random((depth, kernels), "float32")
    alpha = rng.random((positions, kernels, classes * MIXTURES), "float32")
    whole = keras.Sequential([keras.Input(shape[1:]), CompositionalHead(classes, kernels, MIXTURES)])
    whole.compile("adam", ClassLoss(temperature=2), jit_compile=keras.backend.backend() != "torch")
    functions = {
        "products": lambda: (features.reshape(-1, depth) @ directions).reshape(positions, batch, kernels) @ alpha,
        "Forward": lambda: model.predict_on_batch(tensor),
        "Training step": lambda: model.train_on_batch(tensor, labels),
        "With `jit_compile=True`": lambda: whole.train_on_batch(tensor, labels),
    }
    took = best_seconds(functions, rounds, burst=3)
    cells = {name: took[name] / took["products"] for name in list(took)[1:]} | {"Peak GiB": f"{peak():.1f}"}
    if classes == CLASSES[0]:  # With more, the broadcast would not fit in memory.
        slow = keras.Sequential([keras.Input(shape[1:]), BroadcastHead(head)])
        np.testing.assert_allclose(slow.predict_on_batch(tensor), model.predict_on_batch(tensor), rtol=1e-3)
        took = best_seconds({"products": functions["products"], "": lambda: slow.predict_on_batch(tensor)}, rounds, 3)
        cells["Forward, by broadcast and sum"] = took[""] / took["products"]
    return "The head", {"Classes": classes} | cells


def head(setup: Setup) -> Iterator[Row]:
    for classes in CLASSES:
        yield in_new_process(_ratios, classes, SHAPE, KERNELS, setup.rounds)
