import csv
import io
import json
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import jaccard_score, roc_auc_score
from sklearn.preprocessing import normalize

from keras_compnet import FeatureCache
from keras_compnet.evaluation import compare, evaluate, metrics, pooled_baseline
from keras_compnet.occlusion import OcclusionGenerator

pytestmark = pytest.mark.tensorflow

LABELS = np.repeat(np.arange(3), 8)
COLOURS = np.broadcast_to(200 * np.eye(3, dtype=np.uint8)[LABELS, None, None], (24, 16, 16, 3))


class Oracle:
    """Reads the class from the colour, gives up once half is white, and maps white exactly."""

    class_names = ["red", "green", "blue"]

    def __init__(self):
        self.batches = []

    def predict_on_batch(self, images):
        self.batches.append(images)
        lost = (images == 255).all(axis=-1).mean(axis=(1, 2)) > 0.5
        return 0.1 + 0.7 * np.eye(3)[np.where(lost, 0, images.mean(axis=(1, 2)).argmax(axis=1))]

    def explain(self, images, batch_size, cache):
        return SimpleNamespace(probabilities=self.predict_on_batch(images), occlusion=(images == 255).all(-1) * 1.0)


def colour_model(*last):
    return keras.Sequential([keras.Input((16, 16, 3)), keras.layers.GlobalAveragePooling2D(), *last])


@pytest.fixture(scope="module")
def report():
    real = {"=light": (COLOURS[:4], LABELS[:4]), "heavy": (COLOURS[:4], [0, 1, 1, 1])}
    return evaluate(Oracle(), COLOURS, LABELS, kinds=["white", "noise"], levels=["L1", "L3"], occluded=real)


def test_report_has_the_oracles_known_scores(report):
    assert report.accuracy("clean").value == report.accuracy("L1", "white").value == 1
    assert report.accuracy("L3", "white").value == pytest.approx(1 / 3)
    assert report.accuracy(kind="white").value == pytest.approx(2 / 3)
    assert report.accuracy().value == report.accuracy(["L1", "L3"], ["white", "noise"]).value == pytest.approx(5 / 6)
    assert [report.accuracy(level, "real").value for level in ("=light", "heavy", None)] == [1, 0.25, 0.625]
    np.testing.assert_array_equal(report.confusion, [[32, 0, 0], [8, 24, 0], [8, 0, 24]])
    assert report.calibration_error("clean") == pytest.approx(0.2)
    assert report.localisation["white"][:2] == pytest.approx((1, 1))
    assert report.localisation["noise"][:2] == pytest.approx((0.5, 0))
    assert report.clean_marked == 0


def test_report_converts(report):
    assert json.loads(report.to_json()) == report.to_dict()
    rows = {(row["level"], row["kind"]): row for row in csv.DictReader(io.StringIO(report.to_csv()))}
    assert float(rows["L3", "white"]["accuracy"]) == pytest.approx(1 / 3)
    assert rows["all", "all"]["images"] == "96" and rows["'=light", "real"]["auroc"] == ""
    white = next(line for line in str(report).splitlines() if line.startswith("white"))
    assert str(report.accuracy("L3", "white")) in white and white.endswith("1.000")


def test_report_refuses_what_was_not_scored(report):
    for level, kind in [("L2", None), ("heavy", None), ("L1", "real"), (None, "fence")]:
        with pytest.raises(ValueError, match="must be one of"):
            report.accuracy(level, kind)
    with pytest.raises(ValueError, match="generated occlusions"):
        report.localisation_at("clean")


def test_interval_matches_theory_and_copies_do_not_shrink_it():
    correct, sources = np.arange(400) < 300, np.arange(400)
    single = metrics.accuracy(correct, sources)
    assert single.high - single.low == pytest.approx(2 * 1.96 * np.sqrt(0.75 * 0.25 / 400), rel=0.1)
    assert metrics.accuracy(np.tile(correct, 9), np.tile(sources, 9)) == pytest.approx(single)
    assert metrics.accuracy(correct[:10], sources[:10]) == pytest.approx((1, 0.6915, 1), abs=1e-4)


def test_histograms_match_scikit_learn_on_a_saturated_map():
    rng = np.random.default_rng(0)
    hidden = rng.random(5000) < 0.4
    values = expit(rng.normal(5 * hidden - 6, 4)).astype("float32")
    values[:200] = 0.5
    found = metrics.localisation(metrics.pixel_counts(values, hidden))
    assert found.auroc == pytest.approx(roc_auc_score(hidden, values), abs=1e-3)
    assert found.iou == pytest.approx(jaccard_score(hidden, values > 0.5))


def test_streams_the_same_images_whatever_the_batch_size_or_source():
    tf = pytest.importorskip("tensorflow")
    first, second, reseeded, generator = Oracle(), Oracle(), Oracle(), OcclusionGenerator()
    dataset = tf.data.Dataset.from_tensor_slices((COLOURS, np.eye(3)[LABELS])).batch(7)
    evaluate(first, COLOURS, LABELS, copies=2, occluders=generator, batch_size=5)
    evaluate(second, dataset, copies=2, occluders=generator)
    evaluate(reseeded, dataset, copies=2, occluders=generator, seed=1)
    assert max(map(len, first.batches)) == 5 and sum(map(len, first.batches)) == 3 * 24
    np.testing.assert_array_equal(np.concatenate(first.batches), np.concatenate(second.batches))
    assert not np.array_equal(np.concatenate(first.batches), np.concatenate(reseeded.batches))


def test_max_images_draws_from_the_whole_set():
    found = evaluate(Oracle(), COLOURS, LABELS, kinds=(), max_images=10)
    assert found.confusion.sum() == 10 and found.confusion.diagonal().all()
    assert found.localisation is None and len(found.to_dict()["rows"]) == 1 and "on 10 images" in str(found)


