"""A detector's recall by occlusion, on detections whose true recall is known."""

import json

import numpy as np
import pytest
from label_files import NAMES, Box, write
from reviews import review_of
from scipy import stats

from keras_compnet import data, evaluation, plots
from keras_compnet.audit.recall import estimate, size_weights
from keras_compnet.audit.recall_page import recall_page

pytestmark = pytest.mark.tensorflow
BOXES = [Box("car", (5, 5, 35, 35), 0), Box("car", (45, 5, 75, 35), 1), Box("bus", (80, 40, 110, 70), 2)]


def test_a_detector_that_misses_only_small_objects_has_one_recall_at_every_level():
    rng = np.random.default_rng(0)
    levels = rng.integers(3, size=6000)
    sizes = np.exp(rng.normal(4 - 0.4 * levels, 0.5))
    found, weights = rng.random(6000) < np.clip(sizes / 80, 0, 1), size_weights(sizes, levels)
    plain, fixed = np.transpose(
        [(found[own].mean(), np.average(found[own], weights=weights[own])) for own in levels == np.c_[:3]]
    )
    assert np.ptp(plain) > 0.3 and np.ptp(fixed) < 0.05


def test_levels_without_a_size_in_common_get_no_figure():
    weights = size_weights(np.r_[np.arange(20), 100 + np.arange(20)], np.repeat([0, 1], 20))
    assert estimate(np.ones(40, bool), weights, np.arange(40))["recall"] is None


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_the_interval_is_clopper_pearsons_and_a_track_counts_once(hits):
    found, expected = np.arange(20) < hits, stats.binomtest(hits, 20).proportion_ci()
    for copies in (1, 9):
        result = estimate(np.tile(found, copies), np.ones(20 * copies), np.tile(np.arange(20), copies))
        assert (result["low"], result["high"]) == pytest.approx(expected)


def results(path, classes, frames=range(10)):
    """It finds every clear car, half of the others, and calls one bus in ten a bus and two a car."""
    rows = [
        {"image_id": 10 * at, "category_id": classes[name], "bbox": [*edges[:2], 30, 30], "score": score}
        for at in frames
        for name, edges, score in [("car", BOXES[0].edges, 0.9)]
        + [("car", BOXES[1].edges, 0.4)] * (at % 2)
        + [("bus" if at == 0 else "car", BOXES[2].edges, 0.9)] * (at < 3)
    ]
    path.write_text(json.dumps(rows))
    return path


def overall(report):
    return {row["level"]: round(row["recall"], 2) for row in report.rows if row["label"] is None}


@pytest.mark.parametrize("kind", ["coco", "kitti"])
def test_people_give_the_levels_and_a_wrong_class_is_a_miss(kind, tmp_path):
    labels = write(kind, tmp_path / "set", {str(10 * at): BOXES for at in range(10)})
    # COCO's results have the labels' own numbers. KITTI has none, so what they stand for must be learnt.
    file = results(tmp_path / "found.json", {name: 3 + 7 * NAMES.index(name) for name in NAMES})
    report = evaluation.recall_by_occlusion(labels, file)
    expected = {"clear": 1, "occluded": 0.3} if kind == "coco" else {"clear": 1, "partly": 0.5, "largely": 0.1}
    assert overall(report) == expected and len(report.misses) == 14 and report.false_in_a_frame == 0.2
    assert sum(overall(evaluation.recall_by_occlusion(labels, file, threshold=0.5)).values()) < 1.11
    assert len(plots.recall_by_occlusion(report).axes[0].patches) == sum(x["recall"] is not None for x in report.rows)
    report.misses[0]["label"] = "<b>"
    assert (page := recall_page(report)).count("<figure") == 14 and "<b>" not in page


def test_the_model_grades_only_what_people_did_not_and_a_split_without_detections_is_left_out(tmp_path):
    boxes = [BOXES[0], BOXES[1]._replace(grade=3)]
    write("kitti", tmp_path / "set/val", {str(10 * at): boxes for at in range(10)})
    write("kitti", tmp_path / "set/train", {str(at): boxes for at in range(1, 5)})
    review = review_of(data.read_boxes(tmp_path / "set", split="all"))
    report = evaluation.recall_by_occlusion(review, results(tmp_path / "found.json", {"car": 1, "bus": 2}))
    assert overall(report) == {"clear": 1, "largely": 0.5} and report.estimated == 10


def test_detections_on_other_frames_are_refused(tmp_path):
    labels = write("coco", tmp_path / "set", dict.fromkeys("ab", BOXES))
    with pytest.raises(ValueError, match="not among the images"):
        evaluation.recall_by_occlusion(labels, results(tmp_path / "found.json", {"car": 1, "bus": 2}, [7]))
