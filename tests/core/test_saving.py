import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from conftest import make_backbone, make_model, run_python

from keras_compnet import CompNet, CompositionalMixture, OccluderModel, OcclusionReasoning, VMFKernel
from keras_compnet.initialization import adapt_layers
from keras_compnet.losses import ClassLoss
from keras_compnet.regularizers import VMFRegularizer, WeightDecay

RELOAD = """
    import sys, keras, numpy as np, keras_compnet
    from conftest import draw_stripes

    images, labels = draw_stripes()
    for path in sys.argv[1:]:
        model = keras.saving.load_model(path, safe_mode=True)
        before = model.predict_on_batch(images.astype("float32"))
        model.fit(images.astype("float32"), labels, shuffle=False, verbose=0)
        after = model.predict_on_batch(images.astype("float32"))
        np.savez(path + ".npz", before=before, after=after, names=getattr(model, "class_names", []))
"""


def hand_stacked(drawn):
    backbone, images = make_backbone(), keras.Input((32, 32, 3))
    densities = VMFKernel(16, similarity_regularizer=VMFRegularizer())(WeightDecay(backbone)(images))
    model = keras.Model(images, OcclusionReasoning()([CompositionalMixture(3)(densities), OccluderModel()(densities)]))
    adapt_layers(model, *drawn, backbone=backbone, verbose=0)
    model.compile("adam", ClassLoss(temperature=2))
    return model


def test_models_load_in_a_new_process_and_go_on_training(drawn, tmp_path):
    images, labels = drawn[0].astype("float32"), drawn[1]
    names = ["vélo", "<b>", "=1"]
    models = [make_model(class_names=names, trainable_backbone=True, temperature=0.2), hand_stacked(drawn)]
    models[0].compile(keras.optimizers.Adam(3e-3))
    paths = [tmp_path / f"{index}.keras" for index in range(2)]
    for model, path in zip(models, paths, strict=True):
        model.fit(images, labels, verbose=0)
        model.save(path)
    run_python(RELOAD, *paths)
    for model, path in zip(models, paths, strict=True):
        found = np.load(f"{path}.npz")
        np.testing.assert_allclose(found["before"], model.predict_on_batch(images), atol=1e-5)
        model.fit(images, labels, shuffle=False, verbose=0)
        np.testing.assert_allclose(found["after"], model.predict_on_batch(images), atol=1e-4)
        assert np.abs(found["after"] - found["before"]).max() > 5e-4
    assert np.load(f"{paths[0]}.npz")["names"].tolist() == names


def test_an_unadapted_model_stays_so(tmp_path):
    make_model().save(tmp_path / "model.keras")
    assert not keras.saving.load_model(tmp_path / "model.keras").adapted


def test_a_newer_format_is_refused(adapted_model):
    with pytest.raises(ValueError, match="Upgrade keras_compnet"):
        CompNet.from_config(adapted_model.get_config() | {"format_version": 2})


def test_format_1_keeps_its_layout(tmp_path):
    """Released files have these names. A change here needs a new format version and a migration."""
    make_model(feature_layers="coarse", kernels_per_class=4).save(tmp_path / "model.keras")
    shapes = {}
    with zipfile.ZipFile(tmp_path / "model.keras") as archive, h5py.File(archive.open("model.weights.h5")) as weights:
        saved = json.loads(archive.read("config.json"))
        weights["head"].visititems(
            lambda name, item: shapes.update({name: item.shape} if hasattr(item, "shape") else {})
        )
    assert saved["registered_name"] == "keras_compnet>CompNet" and saved["config"]["format_version"] == 1
    assert saved["config"]["extractor"]["registered_name"] == "keras_compnet>Extractor"
    assert set(saved["config"]["settings"]) >= set(
        "num_kernels num_mixtures num_occluders kernels_per_class concentration trainable_concentration prior "
        "temperature smoothing occluder_choice whiten class_kernels weight_by_norm calibrate_map keep_aspect "
        "weight_decay vmf_weight mixture_weight backbone_rate".split()
    )
    assert shapes == {
        "whitenings/whitening/vars/0": (24,),
        "whitenings/whitening/vars/1": (24, 24),
        "parts/part_model/kernels/vars/0": (24, 32),
        "parts/part_model/kernels/vars/1": (1,),
        "parts/part_model/mixtures/vars/0": (4, 4, 3, 2, 4),
        "parts/part_model/mixtures/vars/1": (3, 4),
        "parts/part_model/occluders/vars/0": (1, 32),
        "reasoning/vars/0": (),
        "occlusion_map/vars/0": (2, 8),
        "occlusion_map/vars/1": (2,),
        "novelty/vars/0": (),
        "novelty/vars/1": (),
        **{f"vars/{index}": () for index in range(3)},
    }
    head = make_model().head
    scalars = [weight.name for weight in head.weights[:3] + head.novelty.weights]
    assert scalars == ["temperature", "smoothing", "adapted", "allowance", "threshold"]
