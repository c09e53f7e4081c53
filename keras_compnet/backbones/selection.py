"""Which steps of a backbone give the feature grids."""

from collections.abc import Sequence

from keras import layers

from keras_compnet._core import checks
from keras_compnet.backbones.graph import Step, ancestors, bottlenecks

_POOLING = (layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D, layers.Flatten)
_LOCAL_POOLING = (layers.MaxPooling2D, layers.AveragePooling2D)
_MAX_EXTRA_TOKENS = 8


def named(steps: list[Step], name: str) -> Step:
    found = [step for step in steps if step.path == name] or [step for step in steps if step.name == name]
    if not found:
        names = [step.name for step in steps if step.name and len(step.shape) in (3, 4)]
        raise ValueError(
            f"`feature_layers` must name layers of the backbone. {checks.suggestion(name, names)}"
            f"Its last layers with a grid are {names[-5:]}. Received: feature_layers={name!r}"
        )
    if len(found) > 1:
        raise ValueError(
            "A feature layer must be called once and have a unique name; write a nested one as 'model/layer'. "
            f"Received: feature_layers={name!r}, which matches {[step.path for step in found]}"
        )
    if len(found[0].shape) not in (3, 4) or isinstance(found[0].operation, _POOLING):
        raise ValueError(
            "A feature layer must give one grid (batch, height, width, channels), not a pooled vector: choose a "
            f"layer before the pooling. Received: feature_layers={name!r} with shape {found[0].shape}"
        )
    return found[0]


def automatic(steps: list[Step], output: Step, levels: int, *, drop_top: bool) -> list[Step]:
    """The end of each of the last `levels` stages, or the final tokens of a transformer."""
    if len(output.shape) == 3:
        return [output]
    steps = ancestors(steps, [output])
    narrow = bottlenecks(steps)
    top = next((i for i, step in enumerate(steps) if step in narrow and isinstance(step.operation, _POOLING)), None)

    # A stage ends at its last bottleneck; where skip connections leave none (NASNet), at its last merge.
    ends: dict[tuple, Step] = {}
    for step in steps[:top]:
        if step.operation is None or len(step.shape) != 4 or isinstance(step.operation, layers.ZeroPadding2D):
            continue
        if step in narrow or isinstance(step.operation, layers.Add | layers.Concatenate):
            ends.pop(step.shape[1:3], None)
            ends[step.shape[1:3]] = step
    found = list(ends.values())[-levels:]
    if not found or (not drop_top and (top is not None or len(output.shape) != 4)):
        remedy = f", or pass feature_layers={[step.name for step in found]}" if found else ""
        raise ValueError(
            "The backbone must end in a grid (batch, height, width, channels), not a pooled vector. Remove its "
            f"pooling and classifier{remedy}. Received: output shape {output.shape}"
        )
    return found


def without_duplicate(steps: list[Step], found: list[Step]) -> list[Step]:
    """If the last layer only pools the one before, as in VGG, both say the same. The previous pooling is then read."""
    if len(found) < 2 or not isinstance(found[-1].operation, _LOCAL_POOLING):
        return found
    first = next(step for step in ancestors(steps, found[-2:-1]) if step.shape[1:3] == found[-2].shape[1:3])
    is_duplicate = found[-1].needs == {id(found[-2].output)} and isinstance(first.operation, _LOCAL_POOLING)
    return [*found[:-2], first, found[-1]] if is_duplicate else found


def token_grid(count: int, size: Sequence[int], patch_size: int | Sequence[int] | None, steps: list[Step]) -> tuple:
    """Rows and columns of the patches among `count` tokens; the others are class and register tokens."""
    if patch_size is None:
        grids = [step.shape[1:3] for step in reversed(steps) if len(step.shape) == 4]
    else:
        rows, columns = (patch_size, patch_size) if isinstance(patch_size, int) else patch_size
        # Hierarchical transformers merge patches two by two.
        grids = [(size[0] // rows >> merges, size[1] // columns >> merges) for merges in range(4)]
    for height, width in grids:
        if height and width and 0 <= count - height * width <= _MAX_EXTRA_TOKENS:
            return height, width
    raise ValueError(
        "Tokens must form a grid of patches: end the backbone with a `Reshape` to (height, width, channels). "
        f"Received: {count} tokens for images of {tuple(size[:2])}"
    )
