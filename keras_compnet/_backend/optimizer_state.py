"""Resets, saves and restores an optimizer's state, such as its momentum."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_compnet._backend import devices
from keras_compnet._core.types import T

# These are the user's choices, or suit the number format, and owe nothing to the weights.
_SETTINGS = ("learning_rate", "dynamic_scale")


def slots(optimizer: keras.Optimizer, weights: Sequence[keras.Variable], name: str) -> list[keras.Variable | None]:
    """Each weight's variable of the kind `name`, such as "momentum", if it has one."""
    named = defaultdict(list)
    for variable in optimizer.variables:
        named[variable.name].append(variable)
    return [(named[f"{weight.path.replace('/', '_')}_{name}"] or [None]).pop(0) for weight in weights]


def _inner_last(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    yield optimizer
    for inner in filter(None, [getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ())]):
        yield from _inner_last(inner)


def _start_value(optimizer: keras.Optimizer, variable: keras.Variable) -> float:
    if variable.name.endswith("_accumulator"):
        return getattr(optimizer, "initial_accumulator_value", 0)
    # Nadam's running product is its only variable without a name.
    unnamed = re.fullmatch(r"variable(_\d+)?", variable.name)
    return 1 if unnamed and isinstance(optimizer, keras.optimizers.Nadam) else 0


def _is_schedule_free(optimizer: keras.Optimizer) -> bool:
    """The momentum of such an optimizer is a second copy of the weights."""
    return isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW)


def _assign_copy(variable: keras.Variable, weight: keras.Variable) -> None:
    """On JAX, a plain `assign` would leave both with one array, which a step frees when it reads either."""
    variable.assign(ops.copy(weight))


def reset_optimizer(model: keras.Model) -> None:
    """Restores the optimizer's initial state. The momentum and averages of old weights would pull new ones back."""
    if not getattr(getattr(model, "optimizer", None), "built", False):
        return
    with devices.scope_of(model):
        for optimizer in _inner_last(model.optimizer):
            for variable in optimizer.variables:
                if variable.name not in _SETTINGS:
                    variable.assign(ops.full(variable.shape, _start_value(optimizer, variable), variable.dtype))
            if _is_schedule_free(optimizer):
                weights = model.trainable_variables
                for copy, weight in zip(slots(optimizer, weights, "momentum"), weights, strict=True):
                    if copy is not None:
                        _assign_copy(copy, weight)


def _numbered(names: Sequence[str]) -> list[str]:
    """Keras's own numbers differ from run to run, so equal names are counted anew."""
    counts, numbered = Counter[str](), []
    for name in (re.sub(r"_\d+(?=/|$)", "", name) for name in names):
        counts[name] += 1
        numbered.append(f"{name}#{counts[name]}")
    return numbered


def _state(optimizer: keras.Optimizer, model: keras.Model) -> dict[str, tuple[keras.Variable, keras.Variable | None]]:
    """Each variable with the weight that it is for, under a lasting name such as `kernels/directions#2 momentum`."""
    names = _numbered(["/".join(weight.path.split("/")[-2:]) for weight in model.weights])
    prefixes, counts, found = defaultdict(list), Counter[str](), {}
    for name, weight in zip(names, model.weights, strict=True):
        if weight.trainable:
            prefixes[weight.path.replace("/", "_") + "_"].append((name, weight))
    for variable, name in zip(optimizer.variables, _numbered([x.name for x in optimizer.variables]), strict=True):
        prefix, weight = max(filter(variable.name.startswith, prefixes), key=len, default=""), None
        if counts[variable.name] < len(prefixes.get(prefix, ())):
            name, weight = prefixes[prefix][counts[variable.name]]
            name += " " + variable.name.removeprefix(prefix)
        counts[variable.name] += 1
        found[name] = variable, weight
    return found


def _optimizers(model: keras.Model) -> dict[str, keras.Optimizer]:
    optimizer = getattr(model, "optimizer", None)
    return {str(at): one for at, one in enumerate(() if optimizer is None else _inner_last(optimizer))}


def state_names(model: keras.Model) -> dict[str, np.ndarray]:
    """The names of the variables of the model's optimizers, to save beside them, since Keras files them by position."""
    return {at: np.frombuffer("\n".join(_state(x, model)).encode(), "uint8") for at, x in _optimizers(model).items()}


def restore_by_name(model: keras.Model, names: Mapping[str, np.ndarray], untrained: Collection[str]) -> None:
    """Have the optimizers read their part of the file that is being loaded by its `state_names`.

    A file from before those has its variables in today's order, but none for the weights that it left `untrained`.
    """

    def load(optimizer: keras.Optimizer, listed: np.ndarray | None, store: Mapping) -> None:
        del optimizer.load_own_variables
        state, count = _state(optimizer, model), len(store.keys())
        orders = [
            [name for name in state if name.partition("#")[0] not in untrained],
            # An optimizer that has taken no step has only these.
            [name for name in state if name.partition("#")[0] in ("iteration", "learning_rate")],
        ]
        orders = orders if listed is None else [listed.tobytes().decode().splitlines()]
        saved = next((order for order in orders if len(order) == count and set(order) <= state.keys()), None)
        if saved is None:
            return optimizer.load_own_variables(store)
        places, is_free = {name: str(at) for at, name in enumerate(saved)}, _is_schedule_free(optimizer)
        for name, (variable, weight) in state.items():
            if name in places:
                variable.assign(store[places[name]])
            elif name.endswith(" average") or (is_free and name.endswith(" momentum")):
                _assign_copy(variable, weight)
            elif weight is not None:
                variable.assign(ops.full(variable.shape, _start_value(optimizer, variable), variable.dtype))

    # Only the optimizer is shown its part of the file, and it is shown that after the model's.
    for at, optimizer in _optimizers(model).items():
        optimizer.load_own_variables = functools.partial(load, optimizer, names.get(at))


def in_jax_state(model: keras.Model, state: tuple, function: Callable[[], T]) -> tuple[T, tuple]:
    """Runs `function` on the weights and the optimizer in the state of a JAX step. Returns the new state too."""
    trainable, fixed, optimizer, metrics = state
    groups = model.trainable_variables, model.optimizer.variables
    with keras.StatelessScope(zip([*groups[0], *groups[1]], [*trainable, *optimizer], strict=True)) as scope:
        result = function()
    trainable, optimizer = ([scope.get_current_value(variable) for variable in group] for group in groups)
    return result, (trainable, fixed, optimizer, metrics)
