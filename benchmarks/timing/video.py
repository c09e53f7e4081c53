"""What ten times the frames of a video cost `keras-compnet predict`, with tracking and an overlay video."""

import dataclasses
import itertools
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from steps import Row

from keras_compnet import data
from keras_compnet.cli import inputs, predict
from keras_compnet.cli.arguments import parser
from keras_compnet.synthetic.frames import draw_frame, save_frames
from keras_compnet.video.files import writing
from timing import measuring
from timing.growth import HEADING, LARGEST_INPUT, TITLE
from timing.measuring import Setup, tenfold

SIZE, SIDE, OBJECTS, RATE, SCENES, SCENE_LENGTH = (240, 320), 96, 3, 25, 2, 10


def _save_model(setup: Setup, path: Path) -> None:
    rng = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        frames = (draw_frame(rng, OBJECTS, SIZE, SIDE, classes=2) for _ in range(setup.few))
        boxes = data.from_boxes(save_frames(frames, Path(folder), masks=True), image_size=(setup.size,) * 2)
        model = setup.model(class_names=boxes.class_names, classes=2, detector=True)
        model.adapt(boxes.train, verbose=0)
    model.save(path)


def _arguments(count: int, scratch: Path) -> Namespace:
    """Those for a clip whose scenes repeat, so that a frame costs the same at any length."""
    rng, clip = np.random.default_rng(0), scratch / f"{count}.mp4"
    scenes = [draw_frame(rng, OBJECTS, SIZE, SIDE, classes=2).image for _ in range(SCENES)]
    images = [np.roll(scene, shift, axis=1) for scene in scenes for shift in range(SCENE_LENGTH)]
    with writing(clip, RATE) as add:
        for number, image in zip(range(count), itertools.cycle(images)):
            add(number / RATE, image)
    outputs = "--out", clip.with_suffix(".csv"), "--overlay-video", clip.with_suffix(".overlay.mp4")
    return parser().parse_args(map(str, ["predict", scratch / "model.keras", clip, *outputs, "--quiet"]))


def _predicting(count: int, scratch: Path) -> Callable:
    """Loading and tracing the model are left out, since they would hide a cost that grows."""
    model, arguments = keras.saving.load_model(scratch / "model.keras"), _arguments(count, scratch)

    def run(arguments: Namespace = arguments) -> None:
        start = time.process_time()
        with mock.patch.object(inputs, "load_compnet", lambda _: model):
            said = predict.run(arguments)
        # Other work on the machine changes this less than it changes the table's ratio.
        print(f"{said}, in {time.process_time() - start:.1f} s of CPU time")

    run(_arguments(SCENES * SCENE_LENGTH, scratch))
    return run


def video(setup: Setup) -> Iterator[Row]:
    small = dataclasses.replace(setup, size=min(setup.size, LARGEST_INPUT))
    with tempfile.TemporaryDirectory() as folder:
        measuring.in_new_process(_save_model, small, Path(folder, "model.keras"))
        cells = tenfold(_predicting, setup.images // 10, Path(folder))
    yield TITLE, {HEADING: "frames of a video in `predict`"} | cells
