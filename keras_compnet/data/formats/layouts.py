"""Finds the label files under a path, and tells their format, from the layouts that labelling tools export."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_compnet._inputs.listing import visible_children
from keras_compnet.data.formats import yolo
from keras_compnet.data.formats.listed import read_text

LABEL_FOLDERS = ("label_2", "labels", "Annotations", "annotations", "obj_train_data")
_SPLITS = {"train": ("train", "training"), "test": ("test", "val", "valid", "validation", "testing")}
_YAML, _HEAD = (".yaml", ".yml"), 4096


class Layout(NamedTuple):
    format: str
    files: Sequence[Path]
    root: Path  # a copy keeps each file's path below this
    names: Path | None = None  # of YOLO's classes


def find_layout(path: Path, split: str) -> Layout | None:
    """None if `path` holds no label files. Where it holds several splits, `split` picks "train" or "test"."""
    if path.is_dir():
        return _of_folder(path, split)
    if path.suffix.lower() in _YAML:
        return _of_yaml(path, split)
    if path.suffix.lower() == ".txt":
        return _of_texts([path], path.parent, strict=True)
    kind = {".json": "coco", ".xml": "voc", ".csv": "csv", ".tsv": "csv"}.get(path.suffix.lower())
    return Layout(kind, [path], path.parent) if kind else None


def _of_folder(folder: Path, split: str) -> Layout | None:
    for settings in _files(folder, *_YAML):
        if _split_entry(settings, split):
            return _of_yaml(settings, split)
    for labels in (folder / name for name in LABEL_FOLDERS):
        if labels.is_dir() and (found := _of_label_folder(labels, split)):
            return found
    if found := _of_label_folder(folder, split) if folder.name in LABEL_FOLDERS else _of_files(folder, False, split):
        return found
    parts = (folder / name for name in _SPLITS[split])
    return next((_of_folder(part, split) for part in parts if part.is_dir()), None)


def _of_label_folder(folder: Path, split: str) -> Layout | None:
    parts = [folder / name for name in _SPLITS[split]] + sorted(folder.glob(f"{_SPLITS[split][0]}[0-9]*"))
    return _of_files(next((part for part in parts if part.is_dir()), folder), True, split)


def _files(folder: Path, *suffixes: str, deep: bool = False) -> list[Path]:
    def walk(parent: Path) -> Iterator[Path]:
        for child in visible_children(parent):
            if child.suffix.lower() in suffixes and child.name not in yolo.NAME_LISTS:
                yield child
            elif deep and child.is_dir() and not child.is_symlink():
                yield from walk(child)

    return list(walk(folder))


def _begins_with(path: Path, *marks: bytes) -> bool:
    with path.open("rb") as stream:
        head = stream.read(_HEAD)
    return any(mark in head for mark in marks)


def _of_files(folder: Path, deep: bool, split: str) -> Layout | None:
    marks = b'"images"', b'"annotations"', b'"categories"', b'"licenses"'
    if found := [one for one in _files(folder, ".json") if _begins_with(one, *marks)]:
        named = ([one for one in found if name in one.stem] for name in _SPLITS[split])
        if len(chosen := next(filter(None, named), found)) > 1:
            raise ValueError(f"{folder} holds several COCO files. Pass one of them: {', '.join(map(str, chosen))}.")
        return Layout("coco", chosen, folder)
    if any(_begins_with(one, b"<annotation") for one in _files(folder, ".xml", deep=deep)):
        return Layout("voc", _files(folder, ".xml", deep=deep), folder)
    return _of_texts(_files(folder, ".txt", deep=deep), folder, strict=deep)


def _is_number(word: str) -> bool:
    with contextlib.suppress(ValueError):
        return float(word) is not None
    return False


def text_format(path: Path) -> str | None:
    """By the first row; an empty file could be either, and notes are neither."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        words = next(filter(None, map(str.split, stream)), [])
    if len(words) < 5 or not all(map(_is_number, words[-4:])):
        return None
    return "kitti" if not _is_number(words[0]) or (len(words) in (15, 16) and float(words[-9]) > 3) else "yolo"


def _is_note(path: Path) -> bool:
    return path.stem.lower().startswith(("readme", "license", "licence")) or path.stem in sum(_SPLITS.values(), ())


def _of_texts(files: Sequence[Path], root: Path, strict: bool) -> Layout | None:
    """Unless `strict`, the files may be something else altogether, such as captions."""
    files = [one for one in files if not _is_note(one)]
    kind = next(filter(None, map(text_format, files)), None)
    if kind is None and not (strict and files):
        return None
    return Layout("kitti", files, root) if kind == "kitti" else Layout("yolo", files, root, _names_near(root))


def _names_near(folder: Path) -> Path | None:
    for parent in [folder, *folder.absolute().parents[:2]]:
        lists = [parent / name for name in (*yolo.NAME_LISTS, "data.yaml", "dataset.yaml", "data.yml")]
        if found := next(filter(Path.is_file, lists), None):
            return found
    return None


def _split_entry(path: Path, split: str) -> list[str]:
    settings = yolo.read_settings(path) if _begins_with(path, b"names", b"train") else {}
    entry: object = next(filter(None, map(settings.get, _SPLITS[split])), []) if "names" in settings else []
    return [str(one).replace("\\", "/") for one in (entry if isinstance(entry, list) else [entry])]


def _beside_images(path: Path) -> Path:
    """Ultralytics' rule: the last `images` in a path becomes `labels`."""
    parts = list(path.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _of_yaml(path: Path, split: str) -> Layout | None:
    base = path.parent / str(yolo.read_settings(path).get("path") or ".")
    files: list[Path] = []
    for entry in _split_entry(path, split):
        # `path` is often that of another machine, and Roboflow's entries begin with a "../" too many.
        places = [base / entry, path.parent / entry.removeprefix("../"), path.parent / entry]
        if not (place := next((one for one in places if _beside_images(one).exists()), None)):
            raise FileNotFoundError(f"{path} names {entry!r}, but there are no labels at {_beside_images(places[1])}.")
        if place.is_file():
            listed = (place.parent / line.strip().replace("\\", "/") for line in read_text(place).splitlines())
            files += filter(Path.is_file, (_beside_images(one).with_suffix(".txt") for one in listed if one.suffix))
        else:
            files += _files(_beside_images(place), ".txt", deep=True)
    if files:
        return Layout("yolo", files, _common_folder(files), path)
    found = _of_label_folder(path.parent / "labels", split) if (path.parent / "labels").is_dir() else None
    return found and found._replace(names=path)


def _common_folder(files: Sequence[Path]) -> Path:
    return next(one for one in files[0].parents if all(file.is_relative_to(one) for file in files))
