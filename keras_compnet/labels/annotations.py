"""The frames of an annotation file or folder, read one at a time."""

import contextlib
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import overload

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath, T
from keras_compnet._inputs.image_files import read_image
from keras_compnet.labels.formats import coco, mot, values
from keras_compnet.labels.formats.layouts import FORMATS, find_layout
from keras_compnet.labels.formats.listed import Layout, ListedFrame
from keras_compnet.labels.formats.pairing import Pairing
from keras_compnet.labels.formats.split_names import SPLITS
from keras_compnet.labels.formats.splitting import frames_of
from keras_compnet.labels.frames import load_frame, share_within
from keras_compnet.labels.tracks import in_videos
from keras_compnet.structures.frames import Frame

_MAX_FRAMES_TRIED = 20


class Annotations:
    """What `read_boxes` returns: a sequence of `Frame`s, each of which is decoded when it is asked for.

    A slice is `Annotations` too. `format` is one of those of `read_boxes`, and `class_names` are those of its boxes,
    sorted. `visible_only` says whether the format boxes what can be seen, or the whole object.
    """

    def __init__(self, layout: Layout, listed: Sequence[ListedFrame], image_of: Pairing) -> None:
        self.format, self.layout, self.listed, self.image_of = layout.format, layout, listed, image_of
        self.class_names = sorted({box.label for one in listed for box in one.boxes if not box.ignored} - {""})
        self.visible_only = all(one.visible_only for one in listed)

    def __len__(self) -> int:
        return len(self.listed)

    @overload
    def __getitem__(self, index: int) -> Frame: ...

    @overload
    def __getitem__(self, index: slice) -> "Annotations": ...

    def __getitem__(self, index: int | slice) -> "Frame | Annotations":
        if isinstance(index, slice):
            return self.of(self.listed[index])
        return load_frame(self.listed[index], self.image_of(self.listed[index]))

    def __iter__(self) -> Iterator[Frame]:
        return (self[index] for index in range(len(self)))

    def of(self, listed: Sequence[ListedFrame]) -> "Annotations":
        return Annotations(self.layout, listed, self.image_of)

    def sample(self, count: int | None, seed: int) -> "Annotations":
        chosen = np.sort(np.random.default_rng(seed).permutation(len(self))[:count])
        return self.of([self.listed[index] for index in chosen])


def skip_frame(error: Exception, skip_broken: bool) -> None:
    if not skip_broken:
        raise ValueError(f"{error} To leave such frames out, set `skip_broken` or --skip-broken.") from error
    warnings.warn(f"Skipped. {error}", stacklevel=1)


def stream(
    annotations: Annotations, indices: Iterable[int], work: Callable[[int, Frame], T], skip_broken: bool
) -> Iterator[tuple[int, T | None]]:
    """The result of `work` for each frame, in order, or None for a skipped one. Few frames are in memory at once."""
    workers = min(8, os.cpu_count() or 1)  # Pillow releases the GIL
    waiting: deque[tuple[int, Future]] = deque()

    def oldest() -> tuple[int, T | None]:
        index, future = waiting.popleft()
        try:
            return index, future.result()
        except (ValueError, OSError) as error:
            skip_frame(error, skip_broken)
            return index, None

    with ThreadPoolExecutor(workers) as pool:
        for index in indices:
            waiting.append((index, pool.submit(lambda at: work(at, annotations[at]), index)))
            if len(waiting) > 2 * workers:
                yield oldest()
        while waiting:
            yield oldest()


def _check_pixels(listed: Sequence[ListedFrame]) -> None:
    by_source: dict[Path, list] = {}
    for frame in listed:
        by_source.setdefault(frame.source, []).extend(one.box for one in frame.boxes if not frame.in_shares)
    for source, boxes in by_source.items():
        values.check_pixels(boxes, source)


def _image_sizes(layout: Layout, image_of: Pairing) -> dict[Path, tuple[float, float]]:
    """The frame size of each video without a seqinfo.ini, which is needed to turn MOT's visibility into a grade."""
    sizes = {}
    for file in (file for file in layout.files if not mot.stated_size(file)):
        for frame in mot.read(file, layout)[:_MAX_FRAMES_TRIED]:
            with contextlib.suppress(ValueError, OSError):  # A broken image is reported when its frame is loaded.
                height, width = read_image(image_of(frame)).shape[:2]
                sizes[file] = float(width), float(height)
                break
    return sizes


def _box_labels(frame: ListedFrame) -> list[tuple]:
    return [(box.label, box.box, box.grade) for box in frame.boxes]


