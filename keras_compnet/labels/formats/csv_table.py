"""A CSV of paths, labels and optional boxes, as spreadsheets save it."""

import csv
import io
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.image_files import Box
from keras_compnet.labels.formats import csv_columns, values
from keras_compnet.labels.formats.csv_columns import AXES, BOX_ROLES, NUMBER, Columns
from keras_compnet.labels.formats.listed import Addition, Change, Entry, Layout, ListedBox, ListedFrame
from keras_compnet.labels.formats.split_names import split_in
from keras_compnet.labels.formats.text_files import encoded_like, read_text
from keras_compnet.structures.frames import UNTRACKED

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20
_NO_GRADES = 'If that column holds no grades, pass `columns={"occluded": None}` or --columns occluded=. '


class _Table(NamedTuple):
    lines: list[str]  # with their endings
    header_line: int  # counted from 1
    delimiter: str
    header: list[str]
    rows: dict[str, list[str]]  # by the words that their error messages begin with
    located: csv_columns.Located


def read_table(path: Path, columns: Columns | None = None) -> list[Entry]:
    return [entry for entry, _ in _rows(path, _table(path, columns, False), False)]


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    """One frame for each image that the rows name. Every row needs a box, but the label is optional."""
    table = _table(path, layout.columns, True)
    frames: dict[Path, ListedFrame] = {}
    # If a column named "occluded" holds something other than grades, there is nowhere to write them.
    grades = 0 if "occluded" in table.header and ("occluded",) not in table.located else 2
    boxes: dict[Path, list[ListedBox]] = {}
    at = table.header.index("hidden_share") if "hidden_share" in table.header else None
    stated = [math.inf if at is not None and cells[at] else math.nan for cells in table.rows.values()]
    derived = any(len(roles) > 1 for roles in table.located)
    for row, (entry, cells) in enumerate(_rows(path, table, True)):
        origin = entry.origin.removesuffix(": ")
        if entry.box is None:
            raise ValueError(f"{origin}: There is no box. A box is xmin, ymin, xmax, ymax, in pixels.")
        if values.whole_number(cells.get("rotation") or 0) != 0:
            raise ValueError(
                f"{origin}: the box is turned, and tools differ on the unit and the centre. Give the box around it, or "
                'pass `columns={"rotation": None}` or --columns rotation=.'
            )
        video, split = f"{path}, {cells['video']}" if cells.get("video") else "", split_in(cells.get("split", ""))
        names, own = (os.path.relpath(entry.path, path.parent),), boxes.setdefault(entry.path, [])
        frame = frames.setdefault(entry.path, ListedFrame(path, names, own, video=video, split=split, grades=grades))
        if entry.size and frame.size not in (None, entry.size):
            raise ValueError(
                f"{entry.origin}{entry.path.name} had another width and height above. If those columns are not the "
                'image\'s size, pass `columns={"width": None}` or --columns width=.'
            )
        if split != frame.split:
            raise ValueError(f"{entry.origin}{entry.path.name} was in another split above. Keep each frame in one.")
        frames[entry.path] = frame._replace(size=entry.size or frame.size)
        facts = entry.label, values.corners(entry.box, origin), values.grade(cells.get("occluded"), origin, _NO_GRADES)
        track = values.track(cells.get("track"))
        own.append(
            ListedBox(
                cells.get("id") or str(row), *facts, place=row, track=track, visibility=stated[row], derived=derived
            )
        )
    return list(frames.values())


