"""What a `CompNet` is made from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_compnet._backend.private import resolved_seed
from keras_compnet._core import checks
from keras_compnet._core.types import Backbone, Config, Shape
from keras_compnet._inputs.adapter import DataAdapter
from keras_compnet.backbones import build_extractor
from keras_compnet.detection.detector import Detector
from keras_compnet.fences.finder import SMALLEST_SIDE, FenceFinder
from keras_compnet.head.compnet_head import head_with
from keras_compnet.refiner.map_refiner import MapRefiner
from keras_compnet.saving import migrations
from keras_compnet.training import recipes


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """It takes the backbone's place in the constructor, for a model that is loaded or copied."""

    extractor: keras.Model
    class_names: list[str]
    settings: recipes.Settings
    recipe: str
    seed: int
    dense_heads: int  # of the detector, or zero if there is none

    @property
    def image_shape(self) -> Shape:
        return tuple(self.extractor.inputs[0].shape[1:])

    def adapter(self) -> DataAdapter:
        return DataAdapter(
            self.image_shape, tuple(self.class_names), self.settings.keep_aspect, self.settings.fill_hidden
        )

    def pixel_networks(self) -> tuple[FenceFinder | None, MapRefiner | None]:
        large = min(self.image_shape[:2]) >= SMALLEST_SIDE
        finder = FenceFinder(self.image_shape, name="fences") if large and self.settings.find_fences else None
        return finder, MapRefiner(self.image_shape, name="refiner") if large and self.settings.refine_map else None

    def detector(self, shapes: Sequence[Shape]) -> Detector | None:
        return Detector(self.dense_heads, len(self.class_names), shapes, name="detector") if self.dense_heads else None

    @classmethod
    def others(cls, config: Config) -> Config:
        """The part of a model's config that is Keras's or a subclass's."""
        own = "format_version", *(field.name for field in dataclasses.fields(cls))
        return {key: value for key, value in config.items() if key not in own}

    def get_config(self) -> Config:
        extractor = keras.saving.serialize_keras_object(self.extractor)
        return vars(self) | migrations.settings_config(self.settings) | {"extractor": extractor}

    @classmethod
    def from_config(cls, config: Config) -> "Blueprint":
        settings = recipes.Settings(**migrations.split_config(config, recipes.Settings.names())[1])
        extractor = keras.saving.deserialize_keras_object(config["extractor"])
        rest = config["recipe"], config["seed"], config["dense_heads"] if config["format_version"] >= 14 else 0
        return cls(extractor, checks.class_names(config["class_names"]), settings, *rest)


def blueprint_of(
    backbone: Backbone,
    *,
    num_classes: int | None = None,
    class_names: Sequence[str] | None = None,
    input_shape: Sequence[int] | None = None,
    weights: str | None = "imagenet",
    feature_layers: str | Sequence[str] | None = None,
    preprocessing: str | keras.Layer | None = "auto",
    trainable_backbone: bool = False,
    detector: bool = False,
    recipe: str = "default",
    seed: int | None = None,
    **settings: Any,
) -> Blueprint:
    if class_names is not None:
        names = checks.class_names(class_names)
    elif num_classes is not None:
        names = [str(label) for label in range(checks.count("num_classes", num_classes))]
    else:
        raise ValueError("Pass `num_classes` or `class_names`.")
    if num_classes not in (None, checks.count("num_classes", len(names))):
        raise ValueError(f"`num_classes` must match the {len(names)} class names. Received: num_classes={num_classes}")
    resolved = recipes.resolve(recipe, len(names), settings)
    extractor = build_extractor(
        backbone,
        input_shape=input_shape,
        weights=weights,
        feature_layers=feature_layers,
        preprocessing=preprocessing,
        levels=1 if recipe == "paper" else 2,
        trainable=trainable_backbone,
    )
    if resolved.own_layers:
        sizes = head_with(resolved, len(names), [grid.shape for grid in extractor.outputs]).parts[0].stock.sizes
        for name, size in sizes.items():
            if settings.get(name) not in (None, size):
                raise ValueError(f"Your layers give `{name}` the value {size}. Received: {name}={settings[name]}")
        resolved = dataclasses.replace(resolved, **sizes)
    return Blueprint(extractor, names, resolved, recipe, resolved_seed(seed), int(bool(detector)))
