"""Frames of drawn vehicles at random places and depths, with their true outlines."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from keras_compnet.synthetic.objects import CLASS_NAMES, cut_out, draw_background

_MIN_OCCLUDED_SHARE = 0.03


class DrawnFrame(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray  # of the whole objects, the farthest first
    labels: np.ndarray
    outlines: np.ndarray  # (N, H, W)
    hidden: np.ndarray  # (N, H, W)

    @property
    def cover(self) -> np.ndarray:
        return self.hidden.sum(axis=(1, 2)) / self.outlines.sum(axis=(1, 2))


def draw_frame(rng: np.random.Generator, count: int, size: tuple[int, int], side: int, classes: int = 6) -> DrawnFrame:
    """`count` objects of about `side` pixels. Neither its place nor its size tells which of two is in front."""
    canvas = Image.fromarray(draw_background(max(size), rng)).resize(size[::-1])
    labels, boxes, outlines = rng.integers(classes, size=count), np.zeros((count, 4)), np.zeros((count, *size), bool)
    for label, box, outline in zip(labels, boxes, outlines, strict=True):
        piece = cut_out(label, round(side * rng.uniform(0.8, 1.2)), rng)
        left, top = (int(rng.integers(2, room - 1)) for room in np.subtract(canvas.size, piece.size))
        canvas.paste(piece, (left, top), piece)
        box[:] = left, top, left + piece.width, top + piece.height
        outline[top : top + piece.height, left : left + piece.width] = np.asarray(piece)[..., 3] > 127
    hidden = [outline & outlines[row + 1 :].any(axis=0) for row, outline in enumerate(outlines)]
    return DrawnFrame(np.asarray(canvas), boxes, labels, outlines, np.reshape(hidden, outlines.shape))


def save_frames(frames: Iterable[DrawnFrame], folder: Path, masks: bool = False) -> Path:
    """Writes `images/` and a COCO file, and returns the file. With `masks`, it has those of the visible parts."""
    images: list[dict] = []
    annotations: list[dict] = []
    (folder / "images").mkdir(parents=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame.image).save(folder / "images" / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
        images[-1]["height"], images[-1]["width"] = frame.image.shape[:2]
        seen = frame.outlines & ~frame.hidden
        for box, label, cover, mask in zip(frame.boxes, frame.labels.tolist(), frame.cover, seen, strict=True):
            entry = {"id": len(annotations), "image_id": number, "category_id": label}
            if masks:
                runs = rle.encode(np.asfortranarray(mask, "uint8"))
                entry["segmentation"] = runs | {"counts": runs["counts"].decode()}
            bbox = [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]
            annotations.append(entry | {"bbox": bbox, "attributes": {"occluded": bool(cover > _MIN_OCCLUDED_SHARE)}})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASS_NAMES)]
    path = folder / "instances.json"
    lists = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps({"info": {"visible_only": False}, **lists}))
    return path
