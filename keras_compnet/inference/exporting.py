"""A network as a plain Functional model, which Keras's exporters can take."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import keras

from keras_compnet._backend import devices, fusing
from keras_compnet._core import math
from keras_compnet._core.types import AnyPath, Config, Tensor
from keras_compnet.backbones.extractor import in_float32
from keras_compnet.inference.network import Network, Outputs
from keras_compnet.layers.base import Float32Layer
from keras_compnet.saving.files import write_whole

FORMATS = {".onnx": "onnx", ".tflite": "litert"}
# This is the first ONNX opset with `Einsum`, `Round` and broadcasting `Where`.
OLDEST_OPSET = 12
NO_QUANTIZATION = (
    "Keras quantizes neither convolutions nor the compositional head, so `quantize` would change nothing. For int8 "
    "weights, export to LiteRT: `model.export('model.tflite', optimizations=[tf.lite.Optimize.DEFAULT])`."
)


class Signature(NamedTuple):
    """What an export takes and gives, beside images and probabilities."""

    occlusion_map: bool
    unknown_score: bool
    known_masks: bool
    boxes: bool
    visible_only: bool
    threshold: float | None  # of the detections, if it gives those

    def check(self, format: str) -> None:
        detects = self.threshold is not None
        if detects and (self.boxes or self.visible_only):
            raise ValueError("With `detect=True` the graph finds its own boxes. Leave out `boxes` and `visible_only`.")
        framed = "detect=True" if detects else "boxes=True" if self.boxes else ""
        if self.visible_only and not self.boxes:
            raise ValueError("`visible_only` says what kind of boxes come, so it needs `boxes=True`.")
        if framed and (self.occlusion_map or self.known_masks):
            raise ValueError(
                f"With `{framed}` there are masks for each box. Leave out `occlusion_map` and `known_masks`."
            )
        if framed and (keras.backend.backend() != "tensorflow" or format not in ("onnx", "tf_saved_model")):
            raise ValueError(
                f"`{framed}` writes ONNX or a SavedModel, from the TensorFlow backend, which opens a model of any "
                f"other. Received: format={format!r} on {keras.backend.backend()}"
            )


class Serving(Float32Layer):
    def __init__(self, network: Network, function: Callable[..., Outputs]) -> None:
        super().__init__(name="outputs")
        self.stages, self.function, self.built = network.layers, function, True

    @fusing.suspended()
    def call(self, inputs: Sequence[Tensor]) -> Outputs:
        return self.function(*inputs)


def crop_model(network: Network, signature: Signature) -> tuple[list[Tensor], Outputs]:
    # A graph cannot read a variable as a number.
    rejects = signature.unknown_score and network.head.novelty.rejection_threshold is not None

    def serve(images: Tensor, hidden: Tensor = None) -> Outputs:
        found = network.forward(images, hidden, explain=signature.occlusion_map or signature.unknown_score)
        outputs = {"probabilities": math.class_probabilities(found["logits"])}
        if signature.occlusion_map:
            outputs["occlusion"] = math.resize(found["occlusion"], network.image_shape[:2])
        if signature.unknown_score:
            outputs["unknown_score"] = found["unknown_score"]
        if rejects:
            outputs["rejected"] = found["unknown_score"] > network.head.novelty.threshold
        return outputs

    inputs = [keras.Input(network.image_shape, dtype="float32", name="images")]
    if signature.known_masks:
        inputs.append(keras.Input(network.image_shape[:2], dtype="float32", name="hidden"))
    return inputs, Serving(network, serve)(inputs)


def export_model(
    graph: Callable,
    network: Network,
    class_names: Sequence[str],
    signature: Signature,
    filepath: AnyPath,
    format: str | None,
    options: Config,
) -> None:
    """`graph(network, signature)` gives the inputs and the outputs."""
    format = format or FORMATS.get(Path(filepath).suffix.lower(), "tf_saved_model")
    signature.check(format)
    if format == "onnx" and (options.get("opset_version") or OLDEST_OPSET) < OLDEST_OPSET:
        raise ValueError(f"`opset_version` must be at least {OLDEST_OPSET}. Received: {options['opset_version']}")
    with contextlib.ExitStack() as stack:
        if format == "onnx":
            stack.enter_context(devices.exporting_onnx())
        stack.enter_context(devices.float32_policy())
        # These runtimes lack 16-bit kernels for some operations.
        if format in FORMATS.values():
            network = network.replace(extractor=in_float32(network.extractor))
        network = network.replace(is_exported=True)
        inputs, named = graph(network, signature)
        names = sorted(named, key=lambda name: name != "probabilities")
        outputs: Tensor = named["probabilities"] if len(names) == 1 else named
        outputs = [named[name] for name in names] if format == "onnx" else outputs
        model = keras.Model(inputs if len(inputs) > 1 else inputs[0], outputs, name="compnet")
        # The ONNX exporter refuses a model that was never called.
        model(model.input)

        def write(path: AnyPath) -> None:
            model.export(str(path), format, verbose=False, **options)
            if "://" not in str(path):
                _label(Path(path), format, json.dumps(list(class_names)), names)

        write_whole(write, filepath)


def _label(path: Path, format: str, class_names: str, outputs: Sequence[str]) -> None:
    """Adds the class names where each format keeps such things. ONNX has its outputs in order, and gets their names."""
    if format == "onnx":
        import onnx

        model = onnx.load(path, load_external_data=False)
        for output, name in zip(model.graph.output, outputs, strict=True):
            model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name
        model.metadata_props.add(key="class_names", value=class_names)
        onnx.save(model, path)
    elif format == "litert":
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("class_names.json", class_names)
    elif path.is_dir():
        (path / "assets.extra").mkdir(exist_ok=True)
        (path / "assets.extra" / "class_names.json").write_text(class_names)
    else:
        path.with_suffix(".class_names.json").write_text(class_names)
