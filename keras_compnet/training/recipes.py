"""The settings behind `recipe="paper"` and `recipe="default"`."""

import dataclasses

from keras_compnet._core import checks
from keras_compnet._core.types import Config
from keras_compnet.head.settings import PAPER, HeadSettings


@dataclasses.dataclass(frozen=True)
class Settings(HeadSettings):
    """The head's settings, and those of the model around it. Saved whole, so recipes may change."""

    colour: bool = True
    keep_aspect: bool = False
    weight_decay: float = 1e-5
    vmf_weight: float = 3.0
    mixture_weight: float = 0.3
    backbone_rate: float = 0.3
    restoration_weight: float = 15.0
    occluded_share: float = 0.75
    fill_hidden: bool = True
    find_fences: bool = True
    refine_map: bool = True
    cell_weight: float = 3.0
    check_boxes: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = "vmf_weight", "mixture_weight", "restoration_weight", "cell_weight"
        for name in ("weight_decay", "backbone_rate", *weights):
            vars(self)[name] = checks.between(name, getattr(self, name), 0, closed=True)
        vars(self)["occluded_share"] = checks.share("occluded_share", self.occluded_share)


RECIPES = {
    "default": Settings(),
    "paper": Settings(
        **vars(PAPER),
        mixture_weight=3.0,
        backbone_rate=0.1,
        restoration_weight=0.0,
        cell_weight=0.0,
        fill_hidden=False,
        find_fences=False,
        refine_map=False,
    ),
}


def resolve(recipe: str, num_classes: int, overrides: Config) -> Settings:
    """The recipe with the user's changes, and with its sizes filled in."""
    names = Settings.names()
    for name in overrides:
        if name not in names:
            raise TypeError(f"Unknown setting `{name}`. {checks.suggestion(name, names)}The settings are {names}.")
    changes = {name: value for name, value in overrides.items() if value is not None}
    return dataclasses.replace(RECIPES[checks.one_of("recipe", recipe, RECIPES)], **changes).sized(num_classes)
