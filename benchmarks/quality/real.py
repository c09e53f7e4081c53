"""Crops behind real occluders whose masks are known, and the scores of a map against those masks."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as rle
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from keras_compnet import CompNet, Explanation, FeatureCache, data

# An object counts as partly and as largely occluded from these hidden shares.
OCCLUDED_FROM, LARGELY_FROM = 0.2, 0.5
_EVERY_NTH_PIXEL = np.s_[:, ::4, ::4]


class MaskedCrops(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    shares: np.ndarray
    whole: np.ndarray  # the object's pixels, which are none if the file has no true masks
    hidden: np.ndarray

    def between(self, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        rows = (low <= self.shares) & (self.shares < high)
        return self.images[rows], self.labels[rows]


def read(home: Path, size: int) -> tuple[list[str], MaskedCrops]:
    """The class names of `home/instances.json`, and a crop for each whole box that is not truncated."""
    document = json.loads((home / "instances.json").read_text("utf-8"))
    files = {one["id"]: home / "images" / one["file_name"] for one in document["images"]}
    names, found = {one["id"]: one["name"] for one in document["categories"]}, []
    read_frame = functools.lru_cache(1)(data.read_image)
    for one in document["annotations"]:
        if one.get("truncated") or one.get("iscrowd"):
            continue
        frame, corner = read_frame(files[one["image_id"]]), np.array(one["bbox"][:2])
        box = np.clip(np.r_[corner, corner + one["bbox"][2:]], 0, frame.shape[1::-1] * 2)
        is_known = {"amodal_segmentation", "segmentation"} <= set(one)
        masks = [
            rle.decode(one[key]) if is_known else 0 * frame[..., 0] for key in ("amodal_segmentation", "segmentation")
        ]
        image, whole, seen = (
            np.asarray(Image.fromarray(x).resize((size, size), Image.Resampling.BILINEAR, tuple(box)))
            for x in (frame, *(255 * mask for mask in masks))
        )
        label = sorted(names.values()).index(names[one["category_id"]])
        found.append((image, label, one.get("hidden_share", 0), whole > 127, (whole > 127) & (seen <= 127)))
    return sorted(names.values()), MaskedCrops(*map(np.array, zip(*found, strict=True)))


def mask_iou(first: np.ndarray, second: np.ndarray) -> float:
    return (first & second).sum() / max((first | second).sum(), 1)


def _on_object(maps: np.ndarray, crops: MaskedCrops) -> np.ndarray:
    return maps[_EVERY_NTH_PIXEL][crops.whole[_EVERY_NTH_PIXEL]]


def map_scores(found: Explanation, crops: MaskedCrops) -> dict[str, float]:
    """On the object's own pixels, as in the paper."""
    true, marked = _on_object(crops.hidden, crops), _on_object(found.occlusion, crops)
    return {
        "AUROC": roc_auc_score(true, marked),
        "IoU": mask_iou(true, marked > 0.5),
        "Error of the hidden share": np.abs(found.occluded_fraction - crops.shares).mean(),
    }


def nearest_cell_scores(
    model: CompNet, train: tuple[np.ndarray, np.ndarray], crops: MaskedCrops, labels: np.ndarray, cache: FeatureCache
) -> dict[str, float]:
    """The baseline's map is each cell's cosine distance to the nearest training cell of the class in `labels`.

    That has no scale, so the baseline's hidden share is one guess for all crops: the median of the true ones.
    """
    known, new = (cache.features(model.extractor, images)[0] for images in (train[0], crops.images))
    cells = {label: normalize(known[train[1] == label].reshape(-1, known.shape[-1])) for label in np.unique(labels)}
    maps = []
    for grid, label in zip(new, labels, strict=True):
        distances = 1 - (normalize(grid.reshape(-1, grid.shape[-1])) @ cells[label].T).max(axis=1)
        maps.append(Image.fromarray(distances.reshape(grid.shape[:2])).resize(crops.whole.shape[1:], Image.BILINEAR))
    return {
        "AUROC": roc_auc_score(_on_object(crops.hidden, crops), _on_object(np.stack(maps), crops)),
        "Error of the hidden share": np.abs(crops.shares - np.median(crops.shares)).mean(),
    }
