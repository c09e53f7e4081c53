"""From an annotation file to grades, pictures and the command line's results."""

import csv
import dataclasses
import io
import json
import re

import keras
import label_files
import numpy as np
import pytest
import supervision
from conftest import make_backbone
from PIL import Image

from keras_compnet import data, evaluation, plots
from keras_compnet.audit import doubts, grading
from keras_compnet.cli import inputs
from keras_compnet.cli.arguments import parser
from keras_compnet.cli.main import main
from keras_compnet.frames import fitting as box_head
from keras_compnet.frames import mask_fitting as mask_head
from keras_compnet.structures.frames import GRADE_BORDERS
from keras_compnet.synthetic.frames import draw_frame, save_frames

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
HOSTILE = "=<script>x</script>/.."


def run(*words, status=0):
    assert main([str(word) for word in words]) == status


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """model.keras, from train/. In test/, box 0 has a hostile id, box 1 a wrong class and box 2 a class of no model."""
    home, rng = tmp_path_factory.mktemp("frames"), np.random.default_rng(0)
    save_frames((draw_frame(rng, 2, (56, 112), 40, classes=3) for _ in range(40)), home / "train")
    path = save_frames((draw_frame(rng, 2, (56, 84), 40, classes=3) for _ in range(8)), home / "test")
    document = json.loads(path.read_text())
    first, second, third = document["annotations"][:3]
    first["id"], second["category_id"], third["category_id"] = HOSTILE, (second["category_id"] + 1) % 3, 5
    path.write_text(json.dumps(document))
    make_backbone().save(home / "backbone.keras")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(box_head, "_MAX_SAMPLES", 64)
        patch.setattr(mask_head, "_EPOCHS", 4)
        run(
            "train",
            home,
            "--backbone",
            home / "backbone.keras",
            "--epochs",
            1,
            "--out",
            home / "model.keras",
            "--quiet",
        )
    return home


@pytest.fixture(scope="module")
def model(home):
    return keras.saving.load_model(home / "model.keras")


@pytest.fixture(scope="module")
def review(home, model):
    return evaluation.review_boxes(model, home / "test", verbose=0)


def test_train_learns_the_classes_and_the_frames(model):
    assert model.class_names == ["boat", "bus", "car"] and model.box_head.ready


@pytest.mark.slow
def test_frames_of_other_classes_are_refused(home, model):
    with pytest.raises(ValueError, match="has no class 'tram'"):
        model.learn_scenes(data.from_boxes(home / "test", class_names=["car", "bus", "tram"], image_size=(8, 8)))
    with pytest.raises(ValueError, match="what `data.from_boxes` returned"):
        model.learn_scenes(np.zeros((2, 32, 32, 3)))


def test_a_review_finds_the_wrong_class_and_grades_only_what_it_knows(review):
    assert [row["id"] for row in review.rows] == [HOSTILE, *map(str, range(1, 16))]
    assert "1" in [row["id"] for row in review.doubtful(4)] and review.rows[1]["class_doubt"] > 0.5
    assert (review.rows[2]["label"], review.rows[2]["model_grade"]) == ("truck", None)
    assert [one["grade"] for one in review.by_grade()] == [0, 1] and sum(x["boxes"] for x in review.by_grade()) == 15
    for row in review.rows[3:]:
        assert row["model_grade"] == np.searchsorted(review.thresholds, row["occluded_fraction"])
        assert (row["grade_doubt"] > 0) == (min(row["model_grade"], 1) != row["grade"])


def test_thresholds_part_the_grades_and_keep_their_defaults_without_them():
    shares, grades = np.repeat([0.1, 0.3, 0.9, 0.35], [9, 6, 6, 1]), np.repeat([0, 1, 2, 0], [9, 6, 6, 1])
    assert grading.fit_thresholds(shares, grades) == pytest.approx((0.2, 0.625))
    assert grading.fit_thresholds(shares, grades.clip(0, 1)) == pytest.approx((0.2, GRADE_BORDERS[1]))
    assert grading.fit_thresholds(shares, 0 * grades) == grading.fit_thresholds(0 * shares, grades) == GRADE_BORDERS
    assert [doubts.share_doubt(0.9, 1, (0.2, 0.6), two) for two in (False, True)] == pytest.approx([0.3, 0])


