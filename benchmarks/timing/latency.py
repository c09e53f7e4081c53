"""Times one crop, and one frame with ten boxes, beside the same backbone with a pooled head."""

import argparse
import functools
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from measuring import add_model_options, best_seconds, compnet, pooled, print_machine, print_table

from keras_compnet import CompNet, data
from keras_compnet._inputs.image_files import crop_image
from keras_compnet.synthetic.frames import draw_frame, save_frames
from keras_compnet.synthetic.objects import draw_objects
from keras_compnet.training import box_head, mask_head

BOXES = 10


def fitted(options: Namespace) -> tuple[CompNet, CompNet]:
    """After `adapt`, and after `fit`, which adds the fence finder and the refiner."""
    adapted, model = compnet(options), compnet(options)
    images = np.stack([data.resize_image(x, model.image_shape[:2]) for x in draw_objects(4 * options.classes)[0]])
    labels = np.arange(len(images)) % options.classes
    adapted.adapt(images, labels, verbose=0)
    model.set_weights(adapted.get_weights())
    model.compile()
    model.fit(images, labels, epochs=0, verbose=0)
    return adapted, model


def with_frames(model: CompNet, options: Namespace) -> CompNet:
    """It learns too little to be of use, which does not change its time. `from_boxes` needs TensorFlow."""
    names = ["boat", "bus", *map(str, range(2, options.classes))]
    copy, rng = compnet(options, class_names=names), np.random.default_rng(1)
    copy.set_weights(model.get_weights())
    box_head._MOST_SAMPLES, mask_head._EPOCHS = 64, 1
    with tempfile.TemporaryDirectory() as folder:
        frames = save_frames((draw_frame(rng, 3, (192, 384), 96, classes=2) for _ in range(8)), Path(folder))
        copy.learn_scenes(data.from_boxes(frames), verbose=0)
    return copy


def in_onnx(model: keras.Model, **options: bool) -> Callable[[np.ndarray], object]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    # Or else its idle threads would take time from whatever is measured next.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory() as folder:
        model.export(f"{folder}/model.onnx", format="onnx", verbose=False, **options)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", settings)
    return lambda images: session.run(None, {session.get_inputs()[0].name: images.astype("float32")})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--no-onnx", dest="onnx", action="store_false")
    parser.add_argument("--no-scenes", dest="scenes", action="store_false", help="for use without TensorFlow")
    options = parser.parse_args(argv)
    adapted, model = fitted(options)
    baseline, frame = pooled(model), draw_frame(np.random.default_rng(0), BOXES, (360, 640), 96)
    crops = np.stack([data.resize_image(crop_image(frame.image, x), model.image_shape[:2]) for x in frame.boxes])
    baseline(crops[:1].astype("float32"))  # The exporter wants a model that has been called.

    groups = {"Pooled": baseline.predict_on_batch}, {}
    groups[0].update({"`explain` after `adapt`": adapted.explain, "`explain` after `fit`": model.explain})
    if options.onnx:
        groups[1].update({"ONNX, pooled": in_onnx(baseline), "ONNX after `adapt`": in_onnx(adapted)})
        groups[1].update(
            {"ONNX after `fit`": in_onnx(model), "ONNX after `fit`, with the map": in_onnx(model, occlusion_map=True)}
        )
    framed = {"`explain_boxes` after `adapt`": adapted, "`explain_boxes` after `fit`": model}
    if options.scenes:
        framed["`explain_boxes` after `fit` on frames"] = with_frames(model, options)

    functions = {
        (name, count): functools.partial(function, crops[:count])
        for group in groups
        for name, function in group.items()
        for count in (1, BOXES)
    }
    functions |= {
        (name, BOXES): functools.partial(x.explain_boxes, frame.image, frame.boxes) for name, x in framed.items()
    }
    took = best_seconds(functions, options.rounds, burst=3)

    def row(name: str) -> list:
        base = "ONNX, pooled" if name.startswith("ONNX") else "Pooled"
        return [name, *(took[name, n] / took[base, n] if (name, n) in took else "" for n in (1, BOXES))]

    print_machine()
    names = [name for name in dict.fromkeys(name for name, _ in took) if "ooled" not in name]
    print_table(["Time / pooled head's, in the same runtime", "One crop", "Ten crops or boxes"], map(row, names))


if __name__ == "__main__":
    main()
