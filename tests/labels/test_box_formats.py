"""Label files as tools write them: reading, cutting crops, and writing grades back."""

import errno
import json
import shutil
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import label_files
import numpy as np
import pytest
import supervision
from label_files import FORMATS, FRAMES, Box, pixels, touch, write
from PIL import Image
from pycocotools.coco import COCO

from keras_compnet import data
from keras_compnet.frames import sampling as instances
from keras_compnet.labels import frames as frames_module

pytestmark = pytest.mark.tensorflow

SIZE = {"image_size": (16, 16)}
COCO_FILE = "annotations/instances_default.json"


def crops(splits):
    images, labels = map(np.concatenate, zip(*splits.all.as_numpy_iterator(), strict=True))
    return images, [splits.class_names[label] for label in labels]


def contents(annotations):
    return {one.path.stem: list(zip(one.labels, map(tuple, one.boxes.tolist()), strict=True)) for one in annotations}


EXPECTED = {name: [box[:2] for box in boxes] for name, boxes in FRAMES.items()}


def edit(path, old, new):
    assert old in (text := path.read_text(encoding="utf-8"))
    path.write_text(text.replace(old, new, 1), encoding="utf-8")


def edit_coco(root, change):
    document = json.loads((root / COCO_FILE).read_text(encoding="utf-8"))
    change(document)
    (root / COCO_FILE).write_text(json.dumps(document))


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_same_crops(kind, tmp_path):
    splits = data.from_boxes(write(kind, tmp_path), **SIZE)
    windows = pixels("a")[6:44, 10:51], pixels("a")[30:, :40], pixels("c")[10:60, 70:119], pixels("c")[20:70, 30:90]
    images, labels = crops(splits)
    np.testing.assert_array_equal(images, [data.resize_image(window, (16, 16)) for window in windows])
    assert labels == ["car", "bus", "vélo", "bus"] and isinstance(splits, data.Splits)
    assert {reason: count for reason, count in splits.left_out.items() if count} == {"tiny": 1}


@pytest.mark.parametrize("kind", FORMATS)
def test_files_saved_on_windows_read_the_same(kind, tmp_path):
    ids = [frame.ids for frame in data.read_boxes(write(kind, tmp_path))]
    for path in label_files.label_files(tmp_path):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    annotations = data.read_boxes(tmp_path)
    assert (annotations.format, [frame.ids for frame in annotations]) == (kind, ids)
    assert {"b.1": []} | contents(annotations) == EXPECTED


@pytest.mark.parametrize(
    ("kind", "moves", "path"),
    [
        ("coco", {}, COCO_FILE),
        ("coco", {"images": "train2017", COCO_FILE: "annotations/instances_train2017.json"}, "."),
        ("coco", {"images": "train", COCO_FILE: "train/_annotations.coco.json"}, "."),
        ("coco", {"images": "deep", "deep": "images/default"}, "."),
        ("voc", {}, "Annotations"),
        ("voc", {"Annotations": "JPEGImages"}, "JPEGImages"),
        ("yolo", {}, "data.yaml"),
        ("yolo", {}, "labels/train"),
        ("yolo", {"images/train": "train/images", "labels/train": "train/labels"}, "train"),
        ("yolo", {"images/train": "obj_train_data", "labels/train": "obj_train_data"}, "obj_train_data"),
        ("yolo", {"images/train": "obj_Train_data", "labels/train": "obj_Train_data"}, "."),
        ("yolo", {"images/train": "data", "labels/train": "data"}, "."),
        ("kitti", {"label_2": "default/label_2", "image_2": "default/image_2"}, "."),
        ("kitti", {}, "label_2"),
        ("kitti", {"label_2": "training/label_2", "image_2": "training/image_2"}, "."),
    ],
)
def test_the_layouts_that_tools_export(kind, moves, path, tmp_path):
    write(kind, tmp_path)
    for old, new in moves.items():
        if (tmp_path / old).is_dir():
            shutil.copytree(tmp_path / old, tmp_path / new, dirs_exist_ok=True)
            shutil.rmtree(tmp_path / old)
        else:
            (tmp_path / old).rename(tmp_path / new)
    if moves.get("images/train") == "data":
        edit(tmp_path / "data.yaml", "images/train", "data")
    assert contents(data.read_boxes(tmp_path / path)) == EXPECTED


