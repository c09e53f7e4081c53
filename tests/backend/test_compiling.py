"""What is compiled is compiled once, follows the weights, and gives what the plain functions give."""

import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from conftest import draw_stripes, values

from keras_compnet import CompositionalHead
from keras_compnet._backend import compiling, fusing
from keras_compnet.losses import ClassLoss

IMAGES, _ = draw_stripes(12)
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


@pytest.mark.every_backend
@pytest.mark.traced
def test_a_program_takes_any_batch_and_reads_the_weights_of_the_moment():
    layer = keras.layers.Dense(1, kernel_initializer="ones")
    layer.build((None, 2))
    program = compiling.program_of(layer, lambda dense, x, times: times * dense(x))
    for count, weight, times in ((5, 1, 1), (7, 1, 2), (5, 3, 1)):
        layer.kernel.assign(np.full((2, 1), weight, "float32"))
        x = np.arange(2.0 * count).reshape(count, 2)
        np.testing.assert_allclose(values(program(x, times))[:, 0], weight * times * x.sum(axis=1))


@pytest.mark.slow
@pytest.mark.skipif(not ON_TENSORFLOW, reason="JAX compiles for each of a few sizes, and PyTorch not at all")
@pytest.mark.traced
def test_nothing_is_traced_again_for_another_number_of_boxes_or_crops(fresh_model, monkeypatch):
    frame, boxes = np.hstack(IMAGES), np.array([[20 * at, 0, 20 * at + 32, 32 - at % 2] for at in range(11)])
    whole = fresh_model.explain_boxes(frame, boxes)
    fresh_model.explain(IMAGES)
    monkeypatch.setattr(compiling, "_on_tensorflow", None)
    for count in (1, 2, 5):
        assert len(fresh_model.explain(IMAGES[:count]).labels) == count
        found = fresh_model.explain_boxes(frame, boxes[:count])
    np.testing.assert_allclose(found.probabilities[:3], whole.probabilities[:3], atol=1e-4)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="the other backends have their own compilers")
@pytest.mark.traced
def test_a_fused_update_is_the_plain_one(monkeypatch):
    features, labels = np.random.default_rng(0).random((4, 3, 3, 8), "float32"), np.arange(4) % 2

    def trained(large):
        monkeypatch.setattr(fusing, "_MIN_ENTRIES", large)
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3, 3, 8)), CompositionalHead(2, 5, 2)])
        model.compile(keras.optimizers.SGD(5.0, momentum=0.9), ClassLoss(temperature=2), jit_compile=False)
        return [model.train_on_batch(features, labels) for _ in range(4)], model.get_weights()

    import tensorflow as tf

    scopes, scope = [], tf.xla.experimental.jit_scope
    monkeypatch.setattr(tf.xla.experimental, "jit_scope", lambda: scopes.append(None) or scope())
    losses, weights = trained(10**9)
    assert not scopes
    fused_losses, fused_weights = trained(1)
    assert scopes
    np.testing.assert_allclose(fused_losses, losses, rtol=1e-4)
    for found, expected in zip(fused_weights, weights, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch keeps none")
def test_only_the_latest_programs_are_kept(monkeypatch):
    monkeypatch.setattr(compiling, "_MAX_PROGRAMS", 2)
    traced = []
    double = compiling.compiled()(lambda x: traced.append(x.shape[0]) or 2 * x)
    for size in (1, 2, 1, 3, 1, 2):
        double(np.ones(size))
    assert traced == [1, 2, 3, 2]


@pytest.mark.traced
@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch runs the function as it is")
def test_threads_that_begin_together_build_one_graph():
    traces = []

    def slow(x):
        traces.append(time.sleep(0.05))
        return x + 1

    program = compiling.Compiled(slow)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(program, np.ones((4, 2))))
    assert len(traces) == 1 and [values(one).tolist() for one in results] == [[2, 2]] * 4


@pytest.mark.every_backend
def test_arguments_that_differ_only_in_their_keys_or_types_get_their_own_graphs():
    program = compiling.Compiled(lambda parts, flag: parts.get("a", 0.0) - parts.get("b", 0.0) + (flag is True))
    found = [values(program({key: np.ones(1)}, flag))[0] for key, flag in (("a", True), ("b", True), ("a", 1))]
    assert found == [2, 0, 1]