def _without_duplicates(listed: Sequence[ListedFrame], image_of: Pairing) -> list[ListedFrame]:
    """One frame for each image. Two files that label one image must agree, and the one with more masks is kept."""
    if len({frame.source for frame in listed}) < 2:
        return list(listed)
    seen: dict[str, int] = {}
    kept: list[ListedFrame] = []
    for frame in listed:
        at = len(kept)
        with contextlib.suppress(ValueError, OSError):  # A broken image is reported when its frame is loaded.
            at = seen.setdefault(os.path.abspath(image_of(frame)), at)
        if at == len(kept) or (first := kept[at]).source == frame.source:
            kept.append(frame)
        elif _box_labels(first) == _box_labels(frame):
            kept[at] = max(first, frame, key=lambda one: sum(bool(box.segmentation) for box in one.boxes))
        else:
            raise ValueError(
                f"{image_of(frame)} has labels in both {first.source} and {frame.source}, and they differ. "
                "Pass the file or the folder that you mean."
            )
    return kept


def _with_segmented(listed: list[ListedFrame], layout: Layout, image_of: Pairing) -> list[ListedFrame]:
    """The frames with the masks of `segment_boxes`. Only masks are taken, as the labels may have been edited since."""
    boxes = {
        (file.parent / frame.names[0]).resolve(): frame.boxes
        for file in layout.segmented
        for frame in coco.read(file, layout)
    }
    for at, frame in enumerate(listed if boxes else ()):
        with contextlib.suppress(ValueError, OSError):  # A broken image is reported when its frame is loaded.
            listed[at] = frame._replace(segmented=boxes.get(image_of(frame).resolve(), ()))
    return listed


def _drawn_upright(frame: ListedFrame) -> bool:
    """Whether the boxes fit only with width and height swapped, which shows that the tool drew on upright photos."""
    if frame.size is None or not any(one.box[2] > frame.size[0] or one.box[3] > frame.size[1] for one in frame.boxes):
        return False
    return share_within(frame, np.array(frame.size)) < 0.3 and share_within(frame, np.array(frame.size[::-1])) > 0.99


def read_split(
    path: AnyPath,
    images: AnyPath | None,
    split: str | None,
    usual_split: str,
    format: str | None,
    class_names: Sequence[str] | None,
    columns: Mapping[str, str | None] | None,
) -> Annotations:
    """The result of `read_boxes`, with `usual_split` as the split if `split` is None."""
    path, format = Path(path).expanduser(), format and checks.one_of("format", format.lower(), list(FORMATS))
    wanted = checks.one_of(
        "split", "valid" if split in ("val", "validation") else split or usual_split, [*SPLITS, "all"]
    )
    if not path.exists():
        raise FileNotFoundError(f"No such file or folder: {path}")
    names = () if class_names is None else checks.class_names(class_names)
    format = format or ("csv" if columns and path.is_dir() else None)
    layout = find_layout(path, format, names)._replace(columns=columns)
    if columns and layout.format != "csv":
        raise ValueError(f"`columns` and --columns go with a CSV file, and {path} holds {layout.format} labels.")
    image_of = Pairing(layout, None if images is None else Path(images).expanduser())
    if layout.format == "mot":
        layout = layout._replace(sizes=_image_sizes(layout, image_of))
    listed = frames_of(layout, image_of, path, wanted, or_all=split is None)
    _check_pixels(listed)
    layout = layout._replace(files=list(dict.fromkeys(frame.source for frame in listed)) or layout.files)
    listed = in_videos(_with_segmented(_without_duplicates(listed, image_of), layout, image_of))
    if any(map(_drawn_upright, listed)):
        listed = [frame._replace(upright=True) for frame in listed]
    return Annotations(layout, listed, image_of)


def read_boxes(
    path: AnyPath,
    images: AnyPath | None = None,
    *,
    split: str = "train",
    format: str | None = None,
    class_names: Sequence[str] | None = None,
    columns: Mapping[str, str | None] | None = None,
) -> Annotations:
    """Read frames and their boxes from COCO, Pascal VOC, YOLO, KITTI, MOT or CVAT labels, or a CSV file.

    Args:
        path: A label file, a `data.yaml`, or a folder, which is searched at any depth.
        images: The folder of the frames, if it is not where the format usually has it.
        split: "train", "valid", "test" or "all". A validation set stands in for a missing test set. Labels without
            splits are all for training.
        format: "coco", "voc", "yolo", "kitti", "mot", "cvat" or "csv", where `path` holds several or does not show it.
        class_names: Names for YOLO's class numbers, where no file gives them.
        columns: For a CSV file, as for `from_csv`.

    Returns:
        `Annotations`. No image has been read yet.

    Raises:
        ValueError: Naming the file and the entry, if one is broken or could be read in two ways.

    >>> frame = read_boxes("frames/instances.json")[0]
    >>> frame.image.shape[2], frame.boxes.shape == (len(frame.labels), 4)
    (3, True)
    """
    return read_split(path, images, split, "train", format, class_names, columns)
