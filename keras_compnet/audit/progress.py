"""Saves the finished steps of an audit, so that a stopped one can resume."""

import hashlib
import json
import shutil
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_compnet.labels.annotations import Annotations
from keras_compnet.saving.files import replacing

_IMAGES = "images.json"


def fingerprint(annotations: Annotations, *settings: object) -> str:
    """A digest of the labels and settings. It omits the images, so a briefly missing one costs no finished step."""
    digest = hashlib.sha256(ascii(settings).encode())
    for frame in annotations.listed:
        digest.update(json.dumps(frame[1:], default=lambda points: points.tolist()).encode())
    return digest.hexdigest()[:16]


def _load_arrays(path: Path) -> dict:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
        return dict(archive)


_SAVE_AND_LOAD: dict[str, tuple[Callable, Callable]] = {
    ".npz": (lambda arrays, path: np.savez(path, **arrays), _load_arrays),
    ".json": (lambda value, path: path.write_text(json.dumps(value)), lambda path: json.loads(path.read_text())),
    ".keras": (keras.saving.save_model, keras.saving.load_model),
}


class Progress:
    def __init__(self, out: Path, run: str) -> None:
        self.root, self.folder = out / ".audit-progress", out / ".audit-progress" / run
        if self.root.exists() and not self.folder.exists():
            warnings.warn(f"{self.root} was made with other labels or settings. Starting again.", stacklevel=1)
        self.folder.mkdir(parents=True, exist_ok=True)

    def step(self, name: str, work: Callable, *arguments: object) -> Any:
        """What `work` returns, or returned in an earlier run. The suffix of `name` selects the file format."""
        path = self.folder / name
        save, load = _SAVE_AND_LOAD[path.suffix]
        if path.exists():
            try:
                return load(path)
            except (ValueError, OSError, EOFError, zipfile.BadZipFile):
                warnings.warn(f"{path} is damaged, so that step is done again.", stacklevel=1)
        value = work(*arguments)
        with replacing(path) as partial:
            save(value, partial)
        return value

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def forget(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()

    def have_changed(self, images: Mapping[int, str]) -> bool:
        """Whether any of these frames had another digest in an earlier run."""
        earlier = self.step(_IMAGES, dict)
        return any(earlier.get(str(number), digest) != digest for number, digest in images.items())

    def remember(self, images: Mapping[int, str]) -> None:
        known = self.step(_IMAGES, dict) | {str(number): digest for number, digest in images.items()}
        with replacing(self.folder / _IMAGES) as partial:
            partial.write_text(json.dumps(known))

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
