"""A model saved on one backend, opened on another."""

import os
import subprocess
from pathlib import Path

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
# backend=python pairs, since one environment need not hold all three.
OTHERS = [pair.split("=", 1) for pair in os.environ.get("COMPNET_OTHER_BACKENDS", "").split()]


@pytest.mark.parametrize(("backend", "python"), OTHERS)
def test_another_backend_predicts_the_same_and_saves_it_back(fresh_model, drawn, tmp_path, backend, python):
    images = drawn[0][:6].copy()
    images[:, :16] = 255
    fresh_model.compile()
    fresh_model.train_on_batch(*drawn)
    fresh_model.save(tmp_path / "model.keras")
    np.save(tmp_path / "images.npy", images)
    environment = os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([python, "-c", PREDICT, tmp_path], env=environment, check=True)
    found = np.load(tmp_path / "found.npz")
    assert found["backend"] == backend != keras.backend.backend()
    back = keras.saving.load_model(tmp_path / "back.keras").explain(images)
    for name, expected in vars(fresh_model.explain(images)).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-3, err_msg=name)
        np.testing.assert_allclose(getattr(back, name), expected, atol=1e-6, err_msg=name)


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="for the other backends")
def test_the_core_works_where_tensorflow_cannot_be_imported():
    code = """
        import sys
        sys.modules["tensorflow"] = None
        from conftest import draw_stripes, make_model
        model = make_model(recipe="paper")
        model.compile()
        model.fit(*draw_stripes(6), verbose=0)
        print(model.explain(draw_stripes(3)[0]).labels)
    """
    assert "[0 1 2]" in run_python(code)
