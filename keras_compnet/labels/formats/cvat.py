"""CVAT's own XML 1.1, for images and for videos. Visibility is an attribute of that name."""

import contextlib
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from keras_compnet.labels.formats import segmentations, values, xml_files
from keras_compnet.labels.formats.listed import Brush, Change, Clip, Layout, ListedBox, ListedFrame, Parts
from keras_compnet.labels.formats.split_names import split_in
from keras_compnet.labels.formats.xml_files import children, tag_of, text

_EDGES = "xtl", "ytl", "xbr", "ybr"
_WITH_AREA = "box", "polygon", "ellipse", "mask"
_VISIBILITY = {"name": "visibility", "mutable": "True", "input_type": "number", "default_value": "1"}


def _load(path: Path) -> Element:
    return xml_files.load(path, "annotations", "CVAT's XML")


class _Shape(NamedTuple):
    parent: Element  # its <image> or <track>
    element: Element

    @property
    def tracked(self) -> bool:
        return tag_of(self.parent) == "track"

    @property
    def owner(self) -> Element:
        """The element that carries the shape's label and group."""
        return self.parent if self.tracked else self.element

    def origin(self, path: Path) -> str:
        return f"{path}, {tag_of(self.parent)} {self.parent.get('id')}, <{self.element.tag}>"


def _shapes(root: Element) -> Iterator[_Shape]:
    for parent in root:
        if tag_of(parent) in ("image", "track"):
            yield from (_Shape(parent, shape) for shape in parent if tag_of(shape))


def _objects(root: Element, path: Path) -> dict[int, list[_Shape]]:
    """Each object's shapes, by the index of its first. Shapes with one frame, label and `group_id` are one object."""
    found: dict[int, list[_Shape]] = {}
    firsts: dict[object, int] = {}
    for place, shape in enumerate(_shapes(root)):
        (parent, element), origin = shape, shape.origin(path)
        if tag_of(element) in _WITH_AREA and values.flag(element.get("outside"), "outside", origin) < 1:
            frame = (parent.get("task_id"), element.get("frame")) if shape.tracked else parent
            group = values.whole_number(shape.owner.get("group_id"))
            key = (frame, shape.owner.get("label"), group) if group else place
            found.setdefault(firsts.setdefault(key, place), []).append(shape)
    return found


def _attribute(shape: Element, name: str) -> Element | None:
    return next((one for one in children(shape, "attribute") if one.get("name", "").lower() == name), None)


def _outline(shape: Element, origin: str) -> tuple[values.Box, Brush | list[float] | None]:
    def numbers(*names: str) -> list[float]:
        return values.numbers([shape.get(name) for name in names], f"its {', '.join(names)}", origin)

    kind, angle = tag_of(shape), values.angle(shape.get("rotation"), origin)
    if kind == "box":
        return values.enclosing_box(values.corners(numbers(*_EDGES), origin), angle), None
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
    return (min(flat[::2]), min(flat[1::2]), max(flat[::2]), max(flat[1::2])), flat


def _text(shape: _Shape, attribute: str) -> str | None:
    return None if (found := _attribute(shape.element, attribute)) is None else found.text


def _grade(shape: _Shape, origin: str) -> int:
    """The higher of CVAT's flag and an attribute `occluded`, since some teams use that and leave the flag at 0."""
    own = values.grade(_text(shape, "occluded"), f"{origin}, attribute `occluded`")
    return max(values.grade(shape.element.get("occluded"), origin), own)


def _box(shapes: Sequence[_Shape], place: int, origin: str) -> ListedBox:
    first = shapes[0]
    if not (label := first.owner.get("label", "").strip()):
        raise ValueError(f"{origin}: it has no label.")
    boxes, outlines = zip(*(_outline(one.element, origin) for one in shapes), strict=True)
    left, top, right, bottom = zip(*boxes, strict=True)
    polygons = segmentations.polygons([one for one in outlines if isinstance(one, list)], origin)
    masks: list = [one for one in outlines if isinstance(one, Brush)] + ([polygons] if polygons else [])
    ignored = "ignore" * (values.flag(_text(first, "ignored"), "ignored", origin) > 0)
    try:
        visibility = float(_text(first, "visibility") or "nan")
    except ValueError:  # The user's own attribute may hold text, such as "good".
        visibility = math.inf
    turned = bool(values.angle(first.element.get("rotation"), origin))
    return ListedBox(
        *(str(place), label, (min(left), min(top), max(right), max(bottom))),
        *(max(_grade(one, origin) for one in shapes), ignored, place),
        segmentation=Parts(masks) if masks else None,
        track=values.track(first.parent.get("id") if first.tracked else _text(first, "track_id")),
        visibility=visibility,
        derived=len(shapes) > 1 or tag_of(first.element) != "box" or turned,
    )


