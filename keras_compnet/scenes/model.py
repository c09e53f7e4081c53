"""What a model has learnt from whole frames."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from keras_compnet._core.devices import to_numpy
from keras_compnet.backbones.caching import run_extractor
from keras_compnet.backbones.shrinking import at_size, shrinks_to
from keras_compnet.scenes import geometry, outlines, reader, voting

UNIT_BOX = np.array([0.0, 0.0, 1.0, 1.0])
_LEVELS, _PLAIN = ("fine", "coarse"), ("shapes", "aspects", "habits", "vote")
_VIEW_SHARE, _SMALLEST_VIEW = 4 / 7, 128


def view_size(extractor: keras.Model) -> tuple[int, int] | None:
    """The reader does as well on a third of the pixels."""
    height, width = (32 * round(side * _VIEW_SHARE / 32) for side in extractor.inputs[0].shape[1:3])
    return (height, width) if min(height, width) >= _SMALLEST_VIEW and shrinks_to(extractor, (height, width)) else None


@dataclasses.dataclass
class SceneModel:
    shapes: np.ndarray  # (classes, SHAPES, SIDE, SIDE), the probability that the object is at a place of its box
    aspects: np.ndarray  # (classes,), the typical log of width over height; NaN for a class that came later
    habits: np.ndarray  # weights on `order.cues`
    vote: np.ndarray  # (classes, cues), weights on `voting.cues`
    projections: Sequence[reader.Projection] = ()
    weights: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the reader's
    stale: bool = False  # whether the backbone has been trained since
    view: tuple[int, int] | None = None  # the size at which the reader sees a box and its margin, if not the model's

    @functools.cached_property
    def network(self) -> keras.Model:
        return reader.rebuilt(self.weights)

    def features(self, extractor: keras.Model, pictures: Sequence[np.ndarray], boxes: np.ndarray) -> list[np.ndarray]:
        """Of each box with its margin."""
        size, wide = self.view or tuple(extractor.inputs[0].shape[1:3]), geometry.grown(boxes, reader.MARGIN)
        views = np.stack([geometry.view(*one, size) for one in zip(pictures, wide, strict=True)])
        return list(map(to_numpy, run_extractor(at_size(extractor, size), views)))

    def inputs(self, features: Sequence[np.ndarray], boxes: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        """The reader knows a class only by its shape and its aspect, so classes may come and go."""
        wide, grid = geometry.grown(UNIT_BOX, reader.MARGIN), (reader.GRID, reader.GRID)
        shapes = np.stack([geometry.moved(one.mean(axis=0), UNIT_BOX, wide, grid) for one in self.shapes[labels]])
        aspects = geometry.log_aspect(boxes)
        ratios = [aspects, np.nan_to_num(aspects - self.aspects[labels])]
        planes = np.broadcast_arrays(2 * shapes, *(2 * np.clip(one, -2, 2)[:, None, None] for one in ratios))
        return [*reader.projected(self.projections, features), np.stack(planes, axis=-1)]

    def read(
        self, extractor: keras.Model, pictures: Sequence[np.ndarray], boxes: np.ndarray, labels: np.ndarray
    ) -> tuple[reader.Reading, np.ndarray]:
        """With the vote for each class, which does not depend on `labels`."""
        inputs = self.inputs(self.features(extractor, pictures, boxes), boxes, labels)
        return reader.read(self.network, inputs), voting.cues(inputs) @ self.vote.T

    def for_classes(self, labels: Sequence[int]) -> "SceneModel":
        """-1 is a class of which nothing is known."""
        plain = np.broadcast_to(outlines.PLAIN_SHAPE, (1, *self.shapes.shape[1:]))
        shapes, aspects = np.concatenate([self.shapes, plain]), np.append(self.aspects, np.nan)
        vote, rows = np.pad(self.vote, ((0, 1), (0, 0)), constant_values=np.nan), list(labels)
        return dataclasses.replace(self, shapes=shapes[rows], aspects=aspects[rows], vote=vote[rows])

    def arrays(self) -> dict[str, np.ndarray]:
        found = {name: getattr(self, name) for name in _PLAIN} | {"stale": np.array(int(self.stale))}
        found |= {"view": np.array(self.view)} if self.view else {}
        for level, one in zip(_LEVELS, self.projections, strict=True):
            found |= {f"{level}_centre": one.centre, f"{level}_axes": one.axes}
        return found | {f"reader.{name}": value for name, value in self.weights.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], classes: int) -> "SceneModel":
        if len(arrays["shapes"]) != classes:
            raise ValueError(f"The file holds the outlines of {len(arrays['shapes'])} classes, not of {classes}.")
        projections = [reader.Projection(arrays[f"{level}_centre"], arrays[f"{level}_axes"]) for level in _LEVELS]
        weights = {key.removeprefix("reader."): value for key, value in arrays.items() if key.startswith("reader.")}
        shapes, aspects, habits, vote = (arrays[name] for name in _PLAIN)
        view = tuple(arrays["view"].tolist()) if "view" in arrays else None
        return cls(shapes, aspects, habits, vote, projections, weights, bool(arrays["stale"]), view)
