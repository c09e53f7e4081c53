"""Keras Applications: constructors by name, and the scaling that each family wants."""

from collections.abc import Callable

import keras

from keras_compnet._core import checks
from keras_compnet.backbones.graph import Step

# Families are told by their layers' names, which survive renaming, nesting and saving. The first match counts.
_FAMILIES = [
    (("conv1_pad", "conv2_block1_0_conv", "conv2_block1_0_bn"), "caffe"),  # ResNet
    (("conv1_pad", "conv2_block1_preact_bn"), "tf"),  # ResNetV2
    (("conv1_conv", "stack0_block0_1_conv"), "torch"),  # what is left of KerasHub's ResNet when it is cut
    (("conv2_block1_0_relu", "conv2_block1_concat"), "torch"),  # DenseNet
    (("block1_conv1", "block3_conv3", "block4_conv3"), "caffe"),  # VGG
    (("block1_conv1_act", "block2_sepconv1"), "tf"),  # Xception
    (("mixed0", "mixed1"), "tf"),  # InceptionV3
    (("mixed_5b", "block35_1_mixed"), "tf"),  # InceptionResNetV2
    (("stem_bn1", "reduction_concat_stem_1"), "tf"),  # NASNet
    (("conv_dw_1", "conv_pw_1_relu"), "tf"),  # MobileNet
    (("expanded_conv_depthwise", "expanded_conv_project"), "tf"),  # MobileNetV2 and V3
    (("stem_activation", "block1a_project_conv"), "tf"),  # EfficientNet and V2
    (("stage_0_block_0_depthwise_conv", "stage_0_block_0_gelu"), "torch"),  # ConvNeXt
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


def family_scaling(model: keras.Model, steps: list[Step]) -> str | None:
    """The scaling that the family's first convolution expects; None for a model of no known family."""
    names = {step.name for step in steps}
    # ConvNeXt puts the model's name before each layer's.
    names |= {name[name.index("stage_0") :] for name in names if "stage_0" in name}
    if model.name.startswith("efficientnetv2-b"):
        return "torch"
    return next((mode for markers, mode in _FAMILIES if names.issuperset(markers)), None)
