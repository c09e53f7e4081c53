import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import applications, layers, ops

from keras_compnet import build_compnet
from keras_compnet.backbones import build_extractor, hub
from keras_compnet.backbones.scaling import describe_scaling

pytestmark = pytest.mark.tensorflow


def pixels(height=32, width=32, count=2):
    return np.random.default_rng(0).uniform(0, 255, (count, height, width, 3)).astype("float32")


def grids(model, images, **kwargs):
    return [ops.convert_to_numpy(grid) for grid in keras.tree.flatten(model(images, **kwargs))]


def shapes(extractor):
    return [tuple(grid.shape[1:]) for grid in extractor.outputs]


def assert_same(actual, expected):
    # Features of an untrained network can be tiny, so the tolerance follows their scale.
    for got, wanted in zip(actual, expected, strict=True):
        scale = np.abs(wanted).max()
        assert 0 < scale < np.inf
        np.testing.assert_allclose(got / scale, wanted / scale, atol=2e-4)


def read(model, names, images):
    return grids(keras.Model(model.inputs[0], [model.get_layer(name).output for name in names]), images)


def small(shape=(32, 32, 3), top=(), name=None):
    stack = [
        layers.Conv2D(4, 3, 2, "same", name="stem"),
        layers.Conv2D(5, 3, 2, "same", name="fine"),
        layers.BatchNormalization(name="norm"),
        layers.Dropout(0.5, name="drop"),
        layers.Conv2D(6, 3, 2, "same", name="coarse"),
    ]
    return keras.Sequential([keras.Input(shape), *stack, *top], name=name)


def classifier():
    return small(top=[layers.Flatten(name="flat"), layers.Dense(2, name="logits")])


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.fine = layers.Conv2D(4, 4, 4, name="fine")
        self.coarse = layers.Conv2D(6, 2, 2, name="coarse")

    def call(self, images):
        return self.coarse(ops.relu(self.fine(images)))


class WithOwnWeight(Subclassed):
    def build(self, input_shape):
        self.gain = self.add_weight(shape=(), initializer="random_normal")

    def call(self, images):
        return super().call(images) * self.gain


# Constructor, module of its `preprocess_input`, image size, and the layers at strides 16 and 32.
FAMILIES = [
    ("ConvNeXtTiny", "convnext", 32, None),
    ("DenseNet121", "densenet", 32, ["pool4_conv", "relu"]),
    ("EfficientNetB0", "efficientnet", 32, ["block6a_expand_activation", "top_activation"]),
    ("EfficientNetV2B0", "efficientnet_v2", 32, ["block6a_expand_activation", "top_activation"]),
    ("InceptionResNetV2", "inception_resnet_v2", 75, ["block17_20_ac", "conv_7b_ac"]),
    ("InceptionV3", "inception_v3", 75, ["mixed7", "mixed10"]),
    ("MobileNet", "mobilenet", 32, ["conv_pw_11_relu", "conv_pw_13_relu"]),
    ("MobileNetV2", "mobilenet_v2", 32, ["block_13_expand_relu", "out_relu"]),
    ("MobileNetV3Small", "mobilenet_v3", 32, None),
    ("NASNetMobile", "nasnet", 32, None),
    ("ResNet50", "resnet", 32, ["conv4_block6_out", "conv5_block3_out"]),
    ("ResNet50V2", "resnet_v2", 32, ["conv4_block5_out", "post_relu"]),
    ("VGG16", "vgg16", 32, ["block4_pool", "block5_pool"]),
    ("Xception", "xception", 71, None),
]
QUICK = {"ResNet50", "MobileNet"}


@pytest.mark.parametrize(
    ("name", "module", "size", "expected"),
    [pytest.param(*row, id=row[0], marks=[] if row[0] in QUICK else [pytest.mark.slow]) for row in FAMILIES],
)
@pytest.mark.slow_variants
def test_family_matches_its_own_preprocessing_and_trains(name, module, size, expected):
    backbone = getattr(applications, name)(weights=None, include_top=False, input_shape=(size, size, 3))
    model = build_compnet(backbone, num_classes=2, num_kernels=4, num_mixtures=1, num_occluders=1)
    extractor, images = model.extractor, pixels(size, size, 4)
    found = extractor.output_names
    assert found == (expected or [found[0], backbone.layers[-1].name])
    assert [height for height, _, _ in shapes(extractor)] == {32: [2, 1], 71: [5, 3], 75: [3, 1]}[size]
    scaled = getattr(applications, module).preprocess_input(images.copy())
    # ConvNeXt's finer grid lies inside a nested model, where Keras cannot read it.
    first = int(module == "convnext")
    assert_same(grids(extractor, images)[first:], read(backbone, found[first:], scaled))

    labels = np.array([0, 1, 0, 1])
    model.adapt(images, labels, occluder_images=images[:, ::-1], verbose=0)
    model.compile(run_eagerly=True)
    assert np.isfinite(model.train_on_batch(images, labels, return_dict=True)["loss"])


