"""`keras-compnet predict`, on frames with boxes."""

import functools
import itertools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from keras_compnet import CompNet, FrameExplanation
from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.listing import RESULT_SOFTWARE
from keras_compnet.audit.framewise import box_columns, explain_frames, measures_of, rounded

from .inputs import read_labels
from .outputs import Pictures

VISIBLE, HIDDEN = 255, 128


def rows_of(model: CompNet, arguments: Namespace, pictures: Pictures) -> Iterator[dict]:
    annotations = read_labels(arguments.images[0], arguments, None)
    shares_classes = {*map(composed, annotations.class_names)} & {*map(composed, model.class_names)}
    options = arguments.visible_only, arguments.skip_broken, not arguments.quiet
    for one in explain_frames(model, annotations, False, *options):
        found, image, saved = one.found, one.frame.path, {}
        if arguments.overlays:
            from keras_compnet import plots

            # The model's guess would only mislead where the file names a class that it lacks.
            names = [
                None if label >= 0 else one.frame.labels[at] for at, label in zip(one.places, one.labels, strict=True)
            ]
            figure = plots.frame(model, one.frame.image, found, names=names if shares_classes else None)
            saved["overlay"] = pictures.save(
                arguments.overlays, image, "overlay", functools.partial(figure.savefig, dpi=150)
            )
        rows = dict(zip(one.places.tolist(), itertools.count()))
        for place in np.flatnonzero(~one.frame.ignored).tolist():
            columns = box_columns(image, one.frame.ids[place], one.frame.boxes[place])
            if (row := rows.get(place)) is None:
                yield columns  # It has no area in the frame, so nothing is known of it.
                continue
            if arguments.masks:
                # The file is named by the box's number, since an id may be any text.
                saved["mask"] = pictures.save(
                    arguments.masks, image, f"mask-{place}", functools.partial(_save_mask, found, row)
                )
            label = {"label": model.class_names[found.labels[row]]}
            probabilities = {
                "probabilities": dict(zip(model.class_names, map(rounded, found.probabilities[row]), strict=True))
            }
            yield columns | label | measures_of(one, row, model) | probabilities | saved


def _save_mask(found: FrameExplanation, row: int, target: Path) -> None:
    mask, (window, visible, hidden) = np.zeros(found.frame_size, np.uint8), found.masks_of(row)
    mask[window] = VISIBLE * visible + HIDDEN * hidden
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", RESULT_SOFTWARE)
    Image.fromarray(mask).save(target, pnginfo=metadata)
