"""What the closed-form fit finds, as plain arrays, and its transfer to and from layers."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.head.discriminant import DEFAULT_DECAY
from keras_compnet.head.novelty import NO_THRESHOLD
from keras_compnet.head.presence import CERTAIN
from keras_compnet.layers.own_layers import Stock
from keras_compnet.saving.migrations import UNKNOWN

NOT_MEASURED = np.full(2, UNKNOWN)
_MEASURED = "held_out_accuracy", "held_out_images"


class Parts(NamedTuple):
    """The model of one feature layer."""

    directions: np.ndarray  # μ, (K, D)
    mixtures: np.ndarray  # α, (H, W, C, M, K or fewer)
    supports: np.ndarray | None  # the kernels of each class, if α is sparse
    occluders: np.ndarray  # β, (N, K)

    @classmethod
    def of(cls, stock: Stock) -> "Parts":
        """Neutral values stand in for the weights that the user's layers do not have."""
        (*grid, depth), count = stock.features, stock.num_kernels
        directions = to_numpy(stock.kernels.directions).T if stock.kernels else np.zeros((count, depth), "float32")
        alpha, beta = (
            to_numpy(layer.coefficients) if layer else np.full((*shape, count), 1 / count, "float32")
            for layer, shape in (
                (stock.mixtures, (*grid, stock.num_classes, stock.num_mixtures)),
                (stock.occluders, (stock.num_occluders,)),
            )
        )
        return cls(directions, alpha, to_numpy(stock.weights().get("supports")), beta)

    def assign(self, stock: Stock) -> None:
        if stock.kernels:
            stock.kernels.directions.assign(self.directions.T)
        if stock.mixtures:
            stock.mixtures.set_coefficients(self.mixtures)
            if self.supports is not None:
                stock.mixtures.support.assign(self.supports.astype("float32"))
        if stock.occluders:
            stock.occluders.set_coefficients(self.occluders)

    def on_host(self) -> "Parts":
        return Parts(*map(to_numpy, self))

    def keeping(self, labels: list[int]) -> "Parts":
        supports = None if self.supports is None else self.supports[labels]
        return self._replace(mixtures=self.mixtures[:, :, labels], supports=supports)

    def after(self, old: "Parts") -> "Parts":
        """These parts, after the classes of `old`. Those get zeros for the kernels that they did not have."""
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
    objects_kernel: np.ndarray | float = 0.0
    objects_bias: float = 0.0
    gate_kernel: np.ndarray | float = 0.0
    gate_bias: float = CERTAIN
    allowance: float = 0.0
    stale: float = 0.0
    held_out_accuracy: np.ndarray = NOT_MEASURED
    held_out_images: np.ndarray = NOT_MEASURED
    blend: np.ndarray = np.zeros(3)
    decay: float = DEFAULT_DECAY
    share_exponent: float = 0.0
    min_visibility: float = 0.0

    def assign(self, head: CompNetHead) -> None:
        for part, known in zip(head.parts, map(np.atleast_1d, self.log_concentrations), strict=True):
            if (weight := part.stock.weights().get("scale")) is not None:
                weight.assign(np.pad(known, (0, weight.shape[0] - len(known)), "mean"))
        for name, weight in _calibrated_weights(head).items():
            weight.assign(np.full(weight.shape, getattr(self, name), "float32"))


def _calibrated_weights(head: CompNetHead) -> dict[str, keras.Variable]:
    """The head's weight for each field of a `Calibration` but the concentrations."""
    owners = [
        (head, ["smoothing", "temperature", "stale", *_MEASURED]),
        (head.reasoning, ["prior_log_odds"]),
        (head.presence, ["gate_kernel", "gate_bias"]),
        (head.novelty, ["allowance"]),
        (head.discriminant, ["blend", "decay", "share_exponent", "min_visibility"]),
    ]
    weights = {name: getattr(layer, name) for layer, names in owners if layer for name in names}
    for prefix, layer in {"map": head.occlusion_map, "objects": head.presence}.items():
        weights |= {f"{prefix}_kernel": layer.kernel, f"{prefix}_bias": layer.bias}
    return weights


class Expectation(NamedTuple):
    """`(C, h, w)` maps of an unoccluded object."""

    probabilities: np.ndarray
    evidence: np.ndarray


