"""Reads what earlier formats kept among the model's own variables."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from keras_compnet.occlusion.pictures import OwnPictures


def box_head_weights(scenes: Mapping[str, np.ndarray], image_size: tuple[int, ...]) -> dict[str, np.ndarray]:
    """A box head's weights from the arrays `scenes.*` of formats 6 to 8, in which NaN meant "not learnt"."""
    aspects, vote = scenes["aspects"], scenes["vote"]
    classified = np.full(len(vote), np.isfinite(vote).all())
    weights = {
        "learnt": np.ones(()),
        "stale": scenes["stale"],
        "context_size": scenes.get("view", np.array(image_size)),
        "trained_on": np.isfinite(aspects),
        "shape_priors.shapes": scenes["shapes"],
        "shape_priors.aspects": np.nan_to_num(aspects),
        "shape_priors.known": np.isfinite(aspects),
        "depth_order.kernel": scenes["habits"],
        "classifier.kernel": np.nan_to_num(vote),
        "classifier.known": classified,
    }
    for level in ("fine", "coarse"):
        weights |= {f"{level}.{name}": scenes[f"{level}_{name}"] for name in ("centre", "axes")}
    for key, value in scenes.items():
        if key.startswith("reader."):
            weights["coarse_head." + key.removeprefix("reader.").replace(".", "_")] = value
    return weights


def occluder_pictures(arrays: Mapping[str, np.ndarray]) -> tuple[OwnPictures, np.ndarray | None]:
    """Some files of formats 8 to 10 hold the pixels of the user's `occluders` and `occluder_images`."""

    def pictures(kind: str) -> list[Image.Image]:
        count = sum(key.startswith(f"{kind}.") for key in arrays)
        return [Image.fromarray(arrays[f"{kind}.{number}"]) for number in range(count)]

    return OwnPictures(*map(pictures, OwnPictures._fields)), arrays.get("images")
