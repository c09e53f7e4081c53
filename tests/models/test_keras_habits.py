"""What people do with any Keras model."""

import errno
import os

import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_model

from keras_compnet import FeatureCache

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMAGES, LABELS = draw_stripes()


@pytest.mark.slow
@pytest.mark.parametrize(("make", "rate"), [(keras.optimizers.Adam, lambda: 1e-4), (keras.optimizers.Adagrad, 1e-4)])
def test_a_second_adapt_is_not_undone_by_the_optimizer(make, rate):
    model = make_model(recipe="paper")
    model.compile(make(rate, use_ema=True))
    model.fit(IMAGES[:12], LABELS[:12], verbose=0)
    model.adapt(IMAGES, (LABELS + 1) % 3, verbose=0)
    model.fit(IMAGES[:12], (LABELS[:12] + 1) % 3, verbose=0)
    assert (model.predict_on_batch(IMAGES).argmax(axis=1) == (LABELS + 1) % 3).all()


@pytest.mark.every_backend
@pytest.mark.traced
def test_a_model_around_an_unadapted_one_does_not_train(adapted_model):
    inner = make_model()
    outer = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.RandomFlip(), inner])
    outer.compile("adam", "sparse_categorical_crossentropy")
    with pytest.raises((RuntimeError, UserWarning), match="no training images yet"):
        outer.fit(IMAGES[:4], LABELS[:4], verbose=0)
    inner.set_weights(adapted_model.get_weights())
    assert (outer.predict_on_batch(IMAGES[:4]).argmax(axis=1) == LABELS[:4]).all()


@pytest.mark.every_backend
@pytest.mark.parametrize("bad", [0, 3])
def test_a_bad_batch_in_a_stream_leaves_the_model_whole(fresh_model, bad):
    class Batches(keras.utils.PyDataset):
        num_batches = 4

        def __getitem__(self, index):
            return IMAGES[:4] * (np.nan if index == bad else 1.0), LABELS[:4]

    before = fresh_model.get_weights()
    fresh_model.compile()
    for method in (fresh_model.predict, fresh_model.evaluate):
        with pytest.raises(ValueError, match="^Some pixels are NaN"):
            method(Batches(), verbose=0)
        np.testing.assert_equal(fresh_model.get_weights(), before)


@pytest.mark.parametrize("monitor", ["val_class_loss", "vmf_loss"])
def test_callbacks_know_which_way_a_term_improves(fresh_model, monitor):
    stopping, plateau = keras.callbacks.EarlyStopping(monitor, patience=5), keras.callbacks.ReduceLROnPlateau(monitor)
    fresh_model.compile()
    data = IMAGES[:6] // 8 + 100, LABELS[1:7]
    options = {"validation_data": data, "epochs": 2, "callbacks": [stopping, plateau], "adapt": False, "verbose": 0}
    history = fresh_model.fit(*data, **options).history
    assert stopping.best == plateau.best == min(history[monitor]) < max(history[monitor])


@pytest.mark.parametrize("nothing", [IMAGES[:0], [], {"images": IMAGES[:0]}])
def test_explaining_no_images_gives_no_rows(adapted_model, nothing):
    found, one = adapted_model.explain(nothing), adapted_model.explain(IMAGES[:1])
    for name, part in vars(found).items():
        np.testing.assert_array_equal(part, getattr(one, name)[:0], strict=True)


@pytest.mark.parametrize("wrap", [lambda x: x, keras.optimizers.LossScaleOptimizer], ids=["plain", "scaled"])
def test_a_model_that_has_taken_no_step_loads_quietly(fresh_model, tmp_path, wrap):
    fresh_model.compile(wrap(keras.optimizers.Adam(0.25)))
    fresh_model.save(tmp_path / "model.keras")
    assert float(keras.saving.load_model(tmp_path / "model.keras").optimizer.learning_rate) == 0.25


@pytest.mark.parametrize(
    ("change", "value", "usual", "message"),
    [
        (keras.config.set_image_data_format, "channels_first", "channels_last", "set to 'channels_first'"),
        (keras.config.set_floatx, "float16", "float32", "pure float16.*mixed_float16"),
        (keras.config.set_dtype_policy, "bfloat16", "float32", "pure bfloat16.*mixed_bfloat16"),
    ],
)
def test_global_settings_that_cannot_work_are_named(tiny_backbone, change, value, usual, message):
    backbone = tiny_backbone()
    change(value)
    try:
        with pytest.raises(ValueError, match=message):
            make_model(backbone=backbone)
    finally:
        change(usual)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("name", "options"), [("model.keras", {}), ("model.weights.h5", {}), ("folder", {"zipped": False})]
)
def test_a_save_that_fails_leaves_the_earlier_one(fresh_model, tmp_path, monkeypatch, name, options, failure):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def fail(store):
        raise failure

    save = fresh_model.save_weights if "weights" in name else fresh_model.save
    save(tmp_path / name, **options)
    before = contents()
    monkeypatch.setattr(fresh_model.head.novelty, "save_own_variables", fail)
    with pytest.raises(type(failure)) as caught:
        save(tmp_path / name, **options)
    assert contents() == before
    assert isinstance(failure, KeyboardInterrupt) or str(tmp_path / name) in str(caught.value)
    make_model().load_weights(tmp_path / name / "model.weights.h5" if options else tmp_path / name)


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: bytes(len(x)), lambda x: x[:900] + b"?" * 99 + x[999:]],
    ids=["empty", "cut", "zeros", "overwritten"],
)
def test_a_damaged_cache_entry_is_computed_again(fresh_model, tmp_path, damage):
    wanted = FeatureCache(tmp_path).features(fresh_model.extractor, IMAGES[:3])
    entry = tmp_path / sorted(os.listdir(tmp_path))[0]
    entry.write_bytes(damage(entry.read_bytes()))
    for found, grid in zip(FeatureCache(tmp_path).features(fresh_model.extractor, IMAGES[:3]), wanted, strict=True):
        np.testing.assert_allclose(found, grid, atol=1e-5)
    entry.write_bytes(damage(entry.read_bytes()))
    fresh_model.compile()
    assert fresh_model.fit(IMAGES[:3], LABELS[:3], cache=tmp_path, verbose=0).history["accuracy"] == [1]
    assert len(os.listdir(tmp_path)) == 3


def test_quantize_is_refused_with_the_way_to_int8(adapted_model):
    with pytest.raises(NotImplementedError, match="export to LiteRT"):
        adapted_model.quantize("int8")