@pytest.mark.slow
def test_annotate_replaces_grades_when_told_and_writes_a_page(home, tmp_path):
    options = "--thresholds", 0.99, 0.99, "--doubtful", 4, "--no-keep-graded"
    run("annotate", home / "model.keras", home / "test", "--out", tmp_path / "graded.json", *options)
    before, after = (json.loads(path.read_text()) for path in (home / "test/instances.json", tmp_path / "graded.json"))
    for entry in before["annotations"][:2] + before["annotations"][3:]:
        entry["attributes"]["occluded"] = False
    assert after == before
    page = (tmp_path / "graded-doubtful.html").read_text(encoding="utf-8")
    assert "<script>x" not in page and "The page shows 4 of the 16 labelled boxes" in page


def test_annotate_fills_in_every_split_and_keeps_peoples_grades(home, tmp_path):
    boxes = [label_files.Box("car", (10, 10, 50, 50), grade) for grade in (2, -1)]
    for split in ("train", "valid", "test"):
        label_files.write("kitti", tmp_path / "set" / split, {split: boxes})
    run("annotate", home / "model.keras", tmp_path / "set", "--out", tmp_path / "copy", "--thresholds", 0.99, 0.99)
    again = data.read_boxes(tmp_path / "copy", tmp_path / "set", split="all")
    assert {one.path.stem: one.grades.tolist() for one in again} == dict.fromkeys(("train", "valid", "test"), [2, 0])


def test_grades_that_people_gave_are_kept_and_text_stays_text(home, review, tmp_path):
    review.write(tmp_path / "same.json")
    assert (tmp_path / "same.json").read_bytes() == (home / "test/instances.json").read_bytes()
    review.write(tmp_path / "table.csv")
    [first, *_] = again = data.read_boxes(tmp_path / "table.csv")
    assert len(again) == 8 and first.ids == [f"'{HOSTILE}", "1"]
    assert [grade for frame in again for grade in frame.grades] == [row["grade"] for row in review.rows]


def test_yolo_gets_a_table_beside_its_copy(model, tmp_path):
    evaluation.review_boxes(model, label_files.write("yolo", tmp_path / "set"), verbose=0).write(tmp_path / "copy")
    assert sorted(path.name for path in (tmp_path / "copy").glob("[!.]*")) == ["data.yaml", "labels", "occlusion.csv"]


@pytest.mark.slow
def test_predict_keeps_ids_and_frames_and_saves_masks(home, model, tmp_path, capsys):
    frame = data.read_boxes(home / "test")[0]
    rows = [["path", "id", "xmin", "ymin", "xmax", "ymax"], *([frame.path, *x] for x in np.c_[frame.ids, frame.boxes])]
    with open(tmp_path / "found.csv", "w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    capsys.readouterr()
    options = "--masks", tmp_path / "masks", "--overlays", tmp_path / "maps", "--visible-only", "--format", "json"
    run("predict", home / "model.keras", tmp_path / "found.csv", *options)
    results, found = (
        json.loads(capsys.readouterr().out),
        model.explain_boxes(frame.image, frame.boxes, visible_only=True),
    )
    for row, result in enumerate(results):
        assert (result["id"], result["label"]) == (frame.ids[row], model.class_names[found.labels[row]])
        assert (
            frame.path.samefile(result["path"]) and result["occluded_by"] == [*frame.ids, None][found.occluded_by[row]]
        )
        assert result["amodal_xmax"] == pytest.approx(found.amodal_boxes[row, 2], abs=0.01)
        np.testing.assert_array_equal(
            Image.open(result["mask"]), 255 * found.visible_masks[row] + 128 * found.hidden_masks[row]
        )
    assert sorted(path.name for path in tmp_path.glob("m*/*.png")) == ["0-mask-0.png", "0-mask-1.png", "0-overlay.png"]


@pytest.mark.slow
@pytest.mark.parametrize(("option", "rows"), [([], 16), (["--crops"], 8)])
def test_predict_takes_a_labelled_folder_as_boxes_unless_told(home, option, rows, capsys):
    capsys.readouterr()
    run("predict", home / "model.keras", home / "test", "--format", "csv", *option)
    assert len(list(csv.DictReader(io.StringIO(capsys.readouterr().out)))) == rows


@pytest.mark.slow
def test_evaluate_reports_by_grade(home, tmp_path, capsys):
    capsys.readouterr()
    run("evaluate", home / "model.keras", home, "--max-images", 3, "--format", "json", "--html", tmp_path / "a.html")
    captured = capsys.readouterr()
    report = json.loads(captured.out)
    [real] = [row for row in report["rows"] if row["level"] == "grade 1"]
    assert (real["images"], real["accuracy"]) == pytest.approx(
        [report["grades"][1][key] for key in ("boxes", "accuracy")]
    )
    assert re.search(r"left out: 1 other class, \d+ occluded", captured.err)
    assert "Labelled grade" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_class_folders_stay_so_beside_label_files_and_captions(tmp_path):
    label_files.write("coco", tmp_path / "set")
    assert inputs.holds_boxes(tmp_path / "set", "train")
    for name in ("cat", "dog"):
        (tmp_path / "set" / name).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / "set" / name / "a.png")
        (tmp_path / "set" / name / "a.txt").write_bytes(b"a caf\xe9 with one small animal")
    assert not any(inputs.holds_boxes(tmp_path / "set" / path, "train") for path in (".", "cat", "cat/a.txt"))
    (tmp_path / "set").rename(tmp_path / "train")
    (tmp_path / "train/cat/meta.json").write_text('{"images": 120, "categories": ["cat"]}')
    assert not any(inputs.holds_boxes(path, "train") for path in (tmp_path, tmp_path / "train/cat"))