def test_cover_is_measured_on_object_masks():
    oracle, masks = Oracle(), np.zeros((24, 16, 16), bool)
    masks[:, :8, :8] = True
    evaluate(oracle, COLOURS, LABELS, kinds="white", levels="L2", object_masks=masks)
    covers = (np.concatenate(oracle.batches)[1::2, :8, :8] == 255).mean(axis=(1, 2, 3))
    assert covers.min() >= 0.4 and covers.max() < 0.6


def test_any_keras_classifier_gives_logits_or_probabilities():
    models = {"logits": colour_model(), "softmax": colour_model(keras.layers.Softmax()), "oracle": Oracle()}
    reports = compare(models, COLOURS, LABELS, kinds="white", levels="L3")
    assert reports["logits"].calibration_error() == pytest.approx(reports["softmax"].calibration_error(), abs=1e-3)
    assert reports["logits"].localisation is None and reports["logits"].clean_marked is None
    assert reports["logits"].gain_over(reports["oracle"]).value == pytest.approx(2 / 3)
    assert reports["logits"].gain_over(reports["softmax"]) == (0, 0, 0)
    binary = colour_model(keras.layers.Dense(1, activation="sigmoid"))
    binary.set_weights([np.array([[-1.0], [1], [0]]), np.zeros(1)])
    assert evaluate(binary, COLOURS[:16], LABELS[:16], kinds=()).accuracy("clean").value == 1


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"y": None}, "Labels are missing"),
        ({"y": LABELS + 1}, "from 0 to 2"),
        ({"y": LABELS - 1}, "class numbers"),
        ({"x": COLOURS / 255}, "0..255"),
        ({"kinds": ["fog"]}, "must be one of"),
        ({"levels": {"clean": (0.1, 0.2)}}, "cannot be named"),
        ({"occluded": (COLOURS, LABELS)}, "dict of level name"),
        ({"object_masks": np.ones((3, 16, 16))}, "one mask"),
        ({"max_images": 2, "copies": 1}, "more images or copies"),
        ({"class_names": ["a"]}, "has 3 classes"),
        ({"model": "model.keras"}, "Keras model"),
        ({"model": SimpleNamespace(predict_on_batch=lambda images: images[:, 0, 0] * np.nan)}, "finite"),
    ],
)
def test_refuses_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"model": Oracle(), "x": COLOURS, "y": LABELS, "kinds": "white"} | arguments)


@pytest.mark.parametrize("pooling, reduce, classes", [("average", np.mean, 3), ("max", np.max, 2)])
def test_baseline_is_logistic_regression_and_saves(adapted_model, drawn, tmp_path, pooling, reduce, classes):
    images, labels = (array[drawn[1] < classes] for array in drawn)
    pooled_baseline(adapted_model.extractor, images, labels, pooling=pooling).save(tmp_path / "baseline.keras")
    grid = keras.tree.flatten(adapted_model.extractor.predict_on_batch(images.astype("float32")))[-1]
    features = normalize(reduce(grid, axis=(1, 2)))
    expected = LogisticRegression(C=100, max_iter=1000).fit(features, labels).predict_proba(features)
    loaded = keras.saving.load_model(tmp_path / "baseline.keras")
    np.testing.assert_allclose(loaded.predict(images, verbose=0), expected, atol=0.03)


def test_baseline_needs_every_class(adapted_model, drawn):
    with pytest.raises(ValueError, match="every class from 0 to 2"):
        pooled_baseline(adapted_model, drawn[0], drawn[1] % 2)


def test_occlusion_training_helps_under_occlusion():
    # A dim class beside a grey one: white occluders make the first look like the second.
    labels = np.arange(40) % 2
    images = np.broadcast_to(np.uint8([[60, 0, 0], [100, 120, 120]])[labels, None, None], (40, 16, 16, 3))
    extractor = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.AveragePooling2D(4)])
    models = {flag: pooled_baseline(extractor, images, labels, occlusion_training=flag) for flag in (False, True)}
    reports = compare(models, images, labels, kinds=["white", "noise"])
    assert reports[True].gain_over(reports[False]).low > 0


def test_compnet_and_baseline_score_the_same_with_a_cache(adapted_model, drawn):
    models = {"compnet": adapted_model, "baseline": pooled_baseline(adapted_model, *drawn)}
    plain, cached = (compare(models, *drawn, kinds="noise", levels="L2", cache=c) for c in (None, FeatureCache()))
    for name in models:
        assert cached[name].accuracy() == plain[name].accuracy()
        assert cached[name].calibration_error() == pytest.approx(plain[name].calibration_error(), abs=1e-5)
    explanation = adapted_model.explain(drawn[0])
    assert plain["compnet"].class_names == ["a", "b", "c"]
    assert plain["compnet"].accuracy("clean").value == (explanation.labels == drawn[1]).mean()
    assert plain["compnet"].clean_marked == pytest.approx((explanation.occlusion > 0.5).mean(), abs=1e-3)


@pytest.mark.parametrize("pixels", [(0, 255.00002), (-12, 270)], ids=["bilinear", "bicubic"])
def test_pixels_that_resizing_took_out_of_range_are_scored(adapted_model, drawn, pixels):
    images = drawn[0][:6].astype("float32")
    images[:, 0, :2, 0] = pixels
    report = evaluate(adapted_model, images, drawn[1][:6], kinds=["white"], verbose=0)
    assert report.accuracy("clean").value == 1
    assert adapted_model.explain_boxes(images[0], [[0, 0, 32, 32]]).labels == drawn[1][0]
