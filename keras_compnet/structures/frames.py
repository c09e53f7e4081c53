"""A decoded frame with its boxes, in pixels of the upright image."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

UNGRADED = UNTRACKED = -1
# KITTI's fourth grade: its labellers could not tell.
UNCLEAR = 3
# Above the first hidden share an object is partly occluded, and above the second largely.
GRADE_BORDERS = 0.08, 0.4


@dataclass(frozen=True)
class Frame:
    """One frame of `read_boxes`. The arrays and lists after `image` have a row for each box, in the file's order.

    `masks` are the boxes' visible masks, boolean `(N, H, W)`, and empty where the file has none. They are decoded when
    they are first used.
    """

    path: Path  # of the image
    image: np.ndarray  # upright RGB uint8
    boxes: np.ndarray  # (N, 4): left, top, right and bottom, in pixels. They may reach out of the image
    labels: list[str]
    ids: list[str]  # the file's own, or else the boxes' numbers in it
    grades: np.ndarray  # 0 unoccluded, 1 occluded or partly so, 2 largely, 3 unclear, -1 if the file does not say
    ignored: np.ndarray  # whether the box is a crowd or marked to be ignored
    mask_decoders: Mapping[int, Callable[[], np.ndarray]] = field(default_factory=dict, repr=False)  # by row
    truncation: np.ndarray | float = np.nan  # the share of each whole box that is out of the image, if the file says
    track_ids: np.ndarray = None  # type: ignore[assignment]  # each box's track in its video, or -1

    def __post_init__(self) -> None:
        if self.track_ids is None:
            object.__setattr__(self, "track_ids", np.full(len(self.boxes), UNTRACKED))

    @functools.cached_property
    def masks(self) -> np.ndarray:
        masks = np.zeros((len(self.boxes), *self.image.shape[:2]), bool)
        for row, decode in self.mask_decoders.items():
            masks[row] = decode()
        return masks


def grade_of(hidden_share: float, borders: tuple[float, float] = GRADE_BORDERS) -> int:
    return sum(bool(hidden_share > border) for border in borders)
