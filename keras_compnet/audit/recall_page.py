"""A detector's recall as a chart, and as one HTML file with a gallery of the objects that it missed."""

import base64
import io
import textwrap
from collections import Counter
from collections.abc import Sequence
from html import escape

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image, ImageDraw

from keras_compnet._core.types import Config
from keras_compnet._inputs.image_files import read_image
from keras_compnet.audit.recall import RecallReport
from keras_compnet.labels.formats.csv_columns import EDGES
from keras_compnet.structures import geometry

_MAX_CLASSES, _MISSES_PER_LEVEL, _SIDE = 8, 24, 160
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 66em; margin: 2em auto; padding: 0 1em; }
img { max-width: 100%; }
th, td { padding: 0.3em 0.8em; border-bottom: 1px solid #ccc; text-align: left; }
figure { display: inline-block; width: 160px; margin: 0 6px 8px 0; vertical-align: top; font-size: 0.8em; }
th, figcaption { overflow-wrap: anywhere; }
"""


def recall_by_occlusion(report: RecallReport) -> Figure:
    """A detector's recall at each level of occlusion, at equal size, with its intervals.

    Args:
        report: From `evaluation.recall_by_occlusion`.

    Returns:
        A figure with a group of bars for all objects, and for each of the eight commonest classes.

    >>> with open("results.json", "w") as file:
    ...     print('[{"image_id": 0, "category_id": 0, "bbox": [4, 4, 20, 20], "score": 0.9}]', file=file)
    >>> from keras_compnet import evaluation
    >>> recall_by_occlusion(evaluation.recall_by_occlusion("frames", "results.json")).savefig("recall.png")
    """
    counts = Counter[str | None]()
    for row in report.rows:
        counts[row["label"]] += row["objects"]
    labels, width = [label for label, _ in counts.most_common(1 + _MAX_CLASSES)], 0.8 / len(report.levels)
    axes = (figure := Figure(figsize=(max(5, 1.3 * len(labels)), 4), layout="constrained")).add_subplot()
    for place, level in enumerate(report.levels):
        rows = [x for x in report.rows if x["level"] == level and x["label"] in labels and x["recall"] is not None]
        recall, low, high = np.reshape([(x["recall"], x["low"], x["high"]) for x in rows], (-1, 3)).T
        places = [labels.index(row["label"]) - 0.4 + (place + 0.5) * width for row in rows]
        axes.bar(places, recall, width, yerr=[recall - low, high - recall], label=level, color=f"C{place}")
    names = ["all" if label is None else textwrap.fill(label, 14, max_lines=2, placeholder="…") for label in labels]
    axes.set_xticks(range(len(labels)), names, parse_math=False, usetex=False)
    axes.set(ylabel="Recall at equal size", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(report.levels), frameon=False)
    return figure


def _image(content: io.BytesIO, kind: str, description: str) -> str:
    return f'<img alt="{description}" src="data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}">'


def _miss(row: Config) -> str:
    box = np.array([row[edge] for edge in EDGES])
    centre, half = (box[:2] + box[2:]) / 2, max(0.8 * geometry.sides(box).max(), 24)
    window = np.r_[centre - half, centre + half]
    picture = Image.fromarray(geometry.crop(read_image(row["path"]), window, (_SIDE, _SIDE)))
    corners = (box - np.tile(window[:2], 2)) * _SIDE / (2 * half)
    ImageDraw.Draw(picture).rectangle(corners.tolist(), outline="#ffd400", width=2)
    picture.save(jpeg := io.BytesIO(), "jpeg", quality=80)
    where, label = escape(f"{row['path']}, box {row['id']}"), escape(row["label"])
    return f'<figure title="{where}">{_image(jpeg, "jpeg", "A missed object")}<figcaption>{label}</figcaption></figure>'


def _gallery(level: str, misses: Sequence[Config]) -> str:
    chosen = np.sort(np.random.default_rng(0).permutation(len(misses))[:_MISSES_PER_LEVEL])
    pictures = "".join(_miss(misses[at]) for at in chosen)
    return f"<h2>Missed, {level}</h2>\n<p>{len(chosen)} of {len(misses)}, picked at random.</p>\n{pictures}\n"


def recall_page(report: RecallReport) -> str:
    header, lines = report.table()
    table = "".join(
        f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in line)}</tr>\n"
        for tag, line in [("th", header), *(("td", line) for line in lines)]
    )
    recall_by_occlusion(report).savefig(png := io.BytesIO(), format="png", dpi=90)
    galleries = (_gallery(level, [x for x in report.misses if x["level"] == level]) for level in report.levels)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Recall by occlusion</title>
<style>{_STYLE}</style>
<h1>Recall by occlusion</h1>
<p>The share of the objects that the detector found, in %, with 95% intervals and the number of objects.
Small objects are missed more and are hidden more, so within a row each level is weighted to the same sizes.
{escape(report.notes())}</p>
<table>
{table}</table>
<p>{_image(png, "png", "Recall against occlusion")}</p>
{"".join(galleries)}</html>
"""
