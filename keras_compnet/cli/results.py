"""The rows of `predict`, written one at a time, so that a long clip needs no more memory than a short one."""

import json
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from typing import IO

from keras_compnet._core.tables import as_csv, as_text
from keras_compnet.labels.formats.csv_columns import EDGES
from keras_compnet.labels.formats.values import spelt

NO_OBJECTS = "Found no objects."


def write(stream: IO[str], rows: Iterable[dict], format: str, columns: Sequence[str], names: Sequence[str]) -> int:
    """Writes CSV, JSON or MOT's "txt", and returns the number of rows. `names` are the model's classes."""
    count, flat = 0, [name for name in columns if name != "probabilities"]
    header = as_csv([dict.fromkeys(flat)], quote_text=True).partition("\n")[0] + "\n"
    stream.write({"csv": header, "json": "["}.get(format, ""))
    for row in rows:
        if format == "csv":
            stream.write(as_csv([{name: row.get(name) for name in flat}], quote_text=True).removeprefix(header))
        elif format == "json":
            entry = json.dumps({name: row.get(name) for name in columns}, indent=2, allow_nan=False)
            stream.write("," * bool(count) + "\n" + textwrap.indent(entry, "  "))
        elif row["track_id"] is None or "label" not in row:
            continue  # The challenge's tools refuse a frame in which two boxes have the track -1.
        else:
            stream.write(_mot_line(row, names))
        count += 1
    stream.write("\n]\n" * (format == "json"))
    return count


def _mot_line(row: dict, names: Sequence[str]) -> str:
    left, top, right, bottom = (row.get(f"amodal_{edge}", row[edge]) for edge in EDGES)
    # MOT counts what is out of the frame as not visible.
    visibility = (1 - row["occluded_fraction"]) * (1 - row["truncated_fraction"])
    score = 1 if row["score"] is None else row["score"]
    box = map(spelt, (left, top, right - left, bottom - top))
    cells = row["frame"], row["track_id"], *box, spelt(score, 6), names.index(row["label"]), spelt(visibility, 5)
    return ",".join(map(str, cells)) + "\n"


def for_stdout(rows: Iterable[dict], format: str, columns: Sequence[str]) -> str | IO[str]:
    """A table as text, or a temporary file, so that a run that fails prints nothing."""
    if format == "table":
        flat = [name for name in columns if name != "probabilities"]
        cells = [[str(x) if type(x := row.get(name)) is int else x for name in flat] for row in rows]
        return as_text(flat, cells) if cells else NO_OBJECTS
    stream = tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape", newline="")  # noqa: SIM115
    write(stream, rows, format, columns, ())
    stream.seek(0)
    return stream
