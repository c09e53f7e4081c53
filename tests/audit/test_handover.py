"""The copy of the labels with their doubts, as our readers, Datumaro and FiftyOne read it."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from label_files import FORMATS, VIDEO_FORMATS, Box, write
from reviews import review_of

from keras_compnet import data
from keras_compnet.audit.handover import TASK_LABELS, write_handover
from keras_compnet.audit.queues import queues_of

pytestmark = pytest.mark.tensorflow
FRAMES = dict.fromkeys("ab", (Box("car", (10, 10, 40, 50), 0), Box("bus", (60, 10, 110, 50), 1)))
MISSING = {"xmin": 30, "ymin": 55, "xmax": 60, "ymax": 75, "label": "car", "missing_doubt": 0.75, "track_id": None}


def handed_over(kind, home):
    review = review_of(data.read_boxes(write(kind, home / "set", FRAMES)))
    review.rows[0]["class_doubt"], review.missing, review.missing_frames = 0.5, [MISSING], [1]
    write_handover(review, queues_of(review, None), home / "doubts")
    [labels] = (file for file in (home / "doubts").rglob("*.*") if file.name != TASK_LABELS)
    return labels, review.annotations[0].path.parent


@pytest.mark.parametrize("kind", FORMATS + VIDEO_FORMATS)
def test_the_copy_has_every_box_and_the_task_declares_its_attributes(kind, tmp_path):
    copy = data.read_boxes(*handed_over(kind, tmp_path))
    boxes = [list(one.edges) for one in FRAMES["a"]]
    assert [frame.boxes.tolist() for frame in copy] == [boxes, [*boxes, [30, 55, 60, 75]]]
    task = {one["name"]: one["attributes"] for one in json.loads((tmp_path / "doubts" / TASK_LABELS).read_text())}
    for name in ("car", "bus"):
        kinds = {one["name"]: one["input_type"] for one in task[name]}
        assert kinds.items() >= {"doubt": "text", "doubt_score": "number", "suggestion": "text"}.items()


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """FiftyOne keeps its data sets in MongoDB, and this is the address of a private one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--dbpath", tmp_path_factory.mktemp("database"), "--port", str(port), "--nounixsocket"
    with subprocess.Popen(["mongod", *options], stdout=subprocess.DEVNULL) as server:
        yield f"mongodb://127.0.0.1:{port}"
        server.terminate()


@pytest.mark.slow
@pytest.mark.skipif("COMPNET_IMPORTERS" not in os.environ, reason="needs Datumaro, FiftyOne and MongoDB")
@pytest.mark.parametrize(
    ("reader", "kind"),
    [
        *(("datumaro", x) for x in ("coco", "cvat", "cvat_video", "yolo")),
        *(("fiftyone", x) for x in ("coco", "cvat", "mot")),
    ],
)
def test_other_tools_read_the_doubts(reader, kind, database, tmp_path):
    command = os.environ["COMPNET_IMPORTERS"], Path(__file__).with_name("importers.py"), reader
    private = {"FIFTYONE_DATABASE_URI": database, "FIFTYONE_DO_NOT_TRACK": "true"}
    done = subprocess.run(
        [*command, *handed_over(kind, tmp_path)], env=os.environ | private, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    rows = sorted(
        (label, doubt, float(score), text or "")
        for label, doubt, score, text in json.loads(done.stdout.splitlines()[-1])
    )
    assert [row[:3] for row in rows] == [("bus", "none", 0)] * 2 + [
        ("car", "class", 0.5),
        ("car", "missing", 0.75),
        ("car", "none", 0),
    ]
    assert rows[2][3] == "class bus"
