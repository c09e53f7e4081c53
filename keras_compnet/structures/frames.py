"""A decoded frame with its boxes, in pixels of the upright image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Frame:
    """One frame of `read_boxes`. All but the first two have a row for each box, in the file's order."""

    path: Path  # of the image
    image: np.ndarray  # upright RGB uint8
    boxes: np.ndarray  # (N, 4): left, top, right and bottom, in pixels. They may reach out of the image
    labels: list[str]
    ids: list[str]  # the file's own, or else the boxes' numbers in it
    grades: np.ndarray  # 0 unoccluded, 1 occluded or partly so, 2 largely, 3 unclear, -1 if the file does not say
    ignored: np.ndarray  # whether the box is a crowd or marked to be ignored