def test_every_row_of_a_table_is_trained_on(tmp_path):
    label_files.write("coco", tmp_path)
    rows = [f"images/a.png,{label},1,1,9,9,{grade}" for label, grade in zip("abc", ("0", "2", ""), strict=True)]
    (path := tmp_path / "a.csv").write_text("\n".join(["path,label,xmin,ymin,xmax,ymax,occluded", *rows]))
    annotations = inputs.read_frames(path, parser().parse_args(["train", str(path)]), None)
    assert inputs.load_data(path, annotations, None).class_names == ["a", "b", "c"]


def test_the_picture_captions_each_box_and_tints_only_what_is_hidden(home, model):
    frame = next(
        one for one in data.read_boxes(home / "test") if model.explain_boxes(one.image, one.boxes).hidden_masks.any()
    )
    found = model.explain_boxes(frame.image, frame.boxes)
    [panel] = plots.frame(model, frame.image, found).axes
    for share, text in zip(found.occluded_fraction, panel.texts, strict=True):
        assert (f"{share:.0%} hidden" in text.get_text()) == (share >= 0.03)
    changed = (np.asarray(panel.images[0].get_array()) != frame.image).any(axis=-1)
    assert changed.any() and not (changed & ~found.hidden_masks.any(axis=0)).any()
    assert not plots.frame(model, frame.image, model.explain_boxes(frame.image, [])).axes[0].texts
    with pytest.raises(ValueError, match="of a frame of size"):
        plots.frame(model, frame.image[1:], found)


@pytest.mark.slow
def test_detections_go_both_ways(home, model):
    frame = data.read_boxes(home / "test")[1]
    boxes, labels = data.from_detections(data.to_detections(frame, model.class_names), model.class_names)
    assert np.array_equal(boxes, frame.boxes) and labels.tolist() == [-1, model.class_names.index(frame.labels[1])]
    found = model.explain_boxes(frame.image, boxes, labels)
    detections = data.to_detections(found, model.class_names, masks=True)[[1]]
    assert (
        np.array_equal(detections.mask, found.visible_masks[1:]) and detections["occluded_by"] == found.occluded_by[1]
    )
    assert not len(data.to_detections(model.explain_boxes(frame.image, detections[[]]), model.class_names))


