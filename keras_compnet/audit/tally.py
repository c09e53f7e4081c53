"""Merges several people's decisions into changes to the labels, and names those that conflict or no longer apply."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_compnet._core.types import Config
from keras_compnet.audit.decisions import DecisionFile, current, not_decisions
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.classes import allowed_classes
from keras_compnet.labels.finding import BoxFinder, Found, edges_key, frame_key
from keras_compnet.labels.formats import values
from keras_compnet.labels.formats.listed import Addition, Change, ListedFrame
from keras_compnet.labels.tracks import clips, unlisted_frames
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import UNTRACKED

_FIELDS, _ADDED = ("label", "grade", "box", "deleted"), "addition"
# A box that overlaps an addition by the first IoU, and has come since, is that object. Two additions need the second.
_SAME_OBJECT_IOU, _SAME_ADDITION_IOU = 0.5, 0.7
Key = tuple[Path, Any, str]  # a label file, a box's place in it or the identity of an addition, and a field


class _Vote(NamedTuple):
    value: Any
    accepted: bool | None  # None takes an earlier vote back
    given: DecisionFile

    def __str__(self) -> str:
        return f"{self.given.path} {'accepts' if self.accepted else 'rejects'} {self.value!r}"


def _checked(new: Config, derived: bool, origin: str) -> Config:
    is_known = set(new) <= set(_FIELDS) and new.get("grade", 0) in (0, 1, 2) and new.get("deleted", True) is True
    if not is_known or ("box" in new and derived):
        raise ValueError(f"{origin}: this change cannot be made. Received: {str(new)[:80]}")
    readers = {"label": str, "grade": int, "deleted": bool, "box": lambda edges: values.corners(edges, origin)}
    return {name: readers[name](value) for name, value in new.items()}  # type: ignore[operator]


def _described(where: Config) -> str:
    own = where["new"] if "added" in where else where
    edges = [round(edge, 3) for edge in own["box"]]
    return f"the {own['label']!r} at {edges} in {where.get('frame', 'a frame')!r} of {where['file']}"


def _iou(first: Sequence[float], second: Sequence[float]) -> float:
    return float(geometry.iou(np.array(first, float), np.array(second, float)))


class Tally:
    """The `changes` and `additions` that the decision files agree on, and `notes` on what was not changed.

    `changes` are by label file and place. `upheld` are the grades that somebody reviewed and that stay as they were.
    """

    def __init__(self, annotations: Annotations, decision_files: Sequence[DecisionFile]) -> None:
        frames = [*annotations.listed, *unlisted_frames(annotations.listed, annotations.format)]
        self.find, self.classes = (
            BoxFinder(annotations.layout, frames),
            allowed_classes(annotations),
        )
        self.clips = dict(zip(map(id, frames), clips(frames), strict=True))
        self.tracks: dict[tuple, list[Found]] = defaultdict(list)
        self.grades: dict[tuple[Path, int], int] = {}
        for frame in annotations.listed:
            for box in frame.boxes:
                self.grades[frame.source, box.place] = box.grade
                self.tracks[self.clips[id(frame)], box.track, box.label].append((frame, box))
        self.notes: dict[object, str] = {}  # by their subject, so that a track is named once
        self.votes: dict[Key, list[_Vote]] = defaultdict(list)
        self.subjects: dict[Key, tuple[object, str]] = {}
        self.proposals: dict[Key, tuple[ListedFrame, int]] = {}  # the frame and the track of each addition
        for given in current(decision_files):
            try:
                self._count(given)
            except (KeyError, TypeError, AttributeError):
                raise not_decisions(given.path) from None
        self.changes: dict[Path, dict[int, Change]] = defaultdict(dict)
        self.upheld: dict[tuple[Path, int], int] = {}
        self.additions: list[Addition] = []
        # Additions come last, since one follows a new class of its track.
        for key in sorted(self.votes, key=lambda key: key[2] == _ADDED):
            self._settle(key, self.votes[key])
        self._number_new_tracks()

    def _count(self, given: DecisionFile) -> None:
        lost, accepted = [], 0
        for number, one in enumerate(given.document["decisions"]):
            accepted += one["accepted"] is True
            verdict = None if one["accepted"] is None else one["accepted"] is True
            count = self._count_addition if "added" in one else self._count_change
            if not count(one, _Vote(None, verdict, given), f"{given.path}, decisions[{number}]") and verdict:
                lost.append(one)
        if given.is_new and lost and len(lost) == accepted:
            raise ValueError(
                f"{given.path}: {lost[0]['file']} no longer has that box, {_described(lost[0])}, nor any other that "
                "was accepted. The labels are others, or have changed."
            )
        for one in lost:
            cause = (
                "is in a frame that the labels no longer have" if "added" in one else "has been moved or deleted since"
            )
            self.notes[_described(one)] = f"Not applied: {_described(one)} {cause}."

    def _check_class(self, new: Config, frame: ListedFrame, vote: _Vote, origin: str) -> None:
        if vote.accepted and vote.given.is_new and "label" in new and not self._has_class(frame.source, new["label"]):
            raise ValueError(f"{origin}: the labels have no class {new['label']!r}.")

    def _has_class(self, file: Path, label: str) -> bool:
        return label in (self.classes(file) or [""])  # A table may have no classes at all.

    def _count_change(self, where: Config, vote: _Vote, origin: str) -> bool:
        """Returns whether the decision found its box, or has been carried out already."""
        if not (found := self.find(where)):
            if "deleted" in where["new"] and (home := self.find.frame(where)):
                is_near = any(_iou(one.box, where["box"]) >= _SAME_OBJECT_IOU for one in home.boxes)
                if is_near and vote.accepted and vote.given.is_new:
                    about = f"the deletion of {_described(where)}"
                    self.notes[about] = f"Not applied: {about}. The box may have been moved, since one lies near there."
                return True
            return "box" in where["new"] and bool(self.find(where | where["new"]))
        (frame, box), new = found, _checked(where["new"], found[1].derived, origin)
        self._check_class(new, frame, vote, origin)
        if "deleted" in new and where.get("twin") and sum(other.box == box.box for other in frame.boxes) < 2:
            return True  # One of two equal boxes has gone already, and the other must stay.
        for name, value in new.items():
            is_track = name == "label" and box.track != UNTRACKED  # A class applies to a whole track.
            members = self.tracks[self.clips[id(frame)], box.track, box.label] if is_track else [found]
            subject = members[0][0].source, members[0][1].place, name
            about = f"the {'deletion' if name == 'deleted' else name} of {_described(where)}"
            checked = "label" if name == "deleted" else name
            if checked != "box" and (now := getattr(box, checked)) != where.get(checked, now):
                if vote.accepted and now != value:
                    self.notes[subject] = f"Not applied: the {checked} of {_described(where)} has been edited since."
                continue
            for own_frame, own in members:
                self._vote((own_frame.source, own.place, name), subject, about, vote._replace(value=value))
        return True

    def _count_addition(self, where: Config, vote: _Vote, origin: str) -> bool:
        if not (frame := self.find.frame(where)):
            return False
        new, about = _checked(where["new"], False, origin), f"the addition of {_described(where)}"
        self._check_class(new, frame, vote, origin)
        key = frame.source, (frame_key(frame), edges_key(where["added"])), _ADDED
        known = set(map(edges_key, where.get("beside", ())))
        since = [one.box for one in frame.boxes if edges_key(one.box) not in known and not one.ignored]
        if any(_iou(box, new["box"]) >= _SAME_OBJECT_IOU for box in since):
            self.notes |= {key: f"Not applied: {about}, since it has a box by now."} if vote.accepted else {}
            return True
        self.proposals[key] = frame, values.track(where.get("track"))
        self._vote(key, key, about, vote._replace(value=(new["label"], new["box"], new.get("grade"))))
        return True

    def _vote(self, key: Key, subject: Hashable, about: str, vote: _Vote) -> None:
        votes, self.subjects[key] = self.votes[key], (subject, about)
        for earlier in [one for one in votes if one.given.reviewer == vote.given.reviewer]:
            if earlier.value == vote.value or (earlier.accepted and vote.accepted) or key[2] == _ADDED:
                votes.remove(earlier)
                if earlier[:2] != vote[:2] and vote.given.is_new and vote.accepted is not None:
                    self.notes[subject] = f"Conflict on {about}: {earlier}, but the later {vote}."
        if vote.accepted is not None:
            votes.append(vote)

    def _against_deletion(self, key: Key, votes: Sequence[_Vote]) -> list[_Vote]:
        """The edits to a box by people who have not deleted it."""
        deleting = {vote.given.reviewer for vote in votes if vote.accepted}
        edits = (vote for name in _FIELDS for vote in self.votes.get((*key[:2], name), ()))
        return [vote for vote in edits if vote.accepted and deleting and vote.given.reviewer not in deleting]

    def _settle(self, key: Key, votes: Sequence[_Vote]) -> None:
        (file, place, name), (subject, about) = key, self.subjects[key]
        accepted = {vote.value for vote in votes if vote.accepted}
        value, others = next(iter(accepted), None), self._against_deletion(key, votes) if name == "deleted" else []
        rejected = {value if name == _ADDED else vote.value for vote in votes if not vote.accepted}
        if len(accepted) > 1 or accepted & rejected or others:
            self.notes[subject] = (
                f"Conflict on {about}, which stays as it was: {', and '.join(map(str, [*votes, *others]))}. Remove the "
                "wrong decision from its file, and apply again."
            )
        elif value is not None:
            label = value[0] if name == _ADDED else value
            if name in ("label", _ADDED) and not self._has_class(file, label):
                self.notes[subject] = f"Not applied: {about}, since the labels no longer have a class {label!r}."
            elif name == _ADDED:
                self._add(Addition(self.proposals[key][0], *value), self.proposals[key][1])
            else:
                self.changes[file][place] = (
                    self.changes[file].get(place, Change(corrected=True))._replace(**{name: value})
                )
                return
        if name == "grade" and votes:
            self.upheld[file, place] = self.grades[file, place]

    def _add(self, new: Addition, track: int) -> None:
        """Two audits may propose one object. A box joins its `track` only if it has that track's class."""
        same = (one for one in self.additions if one.frame is new.frame and one.label == new.label)
        if any(_iou(one.box, new.box) >= _SAME_ADDITION_IOU for one in same):
            return
        members = self.tracks.get((self.clips[id(new.frame)], track, new.label)) if track != UNTRACKED else None
        if members and all(one.track != track for one in new.frame.boxes):
            frame, box = members[0]
            new = new._replace(
                track=track, label=self.changes[frame.source].get(box.place, Change()).label or new.label
            )
        self.additions.append(new)

    def _number_new_tracks(self) -> None:
        """In a video with tracks, a box that joins none gets its own. CVAT's writer numbers its tracks itself."""
        tracked = {clip for clip, track, _ in self.tracks if track != UNTRACKED}
        numbers = itertools.count(max((track for _, track, _ in self.tracks), default=0) + 1)
        for at, one in enumerate(self.additions):
            if one.track == UNTRACKED and self.clips[id(one.frame)] in tracked and not one.frame.clip:
                self.additions[at] = one._replace(track=next(numbers))
