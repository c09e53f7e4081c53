"""A review without a model."""

import numpy as np

from keras_compnet.audit.filling import Blanks
from keras_compnet.audit.outlines import Outline
from keras_compnet.audit.review import BoxReview
from keras_compnet.labels.formats import segmentations


def review_of(annotations, blanks=(), **values):
    """As if an audit had said the same of every box."""
    places = [(at, row) for at, frame in enumerate(annotations.listed) for row in range(len(frame.boxes))]
    rows = []
    for at, row in places:
        box = annotations.listed[at].boxes[row]
        rows.append(dict(zip(("xmin", "ymin", "xmax", "ymax"), box.box, strict=True)))
        rows[-1] |= {"label": box.label, "grade": box.grade, "predicted": "bus", "class_doubt": 0, "grade_doubt": 0}
        rows[-1] |= {"model_grade": 2, "occluded_fraction": 0.6, "truncated_fraction": 0.5} | values
    outlines = [Outline((80, 120), (10, 10), segmentations.encoded(np.ones((5, 4), bool)), None)] * len(rows)
    reasons = [Blanks(*blanks)] * len(rows)
    return BoxReview(rows, (0.08, 0.4), annotations, places, np.zeros(len(rows)), outlines, reasons, detailed=True)
