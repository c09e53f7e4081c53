"""Times a whole CompNet against its backbone: prediction, `adapt`, fine-tuning, feature caching and many classes."""

import argparse
import functools
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from unittest import mock

import keras
import numpy as np
from measuring import (
    Drawings,
    add_model_options,
    best_seconds,
    compnet,
    in_new_process,
    pooled,
    print_machine,
    print_table,
    seconds,
    wait_for,
)

from keras_compnet import FeatureCache
from keras_compnet._backend import compiling


def arrays(data: Drawings) -> list[np.ndarray]:
    return [np.concatenate(part) for part in zip(*(data[index] for index in range(len(data))), strict=True)]


def in_batches(model: keras.Model, x: np.ndarray) -> list:
    # On TensorFlow, `predict` tends to return after 1.3 s times a power of two, which hides small differences.
    return [model.predict_on_batch(x[start : start + 32]) for start in range(0, len(x), 32)]


def time_prediction(options: Namespace) -> dict[str, float]:
    adapted, fitted = compnet(options), compnet(options)
    images, labels = arrays(Drawings(options.few, options.classes, options.size))
    fenced = np.where(np.arange(options.size)[:, None] % 24 < 10, np.uint8(90), images)
    adapted.adapt(images, labels, verbose=0)
    fitted.set_weights(adapted.get_weights())
    fitted.compile()
    first_fit = seconds(lambda: fitted.fit(images, labels, epochs=0, verbose=0))
    baseline = pooled(adapted)

    functions = {
        "pooled": lambda: in_batches(baseline, images),
        "`predict` after `adapt`": lambda: in_batches(adapted, images),
        "`explain` after `adapt`": lambda: adapted.explain(images),
        "`predict` after `fit`": lambda: in_batches(fitted, images),
        "`predict` after `fit`, with fences": lambda: in_batches(fitted, fenced),
        "`explain` after `fit`": lambda: fitted.explain(images),
    }
    return best_seconds(functions, options.rounds) | {"Training the finder and the refiner": first_fit}


def time_adapt(options: Namespace, count: int, with_pass: bool) -> tuple[float, float]:
    """A process's first `adapt`, so its compiling counts. A pass is timed before it and after it."""
    model, data = compnet(options), Drawings(count, options.classes, options.size)
    baseline = pooled(model)

    def one_pass() -> float:
        return seconds(lambda: [baseline.predict_on_batch(data[at][0]) for at in range(len(data))]) if with_pass else 0

    for at in (0, len(data) - 1):  # so that no pass includes its tracing
        baseline.predict_on_batch(data[at][0])
    before, took, after = one_pass(), seconds(lambda: model.adapt(data, verbose=0)), one_pass()
    return took, (before + after) / 2


