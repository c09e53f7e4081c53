"""Output files: checked before the work starts, and complete or absent after it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def check_writable(option: str, path: Path, *suffixes: str) -> None:
    if path.suffix not in suffixes or path.is_dir():
        raise ValueError(f"{option} must name a {' or '.join(suffixes)} file, and not a folder. Received: {path}")
    make_folder(option, path.resolve().parent)


def make_folder(option: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write in the folder {folder}: {error.strerror}. Choose another {option}.") from None


@contextlib.contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` in one step. `scratch` must be on the same file system."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=scratch or target.parent) as folder:
        partial = Path(folder, path.name)
        yield partial
        with partial.open("r+b") as stream:
            os.fsync(stream.fileno())  # Otherwise a power cut can keep the rename and lose the contents.
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
