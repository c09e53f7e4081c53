"""KITTI's labels: type, truncation, grade, angle, the box, and then its place in 3D.

The object labels have a file for each frame. The tracking labels have one for each video, whose rows begin with the
frame and the track.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_compnet.labels.formats import values
from keras_compnet.labels.formats.listed import Addition, Change, Layout, ListedBox, ListedFrame
from keras_compnet.labels.formats.text_files import rows_of, with_cells

# These are KITTI's own values for a grade, an angle, a size and a place in 3D that are not known.
_BLANK = "class 0 3 -10 0 0 0 0 -1 -1 -1 -1000 -1000 -1000 -10"


def is_tracking(words: list[str]) -> bool:
    return len(words) in (17, 18) and None not in map(values.whole_number, words[:2])


def _box(index: int, place: int, words: list[str], origin: str) -> ListedBox:
    if len(words) not in (15, 16):
        raise ValueError(
            f"{origin}: a KITTI row has 15 values, or 16 with a score, and no space in its class's name. "
            f"Received: {len(words)} values"
        )
    truncation, *_ = values.numbers(words[1:], "the values after the class, whose name has no space,", origin)
    ignored = "ignore" * (words[0].lower() == "dontcare")
    edges, grade = values.corners(words[4:8], origin), values.grade(words[2], origin)
    box = ListedBox(str(index), words[0], edges, grade, ignored, place)
    # Tools that know nothing of truncation write 0 or -1.
    return box._replace(truncation=truncation) if 0 < truncation <= 1 else box


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    rows = [(at, words, f"{path}, line {at + 1}") for at, words in rows_of(path)]
    if not (rows and is_tracking(rows[0][1])):
        boxes = [_box(index, *row) for index, row in enumerate(rows)]
        return [ListedFrame(path, (path.stem,), boxes, visible_only=False, grades=3)]
    frames: dict[int, list[ListedBox]] = {}
    for index, (at, (time, track, *words), origin) in enumerate(rows):
        # In tracking labels, truncation is a level and not a share.
        box = _box(index, at, words, origin)._replace(track=values.track(track), truncation=float("nan"))
        frames.setdefault(values.count(time, "a tracking row's frame", origin), []).append(box)
    return [
        ListedFrame(path, (f"{path.stem}/{time:06d}",), boxes, visible_only=False, video=str(path), time=time, grades=3)
        for time, boxes in sorted(frames.items())
    ]


def _cells(words: list[str], change: Change) -> dict[int, str]:
    cells = dict(enumerate(map(values.spelt, change.box or ()), 4))
    cells |= {at: str(value) for at, value in ((0, change.label), (2, change.grade)) if value is not None}
    return {at + 2 * is_tracking(words): text for at, text in cells.items()}


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change], added: Sequence[Addition] = ()) -> bytes:
    first = next((words for _, words in rows_of(path)), [])
    score = " 1" * (len(first) in (16, 18))
    blanks = [(f"{one.frame.time} {one.track} " * is_tracking(first) + _BLANK + score, one.change) for one in added]
    return with_cells(path, changes, blanks, _cells)
