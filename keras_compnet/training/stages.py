"""What `adapt`, `fit` and `recalibrate` learn without the optimizer, and in which order."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_compnet._backend.devices import from_first_process, is_multiprocess, to_numpy
from keras_compnet._core.types import Config, DataSource
from keras_compnet._inputs import reading
from keras_compnet.backbones.caching import feature_function
from keras_compnet.detection.detector import DetectionNetwork
from keras_compnet.detection.fitting import fit_detector
from keras_compnet.fences.finder import SEGMENTER
from keras_compnet.fences.fitting import fit_finder
from keras_compnet.frames.fitting import Options, fit_box_head, update_box_head
from keras_compnet.frames.inputs import instance_bank_of
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.inference.explaining import unrefined
from keras_compnet.initialization.driver import adapt_head, recalibrate_head, update_head
from keras_compnet.initialization.result import HeadFit
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.refiner.fitting import fit_refiner
from keras_compnet.structures.batches import Batch
from keras_compnet.training.census import Census, take_census
from keras_compnet.training.occluded_copies import describe_copies
from keras_compnet.training.rejection import threshold_keeper
from keras_compnet.training.session import FitSession
from keras_compnet.training.source import Source

# A later `fit` starts afresh if every class has this many times its earlier images.
_GROWTH_TO_START_AFRESH = 4


def _snapshot(network: DetectionNetwork) -> Callable[[], None]:
    """A function that puts back all but the backbone as it is now."""
    before = [(layer, list(map(np.array, layer.get_weights())), layer.retired) for layer in network.layers[1:]]

    def restore() -> None:
        for layer, weights, retired in before:
            layer.set_weights(weights)
            layer.retired = retired

    return restore


@contextlib.contextmanager
def _all_or_nothing(network: DetectionNetwork) -> Iterator[None]:
    """Undoes the stages within on an error or Ctrl-C, since they depend on each other, as refiner and head do."""
    with contextlib.ExitStack() as undoing:
        undoing.callback(_snapshot(network))
        yield
        undoing.pop_all()


def learn_head(network: DetectionNetwork, fitter: Callable[..., HeadFit], source: Source, **options: Any) -> None:
    with network.on_one_device() as local:
        found = fitter(source.for_head(local), local.head, **options)
    from_first_process(found).assign(network.head)


def learn_frames(
    network: DetectionNetwork, fitter: Callable[..., Config], x: object, source: Source, samples: int | None = None
) -> bool:
    """Fits the box head and any detector to the frames of `x`, and returns whether `x` has any."""
    found = _fit_frames(network, fitter, x, source, samples)
    if found is not None:
        with _all_or_nothing(network):
            _assign_frames(network, found, x, source, samples)
    return found is not None


def _options(source: Source, samples: int | None) -> Options:
    return Options(lambda: source.occluders.pictures, source.batch_size, source.seed, source.verbose, samples)


def _fit_frames(
    network: DetectionNetwork, fitter: Callable[..., Config], x: object, source: Source, samples: int | None = None
) -> Config | None:
    if (bank := instance_bank_of(x, source.class_names)) is None:
        return None
    with network.on_one_device() as local:
        found = fitter(local, bank, _options(source, samples))
    return from_first_process(found)


def _assign_frames(
    network: DetectionNetwork, found: Config, x: object, source: Source, samples: int | None = None
) -> None:
    """The detector follows, since its scores are calibrated with both the box head and the compositional head."""
    if found:
        masks, presence = found.pop("presence"), network.head.presence.probabilities
        network.box_head.assign(found)
        if network.head.settings.learn_presence:
            presence.assign(np.where(np.isnan(masks), to_numpy(presence), masks))
    bank = network.detector and to_numpy(network.head.adapted) and instance_bank_of(x, source.class_names)
    if network.detector and bank:
        with network.on_one_device() as local:
            weights = fit_detector(local, bank, _options(source, samples), anew=bool(found))
        if weights := from_first_process(weights):
            network.detector.set_weights(weights)


def _learn_finder(network: DetectionNetwork, photos: list[np.ndarray], source: Source, anew: bool) -> None:
    """Sets the fence finder's gates, if they are wanted `anew` or if the model has no segmenter yet."""
    if network.finder is not None and photos and (anew or network.finder.kind != SEGMENTER):
        with network.on_one_device():
            found = fit_finder(photos, source.occluders.pictures, source.seed)
        network.finder.set_weights(from_first_process(found))
        network.finder.keep_retired({})


