"""Checks a frame and its boxes as a user passes them, and finds the frames that a dataset brings."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_compnet._backend.devices import to_numpy
from keras_compnet._backend.private import parents_of
from keras_compnet._core.types import Tensor
from keras_compnet._inputs.class_order import class_numbers
from keras_compnet._inputs.pixel_range import check_pixels
from keras_compnet.frames.instances import InstanceBank
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.frames import Frame

# Each box's features are kept until its neighbours are known.
MAX_BOXES = 2000


def checked_frame(frame: Tensor) -> np.ndarray:
    frame = to_numpy(frame)
    if frame.ndim != 3 or frame.shape[-1] != 3 or frame.dtype.kind not in "uif" or not frame.size:
        raise ValueError(
            "`frame` must be one RGB image of shape (height, width, 3), as `data.read_image` gives. "
            f"Received: shape={frame.shape}, dtype={frame.dtype}"
        )
    check_pixels(frame[None])
    return letterbox.as_uint8(frame)


def checked_boxes(boxes: Tensor, frame: np.ndarray) -> np.ndarray:
    found = np.array(to_numpy(getattr(boxes, "xyxy", boxes)), float)
    found = found if found.size else found.reshape(0, 4)
    if found.ndim != 2 or found.shape[1] != 4 or len(found) > MAX_BOXES:
        raise ValueError(
            f"`boxes` must be at most {MAX_BOXES} rows of left, top, right and bottom. Received: shape={found.shape}"
        )
    height, width = frame.shape[:2]
    for rule, kept in (
        ("finite edges", np.isfinite(found).all(axis=1)),
        (
            "left <= right and top <= bottom; convert x, y, width, height first",
            (found[:, :2] <= found[:, 2:]).all(axis=1),
        ),
    ):
        if not kept.all():
            raise ValueError(f"A box needs {rule}. Received: boxes[{kept.argmin()}]={found[kept.argmin()].tolist()}")
    # A tracker's box may drift out of the frame, but if all are outside, they are those of another frame.
    if geometry.area(found).any() and not in_frame(found, frame).any():
        raise ValueError(f"No box has a part in the frame, which is {width}x{height}. Received: {found[0].tolist()}")
    if geometry.area(found).any() and found.max() < 1.5 < min(height, width):
        raise ValueError(f"`boxes` must be in pixels, not in shares of the frame. Received: {found[0].tolist()}")
    return found


def checked_masks(masks: Tensor, boxes: np.ndarray, frame: np.ndarray) -> np.ndarray | None:
    """The masks as booleans, or None if there are none or all are empty."""
    if masks is None or not (len(boxes) or len(masks)):
        return None
    masks, shape = to_numpy(masks), (len(boxes), *frame.shape[:2])
    if masks.shape != shape:
        raise ValueError(f"`masks` must have the shape {shape}: one on the frame for each box. Received: {masks.shape}")
    found = masks.astype(bool, copy=False)  # Those of one large frame may take gigabytes.
    if masks.dtype != bool and (len(values := np.unique(masks[found])) > 1 or not np.isfinite(values).all()):
        raise ValueError(f"`masks` must be boolean, so threshold them first. Received: values such as {values[:4]}")
    for row, (mask, box) in enumerate(zip(found, boxes, strict=True)):
        if geometry.area(box) and mask.any() and not geometry.shared_area(geometry.extent(mask), box):
            raise ValueError(f"Each mask must be that of its box. Received: masks[{row}], outside {box.tolist()}")
    return found if found.any() else None


def in_frame(boxes: np.ndarray, frame: np.ndarray) -> np.ndarray:
    return geometry.shared_area(boxes, geometry.bounds(frame)) > 0


def usable_rows(frame: Frame) -> np.ndarray:
    """The rows of the boxes that hold one object and lie at least partly in the image."""
    return np.flatnonzero(~frame.ignored & in_frame(frame.boxes, frame.image))


def _banks(dataset: Any, class_names: Sequence[str], label_names: Sequence[str]) -> Iterator[InstanceBank]:
    """`label_names` are those that the user gave to a dataset that is made from this one."""
    own = getattr(dataset, "class_names", ())
    label_names = label_names or own
    if not hasattr(dataset, "instance_bank"):
        for parent in parents_of(dataset):
            yield from _banks(parent, class_names, label_names)
        return
    numbers = dict(zip(label_names, class_numbers(label_names, class_names), strict=True))
    bank = dataset.instance_bank.renumbered({label: numbers[name] for label, name in enumerate(own) if name in numbers})
    if max(bank.labels, default=0) >= len(class_names):
        raise ValueError(
            f"A label is out of range: the boxes have {bank.labels.max() + 1} classes and the model "
            f"{len(class_names)}. Pass the same `class_names` to `from_boxes` and `build_compnet`."
        )
    if lost := [name for name in label_names if name not in own]:
        warnings.warn(f"The frames have no classes named {lost[:20]}, so they teach nothing of those.", stacklevel=1)
    yield bank


def instance_bank_of(source: Any, class_names: Sequence[str]) -> InstanceBank | None:
    """The objects of all the `from_boxes` datasets that `source` is made of, labelled by `class_names`."""
    banks = list(_banks(getattr(source, "train", source), class_names, ()))
    if not any(bank.objects for bank in banks):
        return None
    return InstanceBank(*(list(itertools.chain(*parts)) for parts in zip(*banks, strict=True)))
