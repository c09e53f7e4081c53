"""Fits the mask head, its projections and the auxiliary classifier to the features of samples."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from scipy import linalg, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from tqdm.auto import tqdm

from keras_compnet._backend import devices
from keras_compnet._core import math
from keras_compnet._core.types import Tensor, Verbosity
from keras_compnet.frames.copy_paste import Sample
from keras_compnet.frames.mask_head import GRID, MARGIN, MaskHead, to_deltas
from keras_compnet.frames.projection import Projection, compressed
from keras_compnet.structures import geometry
from keras_compnet.structures.frames import GRADE_BORDERS

_EPOCHS, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY, _MIN_CLASS_SAMPLES = 8, 16, 4e-3, 0.05, 48
_MASK_RATE, _CLASS_DROPOUT = 0.25, 0.1
# An edge cuts the object if the object goes on beyond it by this share of the box.
_MIN_CUT_GROWTH = 0.08
_GRADE_WEIGHT, _PROJECTION_WEIGHT, _EDGE_WEIGHT = 0.05, 0.05, 0.25


class Truth(NamedTuple):
    """What is known of a sample. The maps span its window and margin."""

    visible: Tensor
    hidden: Tensor
    unsure: Tensor  # where more of the object may be hidden
    weight: Tensor  # of each cell
    whole_box: Tensor  # if the box is known to be tight around the whole object, and the mask is not known
    cut: Tensor  # for each edge, or -1
    deltas: Tensor
    above: Tensor  # whether the hidden share is above each of `GRADE_BORDERS`, or -1

    @classmethod
    def of(cls, sample: Sample, weight: float, highest_grade: int) -> "Truth":
        context, bounds = geometry.grown(sample.window, MARGIN), geometry.bounds(sample.pixels)
        visible, hidden = (geometry.crop(mask, context, GRID) for mask in (sample.visible, sample.hidden))
        in_box, in_frame = (geometry.coverage(box, context, GRID) for box in (sample.box, bounds))
        unsure = (1 + 0 * in_box if sample.visible_only else in_box) * (not sample.complete and sample.grade != 0)
        cut = (geometry.growth(sample.box, sample.whole) > _MIN_CUT_GROWTH).astype(float)
        if not sample.complete:
            may_be_cut = geometry.cut_sides(sample.box, bounds) | (sample.visible_only and sample.grade != 0)
            cut[may_be_cut & (cut == 0)] = -1
        # Where the labels only say "occluded", that may be largely so.
        above = {0: (0, 0), 1: (1, 0 if highest_grade > 1 else -1), 2: (1, 1)}.get(sample.grade, (-1, -1))
        maps = visible, hidden, unsure, weight * in_frame, in_box * (not sample.complete and not sample.visible_only)
        deltas = to_deltas(geometry.growth(sample.window, sample.whole))
        return cls._make(np.asarray(one, "float16") for one in (*maps, cut, deltas, above))


class Example(NamedTuple):
    looks: Sequence[np.ndarray]  # the projected stages, the colours and the layout's planes
    masks: np.ndarray  # as a segmenter would give them, or zeros
    label: int
    truth: Truth


def fit_projection(layer: Projection, features: np.ndarray) -> list[np.ndarray]:
    """The centre and the partly whitened principal axes of `features`, as the weights of `layer`."""
    vectors = compressed(features[..., : layer.channels])
    vectors = vectors.reshape(-1, size := vectors.shape[-1])
    mean, units = vectors.mean(axis=0), min(size, layer.units)
    covariance = ((vectors - mean).T @ (vectors - mean) / len(vectors)).astype("float64")
    variances, axes = linalg.eigh(covariance, subset_by_index=(size - units, size - 1))
    variances = np.maximum(variances, 1e-6 * variances.max() + 1e-12)
    axes = axes * variances**-0.25 / np.sqrt(np.sqrt(variances).mean())
    return [
        np.pad(mean, (0, layer.channels - size)),
        np.pad(axes, ((0, layer.channels - size), (0, layer.units - units))),
    ]


def _known_crossentropy(truth: Tensor, odds: Tensor) -> Tensor:
    return ops.mean(ops.cast(truth >= 0, "float32") * (ops.softplus(odds) - truth * odds), axis=1)


def loss_of(logits: Tensor, edges: Tensor, truth: Truth) -> Tensor:
    """The mask head's loss for each sample."""
    background, visible, hidden = ops.unstack(ops.softmax(logits) + 1e-6, 3, axis=-1)
    rest = ops.relu(1 - truth.visible - truth.hidden) * ops.log(background + truth.unsure * hidden)
    cells = -truth.weight * (truth.visible * ops.log(visible) + truth.hidden * ops.log(hidden) + rest)
    amodal = (visible + hidden) * ops.cast(truth.weight > 0, "float32")
    # Each row and each column of a whole box holds some of the object.
    gaps = sum(
        ops.mean(ops.max(truth.whole_box, axis) * -ops.log(ops.max(amodal * truth.whole_box, axis) + 1e-2), axis=1)
        for axis in (1, 2)
    )
    share = math.weighted_mean(hidden / (visible + hidden), amodal)
    past_borders = ops.subtract(math.logit(share[:, None], 1e-3), special.logit(GRADE_BORDERS).astype("float32"))
    grades = _known_crossentropy(truth.above, 2 * past_borders)
    deltas = ops.mean(ops.relu(truth.cut) * ops.abs(edges[:, 4:] - truth.deltas), axis=1)
    of_edges = _known_crossentropy(truth.cut, edges[:, :4]) + 3 * deltas
    return ops.mean(cells, axis=(1, 2)) + _PROJECTION_WEIGHT * gaps + _GRADE_WEIGHT * grades + _EDGE_WEIGHT * of_edges


