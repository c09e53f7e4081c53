"""What `CompNet.explain` returns, and how it is computed."""

from collections.abc import Iterable
from dataclasses import dataclass

import keras
import numpy as np
from scipy import special

from keras_compnet._core import checks, devices
from keras_compnet._core.math import interpolation_matrix
from keras_compnet._core.types import Tensor
from keras_compnet._inputs import framing
from keras_compnet._inputs.batches import Batch
from keras_compnet.backbones.caching import FeatureCache, feature_function
from keras_compnet.inference.search import best_of_views
from keras_compnet.layers.compnet_head import CompNetHead


@dataclass(frozen=True)
class Explanation:
    """NumPy arrays with a row for each image. `(H, W)` is the image and `(h, w)` the finest feature grid."""

    probabilities: np.ndarray  # (N, classes)
    labels: np.ndarray  # (N,)
    mixtures: np.ndarray  # (N,), the winning class's viewpoint
    occlusion: np.ndarray  # (N, H, W), the probability that a pixel is hidden
    occluded_fraction: np.ndarray  # (N,), the mean of `occlusion`
    evidence: np.ndarray  # (N, h, w), what each cell adds to the winning score
    parts: np.ndarray  # (N, h, w), the closest kernel of `heads[0]`
    part_similarity: np.ndarray  # (N, h, w), its cosine
    unknown_score: np.ndarray  # (N,), high if this is none of the classes or too little is visible
    rejected: np.ndarray  # (N,), whether that score is above the model's `rejection_threshold`


class _HeadModel(keras.Model):
    """Gives the head's outputs a compiled predict function on any backend."""

    def __init__(self, head: CompNetHead, frame: tuple[int, ...]) -> None:
        super().__init__(dtype="float32", name="explainer")
        self.head, self.frame = head, frame
        self.built = True

    def call(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        extents = framing.extents_of(inputs["sizes"], self.frame) if "sizes" in inputs else None
        view = inputs["view"][0] if "view" in inputs else None
        return self.head.details(list(inputs["features"]), inputs.get("hidden"), extents, view, explain=True)


class Explainer:
    """Keeps its compiled functions between calls."""

    def __init__(self, extractor: keras.Model, head: CompNetHead) -> None:
        self.extractor, self.frame = extractor, tuple(extractor.inputs[0].shape[1:3])
        self.head = _HeadModel(head, self.frame)

    def __call__(
        self, source: Iterable[Batch], cache: FeatureCache | None, search: bool, threshold: float | None
    ) -> Explanation:
        extract = feature_function(self.extractor, cache)

        def run(batch: Batch) -> dict[str, np.ndarray]:
            inputs: dict = {name: part.astype("float32") for name, part in batch.hints.items()}
            inputs["features"] = tuple(extract(batch.images))
            if not search:
                return devices.predict_once(self.head, inputs)
            rows = len(batch), 1
            return best_of_views(lambda view: devices.predict_once(self.head, inputs | {"view": np.tile(view, rows)}))

        outputs = [run(batch) for batch in source]
        joined = {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}
        checks.finite_scores(joined["logits"])
        return _explanation(joined, self.frame, threshold)


def rejection_threshold(scores: np.ndarray, rate: float) -> float:
    """The split-conformal quantile, whose false rejection rate holds for new images and not only for these."""
    rank = int(np.ceil((len(scores) + 1) * (1 - rate) - 1e-9))
    if rank > len(scores):
        raise ValueError(
            f"A false rejection rate of {rate} needs at least {int(np.ceil(1 / rate - 1e-9)) - 1} validation "
            f"images. Add some or raise the rate. Received: {len(scores)} images"
        )
    return float(np.sort(scores)[rank - 1])


def _explanation(outputs: dict[str, np.ndarray], image_shape: tuple[int, ...], threshold: float | None) -> Explanation:
    labels, cells = outputs["logits"].argmax(axis=1), outputs["occlusion"]
    rows, columns = (interpolation_matrix(cells.shape[axis + 1], image_shape[axis]) for axis in (0, 1))
    occlusion = rows @ cells @ columns.T
    np.clip(occlusion, 0, 1, out=occlusion)
    return Explanation(
        probabilities=special.softmax(outputs["logits"], axis=1),
        labels=labels,
        mixtures=outputs["mixtures"][np.arange(len(labels)), labels],
        occlusion=occlusion,
        occluded_fraction=occlusion.mean(axis=(1, 2)),
        evidence=outputs["evidence"],
        parts=outputs["parts"],
        part_similarity=outputs["part_similarity"],
        unknown_score=outputs["unknown_score"],
        rejected=outputs["unknown_score"] > (np.inf if threshold is None else threshold),
    )
