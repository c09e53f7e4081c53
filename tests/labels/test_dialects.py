"""Label files as CVAT, supervision and trackers write them, and copies that say what was written into them."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import supervision
from label_files import touch

from keras_compnet import data
from keras_compnet.labels import writing
from keras_compnet.labels.formats.listed import Change

pytestmark = pytest.mark.tensorflow

FRAME = {"img1/000001.jpg": ""}
CORNERS = 'xtl="10" ytl="15" xbr="50" ybr="45"'


def copied(root, grades):
    data.write_boxes(data.read_boxes(root), root.with_name("copy"), grades)
    return data.read_boxes(root.with_name("copy"), root)


def mot(root, *endings, **files):
    rows = "".join(f"1,{track},10,15,40,30,{ending}".rstrip(",") + "\n" for track, ending in enumerate(endings))
    return touch(root / "set", **{"gt/gt.txt": rows}, **FRAME, **files)


@pytest.mark.parametrize(
    ("endings", "files", "labels", "grades"),
    [
        (["1,1,-1,-1", "1,3,0.5,-1"], {}, ["pedestrian", "car"], [-1, 2]),
        (["1,-4.2,7.1,0", "1,3,2,0.5"], {}, ["object", "object"], [-1, -1]),
        (["1,1,1,0", "1,4,0,2"], {}, ["pedestrian", "car"], [0, 2]),
        (["1,1,0,0", "1,2,0,1"], {"gt/labels.txt": "a\nb"}, ["a", "b"], [0, 1]),
        (["1,1,1", "1,2,1"], {"classes.txt": "a\nb\nc"}, ["b", "c"], [0, 0]),
        (["1,1,1", "1,3,1"], {"classes.txt": "a\nb\nc"}, ["a", "c"], [0, 0]),
        (["1,0,1", "1,1,1"], {"gt/labels.txt": "a\nb"}, ["a", "b"], [0, 0]),
        (["0.9,0,-1,-1", "0.8,2,-1,-1"], {}, ["0", "2"], [-1, -1]),
        (["0.9,2,-1,-1", "0.8,16,-1,-1"], {}, ["2", "16"], [-1, -1]),
        (["1,1,1", "1,2,1"], {"classes.txt": "1: a\n2: b\n3: c"}, ["a", "b"], [0, 0]),
        (["1,1,0.0", "1,1,1.0"], {"gt/labels.txt": "a"}, ["a", "a"], [1, 0]),
        (["1,1,0", "1,1,0.7"], {"gt/labels.txt": "a"}, ["a", "a"], [2, 1]),
    ],
)
def test_what_a_mot_row_ends_in(endings, files, labels, grades, tmp_path):
    [frame] = data.read_boxes(mot(tmp_path, *endings, **files))
    assert (frame.labels, frame.grades.tolist()) == (labels, grades)


@pytest.mark.parametrize("ending", ["", "1", "1,1", "1,1,-1", "1,-1,-1,-1", "1,3,-1,-1", "1,4,1,0"])
@pytest.mark.parametrize("separator", [",", " ", ", "])
def test_a_mot_row_of_any_length_takes_a_grade(ending, separator, tmp_path):
    path = (root := mot(tmp_path, ending, ending)) / "gt/gt.txt"
    path.write_text(path.read_text().replace(",", separator))
    [before], [after] = data.read_boxes(root), copied(root, [[2, -1]])
    assert after.grades.tolist() == [2, before.grades[1]] and after.labels == before.labels
    assert np.array_equal(after.boxes, before.boxes) and not after.ignored.any()


def test_a_file_with_no_room_for_a_grade_says_so(tmp_path):
    with pytest.raises(ValueError, match="no column"):
        copied(mot(tmp_path, "1,-4.2,7.1,0"), [[1]])


def test_the_frames_edge_hides_nothing_even_without_seqinfo(tmp_path):
    root = touch(tmp_path / "set", **{"gt/gt.txt": "1,1,80,15,40,30,1,1,0.5"}, **FRAME)
    assert [one[0].grades[0] for one in (data.read_boxes(root), copied(root, [[1]]))] == [0, 1]


@pytest.mark.parametrize("lines", [("a", "b"), ("name\na", "name\nb"), ("a/img1/000001.jpg", "/x/b/img1/000001.jpg")])
def test_lists_of_videos_or_of_their_frames_are_splits(lines, tmp_path):
    for name in "ab":
        touch(tmp_path / name, **{"gt/gt.txt": "1,1,10,15,40,30,1,1,1"}, **FRAME)
    touch(tmp_path, **{"train.txt": lines[0], "val.txt": lines[1]})
    assert [[x.path.parts[-3] for x in data.read_boxes(tmp_path, split=x)] for x in ("train", "valid")] == [
        ["a"],
        ["b"],
    ]


def cvat(root, body, meta="", images=("a.jpg",)):
    text = f"<annotations><meta><task>{meta}</task></meta>{body}</annotations>"
    return touch(root / "set", **{"annotations.xml": text}, **{f"images/{name}": "" for name in images})


def test_grouped_parts_of_one_class_are_one_object(tmp_path):
    shapes = (
        '<polygon label="car" group_id="1" occluded="0" points="10,10;20,10;20,30;10,30"/>'
        f'<box label="person" group_id="1" occluded="0" {CORNERS}/><box label="car" group_id="0" {CORNERS}/>'
        '<mask label="car" group_id="1" occluded="1" rle="0, 40" left="30" top="20" width="10" height="4"/>'
        '<polygon label="car" group_id="1" occluded="0" points="50,10;60,10;60,30;50,30"/>'
    )
    [frame] = data.read_boxes(root := cvat(tmp_path, f'<image id="0" name="a.jpg">{shapes}</image>'))
    assert (frame.labels, frame.boxes[0].tolist(), frame.grades[0]) == (["car", "person", "car"], [10, 10, 60, 30], 1)
    assert frame.masks[0].sum() == 200 + 40 + 200 and copied(root, [[0, -1, -1]])[0].grades[0] == 0


def test_a_teams_own_attribute_is_read_and_written_in_its_words(tmp_path):
    shapes = (
        f'<box label="a" occluded="0" {CORNERS}><attribute name="Occluded">{x}</attribute></box>' for x in ("yes", "no")
    )
    root = cvat(tmp_path, f'<image id="0" name="a.jpg">{"".join(shapes)}</image>')
    assert [one[0].grades.tolist() for one in (data.read_boxes(root), copied(root, [[0, 1]]))] == [[1, 0], [0, 1]]
    assert [x.text for x in ElementTree.parse(tmp_path / "copy/annotations.xml").iter("attribute")] == ["no", "yes"]


def track(frames):
    boxes = (f'<box frame="{at}" keyframe="{at == 0:d}" outside="0" occluded="0" {CORNERS}/>' for at in frames)
    return f'<track id="0" label="car">{"".join(boxes)}</track>'


@pytest.mark.parametrize(
    ("meta", "number", "images", "expected"),
    [
        ("<size>3</size>", 1, [f"frame_00000{at}.png" for at in (1, 2, 3)], "frame_000002.png"),
        ("<size>3</size>", 1, [f"frame_00000{at}.png" for at in (0, 1)], "frame_000001.png"),
        ("<size>2</size>", 1, ["cam_41.jpg", "cam_42.jpg"], "cam_42.jpg"),
        (
            "<size>2</size><start_frame>5</start_frame><frame_filter>step=3</frame_filter>",
            8,
            ["a.jpg", "b.jpg"],
            "b.jpg",
        ),
        ("<size>9</size>", 1, [f"frame_00000{at}.png" for at in (1, 2)], None),
        ("<size>2</size>", 1, ["9.jpg", "10.jpg"], None),
    ],
)
def test_which_image_a_frame_of_a_cvat_track_is(meta, number, images, expected, tmp_path):
    frames = data.read_boxes(cvat(tmp_path, track([number]), meta, images))
    if expected:
        assert frames[0].path.name == expected
    else:
        with pytest.raises(ValueError, match="from 0.*for images"):
            frames[0]


def test_images_from_1_are_refused_in_a_cvat_project_of_several_tasks(tmp_path):
    tasks = "".join(f"<task><id>{at}</id><size>2</size></task>" for at in (1, 2))
    text = f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{track([1])}</annotations>"
    touch(tmp_path, **{"annotations.xml": text, "frame_000001.png": "", "frame_000002.png": ""})
    with pytest.raises(ValueError, match="from 0"):
        data.read_boxes(tmp_path)[0]


@pytest.mark.parametrize(("change", "keys"), [(Change(1), "100110"), (Change(box=(1, 1, 9, 9)), "101110")])
def test_a_change_does_not_spread_along_a_cvat_track(change, keys, tmp_path):
    annotations = data.read_boxes(cvat(tmp_path, track(range(6)), images=[f"frame_00000{at}.png" for at in range(6)]))
    writing.write_whole_copy(annotations, writing.as_stored(annotations, {(3, 0): change}), tmp_path / "copy.xml")
    assert "".join(box.get("keyframe") for box in ElementTree.parse(tmp_path / "copy.xml").iter("box")) == keys


def test_supervisions_split_mask_is_one_object_and_a_real_crowd_stays_one(tmp_path):
    root, mask = touch(tmp_path / "set", **{"a.jpg": ""}), np.zeros((1, 60, 100), bool)
    mask[0, 15:45, 10:26] = mask[0, 15:45, 34:50] = True
    found = supervision.Detections(np.array([[10.0, 15, 50, 45]]), mask, class_id=np.array([0]))
    paths = [str(root / "a.jpg")]
    supervision.DetectionDataset(["car"], paths, {paths[0]: found}).as_coco(annotations_path=str(root / "l.json"))
    document, [frame] = json.loads((root / "l.json").read_text()), data.read_boxes(root)
    assert document["annotations"][0]["iscrowd"] == 1 and not frame.ignored[0] and np.array_equal(frame.masks, mask)
    document["categories"][0]["supercategory"] = "vehicle"
    (root / "l.json").write_text(json.dumps(document))
    assert copied(root, [[1]])[0].ignored[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", f"<annotation>{'<a>' * 5000}{'</a>' * 5000}</annotation>", "nested too deeply"),
        ("a.json", '{"images": ' + "[" * 50_000, "nested too deeply"),
        ("a.yaml", "names: " + "[" * 600, "nested too deeply"),
        ("task.zip", "PK", "Unpack it"),
    ],
    ids=["xml", "json", "yaml", "zip"],
)
def test_what_cannot_be_read_says_why(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.read_boxes(touch(tmp_path, **{name: text}) / name)
