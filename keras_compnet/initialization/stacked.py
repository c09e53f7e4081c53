"""`adapt` for layers that the user stacked by hand."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from tqdm.auto import tqdm

from keras_compnet._core import devices
from keras_compnet._inputs import reading
from keras_compnet.initialization.features import extract_levels
from keras_compnet.initialization.fit import Fit, Stack
from keras_compnet.initialization.sampling import Sample
from keras_compnet.layers import CompositionalMixture, OccluderModel, VMFKernel
from keras_compnet.models.recipes import Settings
from keras_compnet.synthetic.training import occluder_surfaces


def progress(total: int, verbose: Any) -> tqdm:
    return tqdm(total=total, desc="adapt", unit=" images", disable=not verbose)


def occluder_examples(shape: tuple, own: Any, rng: np.random.Generator, limit: int = 256) -> list[np.ndarray]:
    """The drawn occluders, and up to `limit` of the user's."""
    surfaces = occluder_surfaces(shape, rng)
    return surfaces if own is None else surfaces + _first_images(own, shape, limit)


def _first_images(x: Any, shape: tuple, limit: int) -> list[np.ndarray]:
    images: list[np.ndarray] = []
    for batch in reading.read(x, steps=limit):
        reading.check_images(batch.images, shape)
        images.extend(batch.images)
        if len(images) >= limit:
            break
    if not images:
        raise ValueError("`occluder_images` is empty. Leave it out to use drawn occluders alone.")
    return images[:limit]


def _find_stack(layers: Any) -> Stack:
    def walk(layer: Any) -> list:
        if isinstance(layer, list | tuple | keras.Model):
            return [found for child in getattr(layer, "layers", layer) for found in walk(child)]
        return [layer.kernels, layer.mixtures, layer.occluders] if hasattr(layer, "occluders") else [layer]

    everything = walk(layers)
    groups = [
        [x for x in everything if isinstance(x, kind)] for kind in (VMFKernel, CompositionalMixture, OccluderModel)
    ]
    if any(len(group) != 1 or not group[0].built for group in groups):
        raise ValueError(
            "`layers` must hold one built CompositionalHead, or one built VMFKernel, CompositionalMixture and "
            f"OccluderModel. Call the model once first, and adapt one head at a time. Received: layers={layers}"
        )
    return Stack(*(group[0] for group in groups))


def adapt_layers(
    layers: Any,
    x: Any,
    y: Any = None,
    *,
    backbone: Callable | None = None,
    occluder_images: Any = None,
    batch_size: int = 32,
    steps: int | None = None,
    seed: int = 0,
    verbose: Any = "auto",
) -> None:
    """Fit the kernels, mixtures and occluders of a hand-stacked head in closed form.

    `layers` is a `CompositionalHead`, a list of the three layers, or a model that holds them.
    `backbone` maps images in 0..255 to the head's input. Without it, `x` and `occluder_images` are
    feature maps, and if there are no `occluder_images` the occluder is the average of `x`.
    """
    stack, rng = _find_stack(layers), np.random.default_rng(seed)
    feature_shape = (*stack.mixtures.grid, stack.kernels.dimension)
    reading.require_rereadable(x)
    source = functools.partial(reading.read, x, y, batch_size, steps)
    sample = Sample.of(source(), [str(label) for label in range(stack.mixtures.num_classes)], None, rng)

    def extract(group: Sequence[np.ndarray]) -> list[np.ndarray]:
        images = np.stack(group)
        features = images if backbone is None else devices.to_numpy(backbone(images.astype("float32")))
        if features.shape[1:] != feature_shape:
            raise ValueError(
                f"The head takes features of shape {feature_shape}. Pass the `backbone` that makes them. "
                f"Received: shape={features.shape[1:]}"
            )
        return [features]

    if backbone is not None:
        occluders = occluder_examples(sample.images[0].shape, occluder_images, rng)
    else:
        occluders = sample.images if occluder_images is None else _first_images(occluder_images, feature_shape, 256)
    settings = Settings(
        num_kernels=stack.kernels.num_kernels,
        num_mixtures=stack.mixtures.num_mixtures,
        num_occluders=stack.occluders.num_occluders,
        kernels_per_class=stack.mixtures.kernels_per_class,
    )
    with progress(sample.total + len(occluders), verbose) as bar:
        levels_of = functools.partial(extract_levels, extract, batch_size=batch_size, report=bar.update)
        fit = Fit.of(levels_of(sample.images, sample.masks), sample.labels, levels_of(occluders, None), settings, rng)
        for images, labels, masks in sample.rest(source(), batch_size):
            fit.add(levels_of(images, masks), labels)
    fit.assign([stack], smoothing=1.0)
