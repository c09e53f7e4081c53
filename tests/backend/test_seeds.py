import keras
import numpy as np
import pytest
from conftest import make_model

from keras_compnet import CompNetHead, CompositionalHead
from keras_compnet.initialization import adapt_layers
from keras_compnet.occlusion import RandomOcclusion


def adapted(data, **options):
    model = make_model(recipe="paper", feature_layers="coarse", **options)
    model.adapt(*data, verbose=0)
    return model.heads[0].kernels.directions


def stacked(data, **options):
    head = CompositionalHead(3, 8)
    head.build((None, 4, 4, 3))
    adapt_layers(head, data[0][:, :4, :4], data[1], verbose=0, **options)
    return head.kernels.directions


def random_start(data):
    head = CompNetHead(3, num_kernels=8)
    head.build((None, 2, 2, 8))
    return head.parts[0].kernels.directions


def occluded(data, **options):
    return RandomOcclusion(1.0, **options)(data[0][:2])


def under(global_seed, make, data, **options):
    keras.utils.set_random_seed(global_seed)
    return keras.ops.convert_to_numpy(make(data, **options))


@pytest.mark.slow
@pytest.mark.parametrize("make", [adapted, stacked, random_start, occluded])
def test_the_global_seed_is_the_default(make, drawn):
    first, again, other = (under(seed, make, drawn) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    if make is not random_start:
        np.testing.assert_array_equal(under(2, make, drawn, seed=1), first)


def test_without_any_seed_runs_repeat():
    keras.utils.set_random_seed(5)
    keras.utils.clear_session()
    assert make_model().seed == 0


def test_a_model_builds_if_keras_moves_its_private_seed(monkeypatch):
    monkeypatch.delattr("keras.src.utils.rng_utils.get_random_seed")
    with pytest.warns(UserWarning, match="global seed"):
        assert make_model().seed == 0
