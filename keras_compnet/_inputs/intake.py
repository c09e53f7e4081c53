"""Turns what users pass to a `CompNet` into inputs that it can trust."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_compnet._inputs import batches, framing


@dataclass(frozen=True)
class Intake:
    image_shape: tuple[int, ...]
    num_classes: int
    keep_aspect: bool

    def inputs(self, x: Any, hidden: Any = None) -> Any:
        """`x` as `call` takes it: joined with its masks and, if crops keep their shape, padded."""
        if not batches.is_array(x) or isinstance(x, Mapping):
            if hidden is not None:
                raise ValueError(
                    '`hidden` goes with an array of images. A dataset gives {"images": ..., "hidden": ...} as its '
                    f"inputs instead. Received: x of type {type(x).__name__}"
                )
            return x
        listed = isinstance(x, list | tuple)
        shapes = {tuple(np.shape(image)) for image in x} if listed else {tuple(np.shape(x))[1:]}
        if self.keep_aspect and len(x) and shapes != {self.image_shape}:
            return self._padded(x, hidden)
        if len(shapes) > 1:
            raise ValueError(
                f"This model takes images of shape {self.image_shape}. Resize them with `data.resize_image`, or build "
                f"it with `keep_aspect=True`. Received: images of {len(shapes)} different shapes"
            )
        x = np.asarray(x) if listed else x
        return x if hidden is None else {"images": x, "hidden": batches.to_numpy(hidden)}

    def _padded(self, images: Any, hidden: Any) -> dict[str, np.ndarray]:
        if hidden is not None and len(hidden) != len(images):
            raise ValueError(f"`hidden` must hold a mask for each of {len(images)} images. Received: {len(hidden)}")
        crops, masks = [], []
        for row, image in enumerate(images):
            parts = {"images": image} | ({} if hidden is None else {"hidden": hidden[row]})
            [one] = batches.read({name: batches.to_numpy(part)[None] for name, part in parts.items()})
            batches.check_images(one.images, (*one.images.shape[1:3], self.image_shape[2]))
            if not one.images.size:
                raise ValueError(f"Image {row} has no pixels. Received: shape={one.images.shape[1:]}")
            size = framing.fitted_size(one.images.shape[1:], self.image_shape)
            crops.append(framing.resize(one.images[0].clip(0, 255).round().astype("uint8"), size))
            if one.hidden is not None:
                masks.append(framing.resize(one.hidden[0].astype("float32"), size).clip(0, 1))
        inputs = {"images": framing.pad(crops, self.image_shape), "sizes": framing.sizes_of(crops)}
        return inputs | ({"hidden": framing.pad(masks, self.image_shape, 0)} if masks else {})

    def read(self, *source: Any, labelled: bool) -> Iterator[batches.Batch]:
        """`batches.read`, refusing bad pixels and, if `labelled`, bad labels."""
        empty = True
        for batch in batches.read(*source):
            batches.check_images(batch.images, self.image_shape)
            if batch.sizes is not None and not self.keep_aspect:
                raise ValueError("These crops are padded, so the model must be built with `keep_aspect=True` too.")
            if labelled:
                batches.class_indices(batch.labels, self.num_classes)
            empty = False
            yield batch
        if empty:
            raise ValueError("There are no images in the data.")

    def check(
        self, x: Any, y: Any = None, size: int | None = None, steps: int | None = None, *, labelled: bool, replicas: int
    ) -> None:
        """Read through data that can be read again, so that bad input stops before it does harm."""
        if batches.is_rereadable(x):
            steps = steps or (1 if batches.is_endless(x) else None)
            deque(_even(self.read(x, y, size or 32, steps, labelled=labelled), replicas), maxlen=0)


def _even(source: Iterator[batches.Batch], replicas: int) -> Iterator[batches.Batch]:
    """An uneven split would weight the replicas' losses wrongly, or leave one waiting for ever."""
    for batch in source:
        if len(batch.images) % replicas:
            raise ValueError(
                f"Every batch, the last too, must divide evenly among the {replicas} devices. Trim the arrays, or "
                f"batch with `drop_remainder=True`. Received: a batch of {len(batch.images)} images"
            )
        yield batch
