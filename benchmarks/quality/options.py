"""Measures added classes, rejection, padded crops, known masks and loose crops; prints Markdown tables.

FOLDER holds train/CLASS/* and test/CLASS/*. Each seed draws its own held-out classes, occluders and boxes.
"""

import argparse
import functools
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from accuracy import load
from measuring import RESNET_18, build, print_table
from PIL import Image
from sklearn.metrics import roc_auc_score

from keras_compnet import FeatureCache, data
from keras_compnet.evaluation import pooled_baseline
from keras_compnet.evaluation.baselines import cached_predictor
from keras_compnet.occlusion import OcclusionGenerator

SOLID, LEVELS = ("white", "noise", "texture", "object"), ("L1", "L2", "L3")
LOOSENESS, SHOTS = 0.2, 5


class Trial:
    """The data and helpers for one seed. The classes are renumbered at random, and the last quarter are "new"."""

    def __init__(self, args, train, test, seed, cache):
        self.args, self.seed, self.cache = args, seed, cache
        self.classes = int(train[1].max()) + 1
        self.known = self.classes - max(1, self.classes // 4)
        self.order = np.random.default_rng(seed).permutation(self.classes)
        self.train, self.train_labels = train[0], self.order[train[1]]
        self.test, self.labels = test[0], self.order[test[1]]
        self.occluded, self.masks = self.occlude(self.test, LEVELS)
        self.whole = self.adapted(self.train, self.train_labels)

    @functools.cached_property
    def partial(self):
        old = self.train_labels < self.known
        return self.adapted(self.train[old], self.train_labels[old])

    def occlude(self, images, levels):
        generator = OcclusionGenerator(textures=self.args.textures, objects=self.args.objects, seed=self.seed)
        rng = np.random.default_rng(self.seed)
        pairs = [generator.occlude(x, str(rng.choice(SOLID)), str(rng.choice(levels))) for x in images]
        return [list(part) for part in zip(*pairs, strict=True)]

    def adapted(self, images, labels, hidden=None, **settings):
        model = build(self.args.backbone, self.args.size, num_classes=int(labels.max()) + 1, seed=self.seed, **settings)
        model.adapt(images, labels, hidden=hidden, cache=self.cache, verbose=0)
        return model

    def right(self, model, images, **options):
        return 100.0 * (model.explain(images, cache=self.cache, **options).labels == self.labels)


def classes(trial):
    new, is_new = np.flatnonzero(trial.train_labels >= trial.known), trial.labels >= trial.known
    few = np.concatenate([np.flatnonzero(trial.train_labels == c)[:SHOTS] for c in range(trial.known, trial.classes)])
    models = {"Adapted on all classes": trial.whole}
    for name, rows in {"A quarter added": new, f"A quarter added, {SHOTS} images each": few}.items():
        models[name] = trial.partial.add_classes(
            trial.train[rows], trial.train_labels[rows], cache=trial.cache, verbose=0
        )
    for name, model in models.items():
        clean, occluded = trial.right(model, trial.test), trial.right(model, trial.occluded)
        yield name, {"Clean": clean.mean(), "Solid": occluded.mean(), "New classes, clean": clean[is_new].mean()}


def rejection(trial):
    old, is_new = trial.train_labels < trial.known, trial.labels >= trial.known
    pooled = pooled_baseline(trial.partial, trial.train[old], trial.train_labels[old], cache=trial.cache)
    half_hidden = np.stack(trial.occlude(trial.test, ["L2"])[0])
    predict = cached_predictor(pooled, trial.cache)
    for name, score in {
        "`unknown_score`": lambda images: trial.partial.explain(images, cache=trial.cache).unknown_score,
        "Pooled head, maximum softmax": lambda images: -predict(images).max(axis=1),
    }.items():
        clean, hidden = score(trial.test), score(half_hidden)
        cases = {"Both clean": clean, "Known hidden": np.where(is_new, clean, hidden), "Both hidden": hidden}
        yield name, {case: roc_auc_score(is_new, scores) for case, scores in cases.items()}


def aspect(trial):
    def crops(split):
        batches = data.from_folder(trial.args.folder / split, image_size=trial.test.shape[1:3], keep_aspect=True).all
        pairs = (pair for x, _ in batches.as_numpy_iterator() for pair in zip(x["images"], x["sizes"], strict=True))
        return [image[:height, :width] for image, (height, width) in pairs]

    padded, clean = trial.adapted(crops("train"), trial.train_labels, keep_aspect=True), crops("test")
    # Both models get the same occluded crops.
    occluded = trial.occlude(clean, LEVELS)[0]
    stretched = [data.resize_image(image, trial.test.shape[1:3]) for image in occluded]
    for name, (model, *sets) in {
        "Stretched": (trial.whole, trial.test, stretched),
        "Padded": (padded, clean, occluded),
    }.items():
        yield name, {"Clean": trial.right(model, sets[0]).mean(), "Solid": trial.right(model, sets[1]).mean()}


def masks(trial):
    images, hidden = map(np.stack, trial.occlude(trial.train, LEVELS[:2]))
    for name, model in {
        "Clean": trial.whole,
        "20-60% hidden": trial.adapted(images, trial.train_labels),
        "20-60% hidden, with masks": trial.adapted(images, trial.train_labels, hidden),
    }.items():
        yield (
            name,
            {
                "Clean": trial.right(model, trial.test).mean(),
                "Solid": trial.right(model, trial.occluded).mean(),
                "Solid, with masks": trial.right(model, trial.occluded, hidden=np.stack(trial.masks)).mean(),
            },
        )


def loosen(image, rng):
    """A box whose centre and sides are off by up to LOOSENESS. Beyond the crop, its edge pixels repeat."""
    side = len(image)
    centre = side * (1.5 + rng.uniform(-LOOSENESS, LOOSENESS, 2))
    half = side / 2 * (1 + rng.uniform(-LOOSENESS, LOOSENESS, 2))
    padded = Image.fromarray(np.pad(image, ((side, side), (side, side), (0, 0)), "edge"))
    return np.asarray(padded.resize((side, side), Image.Resampling.BILINEAR, (*centre - half, *centre + half)))


def loose(trial):
    rng = np.random.default_rng(trial.seed)
    sets = {"Tight": trial.test, "Loose": [loosen(image, rng) for image in trial.test]}
    sets |= {"Tight, solid": trial.occluded, "Loose, solid": trial.occlude(sets["Loose"], LEVELS)[0]}
    for name, search in {"No search": False, "`search=True`": True}.items():
        yield name, {case: trial.right(trial.whole, images, search=search).mean() for case, images in sets.items()}


PARTS = {part.__name__: part for part in (classes, rejection, aspect, masks, loose)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--backbone", default=RESNET_18, help="as for build_compnet, or a .keras file")
    add("--size", type=int, default=224)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--textures", type=Path, help="photos for texture occluders (default: drawn)")
    add("--objects", type=Path, help="transparent cut-outs for object occluders (default: drawn)")
    add("--cache", type=Path, help="keep backbone features here for later runs (default: a temporary folder)")
    args = parser.parse_args(argv)
    train, names = load(args.folder / "train", args.size)
    test, _ = load(args.folder / "test", args.size, names)
    if len(names) < 3:
        parser.error(f"FOLDER needs at least three classes, so that one can be held out. It has {names}")
    tables = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        for seed in args.seeds:
            trial = Trial(args, train, test, seed, FeatureCache(args.cache or scratch))
            for part in args.parts:
                for row, cells in PARTS[part](trial):
                    tables[part][row].append(cells)
    for part, table in tables.items():
        columns = list(next(iter(table.values()))[0])
        rows = [[row, *(np.mean([run[column] for run in runs]) for column in columns)] for row, runs in table.items()]
        print_table([part.capitalize(), *columns], rows, 3 if part == "rejection" else 1)


if __name__ == "__main__":
    main()
