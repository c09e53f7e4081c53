"""A frame with its boxes explained."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from keras_compnet._inputs.frames import checked_frame
from keras_compnet.models.compnet import CompNet
from keras_compnet.plots.common import PLAIN, short
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.explanations import FrameExplanation

_INCHES, _POINTS = 11, 8
# Enough for 200 dots an inch. Matplotlib takes some fifty bytes for each pixel.
_LONGEST_SIDE = 2200
_CAPTIONS_AVOIDED = 100
_HIDDEN = np.array([255, 0, 153])
# Without the pink, which is the colour of what is hidden, and the grey.
_COLOURS = np.delete(colormaps["tab10"](np.arange(10)), [6, 7], axis=0)


def tinted(image: np.ndarray, found: FrameExplanation, rows: Iterable[int]) -> np.ndarray:
    """With the hidden parts in stripes, so that the occluder still shows."""
    canvas = image.copy()
    for row in rows:
        window, _, hidden = found.masks_of(row)
        period = max(4, min(hidden.shape) // 12)
        stripes = hidden & (np.add(*np.indices(hidden.shape)) % period < period / 2)
        canvas[window][stripes] = 0.25 * canvas[window][stripes] + 0.75 * _HIDDEN
    return canvas


def _caption(model: CompNet, found: FrameExplanation, row: int) -> str:
    label, front, cut = found.labels[row], found.occluded_by[row], found.truncated_fraction[row]
    verdict = f"{row}: {short(model.class_names[label])} {found.probabilities[row, label]:.0%}"
    remarks = [f"{found.occluded_fraction[row]:.0%} hidden" + f" by {front}" * int(front >= 0)]
    remarks += [f"{cut:.0%} cut off"] * int(cut >= 0.005) + ["rejected"] * int(found.rejected[row])
    return f"{verdict}\n{', '.join(remarks)}"


def _free_place(box: np.ndarray, size: np.ndarray, taken: list[np.ndarray], frame: np.ndarray) -> np.ndarray:
    """Above or below the box, and as near as the earlier captions allow."""
    tops = [edge + size[1] * step for far in range(4) for edge, step in ((box[1], -1 - far), (box[3], far))]
    corners = np.clip([(box[0], top) for top in tops], 0, np.maximum(frame - size, 0))
    places = np.hstack([corners, corners + size])
    return places[
        geometry.shared_area(places[:, None], np.reshape(taken[-_CAPTIONS_AVOIDED:], (-1, 4))).sum(axis=1).argmin()
    ]


def frame(model: CompNet, image: np.ndarray, found: FrameExplanation, *, captions: bool = True) -> Figure:
    """Draw each object's box and whole outline, with its hidden part in stripes.

    Args:
        model: The CompNet, for its class names.
        image: The frame.
        found: What `explain_boxes` gave for it.
        captions: Write the class, the hidden share and the box in front, and not the box's number alone.

    Returns:
        A figure of the frame. A box that was estimated from its visible part is dashed.

    >>> frame(model, images[0], model.explain_boxes(images[0], [[2, 2, 30, 30]])).savefig("frame.png")
    """
    image = checked_frame(image)
    if image.shape[:2] != found.frame_size:
        raise ValueError(f"`found` is of a frame of size {found.frame_size}. Received: an image of {image.shape[:2]}")
    height, width = found.frame_size
    figure = Figure(figsize=(_INCHES, np.clip(_INCHES * height / width, 2, _INCHES) + 0.4), layout="constrained")
    panel = figure.add_subplot()
    size = letterbox.fitted_size(found.frame_size, (min(_LONGEST_SIDE, max(height, width)),) * 2)
    scale = np.tile(np.divide(size, found.frame_size)[::-1], 2)
    small = dataclasses.replace(found, frame_size=size, mask_boxes=np.minimum(scale * found.mask_boxes, size[::-1] * 2))
    panel.imshow(tinted(letterbox.resize(image, size), small, range(len(found))), extent=(0, width, height, 0))
    taken: list[np.ndarray] = []
    for row, (box, whole) in enumerate(zip(found.boxes, found.amodal_boxes, strict=True)):
        colour, amodal = tuple(_COLOURS[row % len(_COLOURS)]), np.pad(found.amodal_maps[row], 1)
        if amodal.max() > 0.5:
            left, top, right, bottom = found.mask_boxes[row]
            steps = np.clip((np.arange(len(amodal)) - 0.5) / (len(amodal) - 2), 0, 1)
            x, y = left + steps * (right - left), top + steps * (bottom - top)
            panel.contour(x, y, amodal, [0.5], colors=[colour], linewidths=1.6)
        for edges, style in ((whole, "--"), (box, "-")):
            panel.add_patch(Rectangle(edges[:2], *(edges[2:] - edges[:2]), fill=False, color=colour, ls=style, lw=1))
        text, plate = _caption(model, found, row) if captions else str(row), {"fc": colour, "ec": "none", "pad": 1.5}
        lines = text.splitlines()
        room = np.array([0.6 * max(map(len, lines)), 1.3 * len(lines)]) * _POINTS / 72 * max(width, height) / _INCHES
        taken.append(_free_place(whole, room, taken, np.array([width, height])))
        x, y = taken[-1][:2]
        panel.text(x, y, text, color="white", size=_POINTS, va="top", bbox=plate, clip_on=True, **PLAIN)
    panel.set(xlim=(0, width), ylim=(height, 0))
    panel.set_axis_off()
    key = Patch(facecolor="none", edgecolor=tuple(_HIDDEN / 255), hatch="/////", label="hidden part of an object")
    figure.legend(handles=[key], loc="outside lower center", frameon=False)
    return figure
