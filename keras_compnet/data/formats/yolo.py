"""YOLO's text files, a file for each frame, and the `data.yaml` that may name their classes and folders."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from keras_compnet.data.formats import segmentations
from keras_compnet.data.formats.listed import ListedBox, ListedFrame, corners, numbers, read_text, rows_of

NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
# Boxes may reach out of the frame, but not by this many of its sides.
_FARTHEST = 3


def read_settings(path: Path) -> dict:
    try:
        # Everything as text: a class called "no" or "007" keeps its name.
        settings = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {error}") from None
    return settings if isinstance(settings, dict) else {}


def read_names(path: Path) -> dict[str, str]:
    """Each class's name by its number, from a YAML file or a list with a name on each line."""
    if path.name in NAME_LISTS:
        names = [" ".join(words) for _, words in rows_of(path)]
    elif not isinstance(names := read_settings(path).get("names", []), list | dict):
        raise ValueError(f"{path}: `names` must list the classes. Received: names={str(names)[:80]!r}")
    return {str(key): str(name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))}


def has_keypoints(path: Path) -> bool:
    return path.name not in NAME_LISTS and "kpt_shape" in read_settings(path)


def _box(index: int, words: list[str], names: Mapping[str, str], origin: str) -> ListedBox:
    number, *values = numbers(words, "a YOLO row's values", origin)
    outline = None
    if len(values) in (4, 5):  # the fifth is a detector's score
        x, y, width, height = values[:4]
        edges = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0 and max(values) < 1.9:
        edges = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
        outline = segmentations.polygons([values], origin)
    else:
        raise ValueError(
            f"{origin}: a YOLO row is a class and then x, y, width and height, or a polygon's points, in shares of the "
            f"image's sides. Keypoints need `kpt_shape` in data.yaml. Received: {len(words)} values"
        )
    if max(map(abs, edges)) > _FARTHEST:
        raise ValueError(f"{origin}: YOLO's values are shares of the image's sides, not pixels. Received: {values[:4]}")
    key = str(int(number))
    if number < 0 or number % 1 or (names and key not in names):
        known = f" among {list(names)[:20]}. The names must be those of all classes, in order" * bool(names)
        raise ValueError(f"{origin}: {words[0]} is not a class number{known}.")
    return ListedBox(str(index), names.get(key, key), corners(edges, origin), segmentation=outline)


def read(path: Path, names: Mapping[str, str], keypoints: bool) -> list[ListedFrame]:
    rows = enumerate((place, words[:5] if keypoints else words) for place, words in rows_of(path))
    boxes = [_box(index, words, names, f"{path}, line {place + 1}") for index, (place, words) in rows]
    return [ListedFrame(path, (path.stem,), boxes, in_shares=True)]
