"""The fine-tuned baseline: a copy of the backbone, trained on occluded images."""

from collections.abc import Iterator

import keras
import numpy as np

from keras_compnet._backend.private import resolved_seed
from keras_compnet._core import checks
from keras_compnet._core.types import DataSource, Labels, Verbosity
from keras_compnet.backbones import hub
from keras_compnet.backbones.extractor import copy_extractor, set_trainable, unwrapped
from keras_compnet.evaluation import baselines, streams
from keras_compnet.occlusion.generator import KINDS, LEVELS, Occluders, OcclusionGenerator, generator_of
from keras_compnet.structures.batches import Batch

_OCCLUDED_SHARE = 0.75


def _training_batches(
    images: Batch, generator: OcclusionGenerator, batch_size: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Endless batches in which all classes are equally likely."""
    rng, labels = np.random.default_rng(seed), images.parts["labels"]
    weights = 1 / np.bincount(labels)[labels]

    def augmented(image: np.ndarray) -> np.ndarray:
        image = image[:, :: rng.choice([-1, 1])]
        if rng.random() >= _OCCLUDED_SHARE:
            return image
        kind, level = str(rng.choice(KINDS)), str(rng.choice(list(LEVELS)))
        return generator.occlude(image, kind, level, key=[int(rng.integers(2**32))])[0]

    while True:
        rows = rng.choice(len(labels), batch_size, p=weights / weights.sum())
        yield np.stack([augmented(images.images[row]) for row in rows]).astype("float32"), labels[rows]


def fine_tuned_baseline(
    model_or_extractor: keras.Model,
    x: DataSource,
    y: Labels | None = None,
    *,
    steps: int = 300,
    learning_rate: float = 1e-3,
    occluders: Occluders | None = None,
    batch_size: int = 32,
    seed: int | None = None,
    verbose: Verbosity = "auto",
) -> keras.Model:
    """Train a copy of the whole backbone under a pooled head, on mirrored and occluded images.

    Args:
        model_or_extractor: As for `pooled_baseline`. Pass it before a CompNet's `fit` has changed its backbone.
        x, y: Training images and labels, as for `evaluate`. At most `steps * batch_size` are kept, in memory.
        steps: The number of AdamW steps, with a warm-up and cosine decay.
        learning_rate: The peak rate. The default suits a ResNet; a transformer needs far less.
        occluders: Your own textures and cut-outs. Give it others than the test uses.
        batch_size: Images in each step.
        seed: Picks the images and the occluders. By default as for `build_compnet`.
        verbose: Whether to show progress.

    Returns:
        A model from images to probabilities.

    >>> fine_tuned_baseline(model, images, labels, steps=2, verbose=0).predict(images, verbose=0).shape
    (48, 3)
    """
    steps, batch_size = checks.count("steps", steps), checks.count("batch_size", batch_size)
    peak, seed = checks.between("learning_rate", learning_rate, 0), resolved_seed(seed)
    extractor, generator = baselines.extractor_of(model_or_extractor), generator_of(occluders, seed=seed)
    x, names = baselines.training_data(model_or_extractor, x)
    source = streams.read(x, y, batch_size)
    images = streams.subset(source, steps * batch_size, seed).stretched()
    classes = baselines.class_count(model_or_extractor, images.parts["labels"])

    # An `Extractor` would keep BatchNorm statistics from following the images.
    copy = copy_extractor(unwrapped(extractor))
    pooled = keras.layers.GlobalAveragePooling2D("channels_last", dtype="float32")(copy.outputs[-1])
    start = keras.initializers.GlorotUniform(seed)
    dense = keras.layers.Dense(classes, "softmax", kernel_initializer=start, dtype="float32")
    baseline = keras.Model(copy.inputs[0], dense(pooled), name="fine_tuned_baseline")
    if not copy.trainable_weights:
        for layer in copy.layers:
            set_trainable(layer, True)
    hub.freeze_unsaveable(baseline)
    warmup = steps // 10
    rate = keras.optimizers.schedules.CosineDecay(0.0, steps - warmup, warmup_target=peak, warmup_steps=warmup)
    baseline.compile(keras.optimizers.AdamW(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    batches = _training_batches(images, generator, batch_size, seed)
    baseline.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=verbose)
    baseline.class_names = names
    return baseline
