"""Folders as tools and people really leave them: each is read whole, or the error names the cause."""

import json

import numpy as np
import pytest
from label_files import touch
from PIL import Image

from keras_compnet import data

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("error::UserWarning")]

ROW, KITTI = "0 0.3 0.5 0.4 0.5", "Car 0 1 0 10 15 50 45 1 1 1 1 1 1 0"
BOX = [10, 15, 50, 45]


def voc(extra="", name="car"):
    edges = "<xmin>10</xmin><ymin>15</ymin><xmax>50</xmax><ymax>45</ymax>"
    return f"<annotation><object><name>{name}</name>{extra}<bndbox>{edges}</bndbox></object></annotation>"


def coco(*entries, name="a.jpg", **top):
    rows = [{"image_id": 1, "category_id": 1, "bbox": [10, 15, 40, 30]} | one for one in entries or [{}]]
    images = [{"id": 1, "file_name": name, "width": 100, "height": 60}]
    return json.dumps({"images": images, "annotations": rows, "categories": [{"id": 1, "name": "car"}]} | top)


def pairs(*names, labels="labels", images="images", text=ROW, suffix="txt"):
    """A label file and an image for each of `names`, in which `*` stands for their folders."""
    names = [name if "*" in name else f"*/{name}" for name in names]
    return {f"{name.replace('*', labels)}.{suffix}": text for name in names} | {
        f"{name.replace('*', images)}.jpg": "" for name in names
    }


def stems(path, **options):
    return "".join(sorted(frame.path.stem for frame in data.read_boxes(path, **options)))


def rows(path, **options):
    frames = data.read_boxes(path, **options)
    return [row for x in frames for row in zip(x.labels, x.boxes.round().tolist(), x.grades.tolist(), strict=True)]


AB, VOC_AB = pairs("a", "b"), pairs("a", "b", labels="Annotations", images="JPEGImages", text=voc(), suffix="xml")
KITTI_AB = pairs("training/*/a", "training/*/b", labels="label_2", images="image_2", text=KITTI)
LISTS = {"train.txt": "./images/a.jpg", "val.txt": "./images/b.jpg"}
DAY_NIGHT = pairs("day/*/a", "night/*/b")


@pytest.mark.parametrize(
    "files",
    [
        AB | LISTS,
        AB | LISTS | {"data.yaml": "train: train.txt\nval: val.txt\nnc: 1"},
        AB
        | {
            "one.txt": "/else/images/a.jpg",
            "two.txt": "C:\\x\\b.JPG",
            "set.yml": "Train: one.txt\nvalidation: two.txt",
        },
        AB | {"splits/train_list.txt": "a\n", "splits/eval_list.txt": "b\r\n"},
        AB | {"trainval.txt": "a\nb", "val.txt": "b"},
        DAY_NIGHT | {"data.yaml": "names: [x]\ntrain: /content/set/day/images\nval: D:\\set\\night"},
        DAY_NIGHT | {"data.yaml": "names: [x]\npath: ../gone\ntrain: day\nval: [night/images]\ntest: ../test/images"},
        AB | {"x.txt": "data/images/a.jpg", "y.txt": '"b.jpg"', "obj.data": "train = data/x.txt\nvalid=data/y.txt"},
        VOC_AB | {"ImageSets/Main/car_train.txt": "a.jpg 1", "ImageSets/Main/car_val.txt": "b.jpg -1"},
        {"labels/a.txt": ROW, "labels/b.txt": ROW, "images/train/a.jpg": "", "images/val/b.jpg": ""},
        {"l.csv": "path,x1,y1,x2,y2\ntrain/a.jpg,1,1,9,9\ntest/b.jpg,1,1,9,9", "train/a.jpg": "", "test/b.jpg": ""},
        pairs("train_set/a", "holdout/b"),
        pairs("TrainData/*/a", "dev/*/b", labels="Labels", images="Images"),
        pairs("train/a", "val/b") | {"images/val/a.jpg": "", "val.txt": "images/val/a.jpg\nimages/val/b.jpg"},
        VOC_AB
        | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b", "ImageSets/Main/trainval.txt": "a\nb"}
        | {"ImageSets/Main/train_val.txt": "a -1", "ImageSets/Segmentation/val.txt": "a"},
        {f"VOCdevkit/VOC2007/{name}": text for name, text in VOC_AB.items()}
        | {"VOCdevkit/VOC2007/ImageSets/Main/trainval.txt": "a", "VOCdevkit/VOC2007/ImageSets/Main/test.txt": "b"},
        KITTI_AB
        | {"ImageSets/train.txt": "a", "ImageSets/val.txt": "b", "ImageSets/test.txt": "a", "testing/image_2/a.jpg": ""}
        | {"training/calib/a.txt": "P0: " + "7.2e+02 " * 12},
        {"train.json": coco(), "val.json": coco(name="b.jpg"), "images/a.jpg": "", "images/b.jpg": ""},
        {"x.json": coco(), "y.json": coco(name="b.jpg"), "images/a.jpg": "", "images/b.jpg": ""} | LISTS,
        {"l.csv": "path,x1,y1,x2,y2,Split\na.jpg,1,1,9,9,Train\nb.jpg,1,1,9,9,val", "a.jpg": "", "b.jpg": ""},
    ],
)
def test_splits_are_told_apart(files, tmp_path):
    touch(tmp_path, **files)
    assert [stems(tmp_path, split=split) for split in ("train", "test", "all")] == ["a", "b", "ab"]


