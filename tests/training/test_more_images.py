"""A second `fit`, and `add_images`."""

import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_model, parameters

from keras_compnet.synthetic.objects import draw_objects

IMAGES, LABELS = draw_objects(240, size=32, num_classes=3)
# Each class in a second look, which the first does not prepare for: that of the next class, upside down and inverted.
STRIPES, KINDS = draw_stripes()
OTHER_LOOK = 255 - draw_stripes(seed=1)[0][:, ::-1], (KINDS + 1) % 3


def accuracy(model, images, labels):
    return np.mean(model.predict(images, verbose=0).argmax(axis=1) == labels)


def counts(model):
    return list(model.adaptation.images_per_class.values())


@pytest.mark.slow
def test_a_second_fit_on_far_more_images_is_as_good_as_a_new_model(tmp_path):
    first, new, test = make_model(), make_model(), draw_objects(150, size=32, num_classes=3, seed=1)
    first.compile(), new.compile()
    first.fit(IMAGES[:6], LABELS[:6], verbose=0)
    first.save(tmp_path / "model.keras")
    second = keras.saving.load_model(tmp_path / "model.keras")
    for model in (second, new):
        model.fit(IMAGES[6:], LABELS[6:], verbose=0)
    assert accuracy(second, *test) >= accuracy(new, *test) - 0.02 > accuracy(first, *test) + 0.1


@pytest.mark.every_backend
def test_new_images_join_the_old_ones(fresh_model):
    assert accuracy(fresh_model, *OTHER_LOOK) < 0.7
    fresh_model.add_images(*OTHER_LOOK, verbose=0)
    assert accuracy(fresh_model, *OTHER_LOOK) > 0.9 and accuracy(fresh_model, STRIPES, KINDS) > 0.9
    assert counts(fresh_model) == [32] * 3


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kernels_per_class": 16}, {"recipe": "paper"}], ids=str)
def test_one_class_gets_images_by_name_and_the_others_keep_their_coefficients(options):
    model, images = make_model(**options), OTHER_LOOK[0][OTHER_LOOK[1] == 1]
    model.adapt(STRIPES, KINDS, verbose=0)
    before = parameters(model.heads[0])[2]
    assert model.add_images(images, ["b"] * 16, verbose=0) is model
    change = np.abs(parameters(model.heads[0])[2] - before).max(axis=(0, 1, 3, 4))
    assert change[1] > 0.01 and change[[0, 2]].max() < 1e-6
    assert accuracy(model, images, 1) > 0.9 and accuracy(model, STRIPES, KINDS) > 0.9
    assert counts(model) == [16, 32, 16]


@pytest.mark.slow
def test_frozen_layers_stay_as_they_are(fresh_model):
    fresh_model.heads[0].kernels.trainable = False
    before = parameters(fresh_model.heads[0])[0]
    fresh_model.compile()
    fresh_model.fit(*draw_stripes(192), verbose=0)
    np.testing.assert_array_equal(parameters(fresh_model.heads[0])[0], before)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "adapt", "learnt"), [(192, True, 64), (189, True, 16), (192, False, 16)])
def test_only_four_times_the_images_start_afresh_and_rejection_stays(fresh_model, count, adapt, learnt):
    fresh_model.calibrate_rejection(draw_stripes(seed=1)[0])
    fresh_model.compile()
    fresh_model.fit(*draw_stripes(count), adapt=adapt, verbose=0)
    assert counts(fresh_model) == [learnt] * 3
    assert fresh_model.explain(draw_stripes(seed=2)[0]).rejected.mean() < 0.2
    assert fresh_model.explain(IMAGES[:8]).rejected.all()


@pytest.mark.slow
def test_add_images_keeps_the_rejection_threshold_and_adapt_reports_its_loss(fresh_model):
    fresh_model.calibrate_rejection(STRIPES)
    before = fresh_model.rejection_threshold
    assert fresh_model.add_images(STRIPES[:3], KINDS[:3], verbose=0).rejection_threshold == before
    with pytest.warns(UserWarning, match="call `calibrate_rejection` again"):
        fresh_model.adapt(*OTHER_LOOK, verbose=0)


def test_bad_images_change_nothing(fresh_model):
    before = fresh_model.get_weights()
    for labels, message in ((["a", "z"], "must be one of"), ([0, 3], "out of range"), ([0, -1], "out of range")):
        with pytest.raises(ValueError, match=message):
            fresh_model.add_images(STRIPES[:2], labels, verbose=0)
    np.testing.assert_equal(fresh_model.get_weights(), before)


@pytest.mark.slow
def test_an_interrupted_fit_that_starts_afresh_leaves_the_model_as_it_was(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model = make_model()
    model.compile()
    model.fit(IMAGES[:6], LABELS[:6], verbose=0)
    before = model.get_weights(), [keras.ops.convert_to_numpy(one) for one in model.optimizer.variables]
    monkeypatch.setattr("keras_compnet.training.stages._learn_refiner", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(IMAGES[:48], LABELS[:48], verbose=0)
    np.testing.assert_equal(
        (model.get_weights(), list(map(keras.ops.convert_to_numpy, model.optimizer.variables))), before
    )
