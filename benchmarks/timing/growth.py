"""What ten times the boxes, or ten times the pixels, cost in time and in memory."""

import argparse
import functools
import io
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from latency import fitted, with_frames
from measuring import add_model_options, best_seconds, in_new_process, print_machine, print_table
from PIL import Image

from keras_compnet import data, plots

SIDE = 40


def crowd(count: int, overlapping: bool) -> tuple[np.ndarray, np.ndarray]:
    """A frame and its boxes. Either each meets every other, or none does."""
    rng, columns = np.random.default_rng(0), int(np.ceil(np.sqrt(count)))
    corners = rng.uniform(0, SIDE - 4, (count, 2)) if overlapping else SIDE * np.c_[divmod(np.arange(count), columns)]
    frame = rng.integers(0, 256, (SIDE * (columns + 1), SIDE * (columns + 1), 3), "uint8")
    return frame, np.hstack([corners, corners + SIDE - 2])


def explaining(folder: Path, count: int, overlapping: bool) -> Callable:
    model = keras.saving.load_model(folder / "model.keras")
    model.explain_boxes(*crowd(4, True))
    return functools.partial(model.explain_boxes, *crowd(count, overlapping))


def loading(folder: Path, count: int, overlapping: bool) -> Callable:
    (frame, boxes), folder = crowd(count, overlapping), Path(tempfile.mkdtemp(dir=folder))
    Image.fromarray(frame).save(folder / "frame.png")
    shares = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / len(frame)
    np.savetxt(folder / "frame.txt", np.c_[np.arange(count) % 2, shares], "%g")
    return functools.partial(data.from_boxes, folder, image_size=(32, 32))


def drawing(folder: Path, pixels: int, overlapping: bool) -> Callable:
    model, (frame, boxes) = keras.saving.load_model(folder / "model.keras"), crowd(9, overlapping)
    scale = round(np.sqrt(pixels) / len(frame))
    frame = frame.repeat(scale, 0).repeat(scale, 1)
    found = model.explain_boxes(frame, scale * boxes)
    return lambda: plots.frame(model, frame, found).savefig(io.BytesIO())


def timed(prepare: Callable, *arguments: object) -> float:
    return best_seconds({"": prepare(*arguments)}, 2)[""]


def save_model(options: Namespace, folder: Path) -> None:
    with_frames(fitted(options)[1], options).save(folder / "model.keras")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--boxes", type=int, default=200, help="the smaller number; explain_boxes takes 2,000")
    parser.add_argument("--pixels", type=int, default=2_400_000, help="the smaller frame")
    options, rows = parser.parse_args(argv), []
    cases = [
        (f"{name}, boxes {'overlapping' if overlapping else 'apart'}", prepare, count, overlapping)
        for name, prepare, count in (
            ("`explain_boxes`", explaining, options.boxes),
            ("`from_boxes`", loading, 5 * options.boxes // 2),
        )
        for overlapping in (True, False)
    ]
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(save_model, options, Path(folder))
        for name, prepare, count, overlapping in [*cases, ("`plots.frame`, pixels", drawing, options.pixels, True)]:
            (took, peak), (longer, higher) = (
                in_new_process(timed, prepare, Path(folder), times * count, overlapping) for times in (1, 10)
            )
            rows.append([name, f"{count:,} to {10 * count:,}", longer / took, higher / peak, higher])
    print_machine()
    print_table(["Measure", "From", "Time", "Peak memory", "Peak GiB"], rows)


if __name__ == "__main__":
    main()
