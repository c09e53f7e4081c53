"""Finds the label files under a path, and tells their format, from the layouts that labelling tools export."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_compnet._inputs.listing import visible_children
from keras_compnet.data.formats import yolo
from keras_compnet.data.formats.listed import read_text, rows_of
from keras_compnet.data.formats.split_names import SPLITS, last_word, of_split, split_of

LABEL_FOLDERS = ("label_2", "labels", "Annotations", "annotations")
_YAML, _HEAD = (".yaml", ".yml"), 4096


class Layout(NamedTuple):
    format: str
    files: Sequence[Path]
    root: Path  # a copy keeps each file's path below this
    names: Path | None = None  # of YOLO's classes


def find_layout(path: Path, split: str) -> Layout | None:
    """None if `path` holds no label files for it. Where it holds several splits, `split` picks "train" or "test"."""
    if path.is_dir():
        return _of_folder(path, split)
    if path.suffix.lower() in _YAML:
        return _of_yaml(path, split)
    if path.suffix.lower() == ".txt":
        return _of_texts([path], path.parent)
    kind = {".json": "coco", ".xml": "voc", ".csv": "csv", ".tsv": "csv"}.get(path.suffix.lower())
    return Layout(kind, [path], path.parent) if kind else None


def _of_folder(folder: Path, split: str) -> Layout | None:
    for settings in _files(folder, *_YAML):
        if any(_split_entries(settings, one) for one in SPLITS) and (found := _of_yaml(settings, split)):
            return found
    children = _folders(folder)
    for labels in (folder / name for name in LABEL_FOLDERS):
        if labels in children and (found := _of_label_folder(labels, split)):
            return found
    if found := _of_label_folder(folder, split) if folder.name in LABEL_FOLDERS else _of_files(folder, False, split):
        return found
    # CVAT calls a set without splits "default", and FiftyOne keeps Darknet's files in "data".
    whole = [one for one in children if one.name == "default" or (one.name == "data" and _names_near(folder))]
    return next(filter(None, (_of_folder(part, split) for part in of_split(children, split) + whole)), None)


def _of_label_folder(folder: Path, split: str) -> Layout | None:
    # "train" is also a vehicle, so folders are splits only if all of them are named so.
    if (children := _folders(folder)) and all(split_of(one.name) for one in children):
        return next(filter(None, (_of_files(part, True, split) for part in of_split(children, split))), None)
    return _of_files(folder, True, split)


def _folders(folder: Path) -> list[Path]:
    return [one for one in visible_children(folder) if one.is_dir()]


def _files(folder: Path, *suffixes: str, deep: bool = False) -> list[Path]:
    def walk(parent: Path) -> Iterator[Path]:
        for child in visible_children(parent):
            if child.suffix.lower() in suffixes and child.name not in yolo.NAME_LISTS:
                yield child
            elif deep and child.is_dir() and not child.is_symlink():
                yield from walk(child)

    return list(walk(folder))


def _begins_with(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as stream:
        return re.search(pattern, stream.read(_HEAD)) is not None


def looks_like_labels(path: Path) -> bool:
    """A glance, to tell a label file from whatever else lies among photos."""
    if path.suffix.lower() == ".json":
        return _begins_with(path, rb'"(images|annotations|categories|licenses)"\s*:\s*\[\s*[{\]]')
    if path.suffix.lower() == ".xml":
        return _begins_with(path, rb"<annotation")
    if path.suffix.lower() == ".txt":
        return _text_format(path) is not None
    return path.suffix.lower() in _YAML and _begins_with(path, rb"names\s*:")


def _of_files(folder: Path, deep: bool, split: str) -> Layout | None:
    if found := list(filter(looks_like_labels, _files(folder, ".json"))):
        return _of_coco_files(found, split)
    if any(map(looks_like_labels, files := _files(folder, ".xml", deep=deep))):
        files = _in_image_set(files, folder.absolute().parent / "ImageSets" / "Main", split)
        return Layout("voc", files, folder) if files else None
    return _of_texts(_files(folder, ".txt", deep=deep), folder)


def _of_coco_files(files: list[Path], split: str) -> Layout | None:
    # The official folder also has captions and keypoints.
    files = [one for one in files if one.name.startswith("instances")] or files
    if named := of_split(files, split):
        chosen = [one for one in named if last_word(one) == last_word(named[0])]
    else:
        chosen = [one for one in files if not split_of(last_word(one))]
    if len(chosen) > 1:
        raise ValueError(
            f"{files[0].parent} holds several COCO files. Pass one of them: {', '.join(map(str, chosen))}."
        )
    return Layout("coco", chosen, chosen[0].parent) if chosen else None


def _in_image_set(files: list[Path], sets: Path, split: str) -> list[Path]:
    """VOC keeps all labels in one folder, and lists each split's. A list such as "car_train" is for one class."""
    if not (lists := [one for one in sets.glob("*.txt") if split_of(one.stem)]):
        return files
    names = {Path(" ".join(words)).name for one in of_split(lists, split)[:1] for _, words in rows_of(one)}
    return [file for file in files if file.stem in names]


