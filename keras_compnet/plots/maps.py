"""Maps drawn over images."""

import sys
from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from keras_compnet._core import checks
from keras_compnet._core.types import Inputs
from keras_compnet._inputs.reading import check_images, read
from keras_compnet.models.compnet import CompNet
from keras_compnet.plots.common import MAX_PANELS, PLAIN, at_most, short
from keras_compnet.structures.explanations import Explanation
from keras_compnet.structures.letterbox import as_uint8

_TINT = ListedColormap([(1.0, 0.0, 0.6, alpha) for alpha in np.linspace(0, 0.6, 256)])
_SCALE = colormaps["magma"]
_SHADE = ListedColormap([(0.0, 0.0, 0.1, alpha) for alpha in np.linspace(0.85, 0, 256)])


def overlays(
    model: CompNet, images: Inputs, explanation: Explanation | None = None, *, columns: int = 4, beside: bool = False
) -> Figure:
    """Tint what the model takes to be hidden, under each image's label and confidence.

    Args:
        model: A fitted CompNet.
        images: At most 100, as an array or as a dict with masks or sizes.
        explanation: Theirs, if you have it already.
        columns: Panels in a row.
        beside: Leave each image as it is, and draw its map to the right of it.

    Returns:
        A figure with a panel for each image.

    >>> overlays(model, images[:2]).savefig("overlays.png")
    """
    images, explanation = _explained(model, images, explanation)
    height, width = images.shape[1:3]
    left, colours = (width + max(1, width // 32), _SCALE) if beside else (0, _TINT)
    canvases = np.pad(images, ((0, 0), (0, 0), (0, left), (0, 0)), constant_values=255)
    figure, panels = _captioned_panels(model, canvases, explanation, columns, 3.0 if beside else 2.3)
    for panel, occlusion in zip(panels, explanation.occlusion, strict=True):
        panel.imshow(
            occlusion, cmap=colours, vmin=0, vmax=1, extent=(left - 0.5, left + width - 0.5, height - 0.5, -0.5)
        )
        if occlusion.min() < 0.5 < occlusion.max():
            panel.contour(left + np.arange(width), np.arange(height), occlusion, [0.5], colors="white", linewidths=1.2)
        panel.set_xlim(-0.5, left + width - 0.5)
    scale = ScalarMappable(Normalize(0, 1), colours)
    figure.colorbar(scale, ax=panels, label="P(hidden)", fraction=0.05, pad=0.02, shrink=0.7, ticks=[0, 0.5, 1])
    return figure


def evidence(
    model: CompNet, images: Inputs, explanation: Explanation | None = None, *, parts: int = 3, columns: int = 4
) -> Figure:
    """Light each cell by its share in the winning score.

    Args:
        model, images, explanation, columns: As for `overlays`.
        parts: How many kernels to mark, of those with the largest shares.

    Returns:
        A figure with a panel for each image.

    >>> evidence(model, images[:2], parts=2).savefig("evidence.png")
    """
    parts = checks.count("parts", parts, 0)
    images, explanation = _explained(model, images, explanation)
    figure, panels = _captioned_panels(model, images, explanation, columns)
    height, width = images.shape[1:3]
    for panel, shares, kernels in zip(panels, explanation.evidence.clip(0), explanation.parts, strict=True):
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


def _explained(model: CompNet, images: Inputs, explanation: Explanation | None) -> tuple[np.ndarray, Explanation]:
    [batch] = read(images if isinstance(images, Mapping) else np.asarray(images), batch_size=sys.maxsize)
    at_most("images", len(batch), MAX_PANELS)
    array = batch.stretched().images
    check_images(array, (*array.shape[1:3], 3))
    explanation = explanation or model.explain(batch.inputs)
    if explanation.occlusion.shape != array.shape[:3]:
        raise ValueError(
            "`explanation` must be that of `images`. "
            f"Received: images of shape {array.shape}, occlusion maps of shape {explanation.occlusion.shape}"
        )
    return as_uint8(array), explanation


def _captioned_panels(
    model: CompNet, images: np.ndarray, explanation: Explanation, columns: int, inches: float = 2.3
) -> tuple[Figure, list[Axes]]:
    columns = min(checks.count("columns", columns), len(images))
    rows = -(-len(images) // columns)
    panel_height = inches * np.clip(images.shape[1] / images.shape[2], 0.3, 2)
    figure = Figure(figsize=(inches * columns + 0.8, (panel_height + 0.6) * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(images))]
    for index, panel in enumerate(panels):
        label = explanation.labels[index]
        verdict = f"{short(model.class_names[label])} {explanation.probabilities[index, label]:.0%}"
        remark = f"{explanation.occluded_fraction[index]:.0%} hidden"
        panel.set_title(f"{verdict}\n{remark}{', rejected' * bool(explanation.rejected[index])}", size=10, **PLAIN)
        panel.imshow(images[index])
        panel.set_axis_off()
    return figure, panels
