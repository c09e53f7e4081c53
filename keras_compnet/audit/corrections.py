"""The corrected copy of the labels: today's labels, with what an audit filled in and every decision so far."""

import itertools
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.image_files import as_list
from keras_compnet.audit.decisions import Sitting, Tally
from keras_compnet.labels import writing
from keras_compnet.labels.annotations import Annotations, read_boxes
from keras_compnet.labels.formats.listed import Change
from keras_compnet.saving.files import replacing
from keras_compnet.saving.outputs import Output


def ledger_of(target: Path) -> Path:
    """The folder with a copy of each file of decisions that went into `target`. The user may edit those."""
    return target.resolve().with_name(f"{target.resolve().name}-decisions")


def _sittings(ledger: Path, paths: Iterable[Path]) -> tuple[list[Sitting], dict[Path, Sitting]]:
    """All of them, the earliest first; and the new ones by the names that they get in the ledger."""
    numbered = sorted((int(x[1]), path) for path in ledger.glob("*.json") if (x := re.match(r"(\d+)-", path.name)))
    sittings, new = [Sitting.read(path, False) for _, path in numbered], {}
    numbers = itertools.count(max((number for number, _ in numbered), default=0) + 1)
    for sitting in (Sitting.read(path, True) for path in paths):
        own = [one.document["digest"] for one in sittings if one.document["reviewer"] == sitting.document["reviewer"]]
        if sitting.document["digest"] not in (own if "saved" in sitting.document else own[-1:]):
            sittings.append(sitting)
            new[ledger / f"{next(numbers):03d}-{sitting.path.stem[:100]}.json"] = sitting
    return sittings, new


def _joined(filled: Change, decided: Change) -> Change:
    """A hidden share and masks were estimated for one grade and one box."""
    if decided.grade is not None:
        return decided
    if decided.box is not None:
        filled = Change(filled.grade, estimated=filled.estimated, corrected=filled.corrected)
    return filled._replace(label=decided.label, box=decided.box)


def _edits(tally: Tally, filled: writing.Edits, holding: Container[Path]) -> writing.Edits:
    """The decisions, with what is left of what was `filled` in. The files in `holding` have all of that already."""
    edits = defaultdict(dict, {file: dict(own) for file, own in filled.items() if file not in holding})
    for (file, place), grade in tally.upheld.items():
        if filled.get(file, {}).get(place, Change()).grade is not None:
            edits[file].pop(place, None)
            if file in holding and grade in (0, 1, 2):
                edits[file][place] = Change(grade, corrected=True)
    for file, changes in tally.changes.items():
        for place, decided in changes.items():
            before, fill = edits[file].get(place), filled.get(file, {}).get(place, Change())
            outdated = file in holding and (decided.grade, decided.box) != (None, None)
            change = _joined(before or (fill if outdated else Change()), decided)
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
    sittings, new = _sittings(ledger := ledger_of(target), decisions)
    tally = Tally(annotations, sittings)
    with output.replacing(target) as partial:
        writing.write_copy(annotations, _edits(tally, filled, originals), partial, originals)
        # Once it is sure that they can be applied, and before the copy shows them.
        ledger.mkdir(exist_ok=True)
        for path, sitting in new.items():
            with replacing(path) as kept:
                kept.write_text(json.dumps(sitting.document, indent=1), "ascii")
    notes = list(tally.notes.values())
    for path, sitting in new.items():  # That is where they are to be edited from now on.
        notes = [note.replace(f" {sitting.path} ", f" {path} ") for note in notes]
    return sum(map(len, tally.changes.values())), notes


def apply_decisions(annotations: AnyPath | Annotations, decisions: AnyPath | Iterable[AnyPath], out: AnyPath) -> int:
    """Copy the label files with the suggestions that were accepted on the page of doubts.

    The decisions of earlier calls with the same `out` count too. It warns of each conflict, and leaves that label as
    it was.

    Args:
        annotations: From `data.read_boxes`, or a path for it: the labels that were reviewed, or their filled-in copy.
        decisions: A file that the page saved, or several. A copy of each is kept beside `out`, in `NAME-decisions/`.
        out: As for `data.write_boxes`.

    Returns:
        The number of boxes that were changed.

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
