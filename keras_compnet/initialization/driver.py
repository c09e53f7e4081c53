"""The closed-form fit, as stages. It changes no layer: the caller assigns the result."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.head.settings import HeadSettings
from keras_compnet.initialization import sampling, updating
from keras_compnet.initialization.calibration import Rows, as_set, calibrate, calibrate_added, is_outgrown
from keras_compnet.initialization.counts import Counts
from keras_compnet.initialization.discriminant import Moments
from keras_compnet.initialization.drawing import Drawing
from keras_compnet.initialization.features import (
    Level,
    Whitening,
    as_arrays,
    extract_batches,
    fit_whitening,
    from_arrays,
    joined,
)
from keras_compnet.initialization.parts import Assignment, fit_occluders
from keras_compnet.initialization.result import NOT_MEASURED, Analysis, Expectation, HeadFit
from keras_compnet.initialization.sampling import TrainingData
from keras_compnet.initialization.trial import HeadSpec
from keras_compnet.occlusion import recipes
from keras_compnet.occlusion.layer import occlusion_suspended
from keras_compnet.saving.migrations import UNKNOWN
from keras_compnet.structures.batches import Batch, in_groups

_UPRIGHT_SHARE = 0.3
# With fewer images than this, training on their occluded copies memorizes them.
FEW_IMAGES = 1024
_OF_THE_SCORES = "temperature", "blend", "share_exponent", "min_visibility"


class _FitImages:
    """The images that a fit holds at once: the sample, the occluders and, if it calibrates, the occluded copies."""

    def __init__(
        self,
        data: TrainingData,
        settings: HeadSettings,
        rng: np.random.Generator,
        calibrates: bool = False,
        recipe: recipes.Recipe = recipes.SOLID,
        every_class: bool = True,
    ) -> None:
        self.data, self.drawn = data, sampling.draw_sample(data, rng, every_class)
        self.sample = self.drawn.scaled(self.drawn.images)
        labels, shape = sampling.labels_of(self.sample), data.image_shape or self.sample[0].images.shape[1:]
        held, sources = sampling.hold_out(self.sample, rng) if calibrates else (labels[:0], labels[:0])
        self.given = sampling.given_occluders(data.occluder_images, shape, data.are_pixels)
        upright = int(_UPRIGHT_SHARE * len(sources)) * (settings.learn_presence and settings.calibrate_map)
        self.drawing = Drawing(
            self.sample, sources, shape, data.own, recipe, data.seed, settings.occluder_edges, upright
        )
        self.colour = settings.colour
        sizes = len(labels), len(self.given), self.drawing.surface_count * data.are_pixels, len(sources)
        own, given, surfaces, copies = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        # Nothing can be drawn for feature maps, so the sample may have to stand in.
        occluders = np.concatenate([surfaces, given]) if len(surfaces) + len(given) else own
        self.rows, self.extra = Rows(labels, held, occluders, copies, sources, upright), sum(sizes[1:])

    def batches(self, images: Sequence[Batch], report: Callable[[int], object]) -> list[list[Level]]:
        return list(extract_batches(self.data.extract, images, self.data.batch_size, report, self.colour))

    def levels(
        self, whitenings: Sequence[Whitening], units: int, rng: np.random.Generator, bar: tqdm
    ) -> tuple[list[Level], Sequence[Whitening]]:
        """The features, whitened by `whitenings` or by new ones of at most `units` channels, and the whitenings."""
        sample, drawn = self._features(bar.update)
        if units:
            pairs = zip(zip(*sample, strict=True), zip(*drawn, strict=True), strict=True)
            whitenings = [fit_whitening(clean, occluded, units, rng) for clean, occluded in pairs]
        levels = joined(sample + self.batches(self.given, bar.update) + drawn, whitenings)
        for level in levels:
            level.weight[self.rows.copies] = level.weight[self.rows.sources]
        return levels, whitenings

    def remaining(self, whitenings: Sequence[Whitening], bar: tqdm) -> Iterator[tuple[list[Level], np.ndarray]]:
        """The images beyond the sample, in groups, with their labels."""
        drawn = self.drawn
        rest = sampling.beyond(drawn.images, self.data) if drawn.totals.sum() > len(drawn.images) else []
        for group in map(drawn.scaled, in_groups(rest, self.data.group_size)):
            yield joined(self.batches(group, bar.update), whitenings), sampling.labels_of(group)

    def _features(self, report: Callable[[int], object]) -> tuple[list[list[Level]], list[list[Level]]]:
        """The features of the sample and of the drawn images. A thread draws those while the backbone runs."""
        if not self.data.are_pixels:
            return self.batches(self.sample, report), []
        extract: Any = self.data.extract
        if cache := getattr(extract, "cache", None):
            key = extract.key_of(self.drawing.digest() + bytes([self.colour]))
            extract = functools.partial(extract, cached=False)
            if arrays := cache.read(key):
                report(len(arrays[0]))
                return self.batches(self.sample, report), from_arrays(arrays, self.data.batch_size)
        with ThreadPoolExecutor(1) as pool:
            images = pool.submit(self.drawing.images)
            sample = self.batches(self.sample, report)
        drawn = list(extract_batches(extract, images.result(), self.data.batch_size, report, self.colour))
        if cache:
            cache.write(key, as_arrays(drawn))
        return sample, drawn


def _moments(
    inputs: _FitImages, levels: Sequence[Level], settings: HeadSettings, source: Expectation | Analysis | None
) -> Moments | None:
    """The discriminant's sums over the sample, or None if there is no discriminant to fit."""
    if source is None or not settings.discriminant:
        return None
    labels = inputs.rows.labels
    return Moments(len(inputs.data.class_names), source, settings, levels, np.arange(len(labels)), labels)


