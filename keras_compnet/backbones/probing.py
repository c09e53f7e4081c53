"""Finds out what a backbone does to its pixels, by running its first layers."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_compnet._backend.devices import to_numpy, undistributed
from keras_compnet._core.types import Tensor
from keras_compnet.backbones import graph
from keras_compnet.backbones.scaling import is_learnt

_BLOCK = 8
# Scaling divides pixels by about 60 or more, and so their variance by some thousands.
_VARIANCE_OF_UNSCALED = 1000


def _blocks(shape: Sequence[int], lows: Sequence[int], spread: int) -> np.ndarray:
    """An image of random squares for each of `lows`, which a blur or a resize does not flatten."""
    colours = np.random.default_rng(0).uniform(0, spread, (len(lows), *(-(-side // _BLOCK) for side in shape[:2]), 3))
    images = colours.repeat(_BLOCK, 1).repeat(_BLOCK, 2)[:, : shape[0], : shape[1]]
    return (images + np.reshape(lows, (-1, 1, 1, 1))).astype("float32")


def _run(steps: list[graph.Step], source: Tensor, target: graph.Step, images: np.ndarray) -> np.ndarray:
    start = keras.Input(source.shape[1:])
    [end] = graph.Replay(reserved_name=start.name)(steps, source, start, [target], copy=False)
    with undistributed():
        return to_numpy(keras.ops.cast(keras.Model(start, end)(images, training=False), "float32"))


def last_preprocessing(steps: list[graph.Step]) -> graph.Step | None:
    """The last step that all pixels go through before they are padded for, or meet, a kernel."""
    through, last, learnt = graph.bottlenecks(steps), None, False
    for step in steps:
        if learnt := is_learnt(step.operation):
            break
        if step.operation is not None and not isinstance(step.operation, keras.layers.ZeroPadding2D):
            last = step if step in through and step.shape[3:] == (3,) else last
    return last if learnt else None


def scales_pixels(steps: list[graph.Step], source: Tensor, last: graph.Step | None) -> bool:
    """Whether a dark and a bright image have left 0..255 after the step `last`, in inference."""
    if last is None:
        return False
    # Before it has been adapted or trained, such a layer passes pixels through.
    norms = keras.layers.Normalization, keras.layers.BatchNormalization
    if any(isinstance(step.operation, norms) for step in graph.ancestors(steps, [last])):
        return True
    found = _run(steps, source, last, _blocks(source.shape[1:], (0, 215), 40))
    return bool(found.min() < -16 or found.max() < 32)


def refuse_if_trained_on_scaled(steps: list[graph.Step], source: Tensor) -> None:
    """Raises if the statistics of an unknown backbone's first batch normalisation show that it had scaled pixels."""
    norms = (at for at, step in enumerate(steps) if isinstance(step.operation, keras.layers.BatchNormalization))
    at = next(norms, 0)
    if sum(is_learnt(step.operation) for step in steps[:at]) != 1 or steps[at - 1].output is not steps[at].args[0]:
        return
    norm: keras.Layer = steps[at].operation
    remembered = to_numpy(norm.moving_variance)
    if (remembered == 1).all() or remembered.shape != steps[at].shape[-1:]:
        return
    found = _run(steps, source, steps[at - 1], _blocks(source.shape[1:], (0, 0), 255))
    if np.median(found.reshape(-1, len(remembered)).var(axis=0) / (remembered + 1e-12)) > _VARIANCE_OF_UNSCALED:
        raise ValueError(
            "The backbone's first BatchNormalization was trained on scaled pixels, but its scaling is not known. Set "
            "`preprocessing` or --preprocessing to 'torch', 'tf' or a layer, or to None if 0..255 is right."
        )