@pytest.mark.parametrize("kind", FORMATS[:5])
def test_images_elsewhere_must_be_named(kind, tmp_path):
    [folder] = {path.parent for path in write(kind, tmp_path / "set").rglob("*.png")}
    folder.rename(tmp_path / "photos")
    with pytest.raises(ValueError, match="found no image 'a.*`images`"):
        data.from_boxes(tmp_path / "set")
    assert contents(data.read_boxes(tmp_path / "set", tmp_path / "photos")) == EXPECTED


def test_coco_ids_may_be_text_and_its_paths_those_of_another_machine(tmp_path):
    def change(document):
        for image in document["images"]:
            image.update(id=str(image["id"]), file_name="C:\\frames\\" + image["file_name"])
        document["annotations"][0].update(id="first", category_id=10.0)

    edit_coco(write("coco", tmp_path), change)
    annotations = data.read_boxes(tmp_path)
    assert contents(annotations) == EXPECTED and annotations[0].ids == ["first", "103"]


def test_yolo_polygons_scores_and_names(tmp_path):
    write("yolo", tmp_path, {"a": []})
    (tmp_path / "labels/train/a.txt").write_text("1 .1 .5 .5 .25 .75 1 .2 .9\n0.0 .5 .5 .5 .5 .93\n")
    edit(tmp_path / "data.yaml", "[bus, car, vélo]", "\n  0: no\n  1: 007")
    assert contents(data.read_boxes(tmp_path)) == {"a": [("007", (12, 20, 90, 80)), ("no", (30, 20, 90, 60))]}
    (tmp_path / "data.yaml").unlink()
    assert data.read_boxes(tmp_path)[0].labels == ["1", "0"]
    assert crops(data.from_boxes(tmp_path, class_names=["x", "y"], **SIZE))[1] == ["y", "x"]
    (tmp_path / "labels/train/classes.txt").write_text("traffic light\nstop sign\n")
    assert data.read_boxes(tmp_path)[0].labels == ["stop sign", "traffic light"]


ROW, XML, JSON = "0 .5 .5 .2 .2", "<annotation/>", '{"images": [{"id": 1, "file_name": "a.png"}]}'


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("labels/train2017/a.txt", "labels/val2017/b.txt", {}),
        ("labels/Train/a.txt", "labels/Test/b.txt", {}),
        ("obj_train_data/a.txt", "obj_valid_data/b.txt", {"train.txt": "data/obj_train_data/a.png"}),
        ("train/labels/a.txt", "valid/labels/b.txt", {"test/images/c.png": ""}),
        (
            "train/labels/a.txt",
            "valid/labels/b.txt",
            {"data.yaml": "names: [x]\ntrain: ../train/images\nval: ../valid/images\ntest: ../test/images"}
            | {"../train/labels/c.txt": ROW},
        ),
        (
            "annotations/instances_train2017.json",
            "annotations/instances_val2017.json",
            {"annotations/captions_val2017.json": JSON},
        ),
        (
            "Annotations/a.xml",
            "Annotations/b.xml",
            {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b", "ImageSets/Main/car_test.txt": "a 1"},
        ),
    ],
)
def test_splits_never_mix(train, test, others, tmp_path):
    root, text = tmp_path / "set", {"txt": ROW, "xml": XML, "json": JSON}[train.rpartition(".")[2]]
    touch(root, **{train: text, test: text}, **others)
    files = [data.read_boxes(root, split=split).layout.files for split in ("train", "test")]
    assert files == [[root / train], [root / test]]
    (root / test).unlink()
    with pytest.raises(ValueError, match="train split alone"):
        data.read_boxes(root, split="test")


