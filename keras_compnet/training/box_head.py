"""Fits a box head to a sample of the training frames."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize
from tqdm.auto import tqdm

from keras_compnet._backend.compiling import program_of
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import Tensor
from keras_compnet.backbones.caching import run_extractor
from keras_compnet.backbones.shrinking import at_size, context_size
from keras_compnet.inference.frames import amodal_masks
from keras_compnet.inference.network import Network
from keras_compnet.initialization.clustering import cluster
from keras_compnet.layers import auxiliary_classifier, depth_order
from keras_compnet.layers.box_head import BoxHead
from keras_compnet.layers.mask_head import GRID, MARGIN
from keras_compnet.layers.shape_priors import PATCH_MARGIN, PATCH_SIZE, PLAIN_SHAPE, SHAPES, ShapePriors
from keras_compnet.structures import geometry
from keras_compnet.structures.batches import in_groups
from keras_compnet.structures.instances import InstanceBank, InstanceCrop, Pair
from keras_compnet.training.copy_paste import CopyPaste, Sample
from keras_compnet.training.mask_head import fit_classifier, fit_mask_head, fit_projection
from keras_compnet.training.source import Source

_MOST_SAMPLES, _SAMPLES_EACH, _TO_PROJECT, _CHUNK = 2560, 12, 128, 32
_ROUNDS, _CLUSTERING_ROUND, _BORROWED, _PENALTY = 5, 2, 2.0, 0.25
Crops = Sequence[InstanceCrop | Sample]


def _with_margin(crops: Crops, margin: float, size: Sequence[int]) -> np.ndarray:
    return np.stack([geometry.crop(one.pixels, geometry.grown(one.box, margin), size) for one in crops])


def _columns(crops: Crops) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes, labels, and the bounds of the pictures."""
    boxes, labels, bounds = zip(*((one.box, one.label, geometry.bounds(one.pixels)) for one in crops), strict=True)
    return np.array(boxes), np.array(labels), np.array(bounds)


