"""Two other ways to train: the plain layers from a random start, and a second `fit` on more images."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from steps import Row

from keras_compnet import CompNet, CompositionalMixture, FeatureCache, OccluderModel, OcclusionReasoning, VMFKernel
from keras_compnet.losses import ClassLoss
from quality.protocol import Crops, Protocol, percent

FEW, MANY, EPOCHS = 5, 60, 10


def _random_start(protocol: Protocol, crops: Crops, cache: FeatureCache) -> Iterator[tuple[str, float]]:
    extractor = protocol.model(crops.names).extractor
    known, new = (cache.features(extractor, images)[-1] for images, _ in (crops.train, crops.test))
    features = keras.Input(known.shape[1:])
    densities = VMFKernel(512)(features)
    scores = OcclusionReasoning()([CompositionalMixture(len(crops.names))(densities), OccluderModel()(densities)])
    model = keras.Model(features, scores)
    model.compile("adam", ClassLoss(temperature=2))
    model.fit(known, crops.train[1], epochs=20, verbose=0)
    right = model.predict(new, verbose=0).argmax(axis=1) == crops.test[1]
    yield "The plain layers from a random start, 20 epochs on all images", right.mean()


def _more_images(protocol: Protocol, crops: Crops, cache: FeatureCache) -> Iterator[tuple[str, float]]:
    (images, labels), rng = crops.train, np.random.default_rng(protocol.seed)
    shuffled = [rng.permutation(np.flatnonzero(labels == label)) for label in range(len(crops.names))]
    first, later = (np.concatenate([rows[part] for rows in shuffled]) for part in (slice(FEW), slice(FEW, FEW + MANY)))

    def fitted(rows: np.ndarray, model: CompNet | None = None, **choices: bool) -> CompNet:
        if model is None:
            # The test is clean, so the finder and the refiner would only take time.
            model = protocol.model(crops.names, find_fences=False, refine_map=False)
            model.compile()
        model.fit(images[rows], labels[rows], epochs=EPOCHS, cache=cache, verbose=0, **choices)
        return model

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "first.keras")
        fitted(first).save(path)
        saved = [keras.saving.load_model(path) for _ in range(4)]
    for name, model in {
        f"`fit` on {FEW} images a class": saved[0],
        f"Then saved, loaded and fitted on {MANY} others": fitted(later, saved[1]),
        "The same with `adapt=False`": fitted(later, saved[2], adapt=False),
        "`add_images` in place of that `fit`": saved[3].add_images(images[later], labels[later], verbose=0),
        f"A new model on those {MANY}": fitted(later),
    }.items():
        yield name, np.mean(model.explain(crops.test[0], cache=cache).labels == crops.test[1])


def training(protocol: Protocol, folder: Path) -> Iterator[Row]:
    crops, cache = Crops(protocol, folder), FeatureCache()
    for part in (_random_start, _more_images):
        for name, share in part(protocol, crops, cache):
            yield f"A random start, and more images, {folder.name}", {"Training": name, "Clean": percent(share)}
