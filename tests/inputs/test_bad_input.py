import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_model

from keras_compnet import build_compnet

IMAGES, LABELS = draw_stripes()
WITH_NAN = np.where(np.arange(48)[:, None, None, None] == 40, np.nan, IMAGES)


class Endless(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return IMAGES, LABELS


BAD_IMAGES = [
    (WITH_NAN, "NaN"),
    (IMAGES[..., 0], "rank 4"),
    (IMAGES[..., :1], "3 channels"),
    (IMAGES[:, :20], r"shape \(32, 32, 3\)"),
    ([*IMAGES[:47], IMAGES[0, :9]], "keep_aspect"),
    ({"images": IMAGES, "hidden": np.zeros((48, 8, 8))}, "`hidden` must be a mask of shape"),
    ({"images": IMAGES, "hidden": np.full((48, 32, 32), 255)}, "Divide"),
    ({"images": IMAGES, "sizes": np.full((48, 2), 20)}, "keep_aspect"),
    ({"image": IMAGES}, "Received keys"),
]
BAD_LABELS = [
    (LABELS + 1, "out of range.*label=3"),
    (LABELS - 1, "out of range.*label=-1"),
    (LABELS + 0.5, "whole numbers"),
    (LABELS[:5], "a row for each"),
    (LABELS.astype(str), "not names"),
    (np.eye(4)[LABELS], "one-hot rows of length 3"),
    (None, "Labels are missing"),
]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [(x, LABELS, message) for x, message in BAD_IMAGES] + [(IMAGES, y, message) for y, message in BAD_LABELS],
)
def test_bad_data_is_refused_and_changes_nothing(fresh_model, x, y, message):
    before = fresh_model.get_weights()
    fresh_model.compile()
    for method in (fresh_model.adapt, fresh_model.fit, fresh_model.evaluate, fresh_model.train_on_batch):
        with pytest.raises(ValueError, match=message):
            method(x, y)
    for old, new in zip(before, fresh_model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize(("x", "message"), BAD_IMAGES)
def test_bad_images_are_not_classified(adapted_model, x, message):
    for method in (adapted_model.predict, adapted_model.explain, adapted_model.predict_on_batch):
        with pytest.raises(ValueError, match=message):
            method(x)


def test_no_images_are_not_predicted(adapted_model):
    with pytest.raises(ValueError, match="no images"):
        adapted_model.predict(IMAGES[:0])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, LABELS % 2), r"no images: \['c'\]"),
        ((iter([(IMAGES, LABELS)]),), "one-shot generator"),
        ((Endless(),), "endless"),
    ],
)
def test_data_that_adapt_cannot_use(data, message):
    model = make_model()
    model.compile()
    for method in (model.adapt, model.fit):
        with pytest.raises(ValueError, match=message):
            method(*data)
    assert not model.adapted


@pytest.mark.slow
def test_an_endless_dataset_works_with_steps():
    model = make_model()
    model.compile()
    assert model.fit(Endless(), steps_per_epoch=1, verbose=0).history["accuracy"][0] > 0.9


def test_an_adapt_that_fails_late_changes_nothing(fresh_model, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    before = fresh_model.get_weights()
    monkeypatch.setattr("keras_compnet.initialization.calibration._fit_map", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fresh_model.adapt(*draw_stripes(seed=1), verbose=0)
    for old, new in zip(before, fresh_model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_nothing_is_predicted_before_adapt(tmp_path):
    model = make_model()
    for method in (model, model.predict, model.explain, model.evaluate, model.calibrate_rejection, model.add_classes):
        with pytest.raises(RuntimeError, match="`fit` or `adapt` first"):
            method(IMAGES)
    with pytest.raises(RuntimeError, match="`fit` or `adapt` first"):
        model.export(tmp_path / "model")


def test_a_diverged_model_says_so(fresh_model):
    fresh_model.head.temperature.assign(np.nan)
    for method in (fresh_model.predict_on_batch, fresh_model.explain):
        with pytest.raises(ValueError, match="NaN scores"):
            method(IMAGES)


@pytest.mark.parametrize("scaled", [IMAGES / 255, IMAGES / 127.5 - 1])
def test_scaled_images_are_refused(scaled):
    with pytest.raises(ValueError, match="already scaled"):
        make_model(recipe="paper").adapt(scaled[:6], LABELS[:6], verbose=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": None}, "`num_classes` or `class_names`"),
        ({"class_names": ["a", "a"]}, "duplicate name"),
        ({"num_classes": 4}, "must match"),
        ({"recipe": "papr"}, "Did you mean 'paper'"),
        ({"num_kernel": 8}, "Did you mean 'num_kernels'"),
        ({"prior": 1.5}, "prior=1.5"),
        ({"feature_layers": "coars"}, "Did you mean 'coarse'"),
        ({"num_kernels": 10**6}, "GiB"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_model(**options)


def test_an_unknown_backbone_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'ResNet50'"):
        build_compnet("ResNet5O", num_classes=2)


@pytest.mark.parametrize(("images", "cause"), [(IMAGES[:0], "no images"), (WITH_NAN, "NaN"), (IMAGES[:, :9], "shape")])
def test_bad_occluder_images_are_not_blamed_on_the_training_data(images, cause):
    with pytest.raises(ValueError, match=f"`occluder_images`.*{cause}"):
        make_model().adapt(IMAGES, LABELS, occluder_images=images, verbose=0)
