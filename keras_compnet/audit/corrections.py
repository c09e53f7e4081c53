"""Writes the corrected copy: the current labels, with what an audit filled in and every decision so far."""

import itertools
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.image_files import as_list
from keras_compnet.audit.decisions import DecisionFile
from keras_compnet.audit.tally import Tally
from keras_compnet.labels import writing
from keras_compnet.labels.annotations import Annotations, read_boxes
from keras_compnet.labels.formats.listed import Change
from keras_compnet.saving.files import replacing
from keras_compnet.saving.outputs import Output


def archive_of(target: Path) -> Path:
    """The folder with a copy of each file of decisions that went into `target`. The user may edit those."""
    return target.resolve().with_name(f"{target.resolve().name}-decisions")


def _decision_files(archive: Path, paths: Iterable[Path]) -> tuple[list[DecisionFile], dict[Path, DecisionFile]]:
    """All decision files, earliest first, and the new ones by the paths that they get in the archive."""
    numbered = sorted((int(x[1]), path) for path in archive.glob("*.json") if (x := re.match(r"(\d+)-", path.name)))
    files, new = [DecisionFile.read(path, False) for _, path in numbered], {}
    numbers = itertools.count(max((number for number, _ in numbered), default=0) + 1)
    for given in (DecisionFile.read(path, True) for path in paths):
        own = [one.document["digest"] for one in files if one.reviewer == given.reviewer]
        if given.document["digest"] not in (own if "saved" in given.document else own[-1:]):
            files.append(given)
            new[archive / f"{next(numbers):03d}-{given.path.stem[:100]}.json"] = given
    return files, new


def _merged(filled: Change, decided: Change) -> Change:
    """The decided change with the filled-in one. A new grade or box voids the estimated hidden share and masks."""
    if decided.grade is not None or decided.deleted:
        return decided
    if decided.box is not None:
        filled = Change(filled.grade, estimated=filled.estimated, corrected=filled.corrected)
    return filled._replace(label=decided.label, box=decided.box)


def _edits(tally: Tally, filled: writing.Edits, already_filled: Container[Path]) -> writing.Edits:
    """The decided changes, with what remains of `filled`. The files in `already_filled` contain `filled` already."""
    edits = defaultdict(dict, {file: dict(own) for file, own in filled.items() if file not in already_filled})
    for (file, place), grade in tally.upheld.items():
        if filled.get(file, {}).get(place, Change()).grade is not None:
            edits[file].pop(place, None)
            if file in already_filled and grade in (0, 1, 2):
                edits[file][place] = Change(grade, corrected=True)
    for file, changes in tally.changes.items():
        for place, decided in changes.items():
            before, fill = edits[file].get(place), filled.get(file, {}).get(place, Change())
            outdated = file in already_filled and (decided.grade, decided.box) != (None, None)
            change = _merged(before or (fill if outdated else Change()), decided)
            edits[file][place] = change._replace(
                outdated=outdated and (fill.hidden_share, fill.visibility) != (None, None)
            )
    return edits


def write_corrected(
    annotations: Annotations,
    decisions: Sequence[Path],
    target: Path,
    output: Output,
    filled: writing.Edits,
    originals: Mapping[Path, Path],
) -> tuple[int, list[str]]:
    """The number of boxes that the decisions change, and a note on each decision that changes none.

    `originals` are files to copy in the place of some label files, and `annotations` must list their boxes.
    """
    files, new = _decision_files(archive := archive_of(target), decisions)
    tally = Tally(annotations, files)
    with output.replacing(target) as partial:
        writing.write_copy(annotations, _edits(tally, filled, originals), partial, originals, tally.additions)
        # Archive the decisions after they prove applicable, and before the copy that shows them is in place.
        archive.mkdir(exist_ok=True)
        for path, given in new.items():
            with replacing(path) as kept:
                kept.write_text(json.dumps(given.document, indent=1), "ascii")
    notes = list(tally.notes.values())
    for path, given in new.items():  # The notes must name the archived copy, which the user edits from now on.
        notes = [note.replace(f" {given.path} ", f" {path} ") for note in notes]
    return sum(map(len, tally.changes.values())) + len(tally.additions), notes


def apply_decisions(annotations: AnyPath | Annotations, decisions: AnyPath | Iterable[AnyPath], out: AnyPath) -> int:
    """Copy the label files with the changes that were made on the page of doubts.

    The decisions of earlier calls with the same `out` count too. It warns of each conflict, and leaves that label as
    it was.

    Args:
        annotations: From `data.read_boxes`, or a path for it: the labels that were reviewed, or their filled-in copy.
        decisions: A file that the page saved, or several. A copy of each is kept beside `out`, in `NAME-decisions/`.
        out: As for `data.write_boxes`.

    Returns:
        The number of boxes that were changed, added or deleted.

    >>> with open("decisions.json", "w") as file:
    ...     print('{"decisions": []}', file=file)
    >>> apply_decisions("frames", "decisions.json", "corrected")
    0
    """
    annotations = annotations if isinstance(annotations, Annotations) else read_boxes(annotations, split="all")
    paths, out = [Path(path).expanduser() for path in as_list(decisions)], Path(out).expanduser()
    with writing.claiming_copy(annotations, out) as output:
        count, notes = write_corrected(annotations, paths, out, output, {}, {})
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return count