@pytest.mark.parametrize(
    ("files", "folder"),
    [(AB | LISTS, "labels"), (KITTI_AB | {"ImageSets/train.txt": "a", "ImageSets/val.txt": "b"}, "training/label_2")],
)
def test_a_folder_of_labels_is_split_by_the_lists_above_it(files, folder, tmp_path):
    touch(tmp_path, **files)
    assert [stems(tmp_path / folder, split=split) for split in ("train", "test")] == ["a", "b"]


def test_valid_is_its_own_split_and_several_folders_may_be_one(tmp_path):
    touch(tmp_path, **pairs("train2007/a", "train2012/day/b", "val2012/c", "test2007/d"))
    assert [stems(tmp_path, split=split) for split in ("train", "valid", "test")] == ["ab", "c", "d"]
    assert stems(tmp_path / "labels/val2012", split="test") == stems(tmp_path / "labels/val2012") == "c"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (DAY_NIGHT, "has no test split"),
        (pairs("train/a", "extra/b"), r"in no split.*extra.b\.txt"),
        (AB | {"data.yaml": "train: images\nval: images"}, "held out too"),
        (AB | {"train.txt": "a\nb", "test.txt": "b"}, "held out too"),
        (AB | {"data.yaml": "train: /x/one\nval: /x/two"}, "/x/one"),
        (AB | {"train.txt": "0\n", "val.txt": "1\n"}, r"train\.txt lists '0'"),
        (DAY_NIGHT | {"data.yaml": "train: [day/images, nigth/images]"}, "nigth"),
        (DAY_NIGHT | {"a.yaml": "train: day\nval: night", "b.yaml": "train: night\nval: day"}, "different splits"),
        (pairs("day/a", "night/a") | {"val.txt": "a.jpg"}, "could mean"),
    ],
)
def test_splits_that_are_not_understood_are_refused(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.read_boxes(touch(tmp_path, **files), split="test")
    assert len(data.read_boxes(tmp_path, split="all")) == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (DAY_NIGHT | {"data.yaml": "train: day\nnames: [x]\nother: night"}, r"1 frame\(s\) are in no split.*night"),
        (pairs("a") | {"b.json": '{"shapes": [], "imagePath": "b.jpg"}'}, r"Passed over 1 file.*b\.json"),
    ],
)
def test_what_is_not_read_is_reported(files, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        assert stems(touch(tmp_path, **files)) == "a"


def test_two_formats_side_by_side_need_a_choice(tmp_path):
    touch(tmp_path, **{"a.xml": voc(), "a.jpg": "", "b.txt": ROW, "b.jpg": "", "sub/c.txt": "", "sub/c.jpg": ""})
    with pytest.raises(ValueError, match=r"1 VOC, such as .*a\.xml; 1 YOLO.*`format`"):
        data.read_boxes(tmp_path)
    assert [stems(tmp_path, format=kind) for kind in ("voc", "YOLO")] == ["a", "bc"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (pairs("a") | {"street.yaml": "names:\n  0: bus"}, [("bus", BOX, -1)]),
        (pairs("a") | {"meta/Classes.txt": "bus\n\n"}, [("bus", BOX, -1)]),
        (
            pairs("x/a", "y/b") | {"labels/x/classes.txt": "bus", "labels/y/classes.txt": "car"},
            [("bus", BOX, -1), ("car", BOX, -1)],
        ),
        (pairs("a") | {"classes.txt": "0: bus\n1: car"}, [("bus", BOX, -1)]),
        *((pairs("a", text=f"{ROW} {more}"), [("0", BOX, -1)]) for more in ("0.91 1", "0.91 -1", "0.91 12.0", "7")),
        (pairs("a", text="0.0e+00\t3e-1\t.5\t+0.4\t0.5\r"), [("0", BOX, -1)]),
        (pairs("a", text=KITTI.replace(" 1 ", " 2.00 ", 1)), [("Car", BOX, 2)]),
        (pairs("a", text=voc("<Occluded>Yes</Occluded>").replace("object", "Object"), suffix="XML"), [("car", BOX, 1)]),
        (
            pairs(
                "a",
                suffix="xml",
                text=voc("<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"),
            ),
            [("car", [15, 10, 45, 50], -1)],
        ),
        ({"A.JPG": "", "l.json": coco({"attributes": {"Occluded": "Largely occluded"}})}, [("car", BOX, 2)]),
        (
            {
                "a.jpg": "",
                "l.csv": "file;class;tl_col;tl_row;br_col;br_row;occluded\n"
                + "".join(f"a.jpg;car;10;15;50;45;{x}\n" for x in ("2.0", "3,0", "partly", "NaN")),
            },
            [("car", BOX, grade) for grade in (2, 3, 1, -1)],
        ),
    ],
)
def test_names_boxes_and_grades_are_read_as_meant(files, expected, tmp_path):
    assert rows(touch(tmp_path, **files)) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (pairs("a") | {"data.yaml": "names: [bus]", "labels/classes.txt": "car"}, "'bus' in .*data.yaml, but 'car'"),
        (pairs("a") | {"classes.txt": "car\n\nbus"}, "line 2 is blank"),
        (pairs("a") | {"classes.txt": "car, bus"}, "line of its own"),
        (pairs("a", text=f"{ROW} 0.91 1.0"), "polygons of three points"),
        (pairs("a", text=f"{ROW} 1.57"), "A turned box"),
        (pairs("a", text=voc("<angle>0.5</angle>"), suffix="xml"), "unknown unit"),
        ({"l.csv": "path,x1,y1,x2,y2,rotation\na.jpg,1,1,9,9,30"}, "is turned"),
        (pairs("a") | pairs("test_1", text=f"class x y w h\n{ROW}"), r"test_1\.txt, line 1"),
        (pairs("a", text=ROW.replace(".", ",")), "decimal points"),
        (pairs("a", text=ROW.replace(" ", ",")), r"a\.txt, which begins '0,0\.3"),
        (pairs("a", text=f"{ROW} .1 .1 1 .2 .2 0"), "kpt_shape"),
        (pairs("a", text=f"traffic light {KITTI[4:]}"), "no space"),
        (pairs("a", text=voc("<occluded>a bit</occluded>"), suffix="xml"), "grade must be"),
        ({"l.json": coco({"bbox": [0.1, 0.25, 0.4, 0.5]})}, "not in shares"),
        ({"l.json": coco({"bbox": [40, 20, 90, 50]}, {"bbox": [60, 9, 80, 30]})}, "only as corners"),
        ({"l.json": coco({"bbox_mode": 0})}, "bbox_mode"),
        ({"l.json": coco()[:-9]}, "not JSON"),
        (
            {"a.jpg": "", "l.json": coco(), "old/l.json": coco({"bbox": [1, 1, 9, 9]}, name="../a.jpg")},
            "labels in both",
        ),
        ({"l.csv": "path,x1,y1,x2,y2,occluded\na.jpg,1,1,9,9,0.3"}, "line 2.*occluded="),
        ({"l.csv": "photo,a,b\n"}, r"If .*l\.csv lists the boxes"),
        ({"export.zip": ""}, r"Unpack .*export\.zip"),
        ({"Annotations/a.xml": voc(), "JPEGImages/b.jpg": "", "SegmentationClass/a.png": ""}, "found no image"),
    ],
)
def test_what_could_be_misread_names_its_cause(files, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        rows(touch(tmp_path, **files))


@pytest.mark.parametrize(("name", "text"), [("a.txt", ROW), ("a.txt", KITTI), ("a.json", coco())])
def test_another_encoding_is_the_cause_and_not_missing_labels(name, text, tmp_path):
    (tmp_path / name).write_text(text, "utf-16")
    with pytest.raises(ValueError, match="not UTF-8"):
        data.read_boxes(tmp_path)


def test_four_unnamed_columns_of_corners_are_not_passed_over(tmp_path):
    touch(tmp_path, **{"l.csv": "path,label,p,q,r,s\n" + "".join(f"a.jpg,x,{at},2,{at + 9},30\n" for at in range(5))})
    with pytest.raises(ValueError, match=r"\['p', 'q', 'r', 's'\].*may hold boxes"):
        data.from_csv(tmp_path / "l.csv")


def test_a_mask_of_cvats_brush_is_no_crowd(tmp_path):
    mask = {"iscrowd": 1, "segmentation": {"size": [60, 100], "counts": [600, 60, 5340]}}
    touch(tmp_path, **{"a.jpg": "", "l.json": coco(mask | {"attributes": {"occluded": False}}, mask)})
    [frame] = data.read_boxes(tmp_path)
    assert frame.ignored.tolist() == [False, True] and frame.masks[0, :, 10].all()


def test_boxes_that_fit_only_the_upright_photo_are_not_turned(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in "ab":
        Image.new("RGB", (100, 60)).save(tmp_path / f"{name}.jpg", exif=exif)
    touch(tmp_path, **{"a.json": coco({"bbox": [5, 65, 20, 30]}), "b.json": coco(name="b.jpg")})
    np.testing.assert_array_equal([frame.boxes[0] for frame in data.read_boxes(tmp_path)], [[5, 65, 25, 95], BOX])


@pytest.mark.parametrize("edge", ["1", "1.0"])
def test_a_triangle_that_ends_on_the_edge_is_no_tracked_box_among_polygons(edge, tmp_path):
    for name, row in {"a": f"0 0.1 0.25 0.5 0.25 0.3 {edge}", "b": "0 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5"}.items():
        (tmp_path / f"{name}.txt").write_text(row)
        Image.new("RGB", (100, 60)).save(tmp_path / f"{name}.jpg")
    frame = data.read_boxes(tmp_path)[0]
    np.testing.assert_allclose(frame.boxes, [[10, 15, 50, 60]])
    assert frame.track_ids.tolist() == [-1]
