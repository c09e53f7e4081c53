import numpy as np
import pytest
import tensorflow as tf
from conftest import make_model

pytestmark = pytest.mark.tensorflow


@pytest.mark.slow
def test_a_shuffled_pipeline_of_unknown_length_trains_and_explains(drawn):
    images, labels = drawn
    pipeline = tf.data.Dataset.from_tensor_slices(drawn).filter(lambda image, label: True)
    model = make_model()
    model.compile()
    history = model.fit(pipeline.shuffle(48).batch(20), validation_data=pipeline.batch(20), epochs=2, verbose=0).history
    assert history["val_accuracy"][-1] > 0.95
    np.testing.assert_array_equal(model.explain(pipeline.batch(20)).labels, model.explain(images).labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.batch(8).repeat(), "endless"),
        (lambda data: data, r"\.batch\(32\)"),
        (lambda data: data.batch(8).map(lambda images, labels: (images, labels + 1)), "out of range"),
        (lambda data: data.batch(8).map(lambda images, labels: images), "Labels are missing"),
    ],
)
def test_bad_pipelines_are_refused(drawn, change, message):
    with pytest.raises(ValueError, match=message):
        make_model().adapt(change(tf.data.Dataset.from_tensor_slices(drawn)))


@pytest.mark.slow
@pytest.mark.traced
def test_a_last_short_batch_is_traced_at_most_once(fresh_model, drawn, monkeypatch):
    traces, original = [], type(fresh_model.head).likelihoods
    monkeypatch.setattr(type(fresh_model.head), "likelihoods", lambda *args: traces.append(1) or original(*args))
    for run in (lambda x: fresh_model.predict(x, verbose=0), fresh_model.explain):
        traces.clear()
        for count in (32, 33, 40, 47, 5):
            run(drawn[0][:count])
        assert 1 <= len(traces) <= 2
