"""`explain_boxes` against people's occlusion grades, beside the overlap of the boxes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import confusion_matrix, roc_auc_score
from steps import Row

from keras_compnet import CompNet, data
from keras_compnet._inputs.image_files import crop_image
from keras_compnet.audit.framewise import overlaps
from keras_compnet.evaluation import pooled_baseline
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import Frame
from quality.protocol import Protocol, balanced, percent

SMALLEST, MAX_TRUNCATED, OVERLAPPING = (20, 25), 0.3, 0.1
GRADES = 0, 1, 2


def large_enough(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2] >= SMALLEST).all(axis=-1)


def _the_one_in_front(boxes: np.ndarray, row: int) -> int:
    """The box that overlaps this one and reaches lower, if there is just one; or else -1."""
    over = geometry.shared_area(boxes, boxes[row]) > OVERLAPPING * geometry.area(boxes[row])
    nearer = np.flatnonzero(over & (boxes[:, 3] > boxes[row, 3]))
    return nearer[0] if len(nearer) == 1 else -1


def _scored_boxes(model: CompNet, frame: Frame) -> Iterator[dict[str, object]]:
    places = np.flatnonzero(~frame.ignored)
    boxes, truncated = frame.boxes[places], np.broadcast_to(frame.truncation, len(frame.boxes)) >= MAX_TRUNCATED
    found, overlap = model.explain_boxes(frame.image, boxes), overlaps(boxes)[:, 0]
    for row, place in enumerate(places):
        known = frame.labels[place] in model.class_names and frame.grades[place] in GRADES
        if known and large_enough(boxes[row]) and not truncated[place]:
            yield {
                "grade": frame.grades[place],
                "label": model.class_names.index(frame.labels[place]),
                "predicted": found.labels[row],
                "share": found.occluded_fraction[row],
                "alone": model.explain_boxes(frame.image, boxes[[row]]).occluded_fraction[0],
                "overlap": overlap[row],
                "named": found.occluded_by[row],
                "front": _the_one_in_front(boxes, row),
                "crop": data.resize_image(crop_image(frame.image, boxes[row]), model.image_shape[:2]),
            }


def frames(protocol: Protocol, folder: Path, classes: Sequence[str] | None) -> Iterator[Row]:
    boxes = data.from_boxes(folder / "train", image_size=(protocol.size,) * 2, class_names=classes, seed=protocol.seed)
    model = protocol.fitted(protocol.model(boxes.class_names), boxes.train, cache=True)
    scored = [one for frame in data.read_boxes(folder / "test") for one in _scored_boxes(model, frame)]
    found = {key: np.array([one[key] for one in scored]) for key in scored[0]}
    found["pooled"] = pooled_baseline(model, boxes.train).predict(found["crop"], verbose=0).argmax(axis=1)
    clear, *hidden = graded = [rows for grade in GRADES if (rows := found["grade"] == grade).any()]

    def auroc(key: str) -> str:
        return " / ".join(f"{roc_auc_score(rows[rows | clear], found[key][rows | clear]):.2f}" for rows in hidden)

    def accuracy(key: str) -> str:
        labels = range(model.num_classes)
        tables = (confusion_matrix(found["label"][rows], found[key][rows], labels=labels) for rows in graded)
        return " / ".join(percent(balanced(table)) for table in tables)

    named = (found["named"] == found["front"])[~clear & (found["front"] >= 0)]
    for name, ours, baseline in [
        ("Boxes of each grade", " / ".join(str(rows.sum()) for rows in graded), ""),
        ("AUROC of the hidden share, against unoccluded boxes", auroc("share"), auroc("overlap")),
        ("The same, with each box passed alone", auroc("alone"), ""),
        ("Mean hidden share of unoccluded boxes", *(f"{found[key][clear].mean():.3f}" for key in ("share", "overlap"))),
        ("Balanced accuracy", accuracy("predicted"), accuracy("pooled")),
        (
            "`occluded_by` names the one lower box over it, %",
            percent(named.mean()),
            "",
        ),
    ]:
        yield f"Frames, {folder.name}", {"": name, "`explain_boxes`": ours, "Baseline": baseline}
