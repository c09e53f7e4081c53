"""Data that comes as a stream is checked, not used up, and read as far as `fit` would read it."""

import warnings

import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_model

tf = pytest.importorskip("tensorflow")

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("error::UserWarning")]

IMAGES, LABELS = draw_stripes()
ONES = np.ones(48, "float32")


def generator(*parts):
    return (tuple(part[start : start + 8] for part in parts) for start in range(0, 48, 8))


def live_pipeline(*parts):
    source = generator(*parts)
    signature = tuple(tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in parts)
    return tf.data.Dataset.from_generator(lambda: source, output_signature=signature)


class Counted(keras.utils.PyDataset):
    def __init__(self, *parts, **options):
        super().__init__(**options)
        self.batches, self.reads, self.epochs = list(generator(*parts)), [], 0

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.batches[index]

    def on_epoch_end(self):
        self.epochs += 1


STREAMS = [generator, live_pipeline, Counted]


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_is_classified_from_its_first_row(adapted_model, stream):
    found = adapted_model.predict(stream(IMAGES), steps=2, verbose=0)
    np.testing.assert_allclose(found, adapted_model.predict_on_batch(IMAGES[:16]), atol=1e-5)


def test_what_comes_beside_the_images_is_not_for_predict(adapted_model):
    pipeline = tf.data.Dataset.from_tensor_slices(IMAGES[:4]).batch(2).map(lambda images: (images, None))
    for data in (pipeline, ((IMAGES[:2], {"id": np.arange(2)}) for _ in range(2))):
        assert len(adapted_model.predict(data, verbose=0)) == 4


def test_a_generator_that_adapt_has_drawn_on_is_named():
    warnings.filterwarnings("ignore", "Your input ran out")
    model = make_model(recipe="paper")
    model.compile()
    # How many batches are left depends on how far TensorFlow has read ahead.
    with pytest.raises((UserWarning, ValueError), match="generator.*used up.*starts anew"):
        model.fit(live_pipeline(IMAGES, LABELS), steps_per_epoch=4, verbose=0)


def test_a_py_dataset_is_read_once_an_epoch(fresh_model):
    data = Counted(IMAGES, LABELS)
    fresh_model.compile()
    fresh_model.evaluate(data, verbose=0)
    # Keras itself looks at the first two batches beforehand.
    assert sorted(index for index in data.reads if index > 1) == [2, 3, 4, 5]
    assert data.epochs


@pytest.mark.slow
@pytest.mark.parametrize("stream", [*STREAMS, lambda *parts: Counted(*parts, workers=2)])
def test_a_late_fault_in_a_stream_keeps_its_message_and_spares_the_weights(fresh_model, stream):
    late = np.arange(48) == 44
    fresh_model.compile()
    with pytest.raises(ValueError, match="^`sample_weight` must be finite"):
        fresh_model.fit(stream(IMAGES, LABELS, np.where(late, np.nan, ONES)), verbose=0)
    assert all(np.isfinite(weight).all() for weight in fresh_model.get_weights())
    with pytest.raises(ValueError, match="^A label is out of range"):
        fresh_model.fit(IMAGES[:4], LABELS[:4], validation_data=stream(IMAGES, LABELS + 3 * late), verbose=0)
    with pytest.raises(ValueError, match="already scaled"):
        fresh_model.predict(stream(IMAGES / 255), verbose=0)


@pytest.mark.traced
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_a_pipeline_that_cannot_be_traced_or_is_used_up_is_explained(fresh_model):
    with pytest.raises(ValueError, match=r"\.batch\(32\)"):
        fresh_model.predict(tf.data.Dataset.from_tensor_slices(IMAGES), verbose=0)
    used_up = live_pipeline(IMAGES)
    assert len(fresh_model.predict(used_up, verbose=0)) == 48
    with pytest.raises(ValueError, match="starts anew"):
        fresh_model.predict(used_up, verbose=0)


@pytest.mark.parametrize("form", [lambda x: x.repeat(), lambda x: x.filter(lambda *_: True)], ids=["repeat", "filter"])
def test_a_second_fit_counts_the_classes_in_data_of_unknown_length(fresh_model, form):
    warnings.filterwarnings("ignore", "Your input ran out")
    fresh_model.compile()
    pipeline = form(tf.data.Dataset.from_tensor_slices(draw_stripes(11, seed=1))).batch(4)
    fresh_model.fit(pipeline, steps_per_epoch=3, verbose=0)
    assert np.diff(fresh_model.head.class_prior.adjustment.numpy()) == pytest.approx([0, 1.5 * np.log(4 / 5)], abs=1e-6)
