"""The type aliases that the library's packages and its public functions share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np

T = TypeVar("T")
Tensor: TypeAlias = Any  # of whichever backend is in use
Shape: TypeAlias = tuple[Any, ...]  # sizes, or None where one is not known
Config: TypeAlias = dict[str, Any]
AnyPath: TypeAlias = str | PathLike[str]
Verbosity: TypeAlias = int | str  # as in Keras
Backbone: TypeAlias = AnyPath | keras.Model | Callable[..., keras.Model]  # a name or preset, a model or a constructor
Hook: TypeAlias = str | float | Config | keras.Initializer | keras.Regularizer | keras.constraints.Constraint | None

Images: TypeAlias = np.ndarray | Sequence[np.ndarray]  # RGB in 0..255: (N, H, W, 3), or a list of (H, W, 3)
Masks: TypeAlias = np.ndarray | Sequence[np.ndarray]  # boolean or in 0..1, of the images' height and width
Labels: TypeAlias = np.ndarray | Sequence[int] | Sequence[str]  # class numbers or one-hot rows; names for new classes
Inputs: TypeAlias = Images | Mapping[str, np.ndarray]  # a dict holds "images", and may hold "hidden" and "sizes"
DataSource: TypeAlias = Inputs | Iterable[object] | keras.utils.PyDataset  # a dataset gives (inputs, labels, weights)
