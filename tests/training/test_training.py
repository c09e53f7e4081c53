import keras
import numpy as np
import pytest
import reference
from conftest import JIT_MODES, draw_stripes, like, make_backbone, make_model, parameters, values
from scipy import special

from keras_compnet import FeatureCache
from keras_compnet._inputs.adapter import DataAdapter
from keras_compnet.backbones import caching
from keras_compnet.training.distillation import top_multiplier

TERMS = ["class_loss", "weight_loss", "vmf_loss", "mixture_loss"]
OTHERS = ["regularization_loss", "loss", "accuracy"]
JIT_IS_SLOW = [pytest.param(jit, marks=[pytest.mark.slow] * jit) for jit in JIT_MODES]


def close(first, second, **tolerance):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, **{"atol": 1e-4} | tolerance)


@pytest.mark.parametrize("jit", JIT_IS_SLOW)
def test_paper_recipe_matches_the_equations(drawn, jit):
    images, labels = drawn
    model = make_model(recipe="paper", feature_layers="coarse", trainable_backbone=True, weight_decay=0.01)
    model.adapt(images, labels, verbose=0)
    model.compile(jit_compile=jit)
    labels = np.roll(labels, 1)  # so that the cross-entropy is far from zero
    objects, occluders, closest = reference.likelihoods(
        model.extractor.predict_on_batch(images.astype("float32")), *parameters(model.heads[0])
    )
    uniform = -reference.log_normalizer(1e-9, 24)
    found = reference.reason(objects - uniform, occluders - uniform, 0.6, "image")
    np.testing.assert_allclose(model.predict(images, verbose=0), special.softmax(2 * found["scores"], 1), atol=1e-4)
    logs = model.evaluate(images, labels, verbose=0, return_dict=True)
    expected = [
        reference.cross_entropy(2 * found["scores"], labels),
        0.01 * sum(np.square(weight).sum() for weight in model.extractor.get_weights()),
        3 * np.mean(1 - closest),
        -3 * found["visible_likelihood"][np.arange(len(labels)), labels].mean(),
    ]
    np.testing.assert_allclose([logs[name] for name in TERMS], expected, rtol=2e-3)
    assert logs["loss"] == pytest.approx(sum(logs[name] for name in TERMS), abs=1e-3)


@pytest.mark.every_backend
def test_default_recipe_without_its_discriminant_matches_the_equations(fresh_model, drawn):
    head, images = fresh_model.head, drawn[0][:8]
    head.discriminant.blend.assign(np.zeros(3))
    head.discriminant.share_exponent.assign(0.0)
    features = fresh_model.extractor.predict_on_batch(images.astype("float32"))
    objects = occluders = 0
    for grid, whitening, part, zoom in zip(features, head.whitenings, fresh_model.heads, (1, 2), strict=True):
        whitened = (reference.unit(grid) - values(whitening.centre)) @ values(whitening.projection)
        own = [x.repeat(zoom, 1).repeat(zoom, 2) for x in reference.likelihoods(whitened, *parameters(part))]
        objects, occluders = objects + own[0], occluders + own[1]
    centres = np.arange(8) / 2 - 0.25
    importance = np.linalg.norm(features[1], axis=-1)
    for axis in (1, 2):
        importance = np.apply_along_axis(lambda line: np.interp(centres, np.arange(4), line), axis, importance)
    scores = reference.reason(objects, occluders, values(head.reasoning.prior), "image", importance)["scores"]
    expected = special.log_softmax(values(head.temperature) * scores, axis=1)
    np.testing.assert_allclose(np.log(fresh_model.predict(images, verbose=0)), expected, atol=5e-3)


@pytest.mark.traced
def test_fit_adapts_once_on_the_training_rows_and_logs_each_term(drawn):
    images, labels = drawn
    model, twin = make_model(), make_model()
    model.compile(keras.optimizers.SGD(0.0))
    history = model.fit(images, labels, validation_split=0.25, verbose=0).history
    assert set(history) == {prefix + name for prefix in ("", "val_") for name in [*TERMS, *OTHERS]}
    twin.adapt(images[:36], labels[:36], verbose=0)
    close(model, twin)
    model.fit(images[:36], labels[:36], verbose=0)
    model.fit(*draw_stripes(36, seed=1), adapt=False, verbose=0)
    close(model, twin)


