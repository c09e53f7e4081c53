"""The settings behind `recipe="paper"` and `recipe="default"`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from keras_compnet._core import checks


@dataclass(frozen=True)
class Settings:
    """Saved whole with each model, so a later change to a recipe leaves saved models alone.

    docs/api.md describes each field. `None` means chosen from the number of classes (sizes) or
    calibrated by `adapt` (concentration, prior, temperature, smoothing).
    """

    num_kernels: int | None = None
    num_mixtures: int = 2
    num_occluders: int = 1
    kernels_per_class: int | None = None
    concentration: float | None = None
    trainable_concentration: bool = False
    prior: float | None = None
    temperature: float | None = None
    smoothing: float | None = None
    occluder_choice: str = "image"
    whiten: bool = True
    class_kernels: bool = True
    weight_by_norm: bool = True
    calibrate_map: bool = True
    whitened_channels: int = 256
    keep_aspect: bool = False
    weight_decay: float = 1e-5
    vmf_weight: float = 3.0
    mixture_weight: float = 0.3
    backbone_rate: float = 0.1

    def __post_init__(self) -> None:
        def store(name: str, value: Any) -> None:
            # Plain numbers, so that NumPy scalars from a search do not reach the saved config.
            object.__setattr__(self, name, value)

        for name in ("num_mixtures", "num_occluders"):
            store(name, checks.count(name, getattr(self, name)))
        store("whitened_channels", checks.count("whitened_channels", self.whitened_channels, 2))
        for name in ("weight_decay", "vmf_weight", "mixture_weight", "backbone_rate"):
            store(name, checks.between(name, getattr(self, name), 0, closed=True))
        for name in ("num_kernels", "kernels_per_class"):
            if getattr(self, name) is not None:
                store(name, checks.count(name, getattr(self, name)))
        for name, high in (("concentration", 1e4), ("temperature", 1e6), ("prior", 1), ("smoothing", 8)):
            if getattr(self, name) is not None:
                store(name, checks.between(name, getattr(self, name), 0, high, closed=name == "smoothing"))
        checks.one_of("occluder_choice", self.occluder_choice, ["position", "image"])


RECIPES = {
    "default": Settings(),
    "paper": Settings(
        num_kernels=512,
        num_mixtures=4,
        num_occluders=7,
        concentration=30.0,
        prior=0.6,
        temperature=2.0,
        smoothing=0.0,
        whiten=False,
        class_kernels=False,
        weight_by_norm=False,
        calibrate_map=False,
        mixture_weight=3.0,
    ),
}

# Above this many classes, coefficients are sparse unless the user sizes them.
_DENSE_CLASSES = 64


def resolve(recipe: str, num_classes: int, overrides: dict[str, Any]) -> Settings:
    """The recipe with the user's changes, and with its sizes filled in."""
    names = [field.name for field in dataclasses.fields(Settings)]
    for name in overrides:
        if name not in names:
            raise TypeError(f"Unknown setting `{name}`. {checks.suggestion(name, names)}The settings are {names}.")
    changes = {name: value for name, value in overrides.items() if value is not None}
    settings = dataclasses.replace(RECIPES[checks.one_of("recipe", recipe, RECIPES)], **changes)
    if settings.num_kernels is not None:
        return settings
    return dataclasses.replace(
        settings,
        num_kernels=max(512, min(24 * num_classes, 1024), 4 * num_classes + 64),
        kernels_per_class=settings.kernels_per_class or (16 if num_classes > _DENSE_CLASSES else None),
    )
