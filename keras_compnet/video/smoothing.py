"""Smooths the hidden share along tracks as the audit does, with only a few frames in memory."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from keras_compnet._core.types import T
from keras_compnet.labels.tracks import REACH, filtered
from keras_compnet.structures.frames import UNTRACKED


def smoothed(
    frames: Iterable[T], measured: Callable[[T], tuple[np.ndarray, np.ndarray]]
) -> Iterator[tuple[T, np.ndarray]]:
    """Each frame with its smoothed shares. `measured` gives a frame's tracks and shares.

    It is asked only once the frame after has been taken from `frames`, since that frame confirms new tracks.
    """
    window: deque[T | None] = deque([None] * (REACH + 1), 2 * REACH + 2)
    for latest in itertools.chain([None] * REACH, frames, [None] * (REACH + 1)):
        window.append(latest)
        if len(window) < 2 * REACH + 2 or (middle := window[REACH]) is None:
            continue
        members = defaultdict(list)
        for time, frame in enumerate(list(window)[:-1]):
            for row, (track, share) in enumerate(zip(*measured(frame), strict=True) if frame is not None else ()):
                if track != UNTRACKED and not np.isnan(share):
                    members[track].append((time, row, share))
        result = np.array(measured(middle)[1], float)
        for times, rows, shares in (map(np.array, zip(*one, strict=True)) for one in members.values()):
            result[rows[times == REACH]] = filtered(shares.astype(float), times, 1)[times == REACH]
        yield middle, result
