"""Describes the suggestions on the page of doubts, and merges several files of decisions on them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_compnet._core.types import Config
from keras_compnet.labels import finding, writing
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.finding import BoxFinder, Found
from keras_compnet.labels.formats import values
from keras_compnet.labels.formats.listed import Change, ListedBox
from keras_compnet.labels.formats.text_files import read_json
from keras_compnet.labels.tracks import clips
from keras_compnet.structures.frames import UNTRACKED

_FIELDS = "label", "grade", "box"


def suggestion(annotations: Annotations, place: tuple[int, int], change: Change) -> Config:
    """A change in the label file's own terms, so that it applies to any copy of the labels, without images."""
    frame = annotations.listed[place[0]]
    box, stored = frame.boxes[place[1]], writing.as_stored(annotations, {place: change})[frame.source]
    new = {name: value for name in _FIELDS if (value := getattr(stored[box.place], name)) is not None}
    return finding.address(annotations.layout, frame, box) | {"new": new}


def _not_decisions(path: Path) -> ValueError:
    return ValueError(f"{path} is not a file of decisions, as the page of doubts saves it.")


class DecisionFile(NamedTuple):
    """One file of decisions. Its `reviewer` is the browser that saved it, or else the path that it was given by.

    Its `digest` is that of the file as it was first given, so that it is still known after its copy has been edited.
    """

    path: Path
    document: Config
    is_new: bool

    @classmethod
    def read(cls, path: Path, is_new: bool) -> "DecisionFile":
        document = read_json(path)
        if not isinstance(document, dict) or not isinstance(document.get("decisions"), list):
            raise _not_decisions(path)
        stated, document = document.pop("digest", None), {"reviewer": str(path.resolve())} | document
        digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
        return cls(path, document | {"digest": digest if is_new else stated or digest}, is_new)


class _Vote(NamedTuple):
    value: object
    accepted: bool | None  # None takes an earlier vote back
    given: DecisionFile

    def __str__(self) -> str:
        return f"{self.given.path} {'accepts' if self.accepted else 'rejects'} {self.value!r}"


def _checked(new: Config, box: ListedBox, origin: str) -> Config:
    if set(new) - set(_FIELDS) or new.get("grade", 0) not in (0, 1, 2) or ("box" in new and box.derived):
        raise ValueError(f"{origin}: this change cannot be made. Received: {str(new)[:80]}")
    readers = {"label": str, "grade": int, "box": lambda edges: values.corners(edges, origin)}
    return {name: readers[name](value) for name, value in new.items()}  # type: ignore[operator]


def _described(where: Config) -> str:
    edges = [round(edge, 3) for edge in where["box"]]
    return f"the {where['label']!r} at {edges} in {where.get('frame', 'a frame')!r} of {where['file']}"


class Tally:
    """The `changes` that the decision files agree on, by label file and place, and `notes` on what was not changed.

    `upheld` are the grades that somebody reviewed and that stay as they were.
    """

    def __init__(self, annotations: Annotations, decision_files: Iterable[DecisionFile]) -> None:
        self.annotations, self.find = annotations, BoxFinder(annotations.layout, annotations.listed)
        tracks: dict[tuple, list[Found]] = defaultdict(list)
        self.tracks: dict[tuple[Path, int], list[Found]] = {}
        self.grades: dict[tuple[Path, int], int] = {}
        for frame, clip in zip(annotations.listed, clips(annotations.listed), strict=True):
            for box in frame.boxes:
                self.grades[frame.source, box.place] = box.grade
                self.tracks[frame.source, box.place] = track = tracks[clip, box.track, box.label]
                track.append((frame, box))
        self.notes: dict[object, str] = {}  # by their subject, so that a track is named once
        self.votes: dict[tuple[Path, int, str], list[_Vote]] = defaultdict(list)
        self.subjects: dict[tuple[Path, int, str], tuple[object, str]] = {}
        # The order in which the files are given must not matter.
        for given in sorted(decision_files, key=lambda one: str(one.document.get("saved", ""))):
            try:
                self._count(given)
            except (KeyError, TypeError, AttributeError):
                raise _not_decisions(given.path) from None
        self.changes: dict[Path, dict[int, Change]] = defaultdict(dict)
        self.upheld: dict[tuple[Path, int], int] = {}
        for key, votes in self.votes.items():
            self._settle(key, votes)

    def _count(self, given: DecisionFile) -> None:
        lost, accepted = [], 0
        for number, one in enumerate(given.document["decisions"]):
            accepted += one["accepted"] is True
            if found := self.find(one):
                origin = f"{given.path}, decisions[{number}]"
                verdict = None if one["accepted"] is None else one["accepted"] is True
                for name, value in _checked(one["new"], found[1], origin).items():
                    if name == "label" and verdict and given.is_new and value not in self.annotations.class_names:
                        raise ValueError(f"{origin}: the labels have no class {value!r}.")
                    self._vote(one, found, name, _Vote(value, verdict, given))
            elif one["accepted"] is True and not ("box" in one["new"] and self.find(one | one["new"])):
                lost.append(one)
        if given.is_new and lost and len(lost) == accepted:
            raise ValueError(
                f"{given.path}: {lost[0]['file']} no longer has that box, {_described(lost[0])}, nor any other that "
                "was accepted. The labels are others, or have changed."
            )
        for one in lost:
            self.notes[_described(one)] = f"Not applied: {_described(one)} has been moved or deleted since."

    def _members(self, found: Found, name: str) -> Sequence[Found]:
        """The boxes that a decision applies to. A class applies to a whole track."""
        frame, box = found
        return self.tracks[frame.source, box.place] if name == "label" and box.track != UNTRACKED else [found]

    def _vote(self, where: Config, found: Found, name: str, vote: _Vote) -> None:
        now, members = getattr(found[1], name), self._members(found, name)
        subject = members[0][0].source, members[0][1].place, name
        if name != "box" and now != where.get(name, now):
            if vote.accepted and now != vote.value:
                self.notes[subject] = f"Not applied: the {name} of {_described(where)} has been edited since."
            return
        for frame, box in members:
            votes = self.votes[key := (frame.source, box.place, name)]
            self.subjects[key] = subject, f"the {name} of {_described(where)}"
            for earlier in [one for one in votes if one.given.document["reviewer"] == vote.given.document["reviewer"]]:
                if earlier.value == vote.value or (earlier.accepted and vote.accepted):
                    votes.remove(earlier)
                    if earlier[:2] != vote[:2] and vote.given.is_new and vote.accepted is not None:
                        self.notes[subject] = f"Conflict on {self.subjects[key][1]}: {earlier}, but the later {vote}."
            if vote.accepted is not None:
                votes.append(vote)

    def _settle(self, key: tuple[Path, int, str], votes: Sequence[_Vote]) -> None:
        (file, place, name), (subject, about) = key, self.subjects[key]
        accepted = {vote.value for vote in votes if vote.accepted}
        if len(accepted) > 1 or any(vote.value in accepted and not vote.accepted for vote in votes):
            self.notes[subject] = (
                f"Conflict on {about}, which stays as it was: {', and '.join(map(str, votes))}. Remove the wrong "
                "decision from its file, and apply again."
            )
        elif name == "label" and not accepted <= set(self.annotations.class_names):
            self.notes[subject] = f"Not applied: {about}, since the labels no longer have a class {accepted.pop()!r}."
        elif accepted:
            change = self.changes[file].get(place, Change(corrected=True))
            self.changes[file][place] = change._replace(**{name: accepted.pop()})  # type: ignore[arg-type]
            return
        if name == "grade" and votes:
            self.upheld[file, place] = self.grades[file, place]
