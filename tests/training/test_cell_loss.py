"""The term of fine-tuning that judges each cell by itself."""

import keras
import numpy as np
import pytest
from conftest import like, values
from scipy import special

from keras_compnet import OcclusionReasoning
from keras_compnet.training.cell_loss import cell_error


def error(*parts):
    return values(cell_error(*(None if x is None else keras.ops.convert_to_tensor(x, "float32") for x in parts)))


@pytest.mark.every_backend
@pytest.mark.parametrize("plain", [False, True])
def test_the_error_matches_its_equation(plain):
    rng = np.random.default_rng(0)
    odds, labels = rng.normal(0, 6, (3, 4, 5, 7)), np.array([2, 6, 0])
    covered = rng.choice([0, 0.05, 0.3, 0.7, 0.95, 1], (3, 4, 5))
    importance, known = (np.ones((3, 4, 5)), np.zeros((3, 4, 5))) if plain else rng.random((2, 3, 4, 5))
    expected = []
    for row, label in enumerate(labels):
        posterior = special.log_softmax(np.pad(odds[row], [(0, 0), (0, 0), (0, 1)]), axis=-1)
        hidden, visible = posterior[..., -1], special.logsumexp(posterior[..., :-1], axis=-1)
        weights = importance[row] * (1 - covered[row]) * (1 - known[row])
        of_map = (covered[row] * hidden + (1 - covered[row]) * visible) * (1 - known[row])
        of_map[np.isin(covered[row], [0.3, 0.7])] = 0
        expected.append(-np.average(posterior[..., label] - visible, weights=weights) - 2 / 3 * of_map.mean())
    found = error(np.eye(7)[labels], odds, None if plain else importance, covered, None if plain else known)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_wholly_hidden_image_costs_nothing_if_the_model_knows_it():
    ones = np.ones((1, 2, 2))
    assert error(np.eye(3)[:1], np.full((1, 2, 2, 3), -200.0), ones, ones) == pytest.approx([0], abs=1e-6)
    assert error(np.eye(3)[:1], np.full((1, 2, 2, 3), 200.0), ones, ones, ones) == pytest.approx([0], abs=1e-6)


def test_a_cell_has_positive_odds_where_it_would_give_evidence():
    rng, layer = np.random.default_rng(0), OcclusionReasoning(prior=0.8)
    objects, occluders = rng.normal(0, 3, (2, 3, 4, 5, 2)), rng.normal(0, 3, (2, 3, 4, 3))
    layer.build([objects.shape, occluders.shape])
    expected = (objects.max(axis=-1) + np.log(0.2)) - (occluders.max(axis=-1, keepdims=True) + np.log(0.8))
    found = layer.cell_odds(*(keras.ops.convert_to_tensor(x, "float32") for x in (objects, occluders)))
    np.testing.assert_allclose(values(found), expected, atol=1e-5)


@pytest.mark.slow
def test_the_term_takes_either_kind_of_label_and_moves_the_backbone_and_the_kernels(adapted_model, drawn):
    def step(labels, weight):
        model = like(adapted_model, trainable_backbone=True, cell_weight=weight)
        model.compile(keras.optimizers.SGD(0.1))
        loss = model.train_on_batch(drawn[0][:6], labels)[0]
        return loss, model.extractor.get_weights()[0], values(model.heads[0].kernels.directions)

    labels = drawn[1][:6]
    without, once, twice = step(labels, 0), step(labels, 3), step(np.eye(3)[labels], 6)
    assert once[0] > without[0] + 0.01 and twice[0] - once[0] == pytest.approx(once[0] - without[0], rel=1e-3)
    assert not np.array_equal(once[1], without[1]) and not np.array_equal(once[2], without[2])
