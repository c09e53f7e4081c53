"""What each backbone gives after `adapt`, and what it costs."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from steps import RESNET_18, Row, Steps
from timing.measuring import best_seconds

from keras_compnet import FeatureCache
from keras_compnet.evaluation import Report, pooled_baseline
from quality.protocol import SOLID, Crops, Protocol, map_auroc, percent, really_occluded

BACKBONES = (
    RESNET_18,
    "hf://timm/resnet50.a1_in1k",
    "hf://timm/mobilenetv3_small_100.lamb_in1k",
    "hf://facebook/dinov2-small",
)


def scores(protocol: Protocol, folder: Path) -> list[Report]:
    crops, cache = Crops(protocol, folder), FeatureCache()
    model = protocol.model(crops.names)
    model.adapt(*crops.train, cache=cache, verbose=0)
    models = {"ours": model, "pooled": pooled_baseline(model, *crops.train, cache=cache)}
    return list(crops.score(models, cache, SOLID).values())


def costs(protocols: Sequence[Protocol], folder: Path) -> list[tuple[float, int]]:
    """Each backbone's time for a batch of 32, over that of the first, and its number of weights."""
    crops = Crops(protocols[0], folder)
    models = [protocol.model(crops.names).extractor for protocol in protocols]
    batch = crops.train[0][:32].astype("float32")
    took = best_seconds({at: functools.partial(one.predict_on_batch, batch) for at, one in enumerate(models)}, 4)
    return [(took[at] / took[0], model.count_params()) for at, model in enumerate(models)]


def rows(steps: Steps, protocol: Protocol, folder: Path, backbones: Sequence[str]) -> Iterator[Row]:
    protocols = [dataclasses.replace(protocol, backbone=backbone) for backbone in backbones]
    for one, (time, weights) in zip(protocols, steps(costs, protocols, folder), strict=True):
        ours, pooled = steps(scores, one, folder)
        cells = {
            heading: f"{percent(ours.accuracy(level).value)} ({percent(pooled.accuracy(level).value)})"
            for heading, level in {"Clean": "clean", "Solid": None}.items()
        }
        if ours.real_levels:
            cells["Really occluded, balanced"] = f"{really_occluded(ours)} ({really_occluded(pooled)})"
        cells |= {"Map AUROC": map_auroc(ours), "Time": f"{time:.1f}", "Million weights": f"{weights / 1e6:.0f}"}
        yield f"Backbones, {folder.name}", {"Backbone": f"`{one.backbone}`"} | cells
