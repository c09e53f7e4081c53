"""KerasHub presets and backbones. keras_hub is optional, so it is imported only to load a preset."""

import itertools
import json
import re
from pathlib import Path

import keras
import numpy as np

from keras_compnet.backbones.graph import Step
from keras_compnet.backbones.scaling import MODES, PixelScaling, is_learnt

# By the start of the class's name, which the layers of a backbone that was cut have too.
_SCALING_BY_CLASS = {"ResNet": "torch", "DINOV2": "torch", "DINOV3": "torch", "ViTBackbone": "tf", "ViTPatch": "tf"}


def is_preset(name: object) -> bool:
    """A URI, a preset's folder, or a built-in name such as 'dinov2_small'. 'mobilenet_v2' is a misspelt application."""
    if not isinstance(name, str):
        return False
    if "://" in name or Path(name, "config.json").is_file():
        return True
    misspelt = name.replace("_", "") in map(str.lower, dir(keras.applications))
    return bool(re.fullmatch(r"[a-z0-9.]+_[\w.]+", name)) and not misspelt and not name.endswith((".keras", ".h5"))


def _hub_classes(layer: object) -> list[type]:
    return [cls for cls in type(layer).__mro__ if cls.__module__.startswith("keras_hub.")]


def parts_of(model: keras.Model, steps: list[Step]) -> list[type]:
    """The KerasHub classes that pixels go into: a backbone at any depth, or the first layer of one that was cut."""

    def holders(layer: keras.Layer) -> list[keras.Layer]:
        inner = [one for child in getattr(layer, "layers", ()) for one in holders(child)]
        return [layer, *inner] if inner or layer is first else []

    first = next((step.operation for step in steps if is_learnt(step.operation)), None)
    return [cls for layer in holders(model) or [model] for cls in _hub_classes(layer)]


def load(preset: str, shape: tuple | None, weights: str | None) -> keras.Model:
    if weights not in ("imagenet", None):
        raise ValueError(
            "With a preset, `weights` must be 'imagenet' (the preset's own) or None (random). "
            f"Received: weights={weights!r}"
        )
    try:
        import keras_hub
    except ImportError as error:
        raise ImportError(
            f"KerasHub presets need the `hub` extra; in a clone, pip install '.[hub]'. Received: backbone={preset!r}"
        ) from error
    # DINO presets interpolate their position embeddings while loading, and would default to 518 pixels.
    options = {"image_shape": shape or (224, 224, 3)} if re.search(r"dino_?v[23]", preset.lower()) else {}
    return keras_hub.models.Backbone.from_preset(preset, load_weights=weights is not None, **options)


def _published_scaling(preset: str) -> PixelScaling | None:
    import keras_hub

    try:
        converter = keras_hub.layers.ImageConverter.from_preset(preset)
    except (ValueError, FileNotFoundError):
        converter = None
    if converter is not None:
        scale = np.broadcast_to(1.0 if converter.scale is None else converter.scale, 3)
        offset = np.broadcast_to(0.0 if converter.offset is None else converter.offset, 3)
        return PixelScaling((-offset / scale).tolist(), (1 / scale).tolist())
    if not preset.startswith("hf://"):
        return None

    # keras_hub does not read the scaling of most Transformers checkpoints.
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(preset.removeprefix("hf://"), "preprocessor_config.json")
    except huggingface_hub.errors.EntryNotFoundError:
        return None
    config = json.loads(Path(path).read_bytes())
    if not config.get("do_normalize", True) or "image_mean" not in config:
        return None
    return PixelScaling([255 * v for v in config["image_mean"]], [255 * v for v in config["image_std"]])


def scaling(classes: list[type], preset: str | None) -> PixelScaling:
    published = _published_scaling(preset) if preset else None
    if published is not None:
        return published
    for cls, (start, mode) in itertools.product(classes, _SCALING_BY_CLASS.items()):
        if cls.__name__.startswith(start):
            return PixelScaling(*MODES[mode])
    raise ValueError(
        f"The input scaling of a {classes[0].__name__} is not known: pass the preset's name as `backbone`, or set "
        f"`preprocessing` to one of {list(MODES)}, a layer or None. Received: preprocessing='auto'"
    )


def freeze_unsaveable(model: keras.Model) -> None:
    """DINOv2 saves only its original position embeddings, so changes to the resized ones would be lost."""
    for layer in model.layers:
        if type(layer).__name__ == "DINOV2Embedding":
            layer.trainable = False
