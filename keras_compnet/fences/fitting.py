"""Trains the fence finder on random crops of the training images, behind drawn fences."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import ops
from sklearn.linear_model import LogisticRegression

from keras_compnet._backend import devices
from keras_compnet._backend.compiling import program_of
from keras_compnet._core.types import Tensor
from keras_compnet.fences.finder import SEGMENTER, FenceFinder
from keras_compnet.fences.segmenter import FenceSegmenter
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.occlusion.recipes import BUSH, FENCE, PAINTED, SOLID, WIRE
from keras_compnet.occlusion.sampler import OccluderSampler, occluded_copies
from keras_compnet.structures import letterbox

_STEPS_PER_SIDE, _BATCH_SIZE, _CROP_SIDE, _LEARNING_RATE = 10, 4, 128, 0.012
# This many fences of each kind are drawn for every thousand steps. None stands for no fence.
_BANK = (WIRE, 192), (FENCE, 72), (None, 40)
# The gates learn from whole images, and let pass at most this share of clean ones.
_GATE_MIX = [WIRE, None, WIRE, SOLID, FENCE, None, WIRE, BUSH, PAINTED] * 2
_GATE_ROUNDS, _FALSE_ALARM_RATE = 48, 0.03
# A missed fence costs more than a few pixels that are painted over in vain.
_MIN_LOG_ODDS = -1.0


def _bank(sampler: OccluderSampler, size: tuple[int, int], steps: int) -> list[np.ndarray | None]:
    """The drawn fences that training samples from, as RGBA arrays. None stands for no fence."""
    recipes = [recipe for recipe, count in _BANK for _ in range(-(-count * steps // 1000))]
    drawn = (recipe and sampler.draw(recipe, size) for recipe in recipes)
    return [one and np.dstack([one.paint(), letterbox.as_uint8(255.0 * one.mask)]) for one in drawn]


def _random_crop(picture: np.ndarray, size: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    top, left = rng.integers(np.subtract(picture.shape[:2], size) + 1)
    down, across = 1 - 2 * rng.integers(2, size=2)
    return picture[top : top + size[0], left : left + size[1]][::down, ::across].astype("float32")


def _sample(photo: np.ndarray, layer: np.ndarray | None, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A crop of `photo` behind a recoloured crop of `layer`, and how much of each pixel a fence covers."""
    size = (min(_CROP_SIDE, *photo.shape[:2]),) * 2
    image = _random_crop(photo, size, rng)
    if layer is None:
        return image, np.zeros(size, "float32")
    front = _random_crop(layer, size, rng).swapaxes(0, int(rng.random() < 0.3))
    paint = rng.uniform(0.6, 1.3) * np.exp(rng.normal(0, 0.6 * (rng.random() < 0.3), 3), dtype="float32")
    colours, alpha = np.minimum(front[..., rng.permutation(3)] * paint, 255), front[..., 3] / 255
    return image + alpha[..., None] * (colours - image), alpha


def _loss(cover: Tensor, logits: Tensor) -> Tensor:
    return ops.mean(ops.binary_crossentropy(cover, logits, from_logits=True))


def _trained(photos: Sequence[np.ndarray], sampler: OccluderSampler) -> list[np.ndarray]:
    rng, size = sampler.rng, photos[0].shape[:2]
    # A small image has fewer kinds of fence to learn.
    steps = max(int(_STEPS_PER_SIDE * np.mean(size)), 2)
    layers = _bank(sampler, size, steps)

    def batches() -> Iterator[tuple]:
        for chosen in rng.integers([len(photos), len(layers)], size=(steps, _BATCH_SIZE, 2)):
            images, covers = map(np.stack, zip(*(_sample(photos[i], layers[j], rng) for i, j in chosen), strict=True))
            yield images, (covers, covers)

    segmenter = FenceSegmenter(int(rng.integers(2**31)))
    pixels = keras.Input((min(_CROP_SIDE, *size),) * 2 + (3,), dtype="float32")
    model = keras.Model(pixels, tuple(segmenter(pixels)[:2]))
    rate = keras.optimizers.schedules.PolynomialDecay(_LEARNING_RATE, steps, 0, 0.7)
    # Adam takes about four times the steps to get as far.
    optimizer = keras.optimizers.Muon(rate, adam_beta_2=0.98, adam_lr_ratio=0.4, momentum=0.9, rms_rate=None)
    model.compile(optimizer, [_loss] * 2, loss_weights=[0.5, 1], auto_scale_loss=False)
    with devices.retracing_unreported():
        model.fit(batches(), steps_per_epoch=steps, shuffle=False, verbose=0)
    return segmenter.get_weights()


def _gates(finder: FenceFinder, sampler: OccluderSampler) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the thresholds of the two logistic regressions that decide whether an image has a fence."""
    summarize = program_of(finder, FenceFinder.summarize)
    batches = (summarize(occluded_copies(_GATE_MIX, sampler)[0]) for _ in range(_GATE_ROUNDS))
    features = np.concatenate(list(map(devices.to_numpy, batches))).astype("float64")
    fenced, clean = np.array([(kind in (WIRE, FENCE, PAINTED), kind is None) for kind in _GATE_MIX * _GATE_ROUNDS]).T
    centre, scales, gates, thresholds = features.mean(axis=0), features.std(axis=0) + 0.05, [], []
    for rows in (fenced | clean, ~clean):
        found = LogisticRegression(C=0.05, class_weight="balanced", solver="newton-cholesky")
        gates.append(found.fit((features[rows] - centre) / scales, fenced[rows]).coef_[0] / scales)
        thresholds.append(gates[-1] @ centre - found.intercept_[0] + _MIN_LOG_ODDS)
    thresholds[0] = max(thresholds[0], np.quantile(features[clean] @ gates[0], 1 - _FALSE_ALARM_RATE, method="higher"))
    return np.transpose(gates), np.array(thresholds)


def fit_finder(photos: Sequence[np.ndarray], own: OwnPictures, seed: int) -> list[np.ndarray]:
    """A `FenceFinder`'s weights. It leaves nearly all of `photos` alone, so that striped objects are safe."""
    finder = FenceFinder(photos[0].shape)
    resized = [letterbox.resize(photo, finder.size) for photo in photos]
    sampler = OccluderSampler(np.random.default_rng(seed), own, resized)
    finder.segmenter.set_weights(_trained(resized, sampler))
    gates, thresholds = _gates(finder, sampler)
    finder.gates.assign(gates.astype("float32"))
    finder.gate_thresholds.assign(thresholds.astype("float32"))
    finder.learnt.assign(float(SEGMENTER))
    return finder.get_weights()
