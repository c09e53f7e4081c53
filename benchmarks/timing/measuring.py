"""Timing, memory and tables for the benchmarks."""

import argparse
import multiprocessing
import os
import platform
import resource
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import numpy as np

from keras_compnet import CompNet, build_compnet, data
from keras_compnet.synthetic.objects import draw_objects

RESNET_18 = "hf://timm/resnet18.a1_in1k"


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


def _with_peak(function: Callable, *arguments: Any) -> tuple[Any, float]:
    result = function(*arguments)
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def in_new_process(function: Callable, *arguments: Any) -> tuple[Any, float]:
    """The result, and the peak resident memory of that process in GiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def build(backbone: str, size: int, **options: Any) -> CompNet:
    """`backbone` is as for `build_compnet`, or a .keras file."""
    source = keras.saving.load_model(backbone) if backbone.endswith(".keras") else backbone
    return build_compnet(source, input_shape=(size, size, 3), **options)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backbone", default=RESNET_18, help="as for build_compnet, or a .keras file")
    add("--no-weights", dest="weights", action="store_const", const=None, default="imagenet", help="download none")
    add("--policy", default="float32", help="such as mixed_float16")
    add("--size", type=int, default=224)
    add("--classes", type=int, default=20)
    add("--rounds", type=int, default=7)


def compnet(options: argparse.Namespace, classes: int | None = None, **settings: Any) -> CompNet:
    keras.config.set_dtype_policy(options.policy)
    classes = classes or options.classes
    return build(options.backbone, options.size, num_classes=classes, weights=options.weights, **settings)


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


def print_machine() -> None:
    devices = ", ".join(keras.distribution.list_devices()) if keras.backend.backend() == "jax" else platform.machine()
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, {os.cpu_count()} cores, {devices}\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 2) -> None:
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        cells = (f"{cell:.{digits}f}" if isinstance(cell, float | np.floating) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
