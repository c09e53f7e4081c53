"""Pictures of a model and of its results.

Each function returns a matplotlib `Figure` that pyplot does not know of, so it needs no screen and no closing.
"""

from __future__ import annotations

import heapq
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter
from PIL import Image

from keras_compnet import checks
from keras_compnet.batches import batches, class_indices

if TYPE_CHECKING:
    from keras_compnet.caching import FeatureCache
    from keras_compnet.evaluation import Report
    from keras_compnet.explanation import Explanation
    from keras_compnet.model import CompNet

__all__ = ["accuracy_by_occlusion", "evidence", "kernel_patches", "mixture_images", "overlays", "roc_curves"]

# Layout takes tens of milliseconds a panel, and a larger figure cannot be read.
_MAX_PANELS = 100
_MAX_ROW_LENGTH = 16
_TILE = 96
# Without this, matplotlib reads a name with two dollar signs as a formula.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_TINT = ListedColormap([(1.0, 0.0, 0.6, alpha) for alpha in np.linspace(0, 0.6, 256)])
_SHADE = ListedColormap([(0.0, 0.0, 0.1, alpha) for alpha in np.linspace(0.85, 0, 256)])


def overlays(model: CompNet, images: Any, explanation: Explanation | None = None, *, columns: int = 4) -> Figure:
    """Tints what the model takes to be hidden, under each image's label and confidence."""
    images, explanation = _explained(model, images, explanation)
    figure, panels = _captioned_panels(model, images, explanation, columns)
    for panel, occlusion in zip(panels, explanation.occlusion, strict=True):
        panel.imshow(occlusion, cmap=_TINT, vmin=0, vmax=1)
        if occlusion.min() < 0.5 < occlusion.max():
            panel.contour(occlusion, [0.5], colors="white", linewidths=1.2)
    scale = ScalarMappable(Normalize(0, 1), _TINT)
    figure.colorbar(scale, ax=panels, label="P(hidden)", fraction=0.05, pad=0.02, shrink=0.7, ticks=[0, 0.5, 1])
    return figure


