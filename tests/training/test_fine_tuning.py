"""`fit` with a trainable backbone: it occludes, restores clean features, and calibrates again."""

import warnings

import keras
import numpy as np
import pytest
from conftest import JIT_MODES, draw_stripes, like, make_model, values

from keras_compnet.initialization import driver
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.training import distillation

TERMS = ["class_loss", "weight_loss", "vmf_loss", "mixture_loss"]


def tunable(adapted, optimizer=None, jit=False, **options):
    model = like(adapted, trainable_backbone=True, **options)
    model.compile(optimizer, jit_compile=jit)
    return model


def test_the_restoration_error_matches_its_equation():
    rng = np.random.default_rng(0)
    found, targets = ([rng.normal(2, 3, (3, side, side, 5)).astype("float32") for side in (4, 2)] for _ in range(2))
    masks, expected = rng.random((3, 8, 8)) < 0.4, np.zeros(3)
    for one, target in zip(found, targets, strict=True):
        side = target.shape[1]
        weights = 1 - masks.reshape(3, side, 8 // side, side, 8 // side).mean(axis=(2, 4)) / 2
        for row in range(3):
            errors = np.square(one[row] - target[row]).mean(axis=-1)
            expected[row] += np.average(errors, weights=weights[row]) / target[row].var()
    masks = keras.ops.convert_to_tensor(masks, "float32")
    np.testing.assert_allclose(values(distillation.restoration_error(found, targets, masks)), expected, rtol=1e-5)


@pytest.mark.every_backend
def test_a_step_occludes_and_leaves_the_calibration_stale(adapted_model, drawn):
    logs = []
    for share in (0, 0.75):
        model = tunable(adapted_model, occluded_share=share, cell_weight=0)
        logs.append(model.train_on_batch(drawn[0][:6], drawn[1][:6], return_dict=True))
    # Without an occluder, the backbone agrees with its own copy.
    restoration = [one["loss"] - sum(one[name] for name in TERMS) for one in logs]
    assert restoration[0] == pytest.approx(0, abs=1e-4) and restoration[1] > 1
    assert logs[0]["mixture_loss"] == pytest.approx(logs[1]["mixture_loss"], rel=1e-4) and values(model.head.stale)


@pytest.mark.slow
@pytest.mark.traced
def test_fit_brings_occluded_features_closer_to_clean_ones(adapted_model, drawn):
    # Compiled by XLA, where the backend offers it.
    model = tunable(adapted_model, keras.optimizers.Adam(1e-2), JIT_MODES[-1])
    history = model.fit(*drawn, epochs=10, batch_size=24, validation_data=drawn, verbose=0).history
    added = {"restoration_loss", "cell_loss"}
    logged = [*TERMS, "regularization_loss", "loss", "accuracy"]
    assert set(history) == {prefix + name for prefix in ("", "val_") for name in logged} | added
    assert history["loss"][0] == pytest.approx(sum(history[name][0] for name in [*TERMS, *added]), rel=1e-4)
    clean = draw_stripes(seed=1)[0].astype("float32")
    barred = np.where(np.arange(32)[:, None] % 8 < 3, np.float32(255), clean)
    target = adapted_model.extractor.predict_on_batch(clean)[1]
    before, after = (
        np.square(one.extractor.predict_on_batch(barred)[1] - target).mean() for one in (adapted_model, model)
    )
    assert after < 0.7 * before
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The backbone")
        assert np.mean(model.explain(clean).labels == drawn[1]) > 0.95
    assert len(model.evaluate(*drawn, verbose=0)) == 7


@pytest.mark.slow
def test_recalibration_changes_the_map_but_keeps_the_classifier_of_memorized_images(adapted_model, drawn):
    model = tunable(adapted_model, keras.optimizers.Adam(3e-2))
    model.calibrate_rejection(drawn[0])
    for _ in range(3):
        assert len(model.train_on_batch(*drawn)) == 7
    noisy = np.where(np.random.default_rng(0).random((48, 32, 32, 1)) < 0.7, 255, drawn[0])
    with pytest.warns(UserWarning, match="Call `recalibrate`"):
        stale = model.explain(noisy)
    learnt = [values(weight) for weight in model.trainable_weights[:-1]]
    assert values(model.head.discriminant.correction).any()
    model.recalibrate(*drawn, verbose=0)
    fresh = model.explain(noisy)
    for weight, before in zip(model.trainable_weights[:-1], learnt, strict=True):
        np.testing.assert_allclose(values(weight), before, rtol=1e-6)
    assert not values(model.head.discriminant.correction).any()  # On so few images it had only memorized them.
    # Training leaves β exactly as it was, so any change is the recalibration's.
    moved = values(model.heads[1].occluders.coefficients - adapted_model.heads[1].occluders.coefficients)
    assert np.abs(moved).max() > 1e-3
    assert model.explain(drawn[0]).rejected.mean() <= 0.07
    assert np.abs(fresh.occlusion - stale.occlusion).max() > 0.05 and not values(model.head.stale)
    assert model.adaptation.temperature == adapted_model.adaptation.temperature
    assert model.adaptation.held_out_accuracy is None and adapted_model.adaptation.held_out_accuracy == 1
    for name in ("means", "projection", "blend"):
        np.testing.assert_equal(*(values(getattr(one.head.discriminant, name)) for one in (model, adapted_model)))


@pytest.mark.slow
@pytest.mark.parametrize(("few", "restoration_weight"), [(48, 15), (1024, 0)])
def test_with_many_images_or_no_distillation_the_classifier_is_fitted_again(
    adapted_model, drawn, monkeypatch, few, restoration_weight
):
    monkeypatch.setattr(driver, "FEW_IMAGES", few)
    model = tunable(adapted_model, keras.optimizers.Adam(3e-2), restoration_weight=restoration_weight)
    model.fit(*drawn, batch_size=16, verbose=0)
    assert model.adaptation.temperature != adapted_model.adaptation.temperature
    assert model.adaptation.held_out_accuracy is None  # The backbone has trained on all the images.
    assert np.abs(values(model.head.discriminant.means - adapted_model.head.discriminant.means)).max() > 1e-3
    assert values(model.head.discriminant.correction).any()


@pytest.mark.slow
@pytest.mark.every_backend
def test_an_interrupted_run_ends_where_an_unbroken_one_does(adapted_model, drawn, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    whole, broken, resumed = (tunable(adapted_model) for _ in range(3))
    options = {"epochs": 3, "batch_size": 48, "shuffle": False, "verbose": 0}
    whole.fit(*drawn, **options)
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(*drawn, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), stop], **options)
    with pytest.warns(UserWarning, match="Call `recalibrate`"):
        broken.predict_on_batch(drawn[0])
    assert resumed.fit(*drawn, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)], **options).epoch == [1, 2]
    for one, other in zip(whole.get_weights(), resumed.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4, rtol=1e-4)


