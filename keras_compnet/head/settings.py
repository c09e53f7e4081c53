"""The settings that shape a `CompNetHead` and its closed-form fit."""

import dataclasses
from typing import Self

import keras

from keras_compnet._core import checks
from keras_compnet._core.types import Hook
from keras_compnet.layers.own_layers import OWN_LAYERS, cloned
from keras_compnet.layers.vmf_kernel import PAPER_CONCENTRATION

# Above this many classes, coefficients are sparse unless the user sizes them.
_DENSE_CLASSES = 64
# These settings go to the layers as they are.
HOOKS = (
    "kernel_regularizer",
    "kernel_constraint",
    "similarity_regularizer",
    "coefficient_regularizer",
    "coefficient_constraint",
)


@dataclasses.dataclass(frozen=True)
class HeadSettings:
    """docs/settings.md describes each field. A new one needs a migration.

    `None` means chosen from the number of classes (sizes) or calibrated by `adapt` (concentration, prior,
    temperature, smoothing).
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
    joint_layers: bool = True
    occluder_edges: bool = False
    simplex_gradient: bool = False
    detach_mixture_loss: bool = False
    discriminant: bool = True
    train_discriminant: bool = True
    colour: bool = False
    colour_constancy: bool = True
    learn_presence: bool = True
    kernel_regularizer: Hook = None
    kernel_constraint: Hook = None
    similarity_regularizer: Hook = None
    coefficient_regularizer: Hook = None
    coefficient_constraint: Hook = None
    kernel_layer: keras.Layer | None = None
    mixture_layer: keras.Layer | None = None
    occluder_layer: keras.Layer | None = None

    def __post_init__(self) -> None:
        # Plain numbers replace the given ones, so that NumPy scalars from a search do not reach a saved config.
        values = vars(self)
        for name, least in (("num_mixtures", 1), ("num_occluders", 1), ("whitened_channels", 2)):
            values[name] = checks.count(name, values[name], least)
        for name in ("num_kernels", "kernels_per_class"):
            if values[name] is not None:
                values[name] = checks.count(name, values[name])
        for name, high in (("concentration", 1e4), ("temperature", 1e6), ("prior", 1), ("smoothing", 8)):
            if values[name] is not None:
                values[name] = checks.between(name, values[name], 0, high, closed=name == "smoothing")
        values["colour"] = self.colour and self.discriminant
        checks.one_of("occluder_choice", self.occluder_choice, ["position", "image"])
        for name in HOOKS:
            values[name] = (keras.constraints if name.endswith("constraint") else keras.regularizers).get(values[name])
        values |= {name: cloned(name, values[name]) for name in self.own_layers}
        values["concentration"] = getattr(self.kernel_layer, "initial_concentration", None) or self.concentration

    @property
    def own_layers(self) -> list[str]:
        return [name for name in OWN_LAYERS if getattr(self, name) is not None]

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @property
    def calibrated(self) -> bool:
        """Whether anything is fitted to held-out images."""
        chosen = None in (self.concentration, self.prior, self.temperature, self.smoothing)
        return chosen or self.whiten or self.calibrate_map or self.discriminant

    def sized(self, num_classes: int) -> Self:
        if self.num_kernels is not None:
            return self
        is_sparse = num_classes > _DENSE_CLASSES and self.mixture_layer is None
        return dataclasses.replace(
            self,
            num_kernels=max(512, min(24 * num_classes, 1024), 4 * num_classes + 64),
            kernels_per_class=self.kernels_per_class or (16 if is_sparse else None),
        )


PAPER = HeadSettings(
    num_kernels=512,
    num_mixtures=4,
    num_occluders=7,
    concentration=PAPER_CONCENTRATION,
    prior=0.6,
    temperature=2.0,
    smoothing=1.0,
    joint_layers=False,
    occluder_edges=True,
    simplex_gradient=True,
    detach_mixture_loss=True,
    whiten=False,
    class_kernels=False,
    weight_by_norm=False,
    calibrate_map=False,
    discriminant=False,
    learn_presence=False,
)
