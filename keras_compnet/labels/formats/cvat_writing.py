"""Changes, adds and deletes boxes in CVAT's XML.

CVAT imports a track's key frames alone. The others get the attributes of the one before, and edges between those of
two, so a change would spread along the track unless its neighbours are key frames too.
"""

import contextlib
import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from keras_compnet.labels.formats import values, xml_files
from keras_compnet.labels.formats.cvat import EDGES, WITH_AREA, Shape, attribute_of, load, objects_of
from keras_compnet.labels.formats.listed import Addition, Change, Layout
from keras_compnet.labels.formats.xml_files import children, tag_of, text
from keras_compnet.structures.frames import UNTRACKED

_SHARE = {"input_type": "number", "values": "0\n1\n0.001"}


def declaration(name: str, example: object) -> dict[str, str]:
    """How a task declares an attribute: as a share if the `example` is one, and otherwise as text."""
    kind = _SHARE if isinstance(example, float) else {"input_type": "text", "values": ""}
    default = {"visibility": "1"}.get(name, "0" if isinstance(example, float) else "")
    return {"name": name, "mutable": "True", "default_value": default} | kind


def declare(root: Element, name: str, example: object) -> None:
    """Declares an attribute for every label, since readers take only the attributes that a label declares."""
    for label in (one for meta in children(root, "meta") for one in meta.iter("label")):
        if name not in (text(one, "name").lower() for one in children(label, "attributes/attribute")):
            [attributes, *_] = children(label, "attributes") or [SubElement(label, "attributes")]
            declared = SubElement(attributes, "attribute")
            for tag, value in declaration(name, example).items():
                SubElement(declared, tag).text = value


def _set(element: Element, name: str, value: str) -> None:
    if (own := attribute_of(element, name)) is None:
        own = xml_files.added(element, "attribute", len(element), name=name)
    own.text = value


def _spellings(root: Element) -> dict[int, str]:
    """How the file's own attribute `occluded` spells each grade. CVAT imports no other value."""
    found: dict[int, str] = {}
    for one in root.iter("attribute"):
        if (one.get("name") or text(one, "name")).lower() == "occluded":
            for word in text(one, "values").splitlines() if len(one) else [one.text or ""]:
                with contextlib.suppress(ValueError):
                    found.setdefault(values.grade(word, ""), word.strip())
    no, yes = ("no", "yes") if {"no", "yes"} & set(found.values()) else ("false", "true")
    return {0: no, 1: yes, 2: found.get(1, yes)} | found


def _change(shape: Shape, change: Change, spellings: Mapping[int, str]) -> None:
    element, visibility = shape.element, attribute_of(shape.element, "visibility")
    if change.grade is not None:
        element.set("occluded", str(int(change.grade > 0)))
        if (own := attribute_of(element, "occluded")) is not None:
            own.text = spellings[change.grade]
        if visibility is not None and change.visibility is None and (change.corrected or change.estimated):
            with contextlib.suppress(ValueError):  # The user's own attribute may hold text, such as "good".
                if values.contradicts(1 - float(visibility.text or ""), change.grade, False):
                    element.remove(visibility)
    if change.outdated and (stale := attribute_of(element, "visibility")) is not None:
        element.remove(stale)
    if change.visibility is not None:
        _set(element, "visibility", values.spelt(change.visibility, 3))
    for name, value in change.attributes.items():
        _set(element, name, str(value))
    if change.label is not None:
        shape.owner.set("label", change.label)
    if change.box is not None:
        element.attrib |= dict(zip(EDGES, map(values.spelt, change.box), strict=True))


def _frame_of(element: Element) -> int:
    return values.whole_number(element.get("frame")) or 0


