"""Runs classifiers over a stream of clean and occluded images."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
from scipy.special import softmax
from tqdm.auto import tqdm

from keras_compnet._backend import devices
from keras_compnet._core import checks
from keras_compnet._core.types import DataSource, Labels, Masks, Tensor, Verbosity
from keras_compnet._inputs.adapter import as_inputs
from keras_compnet._inputs.class_order import DataClasses
from keras_compnet._inputs.labels import class_indices
from keras_compnet.backbones.caching import FeatureCache, as_cache
from keras_compnet.evaluation import baselines, metrics, streams
from keras_compnet.evaluation.report import ALL, OUTCOME, Report
from keras_compnet.evaluation.streams import CLEAN, REAL, Cell
from keras_compnet.occlusion.generator import (
    KINDS,
    LEVELS,
    Levels,
    Occluders,
    checked_kinds,
    checked_levels,
    generator_of,
)
from keras_compnet.structures.batches import Batch, in_groups, join

# With a cache, each call of `explain` hashes the backbone's weights, so it is given several batches at once.
_BATCHES_PER_CACHED_CALL = 8


def _probabilities(outputs: Tensor, one_class: bool = False) -> np.ndarray:
    shapes = [np.shape(output) for output in keras.tree.flatten(outputs)]
    if len(shapes) != 1 or len(shapes[0]) != 2:
        raise ValueError(f"A classifier must have one output, of shape (batch, classes). Received: shapes={shapes}")
    scores = np.asarray(keras.tree.flatten(outputs)[0], float)
    if not np.isfinite(scores).all():
        raise ValueError("The model's outputs must be finite; check its weights and scaling. Received: NaN or infinity")
    if scores.shape[1] == 1 and not one_class:
        if scores.min() < 0 or scores.max() > 1:
            raise ValueError(f"A single output must be a probability; add a sigmoid. Received: {scores.ravel()[:4]}")
        return np.hstack([1 - scores, scores])
    # The tolerance admits a softmax computed in bfloat16.
    normalised = scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.02)
    return scores if normalised else softmax(scores, axis=1)


class _Predictions:
    """One model's predictions so far. Maps are reduced to histograms as they come."""

    def __init__(
        self, model: keras.Model, cells: list[Cell], class_names: Sequence[str] | None, cache: FeatureCache | None
    ) -> None:
        if not hasattr(model, "predict_on_batch"):
            raise ValueError(f"`model` must be a Keras model. Received: model={model!r}")
        self.model, self.cache = model, cache
        self.predict = lambda images: devices.predict_once(model, images.astype("float32"))
        if cache is not None and model.name == baselines.NAME:
            self.predict = baselines.cached_predictor(model, cache)
        own = getattr(model, "class_names", None)
        names = own if class_names is None else class_names
        self.class_names = None if names is None else checks.class_names(names)
        # `class_names` only rename the classes of a model that has names of its own.
        self.own_names = None if own is None or all(map(str.isdecimal, own)) else own
        self.outcomes: dict[Cell, list[tuple]] = {cell: [] for cell in cells}
        self.pixels: dict[Cell, np.ndarray] = {}

    def add(self, cells: Sequence[Cell], batch: Batch, plain: Batch, batch_size: int, classes: DataClasses) -> None:
        """Records the predictions for `batch`. `plain` is the same batch with any padded crops stretched."""
        if hasattr(self.model, "explain"):
            inputs = (batch if streams.letterbox_of(self.model) else plain).inputs
            explanation = self.model.explain(inputs, batch_size=batch_size, cache=self.cache)
            probabilities = _probabilities(explanation.probabilities, one_class=True)
            for cell, one, occlusion in zip(cells, plain, explanation.occlusion, strict=True):
                if cell[1] != REAL:
                    self.pixels[cell] = self.pixels.get(cell, 0) + _pixel_counts(cell, one, occlusion[None])
        else:
            probabilities = np.concatenate([_probabilities(self.predict(x.images)) for x in plain.split(batch_size)])
        size = probabilities.shape[1]
        self.class_names = self.class_names or [str(index) for index in range(size)]
        if len(self.class_names) != size:
            raise ValueError(f"The model has {size} classes. Received: class_names={self.class_names}")
        numbers = classes.numbers_in(self.own_names or self.class_names)
        labels = batch.labels if numbers is None else numbers[batch.parts["labels"]]
        rows = zip(cells, batch.parts["sources"], class_indices(labels, size), probabilities, strict=True)
        for cell, source, label, row in rows:
            self.outcomes[cell].append((source, label, row.argmax(), row.max()))


