"""Builds the model that maps RGB pixels to feature grids."""

import os
from collections.abc import Sequence

import keras

from keras_compnet._core import checks
from keras_compnet._core.types import Backbone, Config, Shape, Tensor
from keras_compnet.backbones import applications, graph, hub, probing, selection
from keras_compnet.backbones.scaling import MODES, PixelScaling

_DEFAULT_SHAPE = (224, 224, 3)


@keras.saving.register_keras_serializable(package="keras_compnet")
class Extractor(keras.Model):
    """A Functional model that always runs as in inference: fixed BatchNorm statistics and no dropout."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        # From Keras 3.16, layers take `training` from the last call that was given it. So set it, and set it back.
        switch = keras.layers.Identity(name="switch", autocast=False)
        outputs = super().call(switch(inputs, training=False), training=False, mask=mask)
        switch(inputs, training=training)
        return outputs

    @classmethod
    def from_config(cls, config: Config, custom_objects: dict | None = None) -> "Extractor":
        extractor = super().from_config(config, custom_objects)
        # A frozen layer that makes its own sublayers is rebuilt with those trainable.
        for layer in extractor.layers:
            if not layer.trainable:
                set_trainable(layer, False)
        return extractor


def set_trainable(layer: keras.Layer, value: bool) -> None:
    # On TensorFlow, assigning the value that a layer already has would not reach its sublayers.
    layer.trainable = not value
    layer.trainable = value


def build_extractor(
    backbone: Backbone,
    *,
    input_shape: Sequence[int] | None = None,
    weights: str | None = "imagenet",
    feature_layers: str | Sequence[str] | None = None,
    preprocessing: str | keras.Layer | None = "auto",
    levels: int = 2,
    trainable: bool = False,
) -> keras.Model:
    """Cut a backbone at its feature layers, and put its pixel scaling in front.

    Args:
        backbone: A Keras Applications name or constructor, a KerasHub preset, or any `keras.Model`.
            A model is copied, so nothing done to the extractor changes it.
        input_shape: `(height, width, 3)`. Defaults to the model's own size, or else 224 by 224.
        weights: `"imagenet"` (pretrained), None (random) or, for Keras Applications, a file. A model keeps its own.
        feature_layers: Names of the layers to read, or keys of a KerasHub backbone's `pyramid_outputs`.
        preprocessing: `"auto"`, `"caffe"`, `"tf"`, `"torch"`, None or a layer. `"auto"` leaves the pixels
            of an unknown model as they are.
        levels: Without `feature_layers`, how many of the last stages to read. A vision transformer has one.
        trainable: Whether gradients update the backbone. BatchNorm statistics never change.

    Returns:
        A model from RGB images in 0..255 to one `(B, h, w, D)` grid or a list of them, finest first.

    >>> [grid.shape for grid in build_extractor(backbone).outputs]
    [(None, 14, 14, 16), (None, 5, 5, 32)]
    """
    _check_global_settings()
    backbone = os.fspath(backbone) if isinstance(backbone, os.PathLike) else backbone
    levels = checks.count("levels", levels)
    shape = None if input_shape is None else _image_shape(input_shape)
    names = None if feature_layers is None else _layer_names(feature_layers)
    if isinstance(preprocessing, str):
        checks.one_of("preprocessing", preprocessing, ["auto", *MODES])
    elif not isinstance(preprocessing, keras.Layer | None):
        raise ValueError(
            "`preprocessing` must be a name, None or a Keras layer; a function could not be saved. "
            f"Received: preprocessing={preprocessing!r}"
        )

    model = load_backbone(backbone, shape, weights)
    # The model is traced at its own size, where even its classifier fits; only the part kept is resized.
    own_shape = _own_shape(model, shape or _DEFAULT_SHAPE)
    shape = shape or own_shape
    source = keras.Input(own_shape)
    steps, output, pyramid = _trace(model, source)
    family = applications.family_scaling(steps)

    if names is not None:
        targets = ends = [selection.named(steps, name) for name in names]
    else:
        ends = pyramid[-levels:] or selection.automatic(steps, output, levels, drop_top=family is not None)
        targets = selection.without_duplicate(steps, ends)
    if shape != own_shape and any(len(target.shape) == 3 for target in targets):
        raise ValueError(
            f"This transformer's position embeddings fix its input at {own_shape}: leave `input_shape` out. "
            f"Received: input_shape={shape}"
        )

    steps, own_first = graph.ancestors(steps, targets), None
    if preprocessing == "auto":
        preprocessing, own_first = _automatic_scaling(backbone, model, steps, source, family)
        own_first = own_first if own_first and min(map(steps.index, targets)) >= steps.index(own_first) else None
    if isinstance(preprocessing, str):
        preprocessing = PixelScaling(*MODES[preprocessing])

    images = pixels = keras.Input(shape, dtype="float32", name="images")
    replay, rest = graph.Replay(reserved_name=images.name), steps
    if own_first is not None:
        [pixels] = replay(steps, source, images, [own_first], copy=model is backbone)
        source, rest = own_first.output, steps[steps.index(own_first) + 1 :]
    if preprocessing is not None:
        start = keras.Input(pixels.shape[1:])
        scaling = graph.trace(preprocessing, start)
        [pixels] = replay(scaling, start, pixels, scaling[-1:], copy=True)
    grids = replay(rest, source, pixels, targets, copy=model is backbone)
    for index, tokens in enumerate(grids):
        if len(tokens.shape) == 3:
            sizes = (getattr(one, "patch_size", None) for one in (model, *(step.operation for step in steps)))
            size = selection.token_grid(tokens.shape[1], shape, next(filter(None, sizes), None), steps)
            grids[index] = _patches(tokens, size, replay)
    for grid in grids:
        if not all(grid.shape[1:]):
            raise ValueError(
                "Feature grids must have a known size of at least one cell: try a larger `input_shape`. "
                f"Received: input_shape={shape}, which gives a grid of shape {grid.shape}"
            )
    grids.sort(key=lambda grid: -grid.shape[1] * grid.shape[2])

    extractor = Extractor(images, grids if len(grids) > 1 else grids[0], name="extractor")
    extractor.layers_before_format_13 = tuple(step.name for step in ends) if targets != ends else ()
    # A partly frozen backbone stays so.
    if not trainable or not extractor.trainable_weights:
        set_trainable(extractor, bool(trainable))
    hub.freeze_unsaveable(extractor)
    return extractor


def _check_global_settings() -> None:
    if keras.config.image_data_format() != "channels_last":
        raise ValueError(
            "A CompNet takes channels-last images, and Keras is set to 'channels_first'. Call "
            "`keras.config.set_image_data_format('channels_last')`, or change it in ~/.keras/keras.json."
        )
    if short := {keras.config.floatx(), keras.config.dtype_policy().variable_dtype} & {"float16", "bfloat16"}:
        name = short.pop()
        raise ValueError(
            f"Keras is set to pure {name}, which is too coarse for the losses and the optimizer. Leave `floatx` at "
            f"float32, and call `keras.config.set_dtype_policy('mixed_{name}')`."
        )


def _automatic_scaling(
    backbone: Backbone, model: keras.Model, steps: list[graph.Step], source: Tensor, family: str | None
) -> tuple[str | PixelScaling | None, graph.Step | None]:
    """The scaling to add, and the model's own step that it must follow: augmentation expects 0..255."""
    last = probing.last_preprocessing(steps)
    if probing.scales_pixels(steps, source, last):
        return None, None
    if parts := hub.parts_of(model, steps):
        return hub.scaling(parts, str(backbone) if hub.is_preset(backbone) else None), last
    if family is None:
        probing.refuse_if_trained_on_scaled(steps, source)
    return family, last


