"""The doubted boxes of a review as one HTML file, on which each suggestion is accepted or rejected."""

import base64
import hashlib
import io
import itertools
import json
from collections import defaultdict
from importlib import resources

import numpy as np
from PIL import Image, ImageDraw

from keras_compnet._core.types import Config
from keras_compnet.audit import grading
from keras_compnet.audit.decisions import suggestion
from keras_compnet.audit.review import KINDS, BoxReview
from keras_compnet.frames.depth_order import same_object
from keras_compnet.labels.annotations import stream
from keras_compnet.labels.formats.csv_columns import EDGES
from keras_compnet.labels.formats.listed import Change
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import UNTRACKED, Frame

_VIEW_SIZE, _MARGIN, _MIN_VIEW_HEIGHT = (300, 420), 0.6, 64
# Every box has some doubt, and how much depends on the data, so only the worst tenth is shown.
_MIN_BOX_DOUBT, _BOX_QUANTILE = 0.3, 0.9
_LABELLED, _SUGGESTED, _TINT = "#ffd400", "#00e5ff", np.array([255, 0, 200])


def _edges(row: Config, prefix: str = "") -> np.ndarray:
    return np.array([row[prefix + edge] for edge in EDGES])


def _changes(review: BoxReview, at: int, two_grades: bool, min_box_doubt: float) -> dict[str, Change]:
    """What the model would change of a box, by the kind of doubt."""
    row, (frame, place), found = review.rows[at], review.places[at], {}
    if row["class_doubt"]:
        found["class"] = Change(label=row["predicted"])
    if row["grade_doubt"] and (grade := min(row["model_grade"], 1 if two_grades else 2)) != row["grade"]:
        found["grade"] = Change(grade)
    if row.get("box_doubt", 0) >= min_box_doubt and not review.annotations.listed[frame].boxes[place].derived:
        found["box"] = Change(box=tuple(_edges(row, "suggested_").tolist()))
    return found


def queues_of(review: BoxReview, count: int) -> dict[str, list[tuple[int, Change]]]:
    """The rows to show by kind of doubt, worst first and `count` in all. An object appears once, at its worst."""
    two_grades = grading.has_two_grades(review.annotations)
    rows, known = review.rows, set(review.annotations.class_names)
    min_box_doubt = max(_MIN_BOX_DOUBT, float(np.quantile([row.get("box_doubt", 0) for row in rows], _BOX_QUANTILE)))
    doubts = [
        (-rows[at][f"{kind}_doubt"], at, kind, change)
        for at in range(len(rows))
        for kind, change in _changes(review, at, two_grades, min_box_doubt).items()
        if change.label is None or change.label in known
    ]
    queues: dict[str, list] = {kind: [] for kind in KINDS}
    tracks, boxes = set(), defaultdict[int, list](list)
    for _, at, kind, change in sorted(doubts, key=lambda one: one[:3]):
        (number, place), box = review.places[at], _edges(rows[at])
        frame = review.annotations.listed[number]
        track = frame.video, frame.boxes[place].track
        if (track[1] == UNTRACKED or track not in tracks) and not any(same_object(box, x) for x in boxes[number]):
            queues[kind].append((at, change))
            tracks.add(track)
            boxes[number].append(box)
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues.values())))
    shown = {at for at, _ in itertools.islice(in_turn, count)}
    return {kind: [one for one in queue if one[0] in shown] for kind, queue in queues.items()}


def _picture(review: BoxReview, at: int, change: Change, frame: Frame) -> str:
    """A data URL of the box in its surroundings and, beside that, the suggested box or the hidden part."""
    box, outline = _edges(review.rows[at]), review.outlines[at]
    scale = max(*((1 + 2 * _MARGIN) * geometry.sides(box) / _VIEW_SIZE[::-1]), _MIN_VIEW_HEIGHT / _VIEW_SIZE[0])
    scale = min(scale, max(geometry.sides(geometry.hull(box, geometry.bounds(frame.image))) / _VIEW_SIZE[::-1]))
    half, extent = scale * np.array(_VIEW_SIZE[::-1]) / 2, geometry.bounds(frame.image)[2:]
    # Move the view as far into the frame as it can go while it still shows the box.
    centre = np.clip((box[:2] + box[2:]) / 2, np.minimum(half, extent / 2), np.maximum(extent - half, extent / 2))
    window = np.r_[centre - half, centre + half]
    view = geometry.crop(frame.image, window, _VIEW_SIZE)
    tinted = change.grade is not None
    hidden = (
        0.45 * geometry.crop(outline.on_frame(outline.hidden), window, _VIEW_SIZE)[..., None]
        if outline and tinted
        else 0
    )
    gap = np.full((_VIEW_SIZE[0], 8, 3), 255, np.uint8)
    picture = Image.fromarray(np.hstack([view, gap, (view + hidden * (_TINT - view)).astype(np.uint8)]))
    beside = np.array([1, 0, 1, 0]) * (_VIEW_SIZE[1] + gap.shape[1])
    for edges, shift, colour in [(box, 0, _LABELLED)] + [(change.box, beside, _SUGGESTED)] * bool(change.box):
        corners = np.clip((edges - np.tile(window[:2], 2)) / scale, 0, np.tile(_VIEW_SIZE[::-1], 2) - 1)
        ImageDraw.Draw(picture).rectangle((corners + shift).tolist(), outline=colour, width=2)
    picture.save(jpeg := io.BytesIO(), "jpeg", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def _wording(row: Config, change: Change, two_grades: bool) -> Config:
    if change.label is not None:
        return {"labelled": row["label"], "suggested": change.label}
    if change.grade is None:
        return {"labelled": f"{row['label']}, in the yellow box", "suggested": "the blue box"}
    words = "not occluded", "occluded" if two_grades else "partly occluded", "largely occluded"
    return {"labelled": f"{row['label']}, {words[row['grade']]}", "suggested": words[change.grade]}


def review_page(review: BoxReview, count: int) -> str:
    annotations, queues, changes = review.annotations, queues_of(review, count), defaultdict(list)
    for at, change in itertools.chain(*queues.values()):
        changes[review.places[at][0]].append((at, change))

    def pictures(number: int, frame: Frame) -> dict[int, str]:
        return {at: _picture(review, at, change, frame) for at, change in changes[number]}

    drawn = {at: one for _, own in stream(annotations, changes, pictures, False) for at, one in (own or {}).items()}
    two_grades = grading.has_two_grades(annotations)

    def card(kind: str, at: int, change: Change) -> Config:
        row = review.rows[at]
        facts = {"where": f"{row['path']}, box {row['id']}", "doubt": row[f"{kind}_doubt"], "picture": drawn[at]}
        return (
            facts | _wording(row, change, two_grades) | {"decision": suggestion(annotations, review.places[at], change)}
        )

    cards = {kind: [card(kind, *one) for one in queue] for kind, queue in queues.items()}
    content = {"title": f"Doubtful boxes in {annotations.layout.root}", "summary": repr(review), "queues": cards}
    content["key"] = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
    page, script = (
        resources.files(__package__).joinpath(f"review_page.{end}").read_text("utf-8") for end in ("html", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Escape "<", so that text from the labels cannot close the script element that holds it.
    data = json.dumps(content).replace("<", "\\u003c")
    return page.replace("@DIGEST@", digest).replace("@SCRIPT@", script).replace("@DATA@", data)
