"""Conversion to and from `supervision.Detections`, which needs the `supervision` extra."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from keras_compnet._core import checks
from keras_compnet._inputs.class_order import composed
from keras_compnet.structures.explanations import FrameExplanation
from keras_compnet.structures.frames import Frame

if TYPE_CHECKING:
    import supervision

_MEASURES = ("amodal_boxes", "occluded_fraction", "truncated_fraction", "occluded_by", "unknown_score", "rejected")
_PREFIX = "compnet_"


def to_detections(
    found: FrameExplanation | Frame,
    class_names: Sequence[str],
    *,
    masks: bool = False,
    detections: "supervision.Detections | None" = None,
) -> "supervision.Detections":
    """Convert an explanation or a labelled frame for supervision's trackers, annotators and filters.

    Args:
        found: From `explain_boxes` or `detect`, or a labelled frame of `read_boxes`.
        class_names: Such as `model.class_names`. A frame's other classes get the number -1.
        masks: Include an explanation's `visible_masks`, or a frame's `masks`.
        detections: Those that the boxes came from, of which everything is kept, the classes too. By default, any
            that `explain_boxes` was given.

    Returns:
        `Detections`. Its `data` gains `compnet_class_id`, `compnet_class_name`, `class_confidence` and the
        explanation's other rows, or has the frame's ids and grades. A key that the detector has used itself gets
        `compnet_` in front.

    >>> found = model.explain_boxes(images[0], [[0, 0, 32, 32]])
    >>> to_detections(found, model.class_names)["occluded_by"].tolist()
    [-1]
    """
    try:
        import supervision
    except ImportError as error:
        raise ImportError("This needs supervision: pip install 'keras-compnet[supervision]'") from error
    names = checks.class_names(class_names)
    if isinstance(found, Frame):
        if detections is not None:
            raise ValueError("`detections` goes with a result of `explain_boxes`. Received: a labelled frame")
        numbers = np.array([names.index(label) if label in names else -1 for label in found.labels], int)
        data: dict = {"class_name": found.labels, "id": found.ids, "grade": found.grades, "ignored": found.ignored}
        return supervision.Detections(
            found.boxes.copy(),
            found.masks if masks else None,
            class_id=numbers,
            tracker_id=found.track_ids.copy() if (found.track_ids >= 0).any() else None,
            data={k: np.array(v) for k, v in data.items()},
        )
    if len(names) != found.probabilities.shape[1]:
        raise ValueError(f"The model has {found.probabilities.shape[1]} classes. Received: class_names={names[:20]}")
    own_names, confidence = (
        np.array([*names, ""])[found.labels],
        found.probabilities[np.arange(len(found)), found.labels],
    )
    given = found.detections if detections is None else detections
    given = supervision.Detections(found.boxes) if given is None else given
    if len(given) != len(found):
        raise ValueError(f"`detections` must be those of the {len(found)} boxes. Received: {len(given)} of them")
    ours = {name: getattr(found, name) for name in _MEASURES} | {"class_confidence": confidence}
    data = dict(given.data) | {f"{_PREFIX}class_id": found.labels, f"{_PREFIX}class_name": own_names}
    for name, values in ours.items():
        # What an earlier call added is replaced.
        theirs = name in given.data and (f"{_PREFIX}class_id" not in given.data or _PREFIX + name in given.data)
        data[_PREFIX * theirs + name] = values
    kept: dict = {"data": data} | ({"mask": found.visible_masks} if masks else {})
    if given.class_id is None and "class_name" not in data:
        kept["class_id"], data["class_name"] = found.labels, own_names
    scores = confidence if found.scores is None else found.scores
    kept["confidence"] = scores if given.confidence is None else given.confidence
    # Trackers and filters edit detections in place. The masks are shared, since they are large.
    result = dataclasses.replace(given, **kept)
    return copy.deepcopy(result, {id(result.mask): result.mask})


def from_detections(
    detections: "supervision.Detections", class_names: Sequence[str], mapping: Mapping[str | int, str] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Convert `supervision.Detections` to the arguments of `explain_boxes`.

    Args:
        detections: From a detector or a data set.
        class_names: The model's. Classes are matched by `data["class_name"]`, since a detector has its own numbers.
        mapping: From the detector's class names, or its `class_id`s, to the model's names, as in `{"person":
            "Pedestrian"}`. The names that it leaves out are matched as they are.

    Returns:
        The boxes and their labels. A label is -1 where the name is missing or is not among `class_names`, and it
        warns if all are.

    >>> detections = to_detections(read_boxes("frames")[0], model.class_names)
    >>> boxes, labels = from_detections(detections, model.class_names)
    >>> bool((labels == detections.class_id).all())
    True
    """
    numbers = {composed(name): number for number, name in enumerate(checks.class_names(class_names))}
    names = detections.data.get("class_name", [""] * len(detections))
    if not isinstance(mapping, Mapping | None):
        raise ValueError(f"`mapping` must be a dict from the detector's classes to the model's. Received: {mapping!r}")
    # Keys are compared as text, since a mapping from JSON has its class numbers as strings.
    renamed = {composed(str(key)): composed(str(name)) for key, name in (mapping or {}).items()}
    if unknown := sorted(set(renamed.values()) - set(numbers)):
        raise ValueError(f"`mapping` must lead to the model's classes, {list(numbers)[:20]}. Received: {unknown[:20]}")
    ids = [None] * len(detections) if detections.class_id is None else detections.class_id.tolist()
    pairs = zip((composed(str(name)) for name in names), ids, strict=True)
    labels: np.ndarray = np.array(
        [numbers.get(renamed.get(name, renamed.get(str(number), name)), -1) for name, number in pairs], int
    )
    if len(labels) and (labels < 0).all():
        theirs = sorted(set(map(str, names)))[:20] if "class_name" in detections.data else 'no data["class_name"]'
        message = f"No class name matches: the detections have {theirs}, and the model {list(numbers)[:20]}."
        warnings.warn(f"{message} All labels are -1. Pass a `mapping`.", stacklevel=2)
    return np.array(detections.xyxy, float), labels
