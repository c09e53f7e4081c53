"""COCO JSON. Occlusion is the `occluded` attribute that CVAT writes."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from keras_compnet.labels.formats import segmentations, values
from keras_compnet.labels.formats.listed import Addition, Change, Layout, ListedBox, ListedFrame
from keras_compnet.labels.formats.split_names import split_of
from keras_compnet.labels.formats.text_files import read_json
from keras_compnet.labels.formats.values import coco_id
from keras_compnet.structures.frames import UNTRACKED

_SUPERVISION_SUPERCATEGORY = "common-objects"  # supervision gives this to every class.
_MEASURES = "segmentation", "amodal_segmentation", "hidden_share"


def _load(path: Path) -> dict:
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise ValueError(
            f"{path} is not a COCO annotation file, which has the lists `images`, `annotations` and `categories`. "
            "A detector's bare list of results names no image files; give it to `predict` as --predictions."
        )
    if odd := [key for key in document if key != "annotations" and key.lower().rstrip("s") == "annotation"]:
        raise ValueError(f"{path} has `{odd[0]}`, where COCO has `annotations`. Rename it.")
    return document


def _entries(document: dict, name: str, required: list[str], path: Path) -> Iterator[tuple[dict, str]]:
    for place, entry in enumerate(document.get(name) or []):
        origin = f"{path}, {name}[{place}]"
        if missing := [key for key in required if not isinstance(entry, dict) or entry.get(key) is None]:
            raise ValueError(f"{origin}: it lacks {missing}.")
        yield entry, origin


def _by_id(entries: Iterator[tuple[dict, str]]) -> dict[str, tuple[dict, str]]:
    found: dict[str, tuple[dict, str]] = {}
    for entry, origin in entries:
        if found.setdefault(coco_id(entry["id"]), (entry, origin))[0] != entry:
            raise ValueError(f"{origin}: an earlier entry has the id {entry['id']!r} too.")
    return found


def _attributes(entry: dict, origin: str) -> dict:
    if not isinstance(attributes := entry.get("attributes") or {}, dict):
        raise ValueError(f"{origin}: `attributes` must be an object. Received: {str(attributes)[:80]}")
    return attributes


def _is_crowd(entry: dict, category: dict, origin: str) -> bool:
    """Whether it is a crowd. CVAT, known by its `occluded`, and supervision set `iscrowd` on any run-length mask."""
    attributes = {key.lower(): value for key, value in _attributes(entry, origin).items()}
    by_tool = "occluded" in attributes or category.get("supercategory") == _SUPERVISION_SUPERCATEGORY
    is_tool_mask = isinstance(entry.get("segmentation"), dict) and by_tool
    said = attributes.get("is_crowd", attributes.get("iscrowd")) if is_tool_mask else entry.get("iscrowd")
    return values.flag(said, "iscrowd", origin) > 0


def _box(entry: dict, place: int, category: dict, origin: str) -> ListedBox:
    edges = values.coco_box(entry, origin)
    attributes = {key.lower(): value for key, value in _attributes(entry, origin).items()}
    fields = {key.lower(): value for key, value in entry.items()} | attributes
    grade = values.grade(fields.get("occluded"), origin)
    # Our own copies keep the finer grade beside the flag. Someone may have changed the flag since.
    if grade == 1 and attributes.get("grade") in (2, 3):
        grade = int(attributes["grade"])
    angle = values.angle(fields.get("rotation"), origin)
    box = values.enclosing_box(edges, angle)
    ignore = values.flag(entry.get("ignore"), "ignore", origin) > 0
    ignored = "crowd" if _is_crowd(entry, category, origin) else "ignore" * ignore
    label = str(category["name"]).strip()
    facts = label, box, grade, ignored, place, segmentations.of_coco(entry.get("segmentation"), origin)
    track = values.track(fields.get("track_id"))
    visibility = math.nan if entry.get("hidden_share") is None else math.inf
    listed = ListedBox(coco_id(entry.get("id", place)), *facts, track=track, visibility=visibility, derived=bool(angle))
    score = fields.get("score")
    return listed._replace(score=score) if isinstance(score, float | int) and math.isfinite(score) else listed


def _check_not_corners(frames: Sequence[ListedFrame], path: Path) -> None:
    """Refuses boxes given as corners, whose "width" and "height" exceed their x and y and often overrun the image."""
    boxes = [(one.box, frame.size) for frame in frames if frame.size for one in frame.boxes]
    as_corners = all(2 * b[at] < b[at + 2] <= b[at] + size[at] + 1 for b, size in boxes for at in (0, 1))
    beyond = sum(box[2] > size[0] + 1 or box[3] > size[1] + 1 for box, size in boxes)
    if as_corners and beyond >= max(2, len(boxes) / 3):
        raise ValueError(f"{path}: `bbox` must be [x, y, width, height], but these fit their images only as corners.")


def _splits(stated: Sequence[object]) -> dict[object, str]:
    """The split for each value of the images' `split`. It is empty unless every value is a known name or blank."""
    known = all(isinstance(one, str) and (not one or split_of(one)) for one in stated)
    return {one: split_of(str(one)) for one in set(stated)} if known else {}


