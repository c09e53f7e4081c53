"""What the epochs of `fit`, and Keras's arguments to it, do to a model with a frozen backbone."""

import keras
import numpy as np
import pytest
from conftest import copy_of, in_graph_mode, make_model, values
from scipy import optimize, special

from keras_compnet.head.class_prior import ClassPrior
from keras_compnet.initialization import decay
from keras_compnet.synthetic.objects import draw_objects
from keras_compnet.training import occluded_copies

NAMES = ["boat", "bus", "car", "locomotive"]


def confusable(seed):
    """The vehicles are shifted at random, so that the small random backbone often mixes them up."""
    images, labels = draw_objects(400, size=32, num_classes=4, seed=seed)
    shifts = np.random.default_rng(seed).integers(-3, 4, (400, 2))
    return np.stack([np.roll(*pair, (0, 1)) for pair in zip(images, shifts, strict=True)]), labels


TRAIN, TEST = confusable(0), confusable(1)


def accuracy(model, images, labels):
    return np.mean(model.predict_on_batch(images).argmax(axis=1) == labels)


def recalls(model):
    right = model.predict_on_batch(TEST[0]).argmax(axis=1) == TEST[1]
    return np.bincount(TEST[1], right) / np.bincount(TEST[1])


def fitted(model, *data, **options):
    (model := copy_of(model)).compile()
    with in_graph_mode():
        model.fit(*data, verbose=0, **options)
    return model


@pytest.fixture(scope="module")
def adapted():
    model = make_model(class_names=NAMES)
    model.adapt(*TRAIN, verbose=0)
    return model


@pytest.fixture(scope="module")
def trained(adapted):
    return fitted(adapted, *TRAIN, epochs=10, cache=True)


@pytest.mark.every_backend
def test_the_epochs_gain_accuracy_through_the_discriminant(adapted, trained):
    assert accuracy(trained, *TEST) > accuracy(adapted, *TEST) + 0.03
    # Through NumPy, or else on JAX both models would share an array, which the first prediction frees.
    (undone := copy_of(trained)).head.discriminant.correction.assign(values(adapted.head.discriminant.correction))
    assert accuracy(undone, *TEST) < accuracy(trained, *TEST) - 0.02


def test_the_evidence_and_other_classes_include_what_was_learnt(trained):
    images = TEST[0][:8]
    totals = np.stack([trained.explain(images, labels=[at] * 8).evidence.sum(axis=(1, 2)) for at in range(4)], axis=1)
    expected = trained.predict_on_batch(images)
    np.testing.assert_allclose(special.softmax(trained.adaptation.temperature * totals, axis=1), expected, atol=2e-3)
    kept = values(trained.remove_classes("bus").head.discriminant.correction)
    np.testing.assert_array_equal(kept, values(trained.head.discriminant.correction)[..., [0, 2, 3]])


@pytest.mark.slow
def test_recalibration_keeps_what_was_learnt(adapted, trained):
    (model := copy_of(trained)).recalibrate(*TRAIN, verbose=0)
    assert accuracy(model, *TEST) > accuracy(adapted, *TEST) + 0.03


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["class_weight", "sample_weight"])
def test_a_weight_of_30_raises_the_recall_of_its_class(adapted, trained, argument):
    weights = {"car": 30} if argument == "class_weight" else np.where(TRAIN[1] == 2, 30.0, 1.0)
    change = recalls(fitted(adapted, *TRAIN, epochs=10, cache=True, **{argument: weights})) - recalls(trained)
    assert change[2] >= 0.15 and np.delete(change, 2).sum() < 0


@pytest.mark.slow
def test_small_classes_stay_as_likely_as_large_ones():
    rows = (TRAIN[1] < 2) | (np.arange(400) < 60)
    (model := make_model(class_names=NAMES)).adapt(TRAIN[0][rows], TRAIN[1][rows], verbose=0)
    after = fitted(model, TRAIN[0][rows], TRAIN[1][rows], epochs=20, cache=True)
    assert recalls(after).mean() >= recalls(model).mean() - 0.01
    assert recalls(after)[2:].mean() >= recalls(model)[2:].mean() - 0.05


@pytest.mark.parametrize(
    ("counts", "weights", "wanted"),
    [
        ([99, 9], [1, 1], 1),
        ([99, 99], [1, 30], 30),
        ([99, 9], [1, 10], 10**0.25),  # "balanced" weights, which ask for what is done anyway
        ([99, 9], [1, 30], 3 * 10**0.25),
        ([99, 9], [1, 3], 3**0.25),
        ([99, 9, 29], [1, 30, 1], [3 * 10**0.25, 1 / 3 / 10**0.25]),  # the third class stays level with the first
        ([99, 9], [2, 1], 1 / 2),
        ([99, 99], [1, 0], 1e-4),
    ],
)
def test_the_prior_is_the_one_that_the_weighted_loss_would_learn(counts, weights, wanted):
    (prior := ClassPrior(len(counts))).expect(np.array(counts), np.array(weights, float))
    assert np.exp(np.diff(values(prior.log_weights))) == pytest.approx(wanted, rel=1e-4)
    masses = np.add(counts, 1) ** 1.5 * np.maximum(weights, 1e-4)
    adjusted = special.softmax(values(prior.log_weights) + values(prior.adjustment))
    np.testing.assert_allclose(adjusted, masses / masses.sum(), rtol=1e-4)


def test_class_and_sample_weights_together_are_refused_before_anything_changes(trained):
    (model := copy_of(trained)).compile()
    with pytest.raises(ValueError, match="together"):
        model.fit(*TRAIN, class_weight={"car": 30}, sample_weight=np.ones(400), verbose=0)
    np.testing.assert_array_equal(values(model.head.class_prior.log_weights), 0)


