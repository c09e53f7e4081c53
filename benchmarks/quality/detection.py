"""The detector beside its baseline, and beside a stock detector on the classes which that knows."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from steps import Row

from keras_compnet import CompNet, data
from keras_compnet.evaluation import detector_baseline, evaluate_detection
from keras_compnet.evaluation.detection import Detect
from keras_compnet.labels.annotations import Annotations
from quality.masks import Given, as_given
from quality.protocol import Protocol, percent
from quality.real import LARGELY_FROM, OCCLUDED_FROM

COLUMNS = "AP", "AP50", "AP75", "Recall, clear", "Partly", "Largely"


def graded(home: Path, file: Path, classes: Sequence[str] | None = None) -> Annotations:
    """The test labels, with a grade from each measured hidden share. Boxes outside `classes` are ignored."""
    document = json.loads((home / "instances.json").read_text("utf-8"))
    names = {one["id"]: one["name"] for one in document["categories"]}
    for one in document["annotations"]:
        share = one.pop("hidden_share", None)
        grade = one.get("grade") if share is None else (share >= OCCLUDED_FROM) + (share >= LARGELY_FROM)
        one["attributes"] = {} if grade is None else {"occluded": grade > 0, "grade": grade}
        one["iscrowd"] = int(one.get("iscrowd") or (classes is not None and names[one["category_id"]] not in classes))
    file.write_text(json.dumps(document))
    return data.read_boxes(file, home / "images")


def replayed(found: dict[str, list], test: Annotations, names: Sequence[str]) -> Detect:
    """A stock detector's saved rows, for frames that come in the order of `test`."""
    frames = iter(test.listed)

    def detect(image: np.ndarray) -> tuple:
        rows = [row for row in found[Path(next(frames).names[0]).name] if row["label"] in names]
        return [x["box"] for x in rows], [names.index(x["label"]) for x in rows], [x["score"] for x in rows]

    return detect


def scores(model: CompNet, baseline: Detect, folder: Path, stock: Sequence[Path]) -> Iterator[Row]:
    def rows(classes: Sequence[str] | None, others: dict) -> Iterator[Row]:
        title = folder.name + (f" ({', '.join(classes)})" if classes else "")
        for row in evaluate_detection(model, test, others, verbose=0).rows:
            name, *values = row.values()
            cells = ("-" if value is None else percent(value) for value in values)
            yield "Detection", {"Data": title, "Detector": name} | dict(zip(COLUMNS, cells, strict=True))

    with tempfile.TemporaryDirectory() as scratch:
        test = graded(folder / "test", Path(scratch, "test.json"))
        yield from rows(None, {"Baseline": baseline})
        for saved in (json.loads(file.read_text("utf-8")) for file in stock):
            if saved["data"] == folder.name:
                test = graded(folder / "test", Path(scratch, "test.json"), saved["classes"])
                test = test.of([one for one in test.listed if Path(one.names[0]).name in saved["frames"]])
                yield from rows(saved["classes"], {saved["model"]: replayed(saved["frames"], test, model.class_names)})


def detection(protocol: Protocol, folder: Path, classes: Sequence[str] | None, stock: Sequence[Path]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        train = as_given(folder / "train", Given("", False, True), Path(scratch, "train.json"))[0]
    options = {"image_size": (protocol.size,) * 2, "visible_only": False, "seed": protocol.seed}
    boxes = data.from_boxes(train, class_names=classes, **options)
    model = protocol.fitted(protocol.model(boxes.class_names, detector=True), boxes.train, cache=True)
    yield from scores(model, detector_baseline(model, boxes, verbose=0), folder, stock)
