"""The masks of `explain_boxes` against true ones, beside an ellipse in each box."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle
from steps import Row

from keras_compnet import CompNet, data
from keras_compnet.labels.annotations import Annotations
from keras_compnet.structures.frames import Frame
from quality.frames import large_enough
from quality.protocol import Protocol
from quality.real import OCCLUDED_FROM, mask_iou


class Given(NamedTuple):
    """What the labels hold, for training and for the test."""

    name: str
    visible_only: bool
    masks: bool


WHOLE_BOXES = Given("whole boxes", False, False)
VISIBLE = Given("visible boxes", True, False), Given("visible boxes and masks", True, True)


def as_given(home: Path, given: Given, file: Path) -> tuple[Annotations, dict[str, dict]]:
    """The labels of `home` with no more than is `given`, by way of `file`; and the truth by each box's id."""
    document = json.loads((home / "instances.json").read_text("utf-8"))
    truth = {str(one["id"]): one for one in document["annotations"]}
    kept = {"id", "image_id", "category_id", "iscrowd", *["segmentation"] * given.masks}
    document["annotations"] = [
        {key: one[key] for key in kept & set(one)}
        | {"bbox": one.get("visible_bbox", one["bbox"]) if given.visible_only else one["bbox"]}
        for one in truth.values()
    ]
    file.write_text(json.dumps(document))
    return data.read_boxes(file, home / "images"), truth


def ellipses(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """One in each box, behind those that reach lower: its whole mask and its visible one. A given mask is kept."""
    rows, columns = np.ogrid[: frame.image.shape[0], : frame.image.shape[1]]
    whole = np.array(
        [np.hypot((2 * columns - x - r) / (r - x), (2 * rows - y - b) / (b - y)) <= 1 for x, y, r, b in frame.boxes]
    )
    hidden = whole & [whole[frame.boxes[:, 3] > bottom].any(axis=0) for bottom in frame.boxes[:, 3]]
    visible = np.where(frame.masks.any(axis=(1, 2), keepdims=True), frame.masks, whole & ~hidden)
    return visible | hidden, visible


def measures(true: dict, whole: np.ndarray, visible: np.ndarray, share: float) -> dict[str, float]:
    """Of one object, as far as its truth is known."""
    seen, amodal = (rle.decode(true[x]) > 0 if x in true else None for x in ("segmentation", "amodal_segmentation"))
    found = {} if seen is None else {"IoU, visible": mask_iou(visible, seen)}
    if amodal is not None:
        found["IoU, whole"] = mask_iou(whole, amodal)
        if seen is not None and true["hidden_share"] >= OCCLUDED_FROM:
            found["IoU, hidden"] = mask_iou(whole & ~visible, amodal & ~seen)
        found["Error of the hidden share"] = abs(share - true["hidden_share"])
    return found


def _is_scored(true: dict, given: Given) -> bool:
    needed = {*["visible_bbox"] * given.visible_only, *["segmentation"] * given.masks}
    return needed <= set(true) and not true.get("truncated") and bool(large_enough(np.r_[0, 0, true["bbox"][2:]]))


def scores(model: CompNet, test: Annotations, truth: dict[str, dict], given: Given) -> dict[str, np.ndarray]:
    """The mean of each measure, for the model and for the ellipses."""
    pairs = defaultdict(list)
    for frame in (frame for frame in test if len(frame.boxes)):
        found = model.explain_boxes(frame.image, frame.boxes, masks=frame.masks if given.masks else None)
        whole, visible = ellipses(frame)
        for row, true in enumerate(map(truth.get, frame.ids)):
            if frame.labels[row] in model.class_names and _is_scored(true, given):
                ours = measures(true, found.amodal_masks[row], found.visible_masks[row], found.occluded_fraction[row])
                plain = measures(true, whole[row], visible[row], 1 - visible[row].sum() / max(whole[row].sum(), 1))
                for name in ours:
                    pairs[name].append((ours[name], plain[name]))
    return {name: np.mean(pairs[name], axis=0) for name in sorted(pairs, reverse=True)}


def masks(protocol: Protocol, folder: Path, classes: Sequence[str] | None, given: Given) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        (train, _), test = (as_given(folder / x, given, Path(scratch, f"{x}.json")) for x in ("train", "test"))
    options = {"image_size": (protocol.size,) * 2, "visible_only": given.visible_only, "seed": protocol.seed}
    boxes = data.from_boxes(train, class_names=classes, **options)
    model = protocol.fitted(protocol.model(boxes.class_names), boxes.train, cache=True)
    cells = {name: "{:.3f} ({:.3f})".format(*pair) for name, pair in scores(model, *test, given).items()}
    if given.masks:
        cells["IoU, visible"] = "given"
    yield "Masks", {"Data": folder.name, "Labels": given.name} | cells
