"""Explains crops."""

from collections.abc import Callable, Iterable

import numpy as np
from keras import ops
from scipy import special

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks, math
from keras_compnet._core.types import Tensor
from keras_compnet.backbones.caching import FeatureCache, feature_function
from keras_compnet.inference.network import MAPS, Network, Outputs
from keras_compnet.structures.batches import Batch
from keras_compnet.structures.explanations import Explanation

_OUTPUTS = "logits", "mixtures", "occlusion", "presence", "evidence", "parts", "part_similarity", "unknown_score"


def _enlarged(network: Network, occlusion: Tensor) -> Tensor:
    return ops.clip(math.resize(occlusion, network.image_shape[:2]), 0, 1)


def _forward(network: Network, images: Tensor, judged: Tensor, hidden: Tensor = None, sizes: Tensor = None) -> Outputs:
    found = network.forward(images, hidden, sizes, judged, explain=True)
    return {name: found[name] for name in _OUTPUTS} | {"occlusion": _enlarged(network, found["occlusion"])}


def _judge(network: Network, features: Tensor, judged: Tensor, hidden: Tensor = None, sizes: Tensor = None) -> Outputs:
    found = network.judge(features, hidden, sizes, judged, explain=True)
    return {name: found[name] for name in (*_OUTPUTS, *MAPS)}


def _refine(
    network: Network, images: Tensor, maps: Outputs, fence: Tensor, hidden: Tensor = None, sizes: Tensor = None
) -> Tensor:
    return _enlarged(network, network.refine(network.pixels(images, hidden, sizes), maps, fence, hidden, sizes))


def _on_host(outputs: Outputs) -> Outputs:
    found = {name: to_numpy(part) for name, part in outputs.items()}
    checks.finite_scores(found["logits"])
    return found


def unrefined(network: Network, batch: Batch, extract: Callable, judged: np.ndarray | None = None) -> Outputs:
    """The head's outputs and the finder's `fence`, with the features that `extract` gives."""
    cleared, fence = network.before_backbone(batch)
    features = network.head.with_colours(extract(cleared.images), cleared.images)
    return _on_host(network.compiled(_judge)(features, judged, **batch.hints)) | {"fence": fence}


def _hidden_share(occlusion: np.ndarray, presence: np.ndarray) -> np.ndarray:
    rows, columns = map(math.area_matrix, occlusion.shape[1:], presence.shape[1:])
    return np.average(rows @ occlusion @ columns.T, axis=(1, 2), weights=presence).clip(0, 1)


def one_hot_or_none(labels: np.ndarray | None, classes: int) -> np.ndarray | None:
    """One-hot rows for `labels`, if there are any. A label of -1 gives a row of zeros."""
    return None if labels is None else labels[:, None] == np.arange(classes)


def explain(
    network: Network, source: Iterable[Batch], labels: np.ndarray | None, cache: FeatureCache | None
) -> Explanation:
    """The explanation of each image. Its maps are for its class in `labels`, or for its best class if that is -1."""
    extract, outputs, done = feature_function(network.extractor, cache), [], 0
    for batch in source:
        given, done = None if labels is None else labels[done : done + len(batch)], done + len(batch)
        if given is not None and len(given) < len(batch):
            break
        judged = one_hot_or_none(given, network.head.num_classes)
        if cache:
            found = unrefined(network, batch, extract, judged)
            maps = {name: found.pop(name) for name in MAPS}
            found["occlusion"] = network.compiled(_refine)(batch.images, maps, found.pop("fence"), **batch.hints)
        else:
            found = network.compiled(_forward)(batch.images, judged, **batch.hints)
        outputs.append(_on_host(found))
    if labels is not None and done != len(labels):
        raise ValueError(f"`labels` must hold a class for each image. Received: {len(labels)} labels")
    found = {name: np.concatenate([one[name] for one in outputs]) for name in _OUTPUTS}
    logits, mixtures = found.pop("logits"), found.pop("mixtures")
    best = logits.argmax(axis=1)
    return Explanation(
        probabilities=special.softmax(logits, axis=1),
        labels=best,
        mixtures=mixtures[np.arange(done), best if labels is None else np.where(labels < 0, best, labels)],
        occluded_fraction=_hidden_share(found["occlusion"], found["presence"]),
        rejected=found["unknown_score"] > to_numpy(network.head.novelty.threshold),
        **found,
    )


def of_no_images(network: Network) -> Explanation:
    """The shapes and types of a result, without its rows."""
    with network.on_one_device() as local:
        one = explain(local, [Batch(np.zeros((1, *network.image_shape), "uint8"))], None, None)
    return Explanation(**{name: part[:0] for name, part in vars(one).items()})
