"""Parts of an HTML page that holds its own pictures and has no scripts."""

import base64
from collections.abc import Iterable
from html import escape

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; }
img { max-width: 100%; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3em 0.8em; border-bottom: 1px solid #ccc; text-align: right; white-space: nowrap; }
th:first-child { text-align: left; }
"""


def document(title: str, body: str) -> str:
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
{body}</html>
"""


def table(header: Iterable[str], rows: Iterable[list]) -> str:
    def cells(tag: str, values: Iterable) -> str:
        return "".join(f"<{tag}>{escape('-' if value is None else str(value))}</{tag}>" for value in values)

    body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>\n" for row in rows)
    return f"<div><table>\n<tr>{cells('th', header)}</tr>\n{body}</table></div>"


def picture(png: bytes, description: str) -> str:
    return f'<p><img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}"></p>'


def grade_table(rows: list[dict]) -> str:
    header = ["Labelled grade", "Boxes", "Accuracy", "Mean hidden share", "AUROC against grade 0"]
    return table(header, [[round(x, 3) if isinstance(x, float) else x for x in row.values()] for row in rows])
