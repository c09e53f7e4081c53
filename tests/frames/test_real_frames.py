"""Masks from boxes alone, and detection, on real occlusion. It needs `COMPNET_PHOTOS` and the hub extra."""

import os
from pathlib import Path

import numpy as np
import pytest
from quality import masks

from keras_compnet import build_compnet, data
from keras_compnet.frames import fitting as box_head
from keras_compnet.frames import mask_fitting as mask_head
from keras_compnet.structures import geometry

PHOTOS = Path(os.environ.get("COMPNET_PHOTOS", "missing"), "masks/tabletop")
pytestmark = [pytest.mark.tensorflow, pytest.mark.slow, pytest.mark.skipif(not PHOTOS.is_dir(), reason="no photos")]


def test_the_masks_beat_an_ellipse_in_each_box(tmp_path, monkeypatch):
    pytest.importorskip("keras_hub")
    monkeypatch.setattr(box_head, "_MAX_SAMPLES", 1536)
    monkeypatch.setattr(mask_head, "_EPOCHS", 6)
    (frames, _), test = (
        masks.as_given(PHOTOS / x, masks.WHOLE_BOXES, tmp_path / f"{x}.json") for x in ("train", "test")
    )
    boxes = data.from_boxes(frames[:90:2], image_size=(128, 128), visible_only=False)
    model = build_compnet(
        "hf://timm/resnet18.a1_in1k", class_names=boxes.class_names, input_shape=(128, 128, 3), seed=0
    )
    model.adapt(boxes.train, verbose=0)
    # All 80 frames: on 20, the hidden share's lead has a standard error of 0.006.
    leads = {name: np.subtract(*pair) for name, pair in masks.scores(model, *test, masks.WHOLE_BOXES).items()}
    assert leads["IoU, visible"] > 0.06 and leads["IoU, whole"] > 0.015, leads
    assert leads["Error of the hidden share"] < -0.01, leads


def test_the_detector_finds_hidden_objects_and_those_of_unusual_sizes(tmp_path):
    pytest.importorskip("keras_hub")
    home = PHOTOS.with_name("kitchen")
    frames = masks.as_given(home / "train", masks.Given("", False, True), tmp_path / "train.json")[0]
    boxes = data.from_boxes(
        frames[::2], class_names=["colander", "cup", "pitcher"], image_size=(128, 128), visible_only=False
    )
    options = {"class_names": boxes.class_names, "input_shape": (128, 128, 3), "detector": True, "seed": 0}
    model = build_compnet("hf://timm/resnet18.a1_in1k", **options)
    model.adapt(boxes.train, verbose=0)

    def finds(frame, window, scale):
        image = geometry.crop(frame.image, window, np.rint(scale * geometry.sides(window)[::-1]).astype(int))
        found, box = model.detect(image, 0.3), scale * (frame.boxes[0] - np.tile(window[:2], 2))
        return (geometry.iou(found.boxes, box) > 0.5)[found.labels == model.class_names.index(frame.labels[0])].any()

    hidden, clean = (
        [x for x in one if x.labels[0] in model.class_names] for one in (data.read_boxes(home / "valid"), frames[1::8])
    )
    assert np.mean([finds(x, geometry.bounds(x.image), 1) for x in hidden]) > 0.7
    assert np.mean([finds(x, geometry.bounds(x.image), 26 / geometry.size(x.boxes[0])) for x in clean]) > 0.5
    assert np.mean([finds(x, geometry.grown(x.boxes[0], 0.04), 2) for x in clean]) > 0.7
