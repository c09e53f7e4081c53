"""The linear-probe baseline: logistic regression on the backbone's pooled features."""

import math
from collections.abc import Callable, Iterable

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression

from keras_compnet._backend import devices
from keras_compnet._backend.private import resolved_seed
from keras_compnet._core import checks
from keras_compnet._core.types import DataSource, Labels
from keras_compnet._inputs.adapter import as_inputs
from keras_compnet._inputs.class_order import DataClasses, in_order_of
from keras_compnet._inputs.reading import require_rereadable
from keras_compnet.backbones.caching import FeatureCache, as_cache, feature_function
from keras_compnet.evaluation import streams
from keras_compnet.occlusion.generator import KINDS, LEVELS, Occluders, generator_of
from keras_compnet.structures.batches import Batch, in_groups, join

POOLING = {"average": keras.layers.GlobalAveragePooling2D, "max": keras.layers.GlobalMaxPooling2D}
NAME = "keras_compnet_pooled_baseline"
# A small training set is occluded several times over, or the baseline would be needlessly weak.
_MIN_OCCLUDED_IMAGES = 800
_INVERSE_PENALTY = 100.0


def cached_predictor(baseline: keras.Model, cache: FeatureCache) -> Callable[[np.ndarray], np.ndarray]:
    _, extractor, head = baseline.layers
    extract = feature_function(extractor, cache)
    return lambda images: devices.predict_once(head, extract(images)[-1])


def extractor_of(model_or_extractor: keras.Model) -> keras.Model:
    extractor = getattr(model_or_extractor, "extractor", model_or_extractor)
    outputs = getattr(extractor, "outputs", None)
    if not outputs or len(outputs[-1].shape) != 4:
        raise ValueError(
            "A baseline needs a CompNet, or a functional model whose last output is (batch, height, width, depth). "
            f"Received: model_or_extractor={model_or_extractor!r}"
        )
    return extractor


def training_data(model_or_extractor: keras.Model, x: DataSource) -> tuple[DataSource, list[str] | None]:
    """`x` in a CompNet's class order, which its baseline must share, and the class names if they are known."""
    names = getattr(model_or_extractor, "class_names", None)
    x = as_inputs(x if names is None else in_order_of(names, x), None, streams.letterbox_of(model_or_extractor))
    return x, DataClasses.of(x).names or names


def class_count(model_or_extractor: keras.Model, labels: np.ndarray) -> int:
    present = np.unique(labels)
    if getattr(model_or_extractor, "num_classes", 2) < 2:
        raise ValueError("A baseline is a classifier without a map, so it needs two classes. Received: a model of one")
    num_classes = max(2, getattr(model_or_extractor, "num_classes", present[-1] + 1))
    if len(present) != num_classes or present[-1] >= num_classes:
        raise ValueError(
            f"Training needs images of every class from 0 to {num_classes - 1}, and of no other. "
            f"Received: labels={present.tolist()}"
        )
    return int(num_classes)


def _logistic_weights(features: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    fitted = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000).fit(features, labels)
    kernel, bias = fitted.coef_.T, fitted.intercept_
    if len(bias) == 1:  # Two classes come back as one log-odds.
        kernel, bias = np.pad(kernel, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
    return [kernel, bias]


def pooled_baseline(
    model_or_extractor: keras.Model,
    x: DataSource,
    y: Labels | None = None,
    *,
    pooling: str = "average",
    occlusion_training: bool = False,
    occluders: Occluders | None = None,
    batch_size: int = 32,
    cache: FeatureCache | None = None,
    seed: int | None = None,
) -> keras.Model:
    """Fit logistic regression to the pooled, unit-length features of the backbone's last output.

    Args:
        model_or_extractor: A CompNet, whose backbone is shared and left unchanged, or a functional model from RGB
            in 0..255 to one or more `(batch, height, width, depth)` maps.
        x, y: Training images and labels, as for `evaluate`.
        pooling: `"average"` or `"max"`.
        occlusion_training: Also train on occluded copies of every kind and level: one for each image, or as many
            as make 800.
        occluders: For those copies, as for `evaluate`. Give it other pictures than the test uses.
        batch_size: Images in each call of the backbone.
        cache: Shares backbone passes with other models.
        seed: Picks the occluders. By default as for `build_compnet`.

    Returns:
        A model from images to probabilities.

    >>> pooled_baseline(model, images, labels, pooling="max").predict(images, verbose=0).shape
    (48, 3)
    """
    checks.one_of("pooling", pooling, POOLING)
    batch_size, seed = checks.count("batch_size", batch_size), resolved_seed(seed)
    if occlusion_training:
        require_rereadable(x)
    extractor, generator = extractor_of(model_or_extractor), generator_of(occluders)
    grid = keras.Input(extractor.outputs[-1].shape[1:])
    pooled = POOLING[pooling](data_format="channels_last", dtype="float32")(grid)
    unit = keras.layers.UnitNormalization(dtype="float32")(pooled)
    pool, extract = keras.Model(grid, unit), feature_function(extractor, as_cache(cache))

    x, names = training_data(model_or_extractor, x)

    def encode(images: Iterable[Batch]) -> tuple[np.ndarray, np.ndarray]:
        vectors, labels = [], []
        for batch in map(join, in_groups(images, batch_size)):
            vectors.append(devices.predict_once(pool, extract(batch.stretched().images)[-1]))
            labels.append(batch.parts["labels"])
        return np.concatenate(vectors), np.concatenate(labels)

    features, labels = encode(streams.read(x, y, batch_size))
    num_classes = class_count(model_or_extractor, labels)
    if occlusion_training:
        # The longer key keeps these occluders apart from those that `evaluate` draws with the same seed.
        occluded_features, occluded_labels = encode(
            streams.occlude(one, cell, LEVELS[cell[0]], generator, seed, repeat)
            for repeat in range(math.ceil(_MIN_OCCLUDED_IMAGES / len(labels)))
            for one, cell in zip(
                streams.read(x, y, batch_size), streams.shuffled_cycle(KINDS, LEVELS, seed + repeat), strict=False
            )
        )
        features, labels = np.concatenate([features, occluded_features]), np.concatenate([labels, occluded_labels])

    dense = keras.layers.Dense(num_classes, activation="softmax", dtype="float32")
    head = keras.Model(grid, dense(unit), name="pooled_head")
    dense.set_weights(_logistic_weights(features, labels))
    images = keras.Input(extractor.inputs[0].shape[1:])
    baseline = keras.Model(images, head(keras.tree.flatten(extractor(images))[-1]), name=NAME)
    baseline.class_names = names
    return baseline
