"""MOTChallenge's `gt.txt`: frame, track, left, top, width, height, whether it counts, class and visibility.

Tools differ on what follows the seventh value, and on the number of the first class. A whole file shows which it is.
"""

import configparser
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...structures.frames import UNGRADED, grade_of
from . import values
from .listed import Addition, Change, Layout, ListedBox, ListedFrame
from .text_files import class_number, names_by_line, read_text, rows_of, with_cells

_CLASSES = (
    "pedestrian,person on vehicle,car,bicycle,motorbike,non motorized vehicle,static person,distractor,occluder,"
    "occluder on the ground,occluder full,reflection,crowd"
).split(",")
_VISDRONE_CLASSES = "pedestrian,people,bicycle,car,van,truck,tricycle,awning-tricycle,bus,motor,others".split(",")
# The challenge does not score these classes, but they are objects all the same.
_UNSCORED_OBJECTS = set(_CLASSES[1:7])
_CELL = r"[^,;\s]+"
_VISIBILITY_OF_GRADE = 1.0, 0.75, 0.3
# A shorter row counts for scoring, and has no class and no visibility.
_DEFAULTS = 1, -1, -1
# What a row ends in: a class and a visibility; a class and CVAT's flag, 0 for occluded; VisDrone's class, truncation
# and grade; or a place in the world.
_VISIBILITY, _FLAG, _VISDRONE, _WORLD = range(4)
Rows = Mapping[int, list[float]]  # by the index of the line
Survey = tuple[int, set[float], bool]  # how a file's rows end, its class numbers, and whether it has scores


def sequence_of(path: Path) -> Path:
    return path.parent.parent if path.parent.name.lower() in ("gt", "det") else path.parent


def _names_file(path: Path) -> Path | None:
    folders = path.parent, sequence_of(path), Path(os.path.normpath(sequence_of(path) / ".."))
    files = [path.with_name("labels.txt"), *(folder / "classes.txt" for folder in folders)]
    return next(filter(Path.is_file, files), None)


def companions(path: Path) -> list[Path]:
    return [one for one in (sequence_of(path) / "seqinfo.ini", _names_file(path)) if one and one.is_file()]


def _settings(path: Path) -> Mapping[str, str]:
    file = sequence_of(path) / "seqinfo.ini"
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=";#")
    try:
        parser.read_string("\n".join(map(str.strip, read_text(file).splitlines())) if file.is_file() else "")
    except configparser.Error as error:
        raise ValueError(f"{file} is broken: {error}") from None
    return {key: value for section in parser.values() for key, value in section.items()}


def _rows(path: Path) -> Rows:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        separators = {one.strip() for one in re.findall(r"[,;\s]+", line.strip())}
        if len(separators) > 1 or any(len(one) > 1 for one in separators):
            raise ValueError(f"{path}, line {number}: a MOT row has decimal points, one separator and no empty value.")
    rows, found = rows_of(path, _CELL), {}
    for at, cells in rows:
        origin = f"{path}, line {at + 1}"
        if not 6 <= len(cells) <= 10 or len(cells) != len(rows[0][1]):
            raise ValueError(
                f"{origin}: all MOT rows have the same 6 to 10 values, with decimal points: frame, track, left, top, "
                f"width, height and so on. Received: {len(cells)} values"
            )
        found[at] = values.numbers(cells, "a MOT row's values", origin) + list(_DEFAULTS[len(cells) - 6 :])
    return found


def _ending(path: Path, rows: Rows) -> int:
    ends, by_cvat = [row[7:] for row in rows.values()], path.with_name("labels.txt").is_file()
    classes, ninth, tenth = ({end[at] for end in ends if len(end) > at} for at in range(3))
    if tenth:
        whole = not any(number % 1 for number in classes)
        if whole and min(classes) >= 0 < max(classes) and ninth | tenth <= {0, 1, 2}:
            return _VISDRONE
        shares = all(0 <= one <= 1.001 or one == -1 for one in ninth)
        if not by_cvat and not (whole and min(classes) >= -1 and shares and tenth == {-1}):
            return _WORLD
    return _FLAG if by_cvat and 0 in ninth and ninth <= {-1, 0, 1} else _VISIBILITY


def _has_scores(rows: Rows) -> bool:
    """A tracker writes a score where the challenge has a flag."""
    return any(row[6] % 1 or abs(row[6]) > 1 for row in rows.values())


def _edges(row: list[float], origin: str) -> values.Box:
    left, top, width, height = row[2:6]
    return values.corners([left, top, left + width, top + height], origin)


