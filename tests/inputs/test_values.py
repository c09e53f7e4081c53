"""Pixels, labels and weights whose values are wrong, and those that only look so."""

import contextlib

import keras
import numpy as np
import pytest
from conftest import draw_stripes, like, make_model
from keras.applications.imagenet_utils import preprocess_input
from scipy import ndimage

from keras_compnet._inputs.pixel_range import check_pixels
from keras_compnet.initialization import sampling

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Your input ran out")

IMAGES, LABELS = draw_stripes()


def bicubic(images):
    return ndimage.zoom(images, (1, 2.5, 2.5, 1), order=3, mode="nearest")


WRONG = {
    "0..1": IMAGES / 255,
    "0..1 and dark": IMAGES // 20 / 255,
    "0..1, resized": bicubic(np.where(IMAGES[:2] > 100, 1.0, 0.0)),
    "standardized": (IMAGES - IMAGES.mean()) / IMAGES.std(),
    **{mode: preprocess_input(IMAGES.astype("float32"), mode=mode) for mode in ("caffe", "tf", "torch")},
    "signed bytes": (IMAGES.astype("int16") - 128).astype("int8"),
    "16 bits": IMAGES.astype("uint16") * 257,
    "12 bits": IMAGES * 16.0,
}
RIGHT = {
    "black": np.zeros(IMAGES.shape),
    "nearly black": (IMAGES // 128).astype("float32"),
    "dark, resized": bicubic(IMAGES[:2] // 40 * 1.0),
    "noisy": IMAGES + np.random.default_rng(0).normal(0, 20, IMAGES.shape),
    "resized": bicubic(np.where(IMAGES[:2] > 100, 255.0, 0.0)),
    "wide integers": IMAGES.astype("int64"),
}


@pytest.mark.parametrize("name", [*WRONG, *RIGHT])
def test_scaled_pixels_are_told_from_dark_and_noisy_ones(name):
    with pytest.raises(ValueError, match="0..255") if name in WRONG else contextlib.nullcontext():
        check_pixels((WRONG | RIGHT)[name])


@pytest.mark.slow
@pytest.mark.parametrize("dark", [0, 2])
def test_a_nearly_black_frame_among_others_passes(fresh_model, dark):
    images = IMAGES[:3].astype("float32")
    images[dark] /= 200
    fresh_model.compile()

    def stream():
        return ((image[None], label[None]) for image, label in zip(images, LABELS, strict=False))

    expected = fresh_model.predict(images, batch_size=1, verbose=0)
    np.testing.assert_allclose(fresh_model.explain(stream()).probabilities, expected, atol=1e-4)
    np.testing.assert_allclose(fresh_model.predict(stream(), verbose=0), expected, atol=1e-4)
    assert np.isfinite(fresh_model.evaluate(stream(), verbose=0)).all()
    assert len(like(fresh_model, keep_aspect=True).explain([image[:20] for image in images]).labels) == 3


@pytest.mark.every_backend
def test_every_way_in_looks_at_the_pixels(fresh_model):
    scaled, labels = IMAGES[:3].astype("float32") / 255, LABELS[:3]
    padded = like(fresh_model, keep_aspect=True)
    fresh_model.compile()
    for call in (
        lambda: fresh_model.predict(scaled, verbose=0),
        lambda: fresh_model.explain(scaled),
        lambda: fresh_model.evaluate(scaled, labels, verbose=0),
        lambda: fresh_model.train_on_batch(scaled, labels),
        lambda: fresh_model(keras.ops.convert_to_tensor(scaled)),
        lambda: fresh_model({"images": scaled}),
        lambda: fresh_model.predict(iter([(scaled,)]), verbose=0),
        lambda: fresh_model.explain(iter([2 * scaled - 1])),
        lambda: fresh_model.adapt(scaled, labels),
        lambda: fresh_model.fit(scaled, labels),
        lambda: fresh_model.calibrate_rejection(scaled, false_rejection_rate=0.5),
        lambda: padded.explain([scaled[0, :20]]),
    ):
        with pytest.raises(ValueError, match="already scaled"):
            call()
    with pytest.raises(ValueError, match="NaN"):
        fresh_model(keras.ops.convert_to_tensor(scaled * np.nan))


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 0, 1], [-1, -1, -1]])
def test_a_one_hot_row_marks_one_class(fresh_model, row):
    labels = np.vstack([np.eye(3)[LABELS[1:]], row])
    fresh_model.compile()
    for method in (fresh_model.adapt, fresh_model.fit, fresh_model.evaluate):
        with pytest.raises(ValueError, match="must mark one class"):
            method(IMAGES, labels)