def _add(levels: Sequence[Level], labels: np.ndarray, counts: Counts | None, moments: Moments | None) -> None:
    if counts:
        counts.add(levels, labels)
    if moments:
        moments.add(levels, np.arange(len(labels)), labels)


@occlusion_suspended()
def fit_head(
    data: TrainingData,
    settings: HeadSettings,
    assignment: Assignment,
    head: CompNetHead | None = None,
    given: HeadFit | None = None,
) -> HeadFit:
    """Each image passes the backbone once, and memory does not grow beyond the sample.

    The whitening of `given` is kept, and so are its classes, ahead of those in `data`, and its calibration while that
    holds. `head` lends its structure to the calibration.
    """
    rng = np.random.default_rng(data.seed)
    outgrown = given and head is not None and is_outgrown(len(given.images_per_class), len(data.class_names))
    calibrates = settings.calibrated and (given is None or bool(outgrown))
    inputs = _FitImages(data, settings, rng, calibrates)
    drawn, rows = inputs.drawn, inputs.rows
    with tqdm(total=drawn.totals.sum() + inputs.extra, desc="adapt", unit=" images", disable=not data.verbose) as bar:
        units = settings.whitened_channels if settings.whiten and given is None else 0
        levels, whitenings = inputs.levels(given.whitenings if given else (), units, rng, bar)
        if head is not None and calibrates and given is not None:
            given = given._replace(calibration=calibrate_added(HeadSpec(head), levels, inputs.rows, rng, given))
        elif head is not None and calibrates:
            given = HeadFit(whitenings, calibrate(HeadSpec(head), levels, rows, rng))
        given = given or HeadFit(whitenings, as_set(settings, len(levels)))
        counts = Counts.of(levels, rows.by_class(), rows.occluders, settings, assignment, rng, given.parts)
        moments = _moments(inputs, levels, settings, given.analysis or counts.expectation())
        del levels
        for group in inputs.remaining(whitenings, bar):
            _add(*group, counts, moments)

    found = given._replace(
        parts=[one.on_host() for one in counts.parts(float(given.calibration.smoothing))],
        images_per_class=drawn.totals,
        log_weights=np.zeros(len(drawn.totals)),
        expectation=counts.expectation(),
        analysis=moments.analysis() if moments else None,
    )
    return found.after(given)


def adapt_head(data: TrainingData, head: CompNetHead, given: HeadFit | None = None) -> HeadFit:
    for part in head.parts:
        part.check_own_layers()
    return fit_head(data, head.settings, Assignment.of(head), head, given)