def _in_track(root: Element, addition: Addition, path: Path) -> Shape:
    """A blank box in the track of the addition, which is made if it is new."""
    frame, task = addition.frame, addition.frame.video.rpartition(", task ")[2]
    assert frame.clip and frame.time is not None
    tracks = [one for one in children(root, "track") if one.get("task_id", "") == task]
    track = next((one for one in tracks if values.track(one.get("id")) == addition.track != UNTRACKED), None)
    if track is None:
        # A project numbers the tracks of all its tasks together.
        number = max(values.track(one.get("id")) for one in children(root, "track")) + 1
        home = {name: value for name, value in tracks[0].attrib.items() if name in ("task_id", "subset")}
        track = xml_files.added(root, "track", len(root), id=str(number), label="", source="manual", **home)
    elif any(tag_of(one) != "box" for one in track if tag_of(one) in WITH_AREA):
        raise ValueError(f"{path}: track {addition.track} is not one of boxes, so a box cannot be added to it.")
    shapes = {_frame_of(one): one for one in children(track, "box")}
    earlier = [one for time, one in shapes.items() if time < frame.time]
    # A shape that marks the object as absent gives way. The track's own attributes go on from the shape before.
    box = Element("box", frame=str(frame.time), outside="0", occluded="0", keyframe="1", z_order="0")
    box.extend(copy.deepcopy(one) for last in earlier[-1:] for one in last if one.get("name") != "visibility")
    box.attrib |= dict(zip(EDGES, map(values.spelt, addition.box), strict=True))
    shapes[frame.time], after = box, frame.time + frame.clip.step
    last = frame.clip.first + (frame.clip.length - 1) * frame.clip.step if frame.clip.length else after
    if after not in shapes and after <= last:
        shapes[after] = Element("box", box.attrib | {"frame": str(after), "outside": "1"})
    track[:] = [one for one in track if tag_of(one) != "box"] + [shapes[time] for time in sorted(shapes)]
    return Shape(track, box)


def _in_image(images: Iterable[Element], addition: Addition) -> Shape:
    names, time = addition.frame.names, addition.frame.time
    image = next(x for x in images if x.get("name", "") == names[-1] and values.whole_number(x.get("id")) == time)
    box = xml_files.added(image, "box", len(image), label="", source="manual", occluded="0", z_order="0")
    if addition.track != UNTRACKED:
        _set(box, "track_id", str(addition.track))
    return Shape(image, box)


def _delete(root: Element, shapes: Sequence[Shape]) -> None:
    """In a track, a deleted shape stays as the mark that the object is absent, unless no shape comes before it."""
    gone = {one.element for one in shapes if not one.tracked}
    for shape in (one for one in shapes if one.tracked):
        shape.element.set("outside", "1")
    for track in {one.parent for one in shapes if one.tracked}:
        own = [one for one in track if tag_of(one) in WITH_AREA]
        seen = [values.flag(one.get("outside"), "outside", "") < 1 for one in own]
        gone |= set(own[: seen.index(True)]) if any(seen) else {track}
    xml_files.remove(root, gone)


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change], added: Sequence[Addition] = ()) -> bytes:
    root = load(path)
    objects, spellings, images = objects_of(root, path), _spellings(root), children(root, "image")
    changed = [(shape, change) for place, change in changes.items() for shape in objects[place]]
    # Additions come first, or one would undo a new class of its track.
    changed[:0] = [
        (_in_track(root, one, path) if one.frame.clip else _in_image(images, one), one.change) for one in added
    ]
    tracks = [[one for one in track if tag_of(one) in WITH_AREA] for track in children(root, "track")]
    beside = {
        one: (track[max(at - 1, 0)], track[min(at + 1, len(track) - 1)])
        for track in tracks
        for at, one in enumerate(track)
    }
    for shape, change in changed:
        _change(shape, change, spellings)
        moves = change.box is not None or change.deleted
        if shape.tracked and (moves or change.attributes or (change.grade, change.visibility) != (None, None)):
            before, after = beside[shape.element]
            for one in (shape.element, after, *[before] * moves):
                one.set("keyframe", "1")
    _delete(root, [shape for shape, change in changed if change.deleted])
    examples = {name: value for _, change in changed for name, value in change.attributes.items()}
    if any(change.visibility is not None for _, change in changed):
        examples["visibility"] = 1.0
    for name, example in examples.items():
        declare(root, name, example)
    return b'<?xml version="1.0" encoding="utf-8"?>\n' + xml_files.encoded(root)
