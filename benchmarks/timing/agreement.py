"""Runs `fit`, `explain` and `detect` on drawn frames, and compares one device's answers and times with another's."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from scipy import optimize
from steps import Row

from keras_compnet import Explanation, FrameExplanation, build_compnet, data
from keras_compnet._inputs.image_files import crop_image
from keras_compnet.cli.demo import small_classifier
from keras_compnet.data.boxes import _Cropper
from keras_compnet.data.splits import Options
from keras_compnet.structures import geometry
from keras_compnet.structures.batches import join
from keras_compnet.synthetic.frames import draw_frame, save_frames
from keras_compnet.synthetic.objects import draw_objects
from timing.measuring import best_seconds, seconds

SIDE, CLASSES, FRAME, THRESHOLD = 64, 3, (128, 256), 0.3


class Answers(NamedTuple):
    seconds: dict[str, float]
    accuracy: float  # of the model that this device fitted
    loss: float
    explained: Explanation  # by the model that the first device fitted, as is the next
    detected: list[FrameExplanation]


class _Boxes(keras.utils.PyDataset):
    """What `data.from_boxes` gives, but without TensorFlow, which a machine with JAX or PyTorch may lack."""

    def __init__(self, labels: Path) -> None:
        super().__init__()
        cropper = _Cropper(data.read_boxes(labels), Options((SIDE, SIDE), 32, 0.0, None, 0, False), (0, 1), 12, False)
        self.crops = join(list(cropper.examples(False)))
        kept = np.unique(self.crops.labels)
        self.class_names, self.instance_bank = [cropper.names[at] for at in kept], cropper.bank((), kept)
        self.labels = np.searchsorted(kept, self.crops.labels)

    def __len__(self) -> int:
        return -(-len(self.labels) // 32)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(32 * index, 32 * index + 32)
        return self.crops.images[rows], self.labels[rows]


def _backbone(file: Path) -> keras.Model:
    if not file.exists():
        classifier = small_classifier(SIDE)
        classifier.fit(*draw_objects(600, size=SIDE), epochs=4, verbose=0)
        classifier.save(file)
    return keras.saving.load_model(file, compile=False)


def answers(folder: Path, frames: int) -> Answers:
    """The first call leaves its backbone and its model in `folder`, for the later ones."""
    rng, backbone = np.random.default_rng(0), _backbone(folder / "backbone.keras")
    drawn = [draw_frame(rng, 3, FRAME, SIDE, CLASSES) for _ in range(frames + 8)]
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        boxes = _Boxes(save_frames(drawn[:frames], Path(scratch), masks=True))
        options = {"feature_layers": ["stage_3"], "num_kernels": 128, "detector": True, "seed": 0}
        model = build_compnet(backbone, class_names=boxes.class_names, **options)
        model.compile()
        took = {"fit": seconds(functools.partial(model.fit, boxes, epochs=2, verbose=0))}
    boxed = [(crop_image(x.image, box), y) for x in drawn[frames:] for box, y in zip(*x[1:3], strict=True)]
    crops = np.stack([data.resize_image(crop, (SIDE, SIDE)) for crop, _ in boxed])
    labels = [label for _, label in boxed]
    own = model.explain(crops).probabilities
    if not (file := folder / "model.keras").exists():
        model.save(file)
    model = keras.saving.load_model(file, compile=False)
    calls = {
        "explain": functools.partial(model.explain, crops),
        "detect": lambda: [model.detect(one.image, threshold=THRESHOLD) for one in drawn[frames:]],
    }
    found = [call() for call in calls.values()]
    loss = float(-np.log(own[np.arange(len(own)), labels]).mean())
    return Answers(took | best_seconds(calls, 3), float(np.mean(own.argmax(axis=1) == labels)), loss, *found)


def _detection_errors(ours: FrameExplanation, theirs: FrameExplanation) -> Iterator[tuple[float, float]]:
    """For each object, the differences of its score and of its box. One without a partner only just passed."""
    overlaps = geometry.iou(ours.amodal_boxes[:, None], theirs.amodal_boxes) * (ours.labels[:, None] == theirs.labels)
    pairs = [pair for pair in zip(*optimize.linear_sum_assignment(-overlaps), strict=True) if overlaps[pair] > 0.5]
    yield from ((abs(ours.scores[a] - theirs.scores[b]), 1 - overlaps[a, b]) for a, b in pairs)
    for side, found in enumerate((ours, theirs)):
        yield from ((score - THRESHOLD, 0) for score in np.delete(found.scores, [pair[side] for pair in pairs]))


def compared(cpu: Answers, device: Answers) -> Iterator[Row]:
    """Two fits may settle on other clusters, so they need only be equally good. The same weights must agree."""
    errors = [x for pair in zip(cpu.detected, device.detected, strict=True) for x in _detection_errors(*pair)]
    if not errors:
        raise ValueError("Nothing was detected, so there is nothing to compare. Train on more frames.")
    scores, boxes = np.max(errors, axis=0)
    first, second = cpu.explained, device.explained
    for call, measure, difference, bound in (
        ("fit", "accuracy on new crops", abs(cpu.accuracy - device.accuracy), 0.1),
        ("fit", "cross-entropy on them", abs(cpu.loss - device.loss), 0.15),
        ("explain", "probabilities", np.abs(first.probabilities - second.probabilities).max(), 0.02),
        ("explain", "hidden shares", np.abs(first.occluded_fraction - second.occluded_fraction).max(), 0.02),
        ("explain", "the map, in the mean", np.abs(first.occlusion - second.occlusion).mean(), 0.005),
        ("detect", "scores", scores, 0.03),
        ("detect", "boxes, as 1 - IoU", boxes, 0.05),
    ):
        cells = {"Call": f"`{call}`", "CPU's time / device's": cpu.seconds[call] / device.seconds[call]}
        cells |= {"Compared": measure, "Difference": f"{difference:.4f}", "Bound": str(bound)}
        yield "The device against the CPU", cells | {"Agrees": "yes" if difference <= bound else "NO"}