# A constructor, a layer at the end of its first stage, and the scaling that it was trained with.
STEMS = [
    ("VGG16", "block3_pool", "caffe"),
    ("VGG19", "block1_pool", "caffe"),
    ("MobileNet", "conv_dw_1_relu", "tf"),
    ("MobileNetV2", "Conv1_relu", "tf"),
    ("MobileNetV3Small", "expanded_conv_depthwise_bn", "tf"),
    ("ResNet50", "pool1_pool", "caffe"),
    ("ResNet50V2", "pool1_pool", "tf"),
    ("DenseNet121", "pool1", "torch"),
    ("Xception", "block1_conv2_act", "tf"),
    ("InceptionV3", "mixed0", "tf"),
    ("InceptionResNetV2", "mixed_5b", "tf"),
    ("NASNetMobile", "stem_bn1", "tf"),
    ("EfficientNetV2B0", "block1a_project_activation", "torch"),
    ("EfficientNetV2B3", "block1a_project_activation", "torch"),
    ("EfficientNetV2S", "block1a_add", "tf"),
    ("ConvNeXtTiny", "convnext_tiny_stage_0_block_0_depthwise_conv", "torch"),
]


@pytest.mark.parametrize(
    ("name", "layer", "mode"),
    [pytest.param(*row, id=row[0], marks=[pytest.mark.slow] * (at > 3)) for at, row in enumerate(STEMS)],
)
def test_a_family_is_known_however_early_it_is_cut(name, layer, mode):
    bare = {"include_preprocessing": False} if name.startswith(("MobileNetV3", "Efficient", "ConvNeXt")) else {}
    whole = getattr(applications, name)(weights=None, include_top=False, input_shape=(75, 75, 3), **bare)
    cut = keras.Model(whole.input, whole.get_layer(layer).output)
    assert describe_scaling(build_extractor(cut, levels=1)).startswith(repr(mode))


@pytest.mark.parametrize("backbone", ["mobilenet", applications.MobileNet])
def test_application_by_name_or_constructor(backbone):
    extractor = build_extractor(backbone, weights=None, input_shape=(64, 96, 3))
    assert shapes(extractor) == [(4, 6, 512), (2, 3, 1024)]
    assert extractor.layers[1].mean == (127.5,) * 3
    assert not extractor.trainable_weights


@pytest.fixture(scope="module")
def mobilenet():
    return applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=3, name="renamed")


def test_application_with_its_top_is_recognised_cut_and_resized(mobilenet):
    wanted = read(mobilenet, ["conv_pw_11_relu", "conv_pw_13_relu"], pixels() / 127.5 - 1)
    assert_same(grids(build_extractor(mobilenet), pixels()), wanted)
    assert shapes(build_extractor(mobilenet, input_shape=(64, 96, 3), levels=1)) == [(2, 3, 256)]


AHEAD = {
    "flip": lambda: [layers.RandomFlip()],
    "augmentation": lambda: [layers.RandAugment(), layers.GaussianNoise(1), layers.CenterCrop(32, 32)],
    "contrast": lambda: [layers.AutoContrast()],
    "scaling": lambda: [layers.GaussianNoise(1), layers.Rescaling(1 / 127.5, -1)],
    "untrained": lambda: [layers.BatchNormalization()],
    "mean": lambda: [layers.Normalization(mean=[120, 110, 100], variance=[1, 1, 1]), layers.RandomFlip()],
}