def test_training_lowers_the_loss_and_leaves_a_frozen_backbone(fresh_model, drawn):
    backbone = fresh_model.extractor.get_weights()
    fresh_model.compile(keras.optimizers.Adam(1e-3))
    stopping = keras.callbacks.EarlyStopping("loss", patience=3, restore_best_weights=True)
    schedule = keras.callbacks.ReduceLROnPlateau("loss")
    losses = fresh_model.fit(*drawn, epochs=4, callbacks=[stopping, schedule], verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    for before, after in zip(backbone, fresh_model.extractor.get_weights(), strict=True):
        np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize("jit", JIT_IS_SLOW)
def test_a_trainable_backbone_moves_more_slowly_and_keeps_its_statistics(drawn, jit):
    plain = make_backbone()
    normalized = keras.layers.BatchNormalization(name="norm")(plain.output)
    model = make_model(backbone=keras.Model(plain.input, normalized), feature_layers="norm", trainable_backbone=True)
    model.adapt(*drawn, verbose=0)
    model.compile(keras.optimizers.Adam(1e-3), jit_compile=jit)
    norm = model.extractor.get_layer("norm")
    watched = model.extractor.get_layer("fine").kernel, model.heads[0].mixtures.scaled_coefficients, norm.moving_mean
    before = [values(weight) for weight in watched]
    rate = 1e-3 * 0.3 * top_multiplier(model.extractor)
    assert model.train_on_batch(*drawn, return_dict=True)["weight_loss"] > 0
    # Adam's first step is as long as the learning rate, and the backbone's is the first of 30 that warm up.
    steps = [np.abs(values(weight) - old).max() for weight, old in zip(watched, before, strict=True)]
    assert steps[0] == pytest.approx(rate / 30, rel=0.05) and steps[1] > 5e-4 and steps[2] == 0


def test_label_forms_and_loss_strings_agree(fresh_model, drawn):
    images, labels = drawn[0], np.roll(drawn[1], 1)
    found = []
    for loss, targets in [
        (None, labels),
        (None, labels[:, None]),
        (None, np.eye(3)[labels]),
        ("sparse_categorical_crossentropy", labels),
        ("categorical_crossentropy", np.eye(3)[labels]),
    ]:
        fresh_model.compile("adam", loss, metrics=["accuracy"])
        found.append(fresh_model.evaluate(images, targets, verbose=0, return_dict=True))
    assert all(logs == pytest.approx(found[0], rel=1e-4) for logs in found)


@pytest.mark.every_backend
def test_class_weight_equals_sample_weight_and_scales_every_term(adapted_model, drawn):
    images, labels = drawn
    logs = []
    for weighting in ({"class_weight": {0: 0.0, 1: 0.0, 2: 3.0}}, {"sample_weight": 3.0 * (labels == 2)}):
        model = like(adapted_model)
        model.compile(keras.optimizers.SGD(0.0))
        logs.append(model.fit(images, labels, batch_size=48, verbose=0, **weighting).history)
    alone = model.evaluate(images[labels == 2], labels[labels == 2], verbose=0, return_dict=True)
    for name in TERMS:
        assert [history[name][0] for history in logs] == pytest.approx([alone[name]] * 2, rel=1e-3, abs=1e-5)


def test_the_losses_cost_one_forward_pass(fresh_model, drawn, monkeypatch):
    fresh_model.compile(run_eagerly=True)
    fresh_model.train_on_batch(*drawn)
    calls, original = [], type(fresh_model.head).likelihoods
    monkeypatch.setattr(type(fresh_model.head), "likelihoods", lambda *args: calls.append(1) or original(*args))
    fresh_model.train_on_batch(*drawn)
    assert len(calls) == 1


@pytest.mark.slow
@pytest.mark.every_backend
def test_a_resumed_run_does_not_adapt_again(drawn, tmp_path, monkeypatch):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    first, second = make_model(), make_model()
    first.compile(), second.compile()
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        first.fit(*drawn, epochs=3, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), stop], verbose=0)
    monkeypatch.setattr("keras_compnet.training.stages.adapt_head", None)
    history = second.fit(*drawn, epochs=3, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)], verbose=0)
    assert history.epoch == [1, 2]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.every_backend
