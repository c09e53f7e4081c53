"""Print the table of Kortylewski et al. (CVPR 2020) for any folder: plain VGG16, p4, p5, Multi and the default recipe.

FOLDER holds train/CLASS/* and test/CLASS/*. The mean is over the paper's 13 conditions: the clean images, and three
levels of white, noise, texture and object occluders.
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

import keras
import numpy as np
from accuracy import load
from measuring import build, print_table
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from keras_compnet import CompNet, FeatureCache
from keras_compnet.occlusion import KINDS, LEVELS, OcclusionGenerator

Labelled = tuple[np.ndarray, np.ndarray]
Tests = Mapping[str, Labelled]  # by level
PLAIN = "Plain", "logistic regression"


def conditions(test: Labelled, options: argparse.Namespace) -> Tests:
    generator = OcclusionGenerator(textures=options.textures, objects=options.objects, seed=options.seed)
    (images, labels), rng, tests = test, np.random.default_rng(options.seed), {"L0": test}
    for level in LEVELS:
        rows, kinds = np.resize(rng.permutation(len(images)), 4 * options.copies), np.repeat(KINDS[:4], options.copies)
        copies = [generator.occlude(images[row], str(kind), level)[0] for row, kind in zip(rows, kinds, strict=True)]
        tests[level] = np.stack(copies), labels[rows]
    return tests


def compnets(options: argparse.Namespace, names: list[str]) -> dict[str, CompNet]:
    common = {"class_names": names, "seed": options.seed, "num_kernels": options.kernels}
    layers = {"p4": options.layers[:1], "p5": options.layers[1:], "Multi": options.layers}
    settings = {name: {"recipe": "paper", "feature_layers": chosen} for name, chosen in layers.items()}
    # No condition has a fence, and without the finder all models can share the features of the test images.
    settings["Default recipe"] = {"find_fences": False, "refine_map": False}
    return {name: build(options.backbone, options.size, **common, **own) for name, own in settings.items()}


def accuracies(
    options: argparse.Namespace, train: Labelled, names: list[str], tests: Tests
) -> Iterator[tuple[tuple[str, str], dict[str, float]]]:
    """Each model and its training, with its accuracy on each test."""
    models = compnets(options, names)
    layers = sorted({layer for model in models.values() for layer in model.extractor.output_names})
    extractor = build(options.backbone, options.size, class_names=names, feature_layers=layers).extractor

    def features(images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(extractor.output_names, FeatureCache().features(extractor, images), strict=True))

    def flat(grids: Mapping[str, np.ndarray]) -> np.ndarray:
        last = grids[options.layers[1]]
        return normalize(last.reshape(len(last), -1))

    seen = {name: (features(images), labels) for name, (images, labels) in tests.items()}
    plain = LogisticRegression(C=100, max_iter=300).fit(flat(features(train[0])), train[1])
    yield PLAIN, {name: 100 * plain.score(flat(grids), labels) for name, (grids, labels) in seen.items()}

    def scored(model: CompNet) -> dict[str, float]:
        inputs = [keras.Input(grid.shape[1:]) for grid in model.extractor.outputs]
        pixels, found = keras.Input(model.image_shape), {}
        head = keras.Model([pixels, *inputs], model.head(inputs, images=pixels))
        for name, (grids, labels) in seen.items():
            given = [tests[name][0], *(grids[layer] for layer in model.extractor.output_names)]
            probabilities = head.predict(given, verbose=0)
            found[name] = 100 * float(np.mean(probabilities.argmax(axis=1) == labels))
        return found

    for name, model in models.items():
        cache = FeatureCache()
        model.adapt(*train, cache=cache, verbose=0)
        yield (name, "`adapt`"), scored(model)
        model.compile()
        model.fit(*train, epochs=options.epochs, cache=cache, verbose=0)
        yield (name, "`fit`"), scored(model)


def print_results(results: Mapping[tuple[str, str], Mapping[str, float]]) -> None:
    means = {key: (one["L0"] + 4 * sum(one[level] for level in LEVELS)) / 13 for key, one in results.items()}
    errors, levels = 100 - means[PLAIN], ["L0", *LEVELS]
    rows = [
        [*key, *(one[x] for x in levels), means[key], f"{(means[key] - means[PLAIN]) / errors:.0%}" if errors else ""]
        for key, one in results.items()
    ]
    print_table(["Model", "Training", *levels, "Mean", "Errors removed"], rows, digits=1)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path)
    add("--backbone", default="hf://timm/vgg16.tv_in1k", help="as for build_compnet, or a .keras file")
    add("--layers", nargs=2, default=["block4_pool", "block5_pool"], help="those of p4 and p5")
    add("--size", type=int, default=224)
    add("--epochs", type=int, default=10)
    add("--kernels", type=int, help="default: each recipe's")
    add("--copies", type=int, default=120, help="occluded images for each kind and level")
    add("--textures", type=Path, help="photos for the test's textures (default: drawn ones)")
    add("--objects", type=Path, help="cut-outs for the test's objects (default: drawn ones)")
    add("--seed", type=int, default=0)
    return parser


def main(argv: list[str] | None = None) -> None:
    options = parser().parse_args(argv)
    train, names = load(options.folder / "train", options.size)
    tests = conditions(load(options.folder / "test", options.size, names)[0], options)
    print_results(dict(accuracies(options, train, names, tests)))


if __name__ == "__main__":
    main()
