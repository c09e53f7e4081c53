"""Rows of results as aligned text."""

from typing import Any


def as_text(rows: list[dict]) -> str:
    lines = [list(rows[0]), *([_shown(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligners = [str.rjust if isinstance(value, float) else str.ljust for value in rows[0].values()]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligners, line, widths, strict=True)).rstrip()
        for line in lines
    )


def _shown(value: Any) -> str:
    if isinstance(value, str):
        # A line break or an escape code in a file name must not reach the terminal.
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in value)
    return f"{value:.3f}" if isinstance(value, float) else {None: "-", True: "yes", False: "no"}[value]
