"""Files that are complete or absent."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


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
