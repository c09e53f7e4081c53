"""Writes a copy of the labels whose boxes carry their doubts as attributes, for CVAT and FiftyOne."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from keras_compnet._core.types import Config
from keras_compnet.audit.queues import Doubt, Queues
from keras_compnet.audit.review import BoxReview
from keras_compnet.labels import writing
from keras_compnet.labels.annotations import stream
from keras_compnet.labels.classes import allowed_classes
from keras_compnet.labels.formats import cvat, cvat_writing, values, xml_files
from keras_compnet.labels.formats.listed import Addition, Change
from keras_compnet.labels.formats.text_files import read_json
from keras_compnet.labels.frames import decode_placed
from keras_compnet.structures.frames import UNTRACKED, Frame

TASK_LABELS, _CONVERTED = "cvat-labels.json", "annotations.xml"
_NO_DOUBT: Config = {"doubt": "none", "doubt_score": 0.0, "suggestion": ""}
# CVAT has these of its own, and a task does not declare them.
_BUILT_IN = {"occluded", "rotation", "track_id", "keyframe", "outside"}
_NO_CLASS = "object"
Place = tuple[int, int]


def _suggestion(kind: str, doubt: Doubt) -> str:
    if kind == "box":
        return "edges " + " ".join(f"{edge:.0f}" for edge in doubt.change.box or ())
    words = {"class": f"class {doubt.change.label}", "grade": f"grade {doubt.change.grade}", "surplus": "delete"}
    return words.get(kind, "keep this box if it is right, and otherwise delete it")


def _attributes(doubts: Iterable[tuple[str, Doubt]]) -> Config:
    kinds, scores, suggestions = zip(*((kind, one.score, _suggestion(kind, one)) for kind, one in doubts), strict=True)
    return {"doubt": " ".join(kinds), "doubt_score": round(float(max(scores)), 3), "suggestion": "; ".join(suggestions)}


def _in_own_format(review: BoxReview, marks: dict[Place, Config], missing: list[Doubt], folder: Path) -> None:
    annotations, added = review.annotations, []
    classes_of = allowed_classes(annotations)
    for doubt in missing:
        listed = annotations.listed[doubt.frame]
        box = decode_placed(listed, annotations.image_of(listed))[1].stored(doubt.box[None])[0]
        label, attributes = doubt.change.label or "", _attributes([("missing", doubt)])
        if label in classes_of(listed.source):
            # A proposal stays out of its track, so that deleting it is one step.
            added.append(Addition(listed, label, tuple(box.tolist()), attributes=attributes))
    changes = {
        (at, row): Change(attributes=marks.get((at, row), _NO_DOUBT))
        for at, frame in enumerate(annotations.listed)
        for row in range(len(frame.boxes))
    }
    writing.write_copy(annotations, writing.as_stored(annotations, changes), folder, added=added)


def _as_cvat(review: BoxReview, marks: dict[Place, Config], missing: list[Doubt], folder: Path) -> None:
    """CVAT's XML for images, in the pixels of the upright images. It has the boxes, but not their outlines."""
    annotations, root, proposals = review.annotations, Element("annotations"), defaultdict(list)
    for doubt in missing:
        proposals[doubt.frame].append((doubt.change.label, doubt.box, 0, _attributes([("missing", doubt)])))

    def described(number: int, frame: Frame) -> tuple[Path, tuple, list]:
        boxes = []
        for row, box in enumerate(annotations.listed[number].boxes):
            more = ({"track_id": box.track} if box.track != UNTRACKED else {}) | (
                {"ignored": "true"} if box.ignored else {}
            )
            boxes.append((box.label, frame.boxes[row], box.grade, marks.get((number, row), _NO_DOUBT) | more))
        return frame.path.absolute(), frame.image.shape, boxes + proposals[number]

    numbers = sorted({number for number, _ in review.places} | set(proposals))
    frames = [one for _, one in stream(annotations, numbers, described, False) if one]
    home = os.path.commonpath([path.parent for path, _, _ in frames])
    SubElement(root, "version").text = "1.1"
    labels = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
    for name in sorted({box[0] or _NO_CLASS for _, _, boxes in frames for box in boxes}):
        SubElement(SubElement(labels, "label"), "name").text = name
    for number, (path, (height, width, _), boxes) in enumerate(frames):
        facts = {"id": number, "name": path.relative_to(home).as_posix(), "width": width, "height": height}
        image = SubElement(root, "image", {name: str(value) for name, value in facts.items()})
        for label, edges, grade, attributes in boxes:
            box = SubElement(image, "box", label=label or _NO_CLASS, occluded=str(int(grade in (1, 2))), z_order="0")
            box.attrib |= dict(zip(cvat.EDGES, map(values.spelt, edges), strict=True))
            for name, value in attributes.items():
                SubElement(box, "attribute", name=name).text = str(value)
    for name, example in {name: x for _, _, boxes in frames for box in boxes for name, x in box[3].items()}.items():
        cvat_writing.declare(root, name, example)
    folder.mkdir()
    (folder / _CONVERTED).write_bytes(xml_files.encoded(root))


def _needs(folder: Path, is_coco: bool) -> Iterator[tuple[str, Iterable[str]]]:
    """Each class of the copy with names of its attributes. A class may come several times."""
    for file in sorted(folder.rglob("*.[jJ][sS][oO][nN]" if is_coco else "*.[xX][mM][lL]")):
        if is_coco:
            document = read_json(file)
            used = {name for one in document["annotations"] for name in one.get("attributes") or ()}
            yield from ((str(one["name"]), used) for one in document["categories"])
        else:
            root = cvat.load(file)
            used = {one.get("name", "") for one in root.iter("attribute")} - {""}
            names = [*cvat.declared_classes(file), *(one.get("label", "") for one in root.iter())]
            yield from ((name, used) for name in dict.fromkeys(filter(None, names)))


def _task_labels(folder: Path, is_coco: bool) -> list[Config]:
    """The labels of a task that takes the copy whole, as the "Raw" tab of CVAT's label editor reads them."""

    def attribute(name: str) -> Config:
        declared = cvat_writing.declaration(name, _NO_DOUBT.get(name, ""))
        return {**declared, "mutable": True, "values": declared["values"].split("\n")}

    needs = defaultdict[str, set](set)
    for name, attributes in _needs(folder, is_coco):
        needs[name] |= {*attributes} - _BUILT_IN
    return [{"name": name, "type": "any", "attributes": [*map(attribute, sorted(own))]} for name, own in needs.items()]


def write_handover(review: BoxReview, queues: Queues, folder: Path) -> None:
    """COCO and CVAT labels keep their format and all that they hold. The others are converted to CVAT's XML."""
    doubts = defaultdict(list)
    for kind, doubt in ((kind, doubt) for kind, queue in queues.shown.items() for doubt in queue):
        if doubt.row is not None:
            doubts[review.places[doubt.row]].append((kind, doubt))
    write = _in_own_format if review.annotations.format in ("coco", "cvat") else _as_cvat
    write(review, {place: _attributes(own) for place, own in doubts.items()}, queues.shown["missing"], folder)
    labels = _task_labels(folder, review.annotations.format == "coco")
    (folder / TASK_LABELS).write_text(json.dumps(labels, indent=1), "ascii")
