"""A frame with its boxes explained."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from keras_compnet.frames.inputs import checked_frame
from keras_compnet.models.compnet import CompNet
from keras_compnet.plots.common import PLAIN, short
from keras_compnet.structures import geometry, letterbox
from keras_compnet.structures.explanations import FrameExplanation

_FIGURE_INCHES, _FONT_POINTS = 11, 8
# This is enough for 200 dots an inch. It is capped since Matplotlib takes some fifty bytes for each pixel.
_LONGEST_SIDE = 2200
_MAX_CAPTIONS, _MAX_COVERED_SHARE, _MIN_CAPTIONED_SHARE = 24, 0.25, 0.03
_HIDDEN_COLOUR = np.array([255, 0, 153])
# The palette omits its grey, and its pink, which marks what is hidden.
_COLOURS = np.delete(colormaps["tab10"](np.arange(10)), [6, 7], axis=0)


def _striped(image: np.ndarray, found: FrameExplanation) -> np.ndarray:
    """A copy of the image with the hidden parts in stripes, so that the occluder still shows."""
    canvas = image.copy()
    for row in range(len(found)):
        window, _, hidden = found.masks_of(row)
        period = max(4, min(hidden.shape) // 12)
        stripes = hidden & (np.add(*np.indices(hidden.shape)) % period < period / 2)
        canvas[window][stripes] = 0.25 * canvas[window][stripes] + 0.75 * _HIDDEN_COLOUR
    return canvas


def _caption(model: CompNet, found: FrameExplanation, row: int, name: str | None) -> str:
    label, front = found.labels[row], found.occluded_by[row]
    hidden, cut = found.occluded_fraction[row], found.truncated_fraction[row]
    confidence = found.probabilities[row, label] if found.scores is None else found.scores[row]
    verdict = f"{short(model.class_names[label])} {confidence:.0%}"
    verdict = short(name) if name else "rejected" if found.rejected[row] else verdict
    remarks = [f"{hidden:.0%} hidden" + f" by {front}" * int(front >= 0)] * int(hidden >= _MIN_CAPTIONED_SHARE)
    remarks += [f"{cut:.0%} cut off"] * int(cut >= _MIN_CAPTIONED_SHARE)
    return f"{row}: {verdict}\n{', '.join(remarks)}".strip()


def _free_place(box: np.ndarray, size: np.ndarray, taken: np.ndarray, frame: np.ndarray) -> np.ndarray | None:
    """A caption's place right above or below the box that covers little of what is `taken`, or None."""
    corners = [(left, top) for top in (box[1] - size[1], box[3]) for left in (box[0], box[2] - size[0])]
    corners = np.clip(corners, 0, np.maximum(frame - size, 0))
    places = np.hstack([corners, corners + size])
    covered = geometry.shared_area(places[:, None], taken).sum(axis=1) / size.prod()
    return places[covered.round(2).argmin()] if covered.min() <= _MAX_COVERED_SHARE else None


def _placed_captions(texts: Mapping[int, str], found: FrameExplanation) -> dict[int, np.ndarray]:
    """The places of the captions that find room. The most hidden objects choose first."""
    frame, boxes = np.array(found.frame_size[::-1]), found.mask_boxes
    placed: dict[int, np.ndarray] = {}
    for row in sorted(texts, key=lambda row: -found.occluded_fraction[row])[:_MAX_CAPTIONS]:
        lines = texts[row].splitlines()
        size = (
            np.array([0.6 * max(map(len, lines)), 1.35 * len(lines)]) * _FONT_POINTS / 72 * frame.max() / _FIGURE_INCHES
        )
        # A far larger box loses little to a caption, and one caption must not lie on another.
        small = (geometry.area(boxes) < 8 * size.prod()) & (np.arange(len(boxes)) != row)
        taken = np.vstack([boxes[small], *[*placed.values()] * 5])
        if (place := _free_place(boxes[row], size, taken, frame)) is not None:
            placed[row] = place
    return placed


def frame(
    model: CompNet,
    image: np.ndarray,
    found: FrameExplanation,
    *,
    captions: bool = True,
    names: Sequence[str | None] | None = None,
) -> Figure:
    """Draw each object's box and whole outline, with its hidden part in stripes.

    Args:
        model: The CompNet, for its class names.
        image: The frame.
        found: What `explain_boxes` or `detect` gave for it.
        captions: Write the class, the hidden share and the box in front, and not the box's number alone.
            In a crowd, only the boxes that have room beside them get that.
        names: For each box, None or what to call it in place of the model's class, such as one that the model lacks.

    Returns:
        A figure of the frame. A box that was estimated from its visible part is dashed.

    >>> frame(model, images[0], model.explain_boxes(images[0], [[2, 2, 30, 30]])).savefig("frame.png")
    """
    image = checked_frame(image)
    if image.shape[:2] != found.frame_size:
        raise ValueError(f"`found` is of a frame of size {found.frame_size}. Received: an image of {image.shape[:2]}")
    names = [None] * len(found) if names is None else names
    if isinstance(names, str) or len(names) != len(found):
        raise ValueError(f"`names` must have an entry for each of {len(found)} boxes. Received: {str(names)[:80]}")
    height, width = found.frame_size
    figure = Figure(
        figsize=(_FIGURE_INCHES, np.clip(_FIGURE_INCHES * height / width, 2, _FIGURE_INCHES) + 0.4),
        layout="constrained",
    )
    panel = figure.add_subplot()
    size = letterbox.fitted_size(found.frame_size, (min(_LONGEST_SIDE, max(height, width)),) * 2)
    scale = np.tile(np.divide(size, found.frame_size)[::-1], 2)
    mask_boxes = np.minimum(scale * found.mask_boxes, size[::-1] * 2)
    small = dataclasses.replace(found, frame_size=size, mask_boxes=mask_boxes, given_masks=None)
    panel.imshow(_striped(letterbox.resize(image, size), small), extent=(0, width, height, 0))
    texts = {row: _caption(model, found, row, names[row]) for row in np.flatnonzero(found.known).tolist()}
    placed = _placed_captions(texts, found) if captions else {}
    for row in texts:
        box, whole = found.boxes[row], found.amodal_boxes[row]
        colour, amodal = tuple(_COLOURS[row % len(_COLOURS)]), np.pad(found.amodal_maps[row], 1)
        if amodal.max() > 0.5:
            left, top, right, bottom = found.mask_boxes[row]
            steps = np.clip((np.arange(len(amodal)) - 0.5) / (len(amodal) - 2), 0, 1)
            x, y = left + steps * (right - left), top + steps * (bottom - top)
            panel.contour(x, y, amodal, [0.5], colors=[colour], linewidths=1.6)
        for edges, style in ((whole, "--"), (box, "-")):
            panel.add_patch(Rectangle(edges[:2], *(edges[2:] - edges[:2]), fill=False, color=colour, ls=style, lw=1))
        text, corner = (texts[row], placed[row][:2]) if row in placed else (str(row), found.mask_boxes[row, :2])
        pad, points = (1.5, _FONT_POINTS) if row in placed else (0.5, _FONT_POINTS - 1)
        background = {"fc": colour, "ec": "none", "pad": pad}
        panel.text(
            corner[0], corner[1], text, color="white", size=points, va="top", bbox=background, clip_on=True, **PLAIN
        )
    panel.set(xlim=(0, width), ylim=(height, 0))
    panel.set_axis_off()
    key = Patch(
        facecolor="none", edgecolor=tuple(_HIDDEN_COLOUR / 255), hatch="/////", label="hidden part of an object"
    )
    figure.legend(handles=[key], loc="outside lower center", frameon=False)
    return figure
