"""The table of Kortylewski et al. (CVPR 2020): plain VGG16, p4, p5, Multi and the default recipe."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from steps import Row

from keras_compnet import CompNet, FeatureCache
from keras_compnet.occlusion import LEVELS
from keras_compnet.occlusion.generator import generator_of
from quality.protocol import SOLID, Crops, Labelled, Protocol, percent

VGG_16, POOL_4, POOL_5 = "hf://timm/vgg16.tv_in1k", "block4_pool", "block5_pool"
EPOCHS = 10


def _conditions(protocol: Protocol, test: Labelled) -> dict[str, Labelled]:
    generator, rng = generator_of(protocol.occluders, protocol.seed), np.random.default_rng(protocol.seed)
    (images, labels), kinds, tests = test, np.repeat(SOLID, protocol.copies), {"Clean": test}
    for low, high in LEVELS.values():
        rows = np.resize(rng.permutation(len(images)), len(kinds))
        copies = [generator.occlude(x, str(kind), (low, high))[0] for x, kind in zip(images[rows], kinds, strict=True)]
        tests[f"{100 * low:.0f}-{high:.0%}"] = np.stack(copies), labels[rows]
    return tests


def _compnets(protocol: Protocol, names: list[str]) -> dict[str, CompNet]:
    layers = {"p4": [POOL_4], "p5": [POOL_5], "Multi": [POOL_4, POOL_5]}
    settings = {name: {"recipe": "paper", "feature_layers": chosen} for name, chosen in layers.items()}
    # No condition has a fence, and without the finder all models can share the features of the test images.
    settings["Default recipe"] = {"find_fences": False, "refine_map": False}
    return {name: protocol.model(names, **own) for name, own in settings.items()}


def _accuracies(protocol: Protocol, crops: Crops) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Each model and its training, with its accuracy on each test. The plain network comes first."""
    models, tests = _compnets(protocol, crops.names), _conditions(protocol, crops.test)
    layers = sorted({layer for model in models.values() for layer in model.extractor.output_names})
    extractor, cache = protocol.model(crops.names, feature_layers=layers).extractor, FeatureCache()

    def features(images: np.ndarray, cache: FeatureCache) -> dict[str, np.ndarray]:
        return dict(zip(extractor.output_names, cache.features(extractor, images), strict=True))

    def flat(grids: Mapping[str, np.ndarray]) -> np.ndarray:
        return normalize(grids[POOL_5].reshape(len(grids[POOL_5]), -1))

    seen = {name: (features(images, FeatureCache()), labels) for name, (images, labels) in tests.items()}
    plain = LogisticRegression(C=100, max_iter=300).fit(flat(features(crops.train[0], cache)), crops.train[1])
    yield "Plain", "", {name: plain.score(flat(grids), labels) for name, (grids, labels) in seen.items()}

    def scored(model: CompNet) -> dict[str, float]:
        inputs = [keras.Input(grid.shape[1:]) for grid in model.extractor.outputs]
        pixels, found = keras.Input(model.image_shape), {}
        head = keras.Model([pixels, *inputs], model.head(inputs, images=pixels))
        for name, (grids, labels) in seen.items():
            given = [tests[name][0], *(grids[layer] for layer in model.extractor.output_names)]
            found[name] = np.mean(head.predict(given, verbose=0).argmax(axis=1) == labels)
        return found

    for name, model in models.items():
        model.adapt(*crops.train, cache=cache, verbose=0)
        yield name, "`adapt`", scored(model)
        yield name, "`fit`", scored(protocol.fitted(model, *crops.train, epochs=EPOCHS, cache=cache))


def paper(protocol: Protocol, folder: Path) -> Iterator[Row]:
    protocol, plain = dataclasses.replace(protocol, backbone=VGG_16), None
    for name, training, found in _accuracies(protocol, Crops(protocol, folder)):
        # The paper's 13 conditions: the clean images, and each kind at each level.
        mean = np.average(list(found.values()), weights=[1, *[len(SOLID)] * len(LEVELS)])
        cells = {heading: percent(share) for heading, share in (found | {"Mean": mean}).items()}
        plain = mean if plain is None else plain
        if training and plain < 1:
            cells["Errors removed"] = f"{(mean - plain) / (1 - plain):.0%}"
        yield f"The paper's table, {folder.name}", {"Model": name, "Training": training} | cells
