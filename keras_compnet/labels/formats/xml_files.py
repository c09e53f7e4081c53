"""What VOC's and CVAT's XML share. Tags are matched in any letter case and namespace."""

import codecs
from collections.abc import Container
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

# Python writes XML by recursion, so a much deeper file could be read but not copied.
_MAX_DEPTH = 100


def tag_of(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower() if isinstance(element.tag, str) else ""


def load(path: Path, root_tag: str, format_name: str) -> Element:
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True, insert_pis=True))
    try:
        root = ElementTree.fromstring(path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip(), parser)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path} is not well-formed XML: {error}.") from None
    if tag_of(root) != root_tag:
        raise ValueError(f"{path} is not {format_name}: its root is <{root.tag}>, not <{root_tag}>.")
    level = [root]
    for _ in range(_MAX_DEPTH):
        level = [child for one in level for child in one]
    if level:
        raise ValueError(f"{path} is nested too deeply to be {format_name}: more than {_MAX_DEPTH} levels.")
    return root


def children(parent: Element, route: str) -> list[Element]:
    found = [parent]
    for tag in route.split("/"):
        found = [child for one in found for child in one if tag_of(child) == tag]
    return found


def text(parent: Element, route: str) -> str:
    return next(((one.text or "").strip() for one in children(parent, route)), "")


def added(parent: Element, tag: str, place: int, **attributes: str) -> Element:
    element = Element(tag, attributes)
    element.tail = parent.text  # This copies the indentation.
    parent.insert(place, element)
    return element


def remove(root: Element, elements: Container[Element]) -> None:
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child not in elements]


def encoded(root: Element) -> bytes:
    return ElementTree.tostring(root, "utf-8") + b"\n"