def test_only_notes_are_passed_over(tmp_path):
    touch(
        tmp_path, **{"README.roboflow.txt": "Some words", "license_plate.txt": ROW, "licence.txt": ROW, "test1.txt": ""}
    )
    assert len(data.read_boxes(tmp_path)) == 3


def test_keypoints_are_no_polygon_and_a_turned_box_gives_the_one_around_it(tmp_path):
    root = write("yolo", tmp_path / "pose", {"a": []})
    (root / "labels/train/a.txt").write_text("0 .5 .5 .5 .5 .4 .4 2 .6 .6 2")
    with pytest.raises(ValueError, match="kpt_shape"):
        data.read_boxes(root)
    edit(root / "data.yaml", "names", "kpt_shape: [2, 3]\nnames")
    assert data.read_boxes(root)[0].boxes.tolist() == [[30, 20, 90, 60]]
    root = write("coco", tmp_path / "turned", {"a": [Box("car", (30, 30, 70, 50))]})
    edit_coco(root, lambda document: document["annotations"][0]["attributes"].update(rotation=270))
    assert data.read_boxes(root)[0].boxes.tolist() == [[40, 20, 60, 60]]


@pytest.mark.parametrize(
    ("labels", "listed", "present"), [("a", "cam1/a.png", "cam2/a.png"), ("instances_val", "a.png", "train/a.png")]
)
def test_a_namesake_does_not_stand_in_for_a_missing_image(labels, listed, present, tmp_path):
    touch(tmp_path, **{f"{labels}.json": JSON.replace("a.png", listed), f"images/{present}": ""})
    with pytest.raises(FileNotFoundError, match="found no image"):
        data.read_boxes(tmp_path / f"{labels}.json")[0]


# The stated size cannot tell the stored form of orientations 2 to 4 from the upright one.
@pytest.mark.parametrize(
    ("drawn_on", "orientation"), [("upright", one) for one in range(1, 9)] + [("stored", one) for one in range(5, 9)]
)
def test_a_rotated_jpeg_gives_the_object(orientation, drawn_on, tmp_path):
    stored, exif = np.zeros((80, 120, 3), np.uint8), Image.Exif()
    stored[8:32, 16:64], exif[0x0112] = 255, orientation
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif, quality=95)
    image = stored if drawn_on == "stored" else data.read_image(tmp_path / "a.jpg")
    left, top, right, bottom = Image.fromarray(image[..., 0] > 128).getbbox()
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": image.shape[1], "height": image.shape[0]}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}],
        "categories": [{"id": 1, "name": "white"}],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    [frame] = data.read_boxes(tmp_path / "a.json")
    assert tuple(frame.boxes[0]) == Image.fromarray(frame.image[..., 0] > 128).getbbox()


def test_a_resized_image_scales_its_boxes_and_a_cropped_one_is_refused(tmp_path):
    path = write("voc", tmp_path) / "JPEGImages/c.png"
    Image.new("RGB", (60, 40)).save(path)
    with pytest.warns(UserWarning, match="boxes are scaled"):
        assert data.read_boxes(tmp_path)[2].boxes[2].tolist() == [15, 10, 45, 35]
    Image.new("RGB", (100, 80)).save(path)
    with pytest.raises(ValueError, match=r"c\.xml: c\.png is said to be 120x80, but is 100x80"):
        data.from_boxes(tmp_path)


