"""Gives the backbone its share of the learning rate, and fills in what `compile` is not given."""

from collections.abc import Callable, Sequence

import keras
from keras import ops

from keras_compnet._backend.devices import to_numpy
from keras_compnet._backend.optimizer_state import in_jax_state, slots
from keras_compnet._core.types import Config, T, Tensor
from keras_compnet.training.distillation import Distiller

# Adagrad's first steps are its longest. With few images in a class they would undo the smoothing of `α`.
_WARM_UP_STEPS, _FEW_IMAGES = 1000, 256


@keras.saving.register_keras_serializable(package="keras_compnet")
class SimplexAdagrad(keras.optimizers.Adagrad):
    """Adagrad with the steps that it takes on `α` itself, which is stored times the number of kernels."""

    warm_up_steps = 1  # `suit_warm_up` sets it

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        if "scaled_coefficients" in variable.name and len(variable.shape) == 5:
            warmed = ops.minimum((ops.cast(self.iterations, "float32") + 1) / self.warm_up_steps, 1.0)
            learning_rate = learning_rate * warmed * variable.shape[-1]
        super().update_step(gradient, variable, learning_rate)


def suit_warm_up(model: keras.Model) -> None:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if isinstance(optimizer, SimplexAdagrad):
        steps = _WARM_UP_STEPS if to_numpy(model.head.images_per_class).mean() < _FEW_IMAGES else 1
        if steps != optimizer.warm_up_steps:
            optimizer.warm_up_steps, model.train_function = steps, None


def default_optimizer(recipe: str, restoring: bool) -> keras.Optimizer:
    if restoring:
        return keras.optimizers.Adam(1e-3)
    # The paper's Adagrad is PyTorch's, whose sums start at zero. Keras's 0.1 would all but freeze the kernels.
    return SimplexAdagrad(0.01, initial_accumulator_value=0.0) if recipe == "paper" else keras.optimizers.Adam(3e-4)


def with_class_accuracy(metrics: T) -> T:
    """Keras takes a single output for the probability of class 1, and would call every answer wrong."""
    return keras.tree.map_structure(
        lambda one: keras.metrics.SparseCategoricalAccuracy(one) if str(one) in ("accuracy", "acc") else one, metrics
    )


def slowed_step(model: keras.Model, step: Callable, arguments: tuple, distiller: Distiller | None) -> Tensor:
    """`step(*arguments)`, which moves the backbone by only its share of the step, weight decay included.

    Scaling gradients would do nothing under Adam, and `MultiOptimizer` has no learning rate for the stock callbacks
    to read. So each step is shortened once it is taken.
    """
    if not (weights := model.extractor.trainable_weights):
        return step(*arguments)
    optimizer, share = getattr(model.optimizer, "inner_optimizer", model.optimizer), model.settings.backbone_rate

    def before() -> tuple[list[Tensor], Tensor]:
        rate = share * (distiller.multiplier(optimizer.iterations) if distiller else 1.0)
        starts = [ops.stop_gradient(ops.copy(weight.value)) for weight in weights]
        # A moving average sees the full step. Magnified before it and shrunk after, it is that of the short steps.
        _scale_about(slots(optimizer, weights, "average"), starts, 1 / rate if share else 0.0)
        return starts, rate

    def after() -> None:
        _scale_about([*weights, *slots(optimizer, weights, "average")], starts * 2, rate)

    if keras.backend.backend() != "jax":
        (starts, rate), logs = before(), step(*arguments)
        after()
        return logs
    (starts, rate), state = in_jax_state(model, arguments[0], before)
    logs, state = step(state, *arguments[1:])
    return logs, in_jax_state(model, state, after)[1]


def _scale_about(variables: Sequence[keras.Variable | None], centres: Sequence[Tensor], factor: Tensor) -> None:
    for variable, centre in zip(variables, centres, strict=True):
        if variable is not None:
            moved = centre + factor * (variable.value - centre)
            variable.assign(variable.constraint(moved) if variable.constraint else moved)


def portable(config: Config | None) -> Config | None:
    """On PyTorch, Keras saves its optimizers under modules that no other backend can import."""
    if not isinstance(config, dict):
        return config
    if str(config.get("module")).startswith("keras.") and hasattr(keras.optimizers, str(config.get("class_name"))):
        config = config | {"module": "keras.optimizers", "registered_name": None}
    return {name: portable(value) for name, value in config.items()}
