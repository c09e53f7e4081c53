"""The images and patches behind kernels and mixtures."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from keras_compnet._core import checks
from keras_compnet._core.types import DataSource, Labels
from keras_compnet._inputs.class_order import in_order_of
from keras_compnet._inputs.labels import class_indices
from keras_compnet._inputs.reading import read
from keras_compnet.backbones.caching import FeatureCache
from keras_compnet.models.compnet import CompNet
from keras_compnet.plots.common import MAX_PANELS, PLAIN, at_most, short
from keras_compnet.structures.explanations import Explanation
from keras_compnet.structures.letterbox import as_uint8

_MAX_ROW_LENGTH = 16
_TILE = 96


def kernel_patches(
    model: CompNet,
    x: DataSource,
    *,
    kernels: int | Sequence[int] = 10,
    count: int = 8,
    steps: int | None = None,
    cache: FeatureCache | None = None,
) -> Figure:
    """Show the patches closest to kernels of the finest head, at most one from an image.

    Args:
        model: A fitted CompNet.
        x: Images, or a batched dataset.
        kernels: Kernel numbers, or how many to take of those that carry the most evidence.
        count: Patches in a row, at most 16.
        steps: The most batches to read from a dataset.
        cache: Keeps the backbone's features.

    Returns:
        A figure with a row for each kernel.

    >>> kernel_patches(model, images, kernels=3).savefig("kernels.png")
    """
    total = model.heads[0].num_kernels
    count = at_most("count", checks.count("count", count), _MAX_ROW_LENGTH)
    listed = [checks.count("kernels", kernel, 0) for kernel in np.ravel(kernels)] if np.ndim(kernels) else None
    if listed is not None and not 0 <= max(listed, default=-1) < total:
        raise ValueError(f"`kernels` must list numbers from 0 to {total - 1}. Received: kernels={kernels!r}")
    wanted = at_most("kernels", len(listed) if listed else checks.count("kernels", kernels), MAX_PANELS)

    best: defaultdict[int, list] = defaultdict(list)
    totals = np.zeros(total)
    for index, (image, _, found, at) in enumerate(_explain_each(model, x, None, steps, cache, False)):
        parts, similarity = found.parts[at], found.part_similarity[at]
        totals += np.bincount(parts.ravel(), found.evidence[at].clip(0).ravel(), total)
        for kernel in np.intersect1d(parts, listed or parts).tolist():
            cell = np.unravel_index(np.argmax(np.where(parts == kernel, similarity, -np.inf)), parts.shape)
            _keep_best(best[kernel], count, float(similarity[cell]), index, _patch(image, cell, parts.shape))
    chosen = listed or sorted(best, key=lambda kernel: -totals[kernel])[:wanted]
    rows = [(f"kernel {k}\n{totals[k] / (totals.sum() or 1):.1%} of evidence", best[k]) for k in chosen]
    return _tile_rows(rows, count)


def mixture_images(
    model: CompNet,
    x: DataSource,
    y: Labels | None = None,
    *,
    classes: Sequence[str] | None = None,
    count: int = 8,
    steps: int | None = None,
    cache: FeatureCache | None = None,
) -> Figure:
    """Show the least hidden images that each viewpoint mixture won.

    Args:
        y: Labels. Where they are known, misclassified images are left out.
        classes: Names of the classes to show. By default, all.
        model, x, count, steps, cache: As for `kernel_patches`.

    Returns:
        A figure with a row for each mixture of each class.

    >>> mixture_images(model, images, labels, classes=["bus"]).savefig("mixtures.png")
    """
    count = at_most("count", checks.count("count", count), _MAX_ROW_LENGTH)
    names = model.class_names if classes is None else checks.class_names(classes)
    labels = [model.class_names.index(checks.one_of("classes", name, model.class_names)) for name in names]
    pairs = [(label, mixture) for label in labels for mixture in range(model.heads[0].num_mixtures)]
    if not 0 < len(pairs) <= MAX_PANELS:
        raise ValueError(
            f"A figure holds 1 to {MAX_PANELS} mixtures; choose some with `classes`. Received: {len(pairs)} mixtures"
        )
    best: dict[tuple[int, int], list] = {pair: [] for pair in pairs}
    sizes = dict.fromkeys(pairs, 0)
    for index, (image, truth, found, at) in enumerate(_explain_each(model, x, y, steps, cache, True)):
        pair = (int(found.labels[at]), int(found.mixtures[at]))
        if pair in best and truth in (None, pair[0]):
            sizes[pair] += 1
            _keep_best(best[pair], count, -float(found.occluded_fraction[at]), index, image)
    rows = [(f"{short(model.class_names[c])}\nmixture {m} (n = {sizes[c, m]})", best[c, m]) for c, m in pairs]
    return _tile_rows(rows, count)


def _explain_each(
    model: CompNet, x: DataSource, y: Labels | None, steps: int | None, cache: FeatureCache | None, labelled: bool
) -> Iterator[tuple[np.ndarray, int | None, Explanation, int]]:
    """Yields (image, label, its batch's explanation, its place in the batch), holding one batch at a time."""
    for batch in read(in_order_of(model.class_names, x) if labelled else x, y, steps=steps):
        found = model.explain(batch.inputs, cache=cache)
        labels = None if batch.labels is None or not labelled else class_indices(batch.labels, model.num_classes)
        for at, image in enumerate(as_uint8(batch.stretched().images)):
            yield image, None if labels is None else int(labels[at]), found, at


def _patch(image: np.ndarray, cell: tuple, grid: tuple) -> np.ndarray:
    """Three cells by three around `cell`, moved inwards at the border."""
    window = []
    for position, cells, pixels in zip(cell, grid, image.shape[:2], strict=True):
        size = min(pixels, round(3 * pixels / cells))
        start = min(max(round((position - 1) * pixels / cells), 0), pixels - size)
        window.append(slice(start, start + size))
    return image[tuple(window)]


def _keep_best(heap: list, count: int, score: float, index: int, picture: np.ndarray) -> None:
    # The index breaks ties, so pictures are never compared. Copying lets the batch be freed.
    (heapq.heappush if len(heap) < count else heapq.heappushpop)(heap, (score, -index, picture.copy()))


def _tile_rows(rows: list[tuple[str, list]], count: int) -> Figure:
    """A figure of all tiles as one mosaic, since an `Axes` for each tile takes seconds to lay out."""
    pitch = _TILE + 4
    mosaic = Image.new("RGB", (count * pitch, len(rows) * pitch), "white")
    for row, (_, heap) in enumerate(rows):
        for column, (*_, picture) in enumerate(sorted(heap, reverse=True)):
            mosaic.paste(Image.fromarray(picture).resize((_TILE, _TILE)), (column * pitch + 2, row * pitch + 2))
    figure = Figure(figsize=(0.9 * count + 1.7, 0.9 * len(rows) + 0.1), layout="compressed")
    axes = figure.add_subplot(frameon=False, xticks=[])
    axes.imshow(mosaic, extent=(0, count, len(rows), 0))
    axes.set_yticks(np.arange(len(rows)) + 0.5, [label for label, _ in rows], size=9, **PLAIN)
    axes.tick_params(length=0)
    for row, (_, heap) in enumerate(rows):
        if not heap:
            axes.text(0.1, row + 0.5, "unused", color="grey", verticalalignment="center")
    return figure
