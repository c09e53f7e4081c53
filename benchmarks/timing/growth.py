"""What ten times the images, frames, boxes or pixels cost in time and in memory."""

import dataclasses
import functools
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
from PIL import Image
from steps import Row, backbone_of, in_new_process

from keras_compnet import data, evaluation, plots
from keras_compnet.synthetic.frames import draw_frame
from timing.latency import with_frames
from timing.measuring import Drawings, Setup, tenfold

TITLE, HEADING = "Growth", "Ten times the"
SIDE, PIXELS_A_BOX, DIFFERENT_FRAMES = 40, 12_000, 20
# A small input leaves more of the time to whatever could grow faster than the count.
LARGEST_INPUT = 64


def _small(setup: Setup) -> Setup:
    return dataclasses.replace(setup, size=min(setup.size, LARGEST_INPUT))


def _crowd(count: int, overlapping: bool) -> tuple[np.ndarray, np.ndarray]:
    """A frame and its boxes. Either each meets every other, or none does."""
    rng, columns = np.random.default_rng(0), int(np.ceil(np.sqrt(count)))
    corners = rng.uniform(0, SIDE - 4, (count, 2)) if overlapping else SIDE * np.c_[divmod(np.arange(count), columns)]
    frame = rng.integers(0, 256, (SIDE * (columns + 1), SIDE * (columns + 1), 3), "uint8")
    return frame, np.hstack([corners, corners + SIDE - 2])


def _save_yolo(path: Path, image: np.ndarray, boxes: np.ndarray, labels: np.ndarray) -> None:
    Image.fromarray(image).save(path)
    pixels = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    np.savetxt(path.with_suffix(".txt"), np.c_[labels, pixels / np.tile(image.shape[1::-1], 2)], "%g")


def _frames(count: int, scratch: Path) -> Path:
    """A folder of frames with two boxes each."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for number in range(count):
        if number < DIFFERENT_FRAMES:
            frame = draw_frame(np.random.default_rng(number), 2, (360, 640), 120, classes=2)
            _save_yolo(folder / f"{number}.jpg", frame.image, frame.boxes, frame.labels)
        else:
            for suffix in ("jpg", "txt"):
                os.link(folder / f"{number % DIFFERENT_FRAMES}.{suffix}", folder / f"{number}.{suffix}")
    return folder


def _adapting(count: int, setup: Setup) -> Callable:
    return functools.partial(setup.model().adapt, Drawings(count, setup.classes, setup.size), verbose=0)


def _reading(count: int, setup: Setup, scratch: Path) -> Callable:
    folder = _frames(count, scratch)
    return lambda: sum(1 for _ in data.from_boxes(folder, image_size=(setup.size,) * 2).train)


def _explaining(count: int, scratch: Path, overlapping: bool) -> Callable:
    model = keras.saving.load_model(scratch / "model.keras")
    model.explain_boxes(*_crowd(4, True))
    return functools.partial(model.explain_boxes, *_crowd(count, overlapping))


def _loading(count: int, scratch: Path, overlapping: bool) -> Callable:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    _save_yolo(folder / "frame.png", *_crowd(count, overlapping), np.arange(count) % 2)
    return functools.partial(data.from_boxes, folder, image_size=(32, 32))


def _drawing(pixels: int, scratch: Path) -> Callable:
    model, (frame, boxes) = keras.saving.load_model(scratch / "model.keras"), _crowd(9, True)
    scale = round(np.sqrt(pixels) / len(frame))
    frame = frame.repeat(scale, 0).repeat(scale, 1)
    found = model.explain_boxes(frame, scale * boxes)
    return lambda: plots.frame(model, frame, found).savefig(io.BytesIO())


def _auditing(count: int, setup: Setup, scratch: Path) -> Callable:
    options = {"backbone": backbone_of(setup.backbone), "input_shape": (setup.size, setup.size, 3), "verbose": 0}
    return functools.partial(evaluation.audit_boxes, _frames(count, scratch), scratch / f"audit-{count}", **options)


def _save_model(setup: Setup, path: Path) -> None:
    model = setup.model()
    model.adapt(Drawings(setup.few, setup.classes, setup.size), verbose=0)
    with_frames(model, setup).save(path)


def growth(setup: Setup) -> Iterator[Row]:
    yield TITLE, {HEADING: "images in `adapt`"} | tenfold(_adapting, setup.images, _small(setup))
    with tempfile.TemporaryDirectory() as folder:
        cells = tenfold(_reading, setup.images, _small(setup), Path(folder))
    yield TITLE, {HEADING: "frames in `from_boxes`, with one pass"} | cells


def crowds(setup: Setup) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        in_new_process(_save_model, _small(setup), scratch / "model.keras")
        for name, prepare in {"`explain_boxes`": _explaining, "one frame of `from_boxes`": _loading}.items():
            for kind, overlapping in {"overlapping": True, "separate": False}.items():
                cells = tenfold(prepare, setup.boxes, scratch, overlapping, rounds=2)
                yield TITLE, {HEADING: f"{kind} boxes in {name}"} | cells
        cells = tenfold(_drawing, PIXELS_A_BOX * setup.boxes, scratch, rounds=2)
    yield TITLE, {HEADING: "pixels in `plots.frame`"} | cells


def audit(setup: Setup) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        cells = tenfold(_auditing, setup.images // 10, _small(setup), Path(folder))
    yield TITLE, {HEADING: "frames in the audit"} | cells
