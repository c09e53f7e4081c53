"""Compositional CNNs for Keras 3: classifiers that survive occlusion and show where it is.

The examples in this package's docstrings go on from this one. Those that read files expect its images as
`photos/CLASS/NUMBER.png`, and drawn frames with their COCO file as `frames/images/` and `frames/instances.json`.

>>> import keras, keras_compnet, numpy as np
>>> from keras_compnet.synthetic.objects import draw_objects
>>> images, labels = draw_objects(48, size=32, num_classes=3)
>>> convolutions = [keras.layers.Conv2D(width, 5, strides=2, activation="relu") for width in (16, 32)]
>>> backbone = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Rescaling(1 / 127.5, -1), *convolutions])
>>> model = keras_compnet.build_compnet(backbone, class_names=["boat", "bus", "car"], num_kernels=32)
>>> model.adapt(images, labels, verbose=0)
>>> report = keras_compnet.evaluation.evaluate(model, images, labels, kinds=["white", "fence"], copies=1, verbose=0)
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

# These register the classes of saved models, so they cannot wait.
from keras_compnet import initialization, layers, losses, occlusion, regularizers
from keras_compnet.backbones.caching import FeatureCache
from keras_compnet.cli.version import __version__
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.layers import (
    CompositionalHead,
    CompositionalMixture,
    OccluderModel,
    OcclusionReasoning,
    VMFKernel,
)
from keras_compnet.models import CompNet, build_compnet
from keras_compnet.structures.explanations import Explanation, FrameExplanation

if TYPE_CHECKING:
    from keras_compnet import callbacks, data, evaluation, plots, tuning  # noqa: F401

__all__ = [
    "CompNet",
    "CompNetHead",
    "CompositionalHead",
    "CompositionalMixture",
    "Explanation",
    "FeatureCache",
    "FrameExplanation",
    "OccluderModel",
    "OcclusionReasoning",
    "VMFKernel",
    "__version__",
    "build_compnet",
    "data",
    "evaluation",
    "initialization",
    "layers",
    "losses",
    "occlusion",
    "regularizers",
]


def __getattr__(name: str) -> ModuleType:
    if name not in ("callbacks", "data", "evaluation", "plots", "tuning"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