def _blank(table: _Table, addition: Addition, number: int) -> list[str]:
    """A row with what the frame's first row says of the frame, and the box's cells that a change does not write."""
    first, row = list(table.rows.values())[addition.frame.boxes[0].place], [""] * len(table.header)
    own = {"id": str(number), "track": "" if addition.track == UNTRACKED else str(addition.track)}
    numbers = _new_cells(addition.change, False)
    for roles, at in table.located.items():
        if len(roles) > 1:
            row[at] = f"[{', '.join(numbers[role] for role in roles)}]"
        else:
            row[at] = first[at] if roles[0] in ("path", "width", "height", "video", "split") else own.get(roles[0], "")
    return row


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change], added: Sequence[Addition] = ()) -> bytes:
    table = _table(path, layout.columns, True)
    header, places = list(table.header), {roles[0]: at for roles, at in table.located.items() if len(roles) == 1}
    comma = any(re.fullmatch(r"\d+,\d+", cell) for row in table.rows.values() for cell in row)
    changes = {**changes, **{row: one.change for row, one in enumerate(added, len(table.rows))}}
    new = {row: _new_cells(change, comma) for row, change in changes.items()}
    if not any(entry.size for entry, _ in _rows(path, table, True)):  # Then a width and a height are the box's.
        for cells in new.values():
            cells |= {side: cells[f"box_{side}"] for side in ("width", "height") if f"box_{side}" in cells}
    ids = [values.whole_number(row[places["id"]]) or 0 for row in table.rows.values()] if "id" in places else [0]
    blanks = [_blank(table, one, number) for number, one in enumerate(added, max(ids) + 1)]
    if "hidden_share" in header:
        places["hidden_share"] = at = header.index("hidden_share")
        for number, row in enumerate(table.rows.values()):
            change = changes.get(number, Change())
            grade = change.grade if change.corrected else None
            if change.outdated or (grade is not None and values.contradicts(row[at], grade, False)):
                new[number]["hidden_share"] = ""
            elif row[at]:  # What people measured stays.
                new.get(number, {}).pop("hidden_share", None)
    for role in ("label", "occluded", "hidden_share"):
        if role not in places and any(role in cells for cells in new.values()) and role not in header:
            places[role] = len(header)
            header.append(role)
    text, rows = io.StringIO(), itertools.count()
    ending = re.sub(r"[^\r\n]", "", table.lines[table.header_line - 1]) or "\n"
    # Only "\r\n" makes the writer quote both kinds of line break, so each row gets the file's own ending afterwards.
    writer, lines = csv.writer(text, delimiter=table.delimiter, lineterminator="\r\n"), []
    body = csv.reader(table.lines[table.header_line :], delimiter=table.delimiter, skipinitialspace=True)
    for number, row in enumerate([header, *body, *blanks]):
        if number and any(map(str.strip, row)):
            row = (row + [""] * len(header))[: len(header)]
            if changes.get(place := next(rows), Change()).deleted:
                continue
            for role, cell in new.get(place, {}).items():
                if role in places:
                    row[places[role]] = cell
        start = text.tell()
        writer.writerow(row)
        text.seek(start)
        lines.append(text.read()[:-2] + ending)
    return encoded_like(path, "".join(table.lines[: table.header_line - 1] + lines))


def _new_cells(change: Change, decimal_comma: bool) -> dict[str, str]:
    numbers = {"occluded": change.grade, "hidden_share": change.hidden_share}
    for roles, low, high in zip(AXES, (change.box or ())[:2], (change.box or ())[2:], strict=False):
        numbers |= zip(roles, (low, high, (low + high) / 2, high - low), strict=True)
    cells = {role: values.spelt(value) for role, value in numbers.items() if value is not None}
    cells = {role: cell.replace(".", ",") if decimal_comma else cell for role, cell in cells.items()}
    return cells | ({} if change.label is None else {"label": change.label})


def has_only_boxes(path: Path, columns: Columns | None = None) -> bool:
    return all(entry.box for entry, _ in _rows(path, _table(path, columns, True), True))


def lists_boxes(head: str) -> bool:
    """Whether the header names the columns of a box. The library's own tables of results do not count."""
    try:
        header = list(map(csv_columns.plain, _find_header(head.splitlines(), Path(), {}, ["path"])[2]))
    except ValueError:
        return False
    return bool(csv_columns.box_by_name(header)) and not {"occludedfraction", "missingdoubt"} & set(header)


def _table(path: Path, columns: Columns | None, frames: bool) -> _Table:
    given = csv_columns.checked(columns)
    lines = io.StringIO(read_text(path, save_as='"CSV UTF-8"'), newline="").readlines()
    line, delimiter, header = _find_header(lines, path, given, _required(frames))
    rows = dict(_cells(lines, line, delimiter, len(header), path))
    located = csv_columns.locate(path, header, list(rows.values()), given, frames)
    return _Table(lines, line, delimiter, header, rows, located)


def _required(frames: bool) -> tuple[str, ...]:
    return ("path",) if frames else ("path", "label")


def _rows(path: Path, table: _Table, frames: bool) -> list[tuple[Entry, dict[str, str]]]:
    rows, located, delimiter, required = table.rows, table.located, table.delimiter, _required(frames)
    if not rows:
        raise ValueError(f"{path} has a header but no rows.")
    by_role = {origin: _by_role(row, located, origin) for origin, row in rows.items()}
    entries = [_entry(cells, path.parent, delimiter, origin, required) for origin, cells in by_role.items()]
    # A few inverted boxes are broken rows. If most are inverted, the columns mean something else.
    inverted = [one for one in entries if one.box and (one.box[2] < one.box[0] or one.box[3] < one.box[1])]
    if 2 * len(inverted) > sum(one.box is not None for one in entries):
        raise ValueError(
            f"{inverted[0].origin}A box needs xmin < xmax and ymin < ymax. If those columns are its width and height, "
            f"say so with `columns` or --columns. Received: box={inverted[0].box}"
        )
    if all(_states_own_size(entry) for entry in entries):
        entries = [entry._replace(size=None) for entry in entries]
    return list(zip(entries, by_role.values(), strict=True))


