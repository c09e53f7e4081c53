"""Stores a frozen backbone's features, so that each image passes through it once."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import keras
import numpy as np
from keras import ops

from keras_compnet._backend.compiling import program_of
from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import AnyPath, Tensor
from keras_compnet.saving.files import errors_naming
from keras_compnet.structures.batches import in_groups

_IGNORED_KEYS, _REFERENCE_KEYS = (
    {"name", "shared_object_id", "trainable"},
    {"keras_history", "input_layers", "output_layers"},
)


def run_extractor(extractor: keras.Model, images: np.ndarray) -> list[Tensor]:
    """The float32 features of `images`, which stay on the device."""
    return program_of(extractor, features_of)(images)


def features_of(extractor: keras.Model, images: Tensor) -> list[Tensor]:
    grids = extractor(ops.cast(images, "float32"))
    return [ops.cast(grid, "float32") for grid in keras.tree.flatten(grids)]


def _without_names(config: object, places: Mapping[str, int]) -> object:
    """A model's config, which refers to each layer by its place in the model instead of its name."""
    if isinstance(config, list | tuple):
        return [_without_names(item, places) for item in config]
    if not isinstance(config, dict):
        return config
    if "output_layers" in config:
        places = {layer["name"]: place for place, layer in enumerate(config["layers"])}
    return {
        key: [places.get(one, one) for one in keras.tree.flatten(value)]
        if key in _REFERENCE_KEYS
        else _without_names(value, places)
        for key, value in config.items()
        if key not in _IGNORED_KEYS
    }


def fingerprint_of(extractor: keras.Model) -> bytes:
    """A hash of the layers, their connections, their options and their weights. Equal models may differ in names."""
    config = _without_names(keras.saving.serialize_keras_object(extractor), {})
    shapes = [output.shape for output in extractor.outputs]
    digest = hashlib.sha256(json.dumps([config, shapes], sort_keys=True, default=str).encode())
    for weight in extractor.weights:
        digest.update(np.ascontiguousarray(to_numpy(weight.value)).data)
    return digest.digest()


class FeatureCache:
    """Backbone features in memory or, given a `directory`, on disk.

    An entry is found by a hash of the backbone (layers, scaling and weights) and of the image's
    pixels, so it cannot go stale. A damaged entry is computed again. None is ever evicted;
    delete the directory to free the space.

    Args:
        directory: Where entries are kept between runs. It is made if it is missing.

    >>> cache = FeatureCache("features")
    >>> model.explain(images, cache=cache).labels.shape
    (48,)
    """

    def __init__(self, directory: AnyPath | None = None) -> None:
        self.directory = None if directory is None else Path(directory)
        self._entries: dict[str, list[np.ndarray]] = {}
        if self.directory:
            self.directory.mkdir(parents=True, exist_ok=True)

    def features(self, extractor: keras.Model, images: np.ndarray) -> list[np.ndarray]:
        """Run a backbone on the images that are not stored yet.

        Args:
            extractor: Such as `model.extractor`.
            images: `(N, height, width, 3)`.

        Returns:
            An `(N, h, w, D)` array for each output of `extractor`.

        >>> [grid.shape for grid in FeatureCache().features(model.extractor, images)]
        [(48, 14, 14, 16), (48, 5, 5, 32)]
        """
        return feature_function(extractor, self)(images)

    def _path(self, key: str) -> Path:
        return Path(self.directory or "", f"{key}.npz")

    def read(self, key: str) -> list[np.ndarray] | None:
        """The features that are stored under `key`, or None if the entry is missing or damaged."""
        if not self.directory:
            return self._entries.get(key)
        try:
            with self._path(key).open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
                return list(archive.values())
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def write(self, key: str, levels: list[np.ndarray]) -> None:
        if not self.directory:
            self._entries[key] = levels
            return
        # The file is not synced to disk, since an entry that a power cut damages is only computed again.
        path = self._path(key)
        with errors_naming(path), tempfile.TemporaryDirectory(prefix=".partial-", dir=self.directory) as folder:
            np.savez(partial := Path(folder, "entry.npz"), *levels)
            partial.replace(path)

    def fetch(self, extractor: keras.Model, fingerprint: bytes, images: np.ndarray) -> tuple[list[str], list]:
        """Each image's key, and its features."""
        prefix = fingerprint + f"{images.dtype}{images.shape[1:]}".encode()
        keys = [_digest(prefix, image) for image in images]
        entries = list(map(self.read, keys))
        for rows in in_groups((row for row, entry in enumerate(entries) if not entry), 32):
            for row, *levels in zip(rows, *map(to_numpy, run_extractor(extractor, images[rows])), strict=True):
                self.write(keys[row], levels)
                entries[row] = levels
        return keys, entries

    def load(self, keys: Sequence[str]) -> list[np.ndarray]:
        entries = list(map(self.read, keys))
        if lost := [key for key, entry in zip(keys, entries, strict=True) if not entry]:
            raise OSError(f"The cache entry {self._path(lost[0])} was damaged or removed during `fit`. Run it again.")
        return _stacked(entries)


def _digest(prefix: bytes, image: np.ndarray) -> str:
    digest = hashlib.sha256(prefix)
    digest.update(np.ascontiguousarray(image).data)
    return digest.hexdigest()


def _stacked(entries: Sequence) -> list[np.ndarray]:
    return [np.stack(level) for level in zip(*entries, strict=True)]


Cache: TypeAlias = FeatureCache | AnyPath | bool | None


def as_cache(cache: Cache) -> FeatureCache | None:
    if cache is None or cache is False:
        return None
    return cache if isinstance(cache, FeatureCache) else FeatureCache(None if cache is True else cache)


def feature_function(extractor: keras.Model, cache: FeatureCache | None) -> Callable[[np.ndarray], list[Tensor]]:
    """A function from images to features, which is valid for as long as the extractor's weights do not change."""
    if cache is None:
        return lambda images: run_extractor(extractor, images)
    fingerprint = fingerprint_of(extractor)
    return lambda images: _stacked(cache.fetch(extractor, fingerprint, images)[1])
