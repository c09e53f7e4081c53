"""Masks from boxes alone, on real occlusion. It needs `COMPNET_PHOTOS` and the hub extra."""

import os
from pathlib import Path

import numpy as np
import pytest
from quality import masks

from keras_compnet import build_compnet, data
from keras_compnet.frames import fitting as box_head
from keras_compnet.frames import mask_fitting as mask_head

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