class Analysis(NamedTuple):
    """The weights of a `Discriminant`, but for those in a `Calibration`."""

    region: np.ndarray
    centre: np.ndarray
    projection: np.ndarray
    constancy: np.ndarray
    means: np.ndarray
    correction: np.ndarray

    def keeping(self, labels: list[int]) -> "Analysis":
        return self._replace(means=self.means[..., labels], correction=self.correction[..., labels])

    def after(self, old: "Analysis") -> "Analysis":
        pairs = (old.means, self.means), (old.correction, self.correction)
        return Analysis(*old[:-2], *map(np.dstack, pairs))

    def weights_in(self, head: CompNetHead) -> list[tuple]:
        return [(getattr(head.discriminant, name), value) for name, value in self._asdict().items()]


class HeadFit(NamedTuple):
    """Sequences run over the feature layers. The defaults describe layers that neither whiten nor calibrate."""

    whitenings: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # centre and projection
    calibration: Calibration = Calibration()
    parts: Sequence[Parts] = ()
    images_per_class: np.ndarray = np.zeros(0)
    log_weights: np.ndarray = np.zeros(0)  # of the classes
    expectation: Expectation | None = None
    analysis: Analysis | None = None

    @classmethod
    def of(cls, head: CompNetHead) -> "HeadFit":
        """What `head` holds now, for a head with other classes or images: the accuracy would not be that one's."""
        parts = [Parts.of(part.stock) for part in head.parts]
        concentrations = [to_numpy(part.stock.weights().get("scale", np.zeros(1))) for part in head.parts]
        held = {name: to_numpy(weight) for name, weight in _calibrated_weights(head).items() if name not in _MEASURED}
        calibration = Calibration(concentrations, **held)
        whitenings = [(to_numpy(layer.centre), to_numpy(layer.projection)) for layer in head.whitenings]
        expectation = Expectation(to_numpy(head.presence.probabilities), to_numpy(head.presence.expected_evidence))
        analysis = None
        if head.discriminant:
            analysis = Analysis(*(to_numpy(getattr(head.discriminant, name)) for name in Analysis._fields))
        images = to_numpy(head.images_per_class), to_numpy(head.class_prior.log_weights)
        return cls(whitenings, calibration, parts, *images, expectation, analysis)

    def keeping(self, labels: list[int]) -> "HeadFit":
        """The fit of the classes `labels` alone. All kernels stay, since those classes may use any of them."""
        parts = [one.keeping(labels) for one in self.parts]
        return self._replace(
            parts=parts,
            images_per_class=self.images_per_class[labels],
            log_weights=self.log_weights[labels],
            expectation=self.expectation and Expectation(*(maps[labels] for maps in self.expectation)),
            analysis=self.analysis and self.analysis.keeping(labels),
        )

    def after(self, old: "HeadFit") -> "HeadFit":
        """This fit, with the classes of `old` ahead of its own."""
        if old.expectation is None or self.expectation is None:
            return self
        return self._replace(
            parts=[new.after(kept) for new, kept in zip(self.parts, old.parts, strict=True)],
            images_per_class=np.concatenate([old.images_per_class, self.images_per_class]),
            # A new class weighs as much as the usual old one.
            log_weights=np.concatenate([old.log_weights, self.log_weights + np.median(old.log_weights)]),
            expectation=Expectation(*map(np.concatenate, zip(old.expectation, self.expectation, strict=True))),
            analysis=old.analysis and self.analysis and self.analysis.after(old.analysis),
        )

    def assign(self, head: CompNetHead) -> None:
        """Sets every weight of `head`, but for those that only the user's layers have."""
        for layer, (centre, projection) in zip(head.whitenings, self.whitenings, strict=True):
            layer.centre.assign(centre)
            layer.projection.assign(projection)
        for layer, found in zip(head.parts, self.parts, strict=True):
            found.assign(layer.stock)
        self.calibration.assign(head)
        for weight, value in zip(
            (head.presence.probabilities, head.presence.expected_evidence), self.expectation or (), strict=True
        ):
            weight.assign(value.astype("float32"))
        for weight, value in self.analysis.weights_in(head) if self.analysis else []:
            weight.assign(value.astype("float32"))
        head.images_per_class.assign(self.images_per_class.astype("float32"))
        head.class_prior.expect(self.images_per_class, np.ones(head.num_classes))
        head.class_prior.log_weights.assign(self.log_weights.astype("float32"))
        head.novelty.threshold.assign(NO_THRESHOLD)
        head.adapted.assign(1.0)
