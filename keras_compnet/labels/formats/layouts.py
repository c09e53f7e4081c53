"""Finds the label files under a path. Each file there is read, is known to hold no labels, or is reported."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

from keras_compnet._inputs.listing import visible_children
from keras_compnet.labels.formats import coco, csv_table, cvat, kitti, mot, voc, yolo, yolo_settings
from keras_compnet.labels.formats.listed import Layout
from keras_compnet.labels.formats.sniffing import (
    LIST,
    NAMES,
    NOTE,
    SETTINGS,
    UNKNOWN,
    first_line,
    kind_of,
    segmented_from,
)
from keras_compnet.labels.formats.split_names import split_of
from keras_compnet.saving.outputs import copies_in

FORMATS = {"coco": coco, "voc": voc, "yolo": yolo, "kitti": kitti, "mot": mot, "cvat": cvat, "csv": csv_table}
LABEL_FOLDER = re.compile(r"labels?(_\d+)?|annotations?", re.I)
_SUFFIXES = {"coco": [".json"], "voc": [".xml"], "cvat": [".xml"], "csv": [".csv", ".tsv"]}
_BY_SUFFIX = {".json": "coco", ".xml": "voc", ".csv": "csv", ".tsv": "csv"}
_NO_LABELS = {"calib", "oxts", "planes", "seqmaps", "imagesets"}
_COCO_TASKS = "captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_", "labels_"
_ARCHIVES = ".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"
_SEGMENTED = "segmented"
Inventory = Mapping[str, list[Path]]


def _walk(folder: Path, above: tuple[Path, ...] = (), copies: Set[Path] = frozenset()) -> Iterator[Path]:
    """The files under `folder`, without the copies of the labels that the library has written there."""
    if (real := folder.resolve()) in above:  # A symbolic link leads back up the tree.
        return
    if own := copies_in(folder, (*above, real)[0]):
        copies = copies | own
    for child in visible_children(folder):
        if child.is_dir() and not (child / "pyvenv.cfg").exists():
            yield from _walk(child, (*above, real), copies)
        elif not child.is_dir() and child not in copies:
            yield child


def _is_among(file: Path, found: Inventory) -> bool:
    return any(one.name == file.name and one.resolve() == file.resolve() for files in found.values() for one in files)


def inventory(*folders: Path) -> Inventory:
    """The files under `folders`, at any depth, by kind."""
    found = defaultdict(list)
    for file in dict.fromkeys(file for folder in folders for file in _walk(folder)):
        found[kind_of(file)].append(file)
    # If a file of `segment_boxes` lies beside the labels that it was made from, only its masks are used.
    for file in [one for one in found["coco"] if (source := segmented_from(one)) and _is_among(source, found)]:
        found["coco"].remove(file)
        found[_SEGMENTED].append(file)
    # Among label files, "test_1.txt" is a broken label file and not a list of frames.
    homes = {file.parent for kind in ("yolo", "kitti") for file in found[kind]}
    for file in [x for x in found[LIST] if x.parent in homes and (re.search(r"\d", x.stem) or not split_of(x.stem))]:
        found[LIST].remove(file)
        found[UNKNOWN].append(file)
    # A YAML file may give its lists any name.
    listed = {os.path.abspath(x) for one in found[SETTINGS] for x in yolo_settings.split_places(one).values() if x}
    for file in [one for one in found[UNKNOWN] if os.path.abspath(one) in listed]:
        found[UNKNOWN].remove(file)
        found[LIST].append(file)
    return found


def _of_format(found: Inventory, kind: str) -> list[Path]:
    files, folders = found[kind], {file.parent for file in found[kind]}
    if kind == "coco":
        tasks = {file.parent for file in files if file.name.startswith("instances_")}
        return [file for file in files if not (file.parent in tasks and file.name.startswith(_COCO_TASKS))]
    if kind == "mot":
        return [file for file in files if file.stem.lower() == "gt"] or files
    if kind not in ("voc", "yolo", "kitti"):
        return files

    def among_labels(file: Path) -> bool:
        return file.parent in folders or any(map(LABEL_FOLDER.fullmatch, file.absolute().parts[-3:-1]))

    # Unrecognised files among the labels are empty, or else their reader will say what is wrong with them.
    suffixes = _SUFFIXES.get(kind, [".txt"])
    others = (file for file in found[UNKNOWN] if file.suffix.lower() in suffixes)
    return sorted([*files, *(file for file in others if among_labels(file) or _is_empty_frame(file))])


def _is_empty_frame(file: Path) -> bool:
    return not first_line(file) and any(file.with_suffix(suffix).exists() for suffix in (".jpg", ".png"))


def _unknown(found: Inventory, used: Sequence[Path] = ()) -> list[Path]:
    rest = sorted(set(found[UNKNOWN]) - set(used))
    return [file for file in rest if not _NO_LABELS & {part.lower() for part in file.parts[-3:-1]}]


def _described(files: Sequence[Path]) -> str:
    return f"{len(files)} file(s) in no known format, such as {files[0]}, which begins {first_line(files[0])[:60]!r}"


def _no_labels(path: Path, found: Inventory) -> ValueError:
    unknown, cause = _unknown(found), "Pass the label file, or the folder that holds them."
    tables = [file for file in found[NOTE] if file.suffix.lower() in _SUFFIXES["csv"]]
    archives = [file for file in found[NOTE] if file.suffix.lower() in _ARCHIVES]
    if unknown:
        cause = f"It has {_described(unknown)}. Name the format with `format` or --label-format to learn what is wrong."
    elif tables:
        cause = f"If {tables[0]} lists the boxes, pass that file, with `columns` or --columns."
    elif archives:
        cause = f"Unpack {archives[0]} first."
    return ValueError(f"Found no labels in {path} in any of the formats {', '.join(FORMATS)}. {cause}")


def _chosen(path: Path, found: Inventory, kind: str | None) -> tuple[str, list[Path]]:
    present = [name for name in FORMATS if found[name]]
    if kind is None and len(present) > 1:
        listing = "; ".join(f"{len(found[name])} {name.upper()}, such as {found[name][0]}" for name in present)
        raise ValueError(
            f"{path} holds label files of several formats: {listing}. Choose one with `format` or --label-format."
        )
    if kind is None and not present:
        raise _no_labels(path, found)
    kind = kind or present[0]
    if found[kind]:
        files = _of_format(found, kind)
    else:  # The user named this format, so its reader gets the files and reports any mismatch.
        others = [file for name in present for file in found[name]] + _unknown(found) + found[NOTE] * (kind == "csv")
        files = sorted(file for file in others if file.suffix.lower() in _SUFFIXES.get(kind, [".txt"]))
    if not files:
        raise ValueError(f"Found no {kind} labels in {path}." + f" It has labels of {present}." * bool(present))
    if unknown := list(filter(first_line, _unknown(found, files))):
        warnings.warn(f"Passed over {_described(unknown)}.", stacklevel=1)
    return kind, files


def _lists(path: Path, found: Inventory) -> list[Path]:
    """The files that list each split's frames. Of VOC's lists, only those for detection are taken."""
    lists, folder = list(found[LIST]), path.absolute()
    if LABEL_FOLDER.fullmatch(folder.name):
        lists += [
            one
            for one in visible_children(folder.parent)
            if one.is_file() and one.suffix == ".txt" and kind_of(one) == LIST
        ]
    while LABEL_FOLDER.fullmatch(folder.name) or folder.name == "training":
        folder = folder.parent
        lists += inventory(folder / "ImageSets")[LIST] if (folder / "ImageSets").is_dir() else []
    lists = [one for one in lists if one.parent.name != "seqmaps"]
    main = {one.parent.parent for one in lists if one.parent.name.lower() == "main"}
    lists = [one for one in lists if one.parent.name.lower() == "main" or one.parent.parent not in main]
    # A list such as "car_train.txt" is no split: it says of every frame whether it shows that class.
    return [one for one in lists if not ("_" in one.stem and re.search(r"\s(-1|0|1)$", first_line(one)))] or lists


def _folders_of(settings: Path) -> list[Path]:
    """The folders that may hold the labels of a YAML file."""
    places = [one for one in yolo_settings.split_places(settings).values() if one]
    folders = [one.parent if one.is_file() else one for place in places for one in yolo_settings.label_places(place)]
    outside = [one for one in folders if one.is_dir() and not one.absolute().is_relative_to(settings.absolute().parent)]
    return (
        outside
        if outside and all(one in outside or not one.is_dir() for one in folders)
        else [settings.parent, *outside]
    )


def _common_folder(folder: Path, files: Sequence[Path]) -> Path:
    common = os.path.commonpath([os.path.abspath(one) for one in (folder, *{file.parent for file in files})])
    return folder if common == os.path.abspath(folder) else Path(common)


def find_layout(path: Path, kind: str | None, class_names: Sequence[str] = ()) -> Layout:
    """The layout under `path`, in the format `kind` if given. `class_names` name numbers from 0 if no file does."""
    folder, settings = path if path.is_dir() else path.parent, path.suffix.lower() in yolo_settings.YAML
    if path.is_dir() or settings:
        found = inventory(*(_folders_of(path) if path.is_file() else [path]))
        if path.is_dir() and not any(found[name] for name in FORMATS) and len(found[SETTINGS]) == 1:
            found = inventory(path, *_folders_of(found[SETTINGS][0]))
        kind, files = _chosen(path, found, kind or ("yolo" if path.is_file() and found["yolo"] else None))
        lists = _lists(folder, found)
    elif path.suffix.lower() in _ARCHIVES:
        raise ValueError(f"{path} is an archive. Unpack it first, and pass the folder.")
    else:
        found = defaultdict(list, {kind_of(path): [path]})
        kind = kind or next((name for name in FORMATS if found[name]), _BY_SUFFIX.get(path.suffix.lower()))
        if kind is None:
            raise _no_labels(path, {UNKNOWN: [path], NOTE: []})
        files, lists = [path], []
    layout = Layout(kind, files, folder, lists, segmented=found[_SEGMENTED])
    given = {} if all(map(str.isdigit, class_names)) else {str(at): name for at, name in enumerate(class_names)}
    if kind == "mot":
        companions = dict.fromkeys([*lists, *(one for file in files for one in mot.companions(file))])
        names = mot.names_of({file: mot.survey(file) for file in files}, given)
        layout = layout._replace(companions=list(companions), names=names)
    elif kind == "yolo":
        layout = _with_names(layout, path if settings and path.is_file() else None, found, given)
    return layout._replace(root=_common_folder(folder, [*files, *layout.companions]))


def _with_names(layout: Layout, settings: Path | None, found: Inventory, given: Mapping[str, str]) -> Layout:
    yamls = [settings] if settings else found[SETTINGS]
    named = [one for one in yamls if yolo_settings.read_names(one)]
    if not (settings and named):
        named = named + found[NAMES] or yolo_settings.names_above(layout.root)
    names = yolo_settings.names_by_folder({file.parent for file in layout.files}, named)
    companions = list(dict.fromkeys([*yamls, *named, *layout.companions]))
    return layout._replace(
        companions=companions,
        names={folder: own or given for folder, own in names.items()},
        keypoints=any("kpt_shape" in yolo_settings.read_settings(x) for x in companions if kind_of(x) == SETTINGS),
        polygons=yolo.has_polygons(layout.files),
    )
