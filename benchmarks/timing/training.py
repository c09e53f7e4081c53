"""Training against the backbone: `adapt`, fine-tuning, feature caching and many classes."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest import mock

import keras
from steps import Row, in_new_process

from keras_compnet import FeatureCache
from keras_compnet._backend import compiling
from timing.measuring import Drawings, Setup, best_seconds, peak, pooled, seconds, wait_for


def _row(measure: str, ratio: float) -> Row:
    return "Training", {"Measure": measure, "Ratio": ratio, "Peak GiB": f"{peak():.1f}"}


def _one_pass(model: keras.Model, data: Drawings) -> float:
    # On TensorFlow, `predict` tends to return after 1.3 s times a power of two, which hides small differences.
    return seconds(lambda: [model.predict_on_batch(data[at][0]) for at in range(len(data))])


def adapt(setup: Setup) -> Iterator[Row]:
    """A process's first `adapt`, so its compiling counts; then on new models, from the features that it has left."""
    model, data, cache = setup.model(), Drawings(setup.images, setup.classes, setup.size), FeatureCache()
    baseline, run, inside = pooled(model), compiling._run, []
    for at in (0, len(data) - 1):  # so that no pass includes its tracing
        baseline.predict_on_batch(data[at][0])
    before, took = _one_pass(baseline, data), seconds(lambda: model.adapt(data, cache=cache, verbose=0))
    one_pass = (before + _one_pass(baseline, data)) / 2
    yield _row(f"A process's first `adapt` / one backbone pass, {setup.images:,} images", took / one_pass)

    def timed(program: Callable, tensors: list) -> object:
        start, outputs = time.perf_counter(), run(program, tensors)
        wait_for(outputs)
        inside.append(time.perf_counter() - start)
        return outputs

    turns, arrays = [], data.arrays()
    for _ in range(3):
        again = functools.partial(setup.model().adapt, *arrays, cache=cache, verbose=0)
        inside.clear()
        with mock.patch.object(compiling, "_run", timed):
            turns.append((seconds(again), sum(inside)))
    took, compiled = min(turns)
    yield _row("The same with a warm cache", took / one_pass)
    yield _row("The share of that outside compiled functions", 1 - compiled / took)


def fine_tuning(setup: Setup) -> Iterator[Row]:
    images, labels = Drawings(max(32, setup.classes), setup.classes, setup.size).arrays()
    model, baseline = setup.model(trainable_backbone=True), pooled(setup.model(trainable_backbone=True))
    model.adapt(images, labels, verbose=0)
    model.compile()
    baseline.compile("adam", "sparse_categorical_crossentropy")
    steps = {"CompNet": model, "pooled": baseline}
    functions = {name: functools.partial(one.train_on_batch, images[:32], labels[:32]) for name, one in steps.items()}
    took = best_seconds(functions, setup.rounds)
    yield _row("A step of fine-tuning / one of the pooled model", took["CompNet"] / took["pooled"])


def cache(setup: Setup) -> Iterator[Row]:
    images, labels = Drawings(setup.few, setup.classes, setup.size).arrays()
    model, took = setup.model(), {}
    model.compile()
    model.fit(images, labels, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        for name, cache in {"none": None, "memory": True, "disk": folder}.items():
            model.compile()  # Each run pays for its own tracing.
            took[name] = seconds(functools.partial(model.fit, images, labels, epochs=10, cache=cache, verbose=0))
    for name in ("memory", "disk"):
        yield _row(f"10 more epochs on {setup.few} images, no cache / {name} cache", took["none"] / took[name])


def _first_call(setup: Setup, epochs: int) -> float:
    """The seconds of a process's first `fit` of so many cached epochs or, for none, of its first `adapt`."""
    model, data = setup.model(), Drawings(4 * setup.few, setup.classes, setup.size).arrays()
    model.compile()
    call = functools.partial(model.fit, epochs=epochs, cache=True) if epochs else model.adapt
    return seconds(lambda: call(*data, verbose=0))


def first_fit(setup: Setup) -> Iterator[Row]:
    fit, adapt = (in_new_process(_first_call, setup, epochs) for epochs in (3, 0))
    yield (
        "Training",
        {"Measure": f"A first `fit` of 3 cached epochs / `adapt`, {4 * setup.few} images", "Ratio": fit / adapt},
    )


def classes(setup: Setup) -> Iterator[Row]:
    model = setup.model(setup.many_classes)
    model.adapt(Drawings(max(setup.images, setup.many_classes), setup.many_classes, setup.size), verbose=0)
    model.compile()
    images, labels = Drawings(32, setup.many_classes, setup.size).arrays()
    functions = {
        "pooled": functools.partial(pooled(model).predict_on_batch, images),
        "predict": functools.partial(model.predict_on_batch, images),
        "train": functools.partial(model.train_on_batch, images, labels),
    }
    took = best_seconds(functions, setup.rounds)
    for name in ("predict", "train"):
        yield _row(
            f"{setup.many_classes:,} classes: `{name}_on_batch` / pooled prediction", took[name] / took["pooled"]
        )