def _learn_refiner(network: DetectionNetwork, photos: list[np.ndarray], source: Source) -> None:
    if network.refiner is not None and photos:
        sampler = OccluderSampler(np.random.default_rng([source.seed, 1]), source.occluders.pictures, photos)
        with network.on_one_device() as local:
            extract = feature_function(local.extractor, source.cache)
            found = fit_refiner(sampler, lambda images: unrefined(local, Batch(images), extract)["surfaces"])
        network.refiner.set_weights(from_first_process(found))


def _start(network: DetectionNetwork, source: Source) -> None:
    # The gates will leave these images alone, so the head is fitted without the finder.
    learn_head(network.replace(finder=None), adapt_head, source)
    if source.verbose and (estimate := network.head.held_out_estimate()):
        print(f"Held-out accuracy of the closed-form start: {estimate}")


def adapt(network: DetectionNetwork, x: DataSource, source: Source) -> None:
    # The frames go first, since a mistake in them shows at once.
    frames, rejects = _fit_frames(network, fit_box_head, x, source), network.head.novelty.rejection_threshold
    with _all_or_nothing(network):
        _start(network, source)
        if network.finder is not None:
            _learn_finder(network, take_census(source, network.image_shape).photos, source, anew=True)
        if frames is not None:
            _assign_frames(network, frames, x, source)
    if rejects is not None:
        warnings.warn("The head has started afresh, so call `calibrate_rejection` again.", stacklevel=3)


def add_images(network: DetectionNetwork, source: Source) -> None:
    """The calibration stays, and so does the rejection threshold."""
    keep_threshold = threshold_keeper(network, [], source)
    learn_head(network, update_head, source)
    keep_threshold(network)


def check_fit(network: DetectionNetwork, source: Source, new_occluders: bool) -> None:
    """A mistake should show before the epochs, and not after them."""
    if network.extractor.trainable_weights:
        if source.cache:
            raise ValueError("`cache` needs a frozen backbone, since training one changes its features. Leave it out.")
        source.occluders.require()
    elif new_occluders and to_numpy(network.head.adapted) and network.finder is network.refiner is None:
        warnings.warn("In this model only `adapt` uses `occluders`, so pass them to it.", stacklevel=3)


def _is_outgrown(head: CompNetHead, counts: np.ndarray) -> bool:
    """Whether a start from so many more images is better than the head's, and none of its layers is frozen."""
    known, layers = to_numpy(head.images_per_class), [x for part in head.parts for x in (part.kernels, part.mixtures)]
    grown = ((known > 0) & (counts >= _GROWTH_TO_START_AFRESH * known)).all()
    return bool(grown) and all(layer.trainable_weights for layer in layers)


class Start(NamedTuple):
    afresh: bool  # whether the head's trainable weights were replaced
    copies: list[np.ndarray]  # the arrays of `OccludedCopies`
    recalibration: "Recalibration"


