"""`CompNetHead` stacked by hand, and what its fit leaves on the model."""

import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_backbone, make_model, values

from keras_compnet import CompNetHead
from keras_compnet.initialization import adapt_layers, driver


@pytest.fixture(scope="module")
def stacked(drawn):
    backbone = make_backbone()
    backbone = keras.Model(backbone.input, [backbone.get_layer(name).output for name in ("fine", "coarse")])
    head = CompNetHead(3, num_kernels=32, colour=True, return_maps=True)
    model = keras.Model(backbone.input, head(backbone.output, images=backbone.input))
    adapt_layers(model, *drawn, backbone=backbone, verbose=0)
    return model


def half_hidden():
    images = draw_stripes(6, seed=4)[0].astype("float32")
    images[:, :16] = 255
    return images


@pytest.mark.every_backend
def test_stacking_by_hand_gives_the_model_of_build_compnet(stacked, adapted_model):
    found, expected = stacked.predict_on_batch(half_hidden()), adapted_model.explain(half_hidden())
    np.testing.assert_allclose(np.log(found["probabilities"]), np.log(expected.probabilities), atol=1e-2)
    np.testing.assert_allclose(found["unknown_score"], expected.unknown_score, atol=1e-3)
    np.testing.assert_allclose(found["occlusion"].mean(axis=(1, 2)), expected.occlusion.mean(axis=(1, 2)), atol=1e-3)


def test_a_stacked_head_saves_whole(stacked, tmp_path):
    stacked.save(tmp_path / "stacked.keras")
    loaded = keras.saving.load_model(tmp_path / "stacked.keras")
    assert loaded.layers[-1].settings == stacked.layers[-1].settings
    np.testing.assert_equal(loaded.predict_on_batch(half_hidden()), stacked.predict_on_batch(half_hidden()))


def test_a_stacked_head_takes_a_known_mask(stacked):
    grids = [np.ones(grid.shape[1:], "float32")[None] for grid in stacked.layers[-1].input[:2]]
    found = stacked.layers[-1](grids, hidden=np.ones((1, 32, 32), "float32"), images=half_hidden()[:1])
    np.testing.assert_allclose(values(found["probabilities"]), 1 / 3, atol=1e-5)


def test_mistakes_in_stacking_are_named(stacked, drawn):
    with pytest.raises(ValueError, match="needs their `backbone`"):
        adapt_layers(stacked, *drawn)
    with pytest.raises(ValueError, match="finest grid first"):
        CompNetHead(3)([keras.Input((2, 2, 8)), keras.Input((4, 4, 8))])


def test_a_fit_that_fails_in_its_last_stage_changes_nothing(fresh_model, monkeypatch):
    before = fresh_model.get_weights()
    monkeypatch.setattr(driver, "Counts", None)
    with pytest.raises(AttributeError):
        fresh_model.adapt(*draw_stripes(12, seed=2), verbose=0)
    np.testing.assert_equal(fresh_model.get_weights(), before)


@pytest.mark.slow
def test_the_model_keeps_what_the_fit_chose_and_summary_prints_it(drawn, tmp_path):
    model, lines = make_model(concentration=11, prior=0.25, temperature=3, smoothing=0.5), []
    model.summary(print_fn=lambda text, **_: lines.append(text))
    assert model.adaptation is None and lines[-1] == "Not adapted yet."
    model.adapt(drawn[0][:-2], drawn[1][:-2], verbose=0)
    chosen = model.adaptation
    assert [*chosen.concentration, chosen.prior, chosen.temperature, chosen.smoothing] == pytest.approx(
        [11, 11, 0.25, 3, 0.5]
    )
    assert chosen.images_per_class == {"a": 16, "b": 15, "c": 15}
    assert 0.5 < chosen.held_out_occluded_accuracy <= chosen.held_out_accuracy
    model.summary(None, None, lambda text, **_: lines.append(text))
    assert "Prior: 0.25\nSmoothing: 0.5\nTemperature: 3\n" in lines[-1] and "'a' 16, 'b' 15, 'c' 15" in lines[-1]
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").adaptation == chosen


def test_held_out_accuracy_is_not_that_of_the_training_images(drawn):
    model, labels = make_model(), np.random.default_rng(0).permutation(drawn[1])
    noise = np.random.default_rng(0).integers(0, 256, drawn[0].shape)
    model.adapt(noise, labels, verbose=0)
    assert model.adaptation.held_out_accuracy < 0.7 and np.mean(model.explain(noise).labels == labels) > 0.9
    model.adapt(noise[:3], [0, 1, 2], verbose=0)
    assert model.adaptation.held_out_accuracy is None


def test_an_edited_model_keeps_the_counts_but_claims_no_accuracy(adapted_model):
    assert adapted_model.adaptation.held_out_accuracy == 1
    found = adapted_model.remove_classes("a").add_classes(draw_stripes(5, seed=3)[0], ["d"] * 5, verbose=0).adaptation
    assert found.images_per_class == {"b": 16, "c": 16, "d": 5} and found.held_out_accuracy is None
    assert found.temperature == adapted_model.adaptation.temperature
