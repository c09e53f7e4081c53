"""The term that tells look-alike classes apart."""

import itertools

import keras
import numpy as np
import pytest
import reference
from conftest import make_backbone, make_model, values
from scipy import special

from keras_compnet import CompNetHead
from keras_compnet.head import colour_histogram, discriminant
from keras_compnet.initialization import calibration

TINTS = np.array([[30, -15, -15], [-15, 30, -15], [-15, -15, 30], [15, 15, -30]])


def look_alikes(count, seed, classes=3):
    """Striped discs that differ only in their tint, on grounds of any tint."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % classes
    rows, columns = np.mgrid[-15.5:16, -15.5:16]
    disc = 128 + 50 * np.sin(rows + rng.uniform(0, 6, (count, 1, 1)))[..., None] + TINTS[labels, None, None]
    ground = 128 + TINTS[rng.integers(4, size=count), None, None]
    images = np.where(np.hypot(rows, columns)[..., None] < 10, disc, ground) + rng.normal(0, 4, disc.shape)
    return images.clip(0, 255).astype("uint8"), labels


def colour_blind(**options):
    backbone = make_backbone()
    kernel = backbone.get_layer("fine").kernel
    kernel.assign(np.repeat(values(kernel).mean(axis=2, keepdims=True), 3, axis=2))
    model = make_model(backbone=backbone, **options)
    model.adapt(*look_alikes(48, 0), verbose=0)
    return model


@pytest.fixture(scope="module")
def model():
    return colour_blind()


def accuracy(model, images, labels):
    return np.mean(model.predict(images, verbose=0).argmax(axis=1) == labels)


def histogram(pixel):
    red, green, blue = np.log(pixel + 16)
    places = np.clip([(red - blue) / 1.6 + 0.5, pixel.max() / 255, (2 * green - red - blue) / 1.6 + 0.5], 0, 1)
    shares = [np.maximum(1 - abs(at * (n - 1) - np.arange(n)), 0) for at, n in zip(places, (8, 3, 8), strict=True)]
    return np.einsum("a,b,c->abc", *shares).ravel()


@pytest.mark.every_backend
def test_the_scores_match_their_equations():
    rng = np.random.default_rng(0)
    fine, coarse, pixels = rng.normal(size=(4, 6, 5)), rng.normal(size=(2, 3, 7)), rng.uniform(0, 255, (8, 12, 3))
    importance, visible = rng.random((2, 4, 6))
    layer = discriminant.Discriminant(3, [(None, 4, 6, 5), (None, 2, 3, 7)], colour=True)
    layer.set_weights([rng.uniform(-(one.ndim > 1 and one is not layer.region), 1, one.shape) for one in layer.weights])
    names = "region", "centre", "projection", "means", "blend", "correction"
    region, centre, projection, means, blend, correction = (values(getattr(layer, name)) for name in names)

    colours = np.apply_along_axis(histogram, -1, pixels).reshape(4, 2, 6, 2, -1).mean(axis=(1, 3))
    cells = [reference.unit(fine), reference.unit(coarse).repeat(2, 0).repeat(2, 1), colours]
    down, across = (
        special.softmax([-((((np.arange(n) + 0.5) / n * 2 - 1 - at) / 0.35) ** 2) / 2 for at in (-2 / 3, 0, 2 / 3)], 0)
        for n in (4, 6)
    )
    expected, tiles = 24 * (1 - blend[0]), np.array([np.outer(*pair) for pair in itertools.product(down, across)])
    for factor, first, maps in ((blend[1], 0, region[None]), (blend[2], 1, tiles)):
        weights = visible * importance * maps / (importance * maps).sum()
        for at, own in enumerate(weights, first):
            pooled = [np.tensordot(own / own.sum(), one) for one in cells]
            descriptor = np.concatenate([pooled[0], 0.7 * pooled[1], 0.7 * np.sqrt(pooled[2])])
            filters = factor * reference.unit(means[at].T) + (64 if at else 16) * correction[at].T / 2
            scores = filters @ reference.unit((descriptor - centre[at]) @ projection)
            expected = expected + scores * own.sum() * weights.sum() ** -0.75
    gain = (np.average(visible, weights=importance * region) + 0.02) ** -values(layer.share_exponent)

    tensors = [keras.ops.array(one[None], "float32") for one in (fine, coarse, pixels, importance, visible)]
    pooled = discriminant.pool(tensors[:2], *tensors[2:], layer.region, False)
    np.testing.assert_allclose(values(layer.scores(pooled, 24.0, 2.0))[0], gain * expected, atol=1e-3)
    for label in range(3):
        evidence = layer.evidence(pooled, keras.ops.array(np.eye(3)[[label]], "float32"), 1.0, 2.0)
        assert values(evidence).sum() == pytest.approx(gain * expected[label], abs=1e-3)


def test_each_cell_has_its_own_colours():
    image = np.zeros((1, 32, 48, 3), "uint8")
    image[0, 8:16, 40:] = 200, 30, 30
    found = values(colour_histogram.histograms(colour_histogram.sampled(image, (4, 6))))[0]
    np.testing.assert_allclose(found[1, 5], histogram(np.array([200.0, 30, 30])), atol=1e-5)
    assert np.isclose(found, found[0, 0]).all(axis=-1).sum() == 23


@pytest.mark.every_backend
def test_colour_constancy_matches_its_equation_and_leaves_a_red_object_red():
    rng = np.random.default_rng(0)
    pixels, weights = rng.uniform(0, 255, (1, 8, 12, 3)) * [0.9, 0.75, 0.6], rng.random((4, 6))

    def corrected(pixels):
        tensors = (keras.ops.array(one, "float32") for one in (pixels, weights.reshape(1, 1, 24)))
        return values(colour_histogram.under_white_light(*tensors))

    light = np.average((pixels[0] / 255 + 0.01) ** 4, (0, 1), weights.repeat(2, 0).repeat(2, 1)) ** 0.25
    np.testing.assert_allclose(corrected(pixels), 0.65 * pixels / light, rtol=1e-4)
    red, green, blue = corrected(np.full((1, 8, 12, 3), (200, 40, 40)))[0, 0, 0]
    assert red > 2 * green and green == pytest.approx(blue)


@pytest.mark.slow
def test_colour_constancy_tells_look_alikes_apart_in_warm_light(model):
    images, labels = look_alikes(60, 1)
    warm = (images * [1.2, 1, 0.8]).clip(0, 255), labels
    assert accuracy(model, *warm) > 0.9 and accuracy(colour_blind(colour_constancy=False), *warm) < 0.8


@pytest.mark.slow
def test_colour_tells_apart_what_the_backbone_cannot_even_behind_an_occluder(model):
    images, labels = look_alikes(60, 1)
    assert accuracy(model, images, labels) > 0.95 and accuracy(colour_blind(colour=False), images, labels) < 0.6
    images[:, :14] = 255
    assert accuracy(model, images, labels) > 0.9


@pytest.mark.slow
def test_presence_and_centring_keep_the_ground_out_of_the_whole_objects_score(monkeypatch):
    images, sways = look_alikes(12, 1)[0], []
    elsewhere = np.where(
        np.hypot(*np.mgrid[-15.5:16, -15.5:16])[..., None] < 14, images, images[::-1, ::-1, ::-1, ::-1]
    )
    for learns in (True, False):
        monkeypatch.setattr(discriminant, "_CENTRING", discriminant._CENTRING * learns)
        model = colour_blind(learn_presence=learns, temperature=1)
        model.head.discriminant.blend.assign([1, 1, 0])
        sways.append(np.abs(model.predict(images, verbose=0) - model.predict(elsewhere, verbose=0)).mean())
    assert sways[0] < 0.6 * sways[1]


@pytest.mark.slow
def test_without_presence_the_centre_of_the_crop_still_counts_most():
    region = values(colour_blind(learn_presence=False).head.discriminant.region)
    np.testing.assert_allclose(region, discriminant.object_region(np.ones((1, *region.shape))), rtol=1e-5)


@pytest.mark.slow
def test_the_gain_brings_confidence_nearer_to_accuracy_under_heavy_cover(model, monkeypatch):
    (images, labels), gaps = look_alikes(60, 1), []
    images[:, :19] = 255
    monkeypatch.setattr(calibration, "SHARE_EXPONENT", 0.0)
    for one in (model, colour_blind()):
        gaps.append(abs(accuracy(one, images, labels) - one.predict(images, verbose=0).max(axis=1).mean()))
    assert gaps[0] < gaps[1] - 0.05


def test_a_cell_that_the_map_hides_keeps_a_little_weight_and_a_known_one_none(model):
    head, colours = model.head, keras.ops.ones((1, *(2 * side for side in model.head.grid), 3))
    prepared, everywhere = (
        head.prepare([keras.ops.ones((1, *x[1:])) for x in head.shapes]),
        np.ones((1, *head.grid), "f"),
    )
    masses = [
        values(head.pooled(*prepared, colours, everywhere, known).masses)[0, 0, 0] for known in (None, everywhere)
    ]
    assert masses == pytest.approx([0.03, 0])


def test_the_evidence_accounts_for_the_decision(model):
    images = look_alikes(6, 2)[0]
    images[::2, :12] = 255
    found = [model.explain(images, labels=[label] * 6) for label in range(3)]
    totals = model.adaptation.temperature * np.stack([one.evidence.sum(axis=(1, 2)) for one in found], axis=1)
    for one in found:
        np.testing.assert_allclose(special.softmax(totals, axis=1), one.probabilities, rtol=0.01, atol=1e-6)
    best = model.explain(images)
    np.testing.assert_allclose(
        best.evidence, [found[at].evidence[row] for row, at in enumerate(best.labels)], atol=1e-4
    )


@pytest.mark.slow
def test_classes_and_images_join_without_the_old_images():
    # Colour constancy would take each random ground for a light, and make the means of so few images noisy.
    model = colour_blind(colour_constancy=False)
    (images, labels), test = look_alikes(64, 3, classes=4), look_alikes(60, 4, classes=4)
    grown = model.add_classes(images[labels == 3], ["d"] * 16, verbose=0)
    assert accuracy(grown, *test) > 0.9
    assert accuracy(grown.remove_classes("a"), test[0][test[1] > 0], test[1][test[1] > 0] - 1) > 0.9
    # The first tint, taught as the last class four times as often as that has had its own.
    more, kinds = look_alikes(256, 5, classes=4)
    before = values(grown.head.discriminant.means)
    after = values(grown.add_images(more[kinds == 0], ["d"] * 64, verbose=0).head.discriminant.means)
    np.testing.assert_allclose(after[..., :3], before[..., :3], atol=1e-5)
    expected = 0.2 * before[0, :, 3] + 0.8 * before[0, :, 0]
    assert reference.unit(after[0, :, 3]) @ reference.unit(expected) > 0.95


def test_a_cache_keeps_the_colours(model):
    images, labels = look_alikes(12, 6)
    np.testing.assert_allclose(model.explain(images, cache=True).probabilities, model.predict(images, verbose=0), 1e-3)
    model.compile(keras.optimizers.SGD(0.0))
    logged = model.fit(images, labels, cache=True, adapt=False, verbose=0).history["class_loss"][0]
    assert logged == pytest.approx(model.evaluate(images, labels, verbose=0, return_dict=True)["class_loss"], 0.01)


def test_a_stacked_head_asks_for_the_images_that_its_colours_need():
    with pytest.raises(ValueError, match="with the `images` too"):
        CompNetHead(3, num_kernels=8, colour=True)(keras.ops.ones((2, 4, 4, 8)))
