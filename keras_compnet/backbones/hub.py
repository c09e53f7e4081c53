"""KerasHub presets and backbones. keras_hub is optional, so it is imported only to load a preset."""

import itertools
import json
import re
from pathlib import Path

import keras
import numpy as np

from keras_compnet._core.types import Config
from keras_compnet.backbones.graph import Step
from keras_compnet.backbones.scaling import MODES, PixelScaling, is_learnt

# The keys are the starts of class names, which the layers of a backbone that was cut have too.
_SCALING_BY_CLASS = {"ResNet": "torch", "DINOV2": "torch", "DINOV3": "torch", "ViTBackbone": "tf", "ViTPatch": "tf"}
# These are the timm families that keras-hub 0.32 converts.
_TIMM_FAMILIES = (
    "resnet (18, 26, 34, 50, 101, 152), resnetv2 (50, 101, 152), vgg (11, 13, 16, 19), densenet (121, 169, 201), "
    "efficientnet, mobilenetv3 (small_050, small_100, large_100), mobilenetv5, cspresnet50, cspresnext50, "
    "cspdarknet53, darknet53 and hgnetv2"
)


def is_preset(name: object) -> bool:
    """Whether it is a URI, a preset's folder or a name like 'dinov2_small'. 'mobilenet_v2' misspells an application."""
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
    config = _json_of(preset, "config.json")
    # KerasHub's own presets have no file at hand, and names that say what they are.
    kind = config.get("model_type") or config.get("class_name") or config.get("architecture") or preset
    # DINO presets interpolate their position embeddings while loading, and would default to 518 pixels.
    options = {"image_shape": shape or (224, 224, 3)} if re.search(r"dino_?v[23]", kind.lower()) else {}
    try:
        return keras_hub.models.Backbone.from_preset(preset, load_weights=weights is not None, **options)
    except (ValueError, KeyError) as error:
        # Only timm's configs have this key, and each converter names the architecture that it refuses.
        if "architecture" not in config or kind not in str(error):
            raise
        raise ValueError(
            f"KerasHub cannot read timm's {kind!r}. The supported families are {_TIMM_FAMILIES}. Keras Applications "
            f"has others, such as 'ConvNeXtTiny'. Received: backbone={preset!r}"
        ) from error


def _json_of(preset: str, name: str) -> Config:
    """A JSON file from a folder or a Hugging Face repository, or an empty dict if there is none."""
    path = Path(preset, name)
    if preset.startswith("hf://"):
        import huggingface_hub

        try:
            path = Path(huggingface_hub.hf_hub_download(preset.removeprefix("hf://"), name))
        except huggingface_hub.errors.EntryNotFoundError:
            return {}
    return json.loads(path.read_bytes()) if path.is_file() else {}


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

    # keras_hub does not read the scaling of most Transformers checkpoints.
    config = _json_of(preset, "preprocessor_config.json")
    if not config.get("do_normalize", True):
        config |= {"image_mean": 0, "image_std": 1}
    if "image_mean" not in config:
        return None
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, deviation = (np.broadcast_to(config[name], 3) / factor for name in ("image_mean", "image_std"))
    return PixelScaling(mean.tolist(), deviation.tolist())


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
