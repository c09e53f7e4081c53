"""The files beside YOLO's labels: `data.yaml`, Darknet's `obj.data`, and lists of the classes' names."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

import yaml

from keras_compnet._inputs.listing import visible_children
from keras_compnet.labels.formats import values
from keras_compnet.labels.formats.split_names import split_of
from keras_compnet.labels.formats.text_files import names_by_line, read_text

YAML, DARKNET = (".yaml", ".yml"), ".data"
NAME_LIST = re.compile(
    r"((predefined_)?classes|class_?(names|list)|names|labels)\.txt|.+\.names|_darknet\.labels", re.I
)


def read_settings(path: Path) -> dict:
    """A data set's settings, with keys in lower case. Other YAML, such as a model's, gives an empty dict."""
    if path.suffix.lower() == DARKNET:
        # Its paths begin with a "data/" that is seldom there, and often name lists that were never made.
        with path.open(encoding="utf-8", errors="replace") as stream:
            lists = re.findall(r"(?m)^(train|valid|test)\s*=\s*(?:.*[/\\])?(.*\S)", stream.read(2**12))
        return {split: name for split, name in lists if os.path.isfile(path.parent / name)}
    if not re.search(rb"(?i)\b(names|train\w*|val\w*|test\w*)[\"']?\s*:", path.read_bytes().replace(b"\0", b"")):
        return {}
    try:
        # `BaseLoader` reads everything as text, so a class called "no" or "007" keeps its name.
        settings = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be read.") from None
    settings = {str(key).lower(): value for key, value in settings.items()} if isinstance(settings, dict) else {}
    trains = any(split_of(key) == "train" and not isinstance(value, dict) for key, value in settings.items())
    return settings if trains or settings.keys() & {"names", "nc"} else {}


def read_names(path: Path) -> dict[str, str]:
    """Each class's name by its number."""
    if NAME_LIST.fullmatch(path.name):
        return names_by_line(path)
    names = read_settings(path).get("names", [])
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    found = {str(values.whole_number(number)): name for number, name in pairs}
    if isinstance(names, str) or "None" in found or not all(isinstance(name, str) for name in found.values()):
        raise ValueError(f"{path}: `names` must list the classes. Received: names={str(names)[:80]!r}")
    return found


def names_above(folder: Path) -> list[Path]:
    """The nearest files of names in a folder or the two above it."""
    for parent in [folder, *folder.absolute().parents[:2]]:
        files = filter(Path.is_file, visible_children(parent) if os.access(parent, os.R_OK) else ())
        if found := [x for x in files if NAME_LIST.fullmatch(x.name) or (x.suffix.lower() in YAML and read_names(x))]:
            return found
    return []


def names_by_folder(folders: Iterable[Path], files: Sequence[Path]) -> dict[Path, dict[str, str]]:
    """Each folder's class names, from the `files` in it and above it, or else from all. The files must agree."""
    named = {file: names for file in files if (names := read_names(file))}

    def merged(folder: Path) -> dict[str, str]:
        found: dict[str, tuple[str, Path]] = {}
        for file in [one for one in named if folder.absolute().is_relative_to(one.absolute().parent)] or named:
            for number, name in named[file].items():
                if (first := found.setdefault(number, (name, file)))[0] != name:
                    raise ValueError(
                        f"Class {number} of {folder} is {first[0]!r} in {first[1]}, but {name!r} in {file}. "
                        "Remove the wrong file, or pass the right YAML file as the path."
                    )
        return {number: name for number, (name, _) in found.items()}

    return {folder: merged(folder) for folder in folders}


def label_places(place: Path) -> list[Path]:
    """Where the labels may be: beside the images, or with the path's last `images` as `labels`, as in Ultralytics."""
    folder = next((one for one in (place, *place.parents) if one.name.lower() == "images"), None)
    if folder is None or not folder.parent.is_dir():
        return [place]
    beside = (one for one in visible_children(folder.parent) if one.name.lower() == "labels")
    return [place, *(one / place.relative_to(folder) for one in beside)]


def _place(path: Path, base: str, entry: str) -> Path | None:
    # `path` and the entries are often those of another machine, and Roboflow's begin with a "../" too many.
    guesses = [f"{base}/{entry}"] * bool(base) + [entry.removeprefix("../"), entry]
    if entry.startswith("/") or PureWindowsPath(entry).drive:
        parts = PurePosixPath(entry).parts
        guesses = [entry, *("/".join(parts[start:]) for start in range(1, len(parts)))]
    places = (Path(os.path.normpath(path.parent / guess)) for guess in guesses)
    return next((one for one in places if any(map(Path.exists, label_places(one)))), None)


def split_places(path: Path) -> Mapping[tuple[str, str], Path | None]:
    """For each split and entry of a YAML file, the folder or list that it means, if that is there."""
    settings, found = read_settings(path), {}
    for key, entries in settings.items():
        for entry in entries if isinstance(entries, list) else [entries]:
            if (split := split_of(key)) and isinstance(entry, str) and entry.lower() not in ("", "null", "~"):
                base, spelt = (str(one).replace("\\", "/") for one in (settings.get("path", ""), entry))
                found[split, entry] = _place(path, base, spelt)
    return found
