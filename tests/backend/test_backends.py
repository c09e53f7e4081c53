"""A model saved on one backend, opened on another."""

import importlib.util
from pathlib import Path

import keras
import numpy as np
import pytest
import runtimes
from conftest import run_python, values

from keras_compnet._backend import devices

PREDICT = """
import sys, keras, numpy as np, keras_compnet
model = keras.saving.load_model(sys.argv[1] + "/model.keras")
found = model.explain(np.load(sys.argv[1] + "/images.npy"))
model.save(sys.argv[1] + "/back.keras")
np.savez(sys.argv[1] + "/found.npz", backend=keras.backend.backend(), **vars(found))
"""


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="starts from TensorFlow")
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_backend_predicts_the_same_and_saves_it_back(fresh_model, drawn, tmp_path, backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    images = drawn[0][:6].copy()
    images[:, :16] = 255
    fresh_model.compile()
    fresh_model.train_on_batch(*drawn)
    fresh_model.save(tmp_path / "model.keras")
    np.save(tmp_path / "images.npy", images)
    run_python(PREDICT, tmp_path, KERAS_BACKEND=backend)
    found = np.load(tmp_path / "found.npz")
    assert found["backend"] == backend != keras.backend.backend()
    reopened = keras.saving.load_model(tmp_path / "back.keras")
    assert type(reopened.optimizer) is keras.optimizers.Adam and int(reopened.optimizer.iterations) == 1
    back = reopened.explain(images)
    for name, expected in vars(fresh_model.explain(images)).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-3, err_msg=name)
        np.testing.assert_allclose(getattr(back, name), expected, atol=1e-6, err_msg=name)


EXPORT = """
import sys, warnings, keras, keras_compnet
model = keras.saving.load_model(sys.argv[1])
warnings.simplefilter("error", UserWarning)
model.export(sys.argv[2], occlusion_map=True, unknown_score=True, known_masks=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="starts from TensorFlow")
@pytest.mark.parametrize("name", ["format_4/pixel_maps.keras", "format_1/sparse.keras"])
def test_onnx_from_pytorch_gives_the_answers_of_tensorflow_at_any_batch_size(name, tmp_path):
    pytest.importorskip("torch")
    path = Path(__file__).parents[1] / "golden" / name
    run_python(EXPORT, path, tmp_path / "model.onnx", KERAS_BACKEND="torch")
    images = np.load(f"{path}.npz")["x"].astype("float32")
    hidden = np.zeros(images.shape[:3], "float32")
    hidden[::2, :10] = 1
    expected = keras.saving.load_model(path).explain(images, hidden=hidden)
    for count in (1, 6):
        found = runtimes.onnx(tmp_path / "model.onnx", images[:count], hidden=hidden[:count])
        assert list(found)[:3] == ["probabilities", "occlusion", "unknown_score"]
        for output, answer in found.items():
            np.testing.assert_allclose(answer, getattr(expected, output)[:count], atol=3e-3, err_msg=output)


@pytest.mark.every_backend
@pytest.mark.parametrize(("chosen", "computed"), [([], []), ([7], [3]), ([0, 4, 16], [3]), ([1, 2, 3, 9], [17])])
def test_a_function_runs_on_few_rows_if_few_need_it(chosen, computed):
    rows, sizes = keras.ops.array(np.arange(34).reshape(17, 2), "float32"), []
    flags = np.isin(np.arange(17), chosen)

    def negated(part):
        sizes.append(len(part))
        return [-part]

    [found] = devices.only_for(keras.ops.array(flags), negated, [rows], [rows + 100])
    np.testing.assert_array_equal(values(found), np.where(flags[:, None], -values(rows), values(rows) + 100))
    # JAX traces both branches.
    assert sizes == computed or keras.backend.backend() == "jax"
