"""Sets the rejection threshold, and carries it through training, which moves the unknown score."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from keras_compnet._backend.devices import from_first_process, to_numpy
from keras_compnet.backbones.caching import FeatureCache
from keras_compnet.inference.explaining import explain
from keras_compnet.inference.network import Network
from keras_compnet.structures.batches import Batch, in_groups, join
from keras_compnet.training.source import Source


def _scores(network: Network, batches: Iterable[Batch], cache: FeatureCache | None = None) -> np.ndarray:
    # It goes batch by batch, since the maps of a whole set may not fit in memory.
    with network.on_one_device() as local:
        return np.concatenate([explain(local, [batch], None, cache).unknown_score for batch in batches])


def set_threshold(network: Network, batches: Iterable[Batch], rate: float) -> None:
    """The split-conformal quantile, whose false rejection rate holds for new images and not only for these."""
    scores = _scores(network, batches)
    rank = int(np.ceil((len(scores) + 1) * (1 - rate) - 1e-9))
    if rank > len(scores):
        raise ValueError(
            f"A false rejection rate of {rate} needs at least {int(np.ceil(1 / rate - 1e-9)) - 1} validation "
            f"images. Add some or raise the rate. Received: {len(scores)} images"
        )
    network.head.novelty.threshold.assign(np.sort(scores)[rank - 1])
    network.head.novelty.rate.assign(rate)


def _quantile(network: Network, sample: Sequence[Batch], source: Source) -> float:
    """The score above which the user's share of false rejections lies, in `sample`."""
    scores = _scores(network, map(join, in_groups(sample, source.batch_size)), source.cache)
    return float(from_first_process(np.quantile(scores, 1 - to_numpy(network.head.novelty.rate))))


def threshold_keeper(network: Network, sample: Sequence[Batch], source: Source) -> Callable[[Network], None]:
    """A function that sets the threshold again once the network has changed.

    The validation images are gone, so the threshold moves as far as the scores of a `sample` of the training images
    do. Scores that began above it may fall only because unfamiliar images were learnt, so it waits for them to pass it.
    """
    if (threshold := network.head.novelty.rejection_threshold) is None:
        return lambda _: None
    if not sample:
        return lambda changed: changed.head.novelty.threshold.assign(threshold)
    before, is_stale = _quantile(network, sample, source), bool(to_numpy(network.head.stale))

    def keep(changed: Network) -> None:
        after = _quantile(changed, sample, source)
        # Steps such as `train_on_batch` moved the scores unseen. The threshold must at least accept their own images.
        lowest = after if is_stale else min(after, threshold)
        changed.head.novelty.threshold.assign(max(threshold + after - before, lowest))

    return keep
