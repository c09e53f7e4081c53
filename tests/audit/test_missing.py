"""Objects without a box, boxes without an object, and how many doubts are shown."""

import csv
import json

import numpy as np
import pytest
from conftest import make_backbone
from label_files import Box, write
from PIL import Image
from reviews import review_of

from keras_compnet import data, evaluation
from keras_compnet.audit import doubts, halves
from keras_compnet.audit.detections import Detections, Located
from keras_compnet.audit.queues import queues_of
from keras_compnet.audit.second_opinion import SecondOpinion
from keras_compnet.cli.main import main
from keras_compnet.labels.formats.listed import ListedBox
from keras_compnet.structures import geometry
from keras_compnet.synthetic.frames import draw_frame, save_frames
from keras_compnet.synthetic.objects import CLASS_NAMES

pytestmark = pytest.mark.tensorflow
REMOVED, CROWD, REPEATED, EMPTY = [5, 21, 38, 50], 12, 30, 44


def corners(entry):
    return np.r_[entry["bbox"][:2], np.add(entry["bbox"][:2], entry["bbox"][2:])]


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def background(entry):
    """A box of that size in the other half of the frame."""
    left, top, width, height = entry["bbox"]
    return entry | {"bbox": [0 if left + width / 2 > 80 else 160 - width, top, width, height]}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The detector boxes only the upper part of each object, and is as sure of a false box in every other frame."""
    home, rng = tmp_path_factory.mktemp("missing"), np.random.default_rng(0)
    path = save_frames((draw_frame(rng, 1, (56, 160), 40, classes=2) for _ in range(60)), home / "set")
    document = json.loads(path.read_text())
    (home / "truth.json").write_text(json.dumps(entries := document["annotations"]))
    found = [one | {"bbox": [*one["bbox"][:3], 0.45 * one["bbox"][3]]} for one in entries]
    found += map(background, found[::2])
    found += [one | {"category_id": 77} for one in map(background, entries[1:30:2])]
    (home / "found.json").write_text(json.dumps([one | {"score": rng.uniform(0.5, 1)} for one in found]))
    entries[CROWD]["iscrowd"] = 1
    more = [entries[REPEATED] | {"id": "again"}, background(entries[EMPTY + 1]) | {"id": "empty"}]
    path.write_text(json.dumps(document | {"annotations": [x for x in entries if x["id"] not in REMOVED] + more}))
    make_backbone().save(home / "backbone.keras")
    words = "--predictions", home / "found.json", "--backbone", home / "backbone.keras", "--no-masks", "--quiet"
    assert main([str(word) for word in ("audit", home / "set", "--out", home / "out", *words)]) == 0
    return home


def test_the_removed_objects_lead_the_queue_with_the_labels_kind_of_box_and_class(home):
    rows, truth = rows_of(home / "out/missing.csv"), json.loads((home / "truth.json").read_text())
    frames = [int(row["path"].rpartition("/")[2].removesuffix(".png")) for row in rows]
    # Some thirty false boxes have the same scores. A random backbone does not tell all of them from half an object.
    assert set(frames[:2]) < set(REMOVED) < set(frames[:7])
    for row, frame in ((rows[frames.index(frame)], frame) for frame in REMOVED):
        box = np.array([row[edge] for edge in ("xmin", "ymin", "xmax", "ymax")], float)
        assert geometry.iou(box, corners(truth[frame])) > 0.7
        assert row["label"] == CLASS_NAMES[truth[frame]["category_id"]]
    # Neither the crowd's object nor the class that never meets a label is asked about.
    assert not {at for at in frames if at % 2} - set(REMOVED)
    assert all(float(row["missing_doubt"]) < 0.2 for row, at in zip(rows, frames, strict=True) if at == CROWD)


def test_a_box_of_nothing_and_a_duplicate_are_doubted_most(home):
    rows = rows_of(home / "out/boxes.csv")
    assert max(rows, key=lambda row: float(row["empty_doubt"]))["id"] == "empty"
    assert [(row["id"], row["duplicate_of"]) for row in rows if row["duplicate_of"]] == [("again", str(REPEATED))]


def test_the_gap_in_a_track_is_proposed_unless_nothing_is_there(tmp_path):
    rng, rows = np.random.default_rng(1), []
    for track in range(12):
        frame = draw_frame(rng, 1, (56, 160), 40, classes=2)
        path = save_frames([frame] * 3, tmp_path / "set" / str(track))
        rows += [[f"{track}/images/{at}.png", "car", *frame.boxes[0], track, track] for at in range(3)]
        path.unlink()
    # The first two tracks skip their middle frame, in which only a speck has a box. The second is gone there.
    for at in (1, 4):
        rows[at][2:6], rows[at][6] = (0, 0, 4, 4), 99
    first = tmp_path / "set/1/images/1.png"
    image = data.read_image(first)
    image[:] = image[:, :1] if rows[3][2] > 9 else image[:, -1:]
    Image.fromarray(image).save(first)
    text = "\n".join(",".join(map(str, row)) for row in rows)
    (tmp_path / "set/a.csv").write_text(f"path,label,xmin,ymin,xmax,ymax,track_id,video\n{text}")
    review = evaluation.audit_boxes(
        tmp_path / "set", tmp_path / "out", backbone=make_backbone(), masks=False, verbose=0
    )
    found = {row["track_id"]: row["missing_doubt"] for row in review.missing}
    assert found[0] > 0.5 > found.get(1, 0) and (tmp_path / "out/missing.csv").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No box of")
def test_an_audit_without_a_detector_removes_the_files_of_an_earlier_one(home):
    copy, labels = home / "copy", data.read_boxes(home / "set")
    for predictions, names in ((home / "found.json", {"missing.csv"}), (None, set())):
        evaluation.audit_boxes(labels, copy, backbone=make_backbone(), predictions=predictions, masks=False, verbose=0)
        assert {file.name for file in copy.iterdir()} & {"missing.csv", "recall.html"} == names


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.filterwarnings("ignore:No box of")
def test_our_own_detector_finds_the_removed_objects(home, monkeypatch):
    monkeypatch.setattr(halves, "_SAMPLES", 1024)
    review = evaluation.audit_boxes(
        home / "set", home / "own", backbone=make_backbone(), detect=True, masks=False, verbose=0
    )
    assert len(set(review.missing_frames[:6]) & set(REMOVED)) >= 3


def test_an_object_behind_another_is_doubted_less_than_a_copy():
    boxes = np.array([[0.0, 0, 50, 50], [2, 0, 52, 50]])
    plain, behind = ListedBox("", "car", ()), ListedBox("", "car", (), grade=2)
    assert doubts.duplicate_doubts(boxes, [plain, plain], np.array([False, True]))[0].tolist() == [1, 0]
    assert doubts.duplicate_doubts(boxes, [plain._replace(grade=0), behind], np.ones(2, bool))[0].tolist() == [0, 0.25]


def test_a_detectors_class_and_box_join_the_evidence():
    box, labels = np.array([[10.0, 10, 50, 50]]), np.arange(40) % 2
    frames = [
        Located(at, np.array([0, 0, 99, 99]), box, np.zeros(1, bool), Detections.of(box, ["xy"[at % 2]], [0.9]))
        for at in range(40)
    ]
    labels[0], frames[1] = 1, frames[1]._replace(boxes=box + (16, 0, 16, 0))
    opinion = SecondOpinion(frames, [(at, 0) for at in range(40)])
    weights = opinion.class_weights(labels, 2, [])
    assert weights[0, 0] > 3 * weights[0, 1] and weights[3, 1] > 3 * weights[3, 0]
    found, better = opinion.box_doubts(np.full(40, 0.5), np.zeros((40, 4)))
    assert found[1] > 0.6 > 0.4 > found[2] and better[:3].tolist() == [[0] * 4, box[0].tolist(), [0] * 4]


@pytest.mark.parametrize(("errors", "shown"), [(0, 10), (5, 30), (60, 200)])
def test_the_queue_grows_with_the_number_of_errors(errors, shown, tmp_path):
    review = review_of(data.read_boxes(write("kitti", tmp_path, {"a": [Box("bus", (1, 1, 9, 9))] * 200})))
    for at, row in enumerate(review.rows):
        row["class_doubt"] = 0.95 if at < errors else 0.1
    queues = queues_of(review, None)
    assert len(queues.shown["class"]) == shown and ("--doubtful" in str(queues)) == (shown < 200)
    assert len(queues_of(review, 77).shown["class"]) == 77
