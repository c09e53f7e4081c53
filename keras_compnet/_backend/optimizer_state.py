"""What an optimizer remembers of earlier steps."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import keras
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


def reset_optimizer(model: keras.Model) -> None:
    """As before its first step. Momentum and averages of weights that were replaced would pull the new ones back."""
    if not getattr(getattr(model, "optimizer", None), "built", False):
        return
    with devices.scope_of(model):
        for optimizer in _inner_last(model.optimizer):
            for variable in optimizer.variables:
                if variable.name not in _SETTINGS:
                    variable.assign(ops.full(variable.shape, _start_value(optimizer, variable), variable.dtype))
            if isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW):
                # Its momentum is a second copy of the weights.
                weights = model.trainable_variables
                for copy, weight in zip(slots(optimizer, weights, "momentum"), weights, strict=True):
                    if copy is not None:
                        copy.assign(weight)


def in_jax_state(model: keras.Model, state: tuple, function: Callable[[], T]) -> tuple[T, tuple]:
    """Runs `function` on the weights and the optimizer in the state of a JAX step. Returns the new state too."""
    trainable, fixed, optimizer, metrics = state
    groups = model.trainable_variables, model.optimizer.variables
    with keras.StatelessScope(zip([*groups[0], *groups[1]], [*trainable, *optimizer], strict=True)) as scope:
        result = function()
    trainable, optimizer = ([scope.get_current_value(variable) for variable in group] for group in groups)
    return result, (trainable, fixed, optimizer, metrics)
