"""The frames of an annotation file or folder, read one at a time."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath, T
from keras_compnet.data.formats import coco, csv_table, kitti, voc, yolo
from keras_compnet.data.formats.layouts import Layout, find_layout
from keras_compnet.data.formats.listed import ListedFrame
from keras_compnet.data.formats.pairing import Pairing
from keras_compnet.data.formats.split_names import other_split
from keras_compnet.data.frames import load_frame
from keras_compnet.structures.frames import Frame


class Annotations:
    """What `read_boxes` returns: a sequence of `Frame`s, each of which is decoded when it is asked for.

    `format` is "coco", "voc", "yolo", "kitti" or "csv", and `class_names` are those of its boxes, sorted.
    `visible_only` says whether the format boxes what can be seen, or the whole object.
    """

    def __init__(self, layout: Layout, listed: Sequence[ListedFrame], images: Path | None) -> None:
        self.format, self.layout, self.listed, self._image_of = layout.format, layout, listed, Pairing(layout, images)
        self.class_names = sorted({box.label for one in listed for box in one.boxes if not box.ignored} - {""})
        self.visible_only = all(one.visible_only for one in listed)

    def __len__(self) -> int:
        return len(self.listed)

    def __getitem__(self, index: int) -> Frame:
        return load_frame(self.listed[index], self._image_of(self.listed[index]))

    def __iter__(self) -> Iterator[Frame]:
        return map(self.__getitem__, range(len(self)))

    def sample(self, count: int | None, seed: int) -> "Annotations":
        chosen = np.sort(np.random.default_rng(seed).permutation(len(self))[:count])
        return Annotations(self.layout, [self.listed[index] for index in chosen], self._image_of.images)


def stream(
    annotations: Annotations, indices: Iterable[int], work: Callable[[int, Frame], T], skip_broken: bool
) -> Iterator[tuple[int, T | None]]:
    """`work` on each frame, in order, with only a few frames in memory. A skipped frame gives None."""
    workers = min(8, os.cpu_count() or 1)  # Pillow releases the GIL
    waiting: deque[tuple[int, Future]] = deque()

    def oldest() -> tuple[int, T | None]:
        index, future = waiting.popleft()
        try:
            return index, future.result()
        except (ValueError, OSError) as error:
            if not skip_broken:
                raise ValueError(f"{error} To leave such frames out, set `skip_broken` or --skip-broken.") from error
            warnings.warn(f"Skipped. {error}", stacklevel=1)
            return index, None

    with ThreadPoolExecutor(workers) as pool:
        for index in indices:
            waiting.append((index, pool.submit(lambda at: work(at, annotations[at]), index)))
            if len(waiting) > 2 * workers:
                yield oldest()
        while waiting:
            yield oldest()


def read_boxes(
    path: AnyPath,
    images: AnyPath | None = None,
    *,
    split: str = "train",
    class_names: Sequence[str] | None = None,
    columns: Mapping[str, str | None] | None = None,
) -> Annotations:
    """Read frames and their boxes from COCO JSON, Pascal VOC XML, YOLO or KITTI labels, or a CSV file.

    Args:
        path: A label file, a `data.yaml`, or a folder as a labelling tool exports it.
        images: The folder of the frames, if it is not where the format usually has it.
        split: "train" or "test", where `path` holds both. A validation set stands in for a missing test set.
        class_names: Names for YOLO's class numbers, where no file gives them.
        columns: For a CSV file, as for `from_csv`.

    Returns:
        `Annotations`. No image has been read yet.

    Raises:
        ValueError: Naming the file and the entry, if one is broken.

    >>> frame = read_boxes("frames/instances.json")[0]
    >>> frame.image.shape[2], frame.boxes.shape == (len(frame.labels), 4)
    (3, True)
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"No such file or folder: {path}")
    if (layout := find_layout(path, checks.one_of("split", split, ["train", "test"]))) is None:
        if find_layout(path, other := other_split(split)):
            raise ValueError(f"{path} has labels for a {other} split alone. To use them, set `split` or --split to it.")
        raise ValueError(
            f"Found no COCO, VOC, YOLO or KITTI labels in {path}. Pass the label file, or the folder that holds them."
        )
    if layout.format == "csv":
        listed = csv_table.read_frames(path, columns)
    elif columns:
        raise ValueError(f"`columns` and --columns go with a CSV file, and {path} holds {layout.format} labels.")
    elif layout.format == "yolo":
        names = yolo.read_names(layout.names) if layout.names else {}
        keypoints = layout.names is not None and yolo.has_keypoints(layout.names)
        given = [] if class_names is None else checks.class_names(class_names)
        if not names and not all(name.isdigit() for name in given):
            names = {str(number): name for number, name in enumerate(given)}
        listed = [frame for file in layout.files for frame in yolo.read(file, names, keypoints)]
    else:
        read = {"coco": coco.read, "voc": voc.read, "kitti": kitti.read}[layout.format]
        listed = [frame for file in layout.files for frame in read(file)]
    return Annotations(layout, listed, None if images is None else Path(images).expanduser())
