"""Helpers for `CompNet.compile` and `CompNet.fit`."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import Tensor
from keras_compnet._inputs import reading


class PerExample(keras.losses.Loss):
    """Reduces ready values as Keras reduces any loss, across sample weights and replicas."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def slow_down(optimizer: keras.optimizers.Optimizer, variables: Sequence[keras.Variable], rate: float) -> None:
    """Make `optimizer` update `variables` at `rate` times its learning rate.

    Scaling gradients would do nothing under Adam, and `MultiOptimizer` has no learning rate for the
    stock callbacks to read. So this wraps the one update method that all backends share.
    """
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    update, slow = type(optimizer)._backend_update_step, {id(variable) for variable in variables}

    def update_in_two_groups(gradients: Sequence, targets: Sequence, learning_rate: Tensor) -> None:
        for is_slow in (False, True):
            rows = [row for row, target in enumerate(targets) if (id(target) in slow) == is_slow]
            if rows:
                step = learning_rate * rate if is_slow else learning_rate
                update(optimizer, [gradients[row] for row in rows], [targets[row] for row in rows], step)

    optimizer._backend_update_step = update_in_two_groups


def portable(config: Any) -> Any:
    """On PyTorch, Keras saves optimizers under modules that no other backend can import."""
    if not isinstance(config, dict):
        return config
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers"):
        return config | {"module": "keras.optimizers", "registered_name": None}
    return {name: portable(value) for name, value in config.items()}


def split_off_validation(data: tuple, fraction: float) -> tuple[tuple, tuple]:
    """Keras's `validation_split`, done early so that `adapt` never sees the validation rows."""
    checks.between("validation_split", fraction, 0, 1)
    if not reading.is_array(data[0]):
        raise ValueError("`validation_split` needs arrays. With a dataset, pass `validation_data`.")
    total = len(keras.tree.flatten(data[0])[0])
    cut = int(np.floor(total * (1 - fraction)))
    if not 0 < cut < total:
        raise ValueError(f"`validation_split={fraction}` leaves one side of {total} images empty. Change it.")
    first, last = (
        keras.tree.map_structure(lambda part, rows=rows: None if part is None else part[rows], data)
        for rows in (slice(cut), slice(cut, None))
    )
    return first, last


def restore_backups(model: keras.Model, callbacks: Any) -> None:
    """Restore now what `BackupAndRestore` would restore later, so that a resumed run does not adapt again."""
    for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            callback.set_model(model)
            callback.on_train_begin()
