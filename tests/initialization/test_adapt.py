import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_backbone, make_model, parameters, values
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from keras_compnet import (
    CompositionalHead,
    CompositionalMixture,
    FeatureCache,
    OccluderModel,
    OcclusionReasoning,
    VMFKernel,
)
from keras_compnet._core.math import blur_matrix
from keras_compnet.backbones import caching
from keras_compnet.initialization import adapt_layers, drawing, features, mixtures, sampling
from keras_compnet.initialization.clustering import Starts, spherical_kmeans
from keras_compnet.initialization.regression import fit_logistic, fit_temperatures
from keras_compnet.occlusion import recipes


class Batches(keras.utils.PyDataset):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images) // 16

    def __getitem__(self, index):
        return self.images[16 * index : 16 * index + 16], self.labels[16 * index : 16 * index + 16]


def same_weights(first, second):
    return all(np.allclose(a, b, atol=1e-4) for a, b in zip(first.get_weights(), second.get_weights(), strict=True))


def reference_coefficients(counts, smoothing):
    def normalized(x):
        return (x + 1e-12) / (x + 1e-12).sum(axis=-1, keepdims=True)

    rows, columns = (blur_matrix(size, 0.05 * smoothing).astype(float) for size in counts.shape[1:3])
    blurred = np.einsum("ih,jw,mhwk->mijk", rows, columns, counts)
    own = normalized(blurred + (20 * smoothing + 1e-3) * normalized(blurred.sum(axis=0)))
    mixed = (1 - smoothing / 10) * own + smoothing / 10 * normalized(blurred.sum(axis=(0, 1, 2)))
    return 0.99 * mixed + 0.01 / counts.shape[-1]


def assert_valid(model):
    for directions, _, alpha, beta in map(parameters, model.heads):
        np.testing.assert_allclose(np.linalg.norm(directions, axis=0), 1, rtol=1e-4)
        for coefficients in (alpha, beta):
            np.testing.assert_allclose(coefficients.sum(axis=-1), 1, rtol=1e-4)
            assert coefficients.min() >= 0


@pytest.mark.every_backend
def test_an_adapted_model_classifies_and_finds_the_occluder(adapted_model):
    images, labels = draw_stripes(30, seed=1)
    masks = np.zeros(images.shape[:3], bool)
    masks[::2, :16], masks[1::2, :, 16:] = True, True
    hidden = np.where(masks[..., None], np.random.default_rng(0).integers(0, 256, images.shape), images)
    found = adapted_model.explain(hidden)
    assert_valid(adapted_model)
    assert np.mean(found.labels == labels) >= 0.9
    assert roc_auc_score(masks.ravel(), found.occlusion.ravel()) > 0.9
    assert adapted_model.explain(images).occluded_fraction.mean() < 0.15
    assert found.occluded_fraction.mean() == pytest.approx(0.5, abs=0.15)
    np.testing.assert_allclose(found.probabilities, adapted_model.predict(hidden, verbose=0), atol=1e-4)


@pytest.mark.slow
def test_the_seed_alone_decides_and_the_arrays_are_left_alone(adapted_model, drawn):
    images, labels = (part.copy() for part in drawn)
    images.flags.writeable = labels.flags.writeable = False
    twin, other = make_model(), make_model(seed=1)
    twin.adapt(Batches(images, labels), verbose=0)
    other.adapt(images, labels, verbose=0)
    assert same_weights(twin, adapted_model) and not same_weights(other, adapted_model)


@pytest.mark.slow
def test_own_occluder_images_are_learned(adapted_model, drawn):
    model, occluders = make_model(), draw_stripes(240, classes=6, seed=2)[0][1::6]
    model.adapt(*drawn, occluder_images=occluders, verbose=0)
    marked = [candidate.explain(occluders).occluded_fraction.mean() for candidate in (adapted_model, model)]
    assert marked[1] > marked[0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"recipe": "paper"}, {"kernels_per_class": 8}])
def test_one_blank_image_a_class_keeps_the_shapes(drawn, options):
    model = make_model(**options)
    shapes = [weight.shape for weight in model.weights]
    model.adapt(np.stack([drawn[0][0], drawn[0][1], np.zeros((32, 32, 3))]), [0, 1, 2], verbose=0)
    assert [weight.shape for weight in model.weights] == shapes
    assert_valid(model)
    assert list(model.explain(drawn[0][:2]).labels) == [0, 1]