@pytest.mark.parametrize(
    ("kind", "file", "old", "new", "message"),
    [
        ("coco", COCO_FILE, '"image_id": 20', '"image_id": 21', r"annotations\[2\]: its image_id 21"),
        ("coco", COCO_FILE, '"category_id": 17', '"category_id": 2', r"annotations\[2\]: its category_id 2"),
        ("coco", COCO_FILE, "40.5", "NaN", r"annotations\[0\]: `bbox` must be finite"),
        ("coco", COCO_FILE, "40.5", "-4", r"annotations\[0\]: a box has a negative"),
        ("coco", COCO_FILE, "40.5,", "", r"annotations\[0\]: `bbox` must be \[x"),
        ("coco", COCO_FILE, '"id": 10,', '"id": 0,', r"images\[1\]: an earlier entry"),
        ("coco", COCO_FILE, "40.5,", "40.5,,", r"json, line \d+: this is not JSON"),
        ("voc", "Annotations/c.xml", "<xmax>6</xmax>", "", r"c.xml, object 2: it lacks \['bndbox/xmax"),
        ("voc", "Annotations/c.xml", "119.4", "119,4", "c.xml, object 1: .* decimal points"),
        ("voc", "Annotations/c.xml", "</object>", "", "c.xml is not well-formed"),
        ("yolo", "labels/train/c.txt", "\n1 ", "\n7 ", "c.txt, line 2: 7 is not a class number"),
        ("yolo", "labels/train/c.txt", "0.025000", "25", "c.txt, line 2: .* not pixels"),
        ("yolo", "labels/train/c.txt", " 0.025000", "", "c.txt, line 2: a YOLO row"),
        ("kitti", "label_2/c.txt", "car 0.00 0", "car 0.00 5", "c.txt, line 2: the occlusion grade"),
        ("kitti", "label_2/c.txt", "car 0.00 0", "car 0", "c.txt, line 2: a KITTI row has 15"),
        ("kitti", "label_2/c.txt", "car", "Car", "c.txt: The labels 'car' and 'Car' look like one class"),
    ],
)
def test_a_broken_file_names_the_entry(kind, file, old, new, message, tmp_path):
    edit(write(kind, tmp_path) / file, old, new)
    with pytest.raises(ValueError, match=message):
        data.from_boxes(tmp_path)


def test_what_is_left_out_is_counted(tmp_path):
    def change(document):
        document["annotations"][0]["iscrowd"] = 1
        document["annotations"][1]["ignore"] = True

    whole = (10, 10, 60, 60)
    boxes = [Box("car", whole)] * 3 + [Box("car", whole, 1), Box("bus", whole), Box("car", (130, 0, 190, 50))]
    edit_coco(write("coco", tmp_path, {"a": boxes, "b": boxes[:2]}), change)
    (tmp_path / "images/b.png").write_bytes(b"broken")
    with pytest.raises(ValueError, match="b.png.*skip_broken"):
        data.from_boxes(tmp_path)
    with pytest.warns(UserWarning, match="Skipped.*b.png"):
        splits = data.from_boxes(tmp_path, class_names=["car"], skip_broken=True, **SIZE)
    assert splits.left_out == {"crowd": 1, "ignore": 1, "other class": 1, "occluded": 1, "tiny": 1, "broken": 2}
    with pytest.warns(UserWarning, match="Skipped.*b.png"):
        occluded = data.from_boxes(tmp_path, grades=[1], skip_broken=True, **SIZE)
    assert crops(splits)[1] == ["car"] and len(crops(occluded)[1]) == 1
    with pytest.raises(ValueError, match="No box is left.*'other class': 6"):
        data.from_boxes(tmp_path, class_names=["Car"])


def test_a_class_with_no_box_left_is_dropped_and_the_rest_are_renumbered(tmp_path):
    boxes = [Box("bus", (5, 5, 50, 50), 2), Box("car", (60, 5, 110, 50)), Box("DontCare", (0, 0, 99, 70), -1)]
    splits = data.from_boxes(write("kitti", tmp_path, {"a": boxes}), **SIZE)
    assert splits.class_names == crops(splits)[1] == ["car"]
    assert [one.label for one in splits.train.instance_bank.objects] == [0]


