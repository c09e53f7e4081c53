"""MOTChallenge's `gt.txt`: frame, track, left, top, width, height, whether it counts, class and visibility."""

import configparser
import math
import re
from collections.abc import Mapping
from pathlib import Path

from keras_compnet.data.formats import values
from keras_compnet.data.formats.listed import Change, Layout, ListedBox, ListedFrame
from keras_compnet.data.formats.text_files import class_number, names_by_line, read_text, rows_of, with_cells
from keras_compnet.structures.frames import GRADE_BORDERS, UNGRADED

_CLASSES = (
    "pedestrian,person on vehicle,car,bicycle,motorbike,non motorized vehicle,static person,distractor,occluder,"
    "occluder on the ground,occluder full,reflection,crowd"
).split(",")
# Those that the challenge does not score, but that are objects all the same.
_UNSCORED_OBJECTS = set(_CLASSES[1:7])
_CELL = r"[^,;\s]+"
# A visibility that stands for each grade.
_TYPICAL = 1.0, 0.75, 0.3


def sequence_of(path: Path) -> Path:
    return path.parent.parent if path.parent.name.lower() in ("gt", "det") else path.parent


def companions(path: Path) -> list[Path]:
    return list(filter(Path.is_file, (sequence_of(path) / "seqinfo.ini", path.with_name("labels.txt"))))


def _settings(path: Path) -> Mapping[str, str]:
    file, parser = (
        sequence_of(path) / "seqinfo.ini",
        configparser.ConfigParser(interpolation=None, inline_comment_prefixes=";#"),
    )
    try:
        parser.read_string("\n".join(map(str.strip, read_text(file).splitlines())) if file.is_file() else "")
    except configparser.Error as error:
        raise ValueError(f"{file} is broken: {error}") from None
    return {key: value for section in parser.values() for key, value in section.items()}


def _own_names(path: Path) -> dict[str, str]:
    return names_by_line(file, 1) if (file := path.with_name("labels.txt")).is_file() else {}


def _names(own: dict[str, str]) -> dict[str, str]:
    return own or {str(number): name for number, name in enumerate(_CLASSES, 1)}


def _known(cells: list, own: Mapping[str, str]) -> list:
    """Rows of ten end in a place in the world, unless CVAT wrote them."""
    return cells[: 7 if len(cells) == 10 and not own else 9]


def _inside(box: values.Box, size: tuple[float, float] | None) -> float:
    """MOT counts what is out of the frame as not visible."""
    share = 1.0
    for low, high, side in zip(box[:2], box[2:], size or (math.inf,) * 2, strict=True):
        share *= max(min(high, side) - max(low, 0), 1e-6) / max(high - low, 1e-6)
    return share


def _box(index: int, at: int, row: list[float], own: dict[str, str], size: tuple | None, origin: str) -> ListedBox:
    _, track, left, top, width, height, counts, number, visibility = row + [1.0, -1.0, -1.0][len(row) - 6 :]
    if (label := "object" if number == -1 else _names(own).get(values.spelt(number))) is None:
        raise ValueError(f"{origin}: {number:g} is no class. List the names in labels.txt beside it; the first is 1.")
    if not (0 <= visibility <= 1.001 or visibility == -1):
        raise ValueError(f"{origin}: visibility must be a share from 0 to 1, or -1. Received: {visibility:g}")
    edges = values.corners([left, top, left + width, top + height], origin)
    grade = UNGRADED if visibility < 0 else sum(1 - visibility / _inside(edges, size) > x for x in GRADE_BORDERS)
    ignored = "ignore" * (not counts and (bool(own) or label not in _UNSCORED_OBJECTS))
    box = ListedBox(str(index), label, edges, grade, ignored, at, track=values.track(track))
    return box._replace(visibility=visibility) if visibility >= 0 else box


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    settings, own, rows = _settings(path), _own_names(path), rows_of(path, _CELL)
    size = values.stated_size(settings.get("imwidth"), settings.get("imheight"), f"{path}, seqinfo.ini")
    for number, line in enumerate(read_text(path).splitlines(), 1):
        separators = {one.strip() for one in re.findall(r"[,;\s]+", line.strip())}
        if len(separators) > 1 or any(len(one) > 1 for one in separators):
            raise ValueError(f"{path}, line {number}: a MOT row has decimal points, one separator and no empty value.")
    frames: dict[int, list[ListedBox]] = {}
    for index, (at, cells) in enumerate(rows):
        origin = f"{path}, line {at + 1}"
        if not 6 <= len(cells) <= 10 or len(cells) != len(rows[0][1]):
            raise ValueError(
                f"{origin}: all MOT rows have the same 6 to 10 values, with decimal points: frame, track, left, top, "
                f"width, height and so on. Received: {len(cells)} values"
            )
        row = _known(values.numbers(cells, "a MOT row's values", origin), own)
        frames.setdefault(values.count(cells[0], "the frame", origin), []).append(
            _box(index, at, row, own, size, origin)
        )
    folder, sequence = settings.get("imdir", "img1"), sequence_of(path).absolute()
    if 0 not in frames and (first := next((sequence / folder).glob("000000.*"), None)):
        raise ValueError(f"MOT counts frames from 1, but there is {first}. Number the images as {path} does.")
    # MOT17 holds each video three times, once for each detector.
    video = re.sub(r"-(DPM|FRCNN|SDP)$", "", str(sequence if path.stem.lower() in ("gt", "det") else path))
    return [
        ListedFrame(
            *(path, tuple(f"{folder}/{time:0{digits}d}" for digits in (8, 5, 4, 1, 6)), boxes, size),
            visible_only=False,
            video=video,
            time=time,
        )
        for time, boxes in sorted(frames.items())
    ]


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change]) -> bytes:
    own, settings = _own_names(path), _settings(path)
    size = values.stated_size(settings.get("imwidth"), settings.get("imheight"), str(path))

    def cells(old: list[str], change: Change) -> dict[int, str]:
        new, (left, top, width, height), visibility = {}, map(float, old[2:6]), change.visibility
        if visibility is None and change.grade is not None:
            visibility = _TYPICAL[change.grade] * _inside((left, top, left + width, top + height), size)
        if visibility is not None:
            new[8] = values.spelt(visibility, 5)
        if change.label is not None:
            new[7] = "-1" if change.label == "object" else class_number(_names(own), change.label, path)
        if change.box is not None:
            left, top, right, bottom = change.box
            new |= dict(enumerate(map(values.spelt, (left, top, right - left, bottom - top)), 2))
        if (columns := len(_known(old, own))) == 8 and 8 in new:
            new[7] = f"{new.get(7, old[7])},{new[8]}"
        return {at: text for at, text in new.items() if at < columns}

    return with_cells(path, changes, cells, _CELL)
