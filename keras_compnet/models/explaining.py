"""`CompNet.explain`, and the threshold for its unknown score."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import DataSource, Labels, Masks
from keras_compnet._inputs import reading
from keras_compnet._inputs.labels import judged_classes
from keras_compnet.backbones.caching import Cache, as_cache
from keras_compnet.inference.explanation import Explanation, rejection_threshold
from keras_compnet.models.adapting import require_adapted, warn_if_stale
from keras_compnet.models.copying import explainer_of

if TYPE_CHECKING:
    from keras_compnet.models.compnet import CompNet


def _is_empty(x: DataSource) -> bool:
    images: Any = x.get("images") if isinstance(x, Mapping) else x
    if isinstance(images, list | tuple):
        return not images
    return reading.is_array(images) and tuple(np.shape(images))[:1] == (0,)


def explain(
    self: CompNet,
    x: DataSource,
    *,
    labels: Labels | None = None,
    hidden: Masks | None = None,
    search: bool = False,
    batch_size: int = 32,
    cache: Cache = None,
) -> Explanation:
    """Classify images, and show where each is hidden and where its evidence lies.

    Args:
        x: Images, or a batched dataset.
        labels: Each image's class, as a number or a name, or -1 if it is not known. The maps and the unknown score
            are then those of that class. `labels` and `probabilities` in the result stay the model's own.
        search: Also try shifted and scaled views of each image, for crops that are not tight.
        hidden, batch_size, cache: As for `adapt`.

    Returns:
        An `Explanation` with a row for each image.

    >>> model.explain(images[:2]).occlusion.shape
    (2, 32, 32)
    """
    require_adapted(self)
    warn_if_stale(self)
    if _is_empty(x):
        # The shapes and types of a result, without its rows.
        one = self.explain(np.zeros((1, *self.image_shape), "uint8"))
        return Explanation(**{name: part[:0] for name, part in vars(one).items()})
    with explainer_of(self) as explainer:
        source = self._intake.for_backbone(self._intake.inputs(x, hidden), None, batch_size, labelled=False)
        return explainer(
            source, as_cache(cache), search, self.rejection_threshold, judged_classes(labels, self.class_names)
        )


def calibrate_rejection(
    self: CompNet, x: DataSource, y: Labels | None = None, *, false_rejection_rate: float = 0.05
) -> None:
    """Set `rejection_threshold`, above which `explain` marks an image as rejected.

    Args:
        x, y: Validation images of known classes. Labels are not needed.
        false_rejection_rate: Images like these are then rejected at most at this rate, on average.

    >>> model.calibrate_rejection(draw_objects(30, size=32, num_classes=3, seed=1)[0], false_rejection_rate=0.1)
    >>> model.explain(np.full((1, 32, 32, 3), 255)).rejected.tolist()
    [True]
    """
    rate = checks.between("false_rejection_rate", false_rejection_rate, 0, 1)
    # Batch by batch, since the maps of a whole set may not fit in memory.
    source = self._intake.read(self._intake.inputs(x), labelled=False)
    scores = np.concatenate([self.explain(batch.inputs).unknown_score for batch in source])
    self.head.novelty.threshold.assign(rejection_threshold(scores, rate))
