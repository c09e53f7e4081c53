"""A sample of the training images, for the networks that judge pixels."""

import heapq
import math

import numpy as np

from keras_compnet._core.types import Shape
from keras_compnet._inputs import sketch
from keras_compnet.initialization.sampling import weighted_crops
from keras_compnet.occlusion.layer import occlusion_suspended
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch
from keras_compnet.training.source import Source

_PHOTOS = 256


def _lot(one: Batch) -> float:
    """Drawn from the pixels, so that a resumed run, whose data is shuffled otherwise, gets the same sample."""
    return -math.log(float(sketch.hash_of(one)) + 1e-12) / one.weight


@occlusion_suspended()
def sample_photos(source: Source, image_shape: Shape) -> list[np.ndarray]:
    # Copies, since a view would keep its whole batch in memory.
    sample = heapq.nsmallest(_PHOTOS, (one[[0]] for one in weighted_crops(source.read())), key=_lot)
    return [letterbox.resize(one.images[0], image_shape) for one in sample]
