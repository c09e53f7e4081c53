"""An evaluation as one HTML file, with its pictures inside and no scripts."""

import base64
import io
from collections.abc import Iterable
from html import escape

from matplotlib.figure import Figure

from keras_compnet import CompNet, plots
from keras_compnet._core.types import DataSource
from keras_compnet.evaluation import DetectionReport, Report, streams
from keras_compnet.evaluation.report import accuracy_rows
from keras_compnet.occlusion.generator import Occluders

from . import gallery

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; }
img { max-width: 100%; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3em 0.8em; border-bottom: 1px solid #ccc; text-align: right; white-space: nowrap; }
th:first-child { text-align: left; }
"""


def page(
    title: str,
    model: CompNet,
    report: Report,
    dataset: DataSource,
    occluders: Occluders | None,
    seed: int,
    grades: list[dict],
    detection: DetectionReport | None = None,
) -> str:
    levels = [f"{name} ({low:.0%}–{high:.0%} hidden)" for name, (low, high) in report.levels.items()]
    maps = [[kind, f"{found.auroc:.3f}", f"{found.iou:.3f}"] for kind, found in (report.localisation or {}).items()]
    confusion = [[name, *counts] for name, counts in zip(report.class_names, report.confusion, strict=True)]
    examples = streams.subset(streams.read(dataset, None, 32), gallery.SIZE, seed)
    header = ["Labelled grade", "Boxes", "Accuracy", "Mean hidden share", "AUROC against grade 0"]
    by_grade = [[round(x, 3) if isinstance(x, float) else x for x in row.values()] for row in grades]
    real = f"<h2>Real occlusion</h2>\n{_table(header, by_grade)}\n" if grades else ""
    real += f"<h2>Detection</h2>\n<div><pre>{escape(str(detection))}</pre></div>\n" if detection else ""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<h2>Accuracy</h2>
<p>In %, with 95% intervals. On {report.confusion_at("clean").sum()} clean images: <b>{report.accuracy("clean")}</b>.
The table is for the same images with generated occluders.</p>
{_table(["Occluder", *levels, "all"], accuracy_rows(report))}
{_picture(plots.accuracy_by_occlusion(report), "Accuracy against occlusion")}
{real}<h2>Finding the occluder</h2>
{_table(["Occluder", "AUROC", "IoU"], maps)}
{_picture(plots.roc_curves(report), "ROC curves of the occlusion maps")}
<h2>Examples</h2>
<p>Images picked at random, with generated occluders.</p>
{_picture(gallery.gallery(model, examples, seed, occluders), "Occlusion maps")}
<h2>Confusion under occlusion</h2>
{_table(["True class, predicted as", *report.class_names], confusion)}
</html>
"""


def _table(header: Iterable[str], rows: Iterable[list]) -> str:
    def cells(tag: str, values: Iterable) -> str:
        return "".join(f"<{tag}>{escape('-' if value is None else str(value))}</{tag}>" for value in values)

    body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>\n" for row in rows)
    return f"<div><table>\n<tr>{cells('th', header)}</tr>\n{body}</table></div>"


def _picture(figure: Figure, description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<p><img alt="{escape(description)}" src="data:image/png;base64,{encoded}"></p>'
