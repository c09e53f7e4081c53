"""After a closed-form fit, an optimizer goes on as a new one with the same settings would."""

from pathlib import Path

import keras
import numpy as np
import pytest
from conftest import like, make_model, values
from keras import optimizers

from keras_compnet import CompositionalHead
from keras_compnet.head.discriminant import Discriminant
from keras_compnet.initialization import adapt_layers
from keras_compnet.losses import ClassLoss
from keras_compnet.saving import migrations

NAMES = "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Nadam RMSprop ScheduleFreeAdamW".split()
OPTIMIZERS = {name: lambda name=name: getattr(optimizers, name)(0.01) for name in NAMES} | {
    "averaged": lambda: optimizers.SGD(0.01, momentum=0.9, use_ema=True, gradient_accumulation_steps=2),
    "scheduled": lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.01, 4)),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adagrad(0.01)),
    "several": lambda: optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.Adam(0.01), {".*directions": optimizers.Adagrad(0.1)})
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow_variants
def test_adapt_layers_leaves_any_optimizer_as_new(name):
    features, labels = np.random.default_rng(0).normal(size=(12, 2, 2, 8)), np.arange(12) % 3
    used, new = (keras.Sequential([keras.Input((2, 2, 8)), CompositionalHead(3, 8, 1)]) for _ in range(2))
    for model in (used, new):
        model.compile(OPTIMIZERS[name](), ClassLoss(2))
    used.fit(features, labels, batch_size=4, verbose=0)
    adapt_layers(used, features, labels, verbose=0)
    new.set_weights(used.get_weights())
    new.optimizer.build(new.trainable_variables)
    for found, wanted in zip(used.optimizer.variables, new.optimizer.variables, strict=True):
        np.testing.assert_array_equal(values(found), values(wanted), err_msg=found.name)


@pytest.mark.slow_variants
@pytest.mark.every_backend
@pytest.mark.parametrize("loaded", [False, True])
def test_training_goes_on_after_a_second_adapt(adapted_model, drawn, tmp_path, loaded):
    model = like(adapted_model)
    model.compile()
    model.fit(*drawn, verbose=0)
    if loaded:
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    model.adapt(*drawn, verbose=0)
    assert values(model.optimizer.learning_rate) == pytest.approx(3e-4)
    losses = model.fit(*drawn, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 1e-4


@pytest.mark.slow
@pytest.mark.every_backend
def test_a_schedule_free_optimizer_trains_after_its_reset(adapted_model, drawn):
    (model := like(adapted_model)).compile(OPTIMIZERS["ScheduleFreeAdamW"]())
    model.optimizer.build(model.trainable_variables)
    model.adapt(*drawn, verbose=0)
    losses = model.fit(*drawn, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 1e-4


@pytest.mark.slow
def test_training_goes_on_after_a_second_adapt_in_mixed_precision(drawn):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = make_model()
        model.compile()
    finally:
        keras.config.set_dtype_policy("float32")
    model.fit(*drawn, verbose=0)
    model.adapt(*drawn, verbose=0)
    losses = model.fit(*drawn, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 1e-4


def train_the_means(monkeypatch):
    """As a later release might."""
    add_state = Discriminant.add_state

    def with_trained_means(layer, name, *args, trainable=False):
        return add_state(layer, name, *args, trainable or name == "means")

    monkeypatch.setattr(Discriminant, "add_state", with_trained_means)
    migration = migrations.Migration(trained=["discriminant/means"])
    monkeypatch.setitem(migrations.MIGRATIONS, migrations.current_format() + 1, migration)


def state_of(model):
    return [values(one) for one in model.optimizer.variables if "means" not in one.name]


@pytest.mark.filterwarnings("error:Skipping")
@pytest.mark.parametrize("name", ["Adam", "Nadam", "ScheduleFreeAdamW", "averaged", "scaled"])
@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5"])
@pytest.mark.slow_variants
def test_a_later_release_may_train_another_weight(adapted_model, drawn, name, file, tmp_path, monkeypatch):
    model, path = like(adapted_model), tmp_path / file
    model.compile(OPTIMIZERS[name]())
    for _ in range(3):
        model.train_on_batch(drawn[0][:3], drawn[1][:3])
    (model.save if file == "model.keras" else model.save_weights)(path)
    train_the_means(monkeypatch)
    if file == "model.keras":
        loaded = keras.saving.load_model(path)
    else:
        (loaded := make_model()).compile(OPTIMIZERS[name]())
        loaded.optimizer.build(loaded.trainable_variables)
        loaded.load_weights(path)
    added = [one for one in loaded.optimizer.variables if "means" in one.name]
    assert added and len(loaded.trainable_weights) == len(model.trainable_weights) + 1
    np.testing.assert_equal(state_of(loaded), state_of(model))
    copies = [one for one in added if one.name.endswith("_average" if name == "averaged" else "_momentum")]
    if name in ("averaged", "ScheduleFreeAdamW"):
        np.testing.assert_array_equal(values(copies[0]), values(model.head.discriminant.means))
        assert copies[0].value is not loaded.head.discriminant.means.value


@pytest.mark.filterwarnings("error:Skipping")
def test_so_may_it_with_a_file_that_names_no_variable(monkeypatch):
    path = Path(__file__).parents[1] / "golden/format_10/default.keras"
    before = keras.saving.load_model(path)
    train_the_means(monkeypatch)
    after = keras.saving.load_model(path)
    assert len(after.optimizer.variables) == len(before.optimizer.variables) + 2 and values(after.optimizer.iterations)
    np.testing.assert_equal(state_of(after), state_of(before))
