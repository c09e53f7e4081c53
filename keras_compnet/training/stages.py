"""What `adapt`, `fit` and `recalibrate` learn without the optimizer, and in which order."""

import contextlib
import heapq
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from keras_compnet._backend.devices import from_first_process, to_numpy
from keras_compnet._core.types import Config, DataSource, Shape
from keras_compnet._inputs import reading, sketch
from keras_compnet.backbones.caching import feature_function
from keras_compnet.fences.finder import SEGMENTER
from keras_compnet.fences.fitting import fit_finder
from keras_compnet.frames.fitting import Options, fit_box_head, update_box_head
from keras_compnet.frames.inputs import instance_bank_of
from keras_compnet.frames.network import FrameNetwork
from keras_compnet.inference.explaining import unrefined
from keras_compnet.initialization.driver import adapt_head, recalibrate_head, update_head
from keras_compnet.initialization.result import HeadFit
from keras_compnet.initialization.sampling import weighted_crops
from keras_compnet.occlusion.layer import occlusion_suspended
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.refiner.fitting import fit_refiner
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch
from keras_compnet.training.new_images import new_images_in
from keras_compnet.training.session import FitSession
from keras_compnet.training.source import Source

# The fence finder and the refiner learn from this many training images.
_PHOTOS = 256


@contextlib.contextmanager
def _all_or_nothing(network: FrameNetwork) -> Iterator[None]:
    """Undoes the stages within on an error or Ctrl-C, since they depend on each other, as refiner and head do."""
    before = [(layer, list(map(np.array, layer.get_weights())), layer.retired) for layer in network.layers[1:]]
    try:
        yield
    except BaseException:
        for layer, weights, retired in before:
            layer.set_weights(weights)
            layer.retired = retired
        raise


def learn_head(network: FrameNetwork, fitter: Callable[..., HeadFit], source: Source, **options: Any) -> None:
    with network.on_one_device() as local:
        found = fitter(source.for_head(local), local.head, **options)
    if network.head.novelty.rejection_threshold is not None:
        warnings.warn("The unknown score has changed, so call `calibrate_rejection` again.", stacklevel=3)
    from_first_process(found).assign(network.head)


def learn_frames(
    network: FrameNetwork, fitter: Callable[..., Config], x: object, source: Source, samples: int | None = None
) -> bool:
    """Fits the box head to the frames of `x`, and returns whether `x` has any."""
    found = _fit_frames(network, fitter, x, source, samples)
    _assign_frames(network, found)
    return found is not None


def _fit_frames(
    network: FrameNetwork, fitter: Callable[..., Config], x: object, source: Source, samples: int | None = None
) -> Config | None:
    if (bank := instance_bank_of(x, source.class_names)) is None:
        return None
    options = Options(lambda: source.occluders.pictures, source.batch_size, source.seed, source.verbose, samples)
    with network.on_one_device() as local:
        found = fitter(local, bank, options)
    return from_first_process(found)


def _assign_frames(network: FrameNetwork, found: Config | None) -> None:
    if found:
        masks, presence = found.pop("presence"), network.head.presence.probabilities
        network.box_head.assign(found)
        if network.head.settings.learn_presence:
            presence.assign(np.where(np.isnan(masks), to_numpy(presence), masks))


def _sampling_key(one: Batch) -> float:
    """A key for weighted sampling. It comes from the pixels, so that a reshuffled, resumed run gets the same sample."""
    return -math.log(float(sketch.hash_of(one)) + 1e-12) / one.weight


@occlusion_suspended()
def sample_photos(source: Source, image_shape: Shape) -> list[np.ndarray]:
    # It keeps copies, since a view would keep its whole batch in memory.
    sample = heapq.nsmallest(_PHOTOS, (one[[0]] for one in weighted_crops(source.read())), key=_sampling_key)
    return [letterbox.resize(one.images[0], image_shape) for one in sample]


def _learn_finder(network: FrameNetwork, photos: list[np.ndarray], source: Source) -> None:
    with network.on_one_device():
        found = fit_finder(photos, source.occluders.pictures, source.seed)
    network.finder.set_weights(from_first_process(found))  # type: ignore[union-attr]
    network.finder.keep_retired({})  # type: ignore[union-attr]


