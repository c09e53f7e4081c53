"""Tells from a file's name and content what it is to a data set."""

import json
import re
from pathlib import Path

from keras_compnet.labels.formats import csv_table, kitti, values
from keras_compnet.labels.formats.split_names import split_in, split_of
from keras_compnet.labels.formats.yolo_settings import DARKNET, NAME_LIST, YAML, read_settings

# These are the kinds of file that hold no labels.
NAMES, SETTINGS, LIST, NOTE, UNKNOWN = "names", "settings", "list", "note", "unknown"
_HEAD_BYTES = 2**14
_NOTE = re.compile(r"(readme|licen[sc]e)(\..*)?|notes|labelmap|label_colors|dataset_meta|requirements|changelog", re.I)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan", re.I)


def head(path: Path, size: int = _HEAD_BYTES) -> str:
    """The start of a file as ASCII, which identifies it even in an encoding that its reader will refuse."""
    with path.open("rb") as stream:
        return stream.read(size).replace(b"\0", b"").decode("ascii", "ignore")


def first_line(path: Path) -> str:
    return next(filter(None, map(str.strip, head(path).splitlines())), "")


def segmented_from(path: Path) -> Path | None:
    """The label file from which `segment_boxes` made this one, or None."""
    found = re.search(r'"segmented_from"\s*:\s*("(?:[^"\\]|\\["\\/]|\\u[0-9a-f]{4})*")', head(path))
    return path.parent / json.loads(found[1], strict=False) if found else None


def _of_text(path: Path) -> str:
    line = first_line(path)
    words = line.split()
    numeric = [bool(_NUMBER.fullmatch(word)) for word in words]
    if path.stem.lower() in ("gt", "det") and len(re.split(r"[,;\s]+", line)) > 5:
        return "mot"
    if kitti.is_tracking(words) and not numeric[2]:
        return "kitti"
    # KITTI's class may be a number. Then only a coordinate in pixels tells the row from YOLO's.
    ends_so = len(words) >= 14 and all(numeric[-14:]) and not words[0].endswith(":")
    if ends_so and (not numeric[0] or (len(words) <= 16 and float(words[-9].replace(",", ".")) > 3)):
        return "kitti"
    if len(words) >= 5 and all(numeric) and values.whole_number(words[0]) is not None:
        return "yolo"
    if NAME_LIST.fullmatch(path.name):
        return NAMES
    # "test1.txt" without a row is the label file of an empty frame.
    if split_in(path.stem) if line else split_of(path.stem) and path.stem.isalpha():
        return UNKNOWN if sum(numeric) > 2 or len(re.findall(r"\d[.,]\d", line)) > 2 else LIST
    return UNKNOWN


def kind_of(path: Path) -> str:
    """The name of the file's label format, or else one of the kinds of file that hold no labels."""
    suffix, kind = path.suffix.lower(), NAMES if NAME_LIST.fullmatch(path.name) else NOTE
    if suffix == ".txt":
        kind = _of_text(path)
    elif suffix == ".xml":
        root = re.search(r"<(?:\w+:)?(annotations?)[\s/>]", re.sub(r"(?s)<!--.*?-->", "", head(path)), re.I)
        kind = {"annotation": "voc", "annotations": "cvat"}[root[1].lower()] if root else UNKNOWN
    elif suffix == ".json" and re.search(r'"decisions"\s*:\s*\[', head(path)):
        kind = NOTE
    elif suffix == ".json":
        listing = re.search(r'"(images|annotations|categories|licenses)"\s*:\s*\[\s*[{\]]', head(path))
        kind = "coco" if listing and re.search(r'"images"\s*:\s*\[\s*[{\]]', head(path, -1)) else UNKNOWN
    elif suffix in (".csv", ".tsv") and csv_table.lists_boxes(head(path)):
        kind = "csv"
    elif suffix in (*YAML, DARKNET) and read_settings(path):
        kind = SETTINGS
    return NOTE if kind == UNKNOWN and _NOTE.fullmatch(path.stem) else kind
