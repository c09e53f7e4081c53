"""What `CompNet.explain` returns, and how it is computed."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_compnet._core import checks
from keras_compnet._core.math import interpolation_matrix
from keras_compnet._core.types import Tensor
from keras_compnet._inputs import framing
from keras_compnet._inputs.batches import Batch
from keras_compnet.backbones.caching import FeatureCache, feature_function
from keras_compnet.inference.search import Outputs, best_of_views
from keras_compnet.inference.stages import Compiled, FenceRemover, Stages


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


class Seen(NamedTuple):
    """A batch that has passed the backbone, which the head can judge any number of times."""

    batch: Batch
    features: tuple[np.ndarray, ...]
    fence: np.ndarray | None

    def row(self, index: int) -> "Seen":
        rows = slice(index, index + 1)
        return Seen(
            self.batch[rows], tuple(x[rows] for x in self.features), None if self.fence is None else self.fence[rows]
        )


class Explainer:
    """Keeps its compiled functions between calls."""

    def __init__(self, stages: Stages) -> None:
        self.stages, self.frame = stages, tuple(stages.extractor.inputs[0].shape[1:3])
        self.without_fences, self.head = FenceRemover(stages.finder), Compiled(stages.head, self._details)
        self.refiner = None if stages.refiner is None else Compiled(stages.refiner, stages.refiner.refine)

    def _details(
        self, features: Tensor, hidden: Tensor = None, sizes: Tensor = None, view: Tensor = None, judged: Tensor = None
    ) -> Outputs:
        extents = None if sizes is None else framing.extents_of(sizes, self.frame)
        return self.stages.head.details(
            list(features), hidden, extents, None if view is None else view[0], True, judged
        )

    def looker(self, cache: FeatureCache | None) -> Callable[[Batch], Seen]:
        extract = feature_function(self.stages.extractor, cache)

        def look(batch: Batch) -> Seen:
            cleared, fence = self.without_fences(batch)
            return Seen(batch, tuple(extract(cleared.images)), fence)

        return look

    def judge(self, seen: Seen, labels: np.ndarray | None = None, search: bool = False, refine: bool = True) -> Outputs:
        """For the classes `labels`, unless -1. Without `refine`, the head's map and the finder's are given apart."""
        batch, features, fence = seen
        judged = None if labels is None else labels[:, None] == np.arange(self.stages.head.num_classes)
        head = functools.partial(self.head.run, features=features, judged=judged, **batch.hints)
        found = best_of_views(lambda view: head(view=np.tile(view, (len(batch), 1))), judged) if search else head()
        checks.finite_scores(found["logits"])
        if not refine:
            return found if fence is None else found | {"fence": fence}
        return found | {"occlusion": self.refined(seen, found["occlusion"])}

    def refined(self, seen: Seen, coarse: np.ndarray) -> np.ndarray:
        if self.refiner is None or self.stages.learnt().refiner is None:
            return coarse
        return self.refiner.run(images=seen.batch.images, coarse=coarse, fence=seen.fence, **seen.batch.hints)

    def outputs(
        self,
        source: Iterable[Batch],
        cache: FeatureCache | None,
        search: bool,
        refine: bool,
        labels: np.ndarray | None = None,
    ) -> Outputs:
        look, outputs, done = self.looker(cache), [], 0
        for batch in source:
            given, done = None if labels is None else labels[done : done + len(batch)], done + len(batch)
            if given is not None and len(given) < len(batch):
                break
            outputs.append(self.judge(look(batch), given, search, refine))
        if labels is not None and done != len(labels):
            raise ValueError(f"`labels` must hold a class for each image. Received: {len(labels)} labels")
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    def __call__(
        self,
        source: Iterable[Batch],
        cache: FeatureCache | None,
        search: bool,
        threshold: float | None,
        labels: np.ndarray | None,
    ) -> Explanation:
        return _explanation(self.outputs(source, cache, search, True, labels), self.frame, threshold, labels)


def rejection_threshold(scores: np.ndarray, rate: float) -> float:
    """The split-conformal quantile, whose false rejection rate holds for new images and not only for these."""
    rank = int(np.ceil((len(scores) + 1) * (1 - rate) - 1e-9))
    if rank > len(scores):
        raise ValueError(
            f"A false rejection rate of {rate} needs at least {int(np.ceil(1 / rate - 1e-9)) - 1} validation "
            f"images. Add some or raise the rate. Received: {len(scores)} images"
        )
    return float(np.sort(scores)[rank - 1])


def _explanation(
    outputs: Outputs, image_shape: tuple, threshold: float | None, given: np.ndarray | None
) -> Explanation:
    labels, cells = outputs["logits"].argmax(axis=1), outputs["occlusion"]
    rows, columns = (interpolation_matrix(cells.shape[axis + 1], image_shape[axis]) for axis in (0, 1))
    occlusion = rows @ cells @ columns.T
    np.clip(occlusion, 0, 1, out=occlusion)
    return Explanation(
        probabilities=special.softmax(outputs["logits"], axis=1),
        labels=labels,
        mixtures=outputs["mixtures"][
            np.arange(len(labels)), labels if given is None else np.where(given < 0, labels, given)
        ],
        occlusion=occlusion,
        occluded_fraction=occlusion.mean(axis=(1, 2)),
        evidence=outputs["evidence"],
        parts=outputs["parts"],
        part_similarity=outputs["part_similarity"],
        unknown_score=outputs["unknown_score"],
        rejected=outputs["unknown_score"] > (np.inf if threshold is None else threshold),
    )
