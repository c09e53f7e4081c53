import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_model, parameters
from sklearn.metrics import roc_auc_score

IMAGES, LABELS = draw_stripes(80, classes=5)
TEST_IMAGES, TEST_LABELS = draw_stripes(100, classes=5, seed=1)
OLD, NEW = LABELS < 3, LABELS >= 3


def three_of_five(**options):
    model = make_model(**options)
    model.adapt(IMAGES[OLD], LABELS[OLD], verbose=0)
    return model


@pytest.fixture(scope="module")
def base():
    return three_of_five()


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.mark.parametrize(
    "options", [{}, {"kernels_per_class": 8}, {"recipe": "paper", "trainable_concentration": True}]
)
@pytest.mark.slow_variants
def test_added_classes_are_recognised_and_old_mixtures_untouched(options, tmp_path):
    base = three_of_five(**options)
    before = base.get_weights()
    model = reloaded(base.add_classes(IMAGES[NEW], LABELS[NEW], verbose=0), tmp_path)
    assert model.class_names == ["a", "b", "c", "3", "4"]
    assert np.mean(model.explain(TEST_IMAGES).labels == TEST_LABELS) >= 0.95
    for old, new in zip(base.heads, model.heads, strict=True):
        kept, grown = parameters(old)[2], parameters(new)[2]
        np.testing.assert_allclose(grown[:, :, :3, :, : kept.shape[-1]], kept, rtol=1e-5)
        np.testing.assert_allclose(grown.sum(axis=-1), 1, rtol=1e-4)
    for old, new in zip(before, base.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.slow
def test_new_classes_can_be_named_in_three_ways(base):
    images, labels = IMAGES[NEW], LABELS[NEW]
    models = [
        base.add_classes(images, [["d", "e"][label - 3] for label in labels], verbose=0),
        base.add_classes(images, labels, class_names=["d", "e"], verbose=0),
        base.add_classes(images, labels - 3, class_names=["d", "e"], verbose=0),
    ]
    for model in models:
        assert model.class_names == list("abcde")
        np.testing.assert_array_equal(parameters(model.heads[0])[2], parameters(models[0].heads[0])[2])


@pytest.mark.slow
def test_training_the_new_model_leaves_the_original():
    base = three_of_five(trainable_backbone=True)
    before = base.get_weights()
    model = base.add_classes(IMAGES[LABELS == 3], LABELS[LABELS == 3], verbose=0)
    model.compile()
    assert np.isfinite(model.fit(IMAGES[LABELS < 4], LABELS[LABELS < 4], verbose=0).history["loss"][0])
    assert not np.array_equal(model.extractor.get_weights()[0], before[0])
    for old, new in zip(before, base.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kernels_per_class": 8}])
def test_removing_a_class_renormalises_the_rest(options, tmp_path):
    # The discriminant reads the cells that the best class leaves visible, and that class may be the one removed.
    base = three_of_five(temperature=0.3, discriminant=False, **options)
    expected = base.explain(TEST_IMAGES).probabilities[:, [0, 2]]
    for removed in ("b", [1]):
        model = reloaded(base.remove_classes(removed), tmp_path)
        assert model.class_names == ["a", "c"] and not model.extractor.trainable_weights
        found = model.explain(TEST_IMAGES).probabilities
        np.testing.assert_allclose(found, expected / expected.sum(axis=1, keepdims=True), atol=1e-4)
    assert base.class_names == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        ([3, 5], None, "without a gap"),
        ([0, 1], None, "continue the numbering from 3"),
        (["d", "a"], None, r"duplicate name: \['a'\]"),
        ([3, 4], ["d", "d"], "duplicate name"),
        ([3, 4], ["d"], "name the 2 new classes"),
        (None, None, "Labels are missing"),
    ],
)
def test_bad_new_labels_are_refused(base, labels, names, message):
    with pytest.raises(ValueError, match=message):
        base.add_classes(IMAGES[:2], labels, class_names=names)


@pytest.mark.parametrize(
    ("classes", "message"), [("z", "must be one of"), (3, "out of range"), ([0, 1, 2], "At least one")]
)
def test_bad_removals_are_refused(base, classes, message):
    with pytest.raises(ValueError, match=message):
        base.remove_classes(classes)


@pytest.mark.slow
def test_rejection_keeps_its_rate_and_is_saved(tmp_path):
    model = three_of_five()
    assert model.rejection_threshold is None and not model.explain(TEST_IMAGES).rejected.any()
    images, labels = draw_stripes(1000, classes=5, seed=2)
    known = images[labels < 3]
    with pytest.raises(ValueError, match="at least 99 validation"):
        model.calibrate_rejection(known[:50], false_rejection_rate=0.01)
    model.calibrate_rejection(known[:300], false_rejection_rate=0.1)
    loaded = reloaded(model, tmp_path)
    assert loaded.explain(known[300:]).rejected.mean() == pytest.approx(0.1, abs=0.06)
    assert roc_auc_score(TEST_LABELS >= 3, loaded.explain(TEST_IMAGES).unknown_score) > 0.9
    assert loaded.explain(np.full((1, 32, 32, 3), 255)).rejected.all()
    with pytest.warns(UserWarning, match="calibrate_rejection"):
        assert loaded.remove_classes("a").rejection_threshold is None
