from collections.abc import Sequence
from typing import Never

import keras

from keras_compnet._core.types import Backbone, Hook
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
    detector: bool = False,
    recipe: str = "default",
    seed: int | None = None,
    name: str = "compnet",
    kernel_layer: keras.Layer | None = None,
    mixture_layer: keras.Layer | None = None,
    occluder_layer: keras.Layer | None = None,
    num_kernels: int | None = None,
    num_mixtures: int | None = None,
    num_occluders: int | None = None,
    kernels_per_class: int | None = None,
    concentration: float | None = None,
    trainable_concentration: bool | None = None,
    prior: float | None = None,
    temperature: float | None = None,
    smoothing: float | None = None,
    occluder_choice: str | None = None,
    whiten: bool | None = None,
    class_kernels: bool | None = None,
    weight_by_norm: bool | None = None,
    calibrate_map: bool | None = None,
    whitened_channels: int | None = None,
    joint_layers: bool | None = None,
    occluder_edges: bool | None = None,
    simplex_gradient: bool | None = None,
    detach_mixture_loss: bool | None = None,
    discriminant: bool | None = None,
    train_discriminant: bool | None = None,
    colour: bool | None = None,
    colour_constancy: bool | None = None,
    learn_presence: bool | None = None,
    kernel_regularizer: Hook = None,
    kernel_constraint: Hook = None,
    similarity_regularizer: Hook = None,
    coefficient_regularizer: Hook = None,
    coefficient_constraint: Hook = None,
    keep_aspect: bool | None = None,
    weight_decay: float | None = None,
    vmf_weight: float | None = None,
    mixture_weight: float | None = None,
    backbone_rate: float | None = None,
    restoration_weight: float | None = None,
    occluded_share: float | None = None,
    fill_hidden: bool | None = None,
    find_fences: bool | None = None,
    refine_map: bool | None = None,
    cell_weight: float | None = None,
    check_boxes: bool | None = None,
    **settings: Never,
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
        detector: Let `fit` on frames also learn to find the objects, for `detect`.
        recipe: `"default"` or `"paper"`.
        seed: Seeds `adapt`, and the occluders that `fit` draws. By default that of `keras.utils.set_random_seed`, or 0.
        name: As for any Keras model.
        kernel_layer, mixture_layer, occluder_layer: Layers of your own, which are cloned for each feature layer. They
            take and give what `VMFKernel`, `CompositionalMixture` and `OccluderModel` do; see docs/layers.md.
        num_kernels, num_mixtures, num_occluders, kernels_per_class: The head's sizes. For these and all that follow,
            None keeps the recipe's value; docs/settings.md has each.
        concentration, trainable_concentration, prior, temperature, smoothing, occluder_choice: The head's scales.
        whiten, whitened_channels, class_kernels, weight_by_norm, joint_layers, occluder_edges: The head's start.
        calibrate_map, discriminant, colour, colour_constancy, learn_presence: What the default recipe adds to the head.
        kernel_regularizer, kernel_constraint, similarity_regularizer: As for `VMFKernel`.
        coefficient_regularizer, coefficient_constraint, simplex_gradient: As for `CompositionalMixture`.
        train_discriminant: Whether the optimizer goes on from the discriminant's closed form.
        detach_mixture_loss: The mixture loss trains the mixtures alone, and not the kernels.
        weight_decay, vmf_weight, mixture_weight: The weights of the loss's terms.
        backbone_rate, restoration_weight, cell_weight, occluded_share: For a trainable backbone.
        keep_aspect, fill_hidden, find_fences, refine_map, check_boxes: The stages before and after the head.
        **settings: Any other name is refused, with the nearest right ones.

    Returns:
        An uncompiled `CompNet` that has seen no images yet.

    >>> build_compnet(backbone, class_names=["cat", "dog"], num_mixtures=3).class_names
    ['cat', 'dog']
    """
    # Only the arguments are local here.
    arguments = dict(locals())
    return CompNet(**arguments.pop("settings"), **arguments)
