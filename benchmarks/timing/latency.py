"""One crop, one frame with ten boxes and whole batches, beside the same backbone with a pooled head."""

import functools
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from steps import Row

from keras_compnet import CompNet, data
from keras_compnet._inputs.image_files import crop_image
from keras_compnet.frames import fitting as box_head
from keras_compnet.frames import mask_fitting as mask_head
from keras_compnet.synthetic.frames import draw_frame, save_frames
from timing.measuring import Drawings, Setup, best_seconds, pooled

BOXES = 10
POOLED, ONNX_POOLED = "Pooled", "ONNX, pooled"


def fitted(setup: Setup) -> tuple[CompNet, CompNet]:
    """After `adapt`, and after `fit`, which adds the refiner."""
    adapted, model = setup.model(), setup.model()
    images, labels = Drawings(4 * setup.classes, setup.classes, setup.size).arrays()
    adapted.adapt(images, labels, verbose=0)
    model.set_weights(adapted.get_weights())
    model.compile()
    model.fit(images, labels, epochs=0, verbose=0)
    return adapted, model


def with_frames(model: CompNet, setup: Setup) -> CompNet:
    """It learns too little to be of use, which does not change its time."""
    copy = setup.model(class_names=["boat", "bus", *map(str, range(2, setup.classes))])
    copy.set_weights(model.get_weights())
    rng = np.random.default_rng(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(box_head, "_MAX_SAMPLES", 64),
        mock.patch.object(mask_head, "_EPOCHS", 1),
    ):
        frames = save_frames((draw_frame(rng, 3, (192, 384), 96, classes=2) for _ in range(8)), Path(folder))
        copy.learn_scenes(data.from_boxes(frames), verbose=0)
    return copy


def _in_onnx(model: keras.Model, **options: bool) -> Callable[[np.ndarray], object]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    # Or else its idle threads would take time from whatever is measured next.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory() as folder:
        model.export(f"{folder}/model.onnx", format="onnx", verbose=False, **options)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", settings)
    return lambda images: session.run(None, {session.get_inputs()[0].name: images.astype("float32")})


def _one_frame(setup: Setup, adapted: CompNet, model: CompNet) -> Iterator[Row]:
    baseline, frame = pooled(model), draw_frame(np.random.default_rng(0), BOXES, (360, 640), 96)
    crops = np.stack([data.resize_image(crop_image(frame.image, x), model.image_shape[:2]) for x in frame.boxes])
    baseline(crops[:1].astype("float32"))  # The exporter wants a model that has been called.
    calls = {POOLED: baseline.predict_on_batch}
    calls |= {"`explain` after `adapt`": adapted.explain, "`explain` after `fit`": model.explain}
    framed = {"`explain_boxes` after `adapt`": adapted, "`explain_boxes` after `fit`": model}
    # The loaders and the ONNX export need TensorFlow.
    if keras.backend.backend() == "tensorflow":
        framed["`explain_boxes` after `fit` on frames"] = with_frames(model, setup)
        if importlib.util.find_spec("onnxruntime"):
            calls |= {ONNX_POOLED: _in_onnx(baseline), "ONNX after `adapt`": _in_onnx(adapted)}
            calls["ONNX after `fit`"] = _in_onnx(model)
            calls["ONNX after `fit`, with the map"] = _in_onnx(model, occlusion_map=True)
    functions = {(name, n): functools.partial(call, crops[:n]) for name, call in calls.items() for n in (1, BOXES)}
    for name, one in framed.items():
        functions[name, BOXES] = functools.partial(one.explain_boxes, frame.image, frame.boxes)
    took = best_seconds(functions, setup.rounds, burst=3)
    for name in (name for name in [*calls, *framed] if name not in (POOLED, ONNX_POOLED)):
        base, counts = ONNX_POOLED if name.startswith("ONNX") else POOLED, {"One crop": 1, "Ten crops or boxes": BOXES}
        yield "Latency", {"": name} | {x: took[name, n] / took[base, n] for x, n in counts.items() if (name, n) in took}


def _batches(setup: Setup, adapted: CompNet, model: CompNet) -> Iterator[Row]:
    images = Drawings(32, setup.classes, setup.size).arrays()[0]
    fenced = np.where(np.arange(setup.size)[:, None] % 24 < 10, np.uint8(90), images)
    cases = {"After `adapt`": (adapted, images), "After `fit`": (model, images), "With fences": (model, fenced)}
    methods = "predict_on_batch", "explain"
    functions = {
        (name, case): functools.partial(getattr(one, name), x) for name in methods for case, (one, x) in cases.items()
    }
    took = best_seconds(functions | {POOLED: functools.partial(pooled(model).predict_on_batch, images)}, setup.rounds)
    for name in methods:
        yield "Batches", {"": f"`{name}`"} | {case: took[name, case] / took[POOLED] for case in cases}


def latency(setup: Setup) -> Iterator[Row]:
    models = fitted(setup)
    yield from _one_frame(setup, *models)
    yield from _batches(setup, *models)
