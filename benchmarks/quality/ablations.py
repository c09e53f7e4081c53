"""What each ingredient of the default recipe gives after `adapt`."""

from collections.abc import Iterator
from pathlib import Path

from steps import Row

from keras_compnet import FeatureCache
from quality.protocol import SOLID, Crops, Protocol, map_auroc, percent

CHANGES = {
    "whiten": False,
    "class_kernels": False,
    "weight_by_norm": False,
    "smoothing": 0,
    "num_mixtures": 1,
    "discriminant": False,
    "colour": False,
    "colour_constancy": False,
    "learn_presence": False,
    "calibrate_map": False,
    "kernels_per_class": 16,
}


def ablations(protocol: Protocol, folder: Path) -> Iterator[Row]:
    crops, cache = Crops(protocol, folder), FeatureCache()
    models = {"": protocol.model(crops.names)}
    models["The last layer alone"] = protocol.model(crops.names, feature_layers=models[""].extractor.output_names[-1])
    models |= {f"`{name}={value}`": protocol.model(crops.names, **{name: value}) for name, value in CHANGES.items()}
    for model in models.values():
        model.adapt(*crops.train, cache=cache, verbose=0)
    reports = crops.score(models, cache, SOLID)
    default = reports.pop("")
    for name, report in reports.items():
        cells = {"Clean": percent(report.gain_over(default, "clean").value, "+"), "Solid": report.gain_over(default)}
        auroc = float(map_auroc(report)) - float(map_auroc(default))
        yield f"Ingredients, {folder.name}", {"Change": name, **cells, "Map AUROC": f"{auroc:+.3f}"}
