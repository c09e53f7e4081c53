import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.applications.imagenet_utils import preprocess_input
from test_backbones import assert_same, grids, pixels, shapes

from keras_compnet import build_compnet
from keras_compnet.backbones import build_extractor
from keras_compnet.backbones.scaling import MODES, PixelScaling
from keras_compnet.data import find_images, load_images
from keras_compnet.tuning import CompNetHyperModel

pytestmark = pytest.mark.tensorflow

keras_hub = pytest.importorskip("keras_hub")

PRESET = "hf://timm/resnet18.a1_in1k"


def vit():
    return keras_hub.models.ViTBackbone((16, 32, 3), 8, num_layers=1, num_heads=2, hidden_dim=8, mlp_dim=8)


def dino():
    options = {"num_register_tokens": 2, "image_shape": (32, 32, 3), "position_embedding_shape": (64, 64)}
    return keras_hub.models.DINOV2Backbone(8, num_layers=1, hidden_dim=8, num_heads=2, intermediate_dim=8, **options)


def resnet():
    return keras_hub.models.ResNetBackbone([64], [7], [64, 5, 6, 7], [1] * 4, [1, 2, 2, 2], "basic_block")


def test_vit_tokens_become_a_grid():
    model, images = vit(), pixels(16, 32)
    [tokens] = grids(model, preprocess_input(images.copy(), mode="tf"))
    assert_same(grids(build_extractor(model), images), [tokens[:, 1:].reshape(2, 2, 4, 8)])
    with pytest.raises(ValueError, match="position embeddings"):
        build_extractor(model, input_shape=(32, 32, 3))


def test_dino_loses_class_and_register_tokens():
    model = dino()
    [tokens] = grids(model, {"images": preprocess_input(pixels(), mode="torch")})
    assert_same(grids(build_extractor(model), pixels()), [tokens[:, 3:].reshape(2, 4, 4, 8)])
    assert shapes(build_extractor(model, feature_layers=["stem", "stage1"])) == [(4, 4, 8)] * 2


def test_resnet_gives_its_pyramid():
    model, images = resnet(), pixels(32, 64)
    pyramid = keras.Model(model.input, [model.pyramid_outputs[key] for key in ("P4", "P5")])
    wanted = grids(pyramid, preprocess_input(images.copy(), mode="torch"))
    assert_same(grids(build_extractor(model, input_shape=(32, 64, 3)), images), wanted)
    assert shapes(build_extractor(model, levels=1)) == [(7, 7, 7)]
    assert shapes(build_extractor(model, feature_layers="P3")) == [(28, 28, 5)]


def test_a_backbone_keeps_its_scaling_when_it_is_wrapped_cut_or_in_a_folder(tmp_path):
    model, images = resnet(), pixels(32, 32)
    cut = keras.Model(model.input, model.pyramid_outputs["P5"])
    wanted = grids(cut, preprocess_input(images.copy(), mode="torch"))
    wrapped = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.GaussianNoise(1), model])
    scaled = keras.Sequential([keras.Input((32, 32, 3)), PixelScaling(*MODES["torch"]), model])
    model.save_to_preset(tmp_path)
    for backbone in (cut, wrapped, scaled, tmp_path):
        assert_same(grids(build_extractor(backbone, input_shape=(32, 32, 3), levels=1), images), wanted)
    tuned = CompNetHyperModel(str(tmp_path), num_classes=2, input_shape=(32, 32, 3))
    assert tuned._fixed["preprocessing"].mean == tuple(MODES["torch"][0])
    transformer = dino()
    shorter = keras.Model(transformer.inputs, transformer.pyramid_outputs["stage1"])
    assert build_extractor(shorter).layers[1].mean == tuple(MODES["torch"][0])


def test_unknown_scaling_is_refused():
    model = keras_hub.models.VGGBackbone([1, 1], [4, 4], image_shape=(32, 32, 3))
    with pytest.raises(ValueError, match="scaling of a VGGBackbone is not known"):
        build_extractor(model)
    assert shapes(build_extractor(model, preprocessing=None)) == [(16, 16, 4), (8, 8, 4)]


