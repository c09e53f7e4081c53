"""The pictures that `predict` writes."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from keras_compnet.saving.outputs import Output, claiming


class Pictures(contextlib.ExitStack):
    """Saves pictures under free names: a name is numbered if another photo or a file of the user's has it."""

    def __init__(self, *folders: Path | None) -> None:
        super().__init__()
        self.folders, self.taken = {one.resolve() for one in folders if one}, set[str]()
        self.numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def __enter__(self) -> "Pictures":
        with contextlib.ExitStack() as stack:
            self.outputs: dict[Path, Output] = {
                x: stack.enter_context(claiming(x, is_folder=True)) for x in self.folders
            }
            self.push(stack.pop_all())
        return self

    def save(self, folder: Path, image: Path, kind: str, write: Callable[[Path], object]) -> str:
        """Saves one picture with `write`, and returns its path."""
        stem, output = f"{image.stem[:50]}-{kind}", self.outputs[folder.resolve()]  # File systems allow 255 bytes.
        self.taken.add(_identity(image))
        numbers = self.numbers[str(folder / stem).casefold()]
        names = (folder / f"{stem}{f'-{number}' if number > 1 else ''}.png" for number in numbers)
        path = next(path for path in names if _identity(path) not in self.taken and output.may_write(path))
        self.taken.add(_identity(path))
        with output.replacing(path) as partial:
            write(partial)
        return str(path)


def _identity(path: Path) -> str:
    return str(path.resolve()).casefold()
