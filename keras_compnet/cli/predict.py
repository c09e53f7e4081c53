"""`keras-compnet predict`."""

import functools
import json
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from keras_compnet import CompNet, Explanation, data
from keras_compnet._core.tables import as_csv, as_text
from keras_compnet._inputs.listing import SUFFIXES
from keras_compnet.audit.framewise import rounded
from keras_compnet.structures.batches import in_groups
from keras_compnet.structures.letterbox import fitted_size

from . import inputs, predict_boxes
from .outputs import Pictures

_BATCH_SIZE = 32


def run(arguments: Namespace) -> str:
    framed = not arguments.crops and _are_frames(arguments)
    if framed and len(arguments.images) > 1:
        raise ValueError("Frames with boxes take one annotation file or folder. Or pass --crops.")
    if not framed and (arguments.masks or arguments.frames or arguments.columns or arguments.visible_only):
        raise ValueError(
            "--masks, --frames, --columns and --visible-only need boxes: an annotation file or folder, or a CSV file."
        )
    paths = [] if framed else data.find_images(arguments.images)
    model = inputs.load_compnet(arguments.model)
    with Pictures(arguments.overlays, arguments.masks) as pictures:
        if framed:
            rows = list(predict_boxes.rows_of(model, arguments, pictures))
            blank = dict.fromkeys(sorted(rows, key=len)[-1])
            rows = [blank | row for row in rows]
        else:
            rows = _rows_of_crops(model, paths, arguments, pictures)
    if arguments.format == "json":
        return json.dumps(rows, indent=2, allow_nan=False)
    for row in rows:
        del row["probabilities"]
    if arguments.format == "csv":
        return as_csv(rows, quote_text=True).removesuffix("\n")
    return as_text(rows[0], [row.values() for row in rows])


def _are_frames(arguments: Namespace) -> bool:
    """Whether the paths are labelled frames. Label files among photos do not count: a shell's `*` brings them in."""
    photos = any(path.suffix.lower() in SUFFIXES for path in arguments.images)
    boxed = (inputs.holds_boxes(path, inputs.split_of(arguments), arguments.columns) for path in arguments.images)
    return bool(arguments.label_format) or (not photos and any(boxed))


def _rows_of_crops(model: CompNet, paths: list[Path], arguments: Namespace, pictures: Pictures) -> list[dict]:
    rows = []
    with tqdm(desc="Predicting", total=len(paths), unit="image", delay=2, disable=arguments.quiet) as progress:
        for batch in in_groups(_read(paths, model, arguments.skip_broken), _BATCH_SIZE):
            found = model.explain([image for _, image in batch])
            for index, (path, image) in enumerate(batch):
                rows.append(_row(model, path, found, index))
                if arguments.overlays:
                    write = functools.partial(_save_overlay, model, image, found, index)
                    rows[-1]["overlay"] = pictures.save(arguments.overlays, path, "overlay", write)
                progress.update()
    if not rows:
        raise ValueError(f"None of the {len(paths)} images could be read.")
    return rows


def _read(paths: Iterable[Path], model: CompNet, skip_broken: bool) -> Iterator[tuple[Path, np.ndarray]]:
    for path in paths:
        try:
            image, size = data.read_image(path), model.image_shape[:2]
            yield path, data.resize_image(image, fitted_size(image.shape, size) if model.settings.keep_aspect else size)
        except (ValueError, OSError) as error:
            if not skip_broken:
                raise ValueError(f"{error} To leave such files out, pass --skip-broken.") from error
            warnings.warn(f"Skipped. {error}", stacklevel=1)


def _row(model: CompNet, path: Path, found: Explanation, index: int) -> dict:
    probabilities = [rounded(value) for value in found.probabilities[index]]
    return {
        "path": str(path),
        "label": model.class_names[found.labels[index]],
        "confidence": probabilities[found.labels[index]],
        "occluded_fraction": rounded(found.occluded_fraction[index]),
        "unknown_score": rounded(found.unknown_score[index]),
        "rejected": None if model.rejection_threshold is None else bool(found.rejected[index]),
        "probabilities": dict(zip(model.class_names, probabilities, strict=True)),
    }


def _save_overlay(model: CompNet, image: np.ndarray, found: Explanation, index: int, target: Path) -> None:
    from keras_compnet import plots

    one = Explanation(**{name: values[index : index + 1] for name, values in vars(found).items()})
    plots.overlays(model, data.resize_image(image, model.image_shape[:2])[None], one).savefig(target, dpi=150)
