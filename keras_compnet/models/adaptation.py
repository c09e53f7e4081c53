"""What `adapt` chose, for people to read."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras

from keras_compnet._backend.devices import to_numpy
from keras_compnet.backbones.scaling import describe_scaling
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.saving.migrations import UNKNOWN

_LISTED_CLASSES = 20


@dataclass(frozen=True)
class Adaptation:
    """What `CompNet.adaptation` holds. A figure is None if it was not measured, or an older file did not keep it."""

    concentration: tuple[float, ...]  # for each feature layer, finest first; the mean, if each kernel has its own
    prior: float
    smoothing: float
    temperature: float
    held_out_accuracy: float | None  # of the trial fit, on the images that it left out
    held_out_occluded_accuracy: float | None  # on occluded copies of those
    images_per_class: dict[str, int | None]
    pixel_scaling: str
    held_out_images: tuple[int, int] | None = None  # how many each of the two accuracies is of
    decay: float | None = None  # of the discriminant's trained correction, towards the closed form
    held_out_estimate: str = ""  # the two accuracies, in words

    def __str__(self) -> str:
        counts = [f"{name!r} {'unknown' if n is None else n}" for name, n in self.images_per_class.items()]
        more = len(counts) - _LISTED_CLASSES
        return (
            f"Concentration: {', '.join(f'{value:.3g}' for value in self.concentration) or 'none'}\n"
            f"Prior: {self.prior:.3g}\nSmoothing: {self.smoothing:.3g}\nTemperature: {self.temperature:.3g}\n"
            f"Decay: {'none' if self.decay is None else format(self.decay, '.3g')}\n"
            f"Held-out accuracy: {self.held_out_estimate or 'unknown'}\n"
            f"Images for each class: {', '.join(counts[:_LISTED_CLASSES])}{f' and {more} more classes' * (more > 0)}\n"
            f"Pixel scaling: {self.pixel_scaling}"
        )


def adaptation_of(head: CompNetHead, class_names: Sequence[str], extractor: keras.Model) -> Adaptation:
    concentration = tuple(
        float(to_numpy(part.kernels.concentration).mean()) for part in head.parts if part.stock.kernels
    )
    scales = (float(to_numpy(weight)) for weight in (head.reasoning.prior, head.smoothing, head.temperature))
    prior, smoothing, temperature = scales
    clean, occluded = (None if x == UNKNOWN else float(x) for x in to_numpy(head.held_out_accuracy))
    if head.num_classes == 1:
        clean = occluded = None  # It cannot be wrong.
    first, second = map(int, to_numpy(head.held_out_images))
    held_out = None if clean is None or first == UNKNOWN else (first, second)
    counts = (None if count == UNKNOWN else int(count) for count in to_numpy(head.images_per_class))
    images, scaling = dict(zip(class_names, counts, strict=True)), describe_scaling(extractor)
    decay = float(to_numpy(head.discriminant.decay)) if head.discriminant else None
    measured = clean, occluded, images, scaling, held_out, decay, head.held_out_estimate()
    return Adaptation(concentration, prior, smoothing, temperature, *measured)
