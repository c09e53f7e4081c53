"""Which column of a table holds what: from the user's `columns`, and else from the header."""

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_compnet._core import checks

Columns = Mapping[str, str | None]
Located = dict[tuple[str, ...], int]  # a column may hold several numbers, and so have several roles

# Headers are compared in lower case, without spaces and punctuation. An earlier name wins.
NAMES = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": (
        *("label", "classname", "class", "category"),
        *(word + end for end in ("name", "id") for word in ("label", "class", "category")),
    ),
    "width": ("imagewidth", "imgwidth", "width"),
    "height": ("imageheight", "imgheight", "height"),
    "id": ("id", "boxid", "annotationid"),
    "occluded": ("occluded", "isoccluded"),
    "rotation": ("rotation",),
    "track": ("trackid", "trackerid"),
    "video": ("videoid", "video"),
    "split": ("split", "subset"),
}
_FRAME_ROLES = "id", "occluded", "rotation", "track", "video", "split"
EDGES = ("xmin", "ymin", "xmax", "ymax")
AXES = (("xmin", "xmax", "x_center", "box_width"), ("ymin", "ymax", "y_center", "box_height"))
BOX_ROLES = tuple(role for pair in zip(*AXES, strict=True) for role in pair)
NUMBER = r"[+-]?(?:\d{1,9}(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d{1,2})?"

_CORNERS = (
    *("xmin ymin xmax ymax", "x1 y1 x2 y2", "left top right bottom", "minx miny maxx maxy", "xtl ytl xbr ybr"),
    *("tlx tly brx bry", "tlcol tlrow brcol brrow", "mincol minrow maxcol maxrow", "colmin rowmin colmax rowmax"),
)
_PART_OF_A_BOX = re.compile(r"[xy]0?|b?box([xy].*)?|c[xy]|[xy]cent(er|re)|[xy](min|max|1|2)|left|top|right|bottom")
_NUMBER_IN_A_LIST = re.compile(r"(?<![\w.:/-])-?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?(?![\w.:/-])")
_MAX_CELLS_SAMPLED = 200
REMEDY = (
    'Name the box with `columns` or --columns, as in {"xmin": "a", "ymin": "b", "box_width": "c", "box_height": "d"} '
    'or, for one column, {"xmin,ymin,xmax,ymax": "a"}. To use whole photos, pass {"box": None} or --columns box=.'
)


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def checked(columns: Columns | None) -> dict[tuple[str, ...], str | None]:
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping) or not all(isinstance(name, str | None) for name in columns.values()):
        raise ValueError(f'`columns` must map roles to headers, as in {{"path": "photo"}}. Received: {columns!r}')
    given = {tuple(role.strip() for role in str(key).split(",")): name for key, name in columns.items()}
    for roles, name in given.items():
        for role in roles:
            alone = [*NAMES, *BOX_ROLES, *["box"] * (name is None)]
            checks.one_of("a key of columns", role, BOX_ROLES if len(roles) > 1 else alone)
    return given


def is_header(cells: Sequence[str], given: Mapping[tuple, str | None], required: Sequence[str]) -> bool:
    wanted = ([plain(name)] if (name := given.get((role,))) else NAMES[role] for role in required)
    # A title that is just "Image" is no header.
    return len(cells) > 1 and all(set(names) & set(map(plain, cells)) for names in wanted)


def locate(
    path: Path, titles: Sequence[str], rows: Sequence[Sequence[str]], given: Mapping[tuple, str | None], frames: bool
) -> Located:
    """The column of each role. Ids, grades, tracks and splits are looked for only in a table of `frames`."""
    header = [plain(title) for title in titles]

    def place(name: str) -> int:
        if plain(name) not in header:
            raise ValueError(f"{path} has no column {name!r}. {checks.suggestion(name, titles)}It has {list(titles)}.")
        if header.count(plain(name)) > 1:
            raise ValueError(f"{path} has more than one `{name}` column. Remove or rename the others.")
        return header.index(plain(name))

    found = {
        roles: titles.index(name) if titles.count(name) == 1 else place(name)
        for roles, name in given.items()
        if name is not None
    }
    named = {role for roles in given for role in roles}
    if not named & {"box", *BOX_ROLES}:
        found |= {(role,): place(name) for role, name in box_by_name(header).items()}
    for role, names in NAMES.items():
        free = [name for name in names if name in header and header.index(name) not in found.values()]
        if free and role not in named and (frames or role not in _FRAME_ROLES):
            found[role,] = place(free[0])
    box = [role for roles in found for role in roles if role in BOX_ROLES]
    if box and any(len(set(axis) & set(box)) != 2 for axis in AXES):
        raise ValueError(f"`columns` must name two of {AXES[0]} and two of {AXES[1]}. Received: {box}")
    if not box and "box" not in named:
        _report_unused_boxes(path, titles, rows, found)
    if box and not {"width", "height"} & (named | {role for roles in found for role in roles}):
        found |= _image_size(header, rows, found)
    return found


