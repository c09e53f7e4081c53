import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import draw_stripes, like, make_backbone, make_model
from runtimes import FORMATS, class_names

from keras_compnet.cli.main import main
from keras_compnet.fences.finder import SEGMENTER
from keras_compnet.inference import exporting

pytestmark = pytest.mark.tensorflow


@pytest.fixture(scope="module")
def models(drawn, adapted_model):
    other = make_model(recipe="paper", kernels_per_class=8, temperature=0.1)
    other.adapt(*drawn, verbose=0)
    return {True: adapted_model, False: other}


@pytest.mark.parametrize("occlusion_map", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("form", [pytest.param(form, marks=[pytest.mark.slow] * (form != "onnx")) for form in FORMATS])
def test_an_exported_model_agrees_with_keras_at_two_batch_sizes(models, drawn, tmp_path, form, occlusion_map):
    name, run, needed = FORMATS[form]
    pytest.importorskip(needed)
    model = models[occlusion_map]
    model.export(str(tmp_path / name), format=form, occlusion_map=occlusion_map, verbose=False)
    assert json.loads(class_names(tmp_path / name, form)) == model.class_names
    for count in (1, 5):
        images = drawn[0][:count].astype("float32")
        images[:, :16] = 255
        found, expected = run(tmp_path / name, images), model.explain(images)
        if occlusion_map:
            np.testing.assert_allclose(found["occlusion"], expected.occlusion, atol=1e-3)
            found = found["probabilities"]
        [probabilities] = tf.nest.flatten(found)
        np.testing.assert_allclose(np.log(probabilities), np.log(expected.probabilities), atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_the_command_exports_known_masks_and_the_unknown_score(fresh_model, drawn, tmp_path, form):
    name, run, needed = FORMATS[form]
    pytest.importorskip(needed)
    fresh_model.calibrate_rejection(drawn[0])
    fresh_model.save(tmp_path / "model.keras")
    options = "--out", str(tmp_path / name), "--known-masks", "--unknown-score"
    assert main(["export", str(tmp_path / "model.keras"), *options]) == 0
    images, hidden = drawn[0][:3].astype("float32"), np.zeros((3, 32, 32), "float32")
    images[1:, :12], hidden[1, :12], hidden[2, :30] = 255, 1, 1
    found, expected = run(tmp_path / name, images, hidden=hidden), fresh_model.explain(images, hidden=hidden)
    assert set(found) == {"probabilities", "unknown_score", "rejected"} and len(set(expected.rejected)) == 2
    for output, values in found.items():
        np.testing.assert_allclose(values, getattr(expected, output), atol=1e-3)


@pytest.mark.parametrize("opset", [exporting.OLDEST_OPSET, None])
@pytest.mark.slow
def test_the_suffix_chooses_onnx_and_the_probabilities_come_first(tmp_path, opset):
    onnx = pytest.importorskip("onnx")
    drawn, model = draw_stripes(24, size=(64, 64)), make_model(backbone=make_backbone((64, 64)))
    path, images = tmp_path / "model.onnx", drawn[0][:3].astype("float32")
    model.adapt(*drawn, verbose=0)
    model.calibrate_rejection(drawn[0])
    model.fence_finder.learnt.assign(float(SEGMENTER))
    model.map_refiner.learnt.assign(1.0)
    model.export(path, occlusion_map=True, unknown_score=True, opset_version=opset, verbose=False)
    onnx.checker.check_model(path, full_check=True)
    found = FORMATS["onnx"][1](path, images)
    assert list(found) == ["probabilities", "occlusion", "unknown_score", "rejected"]
    for name, values in found.items():
        np.testing.assert_allclose(values, getattr(model.explain(images), name), atol=1e-3)


@pytest.mark.parametrize("form", ["litert", "onnx"])
@pytest.mark.slow
def test_a_mixed_precision_model_runs_in_float32(adapted_model, drawn, tmp_path, form):
    name, run, needed = FORMATS[form]
    pytest.importorskip(needed)
    keras.config.set_dtype_policy("mixed_float16")
    try:
        like(adapted_model).export(tmp_path / name, verbose=False)
        assert keras.config.dtype_policy().name == "mixed_float16"
    finally:
        keras.config.set_dtype_policy("float32")
    images = drawn[0][:3].astype("float32")
    [found] = run(tmp_path / name, images).values()
    np.testing.assert_allclose(np.log(found), np.log(adapted_model.predict_on_batch(images)), atol=5e-3)