@pytest.mark.slow
def test_preset_and_tuned_transformers_load_in_a_new_process(tmp_path):
    extractors = {"preset": build_extractor(PRESET, input_shape=(32, 64, 3))}
    assert shapes(extractors["preset"]) == [(2, 4, 256), (1, 2, 512)]
    np.testing.assert_allclose(extractors["preset"].layers[1].mean, [123.675, 116.28, 103.53])
    for make in (vit, dino):
        extractor = extractors[make.__name__] = build_extractor(make(), trainable=True)
        for variable in extractor.trainable_weights:
            variable.assign(variable - 0.1 * keras.random.uniform(variable.shape, seed=0))
    images = {name: pixels(*extractor.input_shape[1:3]) for name, extractor in extractors.items()}
    wanted = {name: grids(extractor, images[name]) for name, extractor in extractors.items()}
    np.savez(tmp_path / "images.npz", **images)
    for name, extractor in extractors.items():
        extractor.save(tmp_path / f"{name}.keras")
    script = (
        "import sys, keras, numpy as np, keras_compnet\n"
        "for name, images in np.load(sys.argv[1] + '/images.npz').items():\n"
        "    model = keras.saving.load_model(f'{sys.argv[1]}/{name}.keras', safe_mode=True)\n"
        "    grids = map(keras.ops.convert_to_numpy, keras.tree.flatten(model(images)))\n"
        "    np.savez(f'{sys.argv[1]}/{name}.npz', *grids)\n"
        "    print(len(model.trainable_weights))"
    )
    run = subprocess.run([sys.executable, "-c", script, tmp_path], check=True, stdout=subprocess.PIPE, text=True)
    assert run.stdout.split()[-3:] == [str(len(extractor.trainable_weights)) for extractor in extractors.values()]
    for name in extractors:
        assert_same(list(np.load(tmp_path / f"{name}.npz").values()), wanted[name])


@pytest.mark.skipif("COMPNET_PHOTOS" not in os.environ, reason="COMPNET_PHOTOS is not set")
def test_short_fit_on_photos():
    names = ["bicycle", "bus", "car"]

    def photos(split, count):
        folder = Path(os.environ["COMPNET_PHOTOS"], "vehicles", split)
        paths = [path for name in names for path in find_images([folder / name])[:count]]
        return load_images(paths, (128, 128)), np.repeat(range(len(names)), count)

    model = build_compnet(PRESET, class_names=names, input_shape=(128, 128, 3), num_kernels=64, find_fences=False)
    model.compile()
    history = model.fit(*photos("train", 12), epochs=1, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    images, labels = photos("test", 8)
    assert np.mean(model.predict(images, verbose=0).argmax(-1) == labels) >= 0.7


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}, lambda x: (x / 255 - [0.1, 0.2, 0.3]) / 0.5),
        ({"image_mean": 1, "image_std": 2, "rescale_factor": 0.1}, lambda x: (x / 10 - 1) / 2),
        ({"image_mean": 100, "image_std": 50, "do_rescale": False}, lambda x: (x - 100) / 50),
        ({"image_mean": 0.5, "image_std": 0.5, "do_normalize": False}, lambda x: x / 255),
    ],
)
def test_a_folders_preprocessor_config_is_read(tmp_path, config, wanted):
    vit().save_to_preset(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert_same(grids(build_extractor(tmp_path).layers[1], pixels(16, 32)), [wanted(pixels(16, 32))])


def test_a_folder_is_known_by_its_config_and_not_by_its_name(tmp_path):
    dino().save_to_preset(tmp_path / "mine")
    assert shapes(build_extractor(tmp_path / "mine", input_shape=(48, 48, 3))) == [(6, 6, 8)]
    vit().save_to_preset(tmp_path / "beats_dinov2")
    assert shapes(build_extractor(tmp_path / "beats_dinov2")) == [(2, 4, 8)]


@pytest.mark.parametrize("architecture", ["convnext_tiny", "resnet10t", "vgg16_bn"])
def test_an_unsupported_timm_model_gets_the_list_of_supported_ones(tmp_path, architecture):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": architecture}))
    with pytest.raises(ValueError, match=f"timm's '{architecture}'. The supported families are resnet .*vgg"):
        build_extractor(tmp_path)


@pytest.mark.slow
def test_timms_vgg_keeps_its_scaling_when_it_is_cut():
    whole = keras_hub.models.Backbone.from_preset("hf://timm/vgg16.tv_in1k")
    cut = keras.Model(whole.input, whole.get_layer("block3_pool").output)
    assert build_extractor(cut).layers[1].mean == tuple(MODES["torch"][0])
