"""Argument checks. Each error gives the rule, then what was received."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real

import numpy as np


def count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}")
    return int(value)


def between(name: str, value: object, low: float, high: float = math.inf, *, closed: bool = False) -> float:
    """`value` as a float, if it lies strictly between the bounds. `closed` also admits the lower bound."""
    if not isinstance(value, Real) or not (low < float(value) < high or (closed and value == low)):
        rule = f"{'at least' if closed else 'above'} {low}" + (f" and below {high}" if high < math.inf else "")
        raise ValueError(f"`{name}` must be a finite number, {rule}. Received: {name}={value!r}")
    return float(value)


def share(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be from 0 to 1. Received: {name}={value!r}")
    return float(value)


def suggestion(value: object, options: Iterable[str]) -> str:
    by_lower = {option.lower(): option for option in options}
    near = [by_lower[match] for match in difflib.get_close_matches(str(value).lower(), by_lower, 3, 0.5)]
    return f"Did you mean {' or '.join(map(repr, near))}? " if near else ""


def one_of(name: str, value: str, options: Iterable[str]) -> str:
    options = list(options)
    if value not in options:
        raise ValueError(f"`{name}` must be one of {options}. {suggestion(value, options)}Received: {name}={value!r}")
    return value


def rank(layer: str, shape: tuple, axes: str, known: slice = slice(-1, None)) -> None:
    """`axes` names the expected axes, comma-separated; those in `known` must have a static size."""
    names = axes.split(", ")
    if len(shape) != len(names) or None in tuple(shape)[known]:
        raise ValueError(
            f"{layer} takes inputs of shape ({axes}), with {', '.join(names[known])} known. "
            f"Received: input_shape={tuple(shape)}"
        )


def finite_scores(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise ValueError(
            "The model gave NaN scores: its training diverged, its backbone overflows or a pixel is NaN. Check the "
            "images, the learning rate and `preprocessing`."
        )
    return scores


def finite_features(features: np.ndarray) -> np.ndarray:
    if not np.isfinite(features).all():
        raise ValueError("The backbone gave NaN or infinite features. Check its weights and its `preprocessing`.")
    return features


def class_names(names: Iterable[str]) -> list[str]:
    listed = list(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise ValueError(f"`class_names` must be a list of strings. Received: class_names={names!r}")
    if len(set(listed)) < len(listed):
        repeated = sorted({str(name) for name in listed if listed.count(name) > 1})
        raise ValueError(f"Class names must be unique. Received a duplicate name: {repeated}")
    return [str(name) for name in listed]
