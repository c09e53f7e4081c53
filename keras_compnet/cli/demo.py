"""`keras-compnet demo`."""

import itertools
import tempfile
from argparse import Namespace
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_compnet import CompNet, FeatureCache, build_compnet, data, plots
from keras_compnet._core.tables import as_text
from keras_compnet.evaluation import compare, pooled_baseline
from keras_compnet.evaluation.report import level_titles
from keras_compnet.saving.outputs import Output, claiming
from keras_compnet.structures.batches import Batch
from keras_compnet.structures.geometry import shared_area
from keras_compnet.synthetic.frames import DrawnFrame, draw_frame, save_frames
from keras_compnet.synthetic.objects import CLASS_NAMES, draw_objects

from . import gallery


def run(arguments: Namespace) -> str:
    frame_path = arguments.out.with_stem(f"{arguments.out.stem}-frame")
    with claiming(arguments.out) as output, claiming(frame_path) as frame_output:
        return _demo(arguments, output, frame_path, frame_output)


def _demo(arguments: Namespace, output: Output, frame_path: Path, frame_output: Output) -> str:
    seed, size, verbose = arguments.seed, arguments.image_size, 0 if arguments.quiet else "auto"
    keras.utils.set_random_seed(seed)

    print(f"[1/5] Drawing vehicles: {', '.join(CLASS_NAMES)}")
    images, labels = draw_objects(arguments.train_images, size=size, seed=seed)
    test_images, test_labels = draw_objects(arguments.test_images, size=size, seed=seed + 1)

    print("[2/5] Training a small backbone on clean drawings")
    backbone = small_classifier(size)
    backbone.fit(images, labels, epochs=arguments.epochs, verbose=verbose)

    print("[3/5] Fitting a CompNet and a pooled head on that backbone")
    options: dict = {"feature_layers": ["stage_3"], "num_kernels": 128, "detector": True, "seed": seed}
    model = build_compnet(backbone, class_names=CLASS_NAMES, **options)
    cache = FeatureCache()
    model.compile()
    model.fit(images, labels, cache=cache, verbose=verbose)
    pooled = pooled_baseline(model, images, labels, cache=cache, seed=seed)

    print("[4/5] Hiding parts of new drawings")
    reports = compare({"CompNet": model, "Pooled head": pooled}, test_images, test_labels, seed=seed, verbose=verbose)
    with output.replacing(arguments.out) as partial:
        gallery.gallery(model, Batch(test_images), seed).savefig(partial, dpi=90)

    print("[5/5] Learning from frames with boxes and masks, and detecting the vehicles in a new one")
    with frame_output.replacing(frame_path) as partial:
        _detected_frame(model, arguments.train_images // 12, seed, verbose).savefig(partial, dpi=80)

    ours = reports["CompNet"]
    levels = ["clean", *ours.levels]
    rows = [[name, *(f"{100 * one.accuracy(level).value:.1f}" for level in levels)] for name, one in reports.items()]
    return (
        f"Accuracy in % on {len(test_images)} drawn vehicles (not photos), by the share hidden\n"
        f"{as_text(['', 'clean', *level_titles(ours.levels)], rows)}\n"
        f"Occlusion maps: AUROC {ours.localisation_at().auroc:.2f}, examples in {arguments.out} and {frame_path}"
    )


def _detected_frame(model: CompNet, frames: int, seed: int, verbose: int | str) -> Figure:
    rng, side = np.random.default_rng(seed), model.image_shape[0]
    with tempfile.TemporaryDirectory() as folder:
        training = (draw_frame(rng, 3, (2 * side, 4 * side), side) for _ in range(frames))
        labels = save_frames(training, Path(folder), masks=True)
        boxes = data.from_boxes(labels, image_size=model.image_shape[:2], class_names=model.class_names)
        model.learn_scenes(boxes, samples=40 * frames, verbose=verbose)
    # Take the first frame that has exactly two overlapping pairs, each with one partly hidden object.
    drawn = (draw_frame(rng, 4, (2 * side, 5 * side), side) for _ in itertools.count())
    frame = next(one for one in drawn if _has_two_pairs(one))
    return plots.frame(model, frame.image, model.detect(frame.image))


def _has_two_pairs(frame: DrawnFrame) -> bool:
    overlaps = np.count_nonzero(np.triu(shared_area(frame.boxes[:, None], frame.boxes), 1))
    return overlaps == 2 and ((frame.cover > 0.2) & (frame.cover < 0.55)).sum() == 2


def small_classifier(size: int) -> keras.Model:
    pixels = keras.Input((size, size, 3))
    grid = keras.layers.Rescaling(1 / 127.5, -1)(pixels)
    for stage, width in enumerate([24, 48, 96], 1):
        grid = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)(grid)
        # Training is too short for the usual momentum of 0.99 to settle.
        grid = keras.layers.BatchNormalization(momentum=0.9)(grid)
        grid = keras.layers.MaxPooling2D()(grid)
        grid = keras.layers.ReLU(name=f"stage_{stage}")(grid)
    pooled = keras.layers.GlobalAveragePooling2D()(grid)
    model = keras.Model(pixels, keras.layers.Dense(len(CLASS_NAMES), activation="softmax")(pooled))
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model
