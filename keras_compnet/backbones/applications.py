"""Keras Applications: constructors by name, and the scaling that each family wants."""

from collections.abc import Callable

import keras

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet.backbones.graph import Step

# Families are told by the names and kernel shapes of their first layers, which survive renaming, nesting, saving and
# cutting. The first match counts.
_FAMILIES: list[tuple[tuple, str]] = [
    (("conv1_conv", "conv1_relu", "pool1"), "torch"),  # DenseNet
    (("conv1_pad", "conv1_conv/bias", "conv1_bn"), "caffe"),  # ResNet
    (("conv1_pad", "conv1_conv/bias", "pool1_pad"), "tf"),  # ResNetV2
    (("conv1_conv", "pool1_pad", "pool1_pool"), "torch"),  # what is left of KerasHub's ResNet when it is cut
    (("block1_conv1_bn", "block1_conv1_act"), "tf"),  # Xception
    (("block1_conv1", "block1_conv2", (3, 3, 3, 64), (3, 3, 64, 64)), "vgg"),
    (((3, 3, 3, 32), (3, 3, 32, 32), (3, 3, 32, 64), (1, 1, 64, 80)), "tf"),  # InceptionV3 and InceptionResNetV2
    (("stem_conv1", "stem_bn1"), "tf"),  # NASNet
    (("conv1_relu", "conv_dw_1"), "tf"),  # MobileNet
    (("Conv1", "bn_Conv1"), "tf"),  # MobileNetV2
    (("conv_bn", "expanded_conv_depthwise"), "tf"),  # MobileNetV3
    (("stem_activation", "block1a_project_conv", (3, 3, 32, 16)), "torch"),  # EfficientNetV2B0 to B2
    (("stem_activation", "block1a_project_conv", (3, 3, 40, 16)), "torch"),  # EfficientNetV2B3
    (("stem_activation", "block1a_project_conv"), "tf"),  # the other EfficientNets
    (("stage_0_block_0_depthwise_conv",), "torch"),  # ConvNeXt
]


def constructor(name: str) -> Callable[..., keras.Model]:
    names = [known for known in dir(keras.applications) if known[0].isupper()]
    for known in names:
        if known.lower() == name.lower():
            return getattr(keras.applications, known)
    raise ValueError(
        "`backbone` must be a Keras Applications name, a KerasHub preset such as 'hf://timm/resnet18.a1_in1k', "
        f"or a `keras.Model`. {checks.suggestion(name, names)}Received: backbone={name!r}"
    )


def _vgg_scaling(steps: list[Step]) -> str:
    """Keras's VGG and timm's have the same layers. A good third of timm's first biases are well below zero."""
    first = next(step.operation for step in steps if step.name == "block1_conv1")
    bias = getattr(first, "bias", None)
    return "torch" if bias is not None and (to_numpy(bias) < -0.1).mean() > 0.25 else "caffe"


def family_scaling(steps: list[Step]) -> str | None:
    """The scaling that the family's first convolution expects; None for a model of no known family."""
    names = {step.name for step in steps}
    # ConvNeXt puts the model's name before each layer's.
    found: set = names | {name[name.index("stage_0") :] for name in names if "stage_0" in name}
    for step in steps:
        if isinstance(step.operation, keras.layers.Conv2D):
            found |= {tuple(step.operation.kernel.shape), f"{step.name}/bias" if step.operation.use_bias else ""}
    mode = next((mode for markers, mode in _FAMILIES if found.issuperset(markers)), None)
    return _vgg_scaling(steps) if mode == "vgg" else mode
