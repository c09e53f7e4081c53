"""Times `CompositionalHead` against its two matrix products in NumPy, and against a broadcast-and-sum head."""

import argparse
import functools
import math

import keras
import numpy as np
from keras import ops
from measuring import best_seconds, in_new_process, print_machine, print_table

from keras_compnet import CompositionalHead
from keras_compnet._core.math import TINY, scaled_densities
from keras_compnet._core.types import Tensor
from keras_compnet.losses import ClassLoss

MIXTURES = 4
BROADCASTS = {"All classes at once": False, "Class by class": True}


class BroadcastHead(keras.layers.Wrapper):
    """The same scores, through a tensor of batch x positions x classes x mixtures x kernels, whole or in slices."""

    def __init__(self, head: CompositionalHead, by_class: bool) -> None:
        super().__init__(head)
        self.by_class = by_class

    def call(self, features: Tensor) -> Tensor:
        head = self.layer
        log_densities = head.kernels(features)
        densities, shift = scaled_densities(log_densities)
        alpha = head.mixtures.coefficients
        if self.by_class:
            sums = [ops.sum(densities[:, :, :, None] * one, axis=-1) for one in ops.unstack(alpha, axis=2)]
            mixed = ops.stack(sums, axis=3)
        else:
            mixed = ops.sum(densities[:, :, :, None, None] * alpha, axis=-1)
        return head.reasoning([ops.log(mixed + TINY) + shift[..., None], head.occluders(log_densities)])


def measure(classes: int, shape: list[int], kernels: int, rounds: int, broadcast: bool) -> dict[str, float]:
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
    functions = {
        "products": lambda: (features.reshape(-1, depth) @ directions).reshape(positions, batch, kernels) @ alpha,
        "forward": lambda: model.predict_on_batch(tensor),
    }
    if broadcast:
        for name, by_class in BROADCASTS.items():
            slow = keras.Sequential([keras.Input(shape[1:]), BroadcastHead(head, by_class)])
            np.testing.assert_allclose(slow.predict_on_batch(tensor), model.predict_on_batch(tensor), rtol=1e-3)
            functions[name] = functools.partial(slow.predict_on_batch, tensor)
    else:
        whole = keras.Sequential([keras.Input(shape[1:]), CompositionalHead(classes, kernels, MIXTURES)])
        whole.compile("adam", ClassLoss(temperature=2), jit_compile=keras.backend.backend() != "torch")
        functions["training"] = lambda: model.train_on_batch(tensor, labels)
        functions["compiled"] = lambda: whole.train_on_batch(tensor, labels)
    return best_seconds(functions, rounds, burst=5)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[12, 100])
    parser.add_argument("--shape", type=int, nargs=4, default=[32, 14, 14, 512])
    parser.add_argument("--kernels", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(argv)
    common = options.shape, options.kernels, options.rounds
    rows = []
    for classes in options.classes:
        took, peak = in_new_process(measure, classes, *common, False)
        rows.append((classes, *(took[name] / took["products"] for name in ("forward", "training", "compiled")), peak))
    took, peak = in_new_process(measure, options.classes[0], *common, True)
    print_machine()
    print_table(
        ["Classes", "Forward / products", "Training step / products", "With `jit_compile=True`", "Peak GiB"], rows
    )
    print_table(
        [f"Broadcast head, {options.classes[0]} classes", "Broadcast / forward", "Peak GiB of all"],
        [(name, took[name] / took["forward"], peak) for name in BROADCASTS],
    )


if __name__ == "__main__":
    main()
