"""The closed-form fit of a `CompNet`: on all its classes, with more, or with fewer."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from keras_compnet._core import devices
from keras_compnet._core.types import DataSource, Labels, Masks, Verbosity
from keras_compnet._inputs import reading
from keras_compnet._inputs.batches import Batch
from keras_compnet.backbones.caching import Cache, as_cache, crop_features
from keras_compnet.backbones.extractor import copy_extractor
from keras_compnet.initialization.driver import fit_head
from keras_compnet.initialization.parts import kernels_for_each_class
from keras_compnet.initialization.result import HeadFit
from keras_compnet.initialization.sampling import TrainingData
from keras_compnet.models import naming

if TYPE_CHECKING:
    from keras_compnet.models.compnet import CompNet


def require_adapted(model: CompNet) -> None:
    if not model.adapted:
        raise RuntimeError("This model has seen no training images yet. Call `fit` or `adapt` first.")


def fit_in_closed_form(
    model: CompNet,
    read: Callable[[], Iterable[Batch]],
    occluder_images: DataSource | None,
    batch_size: int,
    cache: Cache,
    verbose: Verbosity,
    given: HeadFit | None = None,
) -> None:
    """`read` gives the classes that `given` lacks, numbered from zero."""
    names = model.class_names[len(given.images_per_class) if given else 0 :]
    with devices.undistributed() as was_distributed:
        extractor = copy_extractor(model.extractor) if was_distributed else model.extractor
        extract = crop_features(extractor, as_cache(cache))
        # Larger groups mean fewer updates of each class's counts.
        options = occluder_images, batch_size, 8 * batch_size, model.seed, verbose
        found = fit_head(TrainingData(read, extract, names, model.image_shape, True, *options), model.settings, given)
    devices.from_first_process(found).assign(model.head)


def adapt(
    self: CompNet,
    x: DataSource,
    y: Labels | None = None,
    *,
    occluder_images: DataSource | None = None,
    hidden: Masks | None = None,
    batch_size: int = 32,
    steps: int | None = None,
    cache: Cache = None,
    verbose: Verbosity = "auto",
) -> None:
    """Fit the whole head in closed form. If anything fails, the model is left as it was.

    Args:
        x, y: Images and labels, or a batched `tf.data.Dataset` or `PyDataset` of both. It is read twice.
        occluder_images: Images without objects, which join the drawn occluders.
        hidden: Masks of known occlusion, for an array `x`.
        batch_size: Images in each call of the backbone.
        steps: The most batches to read from a dataset.
        cache: `True`, a folder or a `FeatureCache`, to keep the backbone's features.
        verbose: Whether to show progress.

    >>> model.adapt(images, labels, verbose=0)
    >>> model.adaptation.images_per_class
    {'boat': 16, 'bus': 16, 'car': 16}
    """
    reading.require_rereadable(x)
    read = functools.partial(self._intake.read, self._intake.inputs(x, hidden), y, batch_size, steps, labelled=True)
    fit_in_closed_form(self, read, occluder_images, batch_size, cache, verbose)


def add_classes(
    self: CompNet,
    x: DataSource,
    y: Labels | None = None,
    *,
    class_names: Sequence[str] | None = None,
    occluder_images: DataSource | None = None,
    hidden: Masks | None = None,
    batch_size: int = 32,
    cache: Cache = None,
    verbose: Verbosity = "auto",
) -> CompNet:
    """Learn further classes, without the images of the old ones.

    Args:
        x, y: Images of the new classes. Labels are new names, or continue the numbering, or count `class_names`
            from zero.
        class_names: Of the new classes alone.
        occluder_images, hidden, batch_size, cache, verbose: As for `adapt`.

    Returns:
        A new, uncompiled model.

    >>> more, kinds = draw_objects(48, size=32, num_classes=4)
    >>> model.add_classes(more[kinds == 3], ["locomotive"] * 12, verbose=0).class_names
    ['boat', 'bus', 'car', 'locomotive']
    """
    require_adapted(self)
    reading.require_rereadable(x)
    source = functools.partial(self._intake.read, self._intake.inputs(x, hidden), y, batch_size, labelled=False)
    names, read = naming.new_classes(source, self.class_names, class_names)
    kernels = self.heads[0].num_kernels
    kernels += len(names) * kernels_for_each_class(kernels, self.num_classes)
    model = unfitted_copy(self, [*self.class_names, *names], num_kernels=kernels)
    fit_in_closed_form(model, read, occluder_images, batch_size, cache, verbose, HeadFit.of(self.head))
    _warn_of_lost_threshold(self)
    return model


def remove_classes(self: CompNet, classes: str | int | Sequence[str | int]) -> CompNet:
    """Forget classes. The rest are renumbered in their order.

    Args:
        classes: A name or a label, or a list of them.

    Returns:
        A new, uncompiled model.

    >>> model.remove_classes("bus").class_names
    ['boat', 'car']
    """
    require_adapted(self)
    labels = naming.remaining_labels(self.class_names, classes)
    model = unfitted_copy(self, [self.class_names[label] for label in labels])
    HeadFit.of(self.head).keeping(labels).assign(model.head)
    _warn_of_lost_threshold(self)
    return model


def _warn_of_lost_threshold(model: CompNet) -> None:
    if model.rejection_threshold is not None:
        warnings.warn("The new model rejects nothing until you call `calibrate_rejection` on it.", stacklevel=3)


def unfitted_copy(model: CompNet, class_names: Sequence[str], num_kernels: int | None = None) -> CompNet:
    settings = dataclasses.replace(model.settings, num_kernels=num_kernels or model.settings.num_kernels)
    parts = copy_extractor(model.extractor), class_names, settings, model.recipe, model.seed
    return type(model)(*parts, name=model.name, dtype=model.dtype_policy)
