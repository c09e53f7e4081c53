"""Output files are checked before the work starts."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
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


class PictureNames:
    """Photos in different folders share names, and no picture may replace one of the `inputs`."""

    def __init__(self, inputs: Iterable[Path] = ()) -> None:
        self.taken = set(map(_identity, inputs))
        self.numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def __call__(self, folder: Path, image: Path, kind: str) -> Path:
        stem = f"{image.stem[:50]}-{kind}"  # File systems allow 255 bytes.
        self.taken.add(_identity(image))
        numbers = self.numbers[str(folder / stem).casefold()]
        names = (folder / f"{stem}{f'-{number}' if number > 1 else ''}.png" for number in numbers)
        path = next(path for path in names if _identity(path) not in self.taken)
        self.taken.add(_identity(path))
        return path


def _identity(path: Path) -> str:
    return str(path.resolve()).casefold()