def inputs_of(examples: Sequence[Example], classes: int, rng: np.random.Generator | None = None) -> list[np.ndarray]:
    """A batch of the mask head's inputs. With `rng`, some examples get their masks, and some lose their class."""
    looks = [np.stack(part, dtype="float32") for part in zip(*(one.looks for one in examples), strict=True)]
    draws = np.ones((2, len(examples))) if rng is None else rng.random((2, len(examples)))
    masks = np.stack([one.masks for one in examples], dtype="float32") * (draws[0] < _MASK_RATE)[:, None, None, None]
    labels = np.where(draws[1] < _CLASS_DROPOUT, -1, [one.label for one in examples])
    return [*looks, masks, (labels[:, None] == np.arange(classes)).astype("float32")]


@devices.retracing_unreported()
def minimise(
    model: keras.Model,
    batch: Callable[[np.ndarray], Sequence[np.ndarray]],
    count: int,
    epochs: int,
    batch_size: int,
    peak_rate: float,
    weight_decay: float,
    rng: np.random.Generator,
    title: str | None,
) -> None:
    """Trains a model whose output is each example's loss. `batch` gives the inputs for some of `count` examples."""
    steps = epochs * max(1, count // batch_size)
    rate = keras.optimizers.schedules.CosineDecay(1e-4, steps - steps // 10, 0, "rate", peak_rate, steps // 10)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=weight_decay, beta_2=0.99)
    model.compile(optimizer, lambda _, losses: losses, auto_scale_loss=False)
    order = np.resize(np.concatenate([rng.permutation(count) for _ in range(epochs)]), (steps, batch_size))
    progress = tqdm(order, title, unit=" steps", disable=not title)
    batches = ((tuple(batch(rows)), np.zeros(batch_size, "float32")) for rows in progress)
    # One `fit` costs less than a `train_on_batch` for each step, which builds a pipeline every time.
    model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0)


def fit_mask_head(
    examples: Sequence[Example], classes: int, start: list | None, rng: np.random.Generator, verbose: Verbosity
) -> list[np.ndarray]:
    """The mask head's weights, trained from the weights `start` or from random ones."""
    head = MaskHead(classes, [one.shape[-1] for one in examples[0].looks[:4]], int(rng.integers(2**31)))
    if start:
        head.set_weights(start)
    inputs = [keras.Input(one.shape[1:], dtype="float32") for one in inputs_of(examples[:1], classes)]
    truth = [keras.Input(one.shape, dtype="float32") for one in examples[0].truth]
    loss = keras.layers.Lambda(lambda x: loss_of(x[0], x[1], Truth(*x[2:])), output_shape=(), dtype="float32")
    model = keras.Model([*inputs, *truth], loss([*head(inputs), *truth]))

    def batch(rows: np.ndarray) -> list[np.ndarray]:
        chosen = [examples[row] for row in rows]
        known = [np.stack(part, dtype="float32") for part in zip(*(one.truth for one in chosen), strict=True)]
        return [*inputs_of(chosen, classes, rng), *known]

    schedule = len(examples), _EPOCHS, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY
    minimise(model, batch, *schedule, rng, "mask head" if verbose else None)
    return head.get_weights()


def fit_classifier(features: np.ndarray, labels: np.ndarray, classes: int) -> list[np.ndarray]:
    """The classifier's kernel, and which classes it knows: those with enough samples, if there are at least two."""
    kernel, known = (
        np.zeros((classes, features.shape[1])),
        np.bincount(labels, minlength=classes) >= _MIN_CLASS_SAMPLES,
    )
    if known.sum() < 2:
        return [kernel, np.zeros(classes)]
    rows = known[labels]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found = LogisticRegression(C=0.1, class_weight="balanced", max_iter=300).fit(features[rows, :-1], labels[rows])
    weights = np.column_stack([found.coef_, found.intercept_])
    kernel[known] = weights if known.sum() > 2 else np.concatenate([-weights, weights]) / 2
    return [kernel, known.astype(float)]
