"""A model saved on one backend, opened on another."""

import importlib.util

import keras
import numpy as np
import pytest
from conftest import run_python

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
