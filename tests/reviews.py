"""A review without a model, and decisions without a browser."""

import numpy as np

from keras_compnet.audit.filling import Blanks
from keras_compnet.audit.outlines import Outline
from keras_compnet.audit.review import BoxReview
from keras_compnet.labels import finding, writing
from keras_compnet.labels.formats import segmentations


def review_of(annotations, blanks=(), **values):
    """As if an audit had said the same of every box."""
    places = [(at, row) for at, frame in enumerate(annotations.listed) for row in range(len(frame.boxes))]
    rows = []
    for at, row in places:
        box = annotations.listed[at].boxes[row]
        rows.append(dict(zip(("xmin", "ymin", "xmax", "ymax"), box.box, strict=True)))
        rows[-1] |= {"path": str(annotations.image_of(annotations.listed[at])), "id": box.id, "box_overlap": 0}
        rows[-1] |= {"label": box.label, "grade": box.grade, "predicted": "bus", "class_doubt": 0, "grade_doubt": 0}
        rows[-1] |= {"model_grade": 2, "occluded_fraction": 0.6, "truncated_fraction": 0.5} | values
    outlines = [Outline((80, 120), (10, 10), segmentations.encoded(np.ones((5, 4), bool)), None)] * len(rows)
    reasons = [Blanks(*blanks)] * len(rows)
    return BoxReview(rows, (0.08, 0.4), annotations, places, np.zeros(len(rows)), outlines, reasons, detailed=True)


def suggestion(annotations, place, change):
    """A decision on a labelled box, as the page saves it but for its verdict."""
    frame = annotations.listed[place[0]]
    box, stored = frame.boxes[place[1]], writing.as_stored(annotations, {place: change})[frame.source]
    new = {name: getattr(stored[box.place], name) for name in ("label", "grade", "box", "deleted")}
    return finding.address(annotations.layout, frame, box) | {
        "new": {name: value for name, value in new.items() if value is not None and value is not False}
    }
