"""Masks from boxes alone, on real occlusion. It needs `COMPNET_PHOTOS` and the hub extra."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from drawn_frames import iou
from pycocotools import mask as rle

from keras_compnet import build_compnet, data
from keras_compnet.training import box_head, mask_head

PHOTOS = Path(os.environ.get("COMPNET_PHOTOS", "missing"), "masks/tabletop/train")
pytestmark = [pytest.mark.tensorflow, pytest.mark.slow, pytest.mark.skipif(not PHOTOS.is_dir(), reason="no photos")]


def ellipses(frame):
    """One in each box, behind those that reach lower."""
    rows, columns = np.ogrid[: frame.image.shape[0], : frame.image.shape[1]]
    whole = np.array(
        [np.hypot((2 * columns - x - r) / (r - x), (2 * rows - y - b) / (b - y)) <= 1 for x, y, r, b in frame.boxes]
    )
    return whole, np.array(
        [mask & ~whole[frame.boxes[:, 3] > box[3]].any(axis=0) for mask, box in zip(whole, frame.boxes, strict=True)]
    )


def test_the_masks_beat_an_ellipse_in_each_box(tmp_path, monkeypatch):
    pytest.importorskip("keras_hub")
    monkeypatch.setattr(box_head, "_MOST_SAMPLES", 1536)
    monkeypatch.setattr(mask_head, "_EPOCHS", 6)
    document = json.loads((PHOTOS / "instances.json").read_text())
    truth, images = {str(one["id"]): one for one in document["annotations"]}, document["images"]

    def boxes_alone(name, images):
        kept = [one for one in truth.values() if one["image_id"] in {image["id"] for image in images}]
        boxes = [{key: one[key] for key in ("id", "image_id", "category_id", "bbox")} for one in kept]
        (tmp_path / name).write_text(json.dumps(document | {"images": images, "annotations": boxes}))
        return data.read_boxes(tmp_path / name, PHOTOS / "images")

    boxes = data.from_boxes(boxes_alone("train.json", images[:90:2]), image_size=(128, 128), visible_only=False)
    model = build_compnet(
        "hf://timm/resnet18.a1_in1k", class_names=boxes.class_names, input_shape=(128, 128, 3), seed=0
    )
    model.adapt(boxes.train, verbose=0)
    scores = {"whole": [], "visible": [], "share": []}
    for frame in boxes_alone("test.json", images[95:]):
        found, (whole, visible) = model.explain_boxes(frame.image, frame.boxes), ellipses(frame)
        for row, one in enumerate(map(truth.get, frame.ids)):
            shares = found.occluded_fraction[row], 1 - visible[row].sum() / whole[row].sum()
            scores["share"].append(-np.abs(np.subtract(shares, one["hidden_share"])))
            scores["whole"].append(
                [iou(x[row], rle.decode(one["amodal_segmentation"]) > 0) for x in (found.amodal_masks, whole)]
            )
            if "segmentation" in one:
                scores["visible"].append(
                    [iou(x[row], rle.decode(one["segmentation"]) > 0) for x in (found.visible_masks, visible)]
                )
    leads = {name: np.subtract(*np.mean(pairs, axis=0)) for name, pairs in scores.items()}
    assert leads["visible"] > 0.06 and leads["whole"] > 0.015 and leads["share"] > 0.01, leads
