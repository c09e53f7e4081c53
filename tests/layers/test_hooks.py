"""Regularizers and constraints, given to the builder or to a head."""

import keras
import numpy as np
import pytest
from conftest import like, make_backbone, make_model, parameters, values
from keras import ops

from keras_compnet import CompNetHead, CompositionalHead
from keras_compnet.regularizers import VMFRegularizer


@keras.saving.register_keras_serializable(package="tests")
class Corner(keras.regularizers.Regularizer):
    """Tells whether it gets `(B, H, W)`."""

    def __call__(self, closest):
        return ops.mean(closest[:, 0, 0])

    def get_config(self):
        return {}


HOOKS = {
    "kernel_regularizer": keras.regularizers.L1(0.01),
    "coefficient_regularizer": keras.regularizers.L2(1e-5),
    "similarity_regularizer": VMFRegularizer(2.0),
    "kernel_constraint": "non_neg",
    "coefficient_constraint": keras.constraints.MaxNorm(8, axis=-1),
}


@pytest.mark.every_backend
@pytest.mark.traced
@pytest.mark.slow
def test_regularizers_are_logged_by_themselves_and_saved(adapted_model, drawn, tmp_path):
    model, plain = like(adapted_model, **HOOKS), like(adapted_model)
    model.compile(), plain.compile()
    model.explain(drawn[0][:2])
    model.save(tmp_path / "model.keras")
    wanted = plain.evaluate(*drawn, verbose=0, return_dict=True)
    assert wanted["regularization_loss"] == 0
    penalty = wanted["vmf_loss"] * 2 / 3
    for directions, _, alpha, _ in map(parameters, model.heads):
        penalty += 0.01 * np.abs(directions).sum() + 1e-5 * np.square(32 * alpha).sum()
    wanted |= {"regularization_loss": penalty, "loss": wanted["loss"] + penalty}
    for one in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert one.evaluate(*drawn, verbose=0, return_dict=True) == pytest.approx(wanted, abs=2e-4)


@pytest.mark.parametrize("cache", [None, True])
@pytest.mark.slow_variants
def test_training_lowers_a_regularizer(adapted_model, drawn, cache):
    found = []
    for model in (like(adapted_model), like(adapted_model, kernel_regularizer=keras.regularizers.L1(1.0))):
        model.compile()
        history = model.fit(*drawn, epochs=3, cache=cache, verbose=0).history
        found.append(np.abs(parameters(model.heads[0])[0]).sum())
    assert history["regularization_loss"][-1] < history["regularization_loss"][0] and found[1] < found[0] - 0.05


def test_a_plain_function_is_a_regularizer_too(adapted_model, drawn):
    model = like(adapted_model, kernel_regularizer=lambda directions: ops.sum(ops.square(directions)))
    model.compile()
    assert model.test_on_batch(*drawn, return_dict=True)["regularization_loss"] == pytest.approx(2 * 32)


def test_hooks_outlast_a_change_of_classes_and_a_file(adapted_model, drawn, tmp_path):
    like(adapted_model, **HOOKS).remove_classes("c").save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert parameters(model.heads[1])[0].min() < 0
    model.compile()
    assert model.train_on_batch(drawn[0][:2], drawn[1][:2], return_dict=True)["regularization_loss"] > 1
    assert all(parameters(head)[0].min() >= 0 for head in model.heads)
    assert model.heads[1].mixtures.coefficient_constraint.max_value == 8


@pytest.mark.slow
def test_a_backbones_regularizer_is_no_part_of_the_class_loss(drawn):
    backbone = make_backbone()
    top = keras.layers.Conv2D(8, 1, name="top", kernel_regularizer=keras.regularizers.L2(1.0))(backbone.output)
    model = make_model(backbone=keras.Model(backbone.input, top), feature_layers="top", trainable_backbone=True)
    model.adapt(*drawn, verbose=0)
    model.compile()
    logs = model.evaluate(*drawn, verbose=0, return_dict=True)
    assert logs["class_loss"] == pytest.approx(
        -np.log(model.predict_on_batch(drawn[0])[range(48), drawn[1]]).mean(), abs=1e-4
    )
    assert logs["regularization_loss"] == pytest.approx(
        np.square(values(model.extractor.get_layer("top").kernel)).sum()
    )


def test_fine_tuning_counts_the_similarity_regularizer_once(adapted_model, drawn):
    model = like(adapted_model, trainable_backbone=True, similarity_regularizer=VMFRegularizer(3.0))
    model.compile()
    logs = model.train_on_batch(*drawn, return_dict=True)
    assert logs["regularization_loss"] == pytest.approx(logs["vmf_loss"], rel=1e-4)


@pytest.mark.parametrize("kind", [CompNetHead, CompositionalHead])
def test_a_head_takes_and_saves_them(kind, tmp_path):
    hooks = HOOKS | {"similarity_regularizer": Corner()}
    keras.Sequential([keras.Input((2, 3, 8)), kind(3, num_kernels=4, **hooks)]).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    features = np.random.default_rng(0).normal(size=(5, 2, 3, 8)).astype("float32")
    model(features)
    part = model.layers[0] if kind is CompositionalHead else model.layers[0].parts[0]
    directions, _, alpha, _ = parameters(part)
    corner = features[:, 0, 0] / np.linalg.norm(features[:, 0, 0], axis=-1, keepdims=True)
    wanted = [
        *[0.0] * (kind is CompNetHead),  # the decay of a discriminant that has not been trained
        (corner @ directions).max(axis=1).mean(),
        0.01 * np.abs(directions).sum(),
        1e-5 * np.square(4 * alpha).sum(),
    ]
    np.testing.assert_allclose(list(map(values, model.losses)), wanted, rtol=1e-4)
    assert directions.min() >= 0
