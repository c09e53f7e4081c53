"""Whether this data set gives enough evidence to write a grade, a hidden share or a mask. A blank beats a wrong label.

Each function gives a reason for every box that is to stay blank, and "" for the others.
"""

import numpy as np
from sklearn.metrics import roc_auc_score

from keras_compnet.structures import geometry
from keras_compnet.structures.explanations import FrameExplanation

NO_MASKS = "masks were skipped"
# All were chosen on the training frames of a street, a tabletop and a kitchen.
# A grade needs this probability, from a model that agrees with this share of people's grades, or whose cues can be
# predicted from the boxes' looks with this AUROC.
_SURE, _AGREEMENT, _LEARNABLE = 0.72, 0.8, 0.85
# So many boxes on each side of a border are needed to measure either.
_FEWEST = 10
# Without such a model, a box is unoccluded if its hidden share and its overlap with any other box are below these.
_CLEAR = np.array([0.01, 0.02])
# The overlap is a cue only if this share of the boxes has some. Otherwise that share of them must look unoccluded.
_OVERLAPPING, _ALL_CLEAR = 0.2, 0.9
# A mask needs this expected IoU, and must span this share of a visible box, down and across.
_SURE_MASK, _REACH = 0.75, 0.7
# Hidden shares that rank the grades with this AUROC are believed even where the mask is unsure.
_RANKS_GRADES = 0.8


def _auroc(truth: np.ndarray, scores: np.ndarray) -> float:
    return roc_auc_score(truth, scores) if min(truth.sum(), (~truth).sum()) >= _FEWEST else np.nan


def mask_is_sure(found: FrameExplanation, row: int, visible_only: bool) -> bool:
    """By the IoU that the mask head's own probabilities lead it to expect, and by the labelled box."""
    seen, (_, mask, _) = found.amodal_maps[row] * (1 - found.hidden_maps[row]), found.masks_of(row)
    if not mask.any() or seen[seen > 0.5].sum() < _SURE_MASK * np.maximum(seen, seen > 0.5).sum():
        return False
    box = geometry.intersection(found.boxes[row], np.r_[0, 0, found.frame_size[::-1]])
    return not visible_only or bool((geometry.sides(geometry.extent(mask)) >= _REACH * geometry.sides(box)).all())


def for_grades(
    occluded: np.ndarray,
    said: np.ndarray,
    measured: np.ndarray,
    cued: np.ndarray,
    looks: np.ndarray,
    sure_masks: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities to go by, and the reasons.

    `occluded` is each box's held-out probability, and `said` is 0 or 1 by people's grade, or NaN.

    `measured` are the hidden share, NaN without masks, and the overlap with any box. `cued` is what the cues say, and
    `looks` are held-out log odds for that from the descriptors alone.
    """
    sure, graded = np.maximum(occluded, 1 - occluded) >= _SURE, ~np.isnan(said)
    if min(np.count_nonzero(said == 0), np.count_nonzero(said == 1)) >= _FEWEST:
        checked = sure & graded
        # On each side, or a model that always says the commoner grade would pass.
        agrees = [
            np.mean(said[rows] == side) for side in (0, 1) if (rows := checked & ((occluded > 0.5) == side)).any()
        ]
        if len(agrees) < 2 or min(agrees) < _AGREEMENT:
            return occluded, np.full(len(said), "the model too often disagrees with people's grades")
    elif np.isnan(measured[:, 0]).all():
        return occluded, np.full(len(said), f"{NO_MASKS}, and people graded too few boxes")
    elif (
        not (overlaps := np.mean(measured[:, 1] >= _CLEAR[1]) >= _OVERLAPPING) or not _auroc(cued, looks) >= _LEARNABLE
    ):
        # A high share is no second opinion on an overlap, since the mask head is told of that overlap.
        clear = (measured < _CLEAR).all(axis=1) & sure_masks
        # Where occluders have no boxes, a low share may only mean that the object is hidden as much as most are.
        clear &= overlaps or clear.mean() >= _ALL_CLEAR
        return np.where(clear, 0.0, occluded), np.where(clear, "", "occlusion could not be learnt from these frames")
    return occluded, np.where(sure, "", "the model is unsure")


def for_masks(sure_masks: np.ndarray) -> np.ndarray:
    return np.where(sure_masks, "", "the model is unsure of the mask")


def for_shares(shares: np.ndarray, said: np.ndarray, sure_masks: np.ndarray) -> np.ndarray:
    """`said` is 0 or 1 by the grade that each box has or gets, or NaN."""
    graded = ~np.isnan(said)
    return for_masks(sure_masks | (_auroc(said[graded] > 0, shares[graded]) >= _RANKS_GRADES))