def unwrapped(extractor: keras.Model) -> keras.Model:
    """The same layers outside any `Extractor`, of which each copy adds one."""
    while isinstance(extractor.layers[-1], Extractor):
        extractor = extractor.layers[-1]
    return keras.Model(extractor.inputs[0], extractor.outputs)


def in_float32(extractor: keras.Model) -> keras.Model:
    """`extractor`, or a copy of it if any layer, however deep, computes in 16 bits."""
    config, mixed = extractor.get_config(), {"mixed_float16", "mixed_bfloat16"}
    if not mixed & set(map(str, keras.tree.flatten(config))):
        return extractor
    copy = Extractor.from_config(keras.tree.map_structure(lambda one: "float32" if str(one) in mixed else one, config))
    copy.set_weights(extractor.get_weights())
    return copy


def copy_extractor(extractor: keras.Model) -> keras.Model:
    """The same function, with weights of its own."""
    source = keras.Input(extractor.inputs[0].shape[1:], dtype="float32")
    images = keras.Input(source.shape[1:], dtype="float32", name="images")
    steps = graph.trace(extractor, source)
    targets = [graph.alias("", grid) for grid in keras.tree.flatten(steps[-1].output)]
    grids = graph.Replay(reserved_name=images.name)(steps + targets, source, images, targets, copy=True)
    copy = Extractor(images, grids if len(grids) > 1 else grids[0], name="extractor")
    if not extractor.trainable:
        copy.trainable = False
    hub.freeze_unsaveable(copy)
    return copy


