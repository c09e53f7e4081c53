"""Measure two ways to train against a new model's `fit`: layers from a random start, and a second `fit` on more images.

FOLDER holds train/CLASS/* and test/CLASS/*. Accuracy is on the clean test images.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
from accuracy import load
from measuring import RESNET_18, build, print_table
from paper_table import Labelled
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from keras_compnet import CompNet, CompositionalMixture, FeatureCache, OccluderModel, OcclusionReasoning, VMFKernel
from keras_compnet.losses import ClassLoss


def random_start(options: argparse.Namespace, train: Labelled, test: Labelled, names: list[str]) -> dict[str, float]:
    extractor = build(options.backbone, options.size, class_names=names).extractor
    known, new = (FeatureCache().features(extractor, images)[-1] for images, _ in (train, test))
    features = keras.Input(known.shape[1:])
    densities = VMFKernel(512)(features)
    scores = OcclusionReasoning()([CompositionalMixture(len(names))(densities), OccluderModel()(densities)])
    model = keras.Model(features, scores)
    model.compile("adam", ClassLoss(temperature=2))
    model.fit(known, train[1], epochs=20, verbose=0)
    pooled = LogisticRegression(C=100, max_iter=300).fit(normalize(known.mean(axis=(1, 2))), train[1])
    return {
        "Logistic regression on the pooled features": pooled.score(normalize(new.mean(axis=(1, 2))), test[1]),
        "The layers from a random start, 20 epochs": np.mean(model.predict(new, verbose=0).argmax(axis=1) == test[1]),
    }


def more_images(options: argparse.Namespace, train: Labelled, test: Labelled, names: list[str]) -> dict[str, float]:
    (images, labels), cache, rng = train, FeatureCache(), np.random.default_rng(options.seed)
    shuffled = [rng.permutation(np.flatnonzero(labels == label)) for label in range(len(names))]
    few, many = options.images
    first, later = (np.concatenate([rows[part] for rows in shuffled]) for part in (slice(few), slice(few, few + many)))

    def fitted(rows: np.ndarray, model: CompNet | None = None, **choices: bool) -> CompNet:
        if model is None:
            model = build(options.backbone, options.size, class_names=names)
            model.compile()
        model.fit(images[rows], labels[rows], epochs=10, cache=cache, verbose=0, **choices)
        return model

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "first.keras")
        fitted(first).save(path)
        saved = [keras.saving.load_model(path) for _ in range(4)]
    models = {
        f"`fit` on {few} images a class": saved[0],
        f"Then `fit` on {many} others": fitted(later, saved[1]),
        "The same with `adapt=False`": fitted(later, saved[2], adapt=False),
        "`add_images` in its place": saved[3].add_images(images[later], labels[later], cache=cache, verbose=0),
        f"A new model on the {many}": fitted(later),
    }
    return {name: np.mean(model.explain(test[0], cache=cache).labels == test[1]) for name, model in models.items()}


PARTS = {"start": random_start, "more": more_images}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path)
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--backbone", default=RESNET_18, help="as for build_compnet, or a .keras file")
    add("--size", type=int, default=224)
    add("--images", type=int, nargs=2, default=[5, 60], help="of each class, in the first and in the second fit")
    add("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    keras.utils.set_random_seed(options.seed)
    train, names = load(options.folder / "train", options.size)
    test, _ = load(options.folder / "test", options.size, names)
    for part in options.parts:
        found = PARTS[part](options, train, test, names)
        print_table(["Training", "Accuracy"], [(name, 100 * float(value)) for name, value in found.items()], digits=1)


if __name__ == "__main__":
    main()
