"""Fits a detector to the training frames, and calibrates its scores on some that are held out."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import optimize, special
from tqdm.auto import tqdm

from keras_compnet._backend.compiling import forget_programs
from keras_compnet._backend.devices import to_numpy
from keras_compnet.detection import head_fitting
from keras_compnet.detection.batched_pass import checked_candidates
from keras_compnet.detection.dense_head import STRIDES, DenseHead
from keras_compnet.detection.detector import DetectionNetwork, Detector
from keras_compnet.detection.proposals import needs_tiles
from keras_compnet.detection.scenes import IGNORED, Cutout, Scene, SceneSampler, clutter_of, pasted_share
from keras_compnet.detection.targets import is_findable, visible_box
from keras_compnet.frames.fitting import Options, unoccluded_objects
from keras_compnet.frames.instances import InstanceBank, LabelledFrame
from keras_compnet.frames.sampling import frame_odds
from keras_compnet.occlusion.sampler import OccluderSampler
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import Frame

_MAX_SCENES, _MIN_SCENES, _SCENES_EACH, _MAX_SIDE, _CLUTTER_FRAMES = 2000, 256, 32, 224, 256
# Every eighth run of neighbouring frames is held out, since neighbours may be nearly the same picture.
_HELD_OUT_EVERY, _MAX_HELD_OUT, _RUNS, _MIN_TRAINED_SHARE = 8, 20, 48, 0.6
# The calibration reads a candidate for each object of a frame, and this many more.
_SPARE_CANDIDATES, _MAX_CANDIDATES = 4, 400
# Held-out frames are from the places of the training frames. New places hold more that can be mistaken for an object.
_FALSE_WEIGHT = 4.0
# Few frames move the calibration only a little from this slope, and from this evidence for a score of one half.
_USUAL_SLOPE, _USUAL_MIDDLE, _PRIOR_WEIGHTS = 6.0, -0.8, (0.25, 25.0)


def held_out(frames: Sequence[LabelledFrame]) -> np.ndarray:
    """Which frames calibrate the scores. Each class keeps most of its frames to train on."""
    has = np.array([np.isin(np.unique(np.concatenate([x.labels for x in frames])), one.labels) for one in frames])
    chosen, length = np.zeros(len(frames), bool), min(len(frames) // _RUNS + 1, 4)
    step = max(_HELD_OUT_EVERY, len(frames) // _MAX_HELD_OUT) * length
    for start in range(step // 2, len(frames), step):
        chosen[start : start + length] = True
        if (has[~chosen].sum(axis=0) < _MIN_TRAINED_SHARE * has.sum(axis=0)).any():
            chosen[start : start + length] = False
    return chosen


def outcomes(scene: Scene, boxes: np.ndarray, labels: np.ndarray, visible_only: bool) -> np.ndarray:
    """For detections, best first: 1 if it is the first to find an object, 0 if it is false, and -1 if neither."""
    result, free = np.zeros(len(boxes)), dict(enumerate(scene.instances))
    for row, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        regions = {number: scene.owners == number for number, one in free.items() if one.label == label}
        overlaps = {
            number: geometry.iou(box, visible_box(free[number], region) if visible_only else free[number].box)
            for number, region in regions.items()
            if region.any()
        }
        if max(overlaps.values(), default=0) >= 0.5:
            number = max(overlaps, key=overlaps.__getitem__)
            result[row] = 1 if is_findable(free.pop(number), regions[number]) else -1
        elif geometry.crop(scene.owners == IGNORED, box, (4, 4)).mean() > 0.5:
            result[row] = -1
    return result


def calibration(evidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The slope and the middle of the logistic curve from a detection's evidence to its score (Platt scaling)."""
    usual = np.array([_USUAL_SLOPE, _USUAL_MIDDLE])

    def loss(curve: np.ndarray) -> float:
        odds = curve[0] * (evidence - curve[1])
        fit = np.where(right, special.log_expit(odds), _FALSE_WEIGHT * special.log_expit(-odds)).sum()
        return float(np.square(curve - usual) @ _PRIOR_WEIGHTS - fit)

    return optimize.minimize(loss, usual, bounds=[(1, None), (None, 0)]).x


def _readable(frames: Sequence[LabelledFrame]) -> Iterator[LabelledFrame]:
    """`from_boxes` has not opened the frames without an object, so this is where a broken one shows."""
    for frame in frames:
        try:
            if not frame.path:
                frame.load()
            yield frame
        except (ValueError, OSError) as error:
            warnings.warn(f"The detector leaves out a frame without objects. {error}", stacklevel=1)