def many(count):
    return {f"{number}": [Box("car", (5, 5, 50, 50)), Box("bus", (60, 5, 110, 50))] for number in range(count)}


def test_a_frame_is_decoded_once_and_stays_on_one_side(tmp_path, monkeypatch):
    decoded, decode = [], frames_module.decode_oriented
    monkeypatch.setattr(frames_module, "decode_oriented", lambda *given: decoded.append(given[1]) or decode(*given))
    splits = data.from_boxes(write("yolo", tmp_path, many(8)), validation_split=0.25, **SIZE)
    everything = [image.tobytes() for image in crops(splits)[0]]
    held = [everything.index(image.tobytes()) // 2 for images, _ in splits.validation for image in images.numpy()]
    assert len(held) == 4 and len(set(held)) == 2 and sum(len(labels) for _, labels in splits.train) == 12
    assert len(decoded) == len(set(decoded)) == 8
    assert len(splits.train.instance_bank.objects) == 12


def test_memory_does_not_grow_with_the_frames(tmp_path, monkeypatch):
    for limit in ("_OBJECTS", "_BACKGROUNDS"):
        monkeypatch.setattr(instances, limit, 8)
    peaks = []
    for count in (20, 120):
        write("kitti", tmp_path / str(count), many(count))
        # Only a second load is measured, since the first may import modules or grow one of Python's own tables.
        data.from_boxes(tmp_path / str(count), image_size=(128, 128))
        tracemalloc.start()
        data.from_boxes(tmp_path / str(count), image_size=(128, 128))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.2 * 200 * 128 * 128 * 3


GRADES = [[2, -1], [], [0, 1, 0]]


def copy_with_grades(kind, tmp_path):
    occluded = {name: [box._replace(grade=1) for box in boxes] for name, boxes in FRAMES.items()}
    root = write(kind, tmp_path / "set", occluded if kind != "voc" else FRAMES)
    annotations = data.read_boxes(root)
    data.write_boxes(annotations, tmp_path / "copy", GRADES)
    again = data.read_boxes(tmp_path / "copy", annotations[0].path.parent)
    assert contents(again) == EXPECTED
    return root, tmp_path / "copy", [frame.grades.tolist() for frame in again]


def test_a_coco_copy_changes_only_the_attribute(tmp_path):
    root, copy, grades = copy_with_grades("coco", tmp_path)
    expected = json.loads((root / COCO_FILE).read_text(encoding="utf-8"))
    for place in (2, 4):
        expected["annotations"][place]["attributes"]["occluded"] = False
    assert COCO(copy / COCO_FILE).dataset == expected and grades == [[1, 1], [], [0, 1, 0]]


def test_a_voc_copy_changes_only_the_element(tmp_path):
    root, copy, grades = copy_with_grades("voc", tmp_path)
    copy = copy / "Annotations"
    assert grades == [[1, -1], [], [0, 1, 0]]
    for path in copy.iterdir():
        tree = ElementTree.parse(path).getroot()
        for one in tree.findall("object[occluded]"):
            one.remove(one.find("occluded"))
        assert ElementTree.tostring(tree) == ElementTree.tostring(
            ElementTree.parse(root / "Annotations" / path.name).getroot()
        )
        assert "<!-- kept -->" in path.read_text(encoding="utf-8")
    theirs = [
        supervision.DetectionDataset.from_pascal_voc(str(root / "JPEGImages"), str(x))
        for x in (root / "Annotations", copy)
    ]
    assert theirs[0].annotations == theirs[1].annotations and sum(map(len, theirs[1].annotations.values())) == 5


def test_a_kitti_copy_changes_only_the_grade(tmp_path):
    root, copy, grades = copy_with_grades("kitti", tmp_path)
    assert grades == [[2, 1], [], [0, 1, 0]]
    assert (copy / "label_2/a.txt").read_bytes() == (root / "label_2/a.txt").read_bytes().replace(
        b"0.00 1", b"0.00 2", 1
    )
    assert np.loadtxt(copy / "label_2/c.txt", usecols=2, encoding="utf-8").tolist() == [0, 1, 0]


def test_a_yolo_copy_is_the_same_bytes(tmp_path):
    root, copy, _ = copy_with_grades("yolo", tmp_path)
    before, after = ({x.relative_to(at): x.read_bytes() for x in label_files.label_files(at)} for at in (root, copy))
    assert before == after
    folders = root / "images/train", copy / "labels/train", copy / "data.yaml"
    theirs = supervision.DetectionDataset.from_yolo(*map(str, folders))
    assert sum(map(len, theirs.annotations.values())) == 5


def test_the_original_is_never_replaced(tmp_path):
    annotations = data.read_boxes(write("kitti", tmp_path))
    before = [path.read_bytes() for path in label_files.label_files(tmp_path)]
    for path, grades, message in [
        ("image_2/../label_2", GRADES, "would replace"),
        (".", GRADES, "would replace"),
        ("one.txt", GRADES, "needs a folder"),
        ("copy", GRADES[:2], "every box"),
        ("copy", [[0, 0], [], [0, 0.4, 0]], "A grade is"),
    ]:
        with pytest.raises(ValueError, match=message):
            data.write_boxes(annotations, tmp_path / path, grades)
    assert [path.read_bytes() for path in label_files.label_files(tmp_path)] == before


def test_a_copy_inside_the_data_set_is_not_read_as_more_labels(tmp_path):
    data.write_boxes(data.read_boxes(write("kitti", tmp_path)), tmp_path / "label_2/graded", GRADES)
    assert [frame.grades.tolist() for frame in data.read_boxes(tmp_path)] == [[0, 0], [], [0, 0, 0]]
    assert data.read_boxes(tmp_path / "label_2/graded", tmp_path)[0].grades.tolist() == [2, 0]


@pytest.mark.parametrize("failing", ["a.txt", "b.1.txt", "c.txt"])
def test_a_failed_write_leaves_the_old_copy_whole(failing, tmp_path, monkeypatch):
    def replace(path, target, original=Path.replace):
        if path.name == failing:
            raise OSError(errno.ENOSPC, "full")
        return original(path, target)

    annotations, copy = data.read_boxes(write("kitti", tmp_path / "set")), tmp_path / "copy"
    data.write_boxes(annotations, copy, [[1] * len(one) for one in GRADES])
    (touch(copy / "label_2", **{"mine.md": "kept"}) / "b.1.txt").unlink()
    monkeypatch.setattr(Path, "replace", replace)
    before = {path: path.is_file() and path.read_bytes() for path in copy.rglob("label_2/*")}
    with pytest.raises(OSError, match="Cannot write"):
        data.write_boxes(annotations, copy, GRADES)
    assert {path: path.is_file() and path.read_bytes() for path in copy.rglob("label_2/*")} == before


def test_a_slice_can_be_loaded(tmp_path):
    assert crops(data.from_boxes(data.read_boxes(write("voc", tmp_path))[:2], **SIZE))[1] == ["car", "bus"]


def test_a_csv_of_boxes_needs_no_labels(tmp_path):
    write("coco", tmp_path)
    (tmp_path / "b.csv").write_text("image;x1;y1;x2;y2;id\nimages/a.png;1;2;30;40;k\nimages/c.png;1;2;3,5;4;\n")
    annotations = data.read_boxes(tmp_path / "b.csv")
    assert contents(annotations) == {"a": [("", (1, 2, 30, 40))], "c": [("", (1, 2, 3.5, 4))]}
    assert [frame.ids for frame in annotations] == [["k"], ["1"]]
    with pytest.raises(ValueError, match="b.csv: box k of images.a.png has no label"):
        data.from_boxes(annotations)
