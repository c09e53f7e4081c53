"""What is kept of the training frames: some objects with their surroundings, background, and overlapping pairs."""

from typing import NamedTuple

import numpy as np

from keras_compnet.scenes import geometry

_MARGIN, _LONGEST_SIDE, _TRIES = 0.35, 160, 16


class Sighting(NamedTuple):
    pixels: np.ndarray
    box: np.ndarray  # in `pixels`
    label: int

    @classmethod
    def of(cls, frame: np.ndarray, box: np.ndarray, label: int) -> "Sighting":
        """Never enlarged, so that what is pasted on it later is as blurred as it is."""
        window = geometry.whole_pixels(geometry.intersection(geometry.grown(box, _MARGIN), geometry.bounds(frame)))
        scale = min(1, _LONGEST_SIDE / geometry.sides(box).max())
        size = np.maximum(np.rint(scale * geometry.sides(window)), 1).astype(int)
        inner = (box - np.tile(window[:2], 2)) * np.tile(size / geometry.sides(window), 2)
        return cls(geometry.view(frame, window, size[::-1]), inner, label)


def background(frame: np.ndarray, boxes: np.ndarray, like: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """A piece of the frame near the box `like` that holds little of any box, or None."""
    whole = geometry.bounds(frame)
    size = np.minimum(np.sqrt(geometry.area(like)) * rng.uniform(0.7, 1.7, (_TRIES, 1)), whole[2:])
    corners = np.clip(like[:2] + size * rng.normal(0, (3, 1.5), (_TRIES, 2)), 0, whole[2:] - size)
    windows = np.hstack([corners, corners + size])
    taken = geometry.area(geometry.intersection(windows[:, None], boxes)).sum(axis=1)
    free = windows[taken <= 0.02 * geometry.area(windows)]
    if not len(free):
        return None
    shape = geometry.sides(free[0])[::-1]
    return geometry.view(frame, free[0], np.ceil(np.minimum(shape, _LONGEST_SIDE)).astype(int))
