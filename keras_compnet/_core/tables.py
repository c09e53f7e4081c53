"""Rows of results as CSV or as aligned text."""

import csv
import io
from collections.abc import Collection, Mapping, Sequence


def as_csv(rows: Sequence[Mapping[str, object]], quote_text: bool = False, columns: Sequence[str] = ()) -> str:
    """One table, by default with the columns of all rows. A cell that a row lacks is empty."""
    text, columns = io.StringIO(), columns or list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC if quote_text else csv.QUOTE_MINIMAL, lineterminator="\n")
    writer.writerows([columns, *([_inert(row.get(name)) for name in columns] for row in rows)])
    return text.getvalue()


def _inert(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    runs = isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(tuple("=+-@")))
    return f"'{value}" if runs else value


def as_text(header: Collection[str], rows: Sequence[Collection[str | float | None]]) -> str:
    lines = [list(header), *([_shown(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligners = [">" if isinstance(value, float) else "<" for value in rows[0]]
    return "\n".join("  ".join(map("{:{}{}}".format, line, aligners, widths)).rstrip() for line in lines)


def _shown(value: str | float | None) -> str:
    if isinstance(value, str):
        # A line break or an escape code in a file name must not reach the terminal.
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in value)
    return f"{value:.3f}" if isinstance(value, float) else {None: "-", True: "yes", False: "no"}[value]