def _image_shape(shape: Sequence[int]) -> Shape:
    if not isinstance(shape, Sequence) or len(shape) != 3 or shape[2] != 3:
        raise ValueError(f"`input_shape` must be (height, width, 3), for RGB images. Received: input_shape={shape!r}")
    return checks.count("input_shape[0]", shape[0]), checks.count("input_shape[1]", shape[1]), 3


def _layer_names(value: str | Sequence[str]) -> list[str]:
    names: list = list(value) if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise ValueError(
            f"`feature_layers` must be a layer's name or a list of distinct names. Received: feature_layers={value!r}"
        )
    return names


def load_backbone(backbone: Backbone, shape: Shape | None, weights: str | None) -> keras.Model:
    if hub.is_preset(backbone):
        return hub.load(str(backbone), shape, weights)
    model = applications.constructor(backbone) if isinstance(backbone, str) else backbone
    if callable(model) and not isinstance(model, keras.Layer):
        model = model(include_top=False, weights=weights, input_shape=shape or _DEFAULT_SHAPE)
    if not isinstance(model, keras.Model):
        raise ValueError(
            "`backbone` must be a Keras Applications name or constructor, a KerasHub preset or a `keras.Model`. "
            f"Received: backbone={backbone!r}"
        )
    return model


def _own_shape(model: keras.Model, otherwise: tuple) -> tuple:
    shapes = [tuple(tensor.shape) for tensor in getattr(model, "inputs", None) or []] or [(None, *otherwise)]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][3] not in (3, None):
        raise ValueError(
            "The backbone must take one batch of channels-last RGB images, (batch, height, width, 3). "
            f"Received: a model with input shapes {shapes}"
        )
    return tuple(own or other for own, other in zip(shapes[0][1:], otherwise, strict=True))


def _trace(model: keras.Model, source: Tensor) -> tuple[list[graph.Step], graph.Step, list[graph.Step]]:
    """All steps, the model's last output, and the grids that the model itself offers as features."""
    pyramid = dict(getattr(model, "pyramid_outputs", {}))
    if pyramid and not graph.can_be_split(model):
        pyramid = {}
    if pyramid:
        model = keras.Model(model.inputs[0], [*pyramid.values(), *model.outputs])
    steps = graph.trace(model, source)
    last = steps.pop() if steps[-1].operation is None else None
    tensors = keras.tree.flatten(last.args if last else steps[-1].output)
    labels = [*pyramid, *[""] * (len(tensors) - len(pyramid))]
    outputs = [graph.alias(label, tensor) for label, tensor in zip(labels, tensors, strict=True)]
    offered = outputs[: len(pyramid) or None] if len(outputs) > 1 else []
    grids = sorted((step for step in offered if len(step.shape) == 4), key=lambda step: -(step.shape[1] or 0))
    return steps + outputs, outputs[-1], grids


def _patches(tokens: Tensor, size: Shape, replay: graph.Replay) -> Tensor:
    extra = tokens.shape[1] - size[0] * size[1]
    for layer in (keras.layers.Cropping1D((extra, 0)), keras.layers.Reshape((*size, tokens.shape[2]))):
        tokens = replay.call(layer, (tokens,), {}, copy=False)
    return tokens
