"""A model as a flat list of calls, so that nested models can be searched, cut short and copied."""

from dataclasses import dataclass, field

import keras
from keras import tree

from keras_compnet._core.types import Config, Tensor


@dataclass(eq=False)
class Step:
    """One call. Without an `operation` it only gives its argument another name."""

    path: str
    operation: keras.Operation | None
    args: tuple
    output: Tensor
    kwargs: Config = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def shape(self) -> tuple:
        """Empty unless the output is one tensor."""
        return tuple(getattr(self.output, "shape", ()))

    @property
    def needs(self) -> set[int]:
        return _tensor_ids((self.args, self.kwargs))


def _tensor_ids(structure: Tensor) -> set[int]:
    return {id(leaf) for leaf in tree.flatten(structure) if isinstance(leaf, keras.KerasTensor)}


def _placeholders(tensors: Tensor) -> Tensor:
    return tree.map_structure(lambda t: keras.Input(batch_shape=t.shape, dtype=t.dtype), tensors)


def alias(path: str, tensors: Tensor) -> Step:
    return Step(path, None, (tensors,), _placeholders(tensors))


def can_be_split(model: keras.Model) -> bool:
    """A class with its own config, such as KerasHub's ViT, may hold layers that cannot be saved alone."""
    try:
        for layer in model.layers:
            _rebuilt(layer, layer.name)
    except ValueError:
        return False
    return True


def _as_functional(model: keras.Model, inputs: Tensor) -> keras.Model | None:
    if isinstance(model, keras.Function):
        if not type(model).call.__module__.startswith("keras."):
            # Its own `call` may do more than its graph shows.
            return None
        if not type(model).get_config.__module__.startswith("keras.") and not can_be_split(model):
            return None
        # A plain wrapper, because cloning would repeat a subclass's constructor and `compile`.
        return keras.Model(model.inputs, model.output)
    model(inputs)
    if len(model.weights) != len({id(weight) for layer in model.layers for weight in layer.weights}):
        return None
    try:
        start = _placeholders(inputs)
        return keras.Model(start, model.call(start))
    except (TypeError, ValueError, NotImplementedError):
        # Its `call` needs real tensors, so it stays in one piece.
        return None


def trace(operation: keras.Operation, *args: Tensor, path: str = "", **kwargs: Tensor) -> list[Step]:
    """Call `operation` on symbolic tensors and list every call inside it. The last step is its result."""
    prefix = f"{path}/" if path else ""
    if isinstance(operation, keras.Sequential):
        steps, tensors = [], args[0]
        for layer in operation.layers:
            steps += trace(layer, tensors, path=prefix + layer.name)
            tensors = steps[-1].output
        return [*steps, alias(path, tensors)]

    model = _as_functional(operation, args[0]) if isinstance(operation, keras.Model) and args else None
    if model is None:
        return [Step(path or operation.name, operation, args, operation(*args, **kwargs), kwargs)]

    steps = [alias("", args[0])]

    def record(inner: keras.Operation, *inner_args: Tensor, **inner_kwargs: Tensor) -> Tensor:
        inner_steps = trace(inner, *inner_args, path=prefix + inner.name, **inner_kwargs)
        last = inner_steps[-1]
        if last.operation is None:
            # `clone_model` needs a connected graph, so it continues from the nested model's own output.
            inner_steps[-1] = Step(last.path, None, last.args, inner(*inner_args, **inner_kwargs))
        steps.extend(inner_steps)
        return inner_steps[-1].output

    start = tree.pack_sequence_as(model.input, tree.flatten(steps[0].output))
    clone = keras.models.clone_model(model, start, clone_function=lambda layer: layer, call_function=record)
    return [*steps, alias(path, clone.output)]


def ancestors(steps: list[Step], targets: list[Step]) -> list[Step]:
    """The steps that `targets` depend on, themselves included, in order."""
    needed, kept = _tensor_ids([target.output for target in targets]), []
    for step in reversed(steps):
        if needed & _tensor_ids(step.output):
            needed |= step.needs
            kept.append(step)
    return kept[::-1]


def bottlenecks(steps: list[Step]) -> set[Step]:
    """The steps that no skip connection passes by."""
    needed: set[int] = set()
    found = set()
    for step in reversed(steps):
        needed -= _tensor_ids(step.output)
        if not needed:
            found.add(step)
        needed |= step.needs
    return found


def _rebuilt(operation: keras.Operation, name: str) -> keras.Operation:
    try:
        config = {**operation.get_config(), "name": name}
        if isinstance(operation, keras.layers.Lambda):
            # Its function is a live object of this process, not something read from a file.
            return keras.layers.Lambda.from_config(config, safe_mode=False)
        return type(operation).from_config(config)
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            "Each layer of a backbone must be rebuildable from its config: implement `get_config` and "
            f"`from_config`. Received: layer {operation.name!r} of class {type(operation).__name__}"
        ) from error


class Replay:
    """Repeats steps on other tensors, with unique names and, if asked, on copies of the layers."""

    def __init__(self, reserved_name: str) -> None:
        self._names = {reserved_name}
        self._operations: dict[int, tuple[keras.Operation, keras.Operation]] = {}

    def __call__(
        self, steps: list[Step], source: Tensor, inputs: Tensor, targets: list[Step], *, copy: bool
    ) -> list[Tensor]:
        values = {id(source): inputs}
        for step in ancestors(steps, targets):
            args, kwargs = tree.map_structure(lambda leaf: values.get(id(leaf), leaf), (step.args, step.kwargs))
            result = args[0] if step.operation is None else self.call(step.operation, args, kwargs, copy=copy)
            values.update(zip(map(id, tree.flatten(step.output)), tree.flatten(result), strict=True))
        return [values[id(target.output)] for target in targets]

    def call(self, original: keras.Operation, args: tuple, kwargs: Config, *, copy: bool) -> Tensor:
        if id(original) in self._operations:
            return self._operations[id(original)][1](*args, **kwargs)
        name = original.name
        while name in self._names:
            name += "_"
        self._names.add(name)
        is_layer = isinstance(original, keras.Layer)
        operation = _rebuilt(original, name) if (copy and is_layer) or name != original.name else original
        # Holding the original keeps its id from being reused.
        self._operations[id(original)] = original, operation
        result = operation(*args, **kwargs)
        if is_layer and operation is not original:
            operation.set_weights(original.get_weights())
            if isinstance(operation, keras.layers.Normalization):
                operation.finalize_state()
        return result
