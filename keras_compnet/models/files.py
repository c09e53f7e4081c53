"""Saves a `CompNet` so that a failure leaves the earlier file as it was."""

import os
from collections.abc import Callable
from pathlib import Path

from keras_compnet._core.types import AnyPath
from keras_compnet._core.writing import replacing


def write_whole(write: Callable[[AnyPath], object], target: AnyPath, overwrite: bool = True) -> None:
    """Streams and remote paths are left to Keras."""
    if not isinstance(target, str | os.PathLike) or "://" in str(target):
        write(target)
    elif overwrite or not os.path.exists(target) or _agrees_to_overwrite(target):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(target)) as partial:
            try:
                write(str(partial))
            except ValueError as error:
                error.args = (str(error).replace(str(partial), str(target)),)
                raise


def _agrees_to_overwrite(target: AnyPath) -> bool:
    return input(f"{target} already exists. Overwrite it? [y/n] ").strip().lower() == "y"
