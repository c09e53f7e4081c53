"""What a detector says of each labelled box, and how that changes the audit's own doubts."""

from collections.abc import Sequence

import numpy as np
from sklearn.isotonic import IsotonicRegression

from keras_compnet.audit.detections import MATCH_IOU, Located, matches

# The detector may have learnt from these labels, and sees the same pixels as the audit, so its word counts half.
_CLASS_WEIGHT, _PSEUDOCOUNT = 0.5, 2
# A detection confirms a box's edges at the first IoU, and disputes them at the second. Below the third it is another's.
_FITTING_IOU, _MISSING_IOU, _RELATED_IOU, _BOX_WEIGHT = 0.8, 0.45, 0.15, 0.2


class SecondOpinion:
    """A row for each of `places`, from the detection that suits its box best and no other box better."""

    def __init__(self, frames: Sequence[Located], places: Sequence[tuple[int, int]]) -> None:
        rows, count = {place: row for row, place in enumerate(places)}, len(places)
        self.is_seen, self.overlaps, self.trust = np.zeros(count, bool), np.zeros(count), np.zeros(count)
        self.boxes, self.classes = np.zeros((count, 4)), np.full(count, "", object)
        found = [(one, one.found, one.overlaps(one.found.boxes)) for one in frames if one.found is not None]
        if not (scores := [score for _, own, _ in found for score in own.scores]):
            return
        is_met = np.concatenate([matches(overlaps) >= 0 for _, _, overlaps in found])
        precision = IsotonicRegression(out_of_bounds="clip").fit(scores, is_met.astype(float))
        for one, own, overlaps in found:
            trust = precision.predict(own.scores) if len(own.scores) else own.scores
            highest = overlaps.max(axis=1, initial=0)
            for column, row in ((at, rows[one.number, at]) for at in range(len(one.boxes)) if (one.number, at) in rows):
                is_free = highest <= np.maximum(overlaps[:, column], MATCH_IOU)
                suits = overlaps[:, column] * (0.5 + trust) * is_free * (overlaps[:, column] >= _RELATED_IOU)
                self.is_seen[row] = True
                if suits.any():
                    best = suits.argmax()
                    self.overlaps[row], self.trust[row] = overlaps[best, column], trust[best]
                    self.boxes[row], self.classes[row] = own.boxes[best], str(own.classes[best])

    @property
    def is_met(self) -> np.ndarray:
        return self.overlaps >= MATCH_IOU

    def class_weights(self, labels: np.ndarray, classes: int, others: Sequence[str]) -> np.ndarray:
        """Factors for the class probabilities of the boxes, and then of `others`, which are the detector's classes.

        Each is the likelihood of the detector's class under a label, from a confusion matrix that leaves the box out.
        """
        own = np.where(self.is_met, self.classes, "")
        names, theirs = np.unique(np.array([*own, *others], str), return_inverse=True)
        counts, rows = np.zeros((len(names), classes)), np.flatnonzero((own != "") & (labels >= 0))
        np.add.at(counts, (theirs[rows], labels[rows]), 1)
        itself = np.zeros((len(theirs), classes), "float32")
        itself[rows, labels[rows]] = 1
        usual = (counts.sum(axis=1) + 1) / (counts.sum() + len(names))
        likelihood = (counts[theirs] - itself + _PSEUDOCOUNT * usual[theirs, None]) / (
            counts.sum(axis=0) - itself + _PSEUDOCOUNT
        )
        return np.where((names[theirs] == "")[:, None], 1, likelihood**_CLASS_WEIGHT)

    def box_doubts(self, doubts: np.ndarray, better: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The doubts, and the suggested boxes. A trusted detection that disputes a box is the better suggestion."""
        disputes = np.interp(self.overlaps, (_MISSING_IOU, _FITTING_IOU), (1, -1)) * self.trust
        replaces = (disputes > 0.25) & (self.overlaps > 2 * _RELATED_IOU)
        return np.clip(doubts + _BOX_WEIGHT * disputes, 0, 1), np.where(replaces[:, None], self.boxes, better)

    def object_log_odds(self) -> np.ndarray:
        """What a detection, or the lack of one, adds to the log odds that a box holds an object."""
        recall = (self.is_met.sum() + 1) / (self.is_seen.sum() + 2)
        return np.where(self.overlaps > 0, 3 * self.trust, self.is_seen * np.log(1 - recall))
