"""Streams of test images, clean and occluded, one image at a time."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_compnet._inputs.batches import batches
from keras_compnet.occlusion.generator import KINDS, Cover, OcclusionGenerator, checked_image

CLEAN, REAL = "clean", "real"
Cell = tuple[str, str]  # level, kind


class Sample(NamedTuple):
    source: int
    image: np.ndarray
    label: int
    cell: Cell = (CLEAN, CLEAN)
    object_mask: np.ndarray | None = None
    hidden: np.ndarray | None = None


def _checked_labels(labels: np.ndarray | None) -> np.ndarray:
    if labels is None:
        raise ValueError("Labels are needed: pass `y`, or a dataset of (images, labels). Received: y=None")
    if labels.ndim == 2:
        labels = labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "buif" or not ((labels >= 0) & (labels % 1 == 0)).all():
        raise ValueError(f"Labels must be class numbers from 0, or one-hot rows. Received: y={labels[:8]!r}")
    return labels.astype(int)


def read(x: Any, y: Any, batch_size: int, object_masks: Any = None) -> Iterator[Sample]:
    count = 0
    for images, labels in batches(x, y, batch_size):
        if not count and images.dtype.kind == "f" and 0 < images.max() <= 1:
            raise ValueError(
                "Images must be RGB in 0..255, as the occluders are; do any scaling inside the model. "
                f"Received: max={images.max()}"
            )
        for image, label in zip(images, _checked_labels(labels), strict=True):
            mask: Any = None if object_masks is None or count >= len(object_masks) else object_masks[count]
            if object_masks is not None and np.shape(mask) != image.shape[:2]:
                raise ValueError(
                    f"`object_masks` must hold one mask of shape {image.shape[:2]} for each image. "
                    f"Received: {len(object_masks)} masks, with shape={np.shape(mask)} for image {count}"
                )
            yield Sample(count, checked_image(image), int(label), object_mask=mask)
            count += 1
    if not count:
        raise ValueError("At least one image is needed. Received: an empty dataset")
    if object_masks is not None and len(object_masks) != count:
        raise ValueError(
            f"`object_masks` must hold one mask for each of the {count} images. Received: {len(object_masks)} masks"
        )


def subset(samples: Iterable[Sample], size: int, seed: int) -> list[Sample]:
    """A uniform reservoir sample: the first images of a folder would all be of one class."""
    rng, kept = np.random.default_rng(seed), list[Sample]()
    for seen, sample in enumerate(samples):
        slot = seen if seen < size else int(rng.integers(seen + 1))
        if slot < size:
            # A view would keep its whole batch in memory.
            kept[slot : slot + 1] = [sample._replace(image=sample.image.copy())]
    return sorted(kept, key=lambda sample: sample.source)


def deal(kinds: Iterable[str], levels: Iterable[str], seed: int) -> Iterator[Cell]:
    """The cells in a shuffled order that repeats, so that each gets an equal share of the images."""
    cells = list(itertools.product(levels, kinds))
    return itertools.cycle([cells[index] for index in np.random.default_rng(seed).permutation(len(cells))])


def occlude(sample: Sample, cell: Cell, cover: Cover, generator: OcclusionGenerator, *key: int) -> Sample:
    """The occluder does not depend on the batch size, on the other cells or on the generator's earlier use."""
    key = (*key, sample.source, KINDS.index(cell[1]), zlib.crc32(cell[0].encode()))
    image, hidden = generator.occlude(sample.image, cell[1], cover, sample.object_mask, key=key)
    return sample._replace(image=image, cell=cell, hidden=hidden)


def batched(samples: Iterable[Sample], size: int) -> Iterator[tuple[np.ndarray, list[Sample]]]:
    stream = iter(samples)
    while batch := list(itertools.islice(stream, size)):
        yield np.stack([sample.image for sample in batch]), batch
