"""CVAT's own XML 1.1, for images and for videos. Visibility is an attribute of that name."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from keras_compnet.labels.formats import segmentations, values, xml_files
from keras_compnet.labels.formats.listed import Brush, Clip, Layout, ListedBox, ListedFrame, Parts
from keras_compnet.labels.formats.split_names import split_in
from keras_compnet.labels.formats.xml_files import children, tag_of, text

EDGES = "xtl", "ytl", "xbr", "ybr"
WITH_AREA = "box", "polygon", "ellipse", "mask"


def load(path: Path) -> Element:
    return xml_files.load(path, "annotations", "CVAT's XML")


class Shape(NamedTuple):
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


def _shapes(root: Element) -> Iterator[Shape]:
    for parent in root:
        if tag_of(parent) in ("image", "track"):
            yield from (Shape(parent, shape) for shape in parent if tag_of(shape))


def objects_of(root: Element, path: Path) -> dict[int, list[Shape]]:
    """Each object's shapes, by the index of its first. Shapes with one frame, label and `group_id` are one object."""
    found: dict[int, list[Shape]] = {}
    firsts: dict[object, int] = {}
    for place, shape in enumerate(_shapes(root)):
        (parent, element), origin = shape, shape.origin(path)
        if tag_of(element) in WITH_AREA and values.flag(element.get("outside"), "outside", origin) < 1:
            frame = (parent.get("task_id"), element.get("frame")) if shape.tracked else parent
            group = values.whole_number(shape.owner.get("group_id"))
            key = (frame, shape.owner.get("label"), group) if group else place
            found.setdefault(firsts.setdefault(key, place), []).append(shape)
    return found


def attribute_of(shape: Element, name: str) -> Element | None:
    return next((one for one in children(shape, "attribute") if one.get("name", "").lower() == name), None)


def _outline(shape: Element, origin: str) -> tuple[values.Box, Brush | list[float] | None]:
    def numbers(*names: str) -> list[float]:
        return values.numbers([shape.get(name) for name in names], f"its {', '.join(names)}", origin)

    kind, angle = tag_of(shape), values.angle(shape.get("rotation"), origin)
    if kind == "box":
        return values.enclosing_box(values.corners(numbers(*EDGES), origin), angle), None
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


def _text(shape: Shape, attribute: str) -> str | None:
    return None if (found := attribute_of(shape.element, attribute)) is None else found.text


def _grade(shape: Shape, origin: str) -> int:
    """The higher of CVAT's flag and an attribute `occluded`, since some teams use that and leave the flag at 0."""
    own = values.grade(_text(shape, "occluded"), f"{origin}, attribute `occluded`")
    return max(values.grade(shape.element.get("occluded"), origin), own)


def _box(shapes: Sequence[Shape], place: int, origin: str) -> ListedBox:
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
    root = load(path)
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
    for place, shapes in objects_of(root, path).items():
        (parent, element), origin = shapes[0], shapes[0].origin(path)
        number = values.count(element.get("frame"), "`frame`", origin) if shapes[0].tracked else None
        frame_of(parent, number).boxes.append(_box(shapes, place, origin))  # type: ignore[attr-defined]
    others = Counter(
        tag for _, shape in _shapes(root) if (tag := tag_of(shape)) not in (*WITH_AREA, "tag", "attribute")
    )
    if others:
        warnings.warn(f"Left out the shapes of {path} that enclose no object: {dict(others)}.", stacklevel=1)
    return sorted(frames.values(), key=lambda frame: (frame.video, frame.time or 0))


def declared_classes(path: Path) -> list[str]:
    labels = (label for meta in children(load(path), "meta") for label in meta.iter("label"))
    return [text(one, "name") for one in labels if text(one, "type") in ("", "any", "rectangle", "bbox")]
