"""Times a whole CompNet against its backbone: prediction, `adapt`, feature caching and many classes."""

import argparse
import tempfile
from argparse import Namespace

import keras
import numpy as np
from measuring import RESNET_18, Drawings, best_seconds, build, in_new_process, print_machine, print_table, seconds

from keras_compnet import CompNet


def compnet(options: Namespace, classes: int | None = None) -> CompNet:
    return build(options.backbone, options.size, num_classes=classes or options.classes, weights=options.weights)


def pooled(model: CompNet) -> keras.Model:
    images = keras.Input(model.image_shape)
    vector = keras.layers.GlobalAveragePooling2D()(keras.tree.flatten(model.extractor(images))[-1])
    return keras.Model(images, keras.layers.Dense(model.num_classes, activation="softmax")(vector))


def arrays(data: Drawings) -> list[np.ndarray]:
    return [np.concatenate(part) for part in zip(*(data[index] for index in range(len(data))), strict=True)]


def time_prediction(options: Namespace) -> dict[str, float]:
    adapted, fitted = compnet(options), compnet(options)
    images, labels = arrays(Drawings(options.few, options.classes, options.size))
    fenced = np.where(np.arange(options.size)[:, None] % 24 < 10, np.uint8(90), images)
    adapted.adapt(images, labels, verbose=0)
    fitted.set_weights(adapted.get_weights())
    fitted.compile()
    first_fit = seconds(lambda: fitted.fit(images, labels, epochs=0, verbose=0))
    baseline = pooled(adapted)

    def in_batches(model: keras.Model, x: np.ndarray) -> list:
        # On TensorFlow, `predict` tends to return after 1.3 s times a power of two, which hides small differences.
        return [model.predict_on_batch(x[start : start + 32]) for start in range(0, len(x), 32)]

    functions = {
        "pooled": lambda: in_batches(baseline, images),
        "`predict` after `adapt`": lambda: in_batches(adapted, images),
        "`explain` after `adapt`": lambda: adapted.explain(images),
        "`predict` after `fit`": lambda: in_batches(fitted, images),
        "`predict` after `fit`, with fences": lambda: in_batches(fitted, fenced),
        "`explain` after `fit`": lambda: fitted.explain(images),
    }
    return best_seconds(functions, options.rounds) | {"Training the pixel maps": first_fit}


def time_adapt(options: Namespace, count: int, with_pass: bool) -> tuple[float, float]:
    model, data = compnet(options), Drawings(count, options.classes, options.size)
    took = seconds(lambda: model.adapt(data, verbose=0))
    if not with_pass:
        return took, 0.0
    return took, best_seconds({"pass": lambda: pooled(model).predict(data, verbose=0)}, rounds=2)["pass"]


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
        "fit": lambda: model.fit(images, labels, verbose=0),
    }
    return best_seconds(functions, options.rounds)


def prediction(options: Namespace) -> list[tuple]:
    took, peak = in_new_process(time_prediction, options)
    return [(f"{name} / pooled head", time / took["pooled"], peak) for name, time in took.items() if name != "pooled"]


def adapt(options: Namespace) -> list[tuple]:
    (took, one_pass), peak = in_new_process(time_adapt, options, options.images, True)
    (longer, _), higher = in_new_process(time_adapt, options, 10 * options.images, False)
    return [
        (f"`adapt` / one backbone pass, {options.images:,} images", took / one_pass, peak),
        ("`adapt` on ten times the images: time", longer / took, higher),
        ("`adapt` on ten times the images: peak memory", higher / peak, higher),
    ]


def cache(options: Namespace) -> list[tuple]:
    took, peak = in_new_process(time_epochs, options)
    return [(f"10 epochs, no cache / {name} cache", took["none"] / took[name], peak) for name in ("memory", "disk")]


def classes(options: Namespace) -> list[tuple]:
    took, peak = in_new_process(time_many_classes, options)
    title = f"{options.many_classes:,} classes: `{{}}` / pooled head's `predict`"
    return [(title.format(name), took[name] / took["pooled"], peak) for name in ("predict", "fit")]


PARTS = {part.__name__: part for part in (prediction, adapt, cache, classes)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--backbone", default=RESNET_18, help="as for build_compnet, or a .keras file")
    add("--no-weights", dest="weights", action="store_const", const=None, default="imagenet", help="download none")
    add("--size", type=int, default=224)
    add("--classes", type=int, default=20)
    add("--many-classes", type=int, default=1000)
    add("--images", type=int, default=2000, help="for adapt")
    add("--few", type=int, default=256, help="images for prediction and for the epochs")
    add("--rounds", type=int, default=7)
    options = parser.parse_args(argv)
    rows = (row for name in options.parts for row in PARTS[name](options))
    print_machine()
    print_table(["Measure", "Ratio", "Peak GiB"], rows)


if __name__ == "__main__":
    main()
