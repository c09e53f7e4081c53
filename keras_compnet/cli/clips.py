"""The frames that `predict` finds objects in: those of a video, of a clip that is saved as images, or photos."""

import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_compnet import data
from keras_compnet.labels.annotations import skip_frame
from keras_compnet.labels.formats.listed import ListedBox
from keras_compnet.labels.formats.values import natural_key
from keras_compnet.labels.predictions import Predictions

from . import inputs, preflight

_USUAL_RATE = 30.0


class Picture(NamedTuple):
    path: Path
    number: int  # from 1, as in MOT
    time: float | None  # in seconds; None for a photo
    image: np.ndarray


class Source(NamedTuple):
    pictures: Iterator[Picture]
    length: int | None
    rate: float | None  # frames a second; None for photos, which are not tracked
    given: Mapping[int, Sequence[ListedBox]]  # another detector's boxes, by the picture's number


def source_of(arguments: Namespace, predictions: Predictions | None) -> Source:
    if video := preflight.video_of(arguments):
        return _of_video(video, predictions, arguments.skip_broken)
    paths, image_ids = _images(arguments, predictions)
    # Numbered names do not show a clip, since a camera numbers its photos too.
    is_clip = preflight.needs_clip(arguments) or (predictions and (predictions.format == "mot" or predictions.tracked))
    if is_clip and len(folders := sorted({path.absolute().parent for path in paths})) > 1:
        raise ValueError(f"The frames of a clip lie in one folder. Received: images in {folders[0]} and {folders[1]}")
    rate = (arguments.fps or _USUAL_RATE) if is_clip else None
    given = dict(enumerate(predictions.of_images(paths, image_ids), 1)) if predictions else {}
    return Source(_read(paths, rate, arguments.skip_broken), len(paths), rate, given)


def _images(arguments: Namespace, predictions: Predictions | None) -> tuple[list[Path], list[str]]:
    """The images in their natural order, with their ids if they come with a COCO annotation file."""
    first, *others = arguments.images
    by_id = predictions is not None and predictions.format == "coco"
    if not others and (by_id or first.is_file()) and inputs.holds_boxes(first, inputs.split_of(arguments)):
        annotations = inputs.read_labels(first, arguments, None)
        found = {annotations.image_of(frame): frame.image_id for frame in annotations.listed}
    elif arguments.frames or arguments.columns:
        raise ValueError(f"--frames and --columns go with an annotation file, and {first} is none.")
    else:
        found = dict.fromkeys(data.find_images(arguments.images), "")
    paths = sorted(found, key=lambda path: natural_key(str(path)))
    return paths, [found[path] for path in paths if found[path]]


def _read(paths: Sequence[Path], rate: float | None, skip_broken: bool) -> Iterator[Picture]:
    shape: tuple[int, ...] = ()
    for number, path in enumerate(paths, 1):
        try:
            image = data.read_image(path)
            shape = shape or image.shape
            if rate and image.shape != shape:
                sizes = f"{image.shape[1]}x{image.shape[0]}, but the clip's first frame is {shape[1]}x{shape[0]}"
                raise ValueError(f"{path} is {sizes}.")
        except (ValueError, OSError) as error:
            skip_frame(error, skip_broken)
        else:
            yield Picture(path, number, rate and (number - 1) / rate, image)
    if not shape:
        raise ValueError(f"None of the {len(paths)} images could be read.")


def _of_video(path: Path, predictions: Predictions | None, skip_broken: bool) -> Source:
    from keras_compnet.video.files import Video

    video, given = Video(path, skip_broken), predictions.of_video(path) if predictions else {}
    last = max(given, default=0)
    if video.stated_frames and last > video.stated_frames:
        raise ValueError(f"The predictions go up to frame {last}, but {path} has {video.stated_frames} frames.")

    def pictures() -> Iterator[Picture]:
        for number, (time, image) in enumerate(video, 1):
            yield Picture(path, number, time, image)
        if last > number:
            warnings.warn(f"The predictions go up to frame {last}, but {path} has {number} frames.", stacklevel=1)

    return Source(pictures(), video.stated_frames, video.rate, given)
