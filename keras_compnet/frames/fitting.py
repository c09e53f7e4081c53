"""Fits a box head to a sample of the training frames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special
from tqdm.auto import tqdm

from keras_compnet._backend.compiling import program_of
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import Tensor, Verbosity
from keras_compnet.backbones.caching import run_extractor
from keras_compnet.backbones.shrinking import context_size
from keras_compnet.backbones.stages import with_stages
from keras_compnet.frames.box_head import MASKS, BoxHead
from keras_compnet.frames.copy_paste import CopyPaste, Sample
from keras_compnet.frames.depth_fitting import appearance_odds, choose_order_prior
from keras_compnet.frames.depth_order import NEIGHBOURS
from keras_compnet.frames.instances import InstanceBank, InstanceCrop
from keras_compnet.frames.mask_fitting import Example, Truth, fit_classifier, fit_mask_head, fit_projection, inputs_of
from keras_compnet.frames.mask_head import FAR_BOX, GRID, MARGIN, Layout, given_planes
from keras_compnet.frames.network import FrameNetwork
from keras_compnet.frames.pseudo_masks import PseudoMask, pseudo_masks
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.structures import geometry
from keras_compnet.structures.batches import in_groups
from keras_compnet.structures.frames import UNGRADED

_MAX_SAMPLES, _SAMPLES_EACH, _PCA_OBJECTS = 4096, 16, 128
# Of a class's ungraded boxes, this share counts as unoccluded.
_CLEAR_SHARE = 0.5
# With this many labelled masks, a class hardly uses the estimated ones.
_ENOUGH_MASKS, _ESTIMATE_WEIGHT = 8, 0.15
# These log odds are added to an estimated mask, since it loses thin parts more often than it gains background.
_MASK_BIAS = 1.0
_OCCLUDED_ODDS, _OCCLUDED_WEIGHT, _FRONT_ODDS = 0.5, 0.5, 2.0


class Options(NamedTuple):
    pictures: Callable[[], OwnPictures]  # the user's occluders, which are asked for only if there is anything to learn
    batch_size: int
    seed: int
    verbose: Verbosity
    samples: int | None = None


def clear_objects(objects: Sequence[InstanceCrop], typicality: np.ndarray) -> np.ndarray:
    """Which objects count as unoccluded: those graded so, and the most typical ungraded ones. None is truncated."""
    labels, grades, truncated = np.array([(one.label, one.grade, one.truncated) for one in objects]).T
    clear = (grades == 0) & (truncated == 0)
    for label in np.unique(labels):
        rows = np.flatnonzero((labels == label) & (grades == UNGRADED) & (truncated == 0))
        if len(rows):
            scores = (typicality[rows] / (typicality[rows].std(axis=0) + 1e-6)).sum(axis=1)
            clear[rows] = scores >= np.quantile(scores, 1 - _CLEAR_SHARE)
    return clear


def layout_of(crops: Sequence[Sample | InstanceCrop]) -> Layout:
    rows = [
        (
            getattr(one, "window", one.box),
            one.box,
            geometry.bounds(one.pixels),
            np.vstack([one.neighbours, *[FAR_BOX] * (NEIGHBOURS - len(one.neighbours))]),
            one.visible_only,
        )
        for one in crops
    ]
    return Layout._make(np.array(part, "float32") for part in zip(*rows, strict=True))


def visible_mask(crop: InstanceCrop, found: PseudoMask, order_prior: np.ndarray) -> np.ndarray:
    """The visible mask on the crop's pixels: the labelled one, or else the estimate less what boxes in front hold."""
    if crop.mask is not None:
        return crop.mask.astype("float32")
    spans = geometry.grown(crop.box, MARGIN), geometry.bounds(crop.pixels), crop.pixels.shape[:2]
    front = layout_of([crop]).planes(order_prior)[0, ..., 0] * (crop.grade != 0)
    odds = geometry.resampled(found.odds + 9, *spans) - 9 + _MASK_BIAS - _FRONT_ODDS * geometry.resampled(front, *spans)
    return special.expit(2 * odds).astype("float32")


def _pooled(head: BoxHead, inputs: Sequence[Tensor], windows: Tensor) -> Tensor:
    return head.segment(inputs, windows)["pooled"]


