"""COCO JSON. Occlusion is the `occluded` attribute that CVAT writes."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from keras_compnet.data.formats import segmentations
from keras_compnet.data.formats.listed import ListedBox, ListedFrame, corners, flag, numbers, read_text, stated_size


def _load(path: Path) -> dict:
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from None
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise ValueError(
            f"{path} is not a COCO annotation file, which has the lists `images`, `annotations` and `categories`. "
            "A detector's bare list of results names no image files; put it under `annotations` in such a file."
        )
    return document


def _entries(document: dict, name: str, required: list[str], path: Path) -> Iterator[tuple[dict, str]]:
    for place, entry in enumerate(document.get(name) or []):
        origin = f"{path}, {name}[{place}]"
        if missing := [key for key in required if not isinstance(entry, dict) or entry.get(key) is None]:
            raise ValueError(f"{origin}: it lacks {missing}.")
        yield entry, origin


def _key(value: object) -> str:
    """Tools write one id as 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _by_id(entries: Iterator[tuple[dict, str]]) -> dict[str, tuple[dict, str]]:
    found: dict[str, tuple[dict, str]] = {}
    for entry, origin in entries:
        if found.setdefault(_key(entry["id"]), (entry, origin))[0] != entry:
            raise ValueError(f"{origin}: an earlier entry has the id {entry['id']!r} too.")
    return found


def _attributes(entry: dict, origin: str) -> dict:
    if not isinstance(attributes := entry.get("attributes") or {}, dict):
        raise ValueError(f"{origin}: `attributes` must be an object. Received: {str(attributes)[:80]}")
    return attributes


def _box(entry: dict, place: int, label: str, origin: str) -> ListedBox:
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError(f"{origin}: `bbox` must be [x, y, width, height]. Received: {str(entry['bbox'])[:80]}")
    x, y, width, height = numbers(entry["bbox"], "`bbox`", origin)
    crowd, ignore = (flag(entry.get(name), name, origin) > 0 for name in ("iscrowd", "ignore"))
    grade = flag(_attributes(entry, origin).get("occluded", entry.get("occluded")), "occluded", origin)
    # `segment_boxes` keeps KITTI's finer grades. Someone may have changed the flag since.
    if grade == 1 and _attributes(entry, origin).get("grade") in (2, 3):
        grade = int(entry["attributes"]["grade"])
    box = corners([x, y, x + width, y + height], origin)
    if angle := math.radians(*numbers([_attributes(entry, origin).get("rotation") or 0], "`rotation`", origin)):
        # CVAT turns a box about its centre.
        cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
        wider, taller = (cosine * width + sine * height - width) / 2, (sine * width + cosine * height - height) / 2
        box = x - wider, y - taller, x + width + wider, y + height + taller
    mask, ignored = segmentations.of_coco(entry.get("segmentation"), origin), "crowd" if crowd else "ignore" * ignore
    return ListedBox(_key(entry.get("id", place)), label, box, grade, ignored, place, mask)


def read(path: Path) -> list[ListedFrame]:
    document = _load(path)
    images = _by_id(_entries(document, "images", ["id", "file_name"], path))
    categories = _by_id(_entries(document, "categories", ["id", "name"], path))
    boxes: dict[str, list[ListedBox]] = {key: [] for key in images}
    entries = _entries(document, "annotations", ["image_id", "category_id", "bbox"], path)
    for place, (entry, origin) in enumerate(entries):
        for field, known, name in (("image_id", images, "images"), ("category_id", categories, "categories")):
            if _key(entry[field]) not in known:
                raise ValueError(f"{origin}: its {field} {entry[field]!r} is not among the {name}.")
        label = str(categories[_key(entry["category_id"])][0]["name"]).strip()
        boxes[_key(entry["image_id"])].append(_box(entry, place, label, origin))
    info = document["info"] if isinstance(document.get("info"), dict) else {}
    visible_only = flag(info.get("visible_only"), "visible_only", f"{path}, info") != 0
    frames = [
        ListedFrame(path, (str(one["file_name"]),), boxes[key], stated_size(one.get("width"), one.get("height"), at))
        for key, (one, at) in images.items()
    ]
    return [frame._replace(visible_only=visible_only) for frame in frames]


def regraded(path: Path, grades: Mapping[int, int]) -> bytes:
    document = _load(path)
    for place, grade in grades.items():
        entry = document["annotations"][place]
        entry["attributes"] = _attributes(entry, str(path)) | {"occluded": grade > 0}
        if entry["attributes"].get("grade") in range(4):
            entry["attributes"]["grade"] = grade
        if "occluded" in entry:
            entry["occluded"] = grade > 0
    # In ASCII, since pycocotools opens a file in the system's own encoding.
    return json.dumps(document).encode()
