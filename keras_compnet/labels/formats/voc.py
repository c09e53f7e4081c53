"""Pascal VOC XML, a file for each frame. CVAT adds <attributes>."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from keras_compnet.labels.formats import values, xml_files
from keras_compnet.labels.formats.listed import Addition, Change, Layout, ListedBox, ListedFrame
from keras_compnet.labels.formats.xml_files import children, text
from keras_compnet.structures.frames import UNTRACKED

_EDGES = [f"bndbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]


def _load(path: Path) -> tuple[Element, list[Element]]:
    root = xml_files.load(path, "annotation", "Pascal VOC")
    return root, [one for one in root.iter() if xml_files.tag_of(one) == "object"]


def _fields(element: Element, name: str) -> list[Element]:
    attributes = (one for one in children(element, "attributes/attribute") if text(one, "name").lower() == name)
    return children(element, name) + [value for one in attributes for value in children(one, "value")]


def _box(element: Element, place: int, origin: str) -> ListedBox:
    def field(name: str) -> str | None:
        return next((one.text for one in _fields(element, name)), None)

    # Only direct children count, since a <part>, such as a hand, has a name and a box of its own.
    if missing := [tag for tag in ("name", *_EDGES) if not text(element, tag)]:
        raise ValueError(f"{origin}: it lacks {missing}.")
    if len(children(element, "bndbox")) > 1:
        raise ValueError(f"{origin}: it has several <bndbox>. Give each an <object> of its own.")
    if any(
        values.angle(one.text, origin)
        for tag in ("angle", "bndbox/angle", "bndbox/rotation")
        for one in children(element, tag)
    ):
        raise ValueError(f"{origin}: it is turned by an angle of unknown unit. Export the boxes without rotation.")
    angle = values.angle(field("rotation"), origin)
    box = values.enclosing_box(values.corners([text(element, tag) for tag in _EDGES], origin), angle)
    ignored = "ignore" * (values.flag(field("difficult"), "difficult", origin) > 0)
    facts = text(element, "name"), box, values.grade(field("occluded"), origin), ignored, place
    visibility = math.inf if field("hidden_share") else math.nan
    return ListedBox(
        str(place), *facts, track=values.track(field("track_id")), visibility=visibility, derived=bool(angle)
    )


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    root, objects = _load(path)
    boxes = [_box(one, place, f"{path}, object {place + 1}") for place, one in enumerate(objects)]
    size = values.stated_size(text(root, "size/width"), text(root, "size/height"), str(path))
    # <filename> goes stale when files are renamed, so the label file's own name comes first.
    return [ListedFrame(path, (path.stem, text(root, "filename") or path.stem), boxes, size)]


def _blank(root: Element, track: int) -> Element:
    """A new object, with all the elements that VOC's own readers ask for."""
    namespace = root.tag.removesuffix(root.tag.rpartition("}")[2])
    element = xml_files.added(root, f"{namespace}object", len(root))
    fields = {"name": "", "pose": "Unspecified", "truncated": "0", "difficult": "0"}
    for tag, value in (fields | ({"track_id": str(track)} if track != UNTRACKED else {})).items():
        SubElement(element, namespace + tag).text = value
    edges = SubElement(element, f"{namespace}bndbox")
    for route in _EDGES:
        SubElement(edges, namespace + route.partition("/")[2]).text = "0"
    return element


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change], added: Sequence[Addition] = ()) -> bytes:
    root, objects = _load(path)
    finer = any(values.grade(one.text, str(path)) > 1 for element in objects for one in _fields(element, "occluded"))
    changed = [(objects[place], change) for place, change in changes.items()]
    for element, change in changed + [(_blank(root, one.track), one.change) for one in added]:
        new = dict[str, str]()
        if change.grade is not None:
            new["occluded"] = str(change.grade if finer else int(change.grade > 0))
        grade = change.grade if change.corrected else None
        for share in children(element, "hidden_share"):
            if change.outdated or (grade is not None and values.contradicts(share.text, grade, finer)):
                element.remove(share)
        # What people measured stays.
        if change.hidden_share is not None and not any(one.text for one in _fields(element, "hidden_share")):
            new["hidden_share"] = values.spelt(change.hidden_share, 3)
        if change.label is not None:
            new["name"] = change.label
        if change.box is not None:
            # VOC's own readers take whole numbers only.
            whole = all(text(element, tag).lstrip("-").isdecimal() for tag in _EDGES)
            new |= zip(_EDGES, (str(round(x)) if whole else values.spelt(x) for x in change.box), strict=True)
        for name, value in new.items():
            (_fields(element, name) or [xml_files.added(element, name, 1)])[0].text = value
    xml_files.remove(root, {element for element, change in changed if change.deleted})
    return xml_files.encoded(root)