@pytest.mark.slow_variants
def test_cached_training_equals_plain_training(adapted_model, drawn, tmp_path, on_disk):
    models, logs = [like(adapted_model), like(adapted_model)], []
    # Wrong labels and uneven weights, so that there is much to learn and every part of a batch matters.
    data = {"x": drawn[0], "y": np.roll(drawn[1], 1), "sample_weight": np.linspace(0, 2, 48), "validation_split": 0.25}
    for model, cache in zip(models, (None, tmp_path if on_disk else True), strict=True):
        model.compile(keras.optimizers.SGD(0.01))
        logs.append(model.fit(**data, epochs=2, shuffle=False, cache=cache, verbose=0).history)
    close(*models, atol=1e-5, rtol=1e-5)
    for name, plain in logs[0].items():
        assert logs[1][name] == pytest.approx(plain, rel=1e-5, abs=1e-6), name
    with pytest.raises(AssertionError):
        close(models[0], adapted_model, atol=1e-4)


def test_a_cache_is_reused_but_never_stale(fresh_model, drawn, tmp_path, monkeypatch):
    passed, original = [], caching.run_extractor
    monkeypatch.setattr(caching, "run_extractor", lambda model, x: passed.append(len(x)) or original(model, x))
    images, extractor = drawn[0][:4].copy(), fresh_model.extractor
    FeatureCache(tmp_path).features(extractor, images)
    FeatureCache(tmp_path).features(make_model().extractor, images)
    assert passed == [4]
    images[0, 0, 0, 0] ^= 1
    FeatureCache(tmp_path).features(extractor, images)
    extractor.set_weights([2 * weight for weight in extractor.get_weights()])
    found = FeatureCache(tmp_path).features(extractor, images)
    assert passed == [4, 1, 4]
    np.testing.assert_array_equal(found[0], original(extractor, images)[0])


def test_a_cache_tells_apart_layers_of_one_shape_in_one_backbone(drawn):
    layers = [keras.layers.Conv2D(4, 3, padding="same", name=name) for name in ("first", "second", "third")]
    backbone, cache = keras.Sequential([keras.Input((32, 32, 3)), *layers]), FeatureCache()
    for name in ("first", "second"):
        extractor = make_model(backbone=backbone, feature_layers=[name, "third"]).extractor
        expected = caching.run_extractor(extractor, drawn[0][:2])[0]
        np.testing.assert_array_equal(cache.features(extractor, drawn[0][:2])[0], values(expected))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.traced
@pytest.mark.slow
@pytest.mark.every_backend
def test_mixed_precision_trains_and_agrees_with_float32(adapted_model, drawn, policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = make_model(trainable_backbone=True)
        model.compile()
        history = model.fit(*drawn, epochs=2, verbose=0).history
    finally:
        keras.config.set_dtype_policy("float32")
    assert model.extractor.outputs[0].dtype == policy.removeprefix("mixed_")
    assert np.isfinite(list(history.values())).all()
    images = draw_stripes(200, seed=5)[0]
    assert np.mean(model.predict(images, verbose=0).argmax(axis=1) == adapted_model.explain(images).labels) >= 0.99


@pytest.mark.slow
def test_validation_data_is_checked_once_and_not_after_every_epoch(fresh_model, drawn, monkeypatch):
    checked, original = [], DataAdapter.check
    monkeypatch.setattr(
        DataAdapter, "check", lambda *args, **options: checked.append(len(args[1])) or original(*args, **options)
    )
    fresh_model.compile()
    validation = draw_stripes(9, seed=1)
    fresh_model.fit(*drawn, validation_data=validation, epochs=3, verbose=0)
    assert checked == [9, 48]
    validation[1][0] = 7
    with pytest.raises(ValueError, match="out of range"):
        fresh_model.evaluate(*validation)
