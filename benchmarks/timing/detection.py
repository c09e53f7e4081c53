"""What learning to detect adds to a fit, and `detect` beside one pass of the backbone over the frame."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
from steps import Row, build

from keras_compnet import CompNet, data
from keras_compnet.backbones.caching import run_extractor
from keras_compnet.backbones.shrinking import at_size
from keras_compnet.detection.fitting import fit_detector
from keras_compnet.frames.fitting import Options
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.synthetic.frames import draw_frame, save_frames
from timing.measuring import Setup, best_seconds, seconds, wait_for

SIZE, MOST_OBJECTS = (480, 640), 5


def learning(model: CompNet, boxes: data.BoxSplits) -> Iterator[Row]:
    """It fits the detector again, which is all that `detector=True` adds."""
    given = model.network.learnt(), boxes.train.instance_bank, Options(OwnPictures, 32, model.seed, 0)
    yield (
        "Detection",
        {"Measure": "Learning to detect, in minutes", "": seconds(lambda: fit_detector(*given, True)) / 60},
    )


def detecting(model: CompNet, images: Sequence[np.ndarray], rounds: int) -> Iterator[Row]:
    """On the frames in which it finds up to five objects."""
    images = [data.resize_image(image, SIZE) for image in images]
    calls = {
        at: functools.partial(model.detect, x) for at, x in enumerate(images) if len(model.detect(x)) <= MOST_OBJECTS
    }
    backbone = at_size(model.extractor, SIZE)
    took = best_seconds(calls | {"": lambda: wait_for(run_extractor(backbone, images[0][None]))}, rounds)
    ratios = np.array([took[at] for at in calls] or [np.nan]) / took[""]
    for name, ratio in {"mean": ratios.mean(), "slowest": ratios.max()}.items():
        yield (
            "Detection",
            {"Measure": f"`detect` / the backbone's pass, the {name} of {len(calls)} frames", "": float(ratio)},
        )


def detection(setup: Setup) -> Iterator[Row]:
    if keras.backend.backend() != "tensorflow":  # The loaders need it.
        return
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(setup.frames or scratch)
        for split, objects in {} if setup.frames else {"train": 1, "test": MOST_OBJECTS}.items():
            save_frames(
                (draw_frame(rng, objects, SIZE, 140, classes=2) for _ in range(setup.few)), folder / split, True
            )
        boxes = data.from_boxes(folder / "train", image_size=(setup.size,) * 2, visible_only=False)
        weights = "imagenet" if setup.weights else None
        model = build(setup.backbone, setup.size, class_names=boxes.class_names, weights=weights, detector=True)
        model.adapt(boxes.train, verbose=0)
        yield from learning(model, boxes)
        yield from detecting(model, [one.image for one in data.read_boxes(folder / "test").sample(16, 0)], setup.rounds)
