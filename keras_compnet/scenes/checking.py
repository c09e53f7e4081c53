"""Checks a frame and its boxes as a user passes them."""

import numpy as np

from keras_compnet._core.devices import to_numpy
from keras_compnet._core.types import Tensor
from keras_compnet._inputs import framing
from keras_compnet._inputs.pixel_range import range_fault
from keras_compnet.scenes import geometry

# Each pair of boxes is compared.
MAX_BOXES = 2000


def checked_frame(frame: Tensor) -> np.ndarray:
    frame = to_numpy(frame)
    if frame.ndim != 3 or frame.shape[-1] != 3 or frame.dtype.kind not in "uif" or not frame.size:
        raise ValueError(
            "`frame` must be one RGB image of shape (height, width, 3), as `data.read_image` gives. "
            f"Received: shape={frame.shape}, dtype={frame.dtype}"
        )
    if frame.dtype != np.uint8:
        low, high = frame.min(), frame.max()
        if not (low > -1 and high < 256) or range_fault(frame):
            raise ValueError(f"`frame` must hold finite RGB values in 0..255. Received: values from {low} to {high}")
    return framing.as_uint8(frame)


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
        ("left < right and top < bottom; convert x, y, width, height first", (found[:, :2] < found[:, 2:]).all(axis=1)),
        (f"a part in the frame, which is {width}x{height}", in_frame(np.nan_to_num(found, posinf=0, neginf=0), frame)),
    ):
        if not kept.all():
            raise ValueError(f"A box needs {rule}. Received: boxes[{kept.argmin()}]={found[kept.argmin()].tolist()}")
    if len(found) and found.max() < 1.5 < min(height, width):
        raise ValueError(f"`boxes` must be in pixels, not in shares of the frame. Received: {found[0].tolist()}")
    return found


def in_frame(boxes: np.ndarray, frame: np.ndarray) -> np.ndarray:
    return geometry.area(geometry.intersection(boxes, geometry.bounds(frame))) > 0
