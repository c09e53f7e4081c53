"""The occlusion generator as a Keras augmentation layer."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import keras
import numpy as np

from keras_compnet._backend.private import resolved_seed
from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath, Config, Tensor
from keras_compnet.occlusion.generator import KINDS, LEVELS, Levels, OcclusionGenerator, checked_kinds, checked_levels

# This is global to the process, since a tf.data pipeline calls the layer from threads of its own.
_suspensions: list[None] = []


@contextlib.contextmanager
def occlusion_suspended() -> Iterator[None]:
    """Every `RandomOcclusion` passes its images through, so that a pipeline can be read clean."""
    _suspensions.append(None)
    try:
        yield
    finally:
        _suspensions.pop()


def _tensorflow_of(value: Tensor) -> ModuleType | None:
    """TensorFlow, if `value` is one of its tensors. The layer never imports it."""
    tf = sys.modules.get("tensorflow")
    return tf if tf and isinstance(value, tf.Tensor) else None


def _folder(name: str, value: AnyPath | None) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError(f"`{name}` must be a folder, so that the layer can be saved. Received: {name}={value!r}")
    return None if value is None else os.fspath(value)


@keras.saving.register_keras_serializable(package="keras_compnet")
class RandomOcclusion(keras.layers.Layer):
    """Occludes each image with a random kind and level; does nothing when `training=False`.

    Takes `(height, width, 3)` or `(batch, height, width, 3)` RGB in 0..255, and keeps the shape and dtype. It draws
    with NumPy, so it belongs in a `tf.data` pipeline, where it runs on every backend. It pauses while `adapt` reads.

    Args:
        probability: The chance that an image is occluded.
        kinds: Names from `KINDS`.
        levels: Names from `LEVELS`, or a dict of name to `(low, high)`.
        textures, objects: Folders, as for `OcclusionGenerator`. They are read when first needed, so a saved
            model loads and predicts without them.
        seed: Fixes the sequence of draws. By default that of `keras.utils.set_random_seed`, or 0.

    >>> RandomOcclusion(1.0)(np.zeros((2, 32, 32, 3), "uint8")).shape[1]
    32
    """

    def __init__(
        self,
        probability: float = 0.5,
        *,
        kinds: Iterable[str] = KINDS,
        levels: Levels = LEVELS,
        textures: AnyPath | None = None,
        objects: AnyPath | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.probability = checks.share("probability", probability)
        self.kinds, self.levels = checked_kinds(kinds), checked_levels(levels)
        if not self.kinds or not self.levels:
            raise ValueError(f"At least one kind and one level are needed. Received: {kinds=}, {levels=}")
        self.textures, self.objects = _folder("textures", textures), _folder("objects", objects)
        self.seed = resolved_seed(seed)
        self.supports_jit = False
        self._rng = np.random.default_rng(self.seed)
        self._generator: OcclusionGenerator | None = None

    def __call__(self, images: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Keras would convert the tensors of a tf.data graph to JAX or PyTorch ones, which cannot be done.
        if _tensorflow_of(images) and keras.backend.backend() != "tensorflow":
            return self.call(images, *args, **kwargs)
        return super().__call__(images, *args, **kwargs)

    def call(self, images: Tensor, training: bool = True) -> Tensor:
        self.compute_output_shape(tuple(images.shape))
        if not training:
            return images
        if self._generator is None:
            self._generator = OcclusionGenerator(textures=self.textures, objects=self.objects, seed=self.seed)
        if tf := _tensorflow_of(images):
            return tf.ensure_shape(tf.numpy_function(self._occlude, [images], images.dtype), images.shape)
        return keras.ops.convert_to_tensor(self._occlude(keras.ops.convert_to_numpy(images)), images.dtype)

    def _occlude(self, images: np.ndarray) -> np.ndarray:
        assert self._generator is not None
        if _suspensions:
            return images
        result, covers = images.copy(), list(self.levels.values())
        for image in result if result.ndim == 4 else [result]:
            if self._rng.random() < self.probability:
                kind, cover = self.kinds[self._rng.integers(len(self.kinds))], covers[self._rng.integers(len(covers))]
                key = [int(self._rng.integers(2**32))]
                image[...] = self._generator.occlude(image, kind, cover, key=key)[0]
        return result

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        if len(input_shape) not in (3, 4) or input_shape[-1] not in (3, None):
            raise ValueError(
                "RandomOcclusion takes inputs of shape (height, width, 3) or (batch, height, width, 3). "
                f"Received: input_shape={input_shape}"
            )
        return input_shape

    def compute_output_spec(self, images: Tensor, training: bool = True) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(images.shape), images.dtype)

    def get_config(self) -> Config:
        plain = {name: getattr(self, name) for name in ("probability", "textures", "objects", "seed")}
        levels = {name: list(cover) for name, cover in self.levels.items()}
        return super().get_config() | plain | {"kinds": list(self.kinds), "levels": levels}
