"""`keras-compnet demo`."""

from argparse import Namespace

import keras

from keras_compnet import FeatureCache, build_compnet
from keras_compnet._core.tables import as_text
from keras_compnet._inputs.batches import Batch
from keras_compnet.evaluation import compare, pooled_baseline
from keras_compnet.evaluation.report import level_titles
from keras_compnet.synthetic.objects import CLASS_NAMES, draw_objects

from . import gallery
from .outputs import check_writable, replacing


def run(arguments: Namespace) -> str:
    check_writable("--out", arguments.out, ".png")
    seed, size, verbose = arguments.seed, arguments.image_size, 0 if arguments.quiet else "auto"
    keras.utils.set_random_seed(seed)

    print(f"[1/4] Drawing vehicles: {', '.join(CLASS_NAMES)}")
    images, labels = draw_objects(arguments.train_images, size=size, seed=seed)
    test_images, test_labels = draw_objects(arguments.test_images, size=size, seed=seed + 1)

    print("[2/4] Training a small backbone on clean drawings")
    backbone = _classifier(size)
    backbone.fit(images, labels, epochs=arguments.epochs, verbose=verbose)

    print("[3/4] Fitting a CompNet and a pooled head on that backbone")
    model = build_compnet(backbone, class_names=CLASS_NAMES, feature_layers=["stage_3"], num_kernels=128, seed=seed)
    cache = FeatureCache()
    model.compile()
    model.fit(images, labels, cache=cache, verbose=verbose)
    pooled = pooled_baseline(model, images, labels, cache=cache, seed=seed)

    print("[4/4] Hiding parts of new drawings")
    reports = compare({"CompNet": model, "Pooled head": pooled}, test_images, test_labels, seed=seed, verbose=verbose)
    with replacing(arguments.out) as partial:
        gallery.gallery(model, Batch(test_images), seed).savefig(partial, dpi=90)
    ours = reports["CompNet"]
    levels = ["clean", *ours.levels]
    rows = [[name, *(f"{100 * one.accuracy(level).value:.1f}" for level in levels)] for name, one in reports.items()]
    return (
        f"Accuracy in % on {len(test_images)} drawn vehicles (not photos), by the share hidden\n"
        f"{as_text(['', 'clean', *level_titles(ours.levels)], rows)}\n"
        f"Occlusion maps: AUROC {ours.localisation_at().auroc:.2f}, examples in {arguments.out}"
    )


def _classifier(size: int) -> keras.Model:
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
