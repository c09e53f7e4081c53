"""Runs an exported file in its own runtime."""

import zipfile

import pytest


def saved_model(path, images, **more):
    loaded = pytest.importorskip("tensorflow").saved_model.load(str(path))
    return loaded.serve([images, *more.values()] if more else images)


def onnx(path, images, **more):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    outputs = session.run(None, {"images": images, **more})
    return dict(zip([output.name for output in session.get_outputs()], outputs, strict=True))


def litert(path, images, **more):
    runner = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path)).get_signature_runner()
    return runner(images=images, **more)


def class_names(path, form):
    if form == "onnx":
        return (
            pytest.importorskip("onnxruntime").InferenceSession(path).get_modelmeta().custom_metadata_map["class_names"]
        )
    return (zipfile.Path(path) if form == "litert" else path / "assets.extra").joinpath("class_names.json").read_text()


FORMATS = {
    "tf_saved_model": ("model", saved_model, "tensorflow"),
    "onnx": ("model.onnx", onnx, "tf2onnx"),
    "litert": ("model.tflite", litert, "ai_edge_litert"),
}