def test_images_beyond_the_sample_count_in_full_and_pass_the_backbone_once(capsys):
    """With one mixture and no smoothing, `α` has a closed form over all the images, whichever were sampled."""
    count, rng, passed = 3 * sampling.SAMPLE_IMAGES, np.random.default_rng(0), []
    labels = np.sort(rng.choice(2, count, p=[0.1, 0.9]))
    pixels = rng.integers(0, 256, (count, 2, 3, 3)).astype("uint8")
    pixels[-50:] = pixels[-51]  # Images are told apart by content, and repeats must still count.

    def backbone(images):
        passed.append(len(images))
        return images - 127.5

    head = CompositionalHead(2, 8, 1)
    head.build(pixels.shape)
    adapt_layers(head, pixels, labels, backbone=backbone)
    directions, _, alpha, _ = parameters(head)
    grids = pixels - 127.5
    norms = np.linalg.norm(grids, axis=-1, keepdims=True)
    shares = special.softmax(30 * grids / norms @ directions, axis=-1)
    for label in (0, 1):
        expected = reference_coefficients(shares[labels == label].sum(axis=0)[None], 1.0)[0]
        np.testing.assert_allclose(alpha[:, :, label, 0], expected, atol=2e-5)
    # The paper's recipe draws each kind of occluder twice: whole, and with an edge.
    assert sum(passed) == count + 2 * sum(recipes.SURFACES.values())
    assert "adapt: 100%" in capsys.readouterr().err


@pytest.mark.slow
def test_a_dataset_larger_than_the_sample_is_read_to_its_end():
    images, labels = draw_stripes(1280, size=(16, 24))
    model = make_model(backbone=make_backbone((16, 24)), recipe="paper")
    model.adapt(Batches(images, labels), batch_size=128, verbose=0)
    assert model.adaptation.images_per_class == {"a": 427, "b": 427, "c": 426}
    found = model.explain(images[-30:])
    assert found.occlusion.shape == (30, 16, 24) and (found.labels == labels[-30:]).all()


def test_mixtures_separate_viewpoints():
    rng = np.random.default_rng(0)
    layouts = np.eye(8)[rng.integers(8, size=(2, 2, 4, 4))]  # class, viewpoint, row, column
    labels, views = np.arange(80) % 2, np.arange(80) // 40
    grids = (layouts[labels, views] + rng.normal(0, 0.05, (80, 4, 4, 8))).astype("float32")
    head = CompositionalHead(2, 16, 2, return_maps=True)
    head.build(grids.shape)
    adapt_layers(head, grids, labels, verbose=0)
    found = head(grids)
    assert (values(found["scores"]).argmax(axis=1) == labels).all()
    for label in (0, 1):
        agreement = values(found["mixtures"])[labels == label, label] == views[labels == label]
        assert agreement.mean() in (0, 1)


def test_hand_stacked_layers_adapt_through_a_backbone(drawn):
    backbone = make_backbone()
    densities = VMFKernel(32)(backbone.output)
    scores = OcclusionReasoning()([CompositionalMixture(3, 2)(densities), OccluderModel(3)(densities)])
    model = keras.Model(backbone.input, scores)
    adapt_layers(model, *drawn, backbone=backbone, verbose=0)
    images, labels = draw_stripes(seed=3)
    assert np.mean(model.predict(images.astype("float32"), verbose=0).argmax(axis=1) == labels) > 0.9
    with pytest.raises(ValueError, match="Pass the `backbone`"):
        adapt_layers(model, *drawn, verbose=0)


@pytest.mark.parametrize("seed", range(5))
def test_kmeans_gives_unit_centres_and_never_gets_worse(seed):
    vectors = np.random.default_rng(seed).normal(size=(200, 6)).astype("float32")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    starts = Starts.among(200, 7, 6, np.random.default_rng(seed), tries=1)
    runs = [values(spherical_kmeans(vectors, starts, rounds))[0] for rounds in range(6)]
    assert (np.diff([(vectors @ centres.T).max(axis=1).mean() for centres in runs]) > -1e-5).all()
    np.testing.assert_allclose(np.linalg.norm(runs[-1], axis=1), 1, rtol=1e-5)


