"""`keras-compnet predict`."""

import itertools
import json
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from keras_compnet import CompNet, Explanation, data
from keras_compnet._core.tables import as_csv, as_text
from keras_compnet._inputs.batches import in_groups
from keras_compnet._inputs.framing import fitted_size

from . import inputs
from .outputs import make_folder, replacing

_BATCH_SIZE = 32


def run(arguments: Namespace) -> str:
    paths = data.find_images(arguments.images)
    model = inputs.load_compnet(arguments.model)
    if arguments.overlays:
        make_folder("--overlays", arguments.overlays)
    taken = {str(path.resolve()).casefold() for path in paths}
    rows = []
    with tqdm(desc="Predicting", total=len(paths), unit="image", delay=2, disable=arguments.quiet) as progress:
        for batch in in_groups(_read(paths, model, arguments.skip_broken), _BATCH_SIZE):
            found = model.explain([image for _, image in batch], search=arguments.search)
            for index, (path, image) in enumerate(batch):
                rows.append(_row(model, path, found, index))
                if arguments.overlays:
                    target = _unused_name(arguments.overlays, path, taken)
                    _save_overlay(model, image, found, index, target)
                    rows[-1]["overlay"] = str(target)
                progress.update()
    if not rows:
        raise ValueError(f"None of the {len(paths)} images could be read.")
    if arguments.format == "json":
        return json.dumps(rows, indent=2, allow_nan=False)
    for row in rows:
        del row["probabilities"]
    if arguments.format == "csv":
        return as_csv(rows, quote_text=True).removesuffix("\n")
    return as_text(rows[0], [row.values() for row in rows])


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
    probabilities = [round(float(value), 6) for value in found.probabilities[index]]
    return {
        "path": str(path),
        "label": model.class_names[found.labels[index]],
        "confidence": probabilities[found.labels[index]],
        "occluded_fraction": round(float(found.occluded_fraction[index]), 6),
        "unknown_score": round(float(found.unknown_score[index]), 6),
        "rejected": None if model.rejection_threshold is None else bool(found.rejected[index]),
        "probabilities": dict(zip(model.class_names, probabilities, strict=True)),
    }


def _unused_name(folder: Path, image: Path, taken: set[str]) -> Path:
    """Photos in different folders share names, and no overlay may replace an input."""
    stem = image.stem[:50]  # File systems allow 255 bytes.
    names = (folder / f"{stem}-overlay{f'-{number}' if number > 1 else ''}.png" for number in itertools.count(1))
    path = next(path for path in names if str(path.resolve()).casefold() not in taken)
    taken.add(str(path.resolve()).casefold())
    return path


def _save_overlay(model: CompNet, image: np.ndarray, found: Explanation, index: int, target: Path) -> None:
    from keras_compnet import plots

    one = Explanation(**{name: values[index : index + 1] for name, values in vars(found).items()})
    with replacing(target) as partial:
        plots.overlays(model, data.resize_image(image, model.image_shape[:2])[None], one).savefig(partial, dpi=150)