def _clip(task: Element, alone: bool) -> Clip:
    """A task's frame numbering. It has a length only if `alone`, since several tasks' images may share a folder."""
    step = re.search(r"step\s*=\s*([1-9]\d*)", text(task, "frame_filter"))
    first, length = (values.whole_number(text(task, name)) for name in ("start_frame", "size"))
    return Clip(first or 0, int(step[1]) if step else 1, length if alone else None)


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    root = _load(path)
    projects = children(root, "meta/project/tasks/task")
    tasks = {text(one, "id"): one for one in projects}
    only = next(iter(children(root, "meta/task") + children(root, "meta/job") + projects), root)
    frames: dict[object, ListedFrame] = {}

    def frame_of(parent: Element, number: int | None) -> ListedFrame:
        """The listed frame for an <image>, or for frame `number` of a <track>."""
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
                clip=None if number is None else _clip(task, len(tasks) < 2),
            )
        return frames[key]

    for image in children(root, "image"):
        frame_of(image, None)
    for place, shapes in _objects(root, path).items():
        (parent, element), origin = shapes[0], shapes[0].origin(path)
        number = values.count(element.get("frame"), "`frame`", origin) if shapes[0].tracked else None
        frame_of(parent, number).boxes.append(_box(shapes, place, origin))  # type: ignore[attr-defined]
    others = Counter(
        tag for _, shape in _shapes(root) if (tag := tag_of(shape)) not in (*_WITH_AREA, "tag", "attribute")
    )
    if others:
        warnings.warn(f"Left out the shapes of {path} that enclose no object: {dict(others)}.", stacklevel=1)
    return sorted(frames.values(), key=lambda frame: (frame.video, frame.time or 0))


def _declare_visibility(root: Element) -> None:
    """Declares `visibility` for every label, since CVAT imports only the attributes that a label declares."""
    for label in (one for meta in children(root, "meta") for one in meta.iter("label")):
        if "visibility" not in (text(one, "name").lower() for one in children(label, "attributes/attribute")):
            [attributes, *_] = children(label, "attributes") or [SubElement(label, "attributes")]
            declared = SubElement(attributes, "attribute")
            for tag, value in (_VISIBILITY | {"values": "0\n1\n0.001"}).items():
                SubElement(declared, tag).text = value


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


def _change(shape: _Shape, change: Change, spellings: Mapping[int, str]) -> None:
    element, visibility = shape.element, _attribute(shape.element, "visibility")
    if change.grade is not None:
        element.set("occluded", str(int(change.grade > 0)))
        if (own := _attribute(element, "occluded")) is not None:
            own.text = spellings[change.grade]
        if visibility is not None and change.visibility is None and (change.corrected or change.estimated):
            with contextlib.suppress(ValueError):  # The user's own attribute may hold text, such as "good".
                if values.contradicts(1 - float(visibility.text or ""), change.grade, False):
                    element.remove(visibility)
    if change.outdated and (stale := _attribute(element, "visibility")) is not None:
        element.remove(stale)
    if change.visibility is not None:
        if visibility is None:
            visibility = xml_files.added(element, "attribute", len(element), name="visibility")
        visibility.text = values.spelt(change.visibility, 3)
    if change.label is not None:
        shape.owner.set("label", change.label)
    if change.box is not None:
        element.attrib |= dict(zip(_EDGES, map(values.spelt, change.box), strict=True))


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change]) -> bytes:
    root = _load(path)
    objects, spellings = _objects(root, path), _spellings(root)
    tracks = [[one for one in track if tag_of(one) in _WITH_AREA] for track in children(root, "track")]
    beside = {
        one: (track[max(at - 1, 0)], track[min(at + 1, len(track) - 1)])
        for track in tracks
        for at, one in enumerate(track)
    }
    for place, change in changes.items():
        for shape in objects[place]:
            _change(shape, change, spellings)
            # CVAT imports a track's key frames alone. The others get the attributes of the one before, and edges
            # between those of two, so a change would spread unless the neighbours are key frames too.
            if shape.tracked and (change.grade, change.visibility, change.box) != (None, None, None):
                before, after = beside[shape.element]
                for one in (shape.element, after, *[before] * (change.box is not None)):
                    one.set("keyframe", "1")
    if any(change.visibility is not None for change in changes.values()):
        _declare_visibility(root)
    return b'<?xml version="1.0" encoding="utf-8"?>\n' + xml_files.encoded(root)