def _find_header(
    lines: list[str], path: Path, given: Mapping[tuple, str | None], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names. Titles may stand above it."""
    for number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            if csv_columns.is_header(cells, given, required):
                return number, delimiter, [cell.strip() for cell in cells]
    names = " and ".join(f"`{given.get((role,)) or role}`" for role in ("path", "label"))
    raise ValueError(
        f"{path} needs a header with the columns {names} in its first {MAX_HEADER_LINE} lines. Give other names with "
        '`columns={"path": ..., "label": ...}` or --columns. '
        f"Received: first line={''.join(lines[:1]).strip()[:80]!r}"
    )


def _cells(lines: list[str], start: int, delimiter: str, width: int, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not empty, after the words that its error messages begin with."""
    line, reader = start, csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            origin, line = f"{path}, line {line + 1}: ", start + reader.line_num
            row = [cell.strip() for cell in raw]
            if any(row[width:]):
                raise ValueError(f"{origin}More cells than the header has. Quote any cell that holds {delimiter!r}.")
            if any(row):
                yield origin, row + [""] * (width - len(row))
    except csv.Error as error:
        raise ValueError(f"{path}, line {line + 1}: {error}. Check its quotes.") from None


def _by_role(row: Sequence[str], located: csv_columns.Located, origin: str) -> dict[str, str]:
    cells: dict[str, str] = {}
    for roles, at in located.items():
        values = [row[at]] if len(roles) == 1 else csv_columns.numbers_in(row[at])
        values = values if row[at].strip("[](){}") or len(roles) == 1 else [""] * len(roles)
        if len(values) != len(roles):
            raise ValueError(f"{origin}Expected the numbers {', '.join(roles)}. Received: {row[at][:80]!r}")
        cells |= zip(roles, values, strict=True)
    return cells


def _entry(cells: dict[str, str], folder: Path, delimiter: str, origin: str, required: Sequence[str]) -> Entry:
    for name in ("path", "label"):
        if name in required and not cells.get(name):
            raise ValueError(f"{origin}The {name} is empty. Fill it in or remove the row.")
        if re.search(r"[\x00-\x1f]", cells.get(name, "")):
            raise ValueError(
                f"{origin}The {name} holds a line break or another control character. Remove it, or close the quote. "
                f"Received: {name}={cells[name][:80]!r}"
            )
    box = _box(cells, delimiter, origin) if any(cells.get(role) for role in BOX_ROLES) else None
    sides = [side for side in ("width", "height") if box and re.fullmatch(NUMBER, cells.get(side, ""))]
    width, height = (_number(x, cells[x], delimiter, origin) if x in sides else 0 for x in ("width", "height"))
    file = _file(folder, cells["path"].replace("\\", "/"))
    return Entry(file, cells.get("label", ""), box, origin, values.stated_size(width, height, origin))


def _states_own_size(entry: Entry) -> bool:
    """Whether the stated width and height may be those of the box, as in some tables, and not of the image."""
    if entry.box is None or entry.size is None:
        return True
    return all(abs(entry.box[axis + 2] - entry.box[axis] - entry.size[axis]) <= 1 for axis in (0, 1))


def _file(folder: Path, name: str) -> Path:
    """The file's path in whichever Unicode normal form exists, since macOS stores an accent apart from its letter."""
    paths = [folder / spelling for spelling in (name, composed(name), unicodedata.normalize("NFD", name))]
    return next(filter(os.path.exists, paths), paths[0])


def _box(cells: dict[str, str], delimiter: str, origin: str) -> Box:
    (left, right), (top, bottom) = (
        _span(*(_number(role, cells[role], delimiter, origin) if role in cells else None for role in axis))
        for axis in AXES
    )
    box = left, top, right, bottom
    if max(box) < 2 and right > left and bottom > top:
        raise ValueError(f"{origin}A box must be in pixels, not in fractions of the image. Received: box={box}")
    return box


def _span(low: float | None, high: float | None, centre: float | None, length: float | None) -> tuple[float, float]:
    """The low and the high edge along one axis, from any two of the four values."""
    shares = ((0, low), (1, high), (0.5, centre))
    (share, point), *others = ((share, value) for share, value in shares if value is not None)
    length = (others[0][1] - point) / (others[0][0] - share) if length is None else length
    return point - share * length, point + (1 - share) * length if high is None else high


def _number(name: str, text: str, delimiter: str, origin: str) -> float:
    if not re.fullmatch(NUMBER, text):
        raise ValueError(f"{origin}A box needs four plain numbers, or four empty cells. Received: {name}={text!r}")
    # Semicolons come from the locales in which a point groups thousands.
    if re.fullmatch(r"[1-9]\d?[.,]\d{3}", text) and ("," in text or delimiter == ";"):
        raise ValueError(
            f"{origin}{name}={text!r} may have a decimal or a thousands separator. Write whole pixels, ungrouped."
        )
    return float(text.replace(",", "."))
