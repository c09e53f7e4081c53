"""Writes occlusion grades into a copy of the label files."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_compnet._core.types import AnyPath
from keras_compnet.data.annotations import Annotations
from keras_compnet.data.formats import coco, kitti, voc
from keras_compnet.data.formats.layouts import LABEL_FOLDERS
from keras_compnet.saving.files import replacing

WRITERS = {"coco": coco.regraded, "voc": voc.regraded, "kitti": kitti.regraded}


def copies_of(annotations: Annotations, path: Path) -> dict[Path, Path]:
    """Where each label file's copy goes. It refuses a `path` that would replace one of them."""
    layout = annotations.layout
    if len(layout.files) == 1 and path.suffix.lower() == layout.files[0].suffix.lower():
        copies = {layout.files[0]: path}
    elif path.is_file() or path.suffix.lower() in (".json", ".xml", ".txt", ".yaml", ".csv"):
        raise ValueError(f"A copy of these {layout.format} labels needs a folder. Received: {path}")
    else:
        copies = {file: path / file.relative_to(layout.root) for file in layout.files}
        if (
            len(copies) > 1
            and layout.root.resolve() in path.resolve().parents
            and set(layout.root.absolute().parts[-2:]) & set(LABEL_FOLDERS)
        ):
            raise ValueError(f"A copy in {path} would be read as more labels of {layout.root}. Put it outside.")
        copies |= {layout.names: path / layout.names.name} if layout.names else {}
    if {one.resolve() for one in copies} & {one.resolve() for one in copies.values()}:
        raise ValueError(f"{path} would replace the labels that were read. Choose another place for their copy.")
    return copies


def write_boxes(annotations: Annotations, path: AnyPath, grades: Sequence[Sequence[int] | np.ndarray]) -> None:
    """Copy the label files with new occlusion grades, and with all else as it is.

    COCO gets the `occluded` attribute, VOC `<occluded>` and KITTI its third column. YOLO and CSV files have no such
    field, and are copied unchanged, with the names of their classes.

    Args:
        annotations: From `read_boxes`.
        path: A folder, or a file if there was one label file. It cannot be the original.
        grades: For each frame, a grade for each box: 0, 1, 2, or -1 to leave the box as it is.

    >>> annotations = read_boxes("frames/instances.json")
    >>> write_boxes(annotations, "graded.json", [[1] * len(frame.boxes) for frame in annotations])
    >>> int(read_boxes("graded.json", "frames/images")[0].grades[0])
    1
    """
    copies, listed = copies_of(annotations, Path(path).expanduser()), annotations.listed
    if [len(one) for one in grades] != [len(frame.boxes) for frame in listed]:
        raise ValueError(f"`grades` must hold a grade for every box of each of the {len(listed)} frames.")
    changes: dict[Path, dict[int, int]] = defaultdict(dict)
    for frame, new in zip(listed, grades, strict=True):
        if not np.isin(new, (-1, 0, 1, 2)).all():
            raise ValueError(f"A grade is 0, 1, 2, or -1 for no change. Received: {list(new)[:10]}")
        changes[frame.source] |= {box.place: int(one) for box, one in zip(frame.boxes, new, strict=True) if one >= 0}
    write = WRITERS.get(annotations.format)
    for source, target in copies.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            partial.write_bytes(write(source, changes[source]) if write and changes[source] else source.read_bytes())
