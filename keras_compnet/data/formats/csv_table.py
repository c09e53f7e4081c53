"""A CSV of paths, labels and optional boxes, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.image_files import Box
from keras_compnet.data.formats import csv_columns
from keras_compnet.data.formats.csv_columns import AXES, BOX_ROLES, NUMBER, Columns
from keras_compnet.data.formats.listed import FLAGS, Entry, ListedBox, ListedFrame, corners, stated_size
from keras_compnet.structures.frames import UNGRADED

_GRADES = FLAGS | {"2": 2, "3": 3}
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20


def read_table(path: Path, columns: Columns | None = None) -> list[Entry]:
    return [entry for entry, _ in _rows(path, columns, frames=False)]


def read_frames(path: Path, columns: Columns | None = None) -> list[ListedFrame]:
    """Rows of one image are one frame. Every row needs a box, and none needs a label."""
    frames: dict[Path, list[ListedBox]] = {}
    sizes: dict[Path, tuple[float, float]] = {}
    for row, (entry, cells) in enumerate(_rows(path, columns, frames=True)):
        if entry.box is None:
            raise ValueError(f"{entry.origin}There is no box. A box is xmin, ymin, xmax, ymax, in pixels.")
        corners(entry.box, entry.origin.removesuffix(": "))
        if entry.size and sizes.setdefault(entry.path, entry.size) != entry.size:
            raise ValueError(
                f"{entry.origin}{entry.path.name} had another width and height above. If those columns are not the "
                'image\'s size, pass `columns={"width": None}` or --columns width=.'
            )
        grade = _GRADES.get(cells.get("occluded", "").lower(), UNGRADED)
        frames.setdefault(entry.path, []).append(ListedBox(cells.get("id") or str(row), entry.label, entry.box, grade))
    return [
        ListedFrame(path, (os.path.relpath(image, path.parent),), boxes, sizes.get(image))
        for image, boxes in frames.items()
    ]


def has_only_boxes(path: Path, columns: Columns | None = None) -> bool:
    return all(entry.box for entry, _ in _rows(path, columns, frames=True))


def _rows(path: Path, columns: Columns | None, frames: bool) -> list[tuple[Entry, dict[str, str]]]:
    given, required = csv_columns.checked(columns), ("path",) if frames else ("path", "label")
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text (at byte {error.start}). Save it as "CSV UTF-8".') from None
    line, delimiter, header = _find_header(lines, path, given, required)
    rows = dict(_cells(lines, line, delimiter, len(header), path))
    located = csv_columns.locate(path, header, list(rows.values()), given, frames)
    if not rows:
        raise ValueError(f"{path} has a header but no rows.")
    by_role = {origin: _by_role(row, located, origin) for origin, row in rows.items()}
    entries = [_entry(cells, path.parent, delimiter, origin, required) for origin, cells in by_role.items()]
    # Among sound ones, such a box is one broken row. Otherwise the whole table means something else.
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
    return Entry(file, cells.get("label", ""), box, origin, stated_size(width, height, origin))


def _states_own_size(entry: Entry) -> bool:
    """Some tables give the width and height of the box beside its edges, and not those of the image."""
    if entry.box is None or entry.size is None:
        return True
    return all(abs(entry.box[axis + 2] - entry.box[axis] - entry.size[axis]) <= 1 for axis in (0, 1))


def _file(folder: Path, name: str) -> Path:
    """macOS stores an accent apart from its letter, so a table and the disk may spell one name differently."""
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
    """The first two, from any two."""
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
