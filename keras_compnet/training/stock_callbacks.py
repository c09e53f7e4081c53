"""What Keras's own callbacks need to work on a `CompNet`."""

from typing import TypeAlias

import keras

from keras_compnet.training import distillation, objective

Callbacks: TypeAlias = list | keras.callbacks.CallbackList | None
_LOSSES = (*objective.TERMS, *distillation.TERMS)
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


def restore_backups(model: keras.Model, callbacks: Callbacks) -> None:
    """Restore now what `BackupAndRestore` would restore later, so that a resumed run does not adapt again."""
    for callback in _listed(callbacks):
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            callback.set_model(model)
            callback.on_train_begin()
