"""Saves tiny models, with their answers, in the format of the `keras_compnet` that Python imports.

    python tests/golden/make.py tests/golden/format_N [NAME ...]

Run it once, when a format is introduced. It refuses to replace a file: old files are the point.
`format_1` came from a checkout of commit c6e2699, given as PYTHONPATH.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_compnet as kc
from keras_compnet.initialization import adapt_layers
from keras_compnet.losses import ClassLoss
from keras_compnet.regularizers import VMFRegularizer, WeightDecay
from keras_compnet.synthetic.objects import draw_objects

IMAGES, LABELS = draw_objects(96, size=32, num_classes=4)
KNOWN = IMAGES[LABELS < 3], LABELS[LABELS < 3]


def backbone(size=32):
    layers = [
        keras.layers.Conv2D(8, 5, 4, "same", activation="relu", name="fine"),
        keras.layers.Conv2D(12, 3, 2, "same", name="mixing"),
        keras.layers.BatchNormalization(name="coarse"),
    ]
    pooling = [keras.layers.AveragePooling2D(8)] * (size > 64)
    return keras.Sequential([keras.Input((size, size, 3)), *pooling, *layers])


def unfitted(size=32, class_names=("boat", "bus", "vélo"), **options):
    options = {"feature_layers": ["fine", "coarse"], "num_kernels": 16} | options
    return kc.build_compnet(backbone(size), class_names=class_names, preprocessing="tf", **options)


def fitted(optimizer=None, **options):
    model = unfitted(**options)
    model.compile(optimizer)
    model.fit(*KNOWN, verbose=0)
    return model


def with_pixel_maps():
    model = unfitted(64)
    model.compile()
    model.fit(*draw_objects(72, size=64, num_classes=3), verbose=0)
    return model


def with_scenes(size=32):
    from keras_compnet import data
    from keras_compnet.synthetic.frames import draw_frame, save_frames

    model, rng = unfitted(size, ["boat", "bus", "car"]), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = save_frames((draw_frame(rng, 2, (48, 96), 32, classes=3) for _ in range(60)), Path(folder))
        model.adapt(data.from_boxes(path, image_size=(size, size)).train, verbose=0)
    return model


def with_detector(trained=True):
    from keras_compnet import data
    from keras_compnet.synthetic.frames import draw_frame, save_frames

    sizes = {"early": (12, 5), "fine": (24, 3), "coarse": (32, 3)}
    layers = [keras.layers.Conv2D(*size, 2, "same", activation="relu", name=name) for name, size in sizes.items()]
    options = {"feature_layers": ["fine", "coarse"], "num_kernels": 16, "preprocessing": "tf", "detector": True}
    network = keras.Sequential([keras.Input((32, 32, 3)), *layers])
    model, rng = kc.build_compnet(network, class_names=["boat", "bus", "car"], **options), np.random.default_rng(0)
    if trained:
        with tempfile.TemporaryDirectory() as folder:
            frames = (draw_frame(rng, 2, (96, 160), 48, classes=3) for _ in range(100))
            model.adapt(data.from_boxes(save_frames(frames, Path(folder), True), image_size=(32, 32)).train, verbose=0)
    return model


def multi():
    """Separate heads, with regularizers, a constraint and the user's occluders."""
    hooks = {"kernel_regularizer": keras.regularizers.L1(0.01), "coefficient_constraint": "non_neg"}
    model = unfitted(recipe="paper", similarity_regularizer=VMFRegularizer(0.5), **hooks)
    model.adapt(*KNOWN, occluders=list(IMAGES[:2, :8]), occluder_images=IMAGES[2:4], verbose=0)
    model.compile()
    model.fit(*KNOWN, verbose=0)
    return model


def with_own_layers():
    return fitted(kernel_layer=kc.VMFKernel(16), occluder_layer=kc.OccluderModel(2, trainable=True))


def grown():
    model = fitted().add_classes(IMAGES[LABELS == 3], ["locomotive"] * 24, verbose=0)
    model.calibrate_rejection(IMAGES, false_rejection_rate=0.7)
    return model