class _Fit:
    """Works on a copy of the network's detector."""

    def __init__(self, network: DetectionNetwork, bank: InstanceBank, options: Options, pastes: bool) -> None:
        self.network, self.bank, self.options, self.pastes = network, bank, options, pastes
        self.rng = np.random.default_rng([options.seed, 2])
        count = np.clip(_SCENES_EACH * len(bank.objects), _MIN_SCENES, _MAX_SCENES)
        self.count = int(min(count, max((options.samples or 2 * count) // 2, 8)))
        frames = list(bank.frames)
        empty = self.rng.permutation([at for at, one in enumerate(frames) if not one.path])[_CLUTTER_FRAMES:]
        frames = list(_readable([one for at, one in enumerate(frames) if at not in empty]))
        held = held_out(frames)
        self.frames, self.held = ([x for x, y in zip(frames, held, strict=True) if y == kind] for kind in (False, True))
        self.objects = unoccluded_objects(network, bank, options) if pastes else []

    def sampler(self, frames: Sequence[LabelledFrame]) -> SceneSampler:
        """It pastes only what is cut from `frames`."""
        paths, occluders = {one.path for one in frames}, None
        cutouts = [Cutout.of(crop, mask) for crop, mask in self.objects if crop.path in paths]
        if self.pastes:
            rows = self.rng.permutation(len(frames))[:_CLUTTER_FRAMES]
            loaded: Iterator[Frame] = (frames[row].load() for row in rows)
            occluders = OccluderSampler(self.rng, self.options.pictures(), clutter_of(loaded, len(rows), self.rng))
        return SceneSampler(self.frames, cutouts, occluders, self.rng, pasted_share(self.bank.objects))

    def scenes(self, size: Sequence[int]) -> Iterator[Scene]:
        sampler, counts = self.sampler(self.frames), self.rng.multinomial(self.count, frame_odds(self.frames))
        # Each frame gives one scene first, so that the projections are fitted to many frames.
        for part in (np.minimum(counts, 1), np.maximum(counts - 1, 0)):
            for row in self.rng.permutation(np.flatnonzero(part)):
                yield from sampler.windows(self.frames[row], int(part[row]), size)

    def head(self, classes: np.ndarray, tiled: bool) -> list[np.ndarray]:
        network, verbose = self.network, self.options.verbose
        head = DenseHead(len(classes), network.head.shapes, int(self.rng.integers(2**31)))
        labels, shares = np.concatenate([(one.labels, one.sizes / one.size) for one in self.frames], axis=1)
        logs = [np.log(shares[labels == label]) if has else [0] for label, has in enumerate(classes)]
        head.sizes.assign(np.array([(np.mean(own), np.var(own)) for own in logs], "float32"))
        head.known.assign(classes.astype("float32"))
        side = min(_MAX_SIDE, max(2 * min(network.image_shape[:2]), 160)) // STRIDES[-1] * STRIDES[-1]
        scenes = tqdm(self.scenes((side, side)), "scenes", self.count, unit=" images", disable=not verbose)
        head_fitting.train(head, head_fitting.examples_of(head, scenes, network.extractor, tiled), self.rng, verbose)
        return [to_numpy(weight) for weight in head.weights]

    def calibration(self, network: DetectionNetwork, classes: np.ndarray) -> np.ndarray:
        """Without held-out frames it keeps the usual curve."""
        sampler, evidence, right = self.sampler(self.held) if self.held else None, list[float](), list[float]()
        frames = tqdm(self.held, "calibration", unit=" frames", disable=not self.options.verbose)
        for frame, scene in ((one, scene) for one in frames if sampler for scene in sampler.wholes(one)):
            limit = _SPARE_CANDIDATES + sum(one.label >= 0 for one in scene.instances)
            found = checked_candidates(network, np.asarray(scene.picture), limit, self.options.batch_size)
            labels, boxes = found.labels.astype(int), found.visibles if frame.visible_only else found.wholes
            outcome = np.where(classes[labels], outcomes(scene, boxes, labels, frame.visible_only), -1)
            evidence += found.scores[outcome >= 0].tolist()
            right += outcome[outcome >= 0].tolist()
            if len(right) > min(_MAX_CANDIDATES, self.count // 4):
                break
        return calibration(np.array(evidence), np.array(right, bool))


def fit_detector(
    network: DetectionNetwork, bank: InstanceBank, options: Options, anew: bool, pastes: bool = True
) -> list[np.ndarray]:
    """The detector's weights, or none if it has nothing to learn. Unless `anew`, it learns only if it lacks a class.

    A head is trained again only if the frames have all of its classes, since it would forget the others. The baseline
    has no `pastes`, and needs no calibration.
    """
    old, count = network.detector, network.head.num_classes
    assert old is not None
    present = np.isin(np.arange(count), np.concatenate([[], *(one.labels for one in bank.frames)]))
    known = old.known & (not to_numpy(old.stale))
    free = ~(known & ~present).any(axis=1)
    classes = present & ~known[~free].any(axis=0)
    if not (classes if anew else classes & ~known.any(axis=0)).any():
        return []
    if not free.any():
        message = f"The detector has not learnt the labels {np.flatnonzero(classes).tolist()}."
        warnings.warn(f"{message} Call `learn_scenes` on frames that have all of its classes.", stacklevel=1)
        return []
    if lost := np.flatnonzero(old.known.any(axis=0) & ~known.any(axis=0) & ~present).tolist():
        message = f"The backbone has been trained, so the detector has lost the labels {lost}, which these frames lack."
        warnings.warn(f"{message} Call `learn_scenes` on frames that have all classes.", stacklevel=1)
    fit, tiled = _Fit(network, bank, options, pastes), needs_tiles(network.extractor)
    detector = Detector(old.count, count, network.head.shapes)
    for place in np.flatnonzero(~free).tolist():
        detector.dense_heads[place].copy_from(old.dense_heads[place])
    head = detector.dense_heads[int(free.argmax())]
    head.set_weights(fit.head(classes, tiled))
    detector.tiled.assign(float(tiled))
    if pastes:
        head.calibration.assign(fit.calibration(network.replace(detector=detector), classes).astype("float32"))
        forget_programs(network.head, detector)
    return detector.get_weights()