def _pixel_counts(cell: Cell, one: Batch, occlusion: np.ndarray) -> np.ndarray:
    # Pixels are not scored where the model was told of the occlusion, or off the object, where nothing is hidden.
    judged = np.ones(occlusion.shape, bool) if one.hidden is None else one.hidden < 0.5
    if cell[1] != CLEAN and one.object_masks is not None:
        judged &= one.object_masks > 0.5
    return metrics.pixel_counts(occlusion[judged], one.parts["true_masks"][judged] > 0.5)


def compare(
    models: Mapping[str, keras.Model],
    x: DataSource,
    y: Labels | None = None,
    *,
    kinds: Iterable[str] = KINDS,
    levels: Levels = LEVELS,
    occluders: Occluders | None = None,
    hidden: Masks | None = None,
    object_masks: Masks | None = None,
    occluded: Mapping[str, DataSource | tuple[DataSource, Labels]] | None = None,
    class_names: Sequence[str] | None = None,
    max_images: int | None = None,
    copies: int | None = None,
    batch_size: int = 32,
    cache: FeatureCache | None = None,
    seed: int = 0,
    verbose: Verbosity = "auto",
) -> dict[str, Report]:
    """Score several models on the same images, drawing each occluder once.

    Args:
        models: Keras classifiers, by name.
        x, y, kinds, levels, occluders, hidden, object_masks, occluded: As for `evaluate`.
        class_names, max_images, copies, batch_size, cache, seed, verbose: Likewise.

    Returns:
        A `Report` for each name.

    >>> pooled = keras_compnet.evaluation.pooled_baseline(model, images, labels)
    >>> list(compare({"ours": model, "pooled": pooled}, images, labels, copies=1, verbose=0))
    ['ours', 'pooled']
    """
    if not isinstance(models, Mapping) or not models:
        raise ValueError(f"`models` must be a dict of name to model. Received: models={models!r}")
    if not isinstance(occluded, Mapping | None):
        raise ValueError(
            f"`occluded` must be a dict of level name to (images, labels) or dataset. Received: {type(occluded)}"
        )
    real = {str(level): data for level, data in (occluded or {}).items()}
    kind_names, covers = checked_kinds(kinds), checked_levels(levels)
    if not kind_names or not covers:
        kind_names, covers = (), {}
    if reserved := {CLEAN, ALL, ""} & {*covers, *real}:
        raise ValueError(f"A level cannot be named {CLEAN!r}, {ALL!r} or nothing. Received: {sorted(reserved)}")
    batch_size, seed = checks.count("batch_size", batch_size), checks.count("seed", seed, 0)
    generated = list(itertools.product(covers, kind_names))
    per_image = len(generated) if copies is None else min(checks.count("copies", copies), len(generated))
    cells = [(CLEAN, CLEAN), *generated, *((level, REAL) for level in real)]
    cache = as_cache(cache)
    predictions = {name: _Predictions(model, cells, class_names, cache) for name, model in models.items()}

    image_size, occluder = streams.letterbox_of(*models.values()), generator_of(occluders)
    sources: Iterable[Batch] = streams.read(as_inputs(x, hidden, image_size), y, batch_size, object_masks)
    count = len(x) if isinstance(x, np.ndarray) else None
    if max_images is not None:
        sources = streams.subset(sources, checks.count("max_images", max_images), seed)
        count = len(sources)
    numbers, next_cells = itertools.count(-1, -1), streams.shuffled_cycle(kind_names, covers, seed)

    def really_occluded(level: str, data: Tensor) -> Iterator[tuple[Cell, Batch]]:
        images, labels = data if isinstance(data, tuple | list) and len(data) == 2 else (data, None)
        for one in streams.read(as_inputs(images, None, image_size), labels, batch_size):
            yield (level, REAL), one.replace(sources=np.array([next(numbers)]))

    def generated_copies() -> Iterator[tuple[Cell, Batch]]:
        for one in tqdm(sources, "Evaluating", count, unit="image", disable=None if verbose == "auto" else not verbose):
            yield (CLEAN, CLEAN), one
            for cell in itertools.islice(next_cells, per_image):
                yield cell, streams.occlude(one, cell, covers[cell[0]], occluder, seed)

    # Real images go first, so that a mistake in them shows before the long part.
    all_streams = [*itertools.starmap(really_occluded, real.items()), generated_copies()]
    for stream, classes in zip(all_streams, map(DataClasses.of, [*real.values(), x]), strict=True):
        for group in in_groups(stream, batch_size if cache is None else _BATCHES_PER_CACHED_CALL * batch_size):
            batch = join([one for _, one in group])
            plain = batch.stretched()
            for own in predictions.values():
                own.add([cell for cell, _ in group], batch, plain, batch_size, classes)

    reports = {}
    for name, own in predictions.items():
        if not all(own.outcomes.values()):
            raise ValueError(
                f"Each of the {len(generated)} pairs of kind and level needs an image; use more images or copies. "
                f"Received: copies={copies}, images={len(own.outcomes[CLEAN, CLEAN])}"
            )
        outcomes = {cell: np.array(rows, OUTCOME) for cell, rows in own.outcomes.items()}
        reports[name] = Report(own.class_names or [], kind_names, covers, outcomes, own.pixels)
    return reports


