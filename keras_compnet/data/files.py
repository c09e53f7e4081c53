"""Datasets from the labelled files of a folder or a table."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from keras_compnet._core import checks
from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.image_files import crop_image
from keras_compnet.data.splits import Options, Splits, build_splits, progress
from keras_compnet.labels.formats.listed import Entry, ListedBox, ListedFrame
from keras_compnet.labels.frames import load_frame
from keras_compnet.structures.batches import Batch


def from_entries(entries: Sequence[Entry], options: Options, skip_broken: bool) -> Splits:
    names = options.class_names or sorted({composed(entry.label) for entry in entries})
    numbers = {composed(name): number for number, name in enumerate(names)}
    for entry in entries:
        if composed(entry.label) not in numbers:
            raise ValueError(
                f"{entry.origin}Class {entry.label!r} of {entry.path} is not one of the known classes {names}. "
                f"{checks.suggestion(entry.label, names)}Rename or remove it."
            )
    return build_splits(_read_all(entries, numbers, options, skip_broken), names, options)


def _read_all(
    entries: Sequence[Entry], numbers: dict[str, int], options: Options, skip_broken: bool
) -> Iterator[Batch]:
    skipped = 0
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))  # Pillow releases the GIL
    try:
        results = zip(entries, pool.map(partial(_read, numbers=numbers, options=options), entries), strict=True)
        for entry, result in progress(results, len(entries)):
            if isinstance(result, Batch):
                yield result
            elif skip_broken:
                skipped += 1
                warnings.warn(f"Skipped. {entry.origin}{result}", stacklevel=1)
            else:
                raise ValueError(f"{entry.origin}{result} To leave such files out, set `skip_broken`.")
    finally:
        pool.shutdown(cancel_futures=True)
    if skipped == len(entries):
        raise ValueError(f"None of the {skipped} images could be read, such as {entries[0].path}.")


def _read(entry: Entry, numbers: dict[str, int], options: Options) -> Batch | str:
    """The image, or the reason why there is none."""
    boxes = [] if entry.box is None else [ListedBox("", entry.label, entry.box)]
    try:
        frame = load_frame(ListedFrame(entry.path.parent, (), boxes, entry.size), entry.path)
    except OSError as error:
        return f"Cannot read {entry.path}: {error.strerror}."
    except ValueError as error:
        return str(error)
    image = frame.image
    crop = crop_image(image, frame.boxes[0].tolist()) if boxes else image
    if not crop.size:
        return f"The box {entry.box} covers no pixel of {entry.path}, which is {image.shape[1]}x{image.shape[0]}."
    return options.example(crop, numbers[composed(entry.label)], str(entry.path))
