import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import run_python

pytestmark = [pytest.mark.tensorflow, pytest.mark.slow]

SCRIPT = Path(__file__).parents[1].joinpath("distributed_run.py").read_text()


def train(backend, mode, out, *worker, side=32):
    run_python(SCRIPT, mode, out, *worker, KERAS_BACKEND=backend, SIDE=str(side))
    return dict(np.load(out))


def assert_like(found, expected):
    assert "must divide evenly among the 2 devices" in str(found["uneven"])
    assert found.keys() == expected.keys() > {"class_loss", "weight_loss", "vmf_loss", "mixture_loss", "trained_0"}
    for name in expected.keys() - {"uneven"}:
        # The calibration is refitted at the end, and its regression on nearly collinear features magnifies rounding.
        tolerance = {"trained": 1e-4, "state": 5e-3}.get(name.partition("_")[0], 1e-3)
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def test_mirrored_strategy_equals_one_device(tmp_path):
    found, expected = (train("tensorflow", mode, tmp_path / f"{mode}.npz") for mode in ("mirrored", "single"))
    assert_like(found, expected)


@pytest.mark.parametrize(("backend", "mode"), [("tensorflow", "mirrored"), ("jax", "devices")])
def test_the_finder_and_refiner_learn_and_run_on_two_devices(backend, mode, tmp_path):
    pytest.importorskip(backend)
    found = train(backend, mode, tmp_path / "large.npz", side=64)
    assert found["learnt"] == 2 and found["accuracy"][-1] > 0.6 and found["occlusion"].mean() < 0.5


def test_data_parallel_on_two_devices_and_two_processes_equals_one_device(tmp_path):
    pytest.importorskip("jax")
    expected = train("jax", "single", tmp_path / "single.npz")
    assert_like(train("jax", "devices", tmp_path / "devices.npz"), expected)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda index: train("jax", "process", tmp_path / f"{index}.npz", index, port), (0, 1))
    assert_like(first, expected)
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
