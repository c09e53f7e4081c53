"""Cross-fits masks and detections: each half of the boxes gets them from a CompNet that learnt from the other."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from keras_compnet._core.types import Config, Verbosity
from keras_compnet.audit.detections import MATCH_IOU, Detections
from keras_compnet.audit.evidence import mask_is_sure
from keras_compnet.audit.framewise import explain_frame, measures_of
from keras_compnet.audit.outlines import Outline
from keras_compnet.data.boxes import from_boxes
from keras_compnet.frames.depth_order import overlap, prior_odds
from keras_compnet.labels.annotations import Annotations
from keras_compnet.models.compnet import CompNet
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import Frame

# With these limits, both halves together cost as much as one `fit` on frames.
_SAMPLES, _MAX_FRAMES = 2048, 400
# Classes beyond these limits are merged into one, and share its shape.
_MAX_CLASSES, _MIN_BOXES_PER_CLASS, _OTHER_CLASS = 40, 6, ""
_MIN_SIDE, _PREFERRED_MIN_SIDE = 3, 13
_LOWEST_SCORE = 0.05
_MEASURES = "occluded_fraction", "truncated_fraction", "occluded_by", "amodal_"


def _encoded(label: str) -> str:
    """An internal class name that cannot collide with another class, or with that of the held-out boxes."""
    return f"class {label.encode('unicode_escape').hex()}"


def _decoded(name: str) -> str:
    return bytes.fromhex(name.removeprefix("class").strip()).decode("unicode_escape")


def fit_half(
    build: Callable[[list[str]], CompNet],
    annotations: Annotations,
    sides: Mapping[tuple[int, int], float],
    visible_only: bool,
    seed: int,
    verbose: Verbosity,
) -> CompNet:
    """A CompNet fitted on the boxes in `sides`, which gives their shorter sides in pixels. Others may hide them."""
    listed, frames = annotations.listed, sorted({frame for frame, _ in sides})
    frames = sorted(np.random.default_rng(seed).permutation(frames)[:_MAX_FRAMES].tolist())
    boxes = {(at, row): box for at in frames for row, box in enumerate(listed[at].boxes) if (at, row) in sides}
    for min_side, grades in ((_PREFERRED_MIN_SIDE, [0]), (_MIN_SIDE, [0, 1, 2, 3])):
        counts = Counter(
            x.label for place, x in boxes.items() if sides[place] >= min_side and max(x.grade, 0) in grades
        )
        if counts:
            break
    else:
        raise ValueError(f"Half of the frames of {annotations.layout.root} have no box of {_MIN_SIDE} pixels a side.")
    common = {label for label, count in counts.most_common(_MAX_CLASSES) if count >= _MIN_BOXES_PER_CLASS}
    names = {box.label: _encoded(box.label if box.label in common else _OTHER_CLASS) for box in boxes.values()}
    classes = sorted({names[label] for label in counts})

    def renamed(at: int) -> Sequence:
        own = listed[at].boxes
        return [x._replace(label=names[x.label] if (at, row) in boxes else "held out") for row, x in enumerate(own)]

    model, half = build(classes), annotations.of([listed[at]._replace(boxes=renamed(at)) for at in frames])
    options: Config = {"grades": grades, "min_size": min_side - 1, "visible_only": visible_only, "seed": seed}
    splits = from_boxes(half, image_size=model.image_shape[:2], class_names=classes, **options)
    del splits.train.instance_bank  # `adapt` would draw twice the samples.
    model.adapt(splits.train, verbose=verbose)
    model.learn_scenes(splits.all, samples=_SAMPLES, verbose=verbose)
    return model


def explain_half(model: CompNet, number: int, frame: Frame, wanted: Sequence[int]) -> dict[int, Config]:
    """For each `wanted` box: its `measures`, its `outline`, whether that is `sure`, and nearer boxes' `overlap`."""
    labels = [_encoded(label if _encoded(label) in model.class_names else _OTHER_CLASS) for label in frame.labels]
    one = explain_frame(model, number, dataclasses.replace(frame, labels=labels), True, None, use_masks=True)
    boxes, order, found = frame.boxes[one.places], model.box_head.depth_order.get_weights()[0], {}
    for row in np.flatnonzero(np.isin(one.places, wanted)).tolist():
        nearer = prior_odds(boxes, boxes[row], order, np.float32(one.visible_only)) > 0
        found[int(one.places[row])] = {
            "measures": {key: x for key, x in measures_of(one, row, model).items() if key.startswith(_MEASURES)},
            "sure": mask_is_sure(one.found, row, one.visible_only),
            "outline": Outline.of(one.found, row),
            "overlap": float(np.max(overlap(boxes, boxes[row]) * nearer) / geometry.area(boxes[row])),
        }
    return found


def detect_with_halves(models: Sequence[CompNet], frame: Frame, halves: Mapping[int, int], usual: int) -> Detections:
    """`halves` has the half of each labelled box. No model speaks of the boxes that it has learnt from."""
    boxes, classes, scores = list[np.ndarray](), list[str](), list[float]()
    for half in sorted(set(halves.values())) or [usual]:
        found, learnt = models[half].detect(frame.image, _LOWEST_SCORE), [row for row in halves if halves[row] != half]
        assert found.scores is not None
        # In a single video both models see each frame, and an object without a label must not be found twice.
        taken = np.reshape([*frame.boxes[learnt], *boxes], (-1, 4))
        rows = np.flatnonzero(geometry.iou(found.boxes[:, None], taken).max(axis=1, initial=0) < MATCH_IOU)
        boxes, scores = boxes + list(found.boxes[rows]), scores + found.scores[rows].tolist()
        classes += [_decoded(models[half].class_names[label]) for label in found.labels[rows]]
    return Detections.of(boxes, classes, scores)