def _is_number(word: str) -> bool:
    with contextlib.suppress(ValueError):
        return float(word) is not None
    return False


def _text_format(path: Path) -> str | None:
    """By the first row; an empty file could be either, and notes are neither."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        words = next(filter(None, map(str.split, stream)), [])
    if len(words) < 5 or not all(map(_is_number, words[-4:])):
        return None
    return "kitti" if not _is_number(words[0]) or (len(words) in (15, 16) and float(words[-9]) > 3) else "yolo"


def _is_note(path: Path) -> bool:
    named = re.fullmatch(r"(readme|licen[sc]e)(\..*)?", path.stem.lower()) or path.stem in sum(SPLITS.values(), ())
    return bool(named) and _text_format(path) is None


def _of_texts(files: Sequence[Path], root: Path) -> Layout | None:
    files = [one for one in files if not _is_note(one)]
    if (kind := next(filter(None, map(_text_format, files)), None)) is None:
        return None
    return Layout(kind, files, root, _names_near(root) if kind == "yolo" else None)


def _names_near(folder: Path) -> Path | None:
    for parent in [folder, *folder.absolute().parents[:2]]:
        lists = [parent / name for name in (*yolo.NAME_LISTS, "data.yaml", "dataset.yaml", "data.yml")]
        if found := next(filter(Path.is_file, lists), None):
            return found
    return None


def _split_entries(path: Path, split: str) -> list[list[str]]:
    """The folders or lists of images that a YAML file gives for each name of the split."""
    settings = yolo.read_settings(path) if _begins_with(path, rb"(names|train)\s*:") else {}
    entries = filter(None, map(settings.get, SPLITS[split] if "names" in settings else ()))
    return [
        [str(one).replace("\\", "/") for one in (entry if isinstance(entry, list) else [entry])] for entry in entries
    ]


def _beside_images(path: Path) -> Path:
    """Ultralytics' rule: the last `images` in a path becomes `labels`."""
    parts = list(path.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _listed_labels(path: Path, entry: str) -> list[Path]:
    # Roboflow's entries begin with a "../" too many, and `path` is often that of another machine.
    base = yolo.read_settings(path).get("path")
    places = [path.parent / str(base) / entry] * bool(base) + [
        path.parent / x for x in (entry.removeprefix("../"), entry)
    ]
    if (place := next((one for one in places if _beside_images(one).exists()), None)) is None:
        return []
    if not place.is_file():
        return _files(_beside_images(place), ".txt", deep=True)
    # CVAT's lists begin each line with a "data/" that is not there.
    lines = (line.strip().replace("\\", "/") for line in read_text(place).splitlines() if line.strip())
    images = (place.parent / name for line in lines for name in {line, line.removeprefix("data/")})
    return list(filter(Path.is_file, (_beside_images(one).with_suffix(".txt") for one in images)))


def _of_yaml(path: Path, split: str) -> Layout | None:
    for entries in _split_entries(path, split):
        if files := [file for entry in entries for file in _listed_labels(path, entry)]:
            return Layout("yolo", files, _common_folder(files), path)
    found = _of_label_folder(path.parent / "labels", split) if (path.parent / "labels").is_dir() else None
    return found and found._replace(names=path)


def _common_folder(files: Sequence[Path]) -> Path:
    return next(one for one in files[0].parents if all(file.is_relative_to(one) for file in files))
