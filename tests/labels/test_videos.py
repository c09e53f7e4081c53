"""MOT, CVAT and tracks."""

from xml.etree import ElementTree

import numpy as np
import pytest
from label_files import VIDEO_FORMATS, Box, touch, write
from PIL import Image

from keras_compnet import data
from keras_compnet.labels import tracks, writing
from keras_compnet.labels.formats.listed import Change

pytestmark = pytest.mark.tensorflow

BOXES = [Box("car", (20 * track, 10, 20 * track + 18, 50)) for track in range(6)]
VIDEO = {str(time): BOXES for time in range(5)}


@pytest.mark.parametrize("kind", VIDEO_FORMATS)
def test_a_track_stays_on_one_side_of_the_validation_split(kind, tmp_path):
    for path in write(kind, tmp_path, VIDEO).rglob("*.png"):
        Image.fromarray(np.tile(np.arange(120, dtype="uint8") // 20, (80, 1))).save(path)
    frames = data.read_boxes(tmp_path)
    assert [frame.track_ids.tolist() for frame in frames] == [list(range(6))] * 5
    assert data.to_detections(frames[0], ["car"]).tracker_id.tolist() == list(range(6))
    splits = data.from_boxes(frames, image_size=(8, 8), validation_split=0.34)
    train, held = ({int(x[0, 0, 0]) for batch, _ in part for x in batch} for part in (splits.train, splits.validation))
    assert len(held) == 2 and train == set(range(6)) - held
    middles = {int(x.pixels[0, int(x.box[::2].mean()), 0]) for x in splits.train.instance_bank.objects}
    assert middles == train


def test_videos_are_grouped_whole_where_there_are_enough(tmp_path):
    for name in ("MOT17-02-DPM", "MOT17-02-SDP", "MOT17-04-DPM"):
        write("mot", tmp_path / name, VIDEO)
    listed = data.read_boxes(tmp_path).listed
    assert [set(frame) for frame in tracks.groups(listed, 2)] == [{0}] * 10 + [{1}] * 5
    assert tracks.groups(listed, 3) == [list(range(6))] * 10 + [list(range(6, 12))] * 5


def test_smoothing_drops_a_spike_keeps_a_step_and_stays_in_its_track(tmp_path):
    listed = data.read_boxes(write("mot", tmp_path, {str(time): BOXES[:2] for time in range(8)})).listed
    places, shares = [(time, track) for time in range(8) for track in (0, 1)], np.zeros((8, 2))
    shares[3, 0], shares[4:, 1] = 0.9, 1
    found = tracks.smoothed(shares.ravel(), listed, places).reshape(8, 2)
    np.testing.assert_allclose(found.T, [[0] * 8, [0, 0, 0, 0.2, 0.8, 1, 1, 1]])


def test_the_challenges_own_rows(tmp_path):
    rows = "2,4,10,10,20,40,1,1,0.5\n2,5,-10,10,20,40,1,1,0.5\n2,6,1,1,9,9,0,7,1\n2,7,1,1,9,9,0,12,-1\n"
    touch(tmp_path, **{"gt/gt.txt": rows, "det/det.txt": "2,-1,1,1,9,9,0.3,-1,-1,-1", "img1/00000002.jpg": ""})
    [frame] = annotations = data.read_boxes(tmp_path)
    assert frame.labels == ["pedestrian", "pedestrian", "static person", "reflection"] and not annotations.visible_only
    # What is out of the frame is not occluded.
    assert (frame.grades.tolist(), frame.ignored.tolist()) == ([2, 0, 0, -1], [False, False, False, True])
    assert data.read_boxes(tmp_path / "det/det.txt")[0].labels == ["object"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"gt.txt": "1,1,10,5,10,20,1,1,86"}, "share from 0 to 1"),
        ({"gt.txt": "1,1,10,5,10,20,1,14,1"}, "labels.txt"),
        ({"gt.txt": "1;1;10,5;5;10;20;1;1;1"}, "decimal points"),
        ({"gt.txt": "1\t1\t10,5\t5\t10\t20\t1\t1\t1"}, "decimal points"),
        ({"gt.txt": "1,1,,5,10,20,1,1,1"}, "no empty value"),
        ({"gt.txt": "1,1,10,5,10,20,1,1,1\n2,1,10,5,5,10,20,1,1,1"}, "line 2"),
        ({"gt.txt": "1,1,10,5,10,20,1,1,1", "img1/000000.jpg": ""}, "counts frames from 1"),
        ({"gt.txt": "1,1,10,5,10,20,1,1,1", "img1/0000.jpg": ""}, "counts frames from 1"),
    ],
)
def test_a_mot_file_that_could_be_misread_is_refused(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.read_boxes(touch(tmp_path, **files))


def test_a_mot_copy_differs_only_in_visibility(tmp_path):
    path = write("mot", tmp_path / "set", VIDEO) / "gt/gt.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").replace(b",", b", "))
    data.write_boxes(data.read_boxes(tmp_path / "set"), tmp_path / "copy", [[0, 1, 2, -1, 0, 0]] * 5)
    before, after = (
        [x.rsplit(b",", 1) for x in one.read_bytes().splitlines(True)] for one in (path, tmp_path / "copy/gt/gt.txt")
    )
    assert [row[0] for row in after] == [row[0] for row in before]
    assert [row[1] for row in after[:4]] == [b" 1\r\n", b" 0.75\r\n", b" 0.3\r\n", b" 1\r\n"]


def test_cvats_other_shapes(tmp_path):
    shapes = (
        '<mask label="a" occluded="1" rle="1, 2, 2, 1" left="10" top="20" width="3" height="2"/>'
        '<polygon label="b" occluded="0" points="10,10;30,5;50,10;40,40;20,40"/>'
        '<ellipse label="c" cx="50" cy="30" rx="20" ry="10" rotation="90"/>'
        '<box label="d" xtl="30" ytl="25" xbr="70" ybr="35" rotation="270.00"/><polyline label="e" points="1,1;5,5"/>'
    )
    image = f'<image id="0" name="x/a.jpg" subset="Validation" width="100" height="60">{shapes}</image>'
    touch(tmp_path, **{"annotations.xml": f"<annotations>{image}</annotations>", "images/Validation/x/a.jpg": ""})
    with pytest.warns(UserWarning, match="'polyline': 1"):
        [frame] = data.read_boxes(tmp_path, split="valid")
    assert frame.boxes.tolist() == [[10, 20, 13, 22], [10, 5, 50, 40], [40, 10, 60, 50], [45, 10, 55, 50]]
    assert np.argwhere(frame.masks[0]).tolist() == [[20, 11], [20, 12], [21, 12]] and frame.grades.tolist()[:2] == [
        1,
        0,
    ]
    assert frame.masks[2].sum() == pytest.approx(np.pi * 200, rel=0.02)


def test_a_cvat_copy_declares_visibility_and_makes_changed_shapes_key_frames(tmp_path):
    annotations = data.read_boxes(write("cvat_video", tmp_path / "set", VIDEO))
    edits = writing.as_stored(annotations, {(1, 0): Change(2, visibility=0.4)})
    writing.write_whole_copy(annotations, edits, tmp_path / "copy.xml")
    root = ElementTree.parse(tmp_path / "copy.xml").getroot()
    first, second = root.findall("track[@id='0']/box")[:2]
    assert [(x.get("keyframe"), x.get("occluded"), x.findtext("attribute")) for x in (first, second)] == [
        ("0", "0", None),
        ("1", "1", "0.4"),
    ]
    assert [x.findtext("attributes/attribute/name") for x in root.iter("label")] == ["visibility"] * 3
