"""Gives boxes their tracks, by the ByteTrack of Roboflow's `trackers`."""

import math

import numpy as np

from keras_compnet.structures.frames import UNTRACKED

try:
    import supervision
    from trackers import ByteTrackTracker
except ImportError as error:
    raise ImportError(
        "Tracking needs the `video` extra: pip install '.[video]' in the clone. On a Linux server, its OpenCV also "
        f"needs the system packages libgl1 and libglib2.0-0 ({error})."
    ) from error

# A lost track is kept for a second, or for this many frames if that is longer.
_MIN_FRAMES_KEPT = 3


class Tracker:
    def __init__(self, rate: float) -> None:
        # ByteTrack counts this time in thirtieths of a second.
        kept = math.ceil(30 * max(1, _MIN_FRAMES_KEPT / rate))
        self.tracker = ByteTrackTracker(lost_track_buffer=kept, frame_rate=rate)
        self.unconfirmed: list[tuple] = []  # for each new track: itself, the ids of its first frame and its row there

    def update(self, boxes: np.ndarray, time: float) -> np.ndarray:
        """Each box's track, from 1. A track is confirmed by its second box, so the next call may fill in more."""
        ids = np.full(len(boxes), UNTRACKED)
        # A detector may have looked at only some frames, and an empty update would end every unconfirmed track.
        if not len(boxes):
            return ids
        known = {id(track): track for track in self.tracker.tracks}
        # The scores are withheld, so that every box which has passed the user's threshold may start a track.
        found = self.tracker.update(supervision.Detections(boxes, data={"row": np.arange(len(boxes))}), timestamp=time)
        numbers = np.array(found.tracker_id)
        ids[np.array(found.data["row"], int)] = np.where(numbers < 0, UNTRACKED, numbers + 1)
        for track, earlier, row in self.unconfirmed:
            earlier[row] = UNTRACKED if track.tracker_id < 0 else track.tracker_id + 1
        new = [track for track in self.tracker.tracks if id(track) not in known]
        self.unconfirmed = [(one, ids, np.abs(boxes - one.get_state_bbox()).sum(axis=1).argmin()) for one in new]
        return ids
