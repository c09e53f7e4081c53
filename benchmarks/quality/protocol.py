"""What all the tables share: the settings, the images and the occluded test."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from steps import RESNET_18, build

from keras_compnet import CompNet, FeatureCache, data
from keras_compnet.evaluation import Report, compare
from keras_compnet.occlusion import KINDS, LEVELS
from quality import real

Labelled = tuple[np.ndarray, np.ndarray]
SOLID = KINDS[:4]


@dataclass(frozen=True)
class Protocol:
    backbone: str = RESNET_18
    size: int = 224
    seed: int = 0
    epochs: int = 3
    copies: int = 100  # for each kind and level, or a few more so that all images have as many
    baseline_steps: int = 300
    tuning_steps: int = 300
    occluders: Path | None = None
    baseline_occluders: Path | None = None

    def model(self, class_names: Sequence[str], **options: Any) -> CompNet:
        keras.utils.set_random_seed(self.seed)
        return build(self.backbone, self.size, class_names=class_names, seed=self.seed, **options)

    def fitted(self, model: CompNet, *x: Any, **options: Any) -> CompNet:
        model.compile()
        model.fit(*x, **{"epochs": self.epochs, "verbose": 0} | options)
        return model


class Crops:
    """The images of `folder/train`, `folder/test` and each `folder/occluded*`, in memory.

    A folder of masks gives the crops of its boxes. Its test objects count as clean unless they are really occluded.
    """

    def __init__(self, protocol: Protocol, folder: Path) -> None:
        self.protocol, self.names, self.masked = protocol, None, None
        if (folder / "train" / "instances.json").exists():
            (self.names, train), (_, self.masked) = (real.read(folder / x, protocol.size) for x in ("train", "test"))
            self.train, self.test = (one.between(0, real.OCCLUDED_FROM) for one in (train, self.masked))
            grades = {"occluded1": (real.OCCLUDED_FROM, real.LARGELY_FROM), "occluded2": (real.LARGELY_FROM, 1)}
            graded = {name: self.masked.between(*shares) for name, shares in grades.items()}
            self.real = {name: one for name, one in graded.items() if len(one[1])}
        else:
            self.train, self.test = self._load(folder / "train"), self._load(folder / "test")
            self.real = {home.name: self._load(home) for home in sorted(folder.glob("occluded*/"))}

    def _load(self, folder: Path) -> Labelled:
        splits = data.from_folder(folder, image_size=(self.protocol.size,) * 2, class_names=self.names)
        images, labels = zip(*splits.all.as_numpy_iterator(), strict=True)
        self.names = splits.class_names
        return np.concatenate(images), np.concatenate(labels)

    def score(
        self, models: Mapping[str, keras.Model], cache: FeatureCache | None = None, kinds: Sequence[str] = KINDS
    ) -> dict[str, Report]:
        """Every call with the same `kinds` draws the same copies, so the reports of two steps can be paired."""
        copies = math.ceil(self.protocol.copies * len(kinds) * len(LEVELS) / len(self.test[1]))
        test = {"kinds": kinds, "copies": copies, "occluders": self.protocol.occluders, "occluded": self.real}
        return compare(models, *self.test, **test, cache=cache, seed=self.protocol.seed, verbose=0)


def percent(share: float, sign: str = "") -> str:
    return f"{100 * share:{sign}.1f}"


def balanced(confusion: np.ndarray) -> float:
    """The mean accuracy of the classes that have images."""
    counts = confusion.sum(axis=1)
    return float(np.mean(confusion.diagonal()[counts > 0] / counts[counts > 0]))


def really_occluded(report: Report) -> str:
    return " / ".join(percent(balanced(report.confusion_at(level, "real"))) for level in report.real_levels)


def map_auroc(report: Report) -> str:
    """At 40-60% cover, the mean over the solid kinds."""
    return f"{np.mean([report.localisation_at('L2', kind).auroc for kind in SOLID]):.3f}"
