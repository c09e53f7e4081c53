"""`adapt` for layers that the user stacked by hand."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np

from keras_compnet._backend import devices
from keras_compnet._backend.optimizer_state import reset_optimizer
from keras_compnet._backend.private import resolved_seed
from keras_compnet._core.types import DataSource, Labels, Tensor, Verbosity
from keras_compnet._inputs import reading
from keras_compnet._inputs.labels import decoded
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.head.settings import PAPER
from keras_compnet.initialization.driver import adapt_head, fit_head
from keras_compnet.initialization.parts import Assignment
from keras_compnet.initialization.result import HeadFit
from keras_compnet.initialization.sampling import TrainingData
from keras_compnet.layers import CompositionalMixture, OccluderModel, OcclusionReasoning, VMFKernel
from keras_compnet.layers.own_layers import Stock
from keras_compnet.layers.part_model import PartModel
from keras_compnet.structures.batches import Batch


def _leaves(layer: keras.Layer | Sequence[keras.Layer]) -> list[keras.Layer]:
    if isinstance(layer, list | tuple | keras.Model):
        return [found for child in getattr(layer, "layers", layer) for found in _leaves(child)]
    return [layer]


def _by_connections(layers: Sequence[keras.Layer]) -> list[list[keras.Layer]]:
    """In a Functional model, the layers whose outputs an `OcclusionReasoning` takes, and the one that feeds them."""
    makers = {id(output): layer for layer in layers if (output := getattr(layer, "output", None)) is not None}

    def before(layer: keras.Layer) -> list[keras.Layer]:
        return [makers[id(one)] for one in keras.tree.flatten(getattr(layer, "input", None)) if id(one) in makers]

    rivals = [before(layer)[:2] for layer in layers if isinstance(layer, OcclusionReasoning)]
    return [[*before(pair[0]), *pair] for pair in rivals if len(pair) == 2 and before(pair[0]) == before(pair[1])]


def _find_layers(layers: keras.Layer | Sequence[keras.Layer]) -> list[keras.Layer]:
    """A `CompNetHead`; or the kernels, the mixtures and the occluders."""
    leaves, kinds = _leaves(layers), (VMFKernel, CompositionalMixture, OccluderModel)
    heads = [[one] for one in leaves if isinstance(one, CompNetHead)]
    heads += [[one.kernels, one.mixtures, one.occluders] for one in leaves if isinstance(one, PartModel)]
    ours = [[one for one in leaves if isinstance(one, kind)] for kind in kinds]
    if any(ours) and all(len(group) == 1 for group in ours):
        heads.append([group[0] for group in ours])
    elif isinstance(layers, list | tuple) and len(leaves) == 3 and not heads:
        heads.append(leaves)
    else:
        heads += _by_connections(leaves) or [[]] * any(ours)
    if len(heads) != 1 or len(heads[0]) not in (1, 3) or not all(layer.built for layer in heads[0]):
        raise ValueError(
            "`layers` must hold one built CompNetHead or CompositionalHead, or one built layer each of kernels, "
            "mixtures and occluders. Call the model once first, and adapt one head at a time. List layers of your own "
            f"in that order. Received: layers={layers}"
        )
    return heads[0]


def _shared(parts: Tensor, what: str, reduce: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """The one value in a dict, list or tuple that has an entry for each of a model's outputs."""
    several = isinstance(parts, Mapping) or (isinstance(parts, list | tuple) and all(map(np.ndim, parts[:1])))
    if not several:
        return parts
    first, *others = map(devices.to_numpy, parts.values() if isinstance(parts, Mapping) else parts)
    if not all(np.array_equal(reduce(first), reduce(other)) for other in others):
        raise ValueError(
            f"The outputs have different {what}, so it is not sure which are the head's. Pass those alone, as in "
            "`dataset.map(lambda x, y: (x, y[name]))`."
        )
    return first


def _class_labels(y: Tensor, images: Tensor) -> Tensor:
    # A list may also be one-hot rows, of which there is one for each image.
    are_rows = isinstance(y, list) and not isinstance(images, Mapping) and len(y) == len(images)
    return y if are_rows else _shared(y, "labels", decoded)


