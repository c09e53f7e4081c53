"""`keras-compnet predict`, on frames with boxes."""

import functools
import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from keras_compnet import CompNet, FrameExplanation
from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.listing import RESULT_SOFTWARE
from keras_compnet.audit.framewise import Explained, box_columns, explain_frames, measures_of, rounded
from keras_compnet.structures.frames import UNTRACKED

from .inputs import read_labels
from .outputs import Pictures

VISIBLE, HIDDEN = 255, 128


def rows_of(model: CompNet, arguments: Namespace, pictures: Pictures) -> Iterator[dict]:
    annotations = read_labels(arguments.images[0], arguments, None)
    shares_classes = {*map(composed, annotations.class_names)} & {*map(composed, model.class_names)}
    options = arguments.visible_only, arguments.skip_broken, not arguments.quiet
    boxes = [box for frame in annotations.listed for box in frame.boxes]
    tracked, scored = any(box.track != UNTRACKED for box in boxes), any(box.score is not None for box in boxes)
    for one in explain_frames(model, annotations, False, *options):
        listed = annotations.listed[one.number]
        # The model's guess would only mislead where the file names a class that it lacks.
        names = [None if label >= 0 else one.frame.labels[at] for at, label in zip(one.places, one.labels, strict=True)]
        for place, row in frame_rows(model, one, arguments, pictures, names if shares_classes else None):
            box = listed.boxes[place]
            row |= {"frame": listed.time, "track_id": None if box.track == UNTRACKED else box.track} if tracked else {}
            yield row | ({"score": box.score} if scored else {})


def frame_rows(
    model: CompNet,
    one: Explained,
    arguments: Namespace,
    pictures: Pictures,
    names: Sequence[str | None] | None = None,
    prefix: str = "",
) -> Iterator[tuple[int, dict]]:
    """Each box's place in the frame and its row. It saves the pictures, with `prefix` in their names."""
    found, image, saved = one.found, one.frame.path, {}
    if arguments.overlays:
        from keras_compnet import plots

        write = functools.partial(plots.frame(model, one.frame.image, found, names=names).savefig, dpi=150)
        saved["overlay"] = pictures.save(arguments.overlays, image, f"{prefix}overlay", write)
    rows = dict(zip(one.places.tolist(), itertools.count()))
    for place in np.flatnonzero(~one.frame.ignored).tolist():
        columns = box_columns(image, one.frame.ids[place], one.frame.boxes[place])
        if (row := rows.get(place)) is None:
            yield place, columns  # It has no area in the frame, so nothing is known of it.
            continue
        if arguments.masks:
            # The file is named by the box's number, since an id may be any text.
            write = functools.partial(_save_mask, found, row)
            saved["mask"] = pictures.save(arguments.masks, image, f"{prefix}mask-{place}", write)
        label = {"label": model.class_names[found.labels[row]]}
        probabilities = dict(zip(model.class_names, map(rounded, found.probabilities[row]), strict=True))
        yield place, columns | label | measures_of(one, row, model) | {"probabilities": probabilities} | saved


def _save_mask(found: FrameExplanation, row: int, target: Path) -> None:
    mask, (window, visible, hidden) = np.zeros(found.frame_size, np.uint8), found.masks_of(row)
    mask[window] = VISIBLE * visible + HIDDEN * hidden
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", RESULT_SOFTWARE)
    Image.fromarray(mask).save(target, pnginfo=metadata)
