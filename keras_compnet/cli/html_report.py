"""An evaluation as one HTML file, with its pictures inside and no scripts."""

import io

from matplotlib.figure import Figure

from keras_compnet import CompNet, plots
from keras_compnet._core.types import DataSource
from keras_compnet.evaluation import Report, streams
from keras_compnet.occlusion.generator import Occluders

from . import gallery, pages


def page(
    title: str,
    model: CompNet,
    report: Report,
    dataset: DataSource,
    occluders: Occluders | None,
    seed: int,
    grades: list[dict],
) -> str:
    levels = [f"{name} ({low:.0%}–{high:.0%} hidden)" for name, (low, high) in report.levels.items()]
    accuracies = [
        [kind or "all", *(report.accuracy(level, kind) for level in [*report.levels, None])]
        for kind in [*report.kinds, None]
    ]
    maps = [[kind, f"{found.auroc:.3f}", f"{found.iou:.3f}"] for kind, found in (report.localisation or {}).items()]
    confusion = [[name, *counts] for name, counts in zip(report.class_names, report.confusion, strict=True)]
    examples = streams.subset(streams.read(dataset, None, 32), gallery.SIZE, seed)
    really = f"<h2>Real occlusion</h2>\n{pages.grade_table(grades)}\n" if grades else ""
    body = f"""<h2>Accuracy</h2>
<p>In %, with 95% intervals. On {report.confusion_at("clean").sum()} clean images: <b>{report.accuracy("clean")}</b>.
The table is for the same images with generated occluders.</p>
{pages.table(["Occluder", *levels, "all"], accuracies)}
{_picture(plots.accuracy_by_occlusion(report), "Accuracy against occlusion")}
{really}<h2>Finding the occluder</h2>
{pages.table(["Occluder", "AUROC", "IoU"], maps)}
{_picture(plots.roc_curves(report), "ROC curves of the occlusion maps")}
<h2>Examples</h2>
<p>Images picked at random, with generated occluders.</p>
{_picture(gallery.gallery(model, examples, seed, occluders), "Occlusion maps")}
<h2>Confusion under occlusion</h2>
{pages.table(["True class, predicted as", *report.class_names], confusion)}
"""
    return pages.document(title, body)


def _picture(figure: Figure, description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return pages.picture(png.getvalue(), description)
