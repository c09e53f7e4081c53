"""CVAT's own XML 1.1, for images and for videos. Visibility is an attribute of that name."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from keras_compnet.data.formats import segmentations, values, xml_files
from keras_compnet.data.formats.listed import Change, Layout, ListedBox, ListedFrame, Segmentation
from keras_compnet.data.formats.split_names import split_in
from keras_compnet.data.formats.xml_files import children, tag_of, text

_EDGES = "xtl", "ytl", "xbr", "ybr"
_WITH_AREA = "box", "polygon", "ellipse", "mask"
_VISIBILITY = {"name": "visibility", "mutable": "True", "input_type": "number", "default_value": "1"}


def _load(path: Path) -> Element:
    return xml_files.load(path, "annotations", "CVAT's XML")


def _shapes(root: Element) -> Iterator[tuple[Element, Element]]:
    """Each with its <image> or <track>."""
    for parent in root:
        if tag_of(parent) in ("image", "track"):
            yield from ((parent, shape) for shape in parent if tag_of(shape))


def _attribute(shape: Element, name: str) -> Element | None:
    return next((one for one in children(shape, "attribute") if one.get("name", "").lower() == name), None)


def _outline(shape: Element, origin: str) -> tuple[values.Box, Segmentation | None]:
    def numbers(*names: str) -> list[float]:
        return values.numbers([shape.get(name) for name in names], f"its {', '.join(names)}", origin)

    kind, angle = tag_of(shape), values.angle(shape.get("rotation"), origin)
    if kind == "box":
        return values.around_turned(values.corners(numbers(*_EDGES), origin), angle), None
    if kind == "mask":
        left, top, width, height = map(int, numbers("left", "top", "width", "height"))
        brush = segmentations.brush(shape.get("rle", "").split(","), (left, top, width, height), origin)
        return (left, top, left + width, top + height), brush
    if kind == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        steps = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        points = (across * np.cos(steps) + 1j * down * np.sin(steps)) * np.exp(1j * angle) + complex(x, y)
        flat = np.column_stack([points.real, points.imag]).ravel().tolist()
    else:
        pairs = [point.split(",") for point in shape.get("points", "").strip("; ").split(";")]
        if {len(pair) for pair in pairs} != {2}:
            raise ValueError(f"{origin}: its points must be x,y;x,y and so on, with decimal points.")
        flat = values.numbers([value for pair in pairs for value in pair], "its points", origin)
    return (min(flat[::2]), min(flat[1::2]), max(flat[::2]), max(flat[1::2])), segmentations.polygons([flat], origin)


def _box(parent: Element, shape: Element, place: int, origin: str) -> ListedBox:
    def attribute(name: str) -> str | None:
        return None if (found := _attribute(shape, name)) is None else found.text

    tracked = tag_of(parent) == "track"
    if not (label := (parent if tracked else shape).get("label", "").strip()):
        raise ValueError(f"{origin}: it has no label.")
    box, mask = _outline(shape, origin)
    ignored = "ignore" * (values.flag(attribute("ignored"), "ignored", origin) > 0)
    try:
        visibility = float(attribute("visibility") or "nan")
    except ValueError:  # An attribute of the user's own, such as "good".
        visibility = math.inf
    return ListedBox(
        *(str(place), label, box, values.grade(shape.get("occluded"), origin), ignored, place, mask),
        track=values.track(parent.get("id") if tracked else attribute("track_id")),
        visibility=visibility,
        derived=tag_of(shape) != "box" or bool(values.angle(shape.get("rotation"), origin)),
    )


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    root = _load(path)
    projects = children(root, "meta/project/tasks/task")
    tasks = {text(one, "id"): one for one in projects}
    only = next(iter(children(root, "meta/task") + children(root, "meta/job") + projects), root)
    frames: dict[object, ListedFrame] = {}

    def frame_of(parent: Element, number: int | None) -> ListedFrame:
        """An <image>, or a frame of a <track>."""
        task_id, subset = parent.get("task_id", ""), parent.get("subset", "")
        if (key := parent if number is None else (task_id, number)) not in frames:
            task = tasks.get(task_id, only)
            name = parent.get("name", "") if number is None else f"frame_{number:06d}"
            sides = (
                parent.get(side) or text(task, f"original_size/{side}") or text(root, f"meta/original_size/{side}")
                for side in ("width", "height")
            )
            moving = number is not None or text(task, "mode") == "interpolation"
            frames[key] = ListedFrame(
                *(path, (f"{subset}/{name}", name)[not subset :], [], values.stated_size(*sides, str(path))),  # type: ignore[call-arg]
                video=f"{path}, task {task_id}" * moving,
                time=values.whole_number(parent.get("id")) if number is None else number,
                split=split_in(subset),
            )
        return frames[key]

    for image in children(root, "image"):
        frame_of(image, None)
    others = Counter[str]()
    for place, (parent, shape) in enumerate(_shapes(root)):
        origin = f"{path}, {tag_of(parent)} {parent.get('id')}, <{shape.tag}>"
        if tag_of(shape) not in _WITH_AREA:
            others[tag_of(shape)] += tag_of(shape) not in ("tag", "attribute")
        elif values.flag(shape.get("outside"), "outside", origin) < 1:
            number = values.count(shape.get("frame"), "`frame`", origin) if tag_of(parent) == "track" else None
            frame_of(parent, number).boxes.append(_box(parent, shape, place, origin))  # type: ignore[attr-defined]
    if +others:
        warnings.warn(f"Left out the shapes of {path} that enclose no object: {dict(+others)}.", stacklevel=1)
    return sorted(frames.values(), key=lambda frame: (frame.video, frame.time or 0))


def _declare_visibility(root: Element) -> None:
    """CVAT imports only the attributes that a label has."""
    for label in (one for meta in children(root, "meta") for one in meta.iter("label")):
        if "visibility" not in (text(one, "name").lower() for one in children(label, "attributes/attribute")):
            [attributes, *_] = children(label, "attributes") or [SubElement(label, "attributes")]
            declared = SubElement(attributes, "attribute")
            for tag, value in (_VISIBILITY | {"values": "0\n1\n0.001"}).items():
                SubElement(declared, tag).text = value


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change]) -> bytes:
    root = _load(path)
    shapes = list(_shapes(root))
    for place, change in changes.items():
        parent, shape = shapes[place]
        tracked = tag_of(parent) == "track"
        if change.grade is not None:
            shape.set("occluded", str(int(change.grade > 0)))
        if change.visibility is not None:
            if (attribute := _attribute(shape, "visibility")) is None:
                attribute = xml_files.added(shape, "attribute", len(shape), name="visibility")
            attribute.text = values.spelt(change.visibility, 3)
        if change.label is not None:
            (parent if tracked else shape).set("label", change.label)
        if change.box is not None:
            shape.attrib |= dict(zip(_EDGES, map(values.spelt, change.box), strict=True))
        # CVAT imports a track's key frames, and works out the others anew.
        if tracked and change._replace(label=None) != Change():
            shape.set("keyframe", "1")
    if any(change.visibility is not None for change in changes.values()):
        _declare_visibility(root)
    return b'<?xml version="1.0" encoding="utf-8"?>\n' + xml_files.encoded(root)
