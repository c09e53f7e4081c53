"""Writes changes into a copy of the label files."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from keras_compnet._core.types import AnyPath
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.formats import coco, csv_table, cvat_writing, kitti, mot, segmentations, voc, yolo
from keras_compnet.labels.formats.listed import Addition, Change, Layout, ListedFrame
from keras_compnet.labels.frames import Placement, decode_placed
from keras_compnet.saving.outputs import Output, claiming

# The changes to each label file, keyed by `ListedBox.place` and given in that file's own coordinates.
Edits = Mapping[Path, Mapping[int, Change]]
WRITERS = {"coco": coco, "voc": voc, "yolo": yolo, "kitti": kitti, "mot": mot, "cvat": cvat_writing, "csv": csv_table}


def check_apart(annotations: Annotations, path: Path) -> None:
    layout, place = annotations.layout, path.resolve()
    if any(one.resolve().is_relative_to(place) for one in (*layout.files, *layout.companions)):
        raise ValueError(f"{path} would replace or mix with the labels that were read. Choose another place.")


def copies_of(annotations: Annotations, path: Path) -> dict[Path, Path]:
    """Where each file's copy goes. It refuses a `path` that would replace one of them."""
    check_apart(annotations, path)
    layout = annotations.layout
    if len(layout.files) == 1 and path.suffix.lower() == layout.files[0].suffix.lower() and not path.is_dir():
        return {layout.files[0]: path}
    if path.is_file() or path.suffix.lower() in (".json", ".xml", ".txt", ".yaml", ".csv"):
        raise ValueError(f"A copy of {len(layout.files)} {layout.format} file(s) needs a folder. Received: {path}")
    copies = {file: path / os.path.relpath(file, layout.root) for file in (*layout.files, *layout.companions)}
    if {one.resolve() for one in copies} & {one.resolve() for one in copies.values()}:  # A symlink can cause this.
        raise ValueError(f"{path} would replace the labels that were read. Choose another place.")
    return copies


def claiming_copy(annotations: Annotations, path: Path, others: Iterable[str] = ()) -> AbstractContextManager[Output]:
    """A claim on `path` for writing a copy. If that is a folder, the claim covers the files `others` in it too."""
    places = list(copies_of(annotations, path).values())
    if places == [path]:
        return claiming(path)
    return claiming(path, [*places, *(path / name for name in others)], annotations.layout.files, is_folder=True)


def _is_as_stored(change: Change, listed: ListedFrame) -> bool:
    masks = filter(None, (change.visible_mask, change.amodal_mask))
    return change.box is None and all(listed.size in (None, tuple(mask["size"][::-1])) for mask in masks)


def _stored(change: Change, placement: Placement) -> Change:
    def mask(runs: dict | None) -> dict | None:
        size = placement.size
        return runs and segmentations.encoded(placement.stored_mask(segmentations.decoded(runs, size, size)))

    box = change.box and tuple(placement.stored(np.array([change.box]))[0].tolist())
    return change._replace(box=box, visible_mask=mask(change.visible_mask), amodal_mask=mask(change.amodal_mask))


def as_stored(annotations: Annotations, changes: Mapping[tuple[int, int], Change]) -> Edits:
    """The edits to the files for `changes`, which are keyed by frame and box number and refer to the upright image."""

    @functools.lru_cache(1)
    def placement(frame: int) -> Placement:
        return decode_placed(annotations.listed[frame], annotations.image_of(annotations.listed[frame]))[1]

    edits: dict[Path, dict[int, Change]] = defaultdict(dict)
    for (frame, row), change in changes.items():
        if change != Change():
            listed = annotations.listed[frame]
            stored = change if _is_as_stored(change, listed) else _stored(change, placement(frame))
            edits[listed.source][listed.boxes[row].place] = stored
    return edits


def layout_for(layout: Layout, file: Path, copy: Path) -> Layout:
    """A layout that reads a `copy` of one `file` with the same class names and frame size."""
    names = {copy.parent: layout.names[file.parent]} if file.parent in layout.names else {}
    return layout._replace(names=names, sizes={copy: layout.sizes[file]} if file in layout.sizes else {})


def write_copy(
    annotations: Annotations,
    edits: Edits,
    path: Path,
    originals: Mapping[Path, Path] = {},
    added: Iterable[Addition] = (),
) -> None:
    """Writes the label files with `edits` to `path`. `originals` maps some of them to a file to copy instead."""
    layout, rewritten = annotations.layout, WRITERS[annotations.format].rewritten
    additions = defaultdict(list)
    for one in added:
        additions[one.frame.source].append(one)
    for file, copy in (copies := copies_of(annotations, path)).items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        own, source = (edits.get(file, {}), additions[file]), originals.get(file, file)
        copy.write_bytes(rewritten(source, layout_for(layout, file, source), *own) if any(own) else source.read_bytes())
    if layout.format == "mot" and path.is_dir():
        mot.keep_numbering(layout, copies)


def write_whole_copy(annotations: Annotations, edits: Edits, path: Path) -> None:
    with claiming_copy(annotations, path) as output, output.replacing(path) as partial:
        write_copy(annotations, edits, partial)


def write_boxes(annotations: Annotations, path: AnyPath, grades: Sequence[Sequence[int] | np.ndarray]) -> None:
    """Copy the label files with new occlusion grades, and with all else as it is. All are written, or none.

    Each format gets them in its own field, and MOT as a visibility. YOLO has none, and is copied unchanged.

    Args:
        annotations: From `read_boxes`.
        path: A folder, or a file if there was one label file. Only an earlier copy that nobody has changed is
            replaced.
        grades: For each frame, a grade for each box: 0, 1, 2, or -1 to leave the box as it is.

    >>> annotations = read_boxes("frames/instances.json")
    >>> write_boxes(annotations, "graded.json", [[1] * len(frame.boxes) for frame in annotations])
    >>> int(read_boxes("graded.json", "frames/images")[0].grades[0])
    1
    """
    listed, changes = annotations.listed, {}
    if [len(one) for one in grades] != [len(frame.boxes) for frame in listed]:
        raise ValueError(f"`grades` must hold a grade for every box of each of the {len(listed)} frames.")
    for number, (frame, new) in enumerate(zip(listed, grades, strict=True)):
        if not np.isin(new, (-1, 0, 1, 2)).all():
            raise ValueError(f"A grade is 0, 1, 2, or -1 for no change. Received: {list(new)[:10]}")
        if not frame.grades and annotations.format != "yolo" and max(new, default=-1) >= 0:
            raise ValueError(f"{frame.source} has no column that a grade could go into: others stand in its place.")
        for row, (box, grade) in enumerate(zip(frame.boxes, new, strict=True)):
            changes[number, row] = Change(None if grade in (-1, box.grade) else int(grade))
    write_whole_copy(annotations, as_stored(annotations, changes), Path(path).expanduser())
