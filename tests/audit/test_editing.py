"""Boxes that people add and delete, in every format."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from label_files import FORMATS, VIDEO_FORMATS, Box, touch, write
from reviews import suggestion

from keras_compnet import data, evaluation
from keras_compnet.labels import finding, tracks
from keras_compnet.labels.formats.listed import Change

pytestmark = pytest.mark.tensorflow
CAR, BUS, NEW = Box("car", (10, 10, 40, 50), 0), Box("bus", (60, 10, 110, 50), 0), (30.0, 56.0, 60.0, 76.0)


def addition(annotations, number, box=NEW, label="vélo", track=None, **more):
    frame = [*annotations.listed, *tracks.unlisted_frames(annotations.listed, annotations.format)][number]
    box = (np.divide(box, (120, 80) * 2) if frame.in_shares else np.array(box)).tolist()
    where = {"file": finding.file_name(annotations.layout, frame.source), "frame": frame.names[-1], "track": track}
    return where | {
        "added": box,
        "beside": [one.box for one in frame.boxes],
        "new": {"label": label, "box": box} | more,
    }


def deletion(annotations, place):
    return suggestion(annotations, place, Change(deleted=True))


def applied(home, *decisions, name="d.json", labels="set", out="fixed", images="set"):
    (home / name).write_text(json.dumps({"decisions": [{"accepted": True} | one for one in decisions]}))
    evaluation.apply_decisions(data.read_boxes(home / labels, home / images), home / name, home / out)
    return data.read_boxes(home / out, home / images)


def boxes(annotations):
    return [sorted(zip(frame.labels, map(tuple, frame.boxes.tolist()), strict=True)) for frame in annotations]


@pytest.mark.parametrize("kind", FORMATS + VIDEO_FORMATS)
def test_boxes_are_added_and_deleted_once_and_the_others_stay(kind, tmp_path):
    other = Box("vélo", (2, 60, 22, 78), 1)
    given = data.read_boxes(write(kind, tmp_path / "set", dict.fromkeys("abc", (CAR, BUS, other))))
    decisions = deletion(given, (0, 0)), deletion(given, (1, 1)), addition(given, 1, grade=1), addition(given, 2)
    fixed = applied(tmp_path, *decisions)
    car, bus, old, new = CAR[:2], BUS[:2], other[:2], ("vélo", NEW)
    assert boxes(fixed) == [[bus, old], [car, old, new], [bus, car, old, new]]
    assert np.sum(fixed[1].grades == 1) == 2 * (kind != "yolo")
    if kind in VIDEO_FORMATS:
        assert sorted(track for frame in fixed for track in frame.track_ids) == [0, 0, 1, 1, 2, 2, 2, 3, 4]
    if kind == "coco":
        assert len({one for frame in fixed for one in frame.ids}) == 9
    # The corrected labels take the place of the old ones, and the same decisions are applied to them.
    shutil.copytree(tmp_path / "fixed", tmp_path / "next", ignore=shutil.ignore_patterns(".*"))
    with pytest.warns(UserWarning, match="has a box by now"):
        decisions = [one | {"beside": []} for one in decisions]
        assert boxes(applied(tmp_path, *decisions, labels="next", out="again")) == boxes(fixed)


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo", "kitti", "cvat"])
def test_an_empty_frame_takes_a_box_and_another_loses_its_last(kind, tmp_path):
    given = data.read_boxes(write(kind, tmp_path / "set", {"a": [CAR], "b": [], "c": [BUS]}))
    fixed = applied(tmp_path, addition(given, 1, label="bus"), deletion(given, (2, 0)))
    assert boxes(fixed) == [[CAR[:2]], [("bus", NEW)], []]


@pytest.mark.parametrize("kind", VIDEO_FORMATS)
def test_a_gap_is_filled_in_its_track_even_where_the_frame_has_no_other_box(kind, tmp_path):
    moved = CAR._replace(edges=(16, 10, 46, 50))
    given = data.read_boxes(write(kind, tmp_path / "set", {"a": [CAR], "b": [CAR], "c": [], "d": [], "e": [moved]}))
    every = [*given.listed, *tracks.unlisted_frames(given.listed, given.format)]
    gaps = {at: box for at, [(box, length)] in tracks.gaps(every).items() if length == 2}
    assert [box.box[0] for box in gaps.values()] == pytest.approx([12, 14])
    added = [addition(given, at, box.box, "car", box.track) for at, box in gaps.items()]
    fixed = applied(tmp_path, *added, suggestion(given, (0, 0), Change(label="car")))
    assert [(*frame.track_ids, frame.boxes[0, 0]) for frame in fixed] == [(0, left) for left in (10, 10, 12, 14, 16)]


def test_cvat_does_not_interpolate_over_a_deleted_box_or_beyond_an_added_one(tmp_path):
    given = data.read_boxes(write("cvat_video", tmp_path / "set", dict.fromkeys("abcd", (CAR,))))
    applied(tmp_path, deletion(given, (0, 0)), deletion(given, (2, 0)), addition(given, 1))
    found = [
        [tuple(int(box.get(name)) for name in ("frame", "outside", "keyframe")) for box in track]
        for track in ElementTree.parse(tmp_path / "fixed/annotations.xml").findall("track")
    ]
    assert found == [[(1, 0, 1), (2, 1, 1), (3, 0, 1), (4, 1, 1)], [(1, 0, 1), (2, 1, 1)]]


def test_deleting_one_of_two_equal_boxes_twice_leaves_the_other(tmp_path):
    given = data.read_boxes(write("kitti", tmp_path / "set", {"a": [CAR, CAR, BUS]}))
    assert boxes(applied(tmp_path, decision := deletion(given, (0, 1)))) == [[BUS[:2], CAR[:2]]]
    shutil.copytree(tmp_path / "fixed", tmp_path / "next", ignore=shutil.ignore_patterns(".*"))
    assert boxes(applied(tmp_path, decision, labels="next", out="again")) == [[BUS[:2], CAR[:2]]]


def test_what_one_person_deletes_or_adds_and_another_does_not_stays_as_it_was(tmp_path):
    given = data.read_boxes(write("coco", tmp_path / "set", {"a": [CAR, BUS]}))
    applied(tmp_path, deletion(given, (0, 0)), addition(given, 0, grade=1))
    others = suggestion(given, (0, 0), Change(label="vélo")), addition(given, 0) | {"accepted": False}
    with pytest.warns(UserWarning) as caught:
        assert boxes(applied(tmp_path, *others, name="other.json")) == [[BUS[:2], ("vélo", CAR.edges)]]
    assert [str(one.message)[:24] for one in caught] == ["Conflict on the deletion", "Conflict on the addition"]


YOLO = {"data.yaml": "names: [a, b]\n", "images/0.png": ""}
PLAIN = "1 0.375 0.825 0.25 0.25"


@pytest.mark.parametrize(
    ("files", "last"),
    [
        (YOLO | {"labels/0.txt": "0 .1 .1 .3 .1 .3 .3 .1 .4"}, "1 0.25 0.7 0.5 0.7 0.5 0.95 0.25 0.95"),
        (
            YOLO | {"labels/0.txt": "0 .2 .2 .1 .1 .2 .2 2", "data.yaml": "names: [a, b]\nkpt_shape: [1, 3]"},
            f"{PLAIN} 0 0 0",
        ),
        (YOLO | {"labels/0.txt": "0 .2 .2 .1 .1 0.9 7\r\n"}, f"{PLAIN} 1.0 8\r"),
        ({"img1/000001.png": "", "gt/gt.txt": "1;4;2;2;9;9"}, "1;5;30;56;30;20"),
        (
            {"0.png": "", "a.csv": 'id,path,label,"bbox xyxy",note\n7,0.png,b,"[1, 2, 9, 9]",x'},
            '8,0.png,b,"[30, 56, 60, 76]",',
        ),
        (
            {"0.png": "", "a.csv": "path,label,xmin,ymin,xmax,ymax,width,height\n0.png,b,1,2,9,9,8,7"},
            "0.png,b,30,56,60,76,30,20",
        ),
    ],
)
def test_a_new_row_is_of_the_kind_that_the_others_are(files, last, tmp_path):
    name = next(name for name in files if name.endswith((".txt", ".csv")))
    columns = {"xmin,ymin,xmax,ymax": "bbox xyxy"} if "xyxy" in files[name] else None
    given = data.read_boxes(touch(tmp_path / "set", **files), columns=columns)
    decision = addition(given, 0, label="object" if given.format == "mot" else "b") | {"accepted": True}
    (tmp_path / "d.json").write_text(json.dumps({"decisions": [decision]}))
    assert evaluation.apply_decisions(given, tmp_path / "d.json", tmp_path / "fixed") == 1
    *kept, added, end = (tmp_path / "fixed" / name).read_bytes().decode().split("\n")
    assert (added, end) == (last, "") and len(kept) == len(files[name].splitlines())
