"""Runs `explain_boxes` over labelled frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from keras_compnet._core.types import Config, Verbosity
from keras_compnet._inputs.class_order import composed
from keras_compnet.frames.inputs import MAX_BOXES, usable_rows
from keras_compnet.labels.annotations import Annotations, stream
from keras_compnet.labels.formats.csv_columns import EDGES
from keras_compnet.models.compnet import CompNet
from keras_compnet.structures import geometry
from keras_compnet.structures.explanations import FrameExplanation
from keras_compnet.structures.frames import UNGRADED, Frame

_MAX_MASK_PIXELS = 2**28


class Explained(NamedTuple):
    number: int  # of the frame
    frame: Frame
    places: np.ndarray  # the frame's boxes that were explained: all but crowds, ignored boxes and those of no area
    labels: np.ndarray  # their classes in the file, as the model numbers them, or -1
    found: FrameExplanation
    visible_only: bool


def check_box_counts(annotations: Annotations) -> None:
    """Refuses overfull frames before any work, since `explain_boxes` would only do so on reaching one."""
    for frame in annotations.listed:
        if (count := sum(not box.ignored for box in frame.boxes)) > MAX_BOXES:
            raise ValueError(
                f"{frame.source}: {frame.names[-1]} has {count} boxes, and a frame may have at most {MAX_BOXES}. Cut "
                "it into tiles."
            )


def _labelled_masks(frame: Frame, places: np.ndarray) -> np.ndarray | None:
    """The labelled masks, with any that lies outside its box emptied. It is None if they are absent or too large."""
    if not frame.mask_decoders or len(frame.boxes) * frame.image[..., 0].size > _MAX_MASK_PIXELS:
        return None
    masks = frame.masks[places]
    for mask, box in zip(masks, frame.boxes[places], strict=True):
        mask &= mask.any() and geometry.shared_area(geometry.extent(mask), box) > 0
    return masks


def explain_frame(
    model: CompNet, number: int, frame: Frame, use_labels: bool, visible_only: bool | None, use_masks: bool = False
) -> Explained:
    numbers = {composed(name): label for label, name in enumerate(model.class_names)}
    places = usable_rows(frame)
    labels = np.array([numbers.get(composed(frame.labels[place]), -1) for place in places], int)
    try:
        given, masks = labels if use_labels else None, _labelled_masks(frame, places) if use_masks else None
        found = model.explain_boxes(frame.image, frame.boxes[places], given, masks=masks, visible_only=visible_only)
    except ValueError as error:
        raise ValueError(f"{frame.path}: {error}") from error
    return Explained(number, frame, places, labels, found, model.visible_only if visible_only is None else visible_only)


def explain_frames(
    model: CompNet,
    annotations: Annotations,
    use_labels: bool,
    visible_only: bool | None,
    skip_broken: bool,
    verbose: Verbosity,
) -> Iterator[Explained]:
    check_box_counts(annotations)
    wanted = [number for number, frame in enumerate(annotations.listed) if any(not x.ignored for x in frame.boxes)]
    frames, done = stream(annotations, wanted, lambda _, frame: frame, skip_broken), 0
    for number, frame in tqdm(frames, "Explaining", len(wanted), unit=" frames", delay=2, disable=not verbose):
        if frame is not None:
            one = explain_frame(model, number, frame, use_labels, visible_only)
            done += len(one.places)
            yield one
    if not done:
        raise ValueError(f"Found no box to explain in {annotations.layout.root}.")


def overlaps(boxes: np.ndarray) -> np.ndarray:
    """The largest share of each box under one that reaches lower, and so seems nearer, and under any other box."""
    shares = (
        geometry.shared_area(boxes[:, None], boxes) / geometry.area(boxes)[:, None] * ~np.eye(len(boxes), dtype=bool)
    )
    lower = boxes[:, 3] > boxes[:, 3, None]
    return np.column_stack([(shares * side).max(axis=1, initial=0) for side in (lower, ~lower)])


def rounded(value: float) -> float:
    return round(float(value), 6)


def box_columns(path: Path, box_id: str, box: np.ndarray) -> Config:
    return {"path": str(path), "id": box_id, **dict(zip(EDGES, box.tolist(), strict=True))}


def label_columns(label: str, grade: int, predicted: str | None) -> Config:
    return {"label": label, "grade": None if grade == UNGRADED else int(grade), "predicted": predicted}


def measures_of(one: Explained, row: int, model: CompNet) -> Config:
    found, front = one.found, one.found.occluded_by[row]
    whole = {f"amodal_{edge}": round(float(x), 2) for edge, x in zip(EDGES, found.amodal_boxes[row], strict=True)}
    return {
        "confidence": rounded(found.probabilities[row, found.labels[row]]),
        "occluded_fraction": rounded(found.occluded_fraction[row]),
        "truncated_fraction": rounded(found.truncated_fraction[row]),
        "occluded_by": None if front < 0 else one.frame.ids[one.places[front]],
        "unknown_score": rounded(found.unknown_score[row]),
        "rejected": None if model.rejection_threshold is None else bool(found.rejected[row]),
    } | (whole if one.visible_only else {})
