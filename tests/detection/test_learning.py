"""How a detector learns, and how it is scored."""

import json

import keras
import numpy as np
import pytest
from conftest import make_model
from golden import make

from keras_compnet import data
from keras_compnet.detection.proposals import needs_tiles, stages_of
from keras_compnet.evaluation import detector_baseline, evaluate_detection
from keras_compnet.structures import geometry
from keras_compnet.synthetic.frames import draw_frame, save_frames

pytestmark = pytest.mark.tensorflow


def saved(folder, count, objects=2, classes=3, seed=5, keep=lambda frame: True):
    rng = np.random.default_rng(seed)
    drawn = (draw_frame(rng, objects, (96, 160), 48, classes=classes) for _ in range(count))
    return save_frames(filter(keep, drawn), folder)


def test_the_frames_stay_on_disk_and_what_is_not_trained_on_is_marked(tmp_path):
    document = json.loads((path := saved(tmp_path, 12)).read_text())
    document["annotations"] = document["annotations"][:-2]
    document["annotations"][0]["iscrowd"] = 1
    path.write_text(json.dumps(document))
    boxes = data.from_boxes(path, class_names=["car", "bus"], image_size=(32, 32), validation_split=0.3)
    every, train = (one.instance_bank.frames for one in (boxes.all, boxes.train))
    assert len(every) == 12 and every[0].labels[0] == -1 and not len(every[-1].labels) and len(train) < 12
    for one in every[1:]:
        assert one.labels.tolist() == [{"car": 0, "bus": 1}.get(name, -1) for name in one.load().labels]


def test_the_scores_of_known_detections(adapted_model, tmp_path):
    labels = data.read_boxes(saved(tmp_path, 10))
    model, by_image = make.unfitted(class_names=["boat", "bus"]), {one.image.tobytes(): one for one in labels}

    def oracle(shift=0.0, clear_only=False, false=0):
        def detect(image):
            frame = by_image[image.tobytes()]
            rows = (frame.grades == 0) | (not clear_only)
            # The model lacks cars, so calling one a boat must cost nothing.
            found = [(box + shift * (box[2] - box[0]) * np.r_[1, 0, 1, 0], int(name == "bus"), 0.5)
                     for box, name in zip(frame.boxes[rows], np.array(frame.labels)[rows], strict=True)]  # fmt: skip
            return zip(*found, *[([0, 0, 2, 2], label, 0.9) for label in (0, 1)] * false, strict=True)

        return detect

    others = {"all": oracle(), "shifted": oracle(0.2), "clear": oracle(clear_only=True), "noisy": oracle(false=2)}
    report = evaluate_detection(model, labels, others | {"none": lambda image: ([], [], [])}, verbose=0)
    rows = {row["detector"]: row for row in report.rows}
    assert [rows["all"][name] for name in ("ap", "recall_clear", "recall_partly", "recall_largely")] == [1, 1, 1, None]
    assert (rows["shifted"]["ap50"], rows["shifted"]["ap75"]) == (1, 0)
    assert (rows["clear"]["recall_clear"], rows["clear"]["recall_partly"]) == (1, 0)
    assert rows["noisy"]["recall_clear"] == 0 < rows["noisy"]["ap50"] < 0.5 and rows["none"]["ap"] == 0
    assert sum(report.objects.values()) == sum(name != "car" for one in labels for name in one.labels)
    with pytest.raises(ValueError, match="none of the model's classes"):
        evaluate_detection(adapted_model, labels, others)


def test_a_backbone_of_one_size_runs_on_tiles():
    layers = [keras.layers.Conv2D(6, 8, 8), keras.layers.Reshape((16, 6)), keras.layers.Reshape((4, 4, 6), name="grid")]
    fixed = make_model(backbone=keras.Sequential([keras.Input((32, 32, 3)), *layers]), feature_layers=["grid"])
    assert needs_tiles(fixed.extractor) and not needs_tiles(make_model().extractor)
    images = np.random.default_rng(0).uniform(0, 255, (2, 64, 96, 3)).astype("float32")
    grids = stages_of(fixed.extractor, images, tiled=True)
    assert [tuple(grid.shape[1:3]) for grid in grids] == [(8, 12), (4, 6), (2, 3)]
    np.testing.assert_allclose(grids[0], layers[0](images), atol=1e-2)


@pytest.mark.slow
@pytest.mark.traced
def test_clean_frames_teach_it_to_find_hidden_objects_better_than_the_baseline(tmp_path):
    model = make.with_detector(trained=False)
    boxes = data.from_boxes(saved(tmp_path / "train", 60, 1), image_size=(32, 32))
    model.compile()
    model.fit(boxes.train, verbose=0)
    baseline = {"Baseline": detector_baseline(model, boxes, verbose=0)}
    ours, plain = evaluate_detection(model, saved(tmp_path / "test", 40, 3, seed=6), baseline, verbose=0).rows
    assert ours["ap50"] > max(plain["ap50"], 0.6) and ours["recall_partly"] > plain["recall_partly"] + 0.05


@pytest.mark.slow
@pytest.mark.traced
def test_added_classes_are_detected_and_the_old_ones_still_are(detecting, tmp_path):
    path = saved(tmp_path / "new", 100, 1, 4, keep=lambda frame: frame.labels[0] == 3)
    grown = detecting.add_classes(data.from_boxes(path, image_size=(32, 32)).train, verbose=0)
    grown.save(tmp_path / "grown.keras")
    grown, rng, met = keras.saving.load_model(tmp_path / "grown.keras"), np.random.default_rng(9), {}
    for frame in (draw_frame(rng, 1, (96, 160), 48, classes=4) for _ in range(48)):
        found = grown.detect(frame.image)
        right = found.labels.tolist() == frame.labels.tolist() and geometry.iou(found.boxes, frame.boxes)[0] > 0.5
        met.setdefault(frame.labels[0] == 3, []).append(right)
    assert np.mean(met[True]) > 0.7 and np.mean(met[False]) > 0.7


@pytest.mark.slow
def test_classes_from_crops_wait_for_their_frames_and_a_tuned_backbone_is_learnt_anew(detecting, few_samples, tmp_path):
    images, labels = make.IMAGES[make.LABELS == 3], ["locomotive"] * 24
    with pytest.warns(UserWarning, match="only after `learn_scenes`"):
        assert detecting.add_classes(images, labels, verbose=0).detector.known.sum(axis=1).tolist() == [3, 0]
    frames = data.from_boxes(saved(tmp_path / "new", 8, 1, 1), image_size=(32, 32), visible_only=True)
    renamed = detecting.add_classes(frames.train, class_names=["ship"], verbose=0)
    assert renamed.detector.known.tolist() == [[1, 1, 1, 0], [0, 0, 0, 1]] and not renamed.visible_only
    model = make.unfitted(class_names=["boat", "bus", "car"], detector=True, trainable_backbone=True)
    boxes = data.from_boxes(saved(tmp_path, 10), image_size=(32, 32))
    model.compile()
    model.fit(boxes.train, verbose=0)
    before = model.detector.get_weights()
    model.fit(boxes.train, verbose=0)
    assert model.has_detector and not model.detector.stale.numpy()
    assert any((old != new).any() for old, new in zip(before, model.detector.get_weights(), strict=True))