@pytest.mark.parametrize("ahead", AHEAD)
def test_nested_application_is_scaled_once_and_after_its_augmentation(mobilenet, ahead):
    first = keras.Sequential([keras.Input((32, 32, 3)), *AHEAD[ahead]()])
    model = keras.Sequential([keras.Input((32, 32, 3)), *first.layers, mobilenet])
    [seen] = grids(first, pixels() / 2, training=False)
    wanted = read(
        mobilenet, ["conv_pw_13_relu"], seen if ahead in ("scaling", "untrained", "mean") else seen / 127.5 - 1
    )
    assert_same(grids(build_extractor(model, levels=1), pixels() / 2), wanted)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_unknown_backbone_that_learnt_on_scaled_pixels_is_refused():
    def trained_on(images):
        stem = [layers.Conv2D(8, 3), layers.BatchNormalization(momentum=0.0), layers.ReLU()]
        model = keras.Sequential([keras.Input((32, 32, 3)), *stem])
        model(images, training=True)
        return model

    build_extractor(trained_on(pixels() / 3))
    build_extractor(trained_on(pixels() / 255), preprocessing=None)
    with pytest.raises(ValueError, match="trained on scaled pixels.*`preprocessing`"):
        build_extractor(trained_on(pixels() / 255))


def test_presets_are_told_from_misspelt_applications():
    assert all(map(hub.is_preset, ["dinov2_small", "resnet_18_imagenet", "hf://a/b"]))
    with pytest.raises(ValueError, match="Did you mean 'MobileNetV2'"):
        build_extractor("mobilenet_v2")


@pytest.mark.parametrize("mode", ["caffe", "tf", "torch", None, "auto"])
def test_preprocessing_modes(mode):
    model, images = small(), pixels()
    if mode not in (None, "auto"):
        images = applications.imagenet_utils.preprocess_input(images, mode=mode)
    assert_same(grids(build_extractor(model, preprocessing=mode, levels=1), pixels()), grids(model, images))


def test_adapted_preprocessing_layer():
    model, scaling = small(), layers.Normalization()
    scaling.adapt(pixels())
    extractor = build_extractor(model, preprocessing=scaling, levels=1)
    assert_same(grids(extractor, pixels()), grids(model, scaling(pixels())))


def test_unknown_size_takes_input_shape():
    model = small((None, None, 3))
    assert shapes(build_extractor(model)) == [(56, 56, 5), (28, 28, 6)]
    assert shapes(build_extractor(model, input_shape=(16, 40, 3), levels=9)) == [(8, 20, 4), (4, 10, 5), (2, 5, 6)]


def test_named_layers_come_finest_first_and_the_rest_is_dropped():
    model = classifier()
    extractor = build_extractor(model, feature_layers=["fine", "stem"])
    assert [layer.name for layer in extractor.layers] == ["images", "stem", "fine"]
    assert_same(grids(extractor, pixels()), read(model, ["stem", "fine"], pixels()))


def test_nested_models_with_the_same_layer_names():
    left, right, images = small(name="left"), small(name="right"), keras.Input((32, 32, 3))
    inner = keras.Model(right.inputs[0], right.outputs[0], name="right")
    model = keras.Model(images, layers.Add()([left(images), inner(images)]))
    assert_same(grids(build_extractor(model, levels=1), pixels()), grids(model, pixels()))
    assert_same(grids(build_extractor(model, feature_layers="right/fine"), pixels()), read(right, ["fine"], pixels()))
    with pytest.raises(ValueError, match="unique name.*left/fine"):
        build_extractor(model, feature_layers="fine")


def test_shared_layer_stays_shared_and_lambda_is_kept():
    images, shared = keras.Input((32, 32, 3)), layers.Conv2D(3, 2, 2)
    model = keras.Model(images, shared(layers.Lambda(lambda x: x * 2)(shared(images))))
    extractor = build_extractor(model, levels=1)
    assert len(extractor.weights) == 2
    assert_same(grids(extractor, pixels()), grids(model, pixels()))


@pytest.mark.parametrize(("cls", "expected"), [(Subclassed, [(8, 8, 4), (4, 4, 6)]), (WithOwnWeight, [(4, 4, 6)])])
def test_subclassed_model(cls, expected):
    model = cls()
    extractor = build_extractor(model, input_shape=(32, 32, 3))
    assert shapes(extractor) == expected
    assert_same(grids(extractor, pixels())[-1:], grids(model, pixels()))


def test_model_with_several_outputs_gives_those():
    model = small()
    model = keras.Model(model.inputs[0], {"a": model.outputs[0], "b": model.get_layer("stem").output})
    assert shapes(build_extractor(model)) == [(16, 16, 4), (4, 4, 6)]


def test_tokens_become_a_grid_without_the_leading_ones():
    stack = [layers.Conv2D(4, 8, 8, name="patches"), layers.Reshape((8, 4)), layers.ZeroPadding1D((3, 0))]
    model, images = keras.Sequential([keras.Input((16, 32, 3)), *stack]), pixels(16, 32)
    assert_same(grids(build_extractor(model), images), read(model, ["patches"], images))
    with pytest.raises(ValueError, match="leave `input_shape` out"):
        build_extractor(model, input_shape=(32, 32, 3))


