"""When the audit writes a label, and when it leaves a blank."""

import json

import numpy as np
import pytest
from label_files import Box, label_files, write
from reviews import review_of

from keras_compnet import FrameExplanation, data
from keras_compnet.audit import evidence, judges

pytestmark = pytest.mark.tensorflow

FOLDS, NOBODY, SURE = np.arange(300) % 5, np.full(300, np.nan), np.ones(300, bool)


def audited(signal, said=NOBODY):
    """The truth, the probabilities and which are written, for looks that show occlusion by `signal`."""
    rng = np.random.default_rng(0)
    truth = rng.random(300) < 0.6
    features = rng.normal(0, 0.2, (300, 16)) + signal * np.eye(16)[0] * (truth[:, None] - 0.6)
    cues = np.where((truth ^ (rng.random(300) < 0.05))[:, None], 0.2, 0.005) * np.ones(2)
    said = np.where(np.isnan(said), np.nan, truth ^ (said > 0))
    found = judges.grade_probabilities(features, 0 * cues, cues, np.column_stack([said, NOBODY]), FOLDS)[:, 0]
    cued = judges.cue_log_odds(cues, 0) > 0
    final, reasons = evidence.for_grades(
        found, said, cues, cued, judges.appearance_log_odds(features, cued, FOLDS), SURE
    )
    return truth, final, reasons == ""


def test_cues_that_the_looks_bear_out_are_written():
    truth, found, written = audited(1)
    assert written.mean() > 0.9 and np.mean((found > 0.5)[written] == truth[written]) > 0.95


def test_where_the_looks_say_nothing_no_box_is_written_as_occluded():
    truth, found, written = audited(0)
    assert 0.5 < np.mean(found > 0.5) < 0.75, "Self-training must not run away to one side."
    assert written.any() and not (found[written] > 0.5).any() and truth[written].mean() < 0.15


@pytest.mark.parametrize(("low", "written"), [(150, 0), (290, 290)])
def test_where_occluders_have_no_boxes_a_low_share_counts_only_if_nearly_all_are_low(low, written):
    high = np.arange(300) >= low
    measured = np.column_stack([0.3 * high, np.zeros(300)])
    assert (evidence.for_grades(1.0 * high, NOBODY, measured, high, 1.0 * high, SURE)[1] == "").sum() == written


def test_a_model_that_disagrees_with_people_writes_nothing():
    flipped = np.random.default_rng(1).random(300) < 0.5
    assert not audited(1, np.where(np.arange(300) < 100, flipped, np.nan))[2].any()
    assert audited(1, np.where(np.arange(300) < 100, 0, np.nan))[2].mean() > 0.9


@pytest.mark.parametrize(
    ("seen", "visible_only", "sure"),
    [(0.95, True, True), (0.6, True, False), (0.0, True, False), ("left", True, False), ("left", False, True)],
)
def test_a_mask_must_be_sharp_and_span_its_visible_box(seen, visible_only, sure):
    maps = np.ones((1, 48, 48)) * (np.arange(48) < 20 if seen == "left" else seen)
    box, rest = np.array([[10.0, 10, 58, 58]]), [np.zeros(1, int)] * 7
    found = FrameExplanation(box, box, *rest, (80, 80), box, maps, 0 * maps)
    assert evidence.mask_is_sure(found, 0, visible_only) == sure


@pytest.mark.parametrize(
    ("blanks", "share", "expected"),
    [
        ((), 0.6, ["amodal_segmentation", "grade", "hidden_share", "segmentation"]),
        ((), 0.02, ["grade", "segmentation"]),
        (("unsure",), 0.6, ["segmentation"]),
        (("", "", "unsure"), 0.6, ["grade", "hidden_share"]),
        (("unsure", "unsure", "unsure"), 0.6, None),
    ],
)
def test_a_copy_gets_only_what_has_evidence_and_no_share_is_raised_to_its_grade(blanks, share, expected, tmp_path):
    [path] = label_files(write("coco", tmp_path / "set", {"a": [Box("car", (10, 10, 50, 50))]}))
    document = json.loads(path.read_text("utf-8"))
    [before] = document["annotations"]
    del before["attributes"], before["segmentation"]
    path.write_text(json.dumps(document))
    review = review_of(data.read_boxes(path), blanks, occluded_fraction=share)
    review.write(tmp_path / "copy.json")
    [entry] = json.loads((tmp_path / "copy.json").read_text())["annotations"]
    assert entry.pop("model_labelled", None) == expected and entry.get("hidden_share", 0.6) == 0.6
    assert sorted(entry.keys() - before.keys()) == sorted(x.replace("grade", "attributes") for x in expected or ())
    assert ("1 left because unsure" in str(review.filled(True))) == bool(blanks)
