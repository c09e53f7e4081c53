"""A trainable backbone moves by `backbone_rate` times what its optimizer alone would move it."""

import keras
import numpy as np
import pytest
from conftest import like
from keras import optimizers

from keras_compnet.training.distillation import top_multiplier


def multi():
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.1), {".*kernel$": optimizers.Adam(0.01)}))


OPTIMIZERS = {
    "AdamW": lambda: optimizers.AdamW(0.01, weight_decay=30),
    "MultiOptimizer": multi,
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1), initial_scale=4.0),
}


def trainable(adapted, optimizer, rate):
    model = like(adapted, trainable_backbone=True, backbone_rate=rate, restoration_weight=0)
    model.compile(optimizer)
    return model


def first_step(model, drawn):
    before = model.get_weights()
    model.train_on_batch(drawn[0][:6], np.roll(drawn[1][:6], 1))
    return [new - old for new, old in zip(model.get_weights(), before, strict=True)]


@pytest.mark.parametrize(
    "name", ["AdamW", "LossScaleOptimizer", pytest.param("MultiOptimizer", marks=pytest.mark.traced)]
)
@pytest.mark.every_backend
@pytest.mark.slow_variants
def test_the_backbone_takes_a_share_of_the_step_and_the_head_all_of_it(adapted_model, drawn, name):
    if not hasattr(optimizers, name):
        pytest.skip(f"Keras {keras.__version__} has no {name}")
    full, short = (first_step(trainable(adapted_model, OPTIMIZERS[name](), rate), drawn) for rate in (1, 0.25))
    assert min(np.abs(step).max() for step in full[:4]) > 1e-3
    for index, (one, other) in enumerate(zip(full, short, strict=True)):
        np.testing.assert_allclose(other, one * (0.25 if index < 4 else 1), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LossScaleOptimizer", "MultiOptimizer"])
def test_fit_starts_the_backbone_slowly(adapted_model, drawn, name):
    if not hasattr(optimizers, name):
        pytest.skip(f"Keras {keras.__version__} has no {name}")
    model = like(adapted_model, trainable_backbone=True)
    model.compile(multi() if name == "MultiOptimizer" else optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 4.0))
    rate = 0.01 * 0.3 * top_multiplier(model.extractor)
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", True))
    model.fit(*drawn, batch_size=48, epochs=200, callbacks=[stop], verbose=0)
    step = model.extractor.get_weights()[0] - adapted_model.extractor.get_weights()[0]
    assert np.abs(step).max() == pytest.approx(rate / 20, rel=0.02)


def test_a_reopened_or_recompiled_model_is_slowed_once(adapted_model, drawn, tmp_path):
    model = trainable(adapted_model, optimizers.Adam(0.01), 0.25)
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    model.compile(model.optimizer)
    for one in (model, keras.saving.load_model(tmp_path / "model.keras")):
        # Adam's first step is as long as the learning rate.
        assert np.abs(first_step(one, drawn)[0]).max() == pytest.approx(0.0025, rel=0.01)


@pytest.mark.every_backend
def test_a_moving_average_follows_the_short_steps(adapted_model, drawn):
    model, seen = trainable(adapted_model, optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5), 0.25), []
    for _ in range(3):
        model.train_on_batch(*drawn)
        seen.append(model.extractor.get_weights()[0])
    model.optimizer.finalize_variable_values(model.trainable_weights)
    np.testing.assert_allclose(model.extractor.get_weights()[0], (seen[0] + seen[1]) / 4 + seen[2] / 2, atol=1e-5)
