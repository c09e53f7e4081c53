"""Streams of test images, clean and occluded, as batches of one image."""

import itertools
import zlib
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from keras_compnet._core.types import DataSource, Labels, Masks, Shape
from keras_compnet._inputs import reading
from keras_compnet._inputs.labels import class_indices
from keras_compnet.occlusion.generator import KINDS, OcclusionGenerator, checked_image
from keras_compnet.occlusion.recipes import Cover
from keras_compnet.structures import batches
from keras_compnet.structures.batches import Batch

CLEAN, REAL = "clean", "real"
Cell = tuple[str, str]  # level, kind


def letterbox_of(*models: keras.Model) -> Shape | None:
    """The shape that crops are padded to, if one of the models keeps their aspect ratio."""
    return next((one.image_shape for one in models if getattr(getattr(one, "settings", 0), "keep_aspect", 0)), None)


def read(x: DataSource, y: Labels | None, batch_size: int, object_masks: Masks | None = None) -> Iterator[Batch]:
    """The checked images, one at a time, each with its index in `sources`."""
    count = 0
    for batch in reading.read(x, y, batch_size):
        nothing = np.broadcast_to(False, batch.images.shape[:3])
        for one in batch.replace(labels=class_indices(batch.labels), true_masks=nothing):
            size = checked_image(one.images[0]).shape[:2]
            mask = None if object_masks is None else np.asarray(object_masks[count : count + 1]) != 0
            if mask is not None and mask.shape != (1, *size):
                raise ValueError(
                    f"`object_masks` must hold one mask of shape {size} for each image. "
                    f"Received: shape={mask.shape[1:] if len(mask) else None} for image {count}"
                )
            yield one.replace(object_masks=mask, sources=np.array([count]))
            count += 1
    if object_masks is not None and (masks := len(object_masks)) != count:
        raise ValueError(f"`object_masks` must hold one mask for each of the {count} images. Received: {masks} masks")


def subset(images: Iterable[Batch], size: int, seed: int) -> Batch:
    """A uniform sample in the source's order. The first images would not do, since a folder's are all of one class."""
    unweighted = (one.replace(sample_weight=None) for one in images)
    kept = batches.join(batches.reservoirs(unweighted, size, np.random.default_rng(seed))[0])
    return kept[np.argsort(kept.parts["sources"])]


def shuffled_cycle(kinds: Iterable[str], levels: Iterable[str], seed: int) -> Iterator[Cell]:
    """The cells in a shuffled order that repeats, so that each gets an equal share of the images."""
    cells = list(itertools.product(levels, kinds))
    return itertools.cycle([cells[index] for index in np.random.default_rng(seed).permutation(len(cells))])


def occlude(one: Batch, cell: Cell, cover: Cover, generator: OcclusionGenerator, *key: int) -> Batch:
    """An occluded copy, which does not depend on the batch size, the other cells or the generator's earlier use."""
    key = (*key, int(one.parts["sources"][0]), KINDS.index(cell[1]), zlib.crc32(cell[0].encode()))
    crop = one.cropped()
    region = None if crop.object_masks is None else crop.object_masks[0]
    return one.occluded(*generator.occlude(crop.images[0], cell[1], cover, region, key=key))
