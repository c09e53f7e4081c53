"""Writes an audit's folder, and merges people's decisions with what the audit filled in."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from keras_compnet._core.types import Config
from keras_compnet._inputs.listing import is_clutter
from keras_compnet.audit.corrections import write_corrected
from keras_compnet.labels import finding, writing
from keras_compnet.labels.annotations import Annotations
from keras_compnet.labels.formats.layouts import FORMATS
from keras_compnet.labels.formats.listed import Change, ListedBox, ListedFrame
from keras_compnet.labels.formats.text_files import read_json
from keras_compnet.labels.tracks import in_videos
from keras_compnet.saving.outputs import RECORDS, Output, claiming, digest_of

LABELS, CORRECTED, HANDOVER = "labels", "corrected", "doubts"
OTHERS = TABLE, PAGE, MISSING, RECALL = "boxes.csv", "review.html", "missing.csv", "recall.html"
# This file records each label file's digest at the time of the audit, and what was filled into its boxes.
_FILLED = f"{RECORDS}/filled.json"
_Edits = defaultdict[Path, dict[int, Change]]


class AuditFolder:
    def __init__(self, annotations: Annotations, path: Path, output: Output) -> None:
        self.annotations, self.layout, self.path, self.output = annotations, annotations.layout, path, output
        # Take the digests now, since the labels may be edited while the audit runs.
        self.digests = {file: digest_of(file) for file in self.layout.files}

    def _filled(self) -> dict[str, Config]:
        path = self.path / _FILLED
        if not self.output.may_write(path):
            raise ValueError(f"{path} is damaged. Delete it, and run the audit again.")
        return read_json(path) if path.exists() else {}

    def _remove_orphans(self, name: str) -> None:
        """Deletes the copies of label files that the data set no longer has."""
        for copy in self.output.under(self.path / name):
            if not (self.layout.root / copy.relative_to(self.path / name)).exists() and self.output.is_own(copy):
                copy.unlink()

    def _other_frames(self, filled: Mapping[str, Config]) -> list[ListedFrame]:
        """The frames that this audit leaves out, from label files in which an earlier audit filled in some of them."""
        audited, found = {(frame.source, frame.names[-1]) for frame in self.annotations.listed}, []
        for file in self.layout.files:
            earlier = filled.get(finding.file_name(self.layout, file), {}).get("boxes", [])
            if any((file, one["frame"]) not in audited for one in earlier):
                frames = FORMATS[self.layout.format].read(file, self.layout)
                found += [frame for frame in frames if (file, frame.names[-1]) not in audited]
        return found

    def _located(self, fills: Iterable[Config], frames: Iterable[ListedFrame]) -> tuple[_Edits, int]:
        """What was filled into the boxes that are still as they were, and the number of the others."""
        find, edits, missing = finding.BoxFinder(self.layout, frames), _Edits(dict), 0
        for one in fills:
            if (found := find(one)) is None or _state(found[1]) != one["state"]:
                missing += 1
            else:
                edits[found[0].source][found[1].place] = Change(**one["change"])
        return edits, missing

    def write(
        self, edits: writing.Edits, texts: Mapping[str, str], hand_over: Callable[[Path], None] | None = None
    ) -> None:
        """Writes the copy of the labels with `edits`, the `texts` by file name, and the folder that `hand_over` fills.

        All are written, or none. What an earlier audit wrote and this one does not would be out of date, and goes.
        """
        if changed := [file for file, digest in self.digests.items() if digest_of(file) != digest]:
            raise ValueError(f"{changed[0]} was changed while the audit ran. Run it again.")
        own: dict[Path, Config] = {file: {"digest": digest, "boxes": []} for file, digest in self.digests.items()}
        # Keep what an audit of another split filled in, both in other files and in these.
        filled = {name: one for name, one in self._filled().items() if (self.layout.root / name).exists()}
        others, edits = self._other_frames(filled), {file: dict(changes) for file, changes in edits.items()}
        for file, changes in self._located(_fills(filled), others)[0].items():
            edits[file] = changes | edits.get(file, {})
        for frame in (*self.annotations.listed, *others):
            for box in frame.boxes:
                if change := edits.get(frame.source, {}).get(box.place):
                    where = finding.address(self.layout, frame, box) | {"state": _state(box)}
                    own[frame.source]["boxes"].append(where | {"change": change._asdict()})
        filled |= {finding.file_name(self.layout, file): one for file, one in own.items()}
        with self.output.replacing(self.path) as partial:
            writing.write_copy(self.annotations, edits, partial / LABELS)
            (partial / RECORDS).mkdir()
            for name, text in {**texts, _FILLED: json.dumps(filled)}.items():
                (partial / name).write_text(text, "utf-8", "backslashreplace")
            if hand_over:
                hand_over(partial / HANDOVER)
            earlier = [*self.output.under(self.path / HANDOVER), *(self.path / name for name in OTHERS)]
            outdated = [file for file in earlier if not (partial / file.relative_to(self.path)).exists()]
        for file in filter(self.output.is_own, outdated):
            file.unlink()
        self._remove_orphans(LABELS)

    def _edited_copies(self, filled: Mapping[str, Config]) -> dict[Path, Path]:
        """For each label file whose copy the user has edited, that copy."""
        found, is_file = {}, finding.BoxFinder(self.layout, ()).is_file
        for file in self.layout.companions:
            copy = self.path / LABELS / finding.file_name(self.layout, file)
            if filled and not self.output.may_write(copy) and digest_of(copy) != digest_of(file):
                raise ValueError(f"{copy} has been edited since the audit. Make the same edit to {file}.")
        for name, one in filled.items():
            if not self.output.may_write(copy := self.path / LABELS / name):
                files = [file for file in self.layout.files if is_file(name, file)]
                for file in [file for file in files if finding.file_name(self.layout, file) == name] or files:
                    if self.digests[file] != one["digest"] and self.digests[file] != digest_of(copy):
                        raise ValueError(
                            f"Both {file} and its copy {copy} have been edited since the audit. Put all your edits "
                            "into the first, and remove the second."
                        )
                    found[file] = copy
        return found

    def _with_boxes_of(self, copies: Mapping[Path, Path], fills: Sequence[Config]) -> tuple[Annotations, _Edits]:
        """The labels, and what the `copies` still hold of the `fills`.

        A grade that is still the audit's counts as the one before it, since it is no edit of the user's.
        """
        edited = [
            frame._replace(source=file)
            for file, copy in copies.items()
            for frame in FORMATS[self.layout.format].read(copy, writing.layout_for(self.layout, file, copy))
        ]
        find, before, held = finding.BoxFinder(self.layout, edited), {}, _Edits(dict)
        for one in fills:
            grade = one["grade"] if one["change"]["grade"] is None else one["change"]["grade"]
            if (found := find(one)) and found[1].grade in (grade, min(grade, 1)):
                held[found[0].source][found[1].place] = Change(**one["change"])
                if one["change"]["grade"] is not None:
                    before[found[0].source, found[1].place] = one["grade"]
        listed = [frame for frame in self.annotations.listed if frame.source not in copies]
        for frame in edited:
            boxes = [box._replace(grade=before.get((frame.source, box.place), box.grade)) for box in frame.boxes]
            listed.append(frame._replace(boxes=boxes))
        return self.annotations.of(in_videos(listed)), held

    def apply(self, decisions: Sequence[Path]) -> tuple[int, list[str]]:
        """Writes the corrected copy. It returns what `write_corrected` does."""
        if not (filled := self._filled()) and (self.path / TABLE).exists() and (self.path / LABELS).is_dir():
            raise ValueError(
                f"{self.path} has no record of what its audit filled in. Pass {self.path / LABELS} as the labels, and "
                "another --out."
            )
        copies, fills = self._edited_copies(filled), _fills(filled)
        annotations, held = self._with_boxes_of(copies, fills)
        edits, missing = self._located(fills, self.annotations.listed)
        edits |= {file: held[file] for file in copies}
        count, notes = write_corrected(annotations, decisions, self.path / CORRECTED, self.output, edits, copies)
        self._remove_orphans(CORRECTED)
        edited = f"{missing} box(es) have been edited or deleted since the audit, and stay as you left them."
        return count, notes + [edited] * bool(missing)


def _fills(filled: Mapping[str, Config]) -> list[Config]:
    return [box for file in filled.values() for box in file["boxes"]]


def _state(box: ListedBox) -> str:
    """The occlusion fields of a box that a user may edit, as text."""
    return f"{box.grade} {box.visibility}"


@contextlib.contextmanager
def opened(annotations: Annotations, path: Path, copy: str, others: Iterable[str] = ()) -> Iterator[AuditFolder]:
    """The audit's folder. It raises unless the folder `copy` and the files `others` can be written without loss."""
    if path.is_file():
        raise ValueError(f"`out` and --out must name a folder. Received: {path}")
    writing.check_apart(annotations, path)
    places = [*writing.copies_of(annotations, path / copy).values(), *(path / name for name in others)]
    with claiming(path, places, annotations.layout.files, is_folder=True) as output:
        if not output.under(path / copy):
            # Another data set's labels need not have the same names, but the copy must not be mixed into them.
            output.check(file for file in (path / copy).rglob("*") if file.is_file() and not is_clutter(file))
        if copy == LABELS:
            output.check(file for file in (path / HANDOVER).rglob("*") if file.is_file() and not is_clutter(file))
        yield AuditFolder(annotations, path, output)
