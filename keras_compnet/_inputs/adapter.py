"""Turns what users pass to a `CompNet` into inputs that it can trust."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._core.types import DataSource, Images, Labels, Masks, Shape, Tensor
from keras_compnet._inputs import reading
from keras_compnet._inputs.class_order import in_order_of
from keras_compnet._inputs.inpainting import backbone_pixels
from keras_compnet._inputs.labels import class_indices
from keras_compnet._inputs.pixel_range import PixelRange, check_pixels
from keras_compnet._inputs.validation import ValidatedDataset
from keras_compnet.structures import letterbox
from keras_compnet.structures.batches import Batch, join

_MAX_DARK_LABELLED_IMAGES = 2


def as_inputs(x: Tensor, hidden: Masks | None = None, image_size: Shape | None = None) -> DataSource:
    """`x` as a model takes it: joined with its masks and, given `image_size`, with other crops padded to that."""
    if not reading.is_array(x) or isinstance(x, Mapping):
        if hidden is not None:
            raise ValueError(
                '`hidden` goes with an array of images. A dataset gives {"images": ..., "hidden": ...} as its '
                f"inputs instead. Received: x of type {type(x).__name__}"
            )
        return x
    listed = isinstance(x, list | tuple)
    shapes = {tuple(np.shape(image)) for image in x} if listed else {tuple(np.shape(x))[1:]}
    if image_size and len(x) and shapes != {image_size}:
        if hidden is not None and len(hidden) != len(x):
            raise ValueError(f"`hidden` must hold a mask for each of {len(x)} images. Received: {len(hidden)}")
        check_pixels(*(to_numpy(image)[None] for image in x))
        return join([_padded(x, hidden, row, image_size) for row in range(len(x))]).inputs
    if len(shapes) > 1:
        raise ValueError(
            "The images must have one shape. Resize them with `data.resize_image`, or build the model with "
            f"`keep_aspect=True`. Received: images of {len(shapes)} different shapes"
        )
    x = np.asarray(x) if listed else x
    return x if hidden is None else {"images": x, "hidden": to_numpy(hidden)}


def _padded(images: Images, hidden: Masks | None, row: int, image_size: Shape) -> Batch:
    parts = {"images": images[row]} | ({} if hidden is None else {"hidden": hidden[row]})
    [one] = reading.read({name: to_numpy(part)[None] for name, part in parts.items()}, pixels=False)
    reading.check_images(one.images, (*one.images.shape[1:3], image_size[2]))
    if not one.images.size:
        raise ValueError(f"Image {row} has no pixels. Received: shape={one.images.shape[1:]}")
    return one.resized(letterbox.fitted_size(one.images.shape[1:], image_size)).padded(image_size)


class Data(NamedTuple):
    """What a user passes, in the order of `reading.read`."""

    x: DataSource
    y: Labels | None = None
    batch_size: int = 32
    steps: int | None = None
    weights: Tensor = None


@dataclass(frozen=True)
class DataAdapter:
    image_shape: Shape
    class_names: tuple[str, ...]
    keep_aspect: bool
    fill_hidden: bool

    def inputs(self, x: DataSource, hidden: Masks | None = None) -> DataSource:
        return as_inputs(x, hidden, self.image_shape if self.keep_aspect else None)

    def labelled(self, x: DataSource, hidden: Masks | None = None) -> DataSource:
        """The result of `inputs`, with a dataset's labels renumbered to the model's classes."""
        return in_order_of(self.class_names, self.inputs(x, hidden))

    def checked(self, batch: Batch, labelled: bool, replicas: int = 1) -> Batch:
        reading.check_images(batch.images, self.image_shape)
        if batch.sizes is not None and not self.keep_aspect:
            raise ValueError("These crops are padded, so the model must be built with `keep_aspect=True` too.")
        if labelled:
            class_indices(batch.labels, len(self.class_names))
        # An uneven split would weight the replicas' losses wrongly, or leave one waiting for ever.
        if len(batch) % replicas:
            raise ValueError(
                f"Every batch, the last too, must divide evenly among the {replicas} devices. Trim the arrays, or "
                f"batch with `drop_remainder=True`. Received: a batch of {len(batch)} images"
            )
        return batch

    def read(self, *source: Tensor, labelled: bool, replicas: int = 1) -> Iterator[Batch]:
        """The batches of `reading.read`, checked for bad pixels and, if `labelled`, for bad labels."""
        return (self.checked(batch, labelled, replicas) for batch in reading.read(*source))

    def for_backbone(self, *source: Tensor, labelled: bool) -> Iterator[Batch]:
        """The batches of `read`, with padding blanked and, given `fill_hidden`, known occluders inpainted."""
        for batch in self.read(*source, labelled=labelled):
            hidden = batch.hidden if self.fill_hidden else None
            if hidden is not None or batch.sizes is not None:
                pixels = to_numpy(backbone_pixels(batch.images, hidden, batch.sizes))
                batch = batch.replace(images=pixels.astype(batch.images.dtype))
            yield batch

    def check(self, *source: Tensor, labelled: bool, replicas: int = 1) -> None:
        for _ in self.read(*source, labelled=labelled, replicas=replicas):
            pass

    @contextlib.contextmanager
    def checking(
        self, data: Data, *, labelled: bool, replicas: int, least: Callable[[], int] = lambda: 1
    ) -> Iterator[DataSource]:
        """Yields `x`, checked now if in memory and else as it is read. Fewer than `least()` batches give a warning."""
        x, y, _, steps, weights = data
        if reading.is_distributed(x):
            yield x
        elif isinstance(x, keras.utils.PyDataset | Iterator) or hasattr(x, "cardinality"):
            reading.check_dataset(x, y, steps, weights)
            with ValidatedDataset(x, check := _ItemCheck(self, labelled, replicas)) as validated:
                yield validated.dataset
            check.pixels.end()
            validated.expect(least())
        else:
            self.check(*data, labelled=labelled, replicas=replicas)
            yield x


class _ItemCheck:
    """Checks each item of a dataset. It is a class, since a PyDataset's workers may have to pickle it."""

    def __init__(self, adapter: DataAdapter, labelled: bool, replicas: int) -> None:
        self.adapter, self.labelled, self.replicas = adapter, labelled, replicas
        # Training steps cannot be undone, so labelled data is refused after fewer images that look scaled.
        self.pixels = PixelRange(_MAX_DARK_LABELLED_IMAGES if labelled else reading.MAX_DARK_IMAGES)

    def __call__(self, item: Tensor) -> Batch:
        # `predict` passes over whatever comes beside the images.
        wanted = item[:1] if isinstance(item, tuple | list) and not self.labelled else item
        self.pixels.add((batch := reading.as_batch(wanted)).images)
        return self.adapter.checked(batch, self.labelled, self.replicas)
