"""Pascal VOC XML, a file for each frame."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from keras_compnet.data.formats.listed import ListedBox, ListedFrame, corners, flag, stated_size


def _load(path: Path) -> ElementTree.Element:
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True, insert_pis=True))
    try:
        root = ElementTree.fromstring(path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip(), parser)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path} is not well-formed XML: {error}.") from None
    if root.tag != "annotation":
        raise ValueError(f"{path} is not Pascal VOC: its root is <{root.tag}>, not <annotation>. Export it as VOC.")
    return root


def _text(parent: ElementTree.Element, tag: str) -> str:
    return (parent.findtext(tag) or "").strip()


def _box(element: ElementTree.Element, place: int, origin: str) -> ListedBox:
    # Direct children alone: a <part>, such as a hand, has a name and a box of its own.
    tags = ["name", *(f"bndbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax"))]
    if missing := [tag for tag in tags if not _text(element, tag)]:
        raise ValueError(f"{origin}: it lacks {missing}.")
    label, *edges = (_text(element, tag) for tag in tags)
    grade, difficult = (flag(_text(element, tag), tag, origin) for tag in ("occluded", "difficult"))
    return ListedBox(str(place), label, corners(edges, origin), grade, "ignore" * (difficult > 0), place)


def read(path: Path) -> list[ListedFrame]:
    root = _load(path)
    boxes = [_box(one, place, f"{path}, object {place + 1}") for place, one in enumerate(root.findall("object"))]
    size = stated_size(_text(root, "size/width"), _text(root, "size/height"), str(path))
    # <filename> goes stale when files are renamed, so the label file's own name comes first.
    return [ListedFrame(path, (path.stem, _text(root, "filename") or path.stem), boxes, size)]


def regraded(path: Path, grades: Mapping[int, int]) -> bytes:
    root = _load(path)
    objects = root.findall("object")
    for place, grade in grades.items():
        if (field := objects[place].find("occluded")) is None:
            field = ElementTree.Element("occluded")
            field.tail = objects[place].text  # the indentation
            objects[place].insert(1, field)
        field.text = str(int(grade > 0))
    return ElementTree.tostring(root, "utf-8") + b"\n"
