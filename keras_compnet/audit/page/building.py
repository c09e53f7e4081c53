"""Puts a review's doubts, their frames and the scripts into one HTML file."""

import base64
import functools
import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import numpy as np

from keras_compnet._core.types import Config
from keras_compnet.audit import grading
from keras_compnet.audit.page import pictures
from keras_compnet.audit.queues import Doubt, Queues
from keras_compnet.audit.review import BoxReview
from keras_compnet.labels import finding
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.classes import allowed_classes
from keras_compnet.labels.formats.listed import ListedBox
from keras_compnet.labels.frames import Placement, decode_placed
from keras_compnet.saving.outputs import digest_of
from keras_compnet.structures.frames import UNTRACKED

_SCRIPTS = "store.js", "boxes.js", "view.js", "controls.js"
_SHOWN_BY_BROWSERS = ".jpg", ".jpeg", ".png", ".bmp"


def _matrix(placement: Placement) -> list[float]:
    """The affine map from pixels to the label file's coordinates, as JavaScript's `DOMMatrix` takes it."""
    origin, across, down = placement.stored(np.array([[0.0] * 4, [1, 0, 1, 0], [0, 1, 0, 1]]))[:, :2]
    return np.r_[across - origin, down - origin, origin].tolist()


def _link(image: Path, folder: Path) -> str | None:
    if image.suffix.lower() not in _SHOWN_BY_BROWSERS or image.resolve().anchor != folder.resolve().anchor:
        return None
    return "./" + quote(os.fsencode(Path(os.path.relpath(image.resolve(), folder.resolve())).as_posix()))


def _row(box: ListedBox, is_twin: bool) -> list:
    flags = {"ignored": box.ignored, "derived": box.derived, "tracked": box.track != UNTRACKED, "twin": is_twin}
    return [box.place, box.label, box.box, box.grade, box.id, [name for name, is_set in flags.items() if is_set]]


def _frame(review: BoxReview, folder: Path, limit: float, number: int, doubts: Sequence[Doubt]) -> list[Config]:
    """A frame as the page knows it, and then a card for each of its doubts. `limit` is a picture's bytes."""
    annotations, listed = review.annotations, review.annotations.listed[number]
    image, placement = decode_placed(listed, path := annotations.image_of(listed))
    address = {"file": finding.file_name(annotations.layout, listed.source), "frame": listed.names[-1]}
    frame: Config = {"address": address | {"key": finding.frame_key(listed)}, "path": str(path)}
    frame |= {"matrix": _matrix(placement), "original": _link(path, folder)}
    counts = Counter(box.box for box in listed.boxes)
    frame["boxes"] = [_row(box, counts[box.box] > 1) for box in listed.boxes]
    # The whole frame may take its details' room, if that is enough to show it as it is.
    whole = pictures.overview(image, limit * (1 + len(doubts)))
    frame["overview"], cards = whole if whole.scale == 1 else pictures.overview(image, limit), []
    for doubt in doubts:
        change = doubt.change._replace(box=doubt.change.box and placement.stored(np.array([doubt.change.box]))[0])
        new = {"label": change.label, "grade": change.grade, "deleted": change.deleted or None}
        new |= {"box": None if change.box is None else np.round(change.box, 6).tolist()}  # type: ignore[dict-item]
        card = {"doubt": doubt.score, "reason": doubt.reason, "new": {x: new[x] for x in new if new[x] is not None}}
        card |= {"track": doubt.track} if doubt.row is None else {"row": review.places[doubt.row][1]}
        card["detail"] = None if whole.scale == 1 else pictures.detail(image, doubt.box, limit)
        is_grade = doubt.row is not None and change.grade is not None
        cards.append(card | {"tint": pictures.tint(review.outlines[doubt.row or 0]) if is_grade else None})
    return [frame, *cards]


def _grade_names(annotations: Annotations) -> list[str]:
    if not grading.has_two_grades(annotations):
        return ["not occluded", "partly occluded", "largely occluded"]
    # These two formats have room for a grade that their labels do not use yet.
    return ["not occluded", "occluded", *["largely occluded"] * (annotations.format in ("coco", "csv"))]


def _key(review: BoxReview) -> str:
    """It names the labels' content, so decisions outlast another audit of them, and pass to no other labels."""
    return hashlib.sha256(" ".join(sorted(map(digest_of, review.annotations.layout.files))).encode()).hexdigest()[:16]


def _filled(parts: Mapping[str, str]) -> str:
    """The page with each `@NAME@` replaced, in one step, since the labels' own text may hold such a name."""
    pieces = resources.files(__package__).joinpath("index.html").read_text("utf-8").split("@")
    return "".join(parts[piece] if at % 2 else piece for at, piece in enumerate(pieces))


def review_page(review: BoxReview, queues: Queues, folder: Path) -> str:
    """`folder` is where the page will lie, from which it links to the frames' images."""
    annotations, by_frame, urls = review.annotations, defaultdict(list), list[str]()
    for kind, queue in queues.shown.items():
        for place, doubt in enumerate(queue):
            by_frame[doubt.frame].append((kind, place, doubt))

    def with_numbers(entry: Config) -> Config:
        """Pictures stay out of the JSON, so that the browser reads only those that it shows."""
        for name, one in entry.items():
            if isinstance(one, pictures.Picture):
                entry[name] = {"number": len(urls), "window": one.window}
                urls.append(one.url)
        return entry

    limit = pictures.MAX_BYTES / max(len(by_frame) + sum(map(len, by_frame.values())), 1)
    frames, cards = list[Config](), {kind: [Config()] * len(queue) for kind, queue in queues.shown.items()}
    classes_of, class_lists = allowed_classes(annotations), dict[tuple, int]()
    doubts = ([doubt for _, _, doubt in own] for own in by_frame.values())
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        made = pool.map(functools.partial(_frame, review, folder, limit), by_frame, doubts)
        for (number, places), (frame, *own) in zip(by_frame.items(), made, strict=True):
            for (kind, place, _), card in zip(places, own, strict=True):
                cards[kind][place] = with_numbers(card) | {"frame": len(frames)}
            listed = annotations.listed[number]
            classes = class_lists.setdefault(tuple(classes_of(listed.source)), len(class_lists))
            frames.append(with_numbers(frame) | {"classes": classes, "hasGrades": listed.grades > 0})
    content: Config = {
        "title": f"Doubtful boxes in {annotations.layout.root}",
        "summary": repr(review),
        "extent": str(queues),
    }
    content |= {"key": _key(review), "margin": pictures.MARGIN, "smallestView": pictures.SMALLEST_VIEW}
    content["grades"] = _grade_names(annotations)
    script = "".join(resources.files(__package__).joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    data = json.dumps(
        {**content, "classes": list(class_lists), "frames": frames, "queues": cards}, separators=(",", ":")
    )
    return _filled(
        {
            "DIGEST": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            "SCRIPT": script,
            # Escape "<", so that text from the labels cannot close the script element that holds it.
            "DATA": data.replace("<", "\\u003c"),
            "PICTURES": "\n".join(
                f'<script type="text/plain" id="picture{at}">{url}</script>' for at, url in enumerate(urls)
            ),
        }
    )