def test_a_detectors_tracks_and_confidence_are_kept_and_unknown_names_are_reported(model):
    image, boxes = np.full((56, 84, 3), 99, np.uint8), np.array([[2.0, 2, 30, 30], [40, 9, 80, 50]])
    theirs = supervision.Detections(boxes, None, np.array([0.31, 0.62]), np.array([5, 5]), np.array([7, 9]))
    found = model.explain_boxes(image, theirs)
    plain = dataclasses.replace(found, detections=None)
    for ours in (
        data.to_detections(found, model.class_names),
        data.to_detections(plain, model.class_names, detections=theirs),
    ):
        assert (ours.tracker_id.tolist(), ours.confidence.tolist()) == ([7, 9], [0.31, 0.62])
        np.testing.assert_array_equal(ours["class_confidence"], found.probabilities.max(axis=1))
    theirs.data["class_name"] = np.array(["Car", "Bus"])
    with pytest.warns(UserWarning, match=r"No class name matches.*\['Bus', 'Car'\]"):
        assert data.from_detections(theirs, model.class_names)[1].tolist() == [-1, -1]
    assert data.from_detections(theirs, model.class_names, {"Car": "car"})[1].tolist() == [2, -1]
    assert data.from_detections(theirs, model.class_names, {5: "bus", "Car": "car"})[1].tolist() == [2, 1]
    assert data.from_detections(theirs, model.class_names, {"5": "bus"})[1].tolist() == [1, 1]
    with pytest.raises(ValueError, match="must lead to the model's classes"):
        data.from_detections(theirs, model.class_names, {"Car": "automobile"})


def test_a_detectors_whole_record_survives(model):
    image, boxes = np.full((56, 84, 3), 99, np.uint8), np.array([[2.0, 2, 30, 30], [40, 9, 40, 50]])
    own = {"class_name": np.array(["Car", "Bus"]), "rejected": np.array([3, 4]), "speed": np.array([1.5, 2.5])}
    mask = np.zeros((2, 56, 84), bool)
    mask[0, 5:20, 5:20] = True
    theirs = supervision.Detections(boxes, mask, class_id=np.array([17, 5]), data=own, metadata={"camera": 2})
    found = model.explain_boxes(image, theirs)
    ours = data.to_detections(found, model.class_names)
    for one in (ours, data.to_detections(found, model.class_names, detections=ours)):
        assert one.class_id.tolist() == [17, 5] and one.metadata == {"camera": 2} and np.array_equal(one.mask, mask)
        assert all(np.array_equal(one[key], values) for key, values in own.items()) and len(theirs.data) == 3
        assert one["compnet_class_name"].tolist() == [model.class_names[found.labels[0]], ""]
        assert one["compnet_rejected"].tolist() == [False, True] and "compnet_occluded_fraction" not in one.data
    ours.class_id[0] = ours["speed"][0] = 0
    assert theirs.class_id[0] == 17 and theirs["speed"][0] == 1.5


def test_predict_gives_a_box_of_no_area_an_empty_row(home, tmp_path, capsys):
    image = data.read_boxes(home / "test")[0].path
    (tmp_path / "a.csv").write_text(f"path,xmin,ymin,xmax,ymax\n{image},9,9,9,30\n{image},2,2,40,40\n")
    capsys.readouterr()
    run("predict", home / "model.keras", tmp_path / "a.csv", "--format", "json", "--overlays", tmp_path)
    first, second = json.loads(capsys.readouterr().out)
    assert list(first) == list(second) and first["occluded_fraction"] is None and second["occluded_fraction"] >= 0


@pytest.mark.slow
def test_captions_leave_a_crowd_visible_and_take_given_names(model):
    image, corners = np.full((300, 900, 3), 99, np.uint8), np.random.default_rng(0).uniform(0, (200, 100), (30, 2))
    found = model.explain_boxes(image, [*np.hstack([corners, corners + 30]), [700, 150, 800, 250]])
    figure = plots.frame(model, image, found, names=[None] * 30 + ["tram"])
    figure.draw_without_rendering()
    captions = [text.get_window_extent() for text in figure.axes[0].texts if ":" in text.get_text()]
    assert 1 <= len(captions) < 12 and all(one.shrunk(0.7, 0.7).count_overlaps(captions) <= 2 for one in captions)
    alone = plots.frame(model, image, model.explain_boxes(image, found.boxes[30:]), names=["tram"])
    assert alone.axes[0].texts[0].get_text().startswith("0: tram")
    with pytest.raises(ValueError, match="each of 31 boxes"):
        plots.frame(model, image, found, names=["tram"])
