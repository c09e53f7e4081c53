"""A CompNet against the same backbone under a pooled head, frozen and fine-tuned."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score
from steps import Row, Steps

from keras_compnet import CompNet, FeatureCache
from keras_compnet.evaluation import Report, fine_tuned_baseline, pooled_baseline
from keras_compnet.occlusion import KINDS
from quality.protocol import SOLID, Crops, Protocol, percent, really_occluded

POOLED, BASELINE, FROZEN, TUNED = "Pooled, frozen", "Pooled, fine-tuned", "CompNet, frozen", "CompNet, fine-tuned"
COLUMNS = {"Clean": ("clean", None), "Solid": (None, SOLID), "Fence": (None, "fence"), "Foliage": (None, "foliage")}


class Scored(NamedTuple):
    report: Report
    ranks: tuple[float, ...] = ()  # the hidden share's AUROC, for each really occluded folder against the test images


def _ranks(model: CompNet, crops: Crops, cache: FeatureCache | None = None) -> tuple[float, ...]:
    if not crops.real:
        return ()
    clean, *real = (model.explain(x, cache=cache).occluded_fraction for x, _ in (crops.test, *crops.real.values()))
    return tuple(roc_auc_score(np.repeat([0, 1], [len(clean), len(one)]), np.r_[clean, one]) for one in real)


def frozen(protocol: Protocol, folder: Path) -> dict[str, Scored]:
    crops, cache = Crops(protocol, folder), FeatureCache()
    model = protocol.fitted(protocol.model(crops.names), *crops.train, cache=cache)
    reports = crops.score({POOLED: pooled_baseline(model, *crops.train, cache=cache), FROZEN: model}, cache)
    return {POOLED: Scored(reports[POOLED]), FROZEN: Scored(reports[FROZEN], _ranks(model, crops, cache))}


def baseline(protocol: Protocol, folder: Path) -> dict[str, Scored]:
    crops = Crops(protocol, folder)
    training = {"steps": protocol.baseline_steps, "occluders": protocol.baseline_occluders, "seed": protocol.seed}
    model = fine_tuned_baseline(protocol.model(crops.names), *crops.train, verbose=0, **training)
    return {BASELINE: Scored(crops.score({BASELINE: model})[BASELINE])}


def tuned(protocol: Protocol, folder: Path) -> dict[str, Scored]:
    crops = Crops(protocol, folder)
    epochs = max(1, protocol.tuning_steps // math.ceil(len(crops.train[1]) / 32))
    model = protocol.fitted(protocol.model(crops.names, trainable_backbone=True), *crops.train, epochs=epochs)
    return {TUNED: Scored(crops.score({TUNED: model})[TUNED], _ranks(model, crops))}


def _overconfidence(report: Report) -> float:
    outcomes = np.concatenate([report.outcomes["L3", kind] for kind in KINDS])
    return outcomes["confidence"].mean() - report.accuracy("L3").value


def rows(steps: Steps, protocol: Protocol, folder: Path, fine_tune: bool) -> Iterator[Row]:
    found = steps(frozen, protocol, folder) | steps(baseline, protocol, folder)
    found |= steps(tuned, protocol, folder) if fine_tune else {}
    for name in filter(found.__contains__, (POOLED, BASELINE, FROZEN, TUNED)):
        (report, ranks), who = found[name], {"Data": folder.name, "Model": name}
        cells = {heading: percent(report.accuracy(*where).value) for heading, where in COLUMNS.items()}
        cells["Really occluded"] = " / ".join(percent(report.accuracy(x, "real").value) for x in report.real_levels)
        cells |= {
            "The same, balanced": really_occluded(report),
            "Overconfidence": percent(_overconfidence(report), "+"),
        }
        yield "Accuracy", who | cells
        if name in (FROZEN, TUNED):
            leads = {heading: report.gain_over(found[BASELINE].report, *where) for heading, where in COLUMNS.items()}
            yield "Lead over the fine-tuned pooled network", who | leads
            pixels = report.localisation_at()
            maps = {"AUROC": f"{pixels.auroc:.3f}", "IoU": f"{pixels.iou:.3f}"}
            maps["Clean pixels marked, %"] = percent(report.clean_marked)
            yield "The map", who | maps | {"AUROC of the hidden share": " / ".join(f"{one:.2f}" for one in ranks)}