# JAX takes most of a minute to compile this, so it is left to `--all` there.
@pytest.mark.slow
@(pytest.mark.slow if keras.backend.backend() == "jax" else lambda test: test)
@pytest.mark.every_backend
@pytest.mark.filterwarnings("error:The backbone")
def test_a_checkpoint_is_the_finished_model_and_saving_it_changes_no_step(adapted_model, drawn, tmp_path):
    saved, plain = tunable(adapted_model), tunable(adapted_model)
    checkpoints = [keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")]
    for model, callbacks in ((saved, checkpoints), (plain, None)):
        model.calibrate_rejection(draw_stripes(seed=1)[0], false_rejection_rate=0.1)
        model.fit(*drawn, epochs=2, batch_size=48, shuffle=False, callbacks=callbacks, verbose=0)
    first, last = (keras.saving.load_model(tmp_path / f"{epoch}.keras") for epoch in (1, 2))
    for one, other in zip(last.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4, rtol=1e-4)
    assert first.explain(draw_stripes(seed=2)[0]).rejected.mean() < 0.25
    assert first.explain(np.full((1, 32, 32, 3), 255)).rejected.all()


@pytest.mark.slow
def test_a_checkpoint_remembers_that_it_is_stale_and_a_generator_is_told_what_to_do(adapted_model, drawn, tmp_path):
    model, path = tunable(adapted_model), tmp_path / "checkpoint.keras"
    with pytest.warns(UserWarning, match="cannot be read again"):
        model.fit(
            (drawn for _ in range(2)),
            steps_per_epoch=2,
            shuffle=False,
            callbacks=[keras.callbacks.ModelCheckpoint(path)],
            verbose=0,
        )
    reopened = keras.saving.load_model(path)
    assert len(reopened.weights) == len(tunable(adapted_model).weights)
    with pytest.warns(UserWarning, match="Call `recalibrate`"):
        reopened.predict(drawn[0], verbose=0)


def test_training_on_some_classes_finishes_and_says_what_is_left_to_do(adapted_model, drawn):
    with pytest.warns(UserWarning, match="call `recalibrate` yourself.*no images: .'c'"):
        assert tunable(adapted_model).fit(drawn[0][:2], drawn[1][:2], verbose=0).epoch == [0]


def test_the_backbone_speeds_up_and_slows_down_over_the_run(adapted_model):
    distiller = distillation.Distiller(adapted_model.extractor, 0.75, OwnPictures(), 0)
    (optimizer := keras.optimizers.SGD()).iterations.assign(1000)
    distiller.begin(optimizer, 1000, 50, range(2))
    multipliers = values(distiller.multiplier(np.array([1000, 1004, 1009, 1050, 1099, 2000])))
    np.testing.assert_allclose(multipliers, [0.1, 0.498, 0.980, 0.5, 0.01, 0.01], atol=1e-3)
    distiller.begin(optimizer, 5, 50, range(0))
    np.testing.assert_allclose(values(distiller.multiplier(np.array([5, 19, 500]))), [1 / 30, 0.5, 1], atol=1e-6)


@pytest.mark.parametrize(("size", "multiplier"), [(0.024, 0.1), (0.12, 0.5), (5.0, 1.0)])
def test_a_backbone_with_small_weights_takes_small_steps(size, multiplier):
    extractor = make_model(trainable_backbone=True).extractor
    extractor.set_weights([size * np.sign(weight) for weight in extractor.get_weights()])
    assert distillation.top_multiplier(extractor) == pytest.approx(multiplier, rel=0.01)


def test_the_paper_recipe_trains_on_the_images_as_they_are(drawn):
    model = make_model(recipe="paper", feature_layers="coarse", trainable_backbone=True)
    model.compile(keras.optimizers.SGD(0.0))
    history = model.fit(*drawn, batch_size=48, verbose=0).history
    assert {name: logged[0] for name, logged in history.items()} == pytest.approx(
        model.evaluate(*drawn, verbose=0, return_dict=True), rel=1e-4
    )


@pytest.mark.slow
def test_padded_crops_and_known_masks_can_be_fine_tuned_on(adapted_model, drawn):
    """Neither the padding nor the hidden pixels reach the loss."""
    sizes, hidden = np.tile([32, 20], (48, 1)), np.zeros((48, 32, 32), bool)
    hidden[:, :9] = True
    altered, losses = np.where(hidden[..., None] | (np.arange(32) >= 20)[:, None], 0, drawn[0]), []
    for images in (drawn[0], altered.astype("uint8")):
        model = tunable(adapted_model, keep_aspect=True)
        losses.append(model.train_on_batch({"images": images, "hidden": hidden, "sizes": sizes}, drawn[1]))
    assert np.isfinite(losses).all() and losses[0] == pytest.approx(losses[1], rel=1e-5)
