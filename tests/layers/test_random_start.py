"""The layers learn by gradient alone, from their default weights."""

import keras
import numpy as np
import pytest
import reference
from conftest import JIT_MODES, values

from keras_compnet import (
    CompNetHead,
    CompositionalHead,
    CompositionalMixture,
    OccluderModel,
    OcclusionReasoning,
    VMFKernel,
)
from keras_compnet.losses import ClassLoss

LABELS = np.arange(96) % 3


def separate(features):
    densities = VMFKernel(64)(features)
    return OcclusionReasoning()([CompositionalMixture(3)(densities), OccluderModel()(densities)])


def trained(head, channels, loss, epochs=20):
    vectors = np.random.default_rng(0).normal(size=(3, 1, 1, channels)).astype("float32")
    features = keras.Input((4, 4, channels))
    model = keras.Model(features, head(features))
    model.compile("adam", loss, metrics=["accuracy"])
    return model.fit(np.tile(vectors[LABELS], (1, 4, 4, 1)), LABELS, epochs=epochs, verbose=0).history


@pytest.mark.traced
@pytest.mark.parametrize(
    ("make", "channels"),
    [
        (lambda: CompositionalHead(3), 32),
        pytest.param(lambda: CompositionalHead(3), 512, marks=pytest.mark.every_backend),
        pytest.param(lambda: CompositionalHead(3), 2048, marks=pytest.mark.slow),
        pytest.param(lambda: CompositionalHead(3, prior=0.9), 2048, marks=pytest.mark.slow),
        (lambda: CompositionalHead(3, kernels_per_class=16, occluder_choice="image"), 512),
        (lambda: separate, 512),
    ],
    ids=["32", "512", "2048", "high prior", "sparse", "separate"],
)
@pytest.mark.slow_variants
def test_the_layers_learn(make, channels):
    keras.utils.set_random_seed(0)
    history = trained(make(), channels, ClassLoss(temperature=2))
    assert history["accuracy"][-1] == 1 and history["loss"][-1] < 0.2


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize("head", [CompNetHead, CompositionalHead])
def test_either_head_learns_under_the_plain_loss(head):
    keras.utils.set_random_seed(0)
    history = trained(head(3), 512, ClassLoss())
    assert history["accuracy"][-1] == 1 and history["loss"][-1] < 0.2


@pytest.mark.every_backend
@pytest.mark.parametrize("jit", JIT_MODES)
@pytest.mark.parametrize("offset", [-3.0, 0.0, 700.0, None], ids=["negative", "mixed", "large", "probabilities"])
def test_the_class_loss_tells_scores_from_probabilities(offset, jit):
    scores = np.random.default_rng(0).normal(size=(96, 3)).astype("float32")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Activation("softmax" if offset is None else "linear")])
    model.compile(loss=ClassLoss(), jit_compile=jit)
    found = values(model.test_on_batch(scores + (offset or 0), LABELS))
    assert found == pytest.approx(reference.cross_entropy(scores.astype(float), LABELS), abs=1e-3)
