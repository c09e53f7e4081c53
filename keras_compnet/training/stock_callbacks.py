"""What Keras's own callbacks need to work on a `CompNet`."""

from pathlib import Path
from typing import TypeAlias

import keras

from keras_compnet.training import distillation, objective, occluded_copies

Callbacks: TypeAlias = list | keras.callbacks.CallbackList | None
_LOSSES = (*objective.TERMS, *distillation.TERMS, occluded_copies.TERM)
_BETTER = dict.fromkeys(_LOSSES, "min") | {"occluded_accuracy": "max"}


def _listed(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    return [one for one in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)) if one is not None]


def ready_to_monitor(callbacks: Callbacks) -> Callbacks:
    """Keras knows which way is better only for compiled metrics, and a callback sees only earlier ones' logs."""
    for callback in _listed(callbacks):
        name = str(getattr(callback, "monitor", "")).removeprefix("val_")
        if getattr(callback, "mode", None) == "auto" and name in _BETTER:
            callback.mode = _BETTER[name]
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    return sorted(_listed(callbacks), key=lambda callback: not getattr(callback, "adds_to_logs", False))


def _backups(callbacks: Callbacks) -> list[keras.callbacks.BackupAndRestore]:
    return [one for one in _listed(callbacks) if isinstance(one, keras.callbacks.BackupAndRestore)]


def is_backup(path: object, callbacks: Callbacks) -> bool:
    """Whether a file only serves to resume this run, and so must hold the weights that the optimizer has."""
    return any(Path(str(path)).parent == Path(one.backup_dir) for one in _backups(callbacks))


def restore_backups(model: keras.Model, callbacks: Callbacks) -> None:
    """Restore now what `BackupAndRestore` would restore later, so that a resumed run does not adapt again."""
    for callback in _backups(callbacks):
        callback.set_model(model)
        callback.on_train_begin()