def box_by_name(header: Sequence[str]) -> dict[str, str]:
    """The header of each edge, if all four have usual names. They may share a prefix or suffix, as in "Roi.X1"."""
    usual = [next((x for x in names if x in header), "") for names in zip(*map(str.split, _CORNERS), strict=True)]
    if all(usual):
        return dict(zip(EDGES, usual, strict=True))
    boxes = []
    for words, name in itertools.product(map(str.split, _CORNERS), header):
        before, word, after = name.rpartition(words[0])
        if word and set(names := [before + one + after for one in words]) <= set(header):
            boxes.append(dict(zip(EDGES, names, strict=True)))
    return boxes[0] if len(boxes) == 1 else {}


def _image_size(header: Sequence[str], rows: Sequence[Sequence[str]], found: Located) -> Located:
    """The columns of the image's size: a pair such as "img_w" and "img_h" within which every box lies."""

    def bounds(size: int, axis: Sequence[str]) -> bool:
        known = [found[role,] for role in axis if (role,) in found]
        cells = ((row[size], row[at]) for row in rows for at in known if row[at])
        plain_cells = [[cell.replace(",", ".") for cell in pair if re.fullmatch(NUMBER, cell)] for pair in cells]
        return all(len(pair) == 2 and float(pair[0]) + 1 >= float(pair[1]) for pair in plain_cells)

    for at, name in enumerate(header):
        other = name.replace("width", "height") if "width" in name else re.sub("w$", "h", name)
        pair = (at, header.index(other)) if other != name and other in header else ()
        if pair and not set(pair) & set(found.values()) and all(map(bounds, pair, AXES)):
            return {("width",): pair[0], ("height",): pair[1]}
    return {}


def _filled(rows: Sequence[Sequence[str]], column: int) -> list[str]:
    return list(itertools.islice((row[column] for row in rows if row[column].strip("[](){}")), _MAX_CELLS_SAMPLED))


def numbers_in(cell: str) -> list[str]:
    """The numbers of a list in any notation, such as "[1, 2]", "1 2" or '{"x": 1, "y": 2}'. A date has none."""
    if re.fullmatch(r"(?!\d{4}-\d\d-)\d+([-_:x+]\d+){3}", cell):
        return re.findall(r"\d+", cell)
    return _NUMBER_IN_A_LIST.findall(re.sub(r"[A-Za-z_]\w*[\"']?:", " ", cell))


def _report_unused_boxes(path: Path, titles: Sequence[str], rows: Sequence[Sequence[str]], found: Located) -> None:
    """Reports unused columns whose names or numbers look like a box, lest whole photos be trained on by mistake."""
    sides = {found.get(("width",)), found.get(("height",))}
    unused = [at for at in range(len(titles)) if at in sides or at not in found.values()]
    if parts := [titles[at] for at in unused if _PART_OF_A_BOX.fullmatch(plain(titles[at]))]:
        missing = [edge for edge in EDGES if edge not in map(plain, parts)]
        raise ValueError(f"{path} has {parts} but lacks the box columns {missing}. {REMEDY}")
    held = {at: _numbers_held(_filled(rows, at)) for at in unused}
    if listed := [titles[at] for at in unused if held[at] == 4]:
        raise ValueError(f"The column {listed[0]!r} of {path} may hold boxes. {REMEDY}")
    # A column of coordinates holds one number, a point or an outline.
    numeric = [at for at in unused if held[at] == 1 or (held[at] and held[at] % 2 == 0)]
    for cornered in (at for at in numeric if _are_corners(rows, at, held)):
        raise ValueError(f"The columns {list(titles[cornered : cornered + 4])} of {path} may hold boxes. {REMEDY}")
    # A width and a height may be the box's own if its corner comes just before them.
    in_a_row = any({at - 2, at - 1, at + 1} <= set(numeric) for at in numeric if at == found.get(("width",)))
    edges = {word for word in " ".join(_CORNERS).split() for at in numeric if word in plain(titles[at])}
    if in_a_row or len(edges) > 2 or sum(held[at] for at in numeric if at not in sides) >= 4:
        names = [titles[at] for at in numeric][:12]
        warnings.warn(
            f"Whole photos are used, but the columns {names} of {path} may hold a box. {REMEDY}", stacklevel=1
        )


def _are_corners(rows: Sequence[Sequence[str]], first: int, held: Mapping[int, int]) -> bool:
    """Whether four columns from `first` hold numbers, with the last two greater than the first two in every row."""
    if any(held.get(at) != 1 for at in range(first, first + 4)):
        return False
    cells = (row[first : first + 4] for row in rows[:_MAX_CELLS_SAMPLED])
    boxes = [[float(x.replace(",", ".")) for x in box] for box in cells if all(re.fullmatch(NUMBER, x) for x in box)]
    return len(boxes) > 3 and all(0 <= box[0] < box[2] and 0 <= box[1] < box[3] for box in boxes)


def _numbers_held(cells: Sequence[str]) -> int:
    """The median number of coordinates in a column's cells, or 0 for a column of flags."""
    if set(cells) <= {"0", "1", "-1", "0.0", "1.0"}:
        return 0
    counts = [1 if re.fullmatch(NUMBER, cell) else len(numbers_in(cell)) for cell in cells]
    return sorted(counts)[len(counts) // 2]