def results(path: Path) -> Iterator[tuple[int, ListedBox]]:
    """The frame's number and the box of each row that a detector or a tracker wrote."""
    rows = _rows(path)
    scored, classed = _has_scores(rows), _ending(path, rows) != _WORLD
    for at, row in rows.items():
        origin, label = f"{path}, line {at + 1}", values.spelt(row[7]) if classed and row[7] >= 0 else ""
        box = ListedBox("", label, _edges(row, origin), track=values.track(row[1]), score=row[6] if scored else None)
        yield values.count(row[0], "the frame", origin), box


def survey(path: Path) -> Survey:
    rows = _rows(path)
    return _ending(path, rows), {row[7] for row in rows.values()}, any(row[6] % 1 for row in rows.values())


def names_of(surveys: Mapping[Path, Survey], given: Mapping[str, str]) -> dict[Path, Mapping[str, str]]:
    """For each folder, the classes by their numbers. `given` are the user's, for numbers from 0 that no file names."""
    used: dict[Path | None, set[float]] = {}
    for file, (ending, classes, _) in surveys.items():
        numbers = used.setdefault((named := _names_file(file)) and named.resolve(), set())
        numbers |= {number for number in classes if ending != _WORLD and (number or ending != _VISDRONE)}

    def names(file: Path) -> Mapping[str, str]:
        ending, _, has_scores = surveys[file]
        numbers = used[(named := _names_file(file)) and named.resolve()]
        if named and (stated := re.match(r"\s*([01]):", read_text(named))):
            return names_by_line(named, int(stated[1]))
        if named:
            # CVAT counts the lines of labels.txt from 1, and other tools those of classes.txt from 0.
            from_one = ending == _VISDRONE or named.name == "labels.txt" or len(names_by_line(named)) in numbers
            return names_by_line(named, int(from_one and 0 not in numbers))
        # A tracker writes a score where the challenge has a flag, and has classes of its own.
        if (0 in numbers or has_scores) and ending != _VISDRONE:
            return given or {values.spelt(number): values.spelt(number) for number in numbers if number >= 0}
        return {str(at): name for at, name in enumerate(_VISDRONE_CLASSES if ending == _VISDRONE else _CLASSES, 1)}

    return {file.parent: names(file) for file in surveys}


def keep_numbering(layout: Layout, copies: Mapping[Path, Path]) -> None:
    """Writes the numbers into a copy's list of classes, if the copy lacks the class that showed where they start."""
    surveys = {copies[file]: survey(copies[file]) for file in layout.files}
    read_as = names_of(surveys, layout.names[layout.files[0].parent])
    for file in layout.files:
        names, copy = layout.names[file.parent], copies[file]
        _, classes, _ = surveys[copy]
        if all(names.get(number) == read_as[copy.parent].get(number) for number in map(values.spelt, classes)):
            continue
        if (named := _names_file(file)) is None:
            raise ValueError(f"A copy of {file} would be read with other classes. List them in a classes.txt there.")
        copies[named].write_text("".join(f"{number}: {name}\n" for number, name in names.items()), "utf-8")


def stated_size(path: Path) -> tuple[float, float] | None:
    settings = _settings(path)
    return values.stated_size(settings.get("imwidth"), settings.get("imheight"), f"{path}, seqinfo.ini")


def _share_in_frame(box: values.Box, size: tuple[float, float] | None) -> float:
    """The share of the box that lies in the frame. MOT counts the rest as not visible."""
    share = 1.0
    for low, high, side in zip(box[:2], box[2:], size or (math.inf,) * 2, strict=True):
        share *= max(min(high, side) - max(low, 0), 1e-6) / max(high - low, 1e-6)
    return share


