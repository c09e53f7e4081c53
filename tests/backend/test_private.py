"""The private names that the library leans on are still there. `test_seeds` and `test_tuning` cover two more."""

import keras
import numpy as np
import pytest
from conftest import like

from keras_compnet._backend import private


def test_a_pipeline_tells_its_parents():
    tf = pytest.importorskip("tensorflow")
    first, second = tf.data.Dataset.range(2), tf.data.Dataset.range(4)
    assert private.parents_of(first.concatenate(second)) == [first, second] and not private.parents_of(first)
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    assert private.parents_of(strategy.experimental_distribute_dataset(batched := second.batch(2))) == [batched]


@pytest.mark.filterwarnings("error:Skipping")
def test_an_optimizer_that_has_taken_no_step_loads_whole(adapted_model, tmp_path):
    model = like(adapted_model)
    model.compile(keras.optimizers.Adam(0.25))
    model.save(tmp_path / "model.keras")
    optimizer = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert optimizer.get_config()["learning_rate"] == 0.25 and "load_own_variables" not in vars(optimizer)


@pytest.mark.every_backend
def test_a_failed_prediction_leaves_the_weights(fresh_model, drawn):
    before, failing = fresh_model.get_weights(), keras.callbacks.Callback()
    failing.on_predict_batch_end = lambda batch, logs: 1 / 0
    failing.async_safe = False
    with pytest.raises(ZeroDivisionError):
        fresh_model.predict(drawn[0], callbacks=[failing], verbose=0)
    np.testing.assert_equal(fresh_model.get_weights(), before)
