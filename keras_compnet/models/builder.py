from collections.abc import Sequence
from typing import Any

import keras

from keras_compnet._core.types import Backbone
from keras_compnet.models.compnet import CompNet


def build_compnet(
    backbone: Backbone,
    *,
    num_classes: int | None = None,
    class_names: Sequence[str] | None = None,
    input_shape: Sequence[int] | None = None,
    weights: str | None = "imagenet",
    feature_layers: str | Sequence[str] | None = None,
    preprocessing: str | keras.Layer | None = "auto",
    trainable_backbone: bool = False,
    recipe: str = "default",
    seed: int | None = None,
    name: str = "compnet",
    **settings: Any,
) -> CompNet:
    """Put a compositional head on a backbone.

    Args:
        backbone: A Keras Applications name or constructor, any `keras.Model`, or a KerasHub preset.
        num_classes, class_names: Either is enough. With one class, the model gives the map and the hidden share.
        input_shape: `(height, width, 3)`. By default the backbone's own, or 224 by 224.
        weights: For a backbone given by name or constructor: `"imagenet"`, a file, or `None`.
        feature_layers: Layer names. By default, strides 16 and 32; for the paper recipe, the last layer.
        preprocessing: How 0..255 pixels are scaled: `"auto"`, `"caffe"`, `"tf"`, `"torch"`, `None` or a layer.
        trainable_backbone: Let `fit` teach it to see through occluders.
        recipe: `"default"` or `"paper"`.
        seed: Seeds `adapt`, and the occluders that `fit` draws. By default that of `keras.utils.set_random_seed`, or 0.
        name: As for any Keras model.
        **settings: Changes to the recipe, such as `num_kernels` or `prior`, and the layers' regularizers and
            constraints, such as `kernel_regularizer`; see docs/settings.md.

    Returns:
        An uncompiled `CompNet` that has seen no images yet.

    >>> build_compnet(backbone, class_names=["cat", "dog"], num_mixtures=3).class_names
    ['cat', 'dog']
    """
    return CompNet(
        backbone,
        num_classes=num_classes,
        class_names=class_names,
        input_shape=input_shape,
        weights=weights,
        feature_layers=feature_layers,
        preprocessing=preprocessing,
        trainable_backbone=trainable_backbone,
        recipe=recipe,
        seed=seed,
        name=name,
        **settings,
    )
