"""YOLO's text files, a file for each frame."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_compnet.labels.formats import segmentations, values
from keras_compnet.labels.formats.listed import Addition, Change, Layout, ListedBox, ListedFrame
from keras_compnet.labels.formats.text_files import class_number, rows_of, with_cells
from keras_compnet.structures.frames import UNTRACKED

_MAX_FILES_SAMPLED = 200


def _has_keypoints(row: list[float]) -> bool:
    """Whether the box is followed by keypoints, each with a third value that says whether it is visible."""
    return len(row) >= 10 and len(row) % 3 == 1 and set(row[6::3]) <= {0, 1, 2}


def _box(index: int, place: int, words: list[str], names: Mapping[str, str], origin: str) -> ListedBox:
    number, *row = values.numbers(words, "a YOLO row's values", origin)
    outline = score = None
    if len(row) == 4 or (len(row) == 5 and 0 <= row[4] <= 1):  # the fifth is a detector's score
        row, score = row[:4], row[4] if row[4:] else None
    elif len(row) >= 6 and len(row) % 2 == 0 and max(row) < 1.9 and not _has_keypoints(row):
        outline = segmentations.polygons([row], origin)
    else:
        raise ValueError(
            f"{origin}: a YOLO row is a class and then x, y, width and height, with or without a score and a track, or "
            "a polygon's points, in shares of the image's sides. A turned box is written as its corners, and keypoints "
            "need `kpt_shape` in data.yaml. "
            f"Received: {len(words)} values"
        )
    box, key = values.yolo_box(row, origin), str(int(number))
    if number < 0 or number % 1 or (names and key not in names):
        known = f" among {list(names)[:20]}. The names must be those of all classes, in order" * bool(names)
        raise ValueError(f"{origin}: {words[0]} is not a class number{known}.")
    label = names.get(key, key)
    return ListedBox(str(index), label, box, place=place, segmentation=outline, derived=len(row) > 4, score=score)


def has_polygons(files: Sequence[Path]) -> bool:
    """Whether an evenly spaced sample of the files has a row that can only be a polygon."""
    rows = (words for file in files[:: len(files) // _MAX_FILES_SAMPLED + 1] for _, words in rows_of(file))
    return any(len(words) > 7 or (len(words) == 7 and values.whole_number(words[-1]) is None) for words in rows)


def _tracks(rows: list[list[str]], path: Path, among_polygons: bool) -> list[int]:
    """Each row's track id, or an empty list. A tracker ends every row with an id, after the box or its score."""
    ids, lengths = [values.whole_number(words[-1]) for words in rows], set(map(len, rows))
    if lengths not in ({6}, {7}) or None in ids:
        return []
    if among_polygons and lengths == {7} and set(ids) <= {0, 1}:
        return []
    # An id of 0 or 1 with a decimal point could be a score, or a triangle's corner on the image's edge.
    sure = any(words[-1].isdecimal() or number not in (0, 1) for words, number in zip(rows, ids, strict=True))
    if lengths == {7} and not sure:
        raise ValueError(
            f"{path}: its rows could be polygons of three points, or boxes with a score and a track. Write a track "
            "without a decimal point, or repeat a polygon's last point."
        )
    return list(map(values.track, ids)) if sure and (lengths == {7} or len(set(ids)) == len(ids)) else []


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    rows, boxes = rows_of(path), list[ListedBox]()
    tracks = [] if layout.keypoints else _tracks([words for _, words in rows], path, layout.polygons)
    for index, (place, words) in enumerate(rows):
        origin, more = f"{path}, line {place + 1}", words[5:-1] if tracks else []
        box = _box(index, place, words[:5] if layout.keypoints or tracks else words, layout.names[path.parent], origin)
        score = values.numbers(more, "the score", origin)[0] if more else box.score
        boxes.append(box._replace(track=tracks[index], score=score) if tracks else box)
    return [ListedFrame(path, (path.stem,), boxes, in_shares=True, grades=0)]


def _blank(path: Path, layout: Layout, addition: Addition) -> tuple[str, Change]:
    """A row of the kind that the other rows are, since YOLO's trainers refuse or misread a mixture."""
    source, words = next(((one, row) for one in (path, *layout.files) for _, row in rows_of(one)), (path, []))
    usual = next(iter(read(source, layout._replace(names={source.parent: {}}))[0].boxes), None)
    if usual and usual.derived:
        corners = (values.spelt(addition.box[at], 6) for at in (0, 1, 2, 1, 2, 3, 0, 3))
        return " ".join(["0", *corners]), addition.change._replace(box=None)
    more = ["0"] * (len(words) - 5) if layout.keypoints else []
    if usual and not layout.keypoints:
        more = ["1.0"] * (usual.score is not None) + [str(addition.track)] * (usual.track != UNTRACKED)
    return " ".join(["0"] * 5 + more), addition.change


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change], added: Sequence[Addition] = ()) -> bytes:
    def cells(old: list[str], change: Change) -> dict[int, str]:
        new = {} if change.label is None else {0: class_number(layout.names[path.parent], change.label, path)}
        if change.box is not None:
            left, top, right, bottom = change.box
            row = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
            new |= {at: values.spelt(value, 6) for at, value in enumerate(row, 1)}
        return new

    return with_cells(path, changes, [_blank(path, layout, one) for one in added], cells)
