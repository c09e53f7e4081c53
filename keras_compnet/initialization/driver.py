"""The closed-form fit, as stages. It changes no layer: the caller assigns the result."""

import functools

import numpy as np
from tqdm.auto import tqdm

from keras_compnet._inputs.batches import in_groups
from keras_compnet.initialization import sampling
from keras_compnet.initialization.calibration import calibrate
from keras_compnet.initialization.counts import Counts
from keras_compnet.initialization.features import extract_levels, fit_whitenings, whiten
from keras_compnet.initialization.parts import fit_occluders
from keras_compnet.initialization.result import HeadFit
from keras_compnet.layers.head_settings import HeadSettings
from keras_compnet.occlusion.layer import occlusion_suspended

# A fine-tuned backbone has learnt to see through diffuse occluders, so its calibration covers them too.
_DIFFUSE_SHARE = 1 / 3


@occlusion_suspended()
def fit_head(data: sampling.TrainingData, settings: HeadSettings, given: HeadFit | None = None) -> HeadFit:
    """Each image passes the backbone once, and memory does not grow beyond the sample.

    The whitening and calibration of `given` are kept, and so are its classes, ahead of those in `data`.
    """
    rng = np.random.default_rng(data.seed)
    drawn = sampling.draw_sample(data, rng)
    sample, totals = drawn.scaled(drawn.images), drawn.totals
    labels, surfaces = sampling.labels_of(sample), sampling.draw_occluders(data, sample, rng)
    nothing: tuple = labels[:0], labels[:0], []
    held, sources, occluded = nothing if given else sampling.hold_out(sample, settings, data.own, 0.0, rng)

    total = totals.sum() + len(surfaces) + len(occluded)
    with tqdm(total=total, desc="adapt", unit=" images", disable=not data.verbose) as bar:
        levels_of = functools.partial(extract_levels, data.extract, batch_size=data.batch_size, report=bar.update)
        levels, occluders, copies = map(levels_of, (sample, surfaces, occluded))
        whitenings = given.whitenings if given else fit_whitenings(levels, copies, settings, rng)
        levels, occluders, copies = (whiten(group, whitenings) for group in (levels, occluders, copies))
        given = given or HeadFit(whitenings, calibrate(levels, labels, occluders, held, copies, sources, settings, rng))
        counts = Counts.of(levels, labels, occluders, settings, rng, given.parts)
        rest = sampling.beyond(drawn.images, data) if totals.sum() > len(sample) else []
        for group in map(drawn.scaled, in_groups(rest, data.group_size)):
            counts.add(whiten(levels_of(group), whitenings), sampling.labels_of(group))

    parts = counts.parts(float(given.calibration.smoothing))
    parts = [new.after(old) for new, old in zip(parts, given.parts, strict=True)] if given.parts else parts
    return given._replace(parts=parts, images_per_class=np.concatenate([given.images_per_class, totals]))


@occlusion_suspended()
def recalibrate_head(data: sampling.TrainingData, settings: HeadSettings, given: HeadFit) -> HeadFit:
    """`given` with its occluders, prior, temperature, map and unknown score fitted to features that have moved."""
    rng = np.random.default_rng(data.seed)
    drawn = sampling.draw_sample(data, rng)
    sample = drawn.scaled(drawn.images)
    labels, surfaces = sampling.labels_of(sample), sampling.draw_occluders(data, sample, rng)
    held, sources, occluded = sampling.hold_out(sample, settings, data.own, _DIFFUSE_SHARE, rng)
    groups = sample, surfaces, occluded
    with tqdm(total=sum(map(len, groups)), desc="recalibrate", unit=" images", disable=not data.verbose) as bar:
        levels, occluders, copies = (
            whiten(extract_levels(data.extract, group, data.batch_size, bar.update), given.whitenings)
            for group in groups
        )
        found = calibrate(levels, labels, occluders, held, copies, sources, settings, rng, given.calibration)
    betas = fit_occluders(occluders, [one.directions for one in given.parts], settings.num_occluders, 2, rng)
    parts = [one._replace(occluders=beta) for one, beta in zip(given.parts, betas, strict=True)]
    return given._replace(
        parts=parts, calibration=found._replace(log_concentrations=given.calibration.log_concentrations)
    )
