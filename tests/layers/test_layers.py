import keras
import numpy as np
import pytest
import reference
from conftest import JIT_MODES, parameters, values

from keras_compnet import CompositionalHead, CompositionalMixture, OccluderModel, OcclusionReasoning, VMFKernel
from keras_compnet.losses import ClassLoss, MixtureLoss
from keras_compnet.regularizers import VMFRegularizer, WeightDecay

SHAPE = (3, 5, 12)  # not square
FEATURES = np.random.default_rng(0).normal(size=(6, *SHAPE)).astype("float32")
LABELS = np.arange(6) % 4


def model_of(head, shape=SHAPE, jit=False):
    """With coefficients far from uniform, so that object and occluder each win somewhere."""
    features = keras.Input(shape)
    model = keras.Model(features, head(features))
    rng = np.random.default_rng(1)
    for layer in (head.mixtures, head.occluders):
        *leading, kernels = layer.scaled_coefficients.shape
        layer.set_coefficients(0.99 * rng.dirichlet(np.full(kernels, 0.4), leading) + 0.01 / kernels)
    model.compile(jit_compile=jit)
    return model


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize("jit", JIT_MODES)
@pytest.mark.parametrize("choice", ["position", "image"])
@pytest.mark.parametrize("trainable", [False, True])
def test_head_matches_the_equations(choice, trainable, jit):
    head = CompositionalHead(
        4, 9, 2, 3, prior=0.4, occluder_choice=choice, trainable_concentration=trainable, return_maps=True
    )
    model = model_of(head, jit=jit)
    if trainable:
        head.kernels.log_concentration.assign(np.log(np.linspace(5, 40, 9)))
    objects, occluders, _ = reference.likelihoods(FEATURES, *parameters(head))
    expected = reference.reason(objects, occluders, 0.4, choice)
    assert 0.1 < (expected["occlusion"] > 0.5).mean() < 0.9
    found = model.predict_on_batch(FEATURES)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("choice", ["position", "image"])
def test_importance_and_known_masks_match_the_equations(choice):
    rng = np.random.default_rng(2)
    objects, occluders = rng.normal(size=(6, 3, 5, 4, 2)), rng.normal(size=(6, 3, 5, 3)) - 1
    importance, hidden = rng.random((6, 3, 5)), (rng.random((6, 3, 5)) < 0.3).astype(float)
    layer = OcclusionReasoning(occluder_choice=choice, return_maps=True)
    found = layer([objects, occluders], importance=importance, hidden=hidden)
    for name, value in reference.reason(objects, occluders, 0.6, choice, importance, hidden).items():
        np.testing.assert_allclose(values(found[name]), value, atol=1e-5, err_msg=name)


def test_separate_layers_equal_the_head():
    head = CompositionalHead(4, 9, 2, 3)
    expected = model_of(head).predict_on_batch(FEATURES)
    densities = head.kernels(FEATURES)
    objects, occluders = head.mixtures(densities), head.occluders(densities)
    wanted = reference.likelihoods(FEATURES, *parameters(head))
    np.testing.assert_allclose(values(objects), wanted[0], atol=1e-4)
    np.testing.assert_allclose(values(occluders), wanted[1], atol=1e-4)
    np.testing.assert_allclose(values(OcclusionReasoning()([objects, occluders])), expected, atol=1e-4)


def test_sparse_coefficients_equal_the_dense_ones_that_they_stand_for():
    head = CompositionalHead(4, 9, 2, kernels_per_class=3)
    model = model_of(head)
    support = np.array([np.random.default_rng(label).permutation(9)[:3] for label in range(4)])
    head.mixtures.support.assign(support)
    directions, concentration, sparse, beta = parameters(head)
    dense = 0.9 * np.einsum("hwcms,csk->hwcmk", sparse, np.eye(9)[support]) + 0.1 / 9
    objects, occluders, _ = reference.likelihoods(FEATURES, directions, concentration, dense, beta)
    expected = reference.reason(objects, occluders, 0.6, "position")["scores"]
    np.testing.assert_allclose(model.predict_on_batch(FEATURES), expected, atol=1e-4)


def test_scores_ignore_feature_length_and_the_rest_of_the_batch():
    model = model_of(CompositionalHead(4, 9, 2))
    expected = model.predict_on_batch(FEATURES)
    lengths = np.random.default_rng(3).uniform(0.01, 100, (*FEATURES.shape[:3], 1)).astype("float32")
    np.testing.assert_allclose(model.predict(FEATURES * lengths, batch_size=1, verbose=0), expected, atol=1e-4)


