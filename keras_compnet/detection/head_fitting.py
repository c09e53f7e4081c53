"""Trains one dense head on scenes."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np

from keras_compnet._backend.compiling import Compiled
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core import checks
from keras_compnet._core.types import Tensor, Verbosity
from keras_compnet.detection.dense_head import DenseHead
from keras_compnet.detection.proposals import stages_of
from keras_compnet.detection.scenes import Scene
from keras_compnet.detection.targets import Targets, loss_of
from keras_compnet.frames.mask_fitting import fit_projection, minimise
from keras_compnet.structures.batches import in_groups

_EPOCHS, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY, _PCA_BATCHES = 10, 8, 2e-3, 0.5, 12


def _batches(scenes: Iterable[Scene]) -> Iterator[tuple[np.ndarray, list[Targets]]]:
    """Images with their targets. One thread draws the next batch while the backbone works, so the order is fixed."""
    groups = in_groups(scenes, _BATCH_SIZE)
    drawn = ((np.stack([np.asarray(one.picture) for one in group]), list(map(Targets.of, group))) for group in groups)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, drawn, None)
        while batch := waiting.result():
            waiting = pool.submit(next, drawn, None)
            yield batch


def examples_of(head: DenseHead, scenes: Iterable[Scene], extractor: keras.Model, tiled: bool) -> list[list[Tensor]]:
    """Each scene's inputs and targets. The head's projections are fitted to the first scenes."""
    backbone = Compiled(functools.partial(stages_of, extractor, tiled=tiled), [extractor])
    batches = ((backbone(images), images, targets) for images, targets in _batches(scenes))
    first, project, examples = list(itertools.islice(batches, _PCA_BATCHES)), Compiled(head.looks, [head]), []
    for level, layer in enumerate(head.projections):
        grids = np.concatenate([to_numpy(stages[level]) for stages, _, _ in first])
        layer.set_weights(fit_projection(layer, checks.finite_features(grids)))
    for stages, images, targets in itertools.chain(first, batches):
        looks = (checks.finite_features(to_numpy(part)).astype("float16") for part in project(stages, images))
        examples += [[*row, *own] for *row, own in zip(*looks, targets, strict=True)]
    return examples


def train(head: DenseHead, examples: Sequence[Sequence[Tensor]], rng: np.random.Generator, verbose: Verbosity) -> None:
    inputs = [keras.Input(part.shape, dtype="float32") for part in examples[0]]
    loss = keras.layers.Lambda(lambda x: loss_of(x[:4], Targets(*x[4:])), output_shape=(), dtype="float32")
    model = keras.Model(inputs, loss([*head(inputs[:3]), *inputs[3:]]))

    def batch(rows: np.ndarray) -> list[np.ndarray]:
        return [np.stack(part, dtype="float32") for part in zip(*(examples[row] for row in rows), strict=True)]

    schedule = len(examples), _EPOCHS, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY
    minimise(model, batch, *schedule, rng, "dense head" if verbose else None)
