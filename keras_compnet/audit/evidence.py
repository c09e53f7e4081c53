"""Decides whether there is enough evidence to write a grade, a hidden share or a mask, since a wrong one does harm.

Each function gives a reason for every box that is to stay blank, and "" for the others.
"""

import numpy as np
from sklearn.metrics import roc_auc_score

from keras_compnet.structures import geometry
from keras_compnet.structures.explanations import FrameExplanation

NO_MASKS = "masks were skipped"
# These limits were chosen on the training frames of a street, a tabletop and a kitchen.
# A grade needs this probability, from a model that agrees with this share of people's grades, or whose cues can be
# predicted from the boxes' appearance with this AUROC.
_MIN_PROBABILITY, _MIN_AGREEMENT, _MIN_APPEARANCE_AUROC = 0.72, 0.8, 0.85
# Measuring an agreement or an AUROC needs this many boxes on each side of a grade border.
_MIN_BOXES_PER_SIDE = 10
# Without such a model, a box is unoccluded if its hidden share and its overlap with any other box are below these.
_CLEAR_LIMITS = np.array([0.01, 0.02])
# Overlap is a cue only if the first share of the boxes has some. Otherwise the second share must look unoccluded.
_MIN_OVERLAPPING_SHARE, _MIN_CLEAR_SHARE = 0.2, 0.9
# A mask needs this expected IoU, and must span this share of a visible box, down and across.
_MIN_MASK_IOU, _MIN_MASK_SPAN = 0.75, 0.7
# Hidden shares that rank the grades with this AUROC are believed even where the mask is unsure.
_MIN_SHARE_AUROC = 0.8


def _auroc(truth: np.ndarray, scores: np.ndarray) -> float:
    return roc_auc_score(truth, scores) if min(truth.sum(), (~truth).sum()) >= _MIN_BOXES_PER_SIDE else np.nan


def mask_is_sure(found: FrameExplanation, row: int, visible_only: bool) -> bool:
    """Whether a mask has a high expected IoU under the mask head's own probabilities, and spans a visible-only box."""
    seen, (_, mask, _) = found.amodal_maps[row] * (1 - found.hidden_maps[row]), found.masks_of(row)
    if not mask.any() or seen[seen > 0.5].sum() < _MIN_MASK_IOU * np.maximum(seen, seen > 0.5).sum():
        return False
    box = geometry.intersection(found.boxes[row], np.r_[0, 0, found.frame_size[::-1]])
    spans = geometry.sides(geometry.extent(mask)) >= _MIN_MASK_SPAN * geometry.sides(box)
    return not visible_only or bool(spans.all())


def for_grades(
    occluded: np.ndarray,
    targets: np.ndarray,
    measured: np.ndarray,
    cued: np.ndarray,
    appearance: np.ndarray,
    sure_masks: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each box's final probability of being occluded, and its reason to stay blank.

    `occluded` is each box's held-out probability, and `targets` is 0 or 1 by people's grade, or NaN.

    `measured` are the hidden share, NaN without masks, and the overlap with any box. `cued` is whether those cues
    indicate occlusion, and `appearance` holds the held-out log odds of that from the descriptors alone.
    """
    sure, graded = np.maximum(occluded, 1 - occluded) >= _MIN_PROBABILITY, ~np.isnan(targets)
    overlaps = np.mean(measured[:, 1] >= _CLEAR_LIMITS[1]) >= _MIN_OVERLAPPING_SHARE
    if min(np.count_nonzero(targets == 0), np.count_nonzero(targets == 1)) >= _MIN_BOXES_PER_SIDE:
        checked = sure & graded
        # Check the precision of each answer, or a model that always gives the commoner grade would pass.
        agrees = [
            np.mean(targets[rows] == side) for side in (0, 1) if (rows := checked & ((occluded > 0.5) == side)).any()
        ]
        if len(agrees) < 2 or min(agrees) < _MIN_AGREEMENT:
            return occluded, np.full(len(targets), "the model too often disagrees with people's grades")
    elif np.isnan(measured[:, 0]).all():
        return occluded, np.full(len(targets), f"{NO_MASKS}, and people graded too few boxes")
    elif not overlaps or not _auroc(cued, appearance) >= _MIN_APPEARANCE_AUROC:
        # A high hidden share does not confirm an overlap, since that overlap is an input of the mask head.
        clear = (measured < _CLEAR_LIMITS).all(axis=1) & sure_masks
        # Where occluders have no boxes, a low share may only mean that the object is hidden as much as most are.
        clear &= overlaps or clear.mean() >= _MIN_CLEAR_SHARE
        return np.where(clear, 0.0, occluded), np.where(clear, "", "occlusion could not be learnt from these frames")
    return occluded, np.where(sure, "", "the model is unsure")


def for_masks(sure_masks: np.ndarray) -> np.ndarray:
    return np.where(sure_masks, "", "the model is unsure of the mask")


def for_shares(shares: np.ndarray, targets: np.ndarray, sure_masks: np.ndarray) -> np.ndarray:
    """The reasons to leave hidden shares blank. `targets` is 0 or 1 by the grade that a box has or gets, or NaN."""
    graded = ~np.isnan(targets)
    return for_masks(sure_masks | (_auroc(targets[graded] > 0, shares[graded]) >= _MIN_SHARE_AUROC))