def _box(row: list[float], ending: int, names: Mapping[str, str], size: tuple | None, origin: str) -> ListedBox:
    track, counts = row[1], row[6]
    number, visibility = (-1, -1) if ending == _WORLD else row[7:9]
    region = ending == _VISDRONE and number == 0
    if (label := "object" if number == -1 or region else names.get(values.spelt(number))) is None:
        raise ValueError(f"{origin}: {number:g} is no class. List the names in labels.txt beside it; the first is 1.")
    unscored = label in _UNSCORED_OBJECTS and list(names.values()) == _CLASSES
    edges = _edges(row, origin)
    box = ListedBox(
        "", label, edges, ignored="ignore" * (region or not (counts or unscored)), track=values.track(track)
    )
    if ending == _VISDRONE:
        return box._replace(grade=int(row[9]))
    if not (0 <= visibility <= 1.001 or visibility == -1):
        raise ValueError(f"{origin}: visibility must be a share from 0 to 1, or -1. Received: {visibility:g}")
    if ending == _FLAG or visibility < 0:
        return box._replace(grade=UNGRADED if visibility < 0 else int(1 - visibility))
    return box._replace(grade=grade_of(1 - visibility / _share_in_frame(edges, size)), visibility=visibility)


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    ending, stated = _ending(path, rows := _rows(path)), stated_size(path)
    frames, scored = dict[int, list[ListedBox]](), _has_scores(rows)
    for index, (at, row) in enumerate(rows.items()):
        origin = f"{path}, line {at + 1}"
        box = _box(row, ending, layout.names[path.parent], stated or layout.sizes.get(path), origin)
        box = box._replace(id=str(index), place=at, score=row[6] if scored else None)
        frames.setdefault(values.count(row[0], "the frame", origin), []).append(box)
    folder, sequence = _settings(path).get("imdir", "img1"), sequence_of(path).absolute()
    from_zero = (one for one in (sequence / folder).glob("0*.*") if not one.stem.strip("0"))
    if 0 not in frames and (first := next(from_zero, None)):
        raise ValueError(f"MOT counts frames from 1, but there is {first}. Number the images as {path} does.")
    # MOT17 holds each video three times, once for each detector.
    video = re.sub(r"-(DPM|FRCNN|SDP)$", "", str(sequence if path.stem.lower() in ("gt", "det") else path))
    return [
        ListedFrame(
            *(path, tuple(f"{folder}/{time:0{digits}d}" for digits in (8, 7, 5, 4, 1, 6)), boxes, stated),
            visible_only=False,
            video=video,
            time=time,
            grades={_WORLD: 0, _FLAG: 2}.get(ending, 3),
        )
        for time, boxes in sorted(frames.items())
    ]


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change], added: Sequence[Addition] = ()) -> bytes:
    ending, size = _ending(path, rows := _rows(path)), stated_size(path) or layout.sizes.get(path)

    def cells(old: list[float], change: Change) -> dict[int, str]:
        new, box = {}, change.box or (old[2], old[3], old[2] + old[4], old[3] + old[5])
        if change.label is not None and (change.label != "object" or old[7] != -1) and ending != _WORLD:
            new[7] = "-1" if change.label == "object" else class_number(layout.names[path.parent], change.label, path)
        if change.box is not None:
            new |= dict(enumerate(map(values.spelt, (*box[:2], box[2] - box[0], box[3] - box[1])), 2))
        if change.grade is not None and ending == _VISDRONE:
            new[9] = str(change.grade)
        elif change.grade is not None and ending == _FLAG:
            new[8] = str(int(not change.grade))
        elif ending == _VISIBILITY and (change.grade, change.visibility) != (None, None):
            typical = _VISIBILITY_OF_GRADE[change.grade or 0] * _share_in_frame(box, size)
            # The value is never 0, since a file of zeros and ones would be read as CVAT's flags.
            new[8] = values.spelt(max(typical if change.visibility is None else change.visibility, 1e-5), 5)
        return new

    def numbers(words: Sequence[str]) -> list[float]:
        return [*map(float, words), *_DEFAULTS[len(words) - 6 :]]

    first = next((line for line in read_text(path).splitlines() if line.strip()), "0,0,0,0,0,0,1,-1,-1")
    separator, length = re.findall(r"[,;\s]+", first.strip())[0], len(re.findall(_CELL, first))
    unknown = ["0" if ending == _VISDRONE else "-1"] * 2
    blanks = [[str(one.frame.time), str(one.track), *"0000", "1", "-1", *unknown][:length] for one in added]
    changed = [(rows[at], change) for at, change in changes.items() if not change.deleted]
    changed += [(numbers(words), one.change) for words, one in zip(blanks, added, strict=True)]
    width = max((column + 1 for row, change in changed for column in cells(row, change)), default=0)
    # All rows have one length, so where some gain a value the others get its default.
    defaults = {column: str(value) for column, value in enumerate(_DEFAULTS, 6) if length <= column < width}
    lines = [(separator.join(words), one.change) for words, one in zip(blanks, added, strict=True)]
    every = dict.fromkeys(rows, Change()) | dict(changes)
    return with_cells(path, every, lines, lambda words, change: defaults | cells(numbers(words), change), _CELL)