@pytest.mark.every_backend
def test_gradients_match_finite_differences_of_the_equations():
    head = CompositionalHead(4, 9, 2, concentration=8, trainable_concentration=True)
    model = model_of(head)
    model.compile(keras.optimizers.SGD(1.0), ClassLoss(temperature=2))
    directions, concentration, alpha, beta = parameters(head)

    def loss(log_concentration):
        objects, occluders, _ = reference.likelihoods(FEATURES, directions, np.exp(log_concentration), alpha, beta)
        return reference.cross_entropy(2 * reference.reason(objects, occluders, 0.6, "position")["scores"], LABELS)

    start = np.log(concentration)
    expected = [(loss(start + step) - loss(start - step)) / 2e-6 for step in 1e-6 * np.eye(9)]
    model.train_on_batch(FEATURES, LABELS)
    np.testing.assert_allclose(start - values(head.kernels.log_concentration), expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("jit", JIT_MODES)
def test_training_stays_finite_and_constrained_at_the_extremes(jit):
    features = np.random.default_rng(0).random((6, 2, 3, 2048), "float32")
    features[0], features[1, 0] = 0, 0
    head = CompositionalHead(
        4, 8, 2, concentration=500, trainable_concentration=True, similarity_regularizer=VMFRegularizer()
    )
    below = keras.layers.Dense(2048, use_bias=False, kernel_initializer="identity")
    model = keras.Sequential([keras.Input((2, 3, 2048)), below, head])
    model.compile(keras.optimizers.Adam(0.5), ClassLoss(temperature=2), jit_compile=jit)
    before = [values(weight) for weight in model.trainable_weights]
    for _ in range(3):
        assert np.isfinite(model.train_on_batch(features, LABELS))
        directions, _, alpha, _ = parameters(head)
        np.testing.assert_allclose(np.linalg.norm(directions, axis=0), 1, rtol=1e-5)
        np.testing.assert_allclose(alpha.sum(axis=-1), 1, rtol=1e-5)
        assert alpha.min() > 0
    assert len(before) == 4
    for old, weight in zip(before, model.trainable_weights, strict=True):
        assert np.isfinite(values(weight)).all() and not np.allclose(old, values(weight)), weight.path


@pytest.mark.slow
@pytest.mark.parametrize("jit", JIT_MODES)
def test_all_four_terms_work_in_a_hand_stacked_model(jit):
    features = keras.Input(SHAPE)
    backbone = keras.Sequential([features, keras.layers.Dense(10)])
    head = CompositionalHead(4, 9, 2, prior=0.3, return_maps=True, similarity_regularizer=VMFRegularizer(3))
    outputs = head(WeightDecay(backbone, 0.01)(features))
    model = keras.Model(features, [outputs["scores"], outputs["visible_likelihood"]])
    model.compile("sgd", [ClassLoss(temperature=2), MixtureLoss()], loss_weights=[1, 0.5], jit_compile=jit)
    kernel, bias = backbone.get_weights()
    objects, occluders, closest = reference.likelihoods(FEATURES @ kernel + bias, *parameters(head))
    found = reference.reason(objects, occluders, 0.3, "position")
    expected = (
        reference.cross_entropy(2 * found["scores"], LABELS)
        + 0.01 * np.square(kernel).sum()
        + 3 * np.mean(1 - closest)
        - 0.5 * found["visible_likelihood"][np.arange(6), LABELS].mean()
    )
    assert model.evaluate(FEATURES, [LABELS, LABELS], verbose=0)[0] == pytest.approx(expected, abs=1e-3)


def test_a_subclassed_model_trains():
    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.kernels, self.mixtures = VMFKernel(9, concentration=5), CompositionalMixture(4, 2)
            self.occluders, self.reasoning = OccluderModel(2), OcclusionReasoning(prior=0.2)

        def call(self, inputs):
            densities = self.kernels(inputs)
            return self.reasoning([self.mixtures(densities), self.occluders(densities)])

    model = Classifier()
    model.compile(keras.optimizers.Adam(0.05), ClassLoss(temperature=10))
    losses = model.fit(FEATURES, LABELS, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: VMFKernel(5, concentration=7, kernel_regularizer="l2", kernel_constraint="non_neg"),
        lambda: CompositionalMixture(3, 2, kernels_per_class=4, coefficient_regularizer="l1"),
        lambda: OccluderModel(2, coefficient_initializer="ones", coefficient_regularizer="l2", trainable=True),
        lambda: CompositionalHead(3, 5, 2, 2, prior=0.3, occluder_choice="image", kernel_regularizer="l2"),
    ],
)
def test_config_round_trip(make):
    layer = make()
    expected = values(layer(FEATURES))
    twin = type(layer).from_config(layer.get_config())
    twin.build(FEATURES.shape)
    twin.set_weights(layer.get_weights())
    assert twin.get_config() == layer.get_config()
    assert len(twin.losses) == 1
    np.testing.assert_array_equal(values(twin(FEATURES)), expected)
    assert twin(keras.Input(SHAPE)).shape[1:] == expected.shape[1:]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: VMFKernel(0), "num_kernels=0"),
        (lambda: VMFKernel(4, concentration=float("nan")), "concentration=nan"),
        (lambda: OcclusionReasoning(prior=1), "prior=1"),
        (lambda: OcclusionReasoning(occluder_choice="imag"), "Did you mean 'image'"),
        (lambda: CompositionalHead(3)(keras.Input((12,))), "batch, height, width, channels"),
        (lambda: CompositionalHead(3)(keras.Input((None, None, 12))), "known"),
        (lambda: CompositionalHead(1000)(keras.Input((14, 14, 8))), r"1\.5 GiB.*kernels_per_class"),
    ],
)
def test_bad_arguments_are_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
