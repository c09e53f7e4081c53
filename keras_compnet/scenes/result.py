"""What `CompNet.explain_boxes` returns."""

import functools
from dataclasses import dataclass

import numpy as np

from keras_compnet.scenes import geometry


@dataclass(frozen=True)
class FrameExplanation:
    """NumPy arrays with a row for each box.

    `visible_masks`, `hidden_masks` and their union `amodal_masks` are boolean `(N, H, W)`, at the frame's size. They
    are made when they are first used.
    """

    boxes: np.ndarray  # (N, 4), as given
    amodal_boxes: np.ndarray  # (N, 4); with `visible_only`, grown over what is hidden, up to the frame's edge
    probabilities: np.ndarray  # (N, classes)
    labels: np.ndarray  # (N,)
    occluded_fraction: np.ndarray  # (N,), the hidden share of the object, of the part that is in the frame
    truncated_fraction: np.ndarray  # (N,), the share of the whole box that is out of the frame
    occluded_by: np.ndarray  # (N,), the box that hides most of the object, or -1
    unknown_score: np.ndarray  # (N,), as in `Explanation`
    rejected: np.ndarray  # (N,)
    frame_size: tuple[int, int]  # (H, W)
    # Small maps, each spanning its box in `_spans`.
    _spans: np.ndarray
    _outlines: np.ndarray
    _hidden: np.ndarray

    def __len__(self) -> int:
        return len(self.boxes)

    def _masks_of(self, row: int) -> tuple[tuple[slice, slice], np.ndarray, np.ndarray]:
        """A window of the frame, and in it the visible and the hidden part of one object."""
        left, top, right, bottom = window = geometry.whole_pixels(self._spans[row])
        outline, hidden = (
            geometry.moved(maps[row], self._spans[row], window, (bottom - top, right - left)) > 0.5
            for maps in (self._outlines, self._hidden)
        )
        return np.s_[top:bottom, left:right], outline & ~hidden, outline & hidden

    def _on_frame(self, visible: bool, hidden: bool) -> np.ndarray:
        masks = np.zeros((len(self), *self.frame_size), bool)
        for row, mask in enumerate(masks):
            window, seen, unseen = self._masks_of(row)
            mask[window] = (seen & visible) | (unseen & hidden)
        return masks

    @functools.cached_property
    def visible_masks(self) -> np.ndarray:
        return self._on_frame(visible=True, hidden=False)

    @functools.cached_property
    def hidden_masks(self) -> np.ndarray:
        return self._on_frame(visible=False, hidden=True)

    @functools.cached_property
    def amodal_masks(self) -> np.ndarray:
        return self._on_frame(visible=True, hidden=True)
