"""What each ingredient of the default recipe gives after `adapt`. Each model differs from the default in one thing."""

from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from steps import Row

from keras_compnet import FeatureCache
from keras_compnet.head import discriminant
from keras_compnet.head.presence import CERTAIN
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
    with mock.patch.object(discriminant, "_CENTRING", 0.0):
        models["No weight on the crop's centre"] = model = protocol.model(crops.names)
        model.adapt(*crops.train, cache=cache, verbose=0)
    for name, uses_map in {
        "The discriminant's score alone": True,
        "The discriminant alone, without the map": False,
    }.items():
        models[name] = model = protocol.model(crops.names)
        model.set_weights(models[""].get_weights())
        model.head.discriminant.blend.assign([1, *model.head.discriminant.blend.numpy()[1:]])
        if not uses_map:
            model.head.occlusion_map.kernel.assign(0 * model.head.occlusion_map.kernel.numpy())
            model.head.occlusion_map.bias.assign([-CERTAIN] * model.head.occlusion_map.bias.shape[0])
    reports = crops.score(models, cache, SOLID)
    default = reports.pop("")
    for name, report in reports.items():
        cells = {"Clean": percent(report.gain_over(default, "clean").value, "+"), "Solid": report.gain_over(default)}
        auroc = float(map_auroc(report)) - float(map_auroc(default))
        yield f"Ingredients, {folder.name}", {"Change": name, **cells, "Map AUROC": f"{auroc:+.3f}"}
