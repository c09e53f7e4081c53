"""The record in which images travel with their labels, weights, masks and sizes."""

import dataclasses
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from keras_compnet._core.types import Inputs, T
from keras_compnet.structures import letterbox

_PICTURES = ("images", "hidden", "true_masks", "object_masks")


@dataclasses.dataclass(frozen=True)
class Batch:
    """Arrays with a row for each image. Indexing selects rows, and iterating gives batches of one image."""

    images: np.ndarray
    labels: np.ndarray | None = None
    sample_weight: np.ndarray | None = None
    hidden: np.ndarray | None = None  # the occlusion that a model is told of
    sizes: np.ndarray | None = None  # each crop's height and width, if the images are padded
    true_masks: np.ndarray | None = None  # the occlusion that a model should find
    object_masks: np.ndarray | None = None
    sources: np.ndarray | None = None  # the photo that each image is a crop or a copy of

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> "Batch":
        return Batch(**{name: part[rows] for name, part in self.parts.items()})

    def __iter__(self) -> Iterator["Batch"]:
        return self.split(1)

    def split(self, size: int) -> Iterator["Batch"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def replace(self, **parts: np.ndarray | None) -> "Batch":
        return dataclasses.replace(self, **parts)  # type: ignore[arg-type]

    @property
    def parts(self) -> dict[str, np.ndarray]:
        return {name: part for name, part in vars(self).items() if part is not None}

    @property
    def weight(self) -> float:
        """The sample weight of a batch of one image."""
        return 1.0 if self.sample_weight is None else float(self.sample_weight.item())

    @property
    def hints(self) -> dict[str, np.ndarray]:
        """What a `CompNet` takes beside the images."""
        return {name: part for name, part in self.parts.items() if name in ("hidden", "sizes")}

    @property
    def inputs(self) -> Inputs:
        return {"images": self.images, **self.hints} if self.hints else self.images

    def _with_pictures(self, change: Callable[[np.ndarray], np.ndarray]) -> "Batch":
        return self.replace(sizes=None, **{k: change(v[0])[None] for k, v in self.parts.items() if k in _PICTURES})

    def cropped(self) -> "Batch":
        """One image without its padding."""
        window = () if self.sizes is None else tuple(slice(int(side)) for side in self.sizes[0])
        return self._with_pictures(lambda picture: picture[window])

    def resized(self, size: Sequence[int]) -> "Batch":
        """One image at another size."""
        return self._with_pictures(lambda picture: letterbox.resize(picture, size))

    def padded(self, image_size: Sequence[int]) -> "Batch":
        """One image in the top left corner of `image_size`."""
        framed = self._with_pictures(lambda picture: letterbox.pad(picture, image_size))
        return framed.replace(sizes=np.array([self.images.shape[1:3]], "int32"))

    def occluded(self, image: np.ndarray, mask: np.ndarray) -> "Batch":
        """One image, with an occluded copy of its crop in that crop's place."""
        crop = self.cropped().replace(images=image[None], true_masks=mask[None])
        return crop if self.sizes is None else crop.padded(self.images.shape[1:3])

    def stretched(self) -> "Batch":
        """Each padded crop stretched over the image, as its occlusion map is."""
        return self if self.sizes is None else join([one.cropped().resized(self.images.shape[1:3]) for one in self])


def join(batches: Sequence[Batch]) -> Batch:
    parts = [batch.parts for batch in batches]
    if len(kinds := {tuple(one) for one in parts}) > 1:
        raise ValueError(f"Every batch of a dataset must have the same parts. Received: {sorted(kinds)}")
    return Batch(**{name: np.concatenate([one[name] for one in parts]) for name in parts[0]})


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    stream = iter(items)
    while group := list(itertools.islice(stream, size)):
        yield group


def reservoirs(
    images: Iterable[Batch], size: int, rng: np.random.Generator, key: Callable[[Batch], int] = lambda one: 0
) -> dict[int, list[Batch]]:
    """For each key, a sample of at most `size` single images, drawn by their weights. Sorted data is fine."""
    heaps, own_rng = defaultdict[int, list](list), rng.spawn(1)[0]
    for arrival, one in enumerate(images):
        heap, priority = heaps[key(one)], -own_rng.exponential() / one.weight
        if len(heap) < size or priority > heap[0][0]:
            # It keeps a copy, since a view would keep its whole batch in memory.
            (heapq.heappush if len(heap) < size else heapq.heapreplace)(heap, (priority, arrival, one[[0]]))
    in_order = {group: [one for *_, one in sorted(heap, key=lambda item: item[1])] for group, heap in heaps.items()}
    return defaultdict(list, in_order)
