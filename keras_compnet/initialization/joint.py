"""`adapt` for the head of a `CompNet`: whiten, calibrate on a held-out part, then fit on everything."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_compnet._core.devices import to_numpy
from keras_compnet._inputs.batches import Batch
from keras_compnet._inputs.reading import warn_if_scaled
from keras_compnet.initialization.calibration import HeldOut, calibrate
from keras_compnet.initialization.features import Extract, Level, extract_levels, fit_whitening, select
from keras_compnet.initialization.fit import Fit
from keras_compnet.initialization.sampling import Sample
from keras_compnet.initialization.stacked import occluder_examples, progress
from keras_compnet.layers.joint_head import JointHead
from keras_compnet.synthetic.training import occluded_copy

_HELD_OUT, _OCCLUDED_COPIES, _COPIES_EACH = 192, 288, 6


def hold_out(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Up to a quarter of each class."""
    rows = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    return rng.permutation(np.concatenate([group[: len(group) // 4] for group in rows]))[:_HELD_OUT]


def whiten(head: JointHead, levels: Sequence[Level]) -> list[Level]:
    if not head.settings.whiten:
        return list(levels)
    return [
        level.whitened(to_numpy(layer.centre.value), to_numpy(layer.projection.value))
        for level, layer in zip(levels, head.whitenings, strict=True)
    ]


def fit_head(
    head: JointHead,
    levels: list[Level],
    labels: np.ndarray,
    occluders: list[Level],
    held: np.ndarray,
    copies: list[Level],
    sources: np.ndarray,
    rng: np.random.Generator,
) -> Fit:
    """`copies` are occluded versions of the rows `sources`; if there are none, nothing is calibrated."""
    for layer, clean, occluded in zip(head.whitenings, levels, copies, strict=False):
        centre, projection = fit_whitening(clean, occluded, layer.units, rng)
        layer.centre.assign(centre)
        layer.projection.assign(projection)
    # In place, so that the caller's raw features are freed.
    levels[:], occluders[:], copies[:] = (whiten(head, group) if group else [] for group in (levels, occluders, copies))
    if copies:
        rest = np.setdiff1d(np.arange(len(labels)), held)
        # With too few images to hold any out, the scales are set on the training images themselves.
        clean_rows = held if len(held) else np.unique(sources)
        trial = Fit.of(select(levels, rest), labels[rest], occluders, head.settings, rng)
        both = [level[clean_rows].followed_by(copy) for level, copy in zip(levels, copies, strict=True)]
        held_out = HeldOut(both, labels[np.concatenate([clean_rows, sources])], len(clean_rows))
        calibrate(head, trial, held_out, search=len(held) >= 16)
    else:
        head.smoothing.assign(head.settings.smoothing)
    return Fit.of(levels, labels, occluders, head.settings, rng)


def adapt_head(
    head: JointHead,
    extract: Extract,
    source: Callable[[], Iterable[Batch]],
    class_names: Sequence[str],
    image_shape: tuple[int, ...],
    occluder_images: Any,
    batch_size: int,
    seed: int,
    verbose: Any,
) -> None:
    """Each training image passes the backbone once, and memory does not grow beyond the sample."""
    rng, settings = np.random.default_rng(seed), head.settings
    sample = Sample.of(source(), class_names, image_shape, rng)
    warn_if_scaled(max(image.max() for image in sample.images))
    occluders = occluder_examples(image_shape, occluder_images, rng)
    held = hold_out(sample.labels, rng)
    candidates = held if len(held) else rng.permutation(len(sample.labels))
    fixed = None not in (settings.concentration, settings.prior, settings.temperature, settings.smoothing)
    needs_copies = settings.whiten or settings.calibrate_map or not fixed
    sources = np.resize(candidates, min(_OCCLUDED_COPIES, _COPIES_EACH * len(candidates)) * needs_copies)
    copies = [occluded_copy(sample.images[row], sample.images, rng) for row in sources]

    with progress(sample.total + len(occluders) + len(copies), verbose) as bar:

        def levels_of(images: Sequence, masks: Sequence | None = None) -> list[Level]:
            return extract_levels(extract, images, masks, batch_size, bar.update)

        fit = fit_head(
            head,
            levels_of(sample.images, sample.masks),
            sample.labels,
            levels_of(occluders),
            held,
            levels_of([image for image, _ in copies], [mask for _, mask in copies]),
            sources,
            rng,
        )
        # Larger groups mean fewer updates of each class's counts.
        for images, labels, masks in sample.rest(source(), 8 * batch_size):
            fit.add(whiten(head, levels_of(images, masks)), labels)
    fit.assign(head.parts, float(to_numpy(head.smoothing.value)))
    head.adapted.assign(1.0)
