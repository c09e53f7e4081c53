import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from conftest import make_model

from keras_compnet.cli.main import main


def saved_model(path, images, **more):
    loaded = tf.saved_model.load(str(path))
    return loaded.serve([images, *more.values()] if more else images)


def onnx(path, images, **more):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    outputs = session.run(None, {"images": images, **more})
    return dict(zip([output.name for output in session.get_outputs()], outputs, strict=True))


def litert(path, images, **more):
    runner = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path)).get_signature_runner()
    return runner(images=images, **more)


def class_names(path, form):
    if form == "onnx":
        return (
            pytest.importorskip("onnxruntime").InferenceSession(path).get_modelmeta().custom_metadata_map["class_names"]
        )
    return (zipfile.Path(path) if form == "litert" else path / "assets.extra").joinpath("class_names.json").read_text()


FORMATS = {
    "tf_saved_model": ("model", saved_model, "tensorflow"),
    "onnx": ("model.onnx", onnx, "tf2onnx"),
    "litert": ("model.tflite", litert, "ai_edge_litert"),
}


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


@pytest.mark.parametrize("form", [pytest.param(form, marks=[pytest.mark.slow] * (form != "onnx")) for form in FORMATS])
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
