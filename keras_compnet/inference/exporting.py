"""A `CompNet` as a plain Functional model, which Keras's exporters can take."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_compnet._core import math
from keras_compnet._core.types import Shape, Tensor
from keras_compnet.inference.stages import Stages
from keras_compnet.layers.base import Float32Layer


class _Serving(Float32Layer):
    def __init__(self, stages: Stages, occlusion_map: bool) -> None:
        super().__init__(name="outputs")
        self.finder, self.extractor, self.head, refiner = stages.learnt()
        self.refiner, self.occlusion_map = refiner if occlusion_map else None, occlusion_map

    def build(self, input_shape: Shape) -> None:
        """The stages are built already."""

    def call(self, images: Tensor) -> Tensor:
        found, _ = Stages(self.finder, self.extractor, self.head, self.refiner).run(images, explain=self.occlusion_map)
        probabilities = keras.ops.softmax(found["logits"])
        return (
            (probabilities, math.resize(found["occlusion"], images.shape[1:3])) if self.occlusion_map else probabilities
        )


def serving_model(stages: Stages, occlusion_map: bool) -> keras.Model:
    images = keras.Input(stages.extractor.inputs[0].shape[1:], dtype="float32", name="images")
    outputs = _Serving(stages, occlusion_map)(images)
    if occlusion_map:
        outputs = dict(zip(("probabilities", "occlusion"), outputs, strict=True))
    model = keras.Model(images, outputs, name="compnet")
    model(keras.Input(images.shape[1:]))  # The ONNX exporter refuses a model that was never called.
    return model


def export_model(
    stages: Stages,
    class_names: Sequence[str],
    occlusion_map: bool,
    path: str,
    format: str = "tf_saved_model",
    **options: Any,
) -> None:
    serving_model(stages, occlusion_map).export(path, format, verbose=False, **options)
    if "://" not in path:
        _add_class_names(Path(path), format, json.dumps(list(class_names)))


def _add_class_names(path: Path, format: str, names: str) -> None:
    """Where each format keeps such things."""
    if format == "onnx":
        import onnx

        model = onnx.load(path, load_external_data=False)
        model.metadata_props.add(key="class_names", value=names)
        onnx.save(model, path)
    elif format == "litert":
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("class_names.json", names)
    elif path.is_dir():
        (path / "assets.extra").mkdir(exist_ok=True)
        (path / "assets.extra" / "class_names.json").write_text(names)
    else:
        path.with_suffix(".class_names.json").write_text(names)
