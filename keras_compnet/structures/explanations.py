"""What `CompNet.explain`, `CompNet.explain_boxes` and `CompNet.detect` return."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_compnet.structures import geometry

_MIN_HIDDEN_BESIDE_MASK = 0.15


@dataclass(frozen=True)
class Explanation:
    """NumPy arrays with a row for each image. `(H, W)` is the image and `(h, w)` the finest feature grid."""

    probabilities: np.ndarray  # (N, classes)
    labels: np.ndarray  # (N,)
    mixtures: np.ndarray  # (N,), the winning class's viewpoint
    occlusion: np.ndarray  # (N, H, W), the probability that a pixel is hidden
    occluded_fraction: np.ndarray  # (N,), the hidden share of the object: `occlusion`, averaged by `presence`
    evidence: np.ndarray  # (N, h, w), what each cell adds to the winning score
    parts: np.ndarray  # (N, h, w), the closest kernel of `heads[0]`
    part_similarity: np.ndarray  # (N, h, w), its cosine
    unknown_score: np.ndarray  # (N,), high if this is none of the classes or too little is visible
    rejected: np.ndarray  # (N,), whether that score is above the model's `rejection_threshold`
    presence: np.ndarray = None  # type: ignore[assignment]  # (N, h, w), the probability that the object is there


@dataclass(frozen=True)
class FrameExplanation:
    """NumPy arrays with a row for each box.

    `visible_masks`, `hidden_masks` and their union `amodal_masks` are boolean `(N, H, W)`, at the frame's size. They
    are made when they are first used.

    A box with no area in the frame is not `known`: its label is -1, its shares and its unknown score are NaN, its
    probabilities and masks are zero, and it is `rejected`.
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
    mask_boxes: np.ndarray  # (N, 4), the part of the frame that each of the small maps spans
    amodal_maps: np.ndarray  # (N, 48, 48), the probability that the object is there, seen or not
    hidden_maps: np.ndarray  # (N, 48, 48), the probability that it is hidden, if it is there
    given_masks: np.ndarray | None = None  # (N, H, W), the `masks` that were given, if any
    detections: Any = None  # the `supervision.Detections` that were given as the boxes, if any
    scores: np.ndarray | None = None  # (N,), from `detect`: the probability that the detection is right

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def known(self) -> np.ndarray:
        return self.labels >= 0

    def masks_of(self, row: int) -> tuple[tuple[slice, slice], np.ndarray, np.ndarray]:
        """A window of the frame, and in it the visible and the hidden part of one object."""
        if self.labels[row] < 0:
            return np.s_[:0, :0], np.zeros((0, 0), bool), np.zeros((0, 0), bool)
        window, given = geometry.whole_pixels(self.mask_boxes[row]), None
        if self.given_masks is not None and self.given_masks[row].any():
            given = self.given_masks[row]
            window = geometry.hull(window, geometry.extent(given))
        left, top, right, bottom = window
        amodal, hidden = (
            geometry.resampled(maps[row], self.mask_boxes[row], window, (bottom - top, right - left))
            for maps in (self.amodal_maps, self.hidden_maps)
        )
        place = np.s_[top:bottom, left:right]
        if given is None:
            return place, (amodal > 0.5) & (hidden <= 0.5), (amodal > 0.5) & (hidden > 0.5)
        # The given mask draws the border with what is hidden, within the cells that hold some of each.
        return place, given[place], (amodal > 0.5) & (hidden > _MIN_HIDDEN_BESIDE_MASK) & ~given[place]

    def _on_frame(self, visible: bool, hidden: bool) -> np.ndarray:
        masks = np.zeros((len(self), *self.frame_size), bool)
        for row, mask in enumerate(masks):
            window, seen, unseen = self.masks_of(row)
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
