"""What a file holds among the model's own variables, each group under a prefix."""

from collections.abc import Mapping

import keras
import numpy as np

from keras_compnet._backend.optimizer_state import restore_by_name, state_names
from keras_compnet.detection.detector import DetectionNetwork
from keras_compnet.frames.box_head import BoxHead
from keras_compnet.layers.base import Store
from keras_compnet.legacy.files import box_head_weights
from keras_compnet.saving.migrations import current_format, untrained_without_names
from keras_compnet.training.own_occluders import OwnOccluders


def save(store: Store, model: keras.Model, box_head: BoxHead, occluders: OwnOccluders) -> None:
    groups = {
        "box_head": box_head.arrays(used_only=True),
        "occluders": occluders.arrays(),
        "optimizer": state_names(model),
    }
    store["format_version"] = np.array(current_format())
    for group, arrays in groups.items():
        for name, value in arrays.items():
            store[f"{group}.{name}"] = value


def load(saved: dict[str, np.ndarray], model: keras.Model, network: DetectionNetwork) -> Mapping[str, np.ndarray]:
    """It takes its groups out of `saved`, and returns that of the user's occluders."""
    earlier = list(getattr(model.extractor, "layers_before_format_13", ()))
    if saved.pop("format_version", None) is None and earlier:
        raise ValueError(
            "These weights are from a version that read other layers of this backbone by default. Build the model "
            f"with `feature_layers={earlier}`, or with those that you named then."
        )
    box_head, scenes, occluders, names = (
        {key.removeprefix(prefix): saved.pop(key) for key in list(saved) if key.startswith(prefix)}
        for prefix in ("box_head.", "scenes.", "occluders.", "optimizer.")
    )
    if network.box_head.ready:
        network.box_head.copy_from(BoxHead(network.head.num_classes, network.head.shapes))
    if box_head or scenes:
        network.box_head.assign(box_head or box_head_weights(scenes, network.image_shape[:2]))
    restore_by_name(model, names, untrained_without_names())
    return occluders
