"""An object's masks, small enough to keep for every box of a data set."""

from typing import NamedTuple

import numpy as np

from keras_compnet.labels.formats import segmentations
from keras_compnet.structures.explanations import FrameExplanation


class Outline(NamedTuple):
    frame_size: tuple[int, int]  # (H, W)
    corner: tuple[int, int]  # the top and the left of the window that the masks span
    visible: dict | None  # this and the next are run lengths, or None if they are empty
    hidden: dict | None

    @classmethod
    def of(cls, found: FrameExplanation, row: int) -> "Outline":
        (rows, columns), *masks = found.masks_of(row)
        return cls(found.frame_size, (int(rows.start), int(columns.start)), *map(segmentations.encoded, masks))

    def on_frame(self, runs: dict | None) -> np.ndarray:
        mask, (top, left) = np.zeros(self.frame_size, bool, "F"), self.corner
        if runs:
            height, width = runs["size"]
            mask[top : top + height, left : left + width] = segmentations.decoded(runs, np.ones(2), np.ones(2))
        return mask