def _learn_refiner(network: FrameNetwork, photos: list[np.ndarray], source: Source) -> None:
    sampler = OccluderSampler(np.random.default_rng([source.seed, 1]), source.occluders.pictures, photos)
    with network.on_one_device() as local:
        extract = feature_function(local.extractor, source.cache)
        found = fit_refiner(sampler, lambda images: unrefined(local, Batch(images), extract)["surfaces"])
    network.refiner.set_weights(from_first_process(found))  # type: ignore[union-attr]


def _learn_from_pixels(network: FrameNetwork, source: Source, finder_too: bool) -> None:
    """The refiner learns after the finder, which learns if it is asked to or is not of today's kind."""
    stages = [_learn_finder] if network.finder is not None and (finder_too or network.finder.kind != SEGMENTER) else []
    stages += [] if network.refiner is None else [_learn_refiner]
    if stages and (photos := sample_photos(source, network.image_shape)):
        for stage in tqdm(stages, "fences and outlines", disable=not source.verbose):
            stage(network, photos, source)


def adapt(network: FrameNetwork, x: DataSource, source: Source) -> None:
    # The frames go first, since a mistake in them shows at once.
    frames = _fit_frames(network, fit_box_head, x, source)
    with _all_or_nothing(network):
        learn_head(network, adapt_head, source)
        _assign_frames(network, frames)


def check_fit(network: FrameNetwork, source: Source, new_occluders: bool) -> None:
    """A mistake should show before the epochs, and not after them."""
    if network.extractor.trainable_weights:
        if source.cache:
            raise ValueError("`cache` needs a frozen backbone, since training one changes its features. Leave it out.")
        source.occluders.require()
    elif new_occluders and to_numpy(network.head.adapted) and network.finder is network.refiner is None:
        warnings.warn("In this model only `adapt` uses `occluders`, so pass them to it.", stacklevel=3)


def before_epochs(
    network: FrameNetwork, session: FitSession, source: Source, adapts: bool, new_occluders: bool
) -> bool:
    """Runs the fits that precede the epochs, and returns whether the head's trainable weights were replaced."""
    x, head, new = session.train.x, network.head, None
    if first := not to_numpy(head.adapted):
        reading.require_rereadable(x)
    elif adapts and reading.is_rereadable(x):
        new = new_images_in(head, source, x, session.ends)
    afresh = new is not None and new.outnumber_the_rest
    with _all_or_nothing(network):
        if first or afresh:
            learn_head(network, adapt_head, source)
        elif new:
            learn_head(network, update_head, new.source, added=new.counts)
        waiting = any(layer is not None and not layer.ready for layer in (network.finder, network.refiner))
        if (new_occluders or afresh or waiting) and reading.is_rereadable(x):
            _learn_from_pixels(network, source, finder_too=new_occluders or afresh)
        # With a frozen backbone the frames are learnt now, so that every checkpoint has them.
        if not network.extractor.trainable_weights:
            learn_frames(network, fit_box_head if afresh else update_box_head, x, source)
    return first or new is not None


def _recalibrate_crops(network: FrameNetwork, x: DataSource, source: Source) -> None:
    if network.head.settings.calibrated:
        if not reading.is_rereadable(x):
            raise ValueError("This data cannot be read again.")
        with _all_or_nothing(network):
            learn_head(network, recalibrate_head, source)
            _learn_from_pixels(network, source, finder_too=False)


def recalibrate(network: FrameNetwork, x: DataSource, source: Source) -> None:
    _recalibrate_crops(network, x, source)
    learn_frames(network, update_box_head, x, source)


def after_fine_tuning(network: FrameNetwork, x: DataSource, source: Source) -> None:
    # Data that was good enough to train on, such as that of only some classes, must not fail a finished run.
    try:
        _recalibrate_crops(network, x, source)
    except ValueError as error:
        warnings.warn(f"The model is trained, but you must call `recalibrate` yourself. {error}", stacklevel=3)
    learn_frames(network, update_box_head, x, source)


def mark_stale(network: FrameNetwork) -> None:
    """Training the backbone outdates what was fitted to its features."""
    if network.extractor.trainable_weights:
        network.head.stale.assign(float(network.head.settings.calibrated))
        network.box_head.stale.assign(float(network.box_head.ready))
