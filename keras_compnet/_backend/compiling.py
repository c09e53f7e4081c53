"""Compiled functions of tensors on any backend, whose results stay on the device."""

import contextlib
import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from keras_compnet._backend import fusing
from keras_compnet._core.types import Tensor

# A function keeps this many programs. JAX compiles one for each size of data, and `adapt` may run many times.
_MAX_PROGRAMS = 64
# This lock is held while a graph is built, so that threads which need the same one do not each build it.
BUILDING = threading.RLock()


def _is_data(leaf: object) -> bool:
    return hasattr(leaf, "shape")


def _on_tensorflow(function: Callable, tensors: Sequence[Tensor], shapes: Sequence[tuple], _: Sequence) -> Callable:
    import tensorflow as tf

    with fusing.suspended():
        specs = [tf.TensorSpec(shape, tensor.dtype) for tensor, shape in zip(tensors, shapes, strict=True)]
        return tf.function(function, autograph=False).get_concrete_function(*specs)


def _on_jax(function: Callable, tensors: Sequence[Tensor], _: Sequence[tuple], weights: Sequence) -> Callable:
    import jax

    def stateless(values: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        with keras.StatelessScope(zip(weights, values, strict=True)):
            return function(*inputs)

    program = jax.jit(stateless).lower([one.value for one in weights], *tensors).compile()
    return lambda *inputs: program([one.value for one in weights], *inputs)


def _run(program: Callable, tensors: Sequence[Tensor]) -> Tensor:
    """Runs a program. It is a function of its own so that a benchmark can time it."""
    return program(*tensors)


class Compiled:
    """`function`, compiled once for each set of shapes and plain values. It may read the weights of `layers`.

    On TensorFlow, one graph serves any first axis of the arguments named in `varying`, or of all if that is None. A
    plain value with a `signature` counts as that, and is not kept. PyTorch runs the function as it is. With `any_size`,
    TensorFlow's graph also serves any height and width of a batch of images.
    """

    def __init__(
        self,
        function: Callable,
        layers: Sequence[keras.Layer] = (),
        varying: Iterable[str] | None = None,
        any_size: bool = False,
    ) -> None:
        self.function, self.layers, self.varying, self.any_size = function, layers, varying, any_size
        self.parameters = inspect.signature(function)
        self.programs = OrderedDict[Hashable, Callable]()  # the least recently used first

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        backend, given = keras.backend.backend(), self.parameters.bind(*args, **kwargs).arguments
        key, tensors, shapes = list[tuple](), [], []
        for name, value in given.items():
            free = backend == "tensorflow" and (self.varying is None or name in self.varying)
            for path, leaf in keras.tree.flatten_with_path(value):
                if _is_data(leaf):
                    tensors.append(_as_tensor(leaf))
                    axes = free * (3 if self.any_size and len(leaf.shape) == 4 else 1)
                    shapes.append((*[None] * axes, *leaf.shape[axes:]))
                # The key holds the type too, since True, 1 and 1.0 are equal.
                plain = None if _is_data(leaf) else (type(leaf), getattr(leaf, "signature", leaf))
                key.append((name, path, plain or (shapes[-1], tensors[-1].dtype)))

        def flat(*inputs: Tensor) -> Tensor:
            stream = iter(inputs)

            # `map_structure` would not do: on PyTorch it walks a dict in another order than `flatten` does.
            def fill(value: Any) -> Any:
                leaves = [next(stream) if _is_data(leaf) else leaf for leaf in keras.tree.flatten(value)]
                return keras.tree.pack_sequence_as(value, leaves)

            return self.function(**{name: fill(value) for name, value in given.items()})

        if backend == "torch":
            import torch

            with torch.no_grad():
                return _run(flat, tensors)
        return _run(self._program(tuple(key), flat, tensors, shapes), tensors)

    def _program(self, key: Hashable, flat: Callable, tensors: Sequence[Tensor], shapes: Sequence[tuple]) -> Callable:
        if (program := self.programs.get(key)) is None:
            with BUILDING:
                if (program := self.programs.get(key)) is None:
                    build = _on_jax if keras.backend.backend() == "jax" else _on_tensorflow
                    program = build(flat, tensors, shapes, [one for layer in self.layers for one in layer.variables])
                    self.programs[key] = program
                    while len(self.programs) > _MAX_PROGRAMS:
                        self.programs.popitem(last=False)
        with contextlib.suppress(KeyError):  # Another thread has just dropped it.
            self.programs.move_to_end(key)
        return program


def _as_tensor(value: Tensor) -> Tensor:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    dtype = {"f": "float32", "b": "float32", "i": "int32"}.get(value.dtype.kind, value.dtype.name)
    if keras.backend.backend() != "tensorflow":
        return keras.ops.convert_to_tensor(np.asarray(value, dtype))
    import tensorflow as tf

    # Keras's conversion takes ten times as long for a small array.
    return tf.constant(np.asarray(value, dtype))


def compiled(*varying: str) -> Callable[[Callable], Compiled]:
    """A decorator for functions that read no weights."""
    return lambda function: Compiled(function, (), varying)


def program_of(layer: keras.Layer, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function(layer, ...)`, compiled for batches of any size."""
    return kept_program(layer, function, functools.partial(function, layer), [layer])


def kept_program(
    owner: keras.Layer, key: Hashable, function: Callable, layers: Sequence[keras.Layer], any_size: bool = False
) -> Callable[..., Tensor]:
    """A function of the weights of `layers`, which lives as long as `owner`."""
    # The dict is in a namespace, since Keras would track one set directly on a layer, and search it on every save.
    programs = vars(owner).setdefault("_compiled", SimpleNamespace(programs={})).programs
    if key not in programs:
        programs.setdefault(key, _with_padded_rows(Compiled(function, layers, any_size=any_size)))
    return programs[key]


def forget_programs(owner: keras.Layer, layer: keras.Layer) -> None:
    """Frees the programs of `owner` whose key names a `layer` that is no longer used."""
    programs = getattr(vars(owner).get("_compiled"), "programs", {})
    for key in [key for key in programs if isinstance(key, tuple) and id(layer) in key]:
        del programs[key]


def _with_padded_rows(program: Compiled) -> Callable[..., Tensor]:
    def run(*args: Any, **kwargs: Any) -> Tensor:
        count = next(filter(_is_data, keras.tree.flatten((args, kwargs)))).shape[0]
        rows = padded_rows(np.arange(count))
        if len(rows) == count:
            return program(*args, **kwargs)
        args, kwargs = keras.tree.map_structure(lambda part: part[rows] if _is_data(part) else part, (args, kwargs))
        return keras.tree.map_structure(lambda part: part[:count], program(*args, **kwargs))

    return run


@compiled()
def stacked(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return keras.ops.stack(parts, axis)


def padded_rows(rows: np.ndarray) -> np.ndarray:
    """`rows` and, on JAX, which compiles for each size, repeats of them up to one of a few sizes."""
    step = 2 ** max(len(rows).bit_length() - 2, 0) if keras.backend.backend() == "jax" else 1
    return np.resize(rows, -(-len(rows) // step) * step)
