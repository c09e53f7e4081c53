"""Carries a fitted head over to one with more classes or fewer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_compnet._core.devices import to_numpy
from keras_compnet._inputs.batches import Batch
from keras_compnet._inputs.reading import warn_if_scaled
from keras_compnet.initialization.features import Extract, Level, extract_levels, select
from keras_compnet.initialization.fit import stacked_coefficients
from keras_compnet.initialization.joint import whiten
from keras_compnet.initialization.mixtures import ClassFit
from keras_compnet.initialization.parts import fit_kernels, fit_occluders, occluder_kernel_count
from keras_compnet.initialization.sampling import Sample
from keras_compnet.initialization.stacked import occluder_examples, progress
from keras_compnet.layers.joint_head import JointHead


def kernels_for_each_class(head: JointHead) -> int:
    total = head.parts[0].num_kernels
    return max(1, (total - occluder_kernel_count(total)) // head.num_classes)


def _copy_unchanged(old: JointHead, new: JointHead) -> None:
    for source, target in zip(old.weights, new.weights, strict=True):
        if source.shape == target.shape and source is not old.novelty.threshold:
            target.assign(to_numpy(source.value))


def keep_classes(old: JointHead, new: JointHead, labels: Sequence[int]) -> None:
    """All kernels stay, since the classes that remain may use any of them."""
    _copy_unchanged(old, new)
    for before, after in zip(old.parts, new.parts, strict=True):
        after.mixtures.scaled_coefficients.assign(to_numpy(before.mixtures.scaled_coefficients.value)[:, :, labels])
        if before.mixtures.kernels_per_class:
            after.mixtures.support.assign(to_numpy(before.mixtures.support.value)[labels])


def append_classes(
    old: JointHead,
    new: JointHead,
    extract: Extract,
    source: Callable[[], Iterable[Batch]],
    names: Sequence[str],
    image_shape: tuple[int, ...],
    occluder_images: Any,
    batch_size: int,
    seed: int,
    verbose: Any,
) -> None:
    """`source` numbers the new classes from zero. Whitening and all that `adapt` calibrated are kept."""
    rng, settings = np.random.default_rng(seed), old.settings
    sample = Sample.of(source(), names, image_shape, rng)
    warn_if_scaled(max(image.max() for image in sample.images))
    surfaces = occluder_examples(image_shape, occluder_images, rng)
    share, by_norm = kernels_for_each_class(old), settings.weight_by_norm
    with progress(sample.total + len(surfaces), verbose) as bar:

        def levels_of(images: Sequence, masks: Sequence | None = None) -> list[Level]:
            return whiten(old, extract_levels(extract, images, masks, batch_size, bar.update))

        levels, occluders = levels_of(sample.images, sample.masks), levels_of(surfaces)
        groups = [select(levels, sample.labels == label) for label in range(len(names))]
        kernels = [
            np.concatenate(
                [
                    to_numpy(part.kernels.directions.value).T,
                    *(fit_kernels(g[level], share, by_norm, rng) for g in groups),
                ]
            )
            for level, part in enumerate(old.parts)
        ]
        support = settings.kernels_per_class
        classes = [ClassFit.of(group, kernels, settings.num_mixtures, support, by_norm, rng) for group in groups]
        for images, labels, masks in sample.rest(source(), 8 * batch_size):
            more = levels_of(images, masks)
            for label in np.unique(labels):
                classes[label].add(select(more, labels == label))

    _copy_unchanged(old, new)
    # Occluders resemble some of the new kernels too. Left as they were, they would lose to the new classes there.
    betas = fit_occluders(occluders, kernels, settings.num_occluders, 2, rng)
    for level, (before, after) in enumerate(zip(old.parts, new.parts, strict=True)):
        after.kernels.directions.assign(kernels[level].T)
        widths = to_numpy(before.kernels.log_concentration.value)
        after.kernels.log_concentration.assign(
            np.pad(widths, (0, after.kernels.log_concentration.shape[0] - len(widths)), "mean")
        )
        after.occluders.set_coefficients(betas[level])
        kept = to_numpy(before.mixtures.coefficients)
        added = stacked_coefficients(classes, level, float(to_numpy(old.smoothing.value)))
        kept = np.pad(kept, [(0, 0)] * 4 + [(0, added.shape[-1] - kept.shape[-1])])
        after.mixtures.set_coefficients(np.concatenate([kept, added], axis=2))
        if support:
            rows = [*to_numpy(before.mixtures.support.value), *(fit.supports[level] for fit in classes)]
            after.mixtures.support.assign(np.array(rows, "float32"))
