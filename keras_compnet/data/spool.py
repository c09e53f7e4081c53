"""Decoded images in a nameless file, so that a set larger than memory is still decoded only once."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterable

import numpy as np

from keras_compnet.structures.batches import Batch


class Spool:
    def __init__(self, examples: Iterable[Batch], size: tuple[int, int]) -> None:
        self.shape, self._lock = (*size, 3), threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        labels, sizes, self.sources = [], [], []
        for one in examples:
            self._file.write(one.images.tobytes())
            labels.append(one.parts["labels"].item())
            sizes += one.parts["sizes"][0].tolist()
            self.sources.append(one.parts["sources"].item())
        self.labels, self.sizes = np.array(labels, "int32"), np.array(sizes, "int32").reshape(-1, 2)
        self.nbytes = len(labels) * math.prod(self.shape)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Not through a memory map, whose pages would count as the process's own."""
        images = np.empty((len(rows), *self.shape), np.uint8)
        with self._lock:
            for image, row in zip(images, rows.tolist(), strict=True):
                self._file.seek(row * image.nbytes)
                self._file.readinto(image.data)
        return images