def read(path: Path, layout: Layout) -> list[ListedFrame]:
    document = _load(path)
    images = _by_id(_entries(document, "images", ["id", "file_name"], path))
    categories = _by_id(_entries(document, "categories", ["id", "name"], path))
    boxes: dict[str, list[ListedBox]] = {key: [] for key in images}
    entries = _entries(document, "annotations", ["image_id", "category_id", "bbox"], path)
    for place, (entry, origin) in enumerate(entries):
        for field, known, name in (("image_id", images, "images"), ("category_id", categories, "categories")):
            if coco_id(entry[field]) not in known:
                raise ValueError(f"{origin}: its {field} {entry[field]!r} is not among the {name}.")
        boxes[coco_id(entry["image_id"])].append(
            _box(entry, place, categories[coco_id(entry["category_id"])][0], origin)
        )
    info = document["info"] if isinstance(document.get("info"), dict) else {}
    visible_only = values.flag(info.get("visible_only"), "visible_only", f"{path}, info") != 0
    splits = _splits([one.get("split") for one, _ in images.values()])
    frames = [
        ListedFrame(
            *(path, (str(one["file_name"]),), boxes[key], values.stated_size(one.get("width"), one.get("height"), at)),
            visible_only=visible_only,
            video="" if one.get("video_id") is None else f"{path}, video {coco_id(one['video_id'])}",
            time=values.whole_number(one.get("frame_id")),
            split=splits[one["split"]] if splits else "",
            upright=info.get("contributor") == "Label Studio",
            image_id=key,
        )
        for key, (one, at) in images.items()
    ]
    _check_not_corners(frames, path)
    return frames


def _set_grade(entry: dict, change: Change, origin: str) -> None:
    attributes = entry["attributes"] = _attributes(entry, origin)
    for fields in (attributes, entry):
        name = next((key for key in fields if key.lower() == "occluded"), "occluded")  # Users choose the letter case.
        if fields is attributes or name in fields:
            finer = values.grade(fields.get(name), origin) > 1
            fields[name] = change.grade if finer else bool(change.grade)
    is_finer = change.estimated or (change.corrected and change.grade == 2)
    if attributes.get("grade") in range(4) or (is_finer and "grade" not in attributes):
        attributes["grade"] = change.grade


def _set_box(entry: dict, box: values.Box, origin: str) -> None:
    left, top, right, bottom = (round(value, 2) for value in box)
    entry["bbox"] = [left, top, round(right - left, 2), round(bottom - top, 2)]
    # An outline that people drew stays, and so does its area.
    if segmentations.of_coco(entry.get("segmentation"), origin) is None:
        if entry.get("segmentation"):
            entry["segmentation"] = [[left, top, right, top, right, bottom, left, bottom]]
        if "area" in entry:
            entry["area"] = round((right - left) * (bottom - top), 2)


def _change(entry: dict, change: Change, categories: Mapping[str, dict], origin: str) -> None:
    marked = entry.get("model_labelled") or []
    estimates, crowd = set(marked), _is_crowd(entry, categories[coco_id(entry["category_id"])], origin)
    if change.grade is not None or change.box is not None:
        # These values were estimated for another grade or another box.
        for key in estimates.intersection(_MEASURES):
            entry.pop(key, None)
        estimates -= {*_MEASURES, *["grade"] * (change.grade is not None)}
    if change.grade is not None:
        _set_grade(entry, change, origin)
        if change.corrected and values.contradicts(
            entry.get("hidden_share"), change.grade, "grade" in entry["attributes"]
        ):
            del entry["hidden_share"]
        if crowd and isinstance(entry.get("segmentation"), dict):
            entry["attributes"]["is_crowd"] = True  # Otherwise it would be read as one of CVAT's masks.
        estimates |= {"grade"} if change.estimated else set()
    if change.label is not None:
        named = [one["id"] for one in categories.values() if str(one["name"]).strip() == change.label]
        if not named:
            raise ValueError(f"{origin} has no category {change.label!r}.")
        entry["category_id"] = named[0]
    if change.box is not None:
        _set_box(entry, change.box, origin)
    # What people drew or measured stays.
    share = None if change.hidden_share is None else round(change.hidden_share, 3)
    for key, value in zip(_MEASURES, (change.visible_mask, change.amodal_mask, share), strict=True):
        if value is not None and entry.get(key) in (None, [], {}, ""):
            entry[key] = value
            estimates.add(key)
    if change.attributes:
        entry["attributes"] = _attributes(entry, origin) | dict(change.attributes)
    if estimates:
        entry["model_labelled"] = sorted(estimates)
    elif marked:
        del entry["model_labelled"]


def declared_classes(path: Path) -> dict[str, str]:
    """The classes by their ids."""
    return {coco_id(one["id"]): str(one["name"]).strip() for one in _load(path).get("categories") or []}


def _blanks(document: dict, added: Sequence[Addition]) -> Iterator[dict]:
    entries, images = document.get("annotations") or [], {coco_id(one["id"]): one["id"] for one in document["images"]}
    ids = itertools.count(max((values.whole_number(one.get("id")) or 0 for one in entries), default=0) + 1)
    usual: dict = {"segmentation": []} if any("segmentation" in one for one in entries) else {}
    tracks_on_top = any("track_id" in one for one in entries)
    for one in added:
        entry = {
            "id": next(ids),
            "image_id": images[one.frame.image_id],
            "category_id": document["categories"][0]["id"],
        }
        track = {"track_id": one.track} if one.track != UNTRACKED else {}
        yield (
            entry | {"area": 0, "iscrowd": 0} | usual | (track if tracks_on_top or not track else {"attributes": track})
        )


def rewritten(path: Path, layout: Layout, changes: Mapping[int, Change], added: Sequence[Addition] = ()) -> bytes:
    document = _load(path)
    categories = {coco_id(one["id"]): one for one in document.get("categories") or []}
    entries = [*(document.get("annotations") or []), *_blanks(document, added)]
    changes = {**changes, **{place: one.change for place, one in enumerate(added, len(entries) - len(added))}}
    for place, change in changes.items():
        _change(entries[place], change, categories, str(path))
    document["annotations"] = [one for place, one in enumerate(entries) if not changes.get(place, Change()).deleted]
    # The file is ASCII, since pycocotools opens it in the system's own encoding.
    return json.dumps(document).encode()
