"""The audit's small models and scores, on made-up descriptors."""

import numpy as np
import pytest

from keras_compnet.audit import doubts, grading, judges
from keras_compnet.structures import geometry

pytestmark = pytest.mark.tensorflow

FOLDS = np.arange(300) % 5


def test_the_scores_by_hand():
    assert doubts.class_doubt(np.array([0.1, 0.7, 0.2]), 2) == pytest.approx(0.5)
    above = np.array([0.9, 0.6])  # so 0.1, 0.3 and 0.6 for the three grades
    assert [doubts.grade_doubt(above, grade, False) for grade in range(3)] == pytest.approx([0.675, 0.175, 0.175])
    assert doubts.grade_doubt(above, 1, True) == pytest.approx(0.1) and doubts.grade_doubt(
        above, 0, True
    ) == pytest.approx(0.9)
    assert np.isnan(doubts.grade_doubt(above, 3, False))
    assert doubts.box_doubt(np.array([0, 0, 4, 2]), np.array([2, 0, 6, 2]), 0.8, 0.2) == pytest.approx(41 / 45)


def test_folds_keep_groups_whole():
    groups = np.random.default_rng(0).integers(40, size=300)
    folds = judges.folds_of(groups, 5)
    assert all(len(set(folds[groups == one])) == 1 for one in set(groups)) and np.ptp(np.bincount(folds)) < 8


def test_no_label_reaches_the_prediction_for_its_own_fold():
    rng = np.random.default_rng(0)
    features, cues, own = rng.normal(size=(300, 8)), rng.random((300, 2)), FOLDS == 0

    def predictions(labels):
        above = np.array([grading.above_borders(grade - 1, False) for grade in labels])
        growth = (labels[:, None] > 1) * np.ones(4) / 4
        return np.column_stack(
            [
                judges.class_probabilities(features, labels, FOLDS, 4),
                judges.grade_probabilities(features, features[:, :2], cues, above, FOLDS),
                *judges.BoxFit(features, growth, FOLDS, 5)(features, FOLDS),
            ]
        )

    first = rng.integers(4, size=300)
    before, after = predictions(first), predictions(np.where(own, 3 - first, first))
    np.testing.assert_array_equal(before[own], after[own])
    assert (np.abs(before - after)[~own].max(axis=0) > 1e-3).all()


def test_a_class_of_one_fold_or_of_few_boxes_is_not_judged_or_suggested():
    labels = np.arange(300) % 2
    labels[:100:5], labels[101:109] = 2, 3
    found = judges.class_probabilities(np.eye(4)[labels], labels, FOLDS, 4)
    assert np.isnan(found).any(axis=1).tolist() == (labels >= 2).tolist() and not np.nansum(found[:, 3])


def test_without_grades_the_looks_correct_the_cues():
    rng = np.random.default_rng(0)
    occluded = rng.random(300) < 0.4
    features = rng.normal(0, 0.2, (300, 16)) + np.eye(16)[0] * (occluded[:, None] - 0.4)
    cued = occluded ^ (rng.random(300) < 0.2)
    cues = np.where(cued[:, None], 0.15, 0.01) * np.ones(2)
    found = judges.grade_probabilities(features, 0 * cues, cues, np.full((300, 2), np.nan), FOLDS)
    assert np.mean((found[:, 0] > 0.5) == occluded) > np.mean(cued == occluded) + 0.08


def test_misplaced_boxes_miss_but_still_overlap():
    box, rng = np.array([10.0, 20, 50, 40]), np.random.default_rng(0)
    wrong = np.concatenate([judges.misplaced(box, rng) for _ in range(200)])
    shared = geometry.shared_area(box, wrong)
    iou = shared / (geometry.area(box) + geometry.area(wrong) - shared)
    assert iou.min() > 0.1 and np.quantile(iou, 0.98) < 0.8