def test_mixed_labels_and_filler_rows_are_fine(fresh_model):
    fresh_model.compile()
    labels = np.array([[0.5, 0.5, 0], [0.05, 0.9, 0.05], [0, 0, 0]])
    assert np.isfinite(fresh_model.train_on_batch(IMAGES[:3], labels, np.array([1.0, 1, 0]))).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_a_bad_sample_weight_changes_nothing(fresh_model, bad):
    weights, before = np.append(np.ones(47), bad), fresh_model.get_weights()
    fresh_model.compile()
    for call in (
        lambda: fresh_model.fit(IMAGES, LABELS, sample_weight=weights),
        lambda: fresh_model.fit(IMAGES, LABELS, validation_data=(IMAGES, LABELS, weights)),
        lambda: fresh_model.evaluate(IMAGES, LABELS, 32, 0, weights),
        lambda: fresh_model.train_on_batch(IMAGES, LABELS, weights),
        lambda: fresh_model.fit(IMAGES, LABELS, class_weight={"a": bad}),
    ):
        with pytest.raises(ValueError, match="weight.* must be (a )?finite"):
            call()
    for old, new in zip(before, fresh_model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.slow
def test_class_weights_go_by_name_or_number(adapted_model):
    def loss(names, **weights):
        model = like(adapted_model, class_names=names)
        model.compile()
        return model.fit(IMAGES[:6], LABELS[:6], shuffle=False, verbose=0, **weights).history["loss"][0]

    wanted = loss(["a", "b", "c"], sample_weight=np.where(LABELS[:6] == 1, 9.0, 1))
    assert wanted != pytest.approx(loss(["a", "b", "c"]))
    for names, key in (("abc", "b"), ("abc", "1"), ("abc", np.int64(1)), ("123", "2")):
        assert loss(list(names), class_weight={key: 9}) == pytest.approx(wanted)
    for weights in ({"B": 9}, {3: 9}, {-1: 9}, {"b": 9, 1: 2}):
        with pytest.raises(ValueError, match="key of `class_weight`"):
            loss(["a", "b", "c"], class_weight=weights)


def adapted_with(images, labels, weights):
    model = make_model(recipe="paper")
    model.compile()
    model.fit(images, labels, sample_weight=weights, epochs=0, verbose=0)
    return np.log(model.predict_on_batch(IMAGES))


@pytest.mark.slow
def test_images_of_little_weight_count_for_little(monkeypatch):
    clean = adapted_with(IMAGES, LABELS, None)
    np.testing.assert_allclose(adapted_with(IMAGES, LABELS, np.full(48, 1e-4)), clean, rtol=1e-3, atol=1e-3)
    others, kinds = draw_stripes(96, seed=1)
    images, labels = np.concatenate([IMAGES, others]), np.concatenate([LABELS, (kinds + 1) % 3])
    np.testing.assert_allclose(
        adapted_with(images, labels, np.repeat([1, 1e-9], [48, 96])), clean, rtol=0.01, atol=0.01
    )
    # Also where they outnumber the sample, and where they weigh too much to be left out of it.
    monkeypatch.setattr(sampling, "SAMPLE_IMAGES", 36)
    accuracy = [
        np.mean(adapted_with(images, labels, np.repeat([1, weight], [48, 96])).argmax(axis=1) == LABELS)
        for weight in (1e-6, 0.03, 30)
    ]
    assert accuracy == [1, 1, 0]