class _Fit:
    """Works on a copy of the network's box head, so that classes without frames keep what they have."""

    def __init__(self, network: FrameNetwork, bank: InstanceBank, options: Options, keeps: bool = False) -> None:
        self.classes, self.bank, self.options = network.head.num_classes, bank, options
        self.grid, self.samples = network.head.grid, options.samples or _MAX_SAMPLES
        self.head = head = BoxHead(self.classes, network.head.shapes)
        self.rng, self.present = np.random.default_rng(options.seed), np.isin(np.arange(self.classes), bank.labels)
        old = network.box_head
        # A new classifier would not know the absent classes, and the old one needs its projections.
        self.anew = old.kind != MASKS or to_numpy(old.stale) or not to_numpy(old.trained_on)[~self.present].any()
        if self.anew and not keeps:
            head.context_size.assign(np.array(context_size(network.extractor), "float32"))
        else:
            head.assign(old.arrays())
        self.size = tuple(map(int, to_numpy(head.context_size)))
        self.backbone = with_stages(network.extractor, self.size)

    def _stages(self, crops: Sequence[Sample | InstanceCrop]) -> tuple[list[Tensor], np.ndarray]:
        contexts = geometry.grown(layout_of(crops).windows.astype(float), MARGIN)
        images = np.stack([geometry.crop(one.pixels, box, self.size) for one, box in zip(crops, contexts, strict=True)])
        return run_extractor(self.backbone, images), images

    def _looks(self, crops: Iterable) -> Iterator[tuple]:
        """Each crop with its inputs for the mask head."""
        for group in in_groups(crops, self.options.batch_size):
            planes = layout_of(group).planes(to_numpy(self.head.depth_order.kernel))
            found = *program_of(self.head, BoxHead.looks)(*self._stages(group)), planes
            parts = [checks.finite_features(to_numpy(part)).astype("float16") for part in found]
            yield from zip(group, zip(*parts, strict=True), strict=True)

    def projections(self) -> None:
        chosen = [self.bank.objects[row] for row in self.rng.permutation(len(self.bank.objects))[:_PCA_OBJECTS]]
        groups = (map(to_numpy, self._stages(group)[0]) for group in in_groups(chosen, self.options.batch_size))
        for layer, grids in zip(self.head.projections, zip(*groups, strict=True), strict=True):
            layer.set_weights(fit_projection(layer, checks.finite_features(np.concatenate(grids))))

    def copy_paste(self) -> CopyPaste:
        """The sampler of training examples. This also chooses the depth order's prior, which the sampler follows."""
        objects, pairs = self.bank.objects, self.bank.pairs
        crops = [*objects, *(one for pair in pairs for one in pair.crops)]
        found = pseudo_masks(crops, [looks for _, looks in self._looks(crops)], self.rng)
        of_pairs = (one.odds for one in found[len(objects) :])
        odds = [appearance_odds(boxes, [next(of_pairs) for _ in own]) if own else np.inf for boxes, own in pairs]
        prior = choose_order_prior([pair.boxes for pair in pairs], odds)
        self.head.depth_order.set_weights([prior])
        masks = [visible_mask(crop, one, prior) for crop, one in zip(objects, found, strict=False)]
        clear = clear_objects(objects, np.array([one.typicality for one in found[: len(objects)]]))
        return CopyPaste(self.bank, masks, clear, prior, self.options.pictures(), self.rng)

    def examples(self, copy_paste: CopyPaste) -> tuple[list[Example], np.ndarray]:
        """The mask head's training examples, and the window of each."""
        objects, labels, clear = self.bank.objects, self.bank.labels, copy_paste.clear
        labelled = np.array([one.mask is not None for one in objects])
        needless = ~labelled & (np.bincount(labels, labelled) >= _ENOUGH_MASKS)[labels]
        graded = np.array([one.grade in (1, 2) for one in objects])
        # Rare classes get more than their share, but not an equal one, which a few objects could not fill.
        odds = np.bincount(labels)[labels] ** -0.5 * np.where(clear, 1, _OCCLUDED_ODDS)
        odds *= np.where(needless & ~graded, _ESTIMATE_WEIGHT, 1)
        weights = np.where(clear | labelled, 1, _OCCLUDED_WEIGHT) * np.where(needless & graded, _ESTIMATE_WEIGHT, 1)
        chosen = self.rng.choice(len(odds), min(self.samples, _SAMPLES_EACH * len(odds)), p=odds / odds.sum())
        progress = tqdm(chosen, "copy-paste", unit=" images", disable=not self.options.verbose)
        examples, windows, highest = [], [], 2 if any(one.grade == 2 for one in objects) else 1
        for row, (sample, looks) in zip(chosen, self._looks(map(copy_paste.sample, progress)), strict=True):
            truth = Truth.of(sample, weights[row], highest)
            others = geometry.crop(sample.others, geometry.grown(sample.window, MARGIN), GRID)
            masks = given_planes(truth.visible, others, sample.complete or labelled[row])
            examples.append(Example(looks, masks.astype("float16"), sample.label, truth))
            windows.append(sample.window)
        return examples, np.array(windows)

    def presence(self, copy_paste: CopyPaste) -> np.ndarray:
        """The mean mask of each class's unoccluded objects, over their boxes. NaN for a class without any."""
        totals, counts = np.zeros((self.classes, *self.grid)), np.zeros((self.classes, 1, 1))
        for row in np.flatnonzero(copy_paste.clear).tolist():
            one = self.bank.objects[row]
            totals[one.label] += geometry.crop(copy_paste.masks[row], one.box, self.grid)
            counts[one.label] += 1
        return np.where(counts > 0, np.maximum(totals / np.maximum(counts, 1), 1e-3), np.nan)

    def classifier(self, examples: Sequence[Example], windows: np.ndarray) -> None:
        pooled = []
        for rows in in_groups(range(len(examples)), self.options.batch_size):
            *inputs, classes = inputs_of([examples[row] for row in rows], self.classes)
            # A mask that was drawn for the true class would give it away.
            pooled.append(to_numpy(program_of(self.head, _pooled)([*inputs, 0 * classes], windows[rows])))
        labels = np.array([one.label for one in examples])
        self.head.classifier.set_weights(fit_classifier(np.concatenate(pooled), labels, self.classes))

    def everything(self) -> dict[str, np.ndarray]:
        head = self.head
        if self.anew:
            self.projections()
        copy_paste = self.copy_paste()
        examples, windows = self.examples(copy_paste)
        start = None if self.anew else head.mask_head.get_weights()
        head.mask_head.set_weights(fit_mask_head(examples, self.classes, start, self.rng, self.options.verbose))
        if self.anew:
            self.classifier(examples, windows)
            head.trained_on.assign(self.present.astype("float32"))
        flags: dict[str, object] = {"learnt": MASKS, "stale": 0}
        # Frames of some classes do not change the kind of box for the others.
        flags |= {"visible_only": self.bank.visible_only} if self.anew else {}
        flags["presence"] = self.presence(copy_paste)
        return head.arrays() | {name: np.array(value, "float32") for name, value in flags.items()}


def fit_box_head(network: FrameNetwork, bank: InstanceBank, options: Options) -> dict[str, np.ndarray]:
    return _Fit(network, bank, options).everything()


def unoccluded_objects(
    network: FrameNetwork, bank: InstanceBank, options: Options
) -> list[tuple[InstanceCrop, np.ndarray]]:
    """The objects that may be pasted, with their masks. The network's box head must have been fitted."""
    found = _Fit(network, bank, options, keeps=True).copy_paste()
    return [(one, mask) for one, mask, clear in zip(bank.objects, found.masks, found.clear, strict=True) if clear]


def update_box_head(network: FrameNetwork, bank: InstanceBank, options: Options) -> dict[str, np.ndarray]:
    """The weights of a new fit if the box head is stale, or lacks something and `bank` has all of its classes."""
    head = network.box_head
    trained_on, present = to_numpy(head.trained_on) > 0, np.isin(np.arange(network.head.num_classes), bank.labels)
    lacks = head.kind != MASKS or (present & ~trained_on).any() or bank.visible_only != to_numpy(head.visible_only)
    return fit_box_head(network, bank, options) if to_numpy(head.stale) or (lacks and present[trained_on].all()) else {}
