"""Masks as label files hold them: polygons, or COCO's or CVAT's run lengths."""

from collections.abc import Sequence

import numpy as np
from pycocotools import mask as rle

from keras_compnet._inputs.image_files import MAX_PIXELS
from keras_compnet.labels.formats.listed import Brush, Parts, Segmentation
from keras_compnet.labels.formats.values import numbers
from keras_compnet.structures import geometry


def polygons(outlines: Sequence[Sequence], origin: str) -> list[np.ndarray] | None:
    """The polygons' points, or None for just four corners, which many tools write where nobody drew an outline."""
    if not all(isinstance(one, list) and len(one) % 2 == 0 for one in outlines):
        raise ValueError(f"{origin}: a polygon must be a list of x, y, x, y and so on. Received: {str(outlines)[:80]}")
    found = [np.reshape(numbers(one, "a polygon's points", origin), (-1, 2)) for one in outlines if len(one) >= 6]
    return found if sum(len(np.unique(one, axis=0)) for one in found) > 4 else None


def of_coco(value: object, origin: str) -> Segmentation | None:
    if not value:
        return None
    if isinstance(value, list):
        return polygons(value if isinstance(value[0], list) else [value], origin)
    if (
        isinstance(value, dict)
        and isinstance(value.get("counts"), str | list)
        and np.shape(value.get("size", ())) == (2,)
    ):
        height, width = map(int, numbers(value["size"], "a mask's size", origin))
        if min(height, width) > 0 and height * width <= MAX_PIXELS:
            return {"size": [height, width], "counts": value["counts"]}
    raise ValueError(
        f"{origin}: `segmentation` must be polygons, or have `counts` and `size`. Received: {str(value)[:80]}"
    )


def brush(runs: Sequence[str], window: tuple[int, int, int, int], origin: str) -> Brush:
    lengths, (width, height) = np.array(numbers(runs, "a mask's run lengths", origin), int), window[2:]
    if min(lengths.min(), width, height) < 0 or not lengths.sum() == width * height <= MAX_PIXELS:
        raise ValueError(f"{origin}: the mask's run lengths do not add up to its size, {width}x{height}.")
    return Brush(lengths, window)


def decoded(segmentation: Segmentation, units: np.ndarray, size: np.ndarray) -> np.ndarray:
    """The boolean mask. Polygons are scaled from `units` to `size`, while COCO's run lengths keep their own size."""
    if isinstance(segmentation, Parts):
        return np.any([decoded(shape, units, size) for shape in segmentation.shapes], axis=0)
    if isinstance(segmentation, Brush):
        left, top, width, height = segmentation.window
        inside = np.repeat(np.arange(len(segmentation.runs)) % 2 > 0, segmentation.runs).reshape(height, width)
        return geometry.crop(inside, np.r_[0, 0, units] - (left, top, left, top), size[::-1].astype(int).tolist()) > 0.5
    if isinstance(segmentation, list):
        # The rasterizer's memory grows with the length of a line.
        points = [(np.clip(one / units, -1, 2) * size).ravel().tolist() for one in segmentation]
        return rle.decode(rle.merge(rle.frPyObjects(points, *size[::-1].astype(int)))) > 0
    (height, width), runs = segmentation["size"], segmentation["counts"]
    if isinstance(runs, list):
        if not all(isinstance(run, int) and run >= 0 for run in runs) or sum(runs) != height * width:
            raise ValueError(f"its run lengths do not add up to its size, {height}x{width}")
        return rle.decode(rle.frPyObjects(segmentation, height, width)) > 0
    mask = rle.decode(segmentation)
    # If the runs stop short, pycocotools leaves the rest of the array uninitialised.
    if mask.max() > 1 or rle.area(segmentation) != mask.sum():
        raise ValueError(f"its run lengths do not add up to its size, {height}x{width}")
    return mask > 0


def encoded(mask: np.ndarray) -> dict | None:
    runs = rle.encode(np.asfortranarray(mask, "uint8"))
    return {"size": runs["size"], "counts": runs["counts"].decode()} if mask.any() else None
