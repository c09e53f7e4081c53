"""What the closed-form fit finds, as plain arrays, and its transfer to and from layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._inputs import sketch
from keras_compnet.layers import CompNetHead, CompositionalMixture, OccluderModel, VMFKernel
from keras_compnet.layers.novelty import NO_THRESHOLD
from keras_compnet.saving.migrations import UNKNOWN

NOT_MEASURED = np.full(2, UNKNOWN)


class Parts(NamedTuple):
    """The model of one feature layer."""

    directions: np.ndarray  # μ, (K, D)
    mixtures: np.ndarray  # α, (H, W, C, M, K or fewer)
    supports: np.ndarray | None  # the kernels of each class, if α is sparse
    occluders: np.ndarray  # β, (N, K)

    def assign(self, kernels: VMFKernel, mixtures: CompositionalMixture, occluders: OccluderModel) -> None:
        kernels.directions.assign(self.directions.T)
        mixtures.set_coefficients(self.mixtures)
        occluders.set_coefficients(self.occluders)
        if self.supports is not None:
            mixtures.support.assign(self.supports.astype("float32"))

    def on_host(self) -> "Parts":
        return Parts(*map(to_numpy, self))

    def keeping(self, labels: list[int]) -> "Parts":
        supports = None if self.supports is None else self.supports[labels]
        return self._replace(mixtures=self.mixtures[:, :, labels], supports=supports)

    def after(self, old: "Parts") -> "Parts":
        """With the classes of `old` ahead of these. They get zeros for the kernels that they did not have."""
        kept = np.pad(old.mixtures, [(0, 0)] * 4 + [(0, self.mixtures.shape[-1] - old.mixtures.shape[-1])])
        supports = None if old.supports is None else np.concatenate([old.supports, self.supports])
        return self._replace(mixtures=np.concatenate([kept, self.mixtures], axis=2), supports=supports)


class Calibration(NamedTuple):
    """What is chosen on held-out images."""

    log_concentrations: Sequence[np.ndarray | float] = ()  # for each feature layer
    smoothing: float = 1.0
    prior_log_odds: float = 0.0
    temperature: float = 1.0
    map_kernel: np.ndarray | float = 0.0
    map_bias: np.ndarray | float = 0.0
    allowance: float = 0.0
    stale: float = 0.0
    held_out_accuracy: np.ndarray = NOT_MEASURED
    held_out_images: np.ndarray = NOT_MEASURED

    def assign(self, head: CompNetHead) -> None:
        for part, known in zip(head.parts, map(np.atleast_1d, self.log_concentrations), strict=True):
            weight = part.kernels.log_concentration
            weight.assign(np.pad(known, (0, weight.shape[0] - len(known)), "mean"))
        for weight, value in zip(_calibrated_weights(head), self[1:], strict=True):
            weight.assign(np.full(weight.shape, value, "float32"))


def _calibrated_weights(head: CompNetHead) -> list:
    """In the order of `Calibration`'s fields, from the second on."""
    scales, regression = (head.smoothing, head.reasoning.prior_log_odds, head.temperature), head.occlusion_map
    measured = head.held_out_accuracy, head.held_out_images
    return [*scales, regression.kernel, regression.bias, head.novelty.allowance, head.stale, *measured]


class HeadFit(NamedTuple):
    """Sequences run over the feature layers. The defaults describe layers that neither whiten nor calibrate."""

    whitenings: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # centre and projection
    calibration: Calibration = Calibration()
    parts: Sequence[Parts] = ()
    images_per_class: np.ndarray = np.zeros(0)
    image_hashes: np.ndarray = sketch.EMPTY

    @classmethod
    def of(cls, head: CompNetHead) -> "HeadFit":
        """What `head` holds now, for a head with other classes or images: the accuracy would not be that one's."""
        parts = []
        for part in head.parts:
            supports = to_numpy(part.mixtures.support) if part.mixtures.kernels_per_class else None
            alpha, beta = to_numpy(part.mixtures.coefficients), to_numpy(part.occluders.coefficients)
            parts.append(Parts(to_numpy(part.kernels.directions).T, alpha, supports, beta))
        concentrations = [to_numpy(part.kernels.log_concentration) for part in head.parts]
        calibration = Calibration(concentrations, *map(to_numpy, _calibrated_weights(head)[:-2]))
        whitenings = [(to_numpy(layer.centre), to_numpy(layer.projection)) for layer in head.whitenings]
        return cls(whitenings, calibration, parts, to_numpy(head.images_per_class), to_numpy(head.image_hashes))

    def keeping(self, labels: list[int]) -> "HeadFit":
        """All kernels stay, since the classes that remain may use any of them."""
        parts = [one.keeping(labels) for one in self.parts]
        return self._replace(parts=parts, images_per_class=self.images_per_class[labels])

    def assign(self, head: CompNetHead) -> None:
        """Sets every weight of `head`."""
        for layer, (centre, projection) in zip(head.whitenings, self.whitenings, strict=True):
            layer.centre.assign(centre)
            layer.projection.assign(projection)
        for layer, found in zip(head.parts, self.parts, strict=True):
            found.assign(layer.kernels, layer.mixtures, layer.occluders)
        self.calibration.assign(head)
        head.images_per_class.assign(self.images_per_class.astype("float32"))
        head.image_hashes.assign(self.image_hashes)
        head.novelty.threshold.assign(NO_THRESHOLD)
        head.adapted.assign(1.0)
