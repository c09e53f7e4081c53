"""Data that comes as a stream is checked, not used up, and read as far as `fit` would read it."""

import warnings

import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_model

from keras_compnet._inputs import repeats
from keras_compnet.backbones import caching
from keras_compnet.occlusion import RandomOcclusion
from keras_compnet.structures.batches import Batch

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


@pytest.mark.parametrize("stream", [*STREAMS, lambda *parts: Counted(*parts, workers=2)])
@pytest.mark.slow_variants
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
@pytest.mark.slow_variants
def test_adapt_and_the_cache_see_every_image_that_fit_would(form, monkeypatch):
    order, model, seen = np.argsort(LABELS, kind="stable"), make_model(recipe="paper"), []
    pipeline = form(tf.data.Dataset.from_tensor_slices((IMAGES[order], LABELS[order]))).batch(8)
    step = model.train_step
    monkeypatch.setattr(model, "train_step", lambda data: seen.extend(data[1].numpy()) or step(data))
    model.compile()
    model.fit(pipeline, steps_per_epoch=2, epochs=4, cache=True, shuffle=False, verbose=0)
    assert model.adaptation.images_per_class == {"a": 16, "b": 16, "c": 16}
    assert seen == np.resize(LABELS[order], 64).tolist()


def test_endless_data_is_read_until_it_repeats_or_is_plenty(monkeypatch):
    def endless(period):
        return (Batch(np.arange(start, start + 100) % period) for start in range(0, 10**9, 100))

    batches = repeats.until_repeating(endless(250), 1, True)
    assert np.concatenate([one.images for one in batches]).tolist() == [*range(250)]
    monkeypatch.setattr(repeats, "MAX_IMAGES", 500)
    assert [len(list(repeats.until_repeating(endless(10**9), epoch, True))) for epoch in (1, 9)] == [5, 9]


class Redrawn(Counted):
    """Draws its augmentation between the epochs."""

    def __getitem__(self, index):
        images, labels = super().__getitem__(index)
        return np.roll(images, self.epochs, axis=1), labels


def augmented(kind):
    pipeline = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))
    if kind == "py_dataset":
        return Redrawn(IMAGES, LABELS), None
    if kind == "generator":
        return ((np.roll(x, turn, 1), y) for turn in range(99) for x, y in generator(IMAGES, LABELS)), 6
    change = RandomOcclusion(1.0) if kind == "occlusion" else keras.layers.RandomBrightness(0.2)
    pipeline = pipeline.map(lambda x, y: (change(x), y)).batch(8)
    return (pipeline.repeat(), 6) if kind == "endless" else (pipeline, None)


@pytest.mark.parametrize(
    "kind", [pytest.param("pipeline", marks=pytest.mark.slow), "occlusion", "endless", "py_dataset", "generator"]
)
@pytest.mark.slow_variants
def test_the_cache_does_not_freeze_random_augmentation(fresh_model, kind, monkeypatch):
    keras.utils.set_random_seed(0)
    (data, steps), seen, step = augmented(kind), set(), fresh_model.train_step

    def watched(batch):
        seen.update(row.tobytes() for row in keras.tree.flatten(batch[0])[0].numpy())
        return step(batch)

    monkeypatch.setattr(fresh_model, "train_step", watched)
    fresh_model.compile()
    fresh_model.fit(data, steps_per_epoch=steps, epochs=3, cache=True, verbose=0)
    assert len(seen) > 2.5 * 48
    assert fresh_model.adaptation.images_per_class["a"] == 16


def test_a_dataset_that_is_only_shuffled_passes_the_backbone_once(fresh_model, monkeypatch):
    passed, original = [], caching.run_extractor
    monkeypatch.setattr(caching, "run_extractor", lambda model, x: passed.append(len(x)) or original(model, x))
    fresh_model.compile()
    fresh_model.fit(tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).shuffle(48).batch(8), epochs=2, cache=True)
    assert sum(passed) == 48


@pytest.mark.parametrize("form", [lambda x: x.repeat(), lambda x: x.filter(lambda *_: True)], ids=["repeat", "filter"])
def test_a_second_fit_finds_new_images_in_data_of_unknown_length(fresh_model, form):
    warnings.filterwarnings("ignore", "Your input ran out")
    fresh_model.compile()
    pipeline = form(tf.data.Dataset.from_tensor_slices(draw_stripes(12, seed=1))).batch(4)
    fresh_model.fit(pipeline, steps_per_epoch=3, verbose=0)
    assert fresh_model.adaptation.images_per_class == {"a": 20, "b": 20, "c": 20}