def test_training_changes_neither_statistics_nor_the_users_model():
    model = small()
    before = model.get_weights()
    assert not build_extractor(model).trainable_weights
    extractor = build_extractor(model, levels=1, trainable=True)
    assert_same(grids(extractor, pixels(), training=True), grids(model, pixels()))
    extractor.compile("adam", "mse")
    extractor.train_on_batch(pixels(), np.zeros((2, 4, 4, 6)))
    for variable, old, original in zip(extractor.weights, before, model.get_weights(), strict=True):
        assert np.array_equal(ops.convert_to_numpy(variable), old) == variable.name.startswith("moving")
        np.testing.assert_array_equal(original, old)
    assert all(layer.trainable for layer in model.layers)


def test_only_the_extractor_runs_as_in_inference():
    extractor, after = build_extractor(small(), levels=1, trainable=True), layers.BatchNormalization()
    keras.Sequential([keras.Input((32, 32, 3)), extractor, after])(pixels(), training=True)
    assert not ops.any(extractor.get_layer("norm").moving_mean)
    assert ops.any(after.moving_mean)


def test_trainable_keeps_a_partial_freeze_and_lifts_a_whole_one():
    model = small()
    model.get_layer("stem").trainable = False
    assert len(build_extractor(model, trainable=True).trainable_weights) == 6
    model.trainable = False
    assert len(build_extractor(model, trainable=True).trainable_weights) == 8


def test_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = small()
        extractor = build_extractor(model, preprocessing="torch", levels=1)
    finally:
        keras.config.set_dtype_policy("float32")
    assert extractor.layers[1].compute_dtype == "float32"
    [grid] = grids(extractor, pixels())
    assert grid.dtype == "float16"
    scaled = applications.imagenet_utils.preprocess_input(pixels(), mode="torch")
    np.testing.assert_allclose(grid, grids(model, scaled)[0], atol=0.02)


@pytest.mark.slow
def test_loads_in_a_new_process_in_safe_mode(tmp_path):
    extractor = build_extractor(small(), preprocessing="caffe", trainable=True)
    extractor.save(tmp_path / "model.keras")
    np.save(tmp_path / "images.npy", pixels())
    script = (
        "import sys, keras, numpy as np, keras_compnet\n"
        "model = keras.saving.load_model(sys.argv[1] + '/model.keras', safe_mode=True)\n"
        "grids = model(np.load(sys.argv[1] + '/images.npy'), training=True)\n"
        "np.savez(sys.argv[1] + '/grids.npz', *map(keras.ops.convert_to_numpy, grids))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_same(list(np.load(tmp_path / "grids.npz").values()), grids(extractor, pixels()))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: "ResNet5O", {}, "Did you mean 'ResNet50'"),
        (lambda: 3, {}, "`backbone` must be"),
        (lambda: layers.Dense(2), {}, "`backbone` must be"),
        (lambda: "hf://timm/resnet18.a1_in1k", {"weights": "file.h5"}, "With a preset"),
        (classifier, {}, r"not a pooled vector.*feature_layers=\['drop', 'coarse'\]"),
        (lambda: small(top=[layers.GlobalMaxPooling2D(keepdims=True)]), {}, "not a pooled vector"),
        (classifier, {"feature_layers": "logits"}, "before the pooling"),
        (small, {"feature_layers": "corse"}, "Did you mean 'coarse'"),
        (small, {"feature_layers": []}, "distinct names"),
        (small, {"feature_layers": ["fine", "fine"]}, "distinct names"),
        (small, {"input_shape": (32, 32, 1)}, "RGB"),
        (small, {"input_shape": (None, 32, 3)}, r"input_shape\[0\]"),
        (lambda: small((32, 32, 1)), {}, "channels-last RGB"),
        (lambda: small(top=[layers.Reshape((32, 3))]), {}, "grid of patches"),
        (small, {"preprocessing": "cafe"}, "Did you mean 'caffe'"),
        (small, {"preprocessing": applications.resnet.preprocess_input}, "could not be saved"),
        (small, {"levels": 0}, "`levels`"),
    ],
)
def test_errors(make, options, message):
    with pytest.raises(ValueError, match=message):
        build_extractor(make(), **options)


def test_preset_without_keras_hub(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(ImportError, match=r"`hub` extra"):
        build_extractor("resnet_18_imagenet")
