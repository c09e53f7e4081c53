import numpy as np
import pytest
from label_files import write

from keras_compnet import data
from keras_compnet.labels import tracks
from keras_compnet.video.smoothing import smoothed
from keras_compnet.video.tracking import Tracker

pytestmark = pytest.mark.tensorflow


def box(left, top=0):
    return [left, top, left + 20, top + 20]


def tracked(frames, rate=25):
    tracker = Tracker(rate)
    found = [tracker.update(np.reshape(boxes, (-1, 4)).astype(float), at / rate) for at, boxes in enumerate(frames)]
    return [ids.tolist() for ids in found]


def test_a_track_has_its_first_box_survives_a_gap_and_follows_the_object_not_the_row():
    frames = [[box(0), box(90)], [box(88), box(2), box(40, 50)], [box(4)], [], [box(8), box(82)]]
    assert tracked(frames) == [[1, 2], [2, 1, -1], [1], [], [1, 2]]


def test_boxes_on_every_third_frame_or_of_a_time_lapse_are_tracked():
    assert tracked([[box(0)], [], [], [box(3)], [], [], [box(6)]])[::3] == [[1]] * 3
    assert tracked([[box(0)], [box(1)], [box(2)]], rate=0.1) == [[1]] * 3


def test_the_stream_is_smoothed_as_the_audit_smooths_and_looks_only_a_little_ahead(tmp_path):
    rng = np.random.default_rng(0)
    [frame] = data.read_boxes(write("mot", tmp_path, {"0": [("car", (1, 1, 9, 9), 0)]})).listed
    present = [np.flatnonzero(rng.random(4) < 0.7) - 1 for _ in range(80)]
    frames = [(ids, rng.random(len(ids))) for ids in present]
    boxes = ([frame.boxes[0]._replace(track=track) for track in ids] for ids in present)
    listed = [frame._replace(time=time, boxes=own) for time, own in enumerate(boxes)]
    places = [(time, row) for time, ids in enumerate(present) for row in range(len(ids))]
    raw = np.concatenate([shares for _, shares in frames])

    unread = iter(frames)
    stream = smoothed(unread, lambda frame: frame)
    assert next(stream)[0] is frames[0] and len(list(unread)) >= 70
    found = np.concatenate([shares for _, shares in smoothed(frames, lambda frame: frame)])
    np.testing.assert_allclose(found, tracks.smoothed(raw, listed, places))
    assert np.abs(found - raw).max() > 0.3