def fit_shapes(priors: ShapePriors, crops: Crops, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The shapes of one class, by EM, and each object's own mask."""
    (boxes, _, bounds), patches = _columns(crops), _with_margin(crops, PATCH_MARGIN, PATCH_SIZE)
    in_frame = geometry.covered(bounds, geometry.grown(boxes, PATCH_MARGIN), PATCH_SIZE)
    masks, shapes = (np.tile(PLAIN_SHAPE, (count, 1, 1)) for count in (len(crops), SHAPES))
    members, expect = np.zeros((len(crops), SHAPES), "float32"), program_of(priors, ShapePriors.call)
    for step in range(_ROUNDS):
        for rows in in_groups(range(len(crops)), _CHUNK):
            found = expect(np.stack([shapes] * len(rows)), patches[rows], in_frame[rows], 0 * masks[rows], masks[rows])
            masks[rows], members[rows] = map(to_numpy, found)
        if step == _CLUSTERING_ROUND:
            members[:] = np.eye(SHAPES)[cluster(masks[:, ::2, ::2].reshape(len(masks), -1), SHAPES, rng)]
        totals = np.tensordot(members.T, masks, 1) + _BORROWED * masks.mean(axis=0)
        shapes = totals / (members.sum(axis=0) + _BORROWED)[:, None, None]
    return shapes, masks


def fit_order_prior(pairs: Sequence[np.ndarray], odds: Sequence[float]) -> np.ndarray:
    """Weights on `layout_features`, from pairs of boxes and the appearance log-odds that the first is in front.

    The order of each pair is latent, so odds that are often wrong can still reveal a rule that is nearly always
    right. A rule that does not pay for its weights, by the Bayesian information criterion, is dropped.
    """
    no_rule = np.zeros(depth_order.FEATURES)
    if not len(pairs):
        return no_rule
    x, given = depth_order.layout_features(*np.swapaxes(pairs, 0, 1)), np.clip(odds, -20, 20)

    def loss(weights: np.ndarray) -> float:
        prior = x @ weights
        return float(np.sum(np.logaddexp(0, prior) - np.logaddexp(0, prior + given)) + _PENALTY * weights @ weights)

    best = optimize.minimize(loss, no_rule)
    return best.x if loss(no_rule) - best.fun > len(no_rule) * np.log(len(x) + 1) / 2 else no_rule


def true_masks(sample: Sample) -> np.ndarray:
    context = geometry.grown(sample.box, MARGIN)
    masks = sample.hidden * sample.amodal, sample.amodal
    return np.stack([geometry.crop(mask, context, (GRID, GRID)) for mask in masks], axis=-1)


def _inputs(head: BoxHead, features: Tensor, boxes: Tensor, labels: Tensor) -> list[Tensor]:
    inputs = head.inputs(features, boxes, labels)
    return [*inputs, auxiliary_classifier.pooled(inputs)]


def _hidden(head: BoxHead, features: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
    return head(head.inputs(features, boxes, labels))["hidden"]


class _Fit:
    """Works on a copy of the network's box head, so that classes without frames keep what they have."""

    def __init__(self, network: Network, bank: InstanceBank, source: Source) -> None:
        self.head = BoxHead(network.head.num_classes, network.head.shapes)
        self.head.assign(network.box_head.arrays())
        self.network, self.bank, self.source = network.replace(box_head=self.head), bank, source
        self.rng = np.random.default_rng(source.seed)
        self.present = np.bincount(bank.labels, minlength=network.head.num_classes) > 0

    def shape_priors(self, chosen: np.ndarray) -> np.ndarray:
        """For the classes that are `chosen`. Returns each object's mask."""
        priors, labels = self.head.shape_priors, self.bank.labels
        (shapes, aspects, known), masks = map(np.array, priors.get_weights()), np.tile(PLAIN_SHAPE, (len(labels), 1, 1))
        for label in np.flatnonzero(chosen):
            members = [one for one in self.bank.objects if one.label == label]
            shapes[label], masks[labels == label] = fit_shapes(priors, members, self.rng)
            aspects[label], known[label] = np.median(geometry.log_aspect(_columns(members)[0])), 1
        priors.set_weights([shapes, aspects, known])
        return masks

    def _features(self, crops: Crops) -> list[np.ndarray]:
        size = tuple(map(int, to_numpy(self.head.context_size)))
        extractor, groups = at_size(self.network.extractor, size), in_groups(crops, self.source.batch_size)
        found = [list(map(to_numpy, run_extractor(extractor, _with_margin(group, MARGIN, size)))) for group in groups]
        return [checks.finite_features(np.concatenate(level)) for level in zip(*found, strict=True)]

    def _appearance_odds(self, pair: Pair) -> float:
        if not pair.crops:
            return np.inf
        (boxes, labels, bounds), patches = _columns(pair.crops), _with_margin(pair.crops, PATCH_MARGIN, PATCH_SIZE)
        hidden = to_numpy(program_of(self.head, _hidden)(self._features(pair.crops), boxes, labels))
        amodal = to_numpy(self.network.compiled(amodal_masks)(patches, bounds, boxes, boxes, labels, hidden))
        masks = map(depth_order.InstanceMasks, pair.boxes.astype("float32"), amodal, hidden)
        return float(to_numpy(depth_order.appearance_odds(*masks)))

    def order_prior(self, pairs: Sequence[Pair]) -> np.ndarray:
        return fit_order_prior([pair.boxes for pair in pairs], list(map(self._appearance_odds, pairs)))

    def samples(self, masks: np.ndarray, projects: bool) -> list[np.ndarray]:
        """The mask head's three inputs, the classifier's, the true masks, the boxes' growth and the labels."""
        known_order = self.order_prior([pair for pair in self.bank.pairs if not pair.crops])
        copy_paste = CopyPaste(self.bank, masks, known_order, self.source.occluders.pictures, self.rng)
        # Rare classes get more than their share, but not an equal one, which a few objects could not fill.
        odds = np.bincount(self.bank.labels)[self.bank.labels] ** -0.5
        chosen = self.rng.choice(len(odds), min(_MOST_SAMPLES, _SAMPLES_EACH * len(odds)), p=odds / odds.sum())
        parts: list[list] = []
        progress = tqdm(chosen, "scenes", unit=" images", disable=not self.source.verbose)
        for samples in in_groups(map(copy_paste.sample, progress), _TO_PROJECT):
            features, (boxes, labels, _) = self._features(samples), _columns(samples)
            if projects and not parts:
                for layer, grid in ((self.head.fine, features[0]), (self.head.coarse, features[-1])):
                    layer.set_weights(fit_projection(grid, layer.units))
            inputs = [
                to_numpy(one).astype("float16") for one in program_of(self.head, _inputs)(features, boxes, labels)
            ]
            growth = geometry.growth(boxes, np.array([one.whole for one in samples]))
            parts.append([*inputs, list(map(true_masks, samples)), growth, labels])
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def everything(self) -> dict[str, np.ndarray]:
        head = self.head
        # A new classifier would not know the absent classes, and the old one needs its projections.
        anew = to_numpy(head.stale) or not to_numpy(head.classifier.known)[~self.present].any()
        if anew:
            head.context_size.assign(np.array(context_size(self.network.extractor), "float32"))
        *inputs, pooled, masks, growth, labels = self.samples(self.shape_priors(self.present), anew)
        head.mask_head.set_weights(fit_mask_head(inputs, masks, growth, self.rng))
        if anew:
            head.classifier.set_weights(fit_classifier(pooled.astype("float32"), labels, len(self.present)))
        head.depth_order.set_weights([self.order_prior(self.bank.pairs)])
        trained_on = self.present if anew else to_numpy(head.trained_on)
        return head.arrays() | {"learnt": np.ones(()), "stale": np.zeros(()), "trained_on": trained_on.astype(float)}


def fit_box_head(network: Network, bank: InstanceBank, source: Source) -> dict[str, np.ndarray]:
    return _Fit(network, bank, source).everything()


def update_box_head(network: Network, bank: InstanceBank, source: Source) -> dict[str, np.ndarray]:
    """Only what the box head lacks. If `bank` misses classes that it was trained on, new ones get just their shapes."""
    fit, trained_on = _Fit(network, bank, source), to_numpy(network.box_head.trained_on) > 0
    new = fit.present & ~trained_on
    if to_numpy(network.box_head.stale) or (new.any() and fit.present[trained_on].all()):
        return fit.everything()
    fit.shape_priors(new)
    return fit.head.arrays()