def test_the_temperature_that_made_the_labels_is_recovered():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(5000, 4))
    labels = (3 * scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    losses, temperatures = map(values, fit_temperatures(np.stack([scores, scores / 2], axis=1), labels, np.ones(5000)))
    assert temperatures == pytest.approx([3, 6], rel=0.1)
    assert losses == pytest.approx([log_loss(labels, special.softmax(temperatures[0] * scores, axis=1))] * 2, abs=2e-3)


@pytest.mark.every_backend
@pytest.mark.parametrize("sharpness", [0.3, 300])
def test_the_map_regression_agrees_with_scikit_learn(sharpness):
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(3000, 5)) @ rng.normal(size=(5, 5)) * [1, 10, 0.1, 1, 1] + [0, 0, 30, 0, 5]
    targets = special.expit(sharpness * (terms[:, 0] + 0.1 * terms[:, 1]) + rng.normal(size=3000))
    weights = rng.uniform(0, 2, 3000)
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(
        np.tile(terms, (2, 1)), np.repeat([1, 0], 3000), np.concatenate([weights * targets, weights * (1 - targets)])
    )
    kernel, bias, predictions = map(values, fit_logistic(terms, targets, weights))
    np.testing.assert_allclose(predictions, reference.predict_proba(terms)[:, 1], atol=2e-3)
    np.testing.assert_allclose(special.expit(terms @ kernel + bias), predictions, atol=1e-3)


@pytest.mark.parametrize("smoothing", [0.0, 1.0, 6.0])
def test_the_m_step_agrees_with_float64(smoothing):
    counts = np.random.default_rng(0).gamma(0.3, size=(3, 5, 7, 8)) * np.reshape([1, 9, 0], (3, 1, 1, 1))
    found = mixtures.coefficients(keras.ops.convert_to_tensor(counts, "float32"), smoothing)
    np.testing.assert_allclose(values(found), reference_coefficients(counts, smoothing), rtol=1e-4)


@pytest.mark.slow
def test_a_warm_cache_spares_the_backbone_and_the_drawing_and_changes_nothing(adapted_model, drawn, monkeypatch):
    cache, warm = FeatureCache(), make_model()
    make_model().adapt(*drawn, cache=cache, verbose=0)
    with monkeypatch.context() as patch:
        patch.setattr(caching, "run_extractor", None)
        patch.setattr(drawing.Drawing, "images", None)
        warm.adapt(*drawn, cache=cache, verbose=0)
        for model, images in ((make_model(seed=1), drawn[0]), (warm, np.concatenate([drawn[0][3:], drawn[0][:3]]))):
            with pytest.raises(TypeError, match="not callable"):
                model.adapt(images, drawn[1], cache=cache, verbose=0)
    assert same_weights(warm, adapted_model)


@pytest.mark.parametrize("widest", [512, 0], ids=["on the device", "with SciPy"])
def test_whitening_keeps_the_leading_axes_and_damps_them(widest, monkeypatch):
    monkeypatch.setattr(features, "_MAX_DEVICE_CHANNELS", widest)
    axes, variances = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0], np.array([0, 1, 2, 4, 8, 15.0])
    found = features._projection(keras.ops.convert_to_tensor(axes * variances @ axes.T, "float32"), 2)
    np.testing.assert_allclose(np.abs(axes.T @ found), np.eye(6)[:, 4:] * (variances[4:] + 0.5) ** -0.25, atol=1e-4)


class SeveralOutputs(keras.utils.PyDataset):
    def __init__(self, *parts):
        super().__init__()
        self.parts = parts

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.parts


@pytest.mark.parametrize("pack", [lambda a, b: {"scores": a, "visible": b}, lambda a, b: (a, b), lambda a, b: [a, b]])
def test_adapt_layers_takes_the_labels_of_several_outputs(pack):
    features, labels = np.random.default_rng(0).normal(size=(12, 2, 2, 8)), np.arange(12) % 3

    def fitted(*data):
        head = CompositionalHead(3, 8)
        head.build(features.shape)
        adapt_layers(head, *data, verbose=0)
        return parameters(head)[2]

    wanted, both = fitted(features, labels), pack(labels, np.eye(3)[labels])
    for data in ((features, both), [SeveralOutputs(features, both, pack(*np.ones((2, 12))))]):
        np.testing.assert_allclose(fitted(*data), wanted, atol=1e-6)
    with pytest.raises(ValueError, match="outputs have different labels"):
        fitted(features, pack(labels, labels[::-1]))


def test_the_summary_says_how_many_images_its_accuracies_are_of(adapted_model):
    clean, occluded = adapted_model.adaptation.held_out_images
    assert 12 <= clean <= 24 and occluded == pytest.approx(0.7 * 8 * clean, abs=1)
    assert f"100.0% of {clean} clean images" in str(adapted_model.adaptation)
