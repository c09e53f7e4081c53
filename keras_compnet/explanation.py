"""What `CompNet.explain` returns."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from keras_compnet.math import interpolation_matrix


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


def explanation_of(
    outputs: dict[str, np.ndarray], image_shape: tuple[int, ...], threshold: float | None
) -> Explanation:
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
