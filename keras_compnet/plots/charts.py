"""Curves from evaluation reports."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from keras_compnet.evaluation import Report
from keras_compnet.plots.common import PLAIN


def accuracy_by_occlusion(reports: Report | Mapping[str, Report], *, kind: str | None = None) -> Figure:
    """Accuracy from clean images to heavy occlusion, with its confidence interval.

    Args:
        reports: One `Report`, or several by name.
        kind: One kind of occluder. By default, all that were scored.

    Returns:
        A figure with a line for each report.

    >>> accuracy_by_occlusion(report, kind="fence").savefig("accuracy.png")
    """
    named = _named(reports)
    covers = {level: cover for report in named.values() if report.kinds for level, cover in report.levels.items()}
    if not covers or any(not one.kinds or not one.levels.items() <= covers.items() for one in named.values()):
        raise ValueError(
            "Each report must score generated occlusions, and a level's name must mean the same in all. "
            f"Received: levels={[report.levels if report.kinds else {} for report in named.values()]}"
        )
    levels = sorted(covers, key=covers.__getitem__)
    ticks = ["clean", *levels]
    figure, axes = _chart((6.4, 4.4))
    lines = []
    for report in named.values():
        present = [level for level in levels if level in report.levels]
        estimates = [report.accuracy("clean"), *(report.accuracy(level, kind) for level in present)]
        places = [0, *map(ticks.index, present)]
        (line,) = axes.plot(places, [estimate.value for estimate in estimates], marker="o", clip_on=False)
        low, high = [estimate.low for estimate in estimates], [estimate.high for estimate in estimates]
        axes.fill_between(places, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        lines.append(line)
    spans = [f"{level}\n{100 * covers[level][0]:.0f}–{covers[level][1]:.0%}" for level in levels]
    axes.set_xticks(range(len(ticks)), ["clean", *spans], **PLAIN)
    axes.set(xlabel="Share hidden" + (f" ({kind} occluders)" if kind else ""), ylabel="Accuracy", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if isinstance(reports, Mapping):
        _legend(axes, lines, list(named))
    return figure


def roc_curves(reports: Report | Mapping[str, Report]) -> Figure:
    """How well occlusion maps find hidden pixels.

    Args:
        reports: One `Report`, or several by name. Those on models that give no maps are left out.

    Returns:
        A figure with a curve for each kind of one report, or for each named report.

    >>> roc_curves(report).savefig("roc.png")
    """
    if isinstance(reports, Mapping):
        curves = {name: found["all"] for name, report in _named(reports).items() if (found := report.localisation)}
    else:
        curves = dict(_named(reports)["model"].localisation or {})
    if not curves:
        raise ValueError("ROC curves need a report on a model that gives occlusion maps. Received: localisation=None")
    figure, axes = _chart((5, 5))
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    lines = [axes.plot(curve.false_positive_rate, curve.true_positive_rate)[0] for curve in curves.values()]
    axes.set(xlabel="Visible pixels marked hidden", ylabel="Hidden pixels found", aspect="equal")
    axes.set(xlim=(-0.01, 1), ylim=(0, 1.01))
    _legend(axes, lines, [f"{name} (AUROC {curve.auroc:.2f})" for name, curve in curves.items()])
    return figure


def _named(reports: Report | Mapping[str, Report]) -> dict[str, Report]:
    named = {str(name): one for name, one in reports.items()} if isinstance(reports, Mapping) else {"model": reports}
    if not named or not all(hasattr(report, "localisation") for report in named.values()):
        raise ValueError(
            "`reports` must be a Report from `evaluate`, or a non-empty dict of them by name. "
            f"Received: {[type(report).__name__ for report in named.values()]}"
        )
    return named


def _chart(size: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot()
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _legend(axes: Axes, lines: list, labels: list[str]) -> None:
    # Labels go in afterwards because matplotlib drops those that start with an underscore.
    legend = axes.legend(lines, ["?"] * len(lines))
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **PLAIN)
