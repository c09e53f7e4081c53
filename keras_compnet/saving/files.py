"""Atomic writing, which leaves a file either complete or absent."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from keras_compnet._core.types import AnyPath


@contextlib.contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Names `path` in errors of writing, since some, such as a full disk, name no file or only a temporary one."""
    try:
        yield
    except OSError as error:
        refusal = isinstance(error, FileExistsError) and error.errno is None
        if refusal or (error.filename is not None and ".partial" not in str(error.filename)):
            raise
        if error.errno is None:
            raise OSError(f"Cannot write {path}: {error}") from error
        raise OSError(error.errno, f"Cannot write: {os.strerror(error.errno)}", str(path)) from error


@contextlib.contextmanager
def replacing(
    path: Path, scratch: Path | None = None, announce: Callable[[Mapping[Path, Path]], None] | None = None
) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` in one step. `scratch` must be on the same file system.

    The caller may make it a folder, or write files beside it. Once all are written, all move into place, or none.
    Just before that, `announce` gets the destination of each, and may raise to prevent the move.
    """
    target = path.resolve()
    # A target folder holds its own temporary files, since it may be a mount point or the only writable place.
    scratch = scratch or (target if target.is_dir() else target.parent)
    with errors_naming(path), tempfile.TemporaryDirectory(prefix=".partial-", dir=scratch) as folder:
        partial = Path(folder, path.name or target.name)
        yield partial
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        for file in files:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())  # Otherwise a power cut can keep the rename and lose the contents.
        moves = {
            file: target / file.relative_to(partial)
            if file.is_relative_to(partial)
            else target.parent / file.relative_to(folder)
            for file in files
        }
        if announce:
            announce(moves)
        _move_all(moves, Path(tempfile.mkdtemp(dir=folder)))


def _move_all(moves: Mapping[Path, Path], aside: Path) -> None:
    """Moves the files into place, and restores the replaced ones if a move fails or is interrupted."""
    with contextlib.ExitStack() as undoing:
        for number, (file, place) in enumerate(moves.items()):
            for folder in itertools.filterfalse(Path.exists, reversed(place.parents)):
                folder.mkdir()
                undoing.callback(folder.rmdir)
            if not place.is_file():
                file.replace(place)
                undoing.callback(place.unlink)
                continue
            shutil.copymode(place, file)
            # The last file needs no backup, so a single file is replaced atomically.
            if number + 1 < len(moves):
                undoing.callback(place.replace(aside / str(number)).replace, place)
            file.replace(place)
        undoing.pop_all()


def write_whole(write: Callable[[AnyPath], object], target: AnyPath, overwrite: bool = True) -> None:
    """Calls `write` so that a local `target` is replaced atomically. Streams and remote paths are left to Keras."""
    question = f"{target} already exists. Overwrite it? [y/n] "
    if not isinstance(target, str | os.PathLike) or "://" in str(target):
        write(target)
    elif overwrite or not os.path.exists(target) or input(question).strip().lower() == "y":
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(target)) as partial:
            try:
                write(str(partial))
            except ValueError as error:
                error.args = (str(error).replace(str(partial), str(target)),)
                raise