def evidence(
    model: CompNet, images: Any, explanation: Explanation | None = None, *, parts: int = 3, columns: int = 4
) -> Figure:
    """Lights each cell by its share in the winning score, and numbers the `parts` kernels with the largest shares."""
    parts = checks.count("parts", parts, 0)
    images, explanation = _explained(model, images, explanation)
    figure, panels = _captioned_panels(model, images, explanation, columns)
    height, width = images.shape[1:3]
    for panel, shares, kernels in zip(panels, explanation.evidence, explanation.parts, strict=True):
        extent = (-0.5, width - 0.5, height - 0.5, -0.5)
        panel.imshow(shares, cmap=_SHADE, vmin=0, vmax=shares.max() or 1, extent=extent, interpolation="bilinear")
        cell_height, cell_width = height / shares.shape[0], width / shares.shape[1]
        totals = np.bincount(kernels.ravel(), shares.ravel())
        leading = [kernel for kernel in np.argsort(-totals, kind="stable")[:parts] if totals[kernel] > 0]
        boxes = []
        for rank, kernel in enumerate(leading):
            row, column = np.unravel_index(np.argmax(shares * (kernels == kernel)), shares.shape)
            corner = (float(column * cell_width - 0.5), float(row * cell_height - 0.5))
            colour = ("gold", "cyan", "lime", "magenta", "orangered")[rank % 5]
            boxes.append(panel.add_patch(Rectangle(corner, cell_width, cell_height, fill=False, color=colour, lw=1.5)))
        if boxes:
            labels = [f"kernel {kernel}: {totals[kernel] / totals.sum():.0%}" for kernel in leading]
            panel.legend(boxes, labels, loc="upper center", bbox_to_anchor=(0.5, 0), fontsize=8, frameon=False)
    figure.set_figheight(figure.get_figheight() + 0.2 * parts * -(-len(panels) // columns))
    return figure


def kernel_patches(
    model: CompNet,
    x: Any,
    *,
    kernels: int | Sequence[int] = 10,
    count: int = 8,
    steps: int | None = None,
    cache: FeatureCache | None = None,
) -> Figure:
    """A row for each kernel of the finest head: the patches of `x` closest to it, at most one from an image.

    `kernels` lists kernel numbers, or says how many to take of those that carry the most evidence.
    """
    total = model.heads[0].num_kernels
    count = _at_most("count", checks.count("count", count), _MAX_ROW_LENGTH)
    listed = [checks.count("kernels", kernel, 0) for kernel in np.ravel(kernels)] if np.ndim(kernels) else None
    if listed is not None and not 0 <= max(listed, default=-1) < total:
        raise ValueError(f"`kernels` must list numbers from 0 to {total - 1}. Received: kernels={kernels!r}")
    wanted = _at_most("kernels", len(listed) if listed else checks.count("kernels", kernels), _MAX_PANELS)

    best: defaultdict[int, list] = defaultdict(list)
    totals = np.zeros(total)
    for index, (image, _, found, at) in enumerate(_explain_each(model, x, None, steps, cache)):
        parts, similarity = found.parts[at], found.part_similarity[at]
        totals += np.bincount(parts.ravel(), found.evidence[at].ravel(), total)
        for kernel in np.intersect1d(parts, listed or parts).tolist():
            cell = np.unravel_index(np.argmax(np.where(parts == kernel, similarity, -np.inf)), parts.shape)
            _keep_best(best[kernel], count, float(similarity[cell]), index, _patch(image, cell, parts.shape))
    chosen = listed or sorted(best, key=lambda kernel: -totals[kernel])[:wanted]
    rows = [(f"kernel {k}\n{totals[k] / (totals.sum() or 1):.1%} of evidence", best[k]) for k in chosen]
    return _tile_rows(rows, count)


def mixture_images(
    model: CompNet,
    x: Any,
    y: Any = None,
    *,
    classes: Sequence[str] | None = None,
    count: int = 8,
    steps: int | None = None,
    cache: FeatureCache | None = None,
) -> Figure:
    """A row for each viewpoint mixture of each class: the least hidden images of `x` that it won.

    Where the labels are known, misclassified images are left out.
    """
    count = _at_most("count", checks.count("count", count), _MAX_ROW_LENGTH)
    names = model.class_names if classes is None else checks.class_names(classes)
    labels = [model.class_names.index(checks.one_of("classes", name, model.class_names)) for name in names]
    pairs = [(label, mixture) for label in labels for mixture in range(model.heads[0].num_mixtures)]
    if not 0 < len(pairs) <= _MAX_PANELS:
        raise ValueError(
            f"A figure holds 1 to {_MAX_PANELS} mixtures; choose some with `classes`. Received: {len(pairs)} mixtures"
        )
    best: dict[tuple[int, int], list] = {pair: [] for pair in pairs}
    sizes = dict.fromkeys(pairs, 0)
    for index, (image, truth, found, at) in enumerate(_explain_each(model, x, y, steps, cache)):
        pair = (int(found.labels[at]), int(found.mixtures[at]))
        if pair in best and truth in (None, pair[0]):
            sizes[pair] += 1
            _keep_best(best[pair], count, -float(found.occluded_fraction[at]), index, image)
    rows = [(f"{_short(model.class_names[c])}\nmixture {m} (n = {sizes[c, m]})", best[c, m]) for c, m in pairs]
    return _tile_rows(rows, count)


def accuracy_by_occlusion(reports: Report | Mapping[str, Report], *, kind: str | None = None) -> Figure:
    """Accuracy from clean images to heavy occlusion, with its confidence interval: a line for each report."""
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
    axes.set_xticks(range(len(ticks)), ["clean", *spans], **_PLAIN)
    axes.set(xlabel="Share hidden" + (f" ({kind} occluders)" if kind else ""), ylabel="Accuracy", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if isinstance(reports, Mapping):
        _legend(axes, lines, list(named))
    return figure


def roc_curves(reports: Report | Mapping[str, Report]) -> Figure:
    """How well occlusion maps find hidden pixels: a curve for each kind of one report, or for each named report.

    Reports on models that give no maps are left out.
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


def _at_most(name: str, value: int, limit: int) -> int:
    if value > limit:
        raise ValueError(f"A figure holds at most {limit} of `{name}`; draw several figures. Received: {value}")
    return value


def _short(name: str) -> str:
    return "\n".join(textwrap.wrap(name, 24, max_lines=2, placeholder="…"))


def _pixels(images: np.ndarray) -> np.ndarray:
    return images if images.dtype == np.uint8 else np.clip(np.rint(images), 0, 255).astype(np.uint8)


def _explained(model: CompNet, images: Any, explanation: Explanation | None) -> tuple[np.ndarray, Explanation]:
    array = np.asarray(images)
    if array.ndim != 4 or array.shape[-1] != 3 or not len(array):
        raise ValueError(
            "`images` must be an array of shape (count, height, width, 3); for one image, pass `image[None]`. "
            f"Received: {type(images).__name__} of shape {array.shape}"
        )
    _at_most("images", len(array), _MAX_PANELS)
    if explanation is None:
        explanation = model.explain(array)
    if explanation.occlusion.shape != array.shape[:3]:
        raise ValueError(
            "`explanation` must be that of `images`. "
            f"Received: images of shape {array.shape}, occlusion maps of shape {explanation.occlusion.shape}"
        )
    return _pixels(array), explanation


def _captioned_panels(
    model: CompNet, images: np.ndarray, explanation: Explanation, columns: int
) -> tuple[Figure, list[Axes]]:
    columns = min(checks.count("columns", columns), len(images))
    rows = -(-len(images) // columns)
    panel_height = 2.3 * np.clip(images.shape[1] / images.shape[2], 0.3, 2)
    figure = Figure(figsize=(2.3 * columns + 0.8, (panel_height + 0.5) * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(images))]
    for index, panel in enumerate(panels):
        label = explanation.labels[index]
        verdict = f"{_short(model.class_names[label])} {explanation.probabilities[index, label]:.0%}"
        remark = f"{explanation.occluded_fraction[index]:.0%} hidden"
        panel.set_title(f"{verdict}\n{remark}{', rejected' * bool(explanation.rejected[index])}", size=10, **_PLAIN)
        panel.imshow(images[index])
        panel.set_axis_off()
    return figure, panels


def _explain_each(
    model: CompNet, x: Any, y: Any, steps: int | None, cache: FeatureCache | None
) -> Iterator[tuple[np.ndarray, int | None, Explanation, int]]:
    """Yields (image, label, its batch's explanation, its place in the batch), holding one batch at a time."""
    found = None
    for images, labels in batches(x, y, steps=steps):
        found = model.explain(images, cache=cache)
        labels = None if labels is None else class_indices(labels, model.num_classes)
        for at, image in enumerate(_pixels(images)):
            yield image, None if labels is None else int(labels[at]), found, at
    if found is None:
        raise ValueError("At least one image is needed. Received: an empty `x`")


def _patch(image: np.ndarray, cell: tuple, grid: tuple) -> np.ndarray:
    """Three cells by three around `cell`, moved inwards at the border."""
    window = []
    for position, cells, pixels in zip(cell, grid, image.shape[:2], strict=True):
        size = min(pixels, round(3 * pixels / cells))
        start = min(max(round((position - 1) * pixels / cells), 0), pixels - size)
        window.append(slice(start, start + size))
    return image[tuple(window)]


def _keep_best(heap: list, count: int, score: float, index: int, picture: np.ndarray) -> None:
    # The index breaks ties, so pictures are never compared. The copy lets go of the batch.
    (heapq.heappush if len(heap) < count else heapq.heappushpop)(heap, (score, -index, picture.copy()))


def _tile_rows(rows: list[tuple[str, list]], count: int) -> Figure:
    """One mosaic, since an `Axes` for each tile takes seconds to lay out."""
    pitch = _TILE + 4
    mosaic = Image.new("RGB", (count * pitch, len(rows) * pitch), "white")
    for row, (_, heap) in enumerate(rows):
        for column, (*_, picture) in enumerate(sorted(heap, reverse=True)):
            mosaic.paste(Image.fromarray(picture).resize((_TILE, _TILE)), (column * pitch + 2, row * pitch + 2))
    figure = Figure(figsize=(0.9 * count + 1.7, 0.9 * len(rows) + 0.1), layout="constrained")
    axes = figure.add_subplot(frameon=False, xticks=[])
    axes.imshow(mosaic, extent=(0, count, len(rows), 0))
    axes.set_yticks(np.arange(len(rows)) + 0.5, [label for label, _ in rows], size=9, **_PLAIN)
    axes.tick_params(length=0)
    for row, (_, heap) in enumerate(rows):
        if not heap:
            axes.text(0.1, row + 0.5, "unused", color="grey", verticalalignment="center")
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
        text.set(text=label, **_PLAIN)
