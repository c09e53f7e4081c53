"""With one class there is nothing to classify, but the map and the hidden share are wanted."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import copy_of, draw_stripes, make_backbone, make_model
from PIL import Image

from keras_compnet import data, evaluation, plots
from keras_compnet.cli.main import main
from keras_compnet.synthetic.frames import draw_frame, save_frames
from keras_compnet.synthetic.objects import draw_objects

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")]

IMAGES, LABELS = draw_stripes(24, classes=1)
HALF = draw_stripes(8, classes=1, seed=1)[0]
HALF[:, :16] = np.random.default_rng(0).integers(0, 256, (8, 16, 32, 3))


def assert_finds_the_half(model):
    found = model.explain(HALF)
    assert found.probabilities.tolist() == [[1]] * 8 and not found.labels.any()
    hidden = found.occlusion > 0.5
    assert hidden[:, :12].mean() > 0.8 and hidden[:, 20:].mean() < 0.1
    assert model.explain(IMAGES).occluded_fraction.max() < 0.2


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize(
    "options", [{}, {"recipe": "paper"}, pytest.param({"trainable_backbone": True}, marks=pytest.mark.slow)], ids=str
)
def test_fit_learns_the_map(options, tmp_path):
    model = make_model(class_names=["face"], **options)
    model.compile()
    # Fine-tuning ends with a calibration on held-out images, and 24 would leave it too few.
    images, labels = draw_stripes(96, classes=1) if model.extractor.trainable_weights else (IMAGES, LABELS)
    history = model.fit(images, labels, validation_split=0.25, epochs=2, verbose=0).history
    assert history["accuracy"] == history["val_accuracy"] == [1, 1] and history["class_loss"] == [0, 0]
    assert model.extractor.trainable_weights or history["loss"][1] < history["loss"][0]
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_finds_the_half(model)
    assert model.test_on_batch(IMAGES, LABELS, return_dict=True)["accuracy"] == 1


@pytest.mark.slow
def test_classes_come_and_go_and_the_tools_work(adapted_model, drawn, tmp_path):
    model = adapted_model.remove_classes(["b", "c"])
    images, labels = drawn[0][drawn[1] == 0], np.zeros(16, int)
    report = evaluation.evaluate(model, images, labels, kinds=["noise"], verbose=0)
    assert report.class_names == ["a"] and report.accuracy().value == 1
    # The map compares the occluder with the average class, and that has changed since its calibration.
    assert report.localisation["noise"].auroc > 0.7
    (again := copy_of(model)).recalibrate(images, labels, verbose=0)
    assert evaluation.evaluate(again, images, labels, kinds=["noise"], verbose=0).localisation["noise"].auroc > 0.85
    assert "noise" in str(report) and json.loads(report.to_json())
    plots.overlays(model, images[:2]).savefig(tmp_path / "maps.png")
    model.export(tmp_path / "served", occlusion_map=True, verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert served.serve(images.astype("float32"))["probabilities"].numpy().tolist() == [[1]] * 16
    grown = model.add_classes(drawn[0][drawn[1] == 1], ["b"] * 16, verbose=0)
    assert (grown.explain(drawn[0][drawn[1] < 2]).labels == drawn[1][drawn[1] < 2]).all()
    with pytest.raises(ValueError, match="needs two classes"):
        evaluation.pooled_baseline(model, images, labels)


def run(capsys, *words):
    capsys.readouterr()
    status, captured = main([*map(str, words), "--quiet"]), capsys.readouterr()
    assert status == 0 and "arning" not in captured.err, captured.err
    return captured.out


@pytest.mark.slow
def test_from_the_shell_on_crops(tmp_path, capsys):
    for split, images in (("train", IMAGES), ("test", HALF)):
        (tmp_path / split / "face").mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / split / "face" / f"{number}.png")
    make_backbone().save(tmp_path / "backbone.keras")
    model = tmp_path / "model.keras"
    run(capsys, "train", tmp_path, "--backbone", tmp_path / "backbone.keras", "--out", model, "--epochs", 1)
    rows = json.loads(run(capsys, "predict", model, tmp_path / "test", "--format", "json"))
    assert [row["occluded_fraction"] for row in rows] == pytest.approx([0.5] * 8, abs=0.2)
    assert "AUROC" in run(capsys, "evaluate", model, tmp_path, "--max-images", 2, "--html", tmp_path / "report.html")


@pytest.mark.slow
def test_from_the_shell_on_frames(tmp_path, capsys, few_samples):
    rng = np.random.default_rng(0)
    path = save_frames((draw_frame(rng, 2, (48, 96), 32, classes=1) for _ in range(16)), tmp_path / "frames")
    make_backbone().save(tmp_path / "backbone.keras")
    saved = tmp_path / "model.keras"
    run(capsys, "train", path, "--backbone", tmp_path / "backbone.keras", "--out", saved, "--epochs", 1)
    run(capsys, "annotate", saved, path, "--out", tmp_path / "graded.json")
    model, frames = keras.saving.load_model(saved), data.read_boxes(path)
    shares = np.concatenate([model.explain_boxes(one.image, one.boxes).occluded_fraction for one in frames])
    grades = np.concatenate([one.grades for one in frames])
    assert model.num_classes == 1 and shares[grades > 0].mean() > shares[grades == 0].mean()
    plots.frame(model, frames[0].image, model.explain_boxes(frames[0].image, frames[0].boxes))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(3))
def test_classes_added_to_one_are_as_little_hidden_as_if_all_had_come_together(first):
    (images, labels), (new, _) = (draw_objects(count, size=32, seed=count) for count in (144, 60))
    (whole := make_model(class_names=[*"abcdef"])).adapt(images, labels, verbose=0)
    (one := make_model(class_names=["first"])).adapt(images[labels == first], 0 * labels[labels == first], verbose=0)
    # With one class, its own odds and the average class's are nearly one feature, so these weights nearly cancel.
    kernel = keras.ops.convert_to_numpy(one.head.occlusion_map.kernel)
    one.head.occlusion_map.kernel.assign(
        kernel + 3 * (np.arange(kernel.shape[1]) == 1) - 3 * (np.arange(kernel.shape[1]) == 0)
    )
    grown = one.add_classes(images[labels != first], labels[labels != first].astype(str).tolist(), verbose=0)
    found, expected = (model.explain(new).occluded_fraction.mean() for model in (grown, whole))
    assert abs(found - expected) < 0.08, (found, expected)