def evaluate(
    model: keras.Model,
    x: DataSource,
    y: Labels | None = None,
    *,
    kinds: Iterable[str] = KINDS,
    levels: Levels = LEVELS,
    occluders: Occluders | None = None,
    hidden: Masks | None = None,
    object_masks: Masks | None = None,
    occluded: Mapping[str, DataSource | tuple[DataSource, Labels]] | None = None,
    class_names: Sequence[str] | None = None,
    max_images: int | None = None,
    copies: int | None = None,
    batch_size: int = 32,
    cache: FeatureCache | None = None,
    seed: int = 0,
    verbose: Verbosity = "auto",
) -> Report:
    """Score a classifier on clean images and on occluded copies of them, one batch at a time.

    Args:
        model: Any Keras model from RGB in 0..255 to probabilities or logits. A CompNet's map is scored too.
        x, y: Arrays of images and labels, or a batched `tf.data.Dataset` or `PyDataset` of both.
        kinds: Names from `KINDS`; `()` generates nothing.
        levels: Names from `LEVELS`, or a dict of name to `(low, high)`.
        occluders: Your own textures and cut-outs, as for `CompNet.adapt`. They replace the drawn ones of their kind.
        hidden: Masks of known occlusion, for an array `x`. A CompNet is told of them, and its map is not scored there.
        object_masks: One `(height, width)` mask for each image, in order. Cover and localisation are then
            measured on the object.
        occluded: Really occluded images: a dict of level name to `(images, labels)` or dataset.
        class_names: For a model that has none.
        max_images: Score a random subset of `x` of this size.
        copies: Occluded copies of each image, spread evenly over the table. By default, one for every cell.
        batch_size: Images in each call of the model.
        cache: A `FeatureCache` that CompNets and pooled baselines share.
        seed: Picks the subset and the occluders.
        verbose: Whether to show progress; `"auto"` shows it on a terminal.

    Returns:
        A `Report`, which prints as a table.

    >>> evaluate(model, images, labels, kinds=["fence"], levels=["L1"], verbose=0).kinds
    ('fence',)
    """
    # At this point, `locals()` holds only the arguments.
    options = dict(locals())
    return compare({"model": options.pop("model")}, **options)["model"]
