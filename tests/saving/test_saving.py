import keras
import numpy as np
import pytest
from conftest import make_backbone, make_model, run_python

from keras_compnet import CompositionalMixture, OccluderModel, OcclusionReasoning, VMFKernel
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
        model.fit(images.astype("float32"), labels, epochs=4, shuffle=False, verbose=0)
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


@pytest.mark.slow
@pytest.mark.every_backend
@pytest.mark.traced  # As the new process is, since other rounding can change the clusters of the recalibration.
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
        # Enough steps to move the answers well past the tolerance, although the backbone starts slowly.
        model.fit(images, labels, epochs=4, shuffle=False, verbose=0)
        np.testing.assert_allclose(found["after"], model.predict_on_batch(images), atol=1e-4)
        assert np.abs(found["after"] - found["before"]).max() > 5e-4
    assert np.load(f"{paths[0]}.npz")["names"].tolist() == names


def test_an_unadapted_model_stays_so(tmp_path):
    make_model().save(tmp_path / "model.keras")
    assert not keras.saving.load_model(tmp_path / "model.keras").adapted
