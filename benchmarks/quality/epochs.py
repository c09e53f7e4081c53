"""What the epochs add to `adapt`, and what another light or int8 weights cost."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from steps import Row

from keras_compnet import CompNet, FeatureCache
from keras_compnet.evaluation import pooled_baseline
from quality.protocol import SOLID, Crops, Labelled, Protocol, percent


def gains(protocol: Protocol, folder: Path) -> Iterator[Row]:
    crops, cache = Crops(protocol, folder), FeatureCache()
    adapted, fitted = protocol.model(crops.names), protocol.model(crops.names)
    adapted.adapt(*crops.train, cache=cache, verbose=0)
    fitted.set_weights(adapted.get_weights())
    protocol.fitted(fitted, *crops.train, cache=cache)
    models = {"Pooled": pooled_baseline(adapted, *crops.train, cache=cache), "`adapt`": adapted, "`fit`": fitted}
    for name, report in crops.score(models, cache, SOLID).items():
        cells = {"Clean": report.accuracy("clean").value, "Solid": report.accuracy(None, SOLID).value}
        yield "The epochs", {"Data": folder.name, "Model": name} | {x: percent(share) for x, share in cells.items()}


def _in_other_lights(images: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    casts = 1 + rng.choice([-0.2, 0.2], (len(images), 1)) * np.eye(3)[rng.integers(3, size=len(images))]
    lit = {"As taken": images, "Cast": images * casts[:, None, None], "Warm": images * [1.15, 1, 0.7]}
    lit |= {"Dim": images / 2, "Grey": (images @ [[0.299], [0.587], [0.114]]).repeat(3, axis=-1)}
    return {name: one.clip(0, 255).astype("uint8") for name, one in lit.items()}


def light(protocol: Protocol, folder: Path) -> Iterator[Row]:
    crops, cache = Crops(protocol, folder), FeatureCache()
    for name, options in {"Default": {}, "`colour_constancy=False`": {"colour_constancy": False}}.items():
        model, cells = protocol.model(crops.names, **options), {"Model": name}
        model.adapt(*crops.train, cache=cache, verbose=0)
        for heading, images in _in_other_lights(crops.test[0], protocol.seed).items():
            found = model.explain(images, cache=cache)
            confidence = found.probabilities.max(axis=1).mean()
            cells[heading] = f"{percent(np.mean(found.labels == crops.test[1]))} ({confidence:.0%})"
        yield f"Light, {folder.name}", cells


def _in_litert(model: CompNet, test: Labelled, **options: object) -> dict[str, str]:
    from ai_edge_litert.interpreter import Interpreter

    with tempfile.TemporaryDirectory() as folder:
        model.export(path := Path(folder, "model.tflite"), verbose=False, **options)
        run = Interpreter(str(path)).get_signature_runner()
        [given], [result] = run.get_input_details(), run.get_output_details()
        labels = [run(**{given: image[None].astype("float32")})[result].argmax() for image in test[0]]
        return {"Clean": percent(np.mean(labels == test[1])), "MB": f"{path.stat().st_size / 1e6:.0f}"}


def int8(protocol: Protocol, folder: Path) -> Iterator[Row]:
    import tensorflow as tf

    crops = Crops(protocol, folder)
    model = protocol.model(crops.names)
    model.adapt(*crops.train, verbose=0)
    for name, options in {"float32": {}, "int8": {"optimizations": [tf.lite.Optimize.DEFAULT]}}.items():
        yield f"LiteRT, {folder.name}", {"Weights": name} | _in_litert(model, crops.test, **options)
