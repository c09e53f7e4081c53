"""`keras-compnet predict`."""

import contextlib
import functools
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from keras_compnet import CompNet, Explanation, data
from keras_compnet._inputs.listing import SUFFIXES
from keras_compnet.audit.framewise import rounded
from keras_compnet.saving.outputs import claiming
from keras_compnet.structures.batches import in_groups
from keras_compnet.structures.letterbox import fitted_size

from . import inputs, preflight, results
from .outputs import Pictures
from .predict_boxes import rows_of
from .predict_frames import Detecting

_BATCH_SIZE = 32


def run(arguments: Namespace) -> str | IO[str]:
    if (video := preflight.video_of(arguments)) and not arguments.out and arguments.format == "table":
        arguments.out = Path(f"{video.stem}.csv")
    targets = [path for path in (arguments.out, arguments.overlay_video) if path]
    with contextlib.ExitStack() as stack:
        outputs = {path: stack.enter_context(claiming(path)) for path in targets}
        pictures = stack.enter_context(Pictures(arguments.overlays, arguments.masks))
        model, job = _model_and_job(arguments)
        partial = {path: stack.enter_context(output.replacing(path)) for path, output in outputs.items()}
        rows: Iterable[dict]
        if isinstance(job, Detecting):
            overlay = partial.get(arguments.overlay_video)
            rows, columns = stack.enter_context(contextlib.closing(job.rows(model, pictures, overlay))), job.columns
        else:
            rows = _rows_of_crops(model, job, arguments, pictures) if job else [*rows_of(model, arguments, pictures)]
            columns = list(max(rows, key=lambda row: len(row)))
        if not arguments.out:
            return results.for_stdout(rows, arguments.format, columns)
        with partial[arguments.out].open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream:
            count = results.write(stream, rows, arguments.out.suffix[1:], columns, model.class_names)
    return f"Saved {' and '.join(map(str, targets))}, with {count} row{'s' * (count != 1)}"


def _model_and_job(arguments: Namespace) -> tuple[CompNet, Detecting | list[Path] | None]:
    """The job is to find objects, to classify these crops or, if it is None, to explain labelled boxes."""
    if preflight.needs_detections(arguments):
        job = Detecting(arguments)
        return inputs.load_compnet(arguments.model), job
    if not arguments.crops and _are_frames(arguments):
        if len(arguments.images) > 1:
            raise ValueError("Frames with boxes take one annotation file or folder. Or pass --crops.")
        return inputs.load_compnet(arguments.model), None
    model = inputs.load_compnet(arguments.model)
    if model.has_detector and not arguments.crops:
        return model, Detecting(arguments)
    if arguments.masks or arguments.frames or arguments.columns or arguments.visible_only:
        raise ValueError(
            "--masks, --frames, --columns and --visible-only need boxes: an annotation file or folder, or a CSV file."
        )
    return model, data.find_images(arguments.images)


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
