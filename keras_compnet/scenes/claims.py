"""Each box's claim to the pixels of a frame, and what is left of it once the claims are settled."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from keras_compnet.scenes import geometry, outlines, reader
from keras_compnet.scenes.model import UNIT_BOX
from keras_compnet.scenes.order import Claim

SIZE = (outlines.SIDE, outlines.SIDE)
# The reader learns from blurred masks, so it spreads some doubt over every object. This takes it back.
_SHARPENING = 1.5
# The head's own map is the weaker of the two, but its mistakes are other ones.
_HEAD_SHARE = 0.25
# A box is named as the occluder if it covers this share of an object. Learnt outlines run small, so any touch counts.
_LEAST_COVER = 0.002
# Boxes that are this much alike are a detector's two reports of one object.
_SAME_OBJECT = 0.9


def hidden_in_box(reading: reader.Reading, head_maps: np.ndarray | None = None) -> np.ndarray:
    wide = geometry.grown(UNIT_BOX, reader.MARGIN)
    odds = np.stack([geometry.moved(one, wide, UNIT_BOX, SIZE) for one in reading.hidden])
    if head_maps is not None:
        odds = odds + _HEAD_SHARE * (special.logit(head_maps.clip(1e-3, 1 - 1e-3)) - odds)
    return special.expit(_SHARPENING * odds)


def claim_of(frame: np.ndarray, box: np.ndarray, whole: np.ndarray, shapes: np.ndarray, hidden: np.ndarray) -> Claim:
    """Its outline is the shape that suits the visible colours best, fitted to them. `box` is `whole` in the frame."""
    shapes = np.stack([geometry.moved(one, whole, box, SIZE) for one in shapes])
    odds = outlines.Colours(frame, box).odds(shapes.mean(axis=0), hidden)
    return Claim(box, outlines.posterior(shapes[outlines.fits(shapes, odds).argmax()], odds), hidden)


def settled(claims: Sequence[Claim], in_front: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each box: where it is hidden, where that is by other boxes, and the one that hides most of it, or -1."""
    hidden, covered, occluders = [], [], []
    for row, (box, outline, own) in enumerate(claims):
        free, cover, shares = np.ones(SIZE), np.zeros(SIZE), np.zeros(len(claims))
        for other in np.flatnonzero(in_front[row] + in_front[:, row]).tolist():
            if geometry.iou(box, claims[other].box) > _SAME_OBJECT:
                continue
            theirs = geometry.moved(claims[other].outline, claims[other].box, box, SIZE)
            behind = in_front[other, row]
            free = free * (1 - theirs * np.clip(2 * behind - 0.5, 0, 1))
            # What looked like an occluder there may be the object behind.
            own = own * (1 - theirs * np.clip(1 - 2 * behind, 0, 1))
            if behind > 0.5:
                cover, shares[other] = np.maximum(cover, theirs), np.average(theirs, weights=outline)
        hidden.append(1 - (1 - own) * free)
        covered.append(cover)
        occluders.append(shares.argmax() if shares.max() >= _LEAST_COVER else -1)
    return np.array(hidden, "float32"), np.array(covered, "float32"), np.array(occluders)
