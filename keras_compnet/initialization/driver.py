"""The closed-form fit, as stages. It changes no layer: the caller assigns the result."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tqdm.auto import tqdm

from keras_compnet._inputs.batches import Batch, in_groups
from keras_compnet.initialization import sampling
from keras_compnet.initialization.calibration import Rows, as_set, calibrate
from keras_compnet.initialization.counts import Counts
from keras_compnet.initialization.features import (
    Level,
    Whitening,
    as_arrays,
    extract_batches,
    fit_whitening,
    from_arrays,
    joined,
)
from keras_compnet.initialization.parts import fit_occluders
from keras_compnet.initialization.result import HeadFit
from keras_compnet.initialization.sampling import Drawing, TrainingData
from keras_compnet.initialization.trial import Form
from keras_compnet.layers.compnet_head import CompNetHead
from keras_compnet.layers.head_settings import HeadSettings
from keras_compnet.occlusion.layer import occlusion_suspended

# A fine-tuned backbone has learnt to see through diffuse occluders, so its calibration covers them too.
_DIFFUSE_SHARE = 1 / 3


class _Stock:
    """The images that a fit holds at once: the sample, the occluders and, if it calibrates, the occluded copies."""

    def __init__(self, data: TrainingData, calibrates: bool, diffuse_share: float, rng: np.random.Generator) -> None:
        self.data, self.drawn = data, sampling.draw_sample(data, rng)
        self.sample = self.drawn.scaled(self.drawn.images)
        labels, shape = sampling.labels_of(self.sample), data.frame or self.sample[0].images.shape[1:]
        held, sources = sampling.hold_out(self.sample, rng) if calibrates else (labels[:0], labels[:0])
        self.given = sampling.given_occluders(data, shape)
        self.drawing = Drawing(self.sample, sources, shape, data.own, diffuse_share, data.seed)
        sizes = len(labels), len(self.given), self.drawing.surface_count * data.are_pixels, len(sources)
        own, given, surfaces, copies = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        # Nothing can be drawn for feature maps, so the sample may have to stand in.
        occluders = np.concatenate([surfaces, given]) if len(surfaces) + len(given) else own
        self.rows, self.extra = Rows(labels, held, occluders, copies, sources), sum(sizes[1:])

    def batches(self, images: Sequence[Batch], report: Callable[[int], object]) -> list[list[Level]]:
        return list(extract_batches(self.data.extract, images, self.data.batch_size, report))

    def levels(
        self, whitenings: Sequence[Whitening], units: int, rng: np.random.Generator, bar: tqdm
    ) -> tuple[list[Level], Sequence[Whitening]]:
        """With `whitenings`, or with new ones of at most `units` channels."""
        sample, drawn = self._features(bar.update)
        if units:
            pairs = zip(zip(*sample, strict=True), zip(*drawn, strict=True), strict=True)
            whitenings = [fit_whitening(clean, occluded, units, rng) for clean, occluded in pairs]
        levels = joined(sample + self.batches(self.given, bar.update) + drawn, whitenings)
        for level in levels:
            level.weight[self.rows.copies] = level.weight[self.rows.sources]
        return levels, whitenings

    def _features(self, report: Callable[[int], object]) -> tuple[list[list[Level]], list[list[Level]]]:
        """Of the sample and of the drawn images. The host draws while the device runs the backbone."""
        if not self.data.are_pixels:
            return self.batches(self.sample, report), []
        cache = self.data.cached
        if cache and (arrays := cache.recall(recipe := self.drawing.digest())):
            report(len(arrays[0]))
            return self.batches(self.sample, report), from_arrays(arrays, self.data.batch_size)
        with ThreadPoolExecutor(1) as pool:
            images = pool.submit(self.drawing.images)
            sample = self.batches(self.sample, report)
        extract = cache.anew if cache else self.data.extract
        drawn = list(extract_batches(extract, images.result(), self.data.batch_size, report))
        if cache:
            cache.remember(recipe, as_arrays(drawn))
        return sample, drawn


@occlusion_suspended()
def fit_head(
    data: TrainingData, settings: HeadSettings, head: CompNetHead | None = None, given: HeadFit | None = None
) -> HeadFit:
    """Each image passes the backbone once, and memory does not grow beyond the sample.

    The whitening and calibration of `given` are kept, and so are its classes, ahead of those in `data`. Without it,
    `head` lends its structure to the calibration.
    """
    rng = np.random.default_rng(data.seed)
    stock = _Stock(data, given is None and settings.calibrated, 0.0, rng)
    drawn, rows = stock.drawn, stock.rows
    with tqdm(total=drawn.totals.sum() + stock.extra, desc="adapt", unit=" images", disable=not data.verbose) as bar:
        units = settings.whitened_channels if settings.whiten and given is None else 0
        levels, whitenings = stock.levels(given.whitenings if given else (), units, rng, bar)
        if given is None and head is not None and settings.calibrated:
            given = HeadFit(whitenings, calibrate(Form(head), levels, rows, rng))
        given = given or HeadFit(whitenings, as_set(settings, len(levels)))
        counts = Counts.of(levels, rows.by_class(), rows.occluders, settings, rng, given.parts)
        del levels
        rest = sampling.beyond(drawn.images, data) if drawn.totals.sum() > len(drawn.images) else []
        for group in map(drawn.scaled, in_groups(rest, data.group_size)):
            counts.add(joined(stock.batches(group, bar.update), whitenings), sampling.labels_of(group))

    parts = [one.on_host() for one in counts.parts(float(given.calibration.smoothing))]
    parts = [new.after(old) for new, old in zip(parts, given.parts, strict=True)] if given.parts else parts
    return given._replace(parts=parts, images_per_class=np.concatenate([given.images_per_class, drawn.totals]))


@occlusion_suspended()
def recalibrate_head(data: TrainingData, head: CompNetHead) -> HeadFit:
    """What `head` holds, with its occluders, prior, temperature, map and unknown score fitted to moved features."""
    rng, given = np.random.default_rng(data.seed), HeadFit.of(head)
    stock = _Stock(data, True, _DIFFUSE_SHARE, rng)
    total = len(stock.sample) + stock.extra
    with tqdm(total=total, desc="recalibrate", unit=" images", disable=not data.verbose) as bar:
        levels, _ = stock.levels(given.whitenings, 0, rng, bar)
        found = calibrate(Form(head), levels, stock.rows, rng, given.calibration)
    kernels = [one.directions for one in given.parts]
    betas = fit_occluders(levels, stock.rows.occluders, kernels, head.settings.num_occluders, rng)
    parts = [one._replace(occluders=beta) for one, beta in zip(given.parts, betas, strict=True)]
    return given._replace(
        parts=parts, calibration=found._replace(log_concentrations=given.calibration.log_concentrations)
    )