def test_repeated_images_are_not_new_ones_and_a_few_do_not_hasten_the_decay(trained):
    repeated = [np.concatenate([part] * 4) for part in TRAIN]
    for data in (repeated, [part[:8] for part in TRAIN]):
        model = fitted(trained, *data, epochs=0)
        assert values(model.head.class_prior.images) == 400
        np.testing.assert_array_equal(*(values(one.head.discriminant.correction) for one in (model, trained)))


def test_the_trial_finds_the_penalised_optimum_and_decays_more_under_wrong_labels():
    rng, truth = np.random.default_rng(0), np.random.default_rng(1).normal(size=(20, 3))

    def examples(count, wrong=0.0, known=0.0):
        inputs = rng.normal(size=(count, 20)).astype("float32") / 2
        labels = np.where(rng.random(count) < wrong, rng.integers(3, size=count), (inputs @ truth).argmax(axis=1))
        return decay.Examples(inputs, known * inputs @ truth, labels, np.ones(count))

    def loss(flat):
        logits = train.inputs @ flat.reshape(20, 3) + np.log1p(np.bincount(train.labels))
        return flat @ flat / 2 - special.log_softmax(logits, axis=1)[np.arange(80), train.labels].sum()

    train = examples(80)
    wanted = optimize.minimize(loss, np.zeros(60)).x
    np.testing.assert_allclose(decay._trained(train, 1.0, np.zeros((20, 3))).ravel(), wanted, atol=2e-3)
    assert decay.choose_decay(train, examples(300)) < 1
    assert decay.choose_decay(examples(80, wrong=0.6, known=1), examples(300, known=1)) == 10


def cast(images, gains):
    return (images * np.reshape(gains, (-1, 1, 1, 3))).clip(0, 255).astype("uint8")


class Augmented(keras.utils.PyDataset):
    def __init__(self, images, labels, change):
        super().__init__()
        self.images, self.labels, self.change, self.rng = images, labels, change, np.random.default_rng(0)

    def __len__(self):
        return len(self.images) // 20

    def __getitem__(self, index):
        rows = slice(20 * index, 20 * index + 20)
        return self.change(self.images[rows], self.rng), self.labels[rows]


def jittered(images, rng):
    return cast(images, np.exp(rng.uniform(-0.6, 0.3, (len(images), 3))))


@pytest.mark.slow
def test_colour_jitter_makes_a_model_robust_to_a_cast(adapted):
    plain = fitted(adapted, *TRAIN, epochs=50, cache=True)
    robust = fitted(make_model(class_names=NAMES), Augmented(*TRAIN, jittered), epochs=50)
    under_a_cast = cast(TEST[0], [1.3, 0.8, 0.6]), TEST[1]
    assert accuracy(robust, *under_a_cast) >= accuracy(plain, *under_a_cast) + 0.08


@pytest.mark.slow
def test_a_second_fit_learns_from_new_augmented_images():
    first = fitted(make_model(class_names=NAMES), TRAIN[0][:160], TRAIN[1][:160], epochs=10, cache=True)
    second = fitted(first, Augmented(*confusable(2), jittered), epochs=10)
    assert second.adaptation.images_per_class["car"] == 40  # so only the optimizer has seen them
    assert accuracy(second, *TEST) >= accuracy(first, *TEST) + 0.03


@pytest.mark.slow
@pytest.mark.every_backend
def test_occluded_copies_make_a_large_set_more_robust(adapted, trained, monkeypatch):
    monkeypatch.setattr(occluded_copies, "FEW_IMAGES", len(TRAIN[1]))
    (model := copy_of(adapted)).compile()
    with in_graph_mode():
        logs = model.fit(*TRAIN, epochs=10, cache=True, validation_data=TEST, verbose=0).history
    assert logs["occluded_loss"][-1] < logs["occluded_loss"][0] and "val_occluded_loss" not in logs
    terms = [values[-1] for name, values in logs.items() if name.endswith("_loss") and not name.startswith("val_")]
    assert sum(terms) == pytest.approx(logs["loss"][-1], abs=1e-3)
    assert len(model.non_trainable_variables) == len(adapted.non_trainable_variables)
    hidden = np.where(np.arange(32)[:, None] < 14, np.uint8(255), TEST[0]), TEST[1]
    assert accuracy(model, *hidden) > accuracy(trained, *hidden)


@pytest.mark.parametrize("data", ["the same", "augmented", "masked"])
@pytest.mark.slow
def test_rejection_holds_after_a_second_fit(adapted, data):
    (model := copy_of(adapted)).calibrate_rejection(TEST[0], false_rejection_rate=0.1)
    threshold = model.rejection_threshold
    model.compile(keras.optimizers.Adam(0.01))
    images = jittered(TRAIN[0], np.random.default_rng(0)) if data == "augmented" else TRAIN[0]
    hidden = np.broadcast_to(np.arange(32) < 12, images.shape[:3]) if data == "masked" else None
    with in_graph_mode():
        model.fit(images, TRAIN[1], hidden=hidden, epochs=3, cache=True, verbose=0)
    found = model.explain(confusable(3)[0])
    assert 0.05 < found.rejected.mean() < 0.15
    if data == "the same":
        assert np.mean(found.unknown_score > threshold) < 0.05  # so the earlier threshold would not do


@pytest.mark.slow
def test_the_start_prints_its_held_out_estimate(drawn, capsys):
    (model := make_model()).compile()
    model.fit(*drawn, verbose=2)
    before_the_epochs = capsys.readouterr().out.partition("class_loss")[0]
    assert f"{model.adaptation.held_out_accuracy:.1%} of {model.adaptation.held_out_images[0]}" in before_the_epochs