def stacked():
    pixels, network = keras.Input((32, 32, 3)), keras.Sequential([keras.layers.Rescaling(1 / 127.5, -1), backbone()])
    features = WeightDecay(network)(pixels)
    kernels = kc.VMFKernel(16, trainable_concentration=True, similarity_regularizer=VMFRegularizer())
    separate = [kernels, kc.CompositionalMixture(3, 2, kernels_per_class=6), kc.OccluderModel(2)]
    fused = kc.CompositionalHead(3, 16, 2, prior=0.3)
    densities = kernels(features)
    scores = kc.OcclusionReasoning()([layer(densities) for layer in separate[1:]])
    model = keras.Model(pixels, keras.layers.Average()([scores, fused(features)]))
    for layers in (separate, fused):
        adapt_layers(layers, *KNOWN, backbone=network, verbose=0)
    model.compile("adam", ClassLoss(temperature=2))
    model.fit(*KNOWN, verbose=0)
    return model


def head():
    network = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Rescaling(1 / 127.5, -1), backbone()])
    model = keras.Sequential([network, kc.CompNetHead(3, num_kernels=16, whitened_channels=8)])
    adapt_layers(model, *KNOWN, backbone=network, verbose=0)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*KNOWN, verbose=0)
    return model


MODELS = {
    "default.keras": fitted,
    "paper.keras": lambda: fitted(recipe="paper", feature_layers="coarse"),
    "keep_aspect.keras": lambda: fitted(keep_aspect=True),
    "sparse.keras": lambda: fitted(kernels_per_class=6),
    "trainable.keras": lambda: fitted(keras.optimizers.Adam(3e-3), trainable_backbone=True),
    "grown.keras": grown,
    "stacked.keras": stacked,
    "head.keras": head,  # from format 2
    "pixel_maps.keras": with_pixel_maps,  # from format 4
    "scenes.keras": with_scenes,  # from format 6
    "large_scenes.keras": lambda: with_scenes(224),  # from format 7, with a smaller input for the mask head
    "multi.keras": multi,  # from format 8
    "own_layers.keras": with_own_layers,  # from format 12
    "detector.keras": with_detector,  # from format 14
    "default.weights.h5": fitted,
}


def questions(size=32):
    """Half of the images are partly white, and the last is nearly all noise. Of large ones, the second has a fence."""
    images, labels = draw_objects(6, size=size, num_classes=3, seed=1)
    if size > 32:
        images[1, :, np.arange(size) % 10 < 4] = 200, 40, 180
    images[::2, :14] = 255
    images[-1, 3:] = np.random.default_rng(0).integers(0, 256, (size - 3, size, 3))
    return {"images": images, "labels": labels}


def answers(model, images, labels):
    """What a model says and, if it is compiled, what it says after one more step, which shows the optimizer's state."""
    x = images.astype("float32")
    if isinstance(model, kc.CompNet) and model.settings.keep_aspect:
        x = {"images": images, "sizes": np.resize([(32, 20), (17, 32), (32, 32)], (len(images), 2))}
    # A large model's maps would make a large file, so it only gets boxes.
    found = {} if getattr(model, "image_shape", (0,))[0] > 64 else {"predict": model.predict(x, verbose=0)}
    if found and isinstance(model, kc.CompNet):
        found |= {"class_names": model.class_names, **vars(model.explain(x))}
    if isinstance(model, kc.CompNet) and model.box_head.ready:
        boxes = [[2, 2, 30, 30], [20, 4, 62, 28], [66, 1, 85, 31], [170, 0, 200, 32]]
        for mode in (False, True):
            framed = vars(model.explain_boxes(np.hstack(images), boxes, visible_only=mode))
            found |= {f"{name}_{mode}": np.asarray(value) for name, value in framed.items() if value is not None}
    if isinstance(model, kc.CompNet) and model.has_detector:
        detected = model.detect(np.hstack(images[1:4:2]).repeat(2, axis=0).repeat(2, axis=1), 0.2)
        found |= {f"detected_{name}": getattr(detected, name) for name in ("boxes", "labels", "scores")}
    if model.compiled:
        found["loss"] = model.train_on_batch(x, labels, return_dict=True)["loss"]
        found["predict_after_a_step"] = model.predict(x, verbose=0)
    return found


def main(folder, *names):
    Path(folder).mkdir(exist_ok=True)
    for name in names or MODELS:
        keras.utils.set_random_seed(0)
        path, model, asked = Path(folder, name), MODELS[name](), questions(64 if name == "pixel_maps.keras" else 32)
        path.touch(exist_ok=False)
        (model.save if name.endswith(".keras") else model.save_weights)(path)
        np.savez_compressed(f"{path}.npz", x=asked["images"], y=asked["labels"], **answers(model, **asked))


if __name__ == "__main__":
    main(*sys.argv[1:])
