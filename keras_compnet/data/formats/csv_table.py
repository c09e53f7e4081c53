"""A CSV of paths, labels and optional boxes, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from keras_compnet._inputs.image_files import Box
from keras_compnet.data.files import Entry, composed
from keras_compnet.data.formats.listed import FLAGS, UNGRADED, ListedBox, ListedFrame

# Headers are compared in lower case, without spaces and punctuation. An earlier name wins.
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "classname", "class", "category"),
    "xmin": ("xmin", "x1", "left"),
    "ymin": ("ymin", "y1", "top"),
    "xmax": ("xmax", "x2", "right"),
    "ymax": ("ymax", "y2", "bottom"),
}
FRAME_COLUMNS = COLUMNS | {"id": ("id", "boxid", "annotationid"), "occluded": ("occluded",)}
_GRADES = FLAGS | {"2": 2, "3": 3}
EDGES = ("xmin", "ymin", "xmax", "ymax")
OTHER_BOX_COLUMNS = re.compile(r"[xy]0?|b?box([xy].*)?|c[xy]|[xy]cent(er|re)")
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20


def read_table(path: Path) -> list[Entry]:
    return [entry for entry, _ in _rows(path, COLUMNS, ("path", "label"))]


def read_frames(path: Path) -> list[ListedFrame]:
    """Rows of one image are one frame. Every row needs a box, and none needs a label."""
    frames: dict[Path, list[ListedBox]] = {}
    for row, (entry, cells) in enumerate(_rows(path, FRAME_COLUMNS, ("path",))):
        if entry.box is None:
            raise ValueError(f"{entry.origin}There is no box. A box is {', '.join(EDGES)}, in pixels.")
        grade = _GRADES.get(cells.get("occluded", "").lower(), UNGRADED)
        frames.setdefault(entry.path, []).append(ListedBox(cells.get("id") or str(row), entry.label, entry.box, grade))
    return [ListedFrame(path, (os.path.relpath(image, path.parent),), boxes) for image, boxes in frames.items()]


def has_only_boxes(path: Path) -> bool:
    return all(entry.box for entry, _ in _rows(path, COLUMNS, ("path",)))


def _rows(path: Path, known: Mapping[str, tuple], required: Sequence[str]) -> Iterator[tuple[Entry, dict[str, str]]]:
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text (at byte {error.start}). Save it as "CSV UTF-8".') from None
    line, delimiter, header = _find_header(lines, path, required)
    columns = _locate_columns(header, path, known)
    start, empty = line, True
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            origin, line = f"{path}, line {line + 1}: ", start + reader.line_num
            row = [cell.strip() for cell in raw]
            if not any(row):
                continue
            if any(row[len(header) :]):
                raise ValueError(f"{origin}More cells than the header has. Quote any cell that holds {delimiter!r}.")
            row += [""] * (len(header) - len(row))
            cells = {name: row[index] for name, index in columns.items()}
            empty = False
            yield _entry(cells, path.parent, delimiter, origin, required), cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {line + 1}: {error}. Check its quotes.") from None
    if empty:
        raise ValueError(f"{path} has a header but no rows.")


def _find_header(lines: list[str], path: Path, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names. Titles may stand above it."""
    for number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            header = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            # A title that is just "Image" is no header.
            if len(header) > 1 and all(set(COLUMNS[name]) & set(header) for name in required):
                return number, delimiter, header
    raise ValueError(
        f"{path} needs a header with the columns `path` and `label` in its first {MAX_HEADER_LINE} lines. "
        f"Received: first line={''.join(lines[:1]).strip()[:80]!r}"
    )


def _locate_columns(header: list[str], path: Path, known: Mapping[str, tuple]) -> dict[str, int]:
    columns = {}
    for name, aliases in known.items():
        if alias := next((alias for alias in aliases if alias in header), None):
            if header.count(alias) > 1:
                raise ValueError(f"{path} has more than one `{alias}` column. Remove or rename the others.")
            columns[name] = header.index(alias)
    missing = [edge for edge in EDGES if edge not in columns]
    # Passing over a box in another convention would quietly train on whole photos.
    if missing and (len(missing) < len(EDGES) or any(map(OTHER_BOX_COLUMNS.fullmatch, header))):
        raise ValueError(f"{path} lacks the box columns {missing}. A box is {', '.join(EDGES)}, in pixels.")
    return columns


def _entry(cells: dict[str, str], folder: Path, delimiter: str, origin: str, required: Sequence[str]) -> Entry:
    for name in ("path", "label"):
        if name in required and not cells[name]:
            raise ValueError(f"{origin}The {name} is empty. Fill it in or remove the row.")
        if re.search(r"[\x00-\x1f]", cells.get(name, "")):
            raise ValueError(
                f"{origin}The {name} holds a line break or another control character. Remove it, or close the quote. "
                f"Received: {name}={cells[name][:80]!r}"
            )
    box = _box(cells, delimiter, origin) if any(cells.get(edge) for edge in EDGES) else None
    return Entry(_file(folder, cells["path"].replace("\\", "/")), cells.get("label", ""), box, origin)


def _file(folder: Path, name: str) -> Path:
    """macOS stores an accent apart from its letter, so a table and the disk may spell one name differently."""
    paths = [folder / spelling for spelling in (name, composed(name), unicodedata.normalize("NFD", name))]
    return next(filter(os.path.exists, paths), paths[0])


def _box(cells: dict[str, str], delimiter: str, origin: str) -> Box:
    left, top, right, bottom = box = tuple(_number(edge, cells[edge], delimiter, origin) for edge in EDGES)
    if right <= left or bottom <= top:
        raise ValueError(f"{origin}A box needs xmin < xmax and ymin < ymax. Received: box={box}")
    if max(box) < 2:
        raise ValueError(f"{origin}A box must be in pixels, not in fractions of the image. Received: box={box}")
    return left, top, right, bottom


def _number(name: str, text: str, delimiter: str, origin: str) -> float:
    if not re.fullmatch(r"[+-]?(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?", text):
        raise ValueError(f"{origin}A box needs four plain numbers, or four empty cells. Received: {name}={text!r}")
    # Semicolons come from the locales in which a point groups thousands.
    if re.fullmatch(r"[1-9]\d?[.,]\d{3}", text) and ("," in text or delimiter == ";"):
        raise ValueError(
            f"{origin}{name}={text!r} may have a decimal or a thousands separator. Write whole pixels, ungrouped."
        )
    return float(text.replace(",", "."))
