"""The suggestions on the page of doubts, and writing the accepted ones into a copy of the labels."""

import json
import os
from collections import defaultdict
from pathlib import Path

from keras_compnet._core.types import AnyPath, Config
from keras_compnet.data import writing
from keras_compnet.data.annotations import Annotations, read_boxes
from keras_compnet.data.formats import values
from keras_compnet.data.formats.listed import Change, ListedBox, ListedFrame
from keras_compnet.data.formats.text_files import read_text
from keras_compnet.structures.frames import UNTRACKED


def _file(annotations: Annotations, frame: ListedFrame) -> str:
    return Path(os.path.relpath(frame.source, annotations.layout.root)).as_posix()


def _given(change: Change) -> Config:
    return {name: value for name, value in change._asdict().items() if value is not None}


def suggestion(annotations: Annotations, place: tuple[int, int], change: Change) -> Config:
    """It names its box by the file and the place there, so it serves any copy of the labels, without images."""
    frame = annotations.listed[place[0]]
    box, stored = frame.boxes[place[1]], writing.as_stored(annotations, {place: change})[frame.source]
    new = _given(stored[box.place])
    return {"file": _file(annotations, frame), "place": box.place, "label": box.label, "box": box.box, "new": new}


def _change(new: Config, box: ListedBox, origin: str) -> Change:
    change = Change(new.get("grade"), label=new.get("label"))
    if set(new) - {"grade", "label", "box"} or change.grade not in (None, 0, 1, 2) or ("box" in new and box.derived):
        raise ValueError(f"{origin}: this change cannot be made. Received: {str(new)[:80]}")
    change = change._replace(grade=None if change.grade is None else int(change.grade))
    return change._replace(box=values.corners(new["box"], origin)) if "box" in new else change


def accepted_edits(annotations: Annotations, path: Path) -> writing.Edits:
    """A new class holds for the whole track."""
    single, boxes, tracks = len(annotations.layout.files) == 1, {}, defaultdict(list)
    for frame in annotations.listed:
        file = "" if single else _file(annotations, frame)
        for box in frame.boxes:
            boxes[file, box.place] = frame, box
            tracks[frame.video, box.track, box.label].append((frame, box))
    edits: dict[Path, dict[int, Change]] = defaultdict(dict)
    try:
        decisions = json.loads(read_text(path))["decisions"]
        for number, one in enumerate(decisions):
            origin, key = f"{path}, decisions[{number}]", ("" if single else one["file"], one["place"])
            if one["accepted"] is not True:
                continue
            if key not in boxes or (boxes[key][1].label, list(boxes[key][1].box)) != (one["label"], one["box"]):
                raise ValueError(
                    f"{origin}: {one['file']} no longer has that box. The labels are others, or have changed."
                )
            (frame, box), change = boxes[key], _change(one["new"], boxes[key][1], origin)
            if change.label is not None and change.label not in annotations.class_names:
                raise ValueError(f"{origin}: the labels have no class {change.label!r}.")
            whole = change.label is not None and box.track != UNTRACKED
            for other, member in tracks[frame.video, box.track, box.label] if whole else [(frame, box)]:
                new = change if member is box else Change(label=change.label)
                old = edits[other.source].get(member.place, Change())
                edits[other.source][member.place] = old._replace(**_given(new))
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a file of decisions, as the page of doubts saves it.") from None
    return edits


def apply_decisions(annotations: AnyPath | Annotations, decisions: AnyPath, out: AnyPath) -> int:
    """Copy the label files with the suggestions that were accepted on the page of doubts.

    Args:
        annotations: From `data.read_boxes`, or a path for it: the labels that were reviewed, or their filled-in copy.
        decisions: The file that the page saved.
        out: As for `data.write_boxes`.

    Returns:
        The number of boxes that were changed.

    >>> with open("decisions.json", "w") as file:
    ...     print('{"decisions": []}', file=file)
    >>> apply_decisions("frames", "decisions.json", "corrected")
    0
    """
    annotations = annotations if isinstance(annotations, Annotations) else read_boxes(annotations, split="all")
    edits = accepted_edits(annotations, Path(decisions).expanduser())
    writing.write_whole_copy(annotations, edits, Path(out).expanduser())
    return sum(map(len, edits.values()))
