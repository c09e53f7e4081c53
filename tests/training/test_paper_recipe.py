import keras
import numpy as np
import pytest
import reference
from conftest import make_model, parameters, values
from scipy import special

from keras_compnet import CompositionalMixture
from keras_compnet.synthetic.objects import draw_objects
from keras_compnet.training.optimizers import default_optimizer


@pytest.mark.every_backend
def test_multi_adds_the_scores_of_two_heads_of_their_own(drawn):
    model, images = make_model(recipe="paper", temperature=0.2), drawn[0][:6].copy()
    images[:, :14] = 255
    model.adapt(*drawn, verbose=0)
    features = model.extractor.predict_on_batch(images.astype("float32"))
    likelihoods = [
        reference.likelihoods(x, *parameters(head))[:2] for x, head in zip(features, model.heads, strict=True)
    ]
    scores = sum(reference.reason(*pair, 0.6, "image")["scores"] for pair in likelihoods)
    found = model.explain(images)
    np.testing.assert_allclose(found.probabilities, special.softmax(0.2 * scores, axis=1), atol=1e-4)
    np.testing.assert_allclose(model.predict_on_batch(images), found.probabilities, atol=1e-5)
    for row, label in enumerate(found.labels):
        maps = [
            reference.reason(e[[row]][..., [label], :], o[[row]], 0.6, "image")["occlusion"] for e, o in likelihoods
        ]
        assert found.occluded_fraction[row] == pytest.approx(np.mean([one.mean() for one in maps]), abs=2e-3)


@pytest.mark.slow
def test_separate_heads_can_be_calibrated_and_fine_tuned(drawn):
    model = make_model(joint_layers=False, trainable_backbone=True)
    model.compile()
    model.fit(*drawn, verbose=0)
    images = drawn[0].copy()
    images[:, :16] = 255
    found = model.explain(images)
    assert np.mean(found.labels == drawn[1]) > 0.9
    assert found.occlusion[:, :12].mean() > 0.8 and found.occlusion[:, 20:].mean() < 0.2


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize("optimizer", [lambda: None, lambda: keras.optimizers.SGD(0.01, 0.9)], ids=["default", "SGD"])
def test_fit_trains_the_coefficients(optimizer):
    """With the kernels frozen, nothing else can lower the loss."""
    model, data = make_model(recipe="paper", num_kernels=512), draw_objects(64, size=32, num_classes=3)
    model.adapt(*data, verbose=0)
    for head in model.heads:
        head.kernels.trainable = False
    before = parameters(model.heads[0])[2]
    model.compile(optimizer())
    losses = model.fit(*data, epochs=10, verbose=0).history["loss"]
    assert np.abs(parameters(model.heads[0])[2] - before).sum(axis=-1).mean() > 0.01
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.every_backend
def test_a_step_of_sgd_is_the_step_on_normalised_coefficients():
    densities, rate = np.random.default_rng(0).normal(size=(1, 1, 1, 8)), 1e-3
    options = {"coefficient_initializer": "ones", "coefficient_regularizer": lambda x: x[0, 0, 0, 0, 0] / 8}
    model = keras.Sequential([keras.Input((1, 1, 8)), CompositionalMixture(1, 1, simplex_gradient=True, **options)])
    model.compile(keras.optimizers.SGD(rate), lambda _, likelihood: -likelihood)
    model.train_on_batch(densities, np.zeros((1, 1, 1, 1, 1)))
    gradient = np.eye(8)[0] - 8 * special.softmax(densities.ravel())
    wanted = 1 / 8 - rate * (gradient - gradient.mean())
    np.testing.assert_allclose(values(model.layers[0].coefficients).ravel(), wanted, atol=1e-6)


@pytest.mark.every_backend
@pytest.mark.parametrize(("earlier_steps", "rate"), [(5000, 0.01), (99, 0.001)])
def test_the_default_step_is_adagrad_on_normalised_coefficients(earlier_steps, rate):
    densities = np.random.default_rng(0).normal(size=(1, 1, 1, 8))
    layer = CompositionalMixture(1, 1, simplex_gradient=True, coefficient_initializer="ones")
    model = keras.Sequential([keras.Input((1, 1, 8)), layer])
    model.compile(default_optimizer("paper", False), lambda _, likelihood: -likelihood)
    model.optimizer.warm_up_steps = 1000
    model.optimizer.iterations.assign(earlier_steps)
    model.train_on_batch(densities, np.zeros((1, 1, 1, 1, 1)))
    # Adagrad's first step is the learning rate, with the gradient's sign.
    wanted = 1 / 8 + rate * np.sign(special.softmax(densities.ravel()) - 1 / 8)
    np.testing.assert_allclose(values(layer.coefficients).ravel(), wanted / wanted.sum(), atol=1e-5)


def test_on_few_images_the_first_step_spares_the_mixtures(drawn):
    (model := make_model(recipe="paper")).adapt(*drawn, verbose=0)
    weights, moved = model.get_weights(), []
    for images in (16, 500):
        model.set_weights(weights)
        model.head.images_per_class.assign(np.full(3, images, "float32"))
        before = values(model.heads[0].mixtures.coefficients)
        model.compile()
        model.train_on_batch(*drawn)
        moved.append(np.abs(values(model.heads[0].mixtures.coefficients) - before).max())
    assert moved[0] < 1e-3 and moved[1] > 5e-3


@pytest.mark.parametrize("detached", [True, False])
def test_a_detached_mixture_loss_moves_the_mixtures_alone(drawn, detached):
    model = make_model(recipe="paper", vmf_weight=0.0, detach_mixture_loss=detached)
    model.adapt(*drawn, verbose=0)
    before = parameters(model.heads[0])
    model.compile(keras.optimizers.SGD(1e-3), lambda _, probabilities: 0 * probabilities)
    model.train_on_batch(*drawn)
    moved = [np.abs(new - old).max() > 1e-5 for new, old in zip(parameters(model.heads[0]), before, strict=True)]
    assert moved[2] and moved[0] != detached
