"""The closed-form fit, as stages. It changes no layer: the caller assigns the result."""

import functools

import numpy as np
from tqdm.auto import tqdm

from keras_compnet._inputs.batches import in_groups
from keras_compnet._inputs.reading import warn_if_scaled
from keras_compnet.initialization import sampling
from keras_compnet.initialization.calibration import calibrate
from keras_compnet.initialization.counts import Counts
from keras_compnet.initialization.features import extract_levels, fit_whitenings, whiten
from keras_compnet.initialization.result import HeadFit
from keras_compnet.layers.head_settings import HeadSettings


def fit_head(data: sampling.TrainingData, settings: HeadSettings, given: HeadFit | None = None) -> HeadFit:
    """Each image passes the backbone once, and memory does not grow beyond the sample.

    The whitening and calibration of `given` are kept, and so are its classes, ahead of those in `data`.
    """
    rng = np.random.default_rng(data.seed)
    sample, totals = sampling.draw_sample(data, rng)
    if data.are_pixels:
        warn_if_scaled(max(one.images.max() for one in sample))
    labels, surfaces = sampling.labels_of(sample), sampling.draw_occluders(data, sample, rng)
    held, sources, occluded = (labels[:0], labels[:0], []) if given else sampling.hold_out(sample, settings, rng)

    total = totals.sum() + len(surfaces) + len(occluded)
    with tqdm(total=total, desc="adapt", unit=" images", disable=not data.verbose) as bar:
        levels_of = functools.partial(extract_levels, data.extract, batch_size=data.batch_size, report=bar.update)
        levels, occluders, copies = map(levels_of, (sample, surfaces, occluded))
        whitenings = given.whitenings if given else fit_whitenings(levels, copies, settings, rng)
        levels, occluders, copies = (whiten(group, whitenings) for group in (levels, occluders, copies))
        given = given or HeadFit(whitenings, calibrate(levels, labels, occluders, held, copies, sources, settings, rng))
        counts = Counts.of(levels, labels, occluders, settings, rng, given.parts)
        for group in in_groups(sampling.beyond(sample, data) if totals.sum() > len(sample) else [], data.group_size):
            counts.add(whiten(levels_of(group), whitenings), sampling.labels_of(group))

    parts = counts.parts(float(given.calibration.smoothing))
    parts = [new.after(old) for new, old in zip(parts, given.parts, strict=True)] if given.parts else parts
    return given._replace(parts=parts, images_per_class=np.concatenate([given.images_per_class, totals]))
