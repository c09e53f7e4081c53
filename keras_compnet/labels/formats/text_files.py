"""Label files with a row on each line."""

import codecs
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .listed import Change


def read_text(path: Path, save_as: str = "UTF-8") -> str:
    """The file's text with its own line endings, so that a copy can keep them."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as {save_as}.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be read.") from None


def encoded_like(path: Path, text: str) -> bytes:
    """`text` as UTF-8, with a byte-order mark if `path` has one."""
    with path.open("rb") as stream:
        return text.encode("utf-8-sig" if stream.read(3) == codecs.BOM_UTF8 else "utf-8")


def rows_of(path: Path, cell: str = r"\S+") -> list[tuple[int, list[str]]]:
    """Each line that is not blank: its index and its cells."""
    rows = ((place, re.findall(cell, line)) for place, line in enumerate(read_text(path).splitlines()))
    return [row for row in rows if row[1]]


def with_cells(
    path: Path,
    changes: Mapping[int, Change],
    added: Sequence[tuple[str, Change]],
    new: Callable[[list[str], Change], Mapping[int, str]],
    cell: str = r"\S+",
) -> bytes:
    """The file with the cells that `new` gives for each changed line, and all other bytes as they are.

    Each of `added` is a blank line for the file's end, with its change.
    """
    lines, ending = (text := read_text(path)).splitlines(keepends=True), "\r\n" if "\r\n" in text else "\n"
    if added and lines and not lines[-1].endswith(("\r", "\n")):
        lines[-1] += ending
    changes = {**changes, **{place: change for place, (_, change) in enumerate(added, len(lines))}}
    lines += [line + ending for line, _ in added]
    for place, change in changes.items():
        if change.deleted:
            lines[place] = ""
            continue
        pieces = re.split(f"({cell})", lines[place])
        for column, text in sorted(new(pieces[1::2], change).items()):
            if 2 * column + 1 == len(pieces):  # a further cell, after the row's own separator
                pieces[-1:-1] = pieces[2], ""
            pieces[2 * column + 1] = text
        lines[place] = "".join(pieces)
    return encoded_like(path, "".join(lines))


def names_by_line(path: Path, first: int = 0) -> dict[str, str]:
    """Classes by their numbers, from a file with a name on each line."""
    lines = [" ".join(line.split()) for line in read_text(path).rstrip().splitlines()]
    if "" in lines:
        raise ValueError(
            f"{path}, line {lines.index('') + 1} is blank, and tools differ on whether that takes a class number. "
            "Remove the line, or write a name there."
        )
    if len(lines) == 1 and re.search("[,;]", lines[0]):
        raise ValueError(f"{path} must have each class's name on a line of its own. Received: {lines[0][:80]!r}")
    # Some lists spell out the numbers, as in "0: car".
    numbered = [re.fullmatch(rf"{number}[\s:,;.]+(.+)", line) for number, line in enumerate(lines, first)]
    names = [one[1] for one in numbered if one] if all(numbered) else lines
    return {str(number): name for number, name in enumerate(names, first)}


def class_number(names: Mapping[str, str], label: str, path: Path) -> str:
    numbers = {name: number for number, name in reversed(list(names.items()))}
    if label not in numbers and (names or not label.isdecimal()):
        raise ValueError(f"{path} has no class number for {label!r}. Its classes are {list(numbers)[:20]}.")
    return numbers.get(label, label)
