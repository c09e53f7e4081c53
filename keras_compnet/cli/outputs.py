"""Names for the pictures that `predict` writes."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path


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
