import numpy as np
import pytest
import reference
from conftest import values
from keras import ops
from scipy import special, stats

from keras_compnet._core import math

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize("dimension", [2, 3, 15, 16, 17, 64, 512, 2048])
def test_log_normalizer_matches_the_bessel_series(dimension):
    concentrations = np.array([1e-3, 0.5, 5, 30, 120, 500, 2000])
    found = values(math.log_normalizer(concentrations.astype("float32"), dimension))
    np.testing.assert_allclose(found, reference.log_normalizer(concentrations, dimension), rtol=2e-6, atol=2e-5)


@pytest.mark.parametrize(("dimension", "concentration"), [(2, 1.0), (3, 30.0), (64, 30.0), (256, 20.0), (512, 500.0)])
def test_log_normalizer_matches_scipy(dimension, concentration):
    pole = np.eye(dimension)[0]
    expected = concentration - stats.vonmises_fisher(pole, concentration).logpdf(pole)
    found = values(math.log_normalizer(np.float32([concentration]), dimension))
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-5)


def test_scaled_densities_restore_their_logarithms():
    logs = np.random.default_rng(0).normal(900, 10, (4, 7)).astype("float32")
    scaled, shift = map(values, math.scaled_densities(ops.convert_to_tensor(logs)))
    np.testing.assert_allclose(np.log(scaled.sum(axis=1)) + shift[:, 0], special.logsumexp(logs, axis=1), rtol=1e-6)


@pytest.mark.parametrize("matrix", [math.interpolation_matrix, math.area_matrix])
def test_resampling_keeps_constants_and_is_the_identity_at_equal_sizes(matrix):
    for source, target in np.random.default_rng(0).integers(1, 40, (50, 2)):
        np.testing.assert_allclose(matrix(source, target).sum(axis=1), 1, rtol=1e-5)
        np.testing.assert_allclose(matrix(source, source), np.eye(source), atol=1e-6)


def test_area_resampling_averages_blocks():
    maps = np.random.default_rng(0).random((2, 6, 8), "float32")
    found = values(math.resample(maps, math.area_matrix(6, 2), math.area_matrix(8, 4)))
    np.testing.assert_allclose(found, maps.reshape(2, 2, 3, 4, 2).mean(axis=(2, 4)), rtol=1e-5)
