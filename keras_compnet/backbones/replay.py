"""Feeds `fit` from a `FeatureCache`."""

import functools
from collections.abc import Callable, Iterable

import keras
import numpy as np

from keras_compnet.backbones.caching import FeatureCache, fingerprint_of
from keras_compnet.structures.batches import Batch, join


class CachedBatches(keras.utils.PyDataset):
    """One pass over some data, replayed as features. In `examples`, cache keys stand for the images."""

    def __init__(
        self,
        cache: FeatureCache,
        extractor: keras.Model,
        source: Iterable[Batch],
        seed: int | None = None,
        steps: int | None = None,
        extras: Callable[[np.ndarray], list[np.ndarray]] = lambda images: [],
    ) -> None:
        """Each pass is reshuffled, unless `seed` is `None`. An epoch is one pass, or the next `steps` batches.

        `extras` gives small arrays that follow the features of some images.
        """
        super().__init__()
        fingerprint, stored, kept = fingerprint_of(extractor), [], []
        for batch in source:
            stored.append(batch.replace(images=np.array(cache.fetch(extractor, fingerprint, batch.images)[0])))
            kept.append(extras(batch.images))
        self.extras = [np.concatenate(parts) for parts in zip(*kept, strict=True)]
        self.cache, self.batch_size, self.examples, self.seed = cache, len(stored[0]), join(stored), seed
        self.per_pass = -(-len(self.examples) // self.batch_size)
        self.steps, self.epoch = steps or self.per_pass, -1

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> tuple:
        passes, at = divmod(max(self.epoch, 0) * self.steps + index, self.per_pass)
        rows = _order(len(self.examples), self.seed, passes)[at * self.batch_size : (at + 1) * self.batch_size]
        batch = self.examples[rows]
        features = *self.cache.load(batch.images.tolist()), *(part[rows] for part in self.extras)
        inputs = {"features": features, **batch.hints}
        return keras.utils.pack_x_y_sample_weight(inputs, batch.labels, batch.sample_weight)

    def on_epoch_begin(self) -> None:
        self.epoch += 1


@functools.lru_cache(2)
def _order(count: int, seed: int | None, passes: int) -> np.ndarray:
    return np.arange(count) if seed is None else np.random.default_rng([seed, passes]).permutation(count)