@occlusion_suspended()
def update_head(data: TrainingData, head: CompNetHead) -> HeadFit:
    """What `head` holds, with the images of `data`.

    The kernels move towards the new features, `α` is blended by the numbers of images, and the occluders follow the
    kernels. Whitening and calibration stay.
    """
    rng, given, settings = np.random.default_rng(data.seed), HeadFit.of(head), head.settings
    inputs = _FitImages(data, settings, rng, every_class=False)
    added, rows, recorded = inputs.drawn.totals, inputs.rows, given.images_per_class != UNKNOWN
    # A file of format 1 has no counts, so its weights count as much as the new images.
    known = np.where(recorded, given.images_per_class, added.max())
    with tqdm(total=added.sum() + inputs.extra, desc="new images", unit=" images", disable=not data.verbose) as bar:
        levels, _ = inputs.levels(given.whitenings, 0, rng, bar)
        sample, by_norm = np.arange(len(rows.labels)), settings.weight_by_norm
        kernels = [
            updating.moved_kernels(level, sample, old, known, added.sum(), by_norm, rng)
            for level, old in zip(levels, given.parts, strict=True)
        ]
        assignment = Assignment.of(head)
        occluders = fit_occluders(levels, rows.occluders, kernels, settings.num_occluders, assignment, rng)
        counts = Counts(kernels, updating.as_counts(given.parts, known), occluders, settings, assignment)
        counts.add(levels, rows.labels)
        moments = _moments(inputs, levels, settings, given.analysis)
        del levels
        for group in inputs.remaining(given.whitenings, bar):
            _add(*group, counts, moments)
    return given._replace(
        parts=updating.blended(given.parts, counts, known, added, float(given.calibration.smoothing)),
        analysis=moments.blended(known, added) if moments else None,
        images_per_class=np.where(recorded, known + added, UNKNOWN),
    )


@occlusion_suspended()
def recalibrate_head(data: TrainingData, head: CompNetHead, distilled: bool) -> HeadFit:
    """What `head` holds, with its occluders, discriminant and calibration fitted to moved features."""
    rng, given, analysis = np.random.default_rng(data.seed), HeadFit.of(head), None
    inputs = _FitImages(data, head.settings, rng, calibrates=True, recipe=recipes.SOLID_OR_DIFFUSE)
    # On images that the backbone has memorized, any classifier looks perfect. Distillation has kept the features
    # close to those of the closed-form fit, so that fit's classifier is the better one.
    memorized = distilled and inputs.drawn.totals.sum() < FEW_IMAGES
    refits = head.discriminant and not memorized
    total = (inputs.drawn.totals.sum() if refits else len(inputs.sample)) + inputs.extra
    with tqdm(total=total, desc="recalibrate", unit=" images", disable=not data.verbose) as bar:
        levels, _ = inputs.levels(given.whitenings, 0, rng, bar)
        found = calibrate(HeadSpec(head), levels, inputs.rows, rng, given)
        kernels = [one.directions for one in given.parts]
        betas = fit_occluders(
            levels, inputs.rows.occluders, kernels, head.settings.num_occluders, Assignment.of(head), rng
        )
        moments = _moments(inputs, levels, head.settings, given.expectation) if refits else None
        del levels
        for group in inputs.remaining(given.whitenings, bar) if moments else []:
            _add(*group, None, moments)
    if given.calibration.stale:
        # The features may have been trained on the images that the trial fit left out.
        found = found._replace(held_out_accuracy=NOT_MEASURED, held_out_images=NOT_MEASURED)
    if memorized and given.analysis:
        analysis = given.analysis._replace(correction=0 * given.analysis.correction)
        found = found._replace(**{name: getattr(given.calibration, name) for name in _OF_THE_SCORES})
    elif moments and given.analysis:
        analysis = moments.with_correction_of(given.analysis)
    parts = [one._replace(occluders=beta) for one, beta in zip(given.parts, betas, strict=True)]
    return given._replace(
        parts=parts,
        calibration=found._replace(log_concentrations=given.calibration.log_concentrations),
        analysis=analysis,
    )
