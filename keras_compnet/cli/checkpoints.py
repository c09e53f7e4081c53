"""What an interrupted `train` leaves behind: `MODEL.checkpoint/run-FINGERPRINT/epoch-N.keras`.

The path says which data, settings and epoch a checkpoint belongs to, so one rename records them with the weights.
"""

import contextlib
import functools
import hashlib
import shutil
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path

import keras

from keras_compnet import CompNet
from keras_compnet.data import Splits
from keras_compnet.saving.files import write_whole
from keras_compnet.saving.outputs import digest_of

from .version import __version__

# A folder of another name is the user's.
_RUNS = "run-" + "[0-9a-f]" * 16


def fingerprint(settings: dict, splits: Splits, sources: Iterable[Path]) -> str:
    """A digest of the settings, the data and the `sources`, which are files or folders, such as weights."""
    digest = hashlib.sha256(ascii((__version__, sorted(settings.items()), splits.class_names)).encode())
    for images, labels in splits.all.as_numpy_iterator():
        digest.update(images.tobytes() + labels.tobytes())
    for file in (file for source in sources for file in [source, *sorted(source.rglob("*"))] if file.is_file()):
        digest.update(bytes.fromhex(digest_of(file)))
    return digest.hexdigest()[:16]


class Checkpoints:
    def __init__(self, model_path: Path, run: str) -> None:
        target = model_path.resolve()
        self.root = target.with_name(f"{target.name}.checkpoint")
        self.folder = self.root / f"run-{run}"

    def _saved(self) -> list[tuple[int, Path]]:
        return sorted((int(path.stem.removeprefix("epoch-")), path) for path in self.folder.glob("epoch-*.keras"))

    def restore(self) -> tuple[CompNet, int] | None:
        """The adapted, compiled model of this run and the number of epochs that it has had."""
        if saved := self._saved():
            epoch, path = saved[-1]
            try:
                return keras.saving.load_model(path), epoch
            except (ValueError, OSError, zipfile.BadZipFile):
                warnings.warn(f"The checkpoint {path} is damaged. Starting again.", stacklevel=1)
        elif any(self.root.glob(f"{_RUNS}/epoch-*.keras")):
            warnings.warn(f"{self.root} was made with other data or settings. Starting again.", stacklevel=1)
        return None

    def start(self) -> None:
        # Other runs keep their checkpoints until one run finishes, so that a mistyped option costs nothing.
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def save(self, model: CompNet, epoch: int) -> None:
        # `model.save` would recalibrate first, but a resumed run needs the weights that the optimizer has.
        write_whole(functools.partial(keras.saving.save_model, model), self.folder / f"epoch-{epoch}.keras")
        for _, path in self._saved()[:-1]:
            path.unlink()

    def remove(self) -> None:
        for folder in self.root.glob(_RUNS):
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # The folder stays if it holds other files.
            self.root.rmdir()
