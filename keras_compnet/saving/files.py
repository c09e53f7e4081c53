"""Files that are complete or absent."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from keras_compnet._core.types import AnyPath


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """An error such as a full disk names no file, and others name a temporary one."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and ".partial" not in str(error.filename):
            raise
        if error.errno is None:
            raise OSError(f"Cannot write {path}: {error}") from error
        raise OSError(error.errno, f"Cannot write: {os.strerror(error.errno)}", str(path)) from error


@contextlib.contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` in one step. `scratch` must be on the same file system.

    It may be made a folder, or get files beside it. Those take their places one by one, once all are written.
    """
    target = path.resolve()
    # A folder may be a mount, or all that can be written to.
    scratch = scratch or (target if target.is_dir() else target.parent)
    with blaming(path), tempfile.TemporaryDirectory(prefix=".partial-", dir=scratch) as folder:
        partial = Path(folder, path.name or target.name)
        yield partial
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        for file in files:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())  # Otherwise a power cut can keep the rename and lose the contents.
        for file in files:
            inside = file.is_relative_to(partial)
            place = target / file.relative_to(partial) if inside else target.parent / file.relative_to(folder)
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.is_file():
                shutil.copymode(place, file)
            file.replace(place)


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
