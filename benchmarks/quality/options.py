"""Added classes, padded crops, known masks, loose crops and rejection, after `adapt`."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score
from steps import Row

from keras_compnet import CompNet, FeatureCache, data
from keras_compnet.evaluation import pooled_baseline
from keras_compnet.evaluation.baselines import cached_predictor
from keras_compnet.occlusion import LEVELS
from keras_compnet.occlusion.generator import generator_of
from quality.protocol import SOLID, Crops, Protocol, percent

Images = Sequence[np.ndarray]
Change = tuple[str, str, np.ndarray]  # what is tried, what it is set against, and the gain: clean and occluded
LOOSENESS, SHOTS = 0.2, 5


class Trial:
    """The classes are renumbered at random, and the last quarter are "new". Each test image has one occluded copy."""

    def __init__(self, protocol: Protocol, folder: Path) -> None:
        self.protocol, self.folder, self.cache, crops = protocol, folder, FeatureCache(), Crops(protocol, folder)
        if len(crops.names) < 3:
            raise ValueError(f"{folder} needs three classes, so that one can be held out. It has {crops.names}")
        self.classes = len(crops.names)
        self.known = self.classes - max(1, self.classes // 4)
        order = np.random.default_rng(protocol.seed).permutation(self.classes)
        self.train, self.train_labels = crops.train[0], order[crops.train[1]]
        self.test, self.labels = crops.test[0], order[crops.test[1]]
        self.occluded, self.masks = self.occlude(self.test)
        self.whole = self.adapted(self.train, self.train_labels)
        self.plain = self.scores(self.whole)

    @functools.cached_property
    def partial(self) -> CompNet:
        old = self.train_labels < self.known
        return self.adapted(self.train[old], self.train_labels[old])

    def occlude(self, images: Images, levels: Sequence[str] = tuple(LEVELS), own: bool = False) -> list[list]:
        """The copies and their masks. Those for training have occluders of their `own`."""
        pictures, seed = self.protocol.baseline_occluders if own else self.protocol.occluders, self.protocol.seed + own
        generator, rng = generator_of(pictures, seed), np.random.default_rng(seed)
        pairs = [generator.occlude(x, str(rng.choice(SOLID)), str(rng.choice(levels))) for x in images]
        return [list(part) for part in zip(*pairs, strict=True)]

    def adapted(self, images: Images, labels: np.ndarray, hidden: Images | None = None, **settings: Any) -> CompNet:
        model = self.protocol.model(list(map(str, range(labels.max() + 1))), **settings)
        model.adapt(images, labels, hidden=hidden, cache=self.cache, verbose=0)
        return model

    def accuracy(self, model: CompNet, images: Images, **options: Any) -> float:
        return np.mean(model.explain(images, cache=self.cache, **options).labels == self.labels)

    def scores(self, model: CompNet, *tests: Images, **options: Any) -> np.ndarray:
        return np.array([self.accuracy(model, images, **options) for images in tests or (self.test, self.occluded)])


def _added_classes(trial: Trial) -> Iterator[Change]:
    new = [np.flatnonzero(trial.train_labels == label) for label in range(trial.known, trial.classes)]
    for name, count in {"`add_classes` for a quarter": None, f"The same, with {SHOTS} images each": SHOTS}.items():
        rows = np.concatenate([one[:count] for one in new])
        model = trial.partial.add_classes(trial.train[rows], trial.train_labels[rows], cache=trial.cache, verbose=0)
        yield name, "all classes at once", trial.scores(model) - trial.plain


def _aspect(trial: Trial) -> Iterator[Change]:
    def crops(split: str) -> Images:
        batches = data.from_folder(trial.folder / split, image_size=trial.test.shape[1:3], keep_aspect=True).all
        pairs = (pair for x, _ in batches.as_numpy_iterator() for pair in zip(x["images"], x["sizes"], strict=True))
        return [image[:height, :width] for image, (height, width) in pairs]

    padded, clean = trial.adapted(crops("train"), trial.train_labels, keep_aspect=True), crops("test")
    # Both models get the same occluded crops.
    occluded = trial.occlude(clean)[0]
    stretched = [data.resize_image(image, trial.test.shape[1:3]) for image in occluded]
    gain = trial.scores(padded, clean, occluded) - trial.scores(trial.whole, trial.test, stretched)
    yield "`keep_aspect=True`", "stretched crops", gain


def _known_masks(trial: Trial) -> Iterator[Change]:
    told = trial.accuracy(trial.whole, trial.occluded, hidden=np.stack(trial.masks))
    yield "`explain` with `hidden`", "no masks", np.array([trial.plain[0], told]) - trial.plain
    images, hidden = map(np.stack, trial.occlude(trial.train, ["L1", "L2"], own=True))
    for name, masks in {"Training images 20-60% hidden": None, "The same, with `hidden`": hidden}.items():
        yield name, "clean ones", trial.scores(trial.adapted(images, trial.train_labels, masks)) - trial.plain


def _loosened(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A box whose centre and sides are off by up to LOOSENESS. Beyond the crop, its edge pixels repeat."""
    side = len(image)
    centre = side * (1.5 + rng.uniform(-LOOSENESS, LOOSENESS, 2))
    half = side / 2 * (1 + rng.uniform(-LOOSENESS, LOOSENESS, 2))
    padded = Image.fromarray(np.pad(image, ((side, side), (side, side), (0, 0)), "edge"))
    return np.asarray(padded.resize((side, side), Image.Resampling.BILINEAR, (*centre - half, *centre + half)))


def _loose_crops(trial: Trial) -> Iterator[Change]:
    rng = np.random.default_rng(trial.protocol.seed)
    loose = [_loosened(image, rng) for image in trial.test]
    occluded = trial.occlude(loose)[0]
    yield "Loose crops", "tight ones", trial.scores(trial.whole, loose, occluded) - trial.plain


def _rejection(trial: Trial) -> Iterator[dict[str, object]]:
    old, is_new = trial.train_labels < trial.known, trial.labels >= trial.known
    pooled = pooled_baseline(trial.partial, trial.train[old], trial.train_labels[old], cache=trial.cache)
    half_hidden, predict = np.stack(trial.occlude(trial.test, ["L2"])[0]), cached_predictor(pooled, trial.cache)
    for name, score in {
        "`unknown_score`": lambda images: trial.partial.explain(images, cache=trial.cache).unknown_score,
        "Pooled head, maximum softmax": lambda images: -predict(images).max(axis=1),
    }.items():
        clean, hidden = score(trial.test), score(half_hidden)
        cases = {"Both clean": clean, "Known hidden": np.where(is_new, clean, hidden), "Both hidden": hidden}
        yield {"Score": name} | {case: float(roc_auc_score(is_new, scores)) for case, scores in cases.items()}


def options(protocol: Protocol, folder: Path) -> Iterator[Row]:
    trial = Trial(protocol, folder)
    for part in (_added_classes, _aspect, _known_masks, _loose_crops):
        for name, other, (clean, solid) in part(trial):
            cells = {"Change": name, "Against": other, "Clean": percent(clean, "+"), "Solid": percent(solid, "+")}
            yield f"New classes and awkward crops, {folder.name}", cells
    yield from ((f"Rejection, {folder.name}", cells) for cells in _rejection(trial))
