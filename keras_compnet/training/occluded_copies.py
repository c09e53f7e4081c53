"""Occluded copies of training images, from which the discriminant learns in each step beside the batch.

They pass the frozen backbone and the head once, before the epochs. Only the correction's small product is repeated.
"""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import ops
from tqdm.auto import tqdm

from keras_compnet._backend.devices import from_first_process, to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet._inputs.labels import class_indices
from keras_compnet.backbones.caching import feature_function
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.inference.network import Network
from keras_compnet.initialization.driver import FEW_IMAGES
from keras_compnet.occlusion.layer import occlusion_suspended
from keras_compnet.occlusion.recipes import SOLID
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.structures.batches import Batch, in_groups, join
from keras_compnet.training.census import Census, pixel_hash
from keras_compnet.training.source import Source

TERM = "occluded_loss"
_MAX_COPIES, _COPIES_PER_STEP, _WEIGHT = 2048, 32, 0.5


class OccludedCopies:
    """What one `fit` needs beside the model. None of it is saved."""

    def __init__(self, arrays: Sequence[np.ndarray], step: int) -> None:
        """`arrays` are the correction's inputs, the logits without it, the labels and the weights."""
        self.variables = [
            keras.Variable(
                np.asarray(one, "float32"), dtype="float32", trainable=False, aggregation="only_first_replica"
            )
            for one in (*arrays, step % len(arrays[0]))
        ]
        self.step, self.trackers = self.variables[-1], [keras.metrics.Mean(name=TERM, dtype="float32")]

    def loss(self, head: CompNetHead) -> Tensor:
        """An estimate from the next few copies."""
        count = self.variables[0].shape[0]
        rows = (
            ops.cast(self.step, "int32") % count * _COPIES_PER_STEP + ops.arange(_COPIES_PER_STEP, dtype="int32")
        ) % count
        inputs, logits, labels, weights = (ops.take(one, rows, axis=0) for one in self.variables[:-1])
        logits = logits + head.discriminant.learnt(inputs) + head.class_prior.adjustment
        errors = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        return ops.mean(weights * errors)


def _described(network: Network, features: Tensor, hidden: Tensor = None, sizes: Tensor = None) -> list[Tensor]:
    found, discriminant = network.judge(features, hidden, sizes), network.head.discriminant
    inputs = discriminant.terms(found["regions"])[1]
    return [inputs, found["logits"] - discriminant.learnt(inputs)]


def _copies(source: Source, photos: Sequence[np.ndarray], share: float) -> Iterator[Batch]:
    """Each copy depends on its image alone, so that a cache knows it in a later `fit`, however that is shuffled."""
    for one in (one for batch in source.read() for one in batch):
        if one.weight > 0 and (key := pixel_hash(one)) / 2**32 < share:
            sampler = OccluderSampler(np.random.default_rng([source.seed, key]), source.occluders.held_pictures, photos)
            yield one.occluded(*sampler.occlude(one.cropped().images[0], SOLID)).replace(sources=np.array([key]))


@occlusion_suspended()
def describe_copies(
    network: Network, source: Source, census: Census, share: float, class_weights: np.ndarray
) -> list[np.ndarray]:
    """The arrays of `OccludedCopies` for a `share` of the images, or none if the model would not learn from them."""
    head, images = network.head, census.counts.sum()
    learns = head.discriminant and head.discriminant.trainable_weights and head.num_classes > 1
    if not (learns and share and census.photos and images >= FEW_IMAGES) or network.extractor.trainable_weights:
        return []
    share, found = min(share, _MAX_COPIES / images), []
    copies = tqdm(_copies(source, census.photos, share), "occluded copies", disable=not source.verbose)
    with network.on_one_device() as local:
        extract = feature_function(local.extractor, source.cache)
        for batch in map(join, in_groups(copies, source.batch_size)):
            cleared, labels = local.before_backbone(batch)[0].images, class_indices(batch.labels, head.num_classes)
            described = local.compiled(_described)(local.head.with_colours(extract(cleared), cleared), **batch.hints)
            weights = class_weights[labels] * [one.weight for one in batch]
            found.append([batch.sources, *map(to_numpy, described), labels, weights])
    if not found:
        return []
    keys, *arrays, weights = map(np.concatenate, zip(*found, strict=True))
    # In the order of their hashes the classes are mixed. All processes need as many copies as the first one has.
    rows = np.unique(keys, return_index=True)[1][:_MAX_COPIES]
    rows = np.resize(rows, int(from_first_process(np.array(len(rows)))))
    # Over an epoch, each copy counts as `_WEIGHT` training images.
    return from_first_process([one[rows] for one in (*arrays, weights * _WEIGHT * len(rows) / images)])
