"""A second `fit`, and `add_images`."""

import keras
import numpy as np
import pytest
from conftest import draw_stripes, like, make_model, parameters

from keras_compnet._inputs import sketch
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
@pytest.mark.parametrize("how", ["fit", "add_images"])
@pytest.mark.slow_variants
def test_new_images_join_the_old_ones(fresh_model, how):
    assert accuracy(fresh_model, *OTHER_LOOK) < 0.7
    fresh_model.compile()
    getattr(fresh_model, how)(*OTHER_LOOK, verbose=0)
    assert accuracy(fresh_model, *OTHER_LOOK) > 0.9 and accuracy(fresh_model, STRIPES, KINDS) > 0.9
    assert counts(fresh_model) == [32] * 3


@pytest.mark.parametrize("options", [{}, {"kernels_per_class": 16}, {"recipe": "paper"}], ids=str)
@pytest.mark.slow_variants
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
def test_known_images_are_not_learnt_twice(fresh_model, adapted_model):
    fresh_model.compile(keras.optimizers.SGD(0.0))
    fresh_model.fit(STRIPES[::-2].astype("float32"), KINDS[::-2], verbose=0)
    np.testing.assert_allclose(parameters(fresh_model.heads[0])[2], parameters(adapted_model.heads[0])[2], atol=1e-6)
    for _ in range(2):
        fresh_model.fit(np.concatenate([STRIPES, OTHER_LOOK[0][:2]]), np.r_[KINDS, OTHER_LOOK[1][:2]], verbose=0)
        assert counts(fresh_model) == [16, 17, 17]


def test_frozen_layers_stay_as_they_are(fresh_model):
    fresh_model.heads[0].kernels.trainable = False
    before = parameters(fresh_model.heads[0])[0]
    fresh_model.compile()
    fresh_model.fit(*OTHER_LOOK, verbose=0)
    np.testing.assert_array_equal(parameters(fresh_model.heads[0])[0], before)


class Noisy(keras.utils.PyDataset):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels, self.rng = images, labels, np.random.default_rng(0)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return (self.images + self.rng.normal(0, 2, self.images.shape)).clip(0, 255).astype("uint8"), self.labels


@pytest.mark.parametrize("case", ["augmented", "older file"])
@pytest.mark.slow
def test_images_that_cannot_be_recognised_are_new_if_there_are_more(adapted_model, case):
    model = like(adapted_model)
    model.compile()
    for count in (48, 60, 60, 240):
        if case == "older file":
            model.head.image_hashes.assign(np.full(sketch.SIZE, -1.0))
        data = draw_stripes(count)
        model.fit(*([Noisy(*data)] if case == "augmented" else data), verbose=0)
        assert counts(model) == [count // 3] * 3


@pytest.mark.slow
def test_a_lost_rejection_threshold_is_reported(fresh_model):
    fresh_model.calibrate_rejection(STRIPES)
    fresh_model.compile()
    with pytest.warns(UserWarning, match="call `calibrate_rejection` again"):
        fresh_model.fit(*OTHER_LOOK, verbose=0)


def test_bad_images_change_nothing(fresh_model):
    before = fresh_model.get_weights()
    for labels, message in ((["a", "z"], "must be one of"), ([0, 3], "out of range"), ([0, -1], "out of range")):
        with pytest.raises(ValueError, match=message):
            fresh_model.add_images(STRIPES[:2], labels, verbose=0)
    np.testing.assert_equal(fresh_model.get_weights(), before)


@pytest.mark.parametrize("size", [100, 50_000])
def test_the_sketch_estimates_the_share_of_new_images(size):
    known, others = np.random.default_rng(0).random((2, size)).astype("float32")
    kept = sketch.with_hashes(sketch.with_hashes(sketch.EMPTY, known[::2]), known[1::2])
    assert not sketch.novelty(kept, known).any() and sketch.novelty(kept, others).mean() > 0.99
    assert sketch.novelty(kept, np.r_[known, others[: size // 4]]).mean() == pytest.approx(0.2, abs=0.02)


def test_an_interrupted_fit_that_starts_afresh_leaves_the_model_as_it_was(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model = make_model()
    model.compile()
    model.fit(IMAGES[:6], LABELS[:6], verbose=0)
    before = model.get_weights(), [keras.ops.convert_to_numpy(one) for one in model.optimizer.variables]
    monkeypatch.setattr("keras_compnet.training.stages._learn_from_pixels", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(IMAGES[:48], LABELS[:48], verbose=0)
    np.testing.assert_equal(
        (model.get_weights(), list(map(keras.ops.convert_to_numpy, model.optimizer.variables))), before
    )