def time_warm_adapt(options: Namespace) -> dict[str, float]:
    """On new models, with the features in memory and with the functions compiled by an earlier `adapt`."""
    images, labels = arrays(Drawings(options.images // 2, options.classes, options.size))
    cache, run, inside = FeatureCache(), compiling._run, []
    baseline = pooled(first := compnet(options))
    first.adapt(images, labels, cache=cache, verbose=0)

    def timed(program: Callable, tensors: list) -> object:
        start, outputs = time.perf_counter(), run(program, tensors)
        wait_for(outputs)
        inside.append(time.perf_counter() - start)
        return outputs

    turns = []
    for _ in range(3):
        model = compnet(options)
        inside.clear()
        with mock.patch.object(compiling, "_run", timed):
            took = seconds(functools.partial(model.adapt, images, labels, cache=cache, verbose=0))
        turns.append((took, took - sum(inside), seconds(lambda: in_batches(baseline, images))))
    return {"adapt": min(turns)[0], "outside": min(turns)[1], "pass": min(turn[2] for turn in turns)}


def time_fine_tuning(options: Namespace) -> dict[str, float]:
    images, labels = arrays(Drawings(max(32, options.classes), options.classes, options.size))
    model, baseline = compnet(options, trainable_backbone=True), pooled(compnet(options, trainable_backbone=True))
    model.adapt(images, labels, verbose=0)
    model.compile()
    baseline.compile("adam", "sparse_categorical_crossentropy")
    steps = {"CompNet": model, "pooled": baseline}
    functions = {name: functools.partial(one.train_on_batch, images[:32], labels[:32]) for name, one in steps.items()}
    return best_seconds(functions, options.rounds)


def time_epochs(options: Namespace) -> dict[str, float]:
    images, labels = arrays(Drawings(options.few, options.classes, options.size))
    model, took = compnet(options), {}
    model.compile()
    model.fit(images, labels, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        for name, cache in {"none": None, "memory": True, "disk": folder}.items():
            model.compile()  # Each run pays for its own tracing.
            took[name] = seconds(lambda cache=cache: model.fit(images, labels, epochs=10, cache=cache, verbose=0))
    return took


def time_many_classes(options: Namespace) -> dict[str, float]:
    model = compnet(options, options.many_classes)
    model.adapt(Drawings(options.images, options.many_classes, options.size), verbose=0)
    model.compile()
    images, labels = arrays(Drawings(64, options.many_classes, options.size))
    baseline = pooled(model)
    functions = {
        "pooled": lambda: baseline.predict(images, verbose=0),
        "predict": lambda: model.predict(images, verbose=0),
        "fit": lambda: model.fit(images, labels, adapt=False, verbose=0),
    }
    return best_seconds(functions, options.rounds)


def prediction(options: Namespace) -> list[tuple]:
    took, peak = in_new_process(time_prediction, options)
    return [(f"{name} / pooled head", value / took["pooled"], peak) for name, value in took.items() if name != "pooled"]


def adapt(options: Namespace) -> list[tuple]:
    (took, one_pass), peak = in_new_process(time_adapt, options, options.images, True)
    warm, warm_peak = in_new_process(time_warm_adapt, options)
    title = f"`adapt` with a warm cache, {options.images // 2:,} images"
    return [
        (f"`adapt` / one backbone pass, {options.images:,} images", took / one_pass, peak),
        (f"{title} / one backbone pass", warm["adapt"] / warm["pass"], warm_peak),
        (f"{title}: share outside compiled functions", warm["outside"] / warm["adapt"], warm_peak),
    ]


def growth(options: Namespace) -> list[tuple]:
    ((took, _), peak), ((longer, _), higher) = (
        in_new_process(time_adapt, options, times * options.images, False) for times in (1, 10)
    )
    return [
        ("`adapt` on ten times the images: time", longer / took, higher),
        ("`adapt` on ten times the images: peak memory", higher / peak, higher),
    ]


def fine_tuning(options: Namespace) -> list[tuple]:
    took, peak = in_new_process(time_fine_tuning, options)
    return [("A step of fine-tuning / one of the pooled model", took["CompNet"] / took["pooled"], peak)]


def cache(options: Namespace) -> list[tuple]:
    took, peak = in_new_process(time_epochs, options)
    return [(f"10 epochs, no cache / {name} cache", took["none"] / took[name], peak) for name in ("memory", "disk")]


def classes(options: Namespace) -> list[tuple]:
    took, peak = in_new_process(time_many_classes, options)
    title = f"{options.many_classes:,} classes: `{{}}` / pooled head's `predict`"
    return [(title.format(name), took[name] / took["pooled"], peak) for name in ("predict", "fit")]


PARTS = {part.__name__: part for part in (prediction, adapt, growth, fine_tuning, cache, classes)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add_model_options(parser)
    add("--many-classes", type=int, default=1000)
    add("--images", type=int, default=2000, help="for adapt; half as many with a warm cache")
    add("--few", type=int, default=256, help="images for prediction and for the epochs")
    options = parser.parse_args(argv)
    rows = (row for name in options.parts for row in PARTS[name](options))
    print_machine()
    print_table(["Measure", "Ratio", "Peak GiB"], rows)


if __name__ == "__main__":
    main()
