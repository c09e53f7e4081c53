"""A CompNet against the same backbone under a pooled head, frozen and fine-tuned."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score
from steps import Row, Steps

from keras_compnet import CompNet, FeatureCache
from keras_compnet.evaluation import Report, fine_tuned_baseline, pooled_baseline
from keras_compnet.evaluation.baselines import cached_predictor
from keras_compnet.occlusion import KINDS
from quality import real
from quality.protocol import SOLID, Crops, Protocol, balanced, percent

POOLED, BASELINE, FROZEN, TUNED = "Pooled, frozen", "Pooled, fine-tuned", "CompNet, frozen", "CompNet, fine-tuned"
COLUMNS = {"Clean": ("clean", None), "Solid": (None, SOLID), "Fence": (None, "fence"), "Foliage": (None, "foliage")}
COLUMNS |= {"All six kinds": (None, None)}


class Scored(NamedTuple):
    """One model, from one seed."""

    report: Report
    real_map: Mapping[str, float] = {}  # the scores of its map on really occluded crops


def _real_map(model: CompNet, crops: Crops, cache: FeatureCache | None = None) -> dict[str, float]:
    if not crops.real:
        return {}
    clean, *others = (model.explain(x, cache=cache).occluded_fraction for x, _ in (crops.test, *crops.real.values()))
    found = {
        f"Share's AUROC, {name}": roc_auc_score(np.repeat([0, 1], [len(clean), len(one)]), np.r_[clean, one])
        for name, one in zip(crops.real, others, strict=True)
    }
    masked = crops.masked
    return found | (real.map_scores(model.explain(masked.images, cache=cache), masked) if masked else {})


def frozen(protocol: Protocol, folder: Path, seeds: Sequence[int]) -> dict[str, list[Scored]]:
    """All seeds are one step, so that they share the backbone's features."""
    crops, cache, models = Crops(protocol, folder), FeatureCache(), {}
    for seed in seeds:
        model = dataclasses.replace(protocol, seed=seed).model(crops.names)
        models[str(seed)] = protocol.fitted(model, *crops.train, cache=cache)
    pooled, plain_map = pooled_baseline(model, *crops.train, cache=cache), {}
    reports = crops.score({POOLED: pooled, **models}, cache)
    if crops.masked:
        labels = cached_predictor(pooled, cache)(crops.masked.images).argmax(axis=1)
        plain_map = real.nearest_cell_scores(model, crops.train, crops.masked, labels, cache)
    ours = [Scored(reports[name], _real_map(model, crops, cache)) for name, model in models.items()]
    return {POOLED: [Scored(reports[POOLED], plain_map)], FROZEN: ours}


def baseline(protocol: Protocol, folder: Path, seed: int) -> Scored:
    crops = Crops(protocol, folder)
    training = {"steps": protocol.baseline_steps, "occluders": protocol.baseline_occluders, "seed": seed}
    model = fine_tuned_baseline(protocol.model(crops.names), *crops.train, verbose=0, **training)
    return Scored(crops.score({BASELINE: model})[BASELINE])


def tuned(protocol: Protocol, folder: Path, seed: int) -> Scored:
    crops = Crops(protocol, folder)
    epochs = max(1, protocol.tuning_steps // math.ceil(len(crops.train[1]) / 32))
    model = dataclasses.replace(protocol, seed=seed).model(crops.names, trainable_backbone=True)
    protocol.fitted(model, *crops.train, epochs=epochs)
    return Scored(crops.score({TUNED: model})[TUNED], _real_map(model, crops))


def over_seeds(runs: Sequence[Mapping[str, float]], digits: int, scale: float = 1) -> dict[str, str]:
    """The mean of each figure, and its standard deviation if there are several runs."""
    cells = {}
    for name in runs[0]:
        values = scale * np.array([run[name] for run in runs])
        spread = f" ± {values.std(ddof=1):.{digits}f}" if len(runs) > 1 else ""
        cells[name] = f"{values.mean():.{digits}f}{spread}"
    return cells


def _accuracies(report: Report) -> dict[str, float]:
    real_ones = {f"Real, {level}": balanced(report.confusion_at(level, "real")) for level in report.real_levels}
    return real_ones | {heading: report.accuracy(*where).value for heading, where in COLUMNS.items()}


def _confidences(reports: Sequence[Report]) -> dict[str, str]:
    """The mean confidence minus the accuracy, in points, over all seeds."""
    groups = {"Clean": [("clean", "clean")], "Drawn, 60-80%": [("L3", kind) for kind in KINDS]}
    groups |= {f"Real, {level}": [(level, "real")] for level in reports[0].real_levels}
    cells = {}
    for heading, group in groups.items():
        seen = np.concatenate([report.outcomes[cell] for report in reports for cell in group])
        cells[heading] = percent(np.mean(seen["confidence"] - (seen["predicted"] == seen["label"])), "+")
    return cells


def _drawn_map(report: Report) -> dict[str, float]:
    pixels = report.localisation_at()
    return {"AUROC": pixels.auroc, "IoU": pixels.iou, "Clean pixels marked": report.clean_marked}


def rows(
    steps: Steps, protocol: Protocol, folder: Path, seeds: int, baseline_seeds: int, tuned_seeds: int
) -> Iterator[Row]:
    """The test's occluders are the same for every seed."""
    found = steps(frozen, protocol, folder, range(protocol.seed, protocol.seed + seeds))
    for name, step, count in (BASELINE, baseline, baseline_seeds), (TUNED, tuned, tuned_seeds):
        found[name] = [steps(step, protocol, folder, protocol.seed + turn) for turn in range(count)]
    for name in filter(found.get, (POOLED, BASELINE, FROZEN, TUNED)):
        (reports, real_maps), who = zip(*found[name], strict=True), {"Data": folder.name, "Model": name}
        yield "Accuracy", who | over_seeds(list(map(_accuracies, reports)), 1, 100)
        yield "Confidence", who | _confidences(reports)
        if real_maps[0]:
            yield "The map behind real occluders", who | over_seeds(real_maps, 3)
        if name in (FROZEN, TUNED):
            yield "The map behind drawn occluders", who | over_seeds(list(map(_drawn_map, reports)), 3)
            for rival in found[BASELINE][:1]:
                leads = {heading: reports[0].gain_over(rival.report, *where) for heading, where in COLUMNS.items()}
                yield "Lead over the fine-tuned pooled network, for the first seed", who | leads
