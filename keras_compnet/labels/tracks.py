"""Videos and tracks: grouping boxes for a split, and smoothing values over time."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from keras_compnet.labels.formats.listed import ListedBox, ListedFrame
from keras_compnet.structures.frames import UNTRACKED

_TIME_SEGMENTS_PER_VIDEO = 10
_MAX_GAP = 2  # in a track's usual steps
# A track that skips more frames than this is taken to have been out of sight.
MAX_MISSED = 10
REACH = 2 * _MAX_GAP  # Each of the two filters looks at a box's neighbours.


def in_videos(listed: Sequence[ListedFrame]) -> list[ListedFrame]:
    """The frames with their videos. By default a video is a label file, or a folder with a file for each frame."""
    sizes = Counter(frame.source for frame in listed)
    homes = [str(frame.source if sizes[frame.source] > 1 else frame.source.parent) for frame in listed]
    tracks: dict[str, set[int]] = defaultdict(set)
    for home, frame in zip(homes, listed, strict=True):
        tracks[home] |= {box.track for box in frame.boxes} - {UNTRACKED}
    frames = []
    for at, (home, frame) in enumerate(zip(homes, listed, strict=True)):
        # YOLO's score of 1 looks like a track.
        if frame.in_shares and tracks[home] == {1}:
            frame = frame._replace(boxes=[box._replace(track=UNTRACKED) for box in frame.boxes])
        elif tracks[home] or frame.video:
            frame = frame._replace(video=frame.video or home, time=at if frame.time is None else frame.time)
        frames.append(frame)
    return frames


def groups(listed: Sequence[ListedFrame], fewest: int) -> list[list[int]]:
    """A group number for each box of each frame. A group stays on one side of a split.

    A group is a video, or else a photo. With fewer than `fewest` of those, a video is divided into its tracks, and
    its untracked boxes into segments of time.
    """
    # Roboflow's altered copies of a photo keep its name.
    wholes = [frame.video or _original(frame) or at for at, frame in enumerate(listed)]
    parted = len({whole for whole, frame in zip(wholes, listed, strict=True) if frame.boxes}) < fewest
    lengths, seen, numbers, found = Counter(wholes), Counter[object](), dict[object, int](), []
    for whole, frame in zip(wholes, listed, strict=True):
        segment = -2 - seen[whole] * _TIME_SEGMENTS_PER_VIDEO // lengths[whole]
        seen[whole] += 1
        parts = [(segment if x.track == UNTRACKED else x.track) if parted and frame.video else 0 for x in frame.boxes]
        found.append([numbers.setdefault((whole, part), len(numbers)) for part in parts])
    return found


def frame_groups(listed: Sequence[ListedFrame]) -> list[int]:
    """A group number for each frame: its video or its photo, or a segment of time if all are of one video."""
    wholes, numbers = [frame.video or _original(frame) or at for at, frame in enumerate(listed)], dict[object, int]()
    if len(set(wholes)) > 1:
        return [numbers.setdefault(whole, len(numbers)) for whole in wholes]
    ranks = np.argsort(np.argsort([frame.time or 0 for frame in listed], kind="stable"))
    return (ranks * _TIME_SEGMENTS_PER_VIDEO // len(listed)).tolist()


def _original(frame: ListedFrame) -> str:
    return found[1] if (found := re.fullmatch(r"(.+)\.rf\.[0-9a-f]+(\.\w+)?", frame.names[0])) else ""


def clips(listed: Sequence[ListedFrame]) -> list[tuple[str, str]]:
    """For each frame, a key of the clip within which its track ids are unique.

    Where the labels name no video, one file or folder may hold several. Their names differ in more than a last number.
    """
    stems = [re.sub(r"\d+(?=\D*$)", "", os.path.splitext(_original(frame) or frame.names[-1])[0]) for frame in listed]
    sizes = Counter(stems)
    return [
        (frame.video, stem if frame.video in (str(frame.source), str(frame.source.parent)) and sizes[stem] > 1 else "")
        for frame, stem in zip(listed, stems, strict=True)
    ]


def _renumbered(frame: ListedFrame, time: int) -> ListedFrame:
    def renamed(digits: re.Match) -> str:
        return str(time).zfill(len(digits[0]) * digits[0].startswith("0"))

    return frame._replace(names=tuple(re.sub(r"\d+$", renamed, name) for name in frame.names), boxes=[], time=time)


def _videos(listed: Sequence[ListedFrame]) -> list[list[int]]:
    """For each clip, the numbers of its frames in the order of time."""
    found = defaultdict(list)
    for at, (frame, clip) in enumerate(zip(listed, clips(listed), strict=True)):
        if frame.video and frame.time is not None:
            found[clip, frame.source if frame.video != str(frame.source.parent) else None].append((frame.time, at))
    return [[at for _, at in sorted(members)] for members in found.values()]


def unlisted_frames(listed: Sequence[ListedFrame], format: str) -> list[ListedFrame]:
    """The frames in short pauses of a video, in the formats that name a frame only in the rows of its boxes."""
    found = []
    for video in _videos(listed):
        frames = [listed[at] for at in video]
        if len(frames) > 1 and (format in ("mot", "kitti") or frames[0].clip):
            times = [frame.time or 0 for frame in frames]
            step = max(int(np.diff(times).min()), 1)
            for frame, start, end in zip(frames, times, times[1:], strict=False):
                if end - start <= (MAX_MISSED + 1) * step:
                    found += [_renumbered(frame, time) for time in range(start + step, end, step)]
    return found


def gaps(listed: Sequence[ListedFrame]) -> dict[int, list[tuple[ListedBox, int]]]:
    """By frame, the boxes that tracks skip, interpolated linearly. Each has the length of its gap in frames."""
    found = defaultdict(list)
    for video in _videos(listed):
        last: dict[int, tuple[int, ListedBox]] = {}
        times = [listed[at].time or 0 for at in video]
        for now, box in ((now, box) for now, at in enumerate(video) for box in listed[at].boxes):
            then, before = last.get(box.track, (now, box))
            last[box.track] = now, box
            is_one = box.track != UNTRACKED and before.label == box.label and not (box.ignored or before.ignored)
            for between in range(then + 1, now) if is_one and now - then <= MAX_MISSED + 1 else ():
                share = (times[between] - times[then]) / max(times[now] - times[then], 1)
                edges = np.add(before.box, share * np.subtract(box.box, before.box))
                found[video[between]].append((ListedBox("", box.label, tuple(edges), track=box.track), now - then - 1))
    return dict(found)


def smoothed(
    shares: Sequence[float] | np.ndarray, listed: Sequence[ListedFrame], places: Sequence[tuple[int, int]]
) -> np.ndarray:
    """`shares`, smoothed along each track by a median filter and a weighted mean. A place is a frame and a box."""
    result, tracks = np.array(shares, float), defaultdict(list)
    for row, (frame, box) in enumerate(places):
        if (track := listed[frame].boxes[box].track) != UNTRACKED:
            tracks[listed[frame].video, track].append((listed[frame].time or 0, row))
    for members in tracks.values():
        times, rows = np.transpose(sorted(members))
        steps = np.diff(times)
        result[rows] = filtered(result[rows], times, float(np.median(steps)) if len(steps) else 1)
    return result


def filtered(shares: np.ndarray, times: np.ndarray, usual_step: float) -> np.ndarray:
    """One track's shares, smoothed within each run that has no long gap. No share counts beyond `REACH` steps."""
    runs = np.split(shares, np.flatnonzero(np.diff(times) > _MAX_GAP * usual_step) + 1)
    middles = (ndimage.median_filter(run, 3, mode="nearest") for run in runs)  # It drops a spike and keeps a step.
    return np.concatenate([ndimage.convolve1d(middle, [0.2, 0.6, 0.2], mode="nearest") for middle in middles])