def _for_one_output(item: Tensor) -> Tensor:
    if not isinstance(item, tuple | list):
        return item
    x, y, weights = keras.utils.unpack_x_y_sample_weight(item)
    return x, _class_labels(y, x), _shared(weights, "sample weights", np.ravel)


def adapt_layers(
    layers: keras.Layer | Sequence[keras.Layer],
    x: DataSource,
    y: Labels | None = None,
    *,
    backbone: Callable[[np.ndarray], Tensor] | None = None,
    occluder_images: DataSource | None = None,
    batch_size: int = 32,
    steps: int | None = None,
    seed: int | None = None,
    verbose: Verbosity = "auto",
) -> None:
    """Fit a hand-stacked head in closed form. A `CompNetHead` gets the very fit that `CompNet.adapt` gives.

    The paper's layers get that of `recipe="paper"`. What a layer of your own adds to them is left to the optimizer.

    Args:
        layers: A `CompNetHead`, a `CompositionalHead`, a list of the three layers, or a model that holds one of those.
        x, y: Images in 0..255 and their labels, as arrays or a batched dataset. For a model with several outputs, the
            labels may be a dict or a tuple that gives each the same classes.
        backbone: Maps images to the head's input. Without it, `x` and `occluder_images` are feature maps, and if there
            are no `occluder_images` the occluder is the average of `x`. A `CompNetHead` needs one.
        occluder_images: Images without objects, which join the drawn occluders.
        batch_size: Images in each call of `backbone`.
        steps: The most batches to read from a dataset.
        seed: Seeds the fit. By default as for `build_compnet`.
        verbose: Whether to show progress.

    >>> stacked = keras.Sequential([backbone, keras_compnet.CompNetHead(3, num_kernels=32)])
    >>> adapt_layers(stacked, images, labels, backbone=backbone, verbose=0)
    >>> stacked.predict(images, verbose=0).shape
    (48, 3)
    """
    found = _find_layers(layers)
    if len(found) == 3:
        stock = Stock.of(found[0], found[1], found[2], tuple(found[0].get_build_config()["input_shape"][1:]), None)
        settings, shapes, classes = dataclasses.replace(PAPER, **stock.sizes), [stock.features], stock.num_classes
    elif backbone is None:
        raise ValueError("A CompNetHead is calibrated on occluded copies of images, so it needs their `backbone`.")
    else:
        settings, shapes, classes = found[0].settings, [shape[1:] for shape in found[0].shapes], found[0].num_classes

    def extract(group: Sequence[np.ndarray]) -> list[np.ndarray]:
        images = np.stack(group)
        features = [images] if backbone is None else keras.tree.flatten(backbone(images.astype("float32")))
        if (received := [tuple(grid.shape[1:]) for grid in features]) != shapes:
            raise ValueError(
                f"The head takes features of shapes {shapes}. Pass the `backbone` that makes them. "
                f"Received: shapes={received}"
            )
        return [devices.to_numpy(grid).astype("float32", copy=False) for grid in features]

    reading.require_rereadable(x)
    names, group_size = [str(label) for label in range(classes)], batch_size * (1 if len(found) == 3 else 8)
    pixels, options = backbone is not None, (batch_size, group_size, resolved_seed(seed), verbose)

    def read() -> Iterator[Batch]:
        if reading.is_array(x):
            return reading.read(x, _class_labels(y, x), batch_size, steps, pixels=pixels)
        reading.check_dataset(x, y, steps, None)
        return reading.read(map(_for_one_output, reading.items_of(x)), None, batch_size, steps, pixels=pixels)

    data = TrainingData(read, extract, names, None, pixels, occluder_images, *options)
    if len(found) == 3:
        fit_head(data, settings, Assignment(found[:1], [stock], settings), given=HeadFit()).parts[0].assign(stock)
    else:
        adapt_head(data, found[0]).assign(found[0])
    reset_optimizer(layers)
