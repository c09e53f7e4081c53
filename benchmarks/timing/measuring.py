"""Clocks, peak memory, and the models and images that are timed."""

import resource
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from steps import RESNET_18, build, in_new_process

from keras_compnet import CompNet, data
from keras_compnet.synthetic.objects import draw_objects


@dataclass(frozen=True)
class Setup:
    backbone: str = RESNET_18
    weights: bool = True
    policy: str = "float32"
    size: int = 224
    classes: int = 20
    many_classes: int = 1000
    images: int = 1000
    few: int = 64
    boxes: int = 200
    doubts: int = 5000
    rounds: int = 5
    frames: str = ""

    def model(self, classes: int | None = None, **settings: Any) -> CompNet:
        keras.config.set_dtype_policy(self.policy)
        weights = "imagenet" if self.weights else None
        return build(self.backbone, self.size, num_classes=classes or self.classes, weights=weights, **settings)


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def wait_for(outputs: Any) -> None:
    """A device works on after a call has returned."""
    if keras.backend.backend() == "jax":
        import jax

        jax.block_until_ready(outputs)
    elif keras.backend.backend() == "torch":
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
    else:
        import tensorflow as tf

        if tf.config.list_logical_devices("GPU"):
            tf.test.experimental.sync_devices()


def best_seconds(functions: Mapping[str, Callable[[], Any]], rounds: int, burst: int = 1) -> dict[str, float]:
    """Each function's shortest time. They take turns, so that a drift in the machine's speed touches all alike.

    A median would not do: for seconds on end, a virtual machine may run all threads on one core.
    A turn has `burst` calls, since NumPy's threads spin after their work and slow the next call.
    """
    turns = [[min(seconds(f) for _ in range(burst)) for f in functions.values()] for _ in range(rounds)]
    return dict(zip(functions, map(min, zip(*turns, strict=True)), strict=True))


def peak() -> float:
    """Of this process's resident memory so far, in GiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def _timed(prepare: Callable[..., Callable], rounds: int, *arguments: Any) -> tuple[float, float]:
    return best_seconds({"": prepare(*arguments)}, rounds)[""], peak()


def tenfold(prepare: Callable[..., Callable], count: int, *arguments: Any, rounds: int = 1) -> dict[str, object]:
    """Times what `prepare(count, *arguments)` returns, and the same for ten times the count, each in a new process."""
    (took, low), (longer, high) = (in_new_process(_timed, prepare, rounds, n, *arguments) for n in (count, 10 * count))
    return {"Up to": f"{10 * count:,}", "Time": f"{longer / took:.1f}", "Peak memory": high / low, "Peak GiB": high}


def pooled(model: CompNet) -> keras.Model:
    images = keras.Input(model.image_shape)
    vector = keras.layers.GlobalAveragePooling2D()(keras.tree.flatten(model.extractor(images))[-1])
    return keras.Model(images, keras.layers.Dense(model.num_classes, activation="softmax", dtype="float32")(vector))


class Drawings(keras.utils.PyDataset):
    """Any number of different images, in constant memory. Time does not depend on what they show."""

    def __init__(self, count: int, classes: int, size: int) -> None:
        super().__init__()
        self.count, self.classes = count, classes
        self.images = np.stack([data.resize_image(image, (size, size)) for image in draw_objects(32)[0]])

    def __len__(self) -> int:
        return -(-self.count // 32)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.arange(32 * index, min(32 * index + 32, self.count))
        shift = divmod(index, self.images.shape[1])
        return np.roll(self.images[: len(rows)], shift, (1, 2)), rows % self.classes

    def arrays(self) -> list[np.ndarray]:
        return [np.concatenate(part) for part in zip(*(self[index] for index in range(len(self))), strict=True)]
