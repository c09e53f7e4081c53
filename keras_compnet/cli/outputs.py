"""Output files are checked before the work starts."""

import itertools
import tempfile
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


def unused_name(folder: Path, image: Path, kind: str, taken: set[str]) -> Path:
    """Photos in different folders share names, and no picture may replace an input."""
    stem = image.stem[:50]  # File systems allow 255 bytes.
    names = (folder / f"{stem}-{kind}{f'-{number}' if number > 1 else ''}.png" for number in itertools.count(1))
    path = next(path for path in names if str(path.resolve()).casefold() not in taken)
    taken.add(str(path.resolve()).casefold())
    return path