def before_epochs(
    network: DetectionNetwork,
    session: FitSession,
    source: Source,
    adapts: bool,
    new_occluders: bool,
    class_weights: Mapping[int, float],
    occluded_share: float,
) -> Start:
    """Runs the fits that precede the epochs."""
    x, head = session.train.x, network.head
    if first := not to_numpy(head.adapted):
        reading.require_rereadable(x)
    census = Census.of(head)
    waiting = any(layer is not None and not layer.ready for layer in (network.finder, network.refiner))
    if reading.is_rereadable(x) and (adapts or waiting or new_occluders or reading.has_length(x)):
        census = take_census(source, network.image_shape)
    if class_weights and census.sample and census.sample[0].sample_weight is not None:
        raise ValueError("Keras cannot use `class_weight` and sample weights together. Multiply them yourself.")
    afresh = first or (adapts and session.ends and _is_outgrown(head, census.counts))
    recalibration = Recalibration(network, x, source, census)
    with _all_or_nothing(network):
        if afresh:
            _start(network, source)
        if afresh or new_occluders or waiting:
            _learn_finder(network, census.photos, source, anew=afresh or new_occluders)
            _learn_refiner(network, census.photos, source)
        # With a frozen backbone the frames are learnt now, so that every checkpoint has them.
        if not network.extractor.trainable_weights:
            learn_frames(network, fit_box_head if afresh and not first else update_box_head, x, source)
        if afresh:
            recalibration.keep_threshold(network)
        weights = np.array([class_weights.get(label, 1.0) for label in range(head.num_classes)])
        earlier = 0.0 if afresh else float(to_numpy(head.class_prior.images))
        head.class_prior.expect(census.counts, census.weights * weights, earlier)
        return Start(afresh, describe_copies(network, source, census, occluded_share, weights), recalibration)


class Recalibration:
    """Fits again what training has outdated.

    It is made before the training, since keeping the rejection threshold takes the unknown scores from that time.
    """

    def __init__(self, network: DetectionNetwork, x: DataSource, source: Source, census: Census) -> None:
        self.x, self.source, self.photos = x, source, census.photos
        self.keep_threshold = threshold_keeper(network, census.sample, source)

    def _crops(self, network: DetectionNetwork) -> None:
        if not reading.is_rereadable(self.x):
            raise ValueError("This data cannot be read again.")
        distilled = self.source.distils and bool(to_numpy(network.head.stale))
        with _all_or_nothing(network):
            learn_head(network, recalibrate_head, self.source, distilled=distilled)
            _learn_finder(network, self.photos, self.source, anew=False)
            _learn_refiner(network, self.photos, self.source)
            self.keep_threshold(network)

    def on_request(self, network: DetectionNetwork) -> None:
        if network.head.settings.calibrated:
            self._crops(network)
        learn_frames(network, update_box_head, self.x, self.source)

    def after_epochs(self, network: DetectionNetwork) -> None:
        # Data that was good enough to train on, such as that of only some classes, must not fail a finished run.
        try:
            self._crops(network) if to_numpy(network.head.stale) else self.keep_threshold(network)
        except ValueError as error:
            warnings.warn(f"The model is trained, but you must call `recalibrate` yourself. {error}", stacklevel=3)
        try:
            if network.extractor.trainable_weights:
                learn_frames(network, update_box_head, self.x, self.source)
        except (ValueError, OSError) as error:
            warnings.warn(f"The model is trained, but you must call `learn_scenes` yourself. {error}", stacklevel=3)

    @contextlib.contextmanager
    def meanwhile(self, network: DetectionNetwork) -> Iterator[None]:
        """Calibrates the model while a checkpoint is written, and undoes it so that saving changes no training."""
        outdated = to_numpy(network.head.stale) or network.extractor.trainable_weights or network.head.novelty.rejects
        with contextlib.ExitStack() as undoing:
            # If only one of several processes saves, it would wait for the others for ever.
            if outdated and not is_multiprocess():
                undoing.callback(_snapshot(network))
                self.after_epochs(network)
            yield


def recalibrate(network: DetectionNetwork, x: DataSource, source: Source) -> None:
    census = take_census(source, network.image_shape) if reading.is_rereadable(x) else Census.of(network.head)
    Recalibration(network, x, source, census).on_request(network)


def mark_stale(network: DetectionNetwork) -> None:
    """Training the backbone, or weights of the user's own layers, outdates what was fitted to their outputs."""
    tuned = bool(network.extractor.trainable_weights)
    if tuned or any(weight.trainable for part in network.head.parts for weight in part.own_weights()):
        network.head.stale.assign(float(network.head.settings.calibrated))
    if tuned:
        network.box_head.stale.assign(float(network.box_head.ready))
        if network.detector:
            network.detector.stale.assign(float(network.detector.ready))
