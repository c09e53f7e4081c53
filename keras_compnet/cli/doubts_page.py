"""The boxes on which labellers and model disagree, as one HTML file."""

import functools
import io
from html import escape

import numpy as np
from PIL import Image, ImageDraw

from keras_compnet import CompNet
from keras_compnet.evaluation.framewise import Explained, explain_frame
from keras_compnet.evaluation.review import BoxReview
from keras_compnet.plots.frames import tinted
from keras_compnet.structures import geometry
from keras_compnet.structures.letterbox import fitted_size

from . import pages

_MARGIN, _SIZE = 0.4, (220, 420)


def doubts_page(title: str, model: CompNet, review: BoxReview, count: int, visible_only: bool | None) -> str:
    @functools.lru_cache(4)
    def explained(number: int) -> Explained:
        return explain_frame(model, number, review.annotations[number], True, visible_only)

    entries = []
    for at in review.doubtful_rows(count):
        row, (number, place) = review.rows[at], review.places[at]
        ours = (
            f"{row['predicted']} ({row['confidence']:.0%})",
            f"{row['model_grade']} ({row['occluded_fraction']:.0%} hidden)",
        )
        entries += [
            f"<h3>{escape(row['path'])}, box {escape(row['id'])}</h3>",
            pages.table(["", "Class", "Grade"], [["Labelled", row["label"], row["grade"]], ["Model", *ours]]),
            pages.picture(_close_up(explained(number), place), "The box, and beside it the hidden part in stripes"),
        ]
    partly, largely = review.thresholds
    lines = [
        f"<p>The model's grade is 1 above a hidden share of {partly:.0%}, and 2 above {largely:.0%}.</p>",
        pages.grade_table(review.by_grade()),
        "<h2>The greatest disagreements first</h2>",
        *(entries or ["<p>No label disagrees with the model.</p>"]),
    ]
    return pages.document(title, "\n".join(lines) + "\n")


def _close_up(one: Explained, place: int) -> bytes:
    row = one.places.tolist().index(place)
    box = one.found.mask_boxes[row]
    window = geometry.grown(box, _MARGIN)
    size = fitted_size(geometry.sides(window)[::-1].tolist(), _SIZE)
    views = [
        geometry.crop(image, window, size) for image in (one.frame.image, tinted(one.frame.image, one.found, [row]))
    ]
    picture = Image.fromarray(np.hstack([views[0], np.full((size[0], 8, 3), 255, np.uint8), views[1]]))
    edges = (box - np.tile(window[:2], 2)) * np.tile(size[::-1] / geometry.sides(window), 2)
    ImageDraw.Draw(picture).rectangle(edges.tolist(), outline="yellow")
    png = io.BytesIO()
    picture.save(png, "png")
    return png.getvalue()
