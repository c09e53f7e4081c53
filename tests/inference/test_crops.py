"""Crops that keep their shape, and masks of known occlusion."""

import keras
import numpy as np
import pytest
from conftest import draw_stripes, like, make_model, parameters, values

from keras_compnet.structures import letterbox

SIZES = [(32, 16), (20, 32), (32, 32), (12, 32)]


def crops_of(images):
    return [image[:height, :width] for image, (height, width) in zip(images, np.resize(SIZES, (48, 2)), strict=True)]


@pytest.fixture(scope="module")
def aspect_model(drawn):
    model = make_model(keep_aspect=True)
    model.adapt(crops_of(drawn[0]), drawn[1], verbose=0)
    return model


@pytest.mark.parametrize("extent", [(1, 1), (0.5, 1), (0.75, 0.3), (0.01, 0.99)])
def test_alignment_interpolates_the_cells_of_the_crop_alone(extent):
    grid = np.random.default_rng(0).normal(size=(1, 8, 6, 2))
    expected = grid
    for axis, share in enumerate(extent, 1):
        cells = grid.shape[axis]
        centres = np.clip((np.arange(cells) + 0.5) * share - 0.5, 0, max(cells * share - 1, 0))
        expected = np.apply_along_axis(lambda x, at=centres: np.interp(at, np.arange(len(x)), x), axis, expected)
    grid[:, int(np.ceil(8 * extent[0])) :] = grid[:, :, int(np.ceil(6 * extent[1])) :] = 1e6
    found = letterbox.align(grid, keras.ops.convert_to_tensor([extent], "float32"))
    np.testing.assert_allclose(values(found), expected, atol=1e-5)


def test_crops_of_any_shape_are_classified_alike_alone_in_batches_and_after_loading(aspect_model, tmp_path):
    images, labels = draw_stripes(seed=1)
    crops = crops_of(images)
    found = aspect_model.explain(crops)
    assert np.mean(found.labels == labels) >= 0.95
    aspect_model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(crops, verbose=0), found.probabilities, atol=1e-4)
    np.testing.assert_allclose(loaded.explain(crops[1][None]).evidence[0], found.evidence[1], atol=1e-4)


@pytest.mark.traced
@pytest.mark.slow
@pytest.mark.every_backend
def test_padding_reaches_neither_scores_nor_losses_nor_adapt(aspect_model, drawn):
    images, labels = drawn
    # Here the padding is the rest of each picture instead of grey.
    cluttered = {"images": images, "sizes": np.resize(SIZES, (48, 2))}
    model = make_model(keep_aspect=True)
    model.adapt(cluttered, labels, verbose=0)
    np.testing.assert_allclose(parameters(model.heads[0])[2], parameters(aspect_model.heads[0])[2], atol=1e-5)
    model.compile(keras.optimizers.SGD(0.0))
    expected = model.evaluate(crops_of(images), labels, verbose=0, return_dict=True)
    for cache in (None, True):
        history = model.fit(cluttered, labels, cache=cache, verbose=0).history
        assert {name: logged[0] for name, logged in history.items()} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def half_replaced(images):
    """The top half of each image shows the next class."""
    mask = np.zeros(images.shape[:3], bool)
    mask[:, :20] = True
    return np.where(mask[..., None], np.roll(images, -1, axis=0), images), mask


@pytest.mark.every_backend
def test_a_known_mask_overrules_what_it_hides(adapted_model):
    images, labels = draw_stripes(seed=1)
    misleading, mask = half_replaced(images)
    found = adapted_model.explain(misleading, hidden=mask)
    assert np.mean(adapted_model.explain(misleading).labels == labels) < 0.5
    assert np.mean(found.labels == labels) >= 0.95
    assert found.occlusion[:, :18].min() > 0.999 and not found.evidence[:, :5].any()
    predicted = adapted_model.predict({"images": misleading, "hidden": mask}, verbose=0)
    np.testing.assert_allclose(predicted, found.probabilities, atol=1e-4)


def test_an_empty_mask_changes_nothing_and_a_full_one_leaves_no_favourite(adapted_model, drawn):
    images = drawn[0][:4]
    empty, full = (adapted_model.explain(images, hidden=np.full(images.shape[:3], v)) for v in (False, True))
    np.testing.assert_allclose(empty.occlusion, adapted_model.explain(images).occlusion, atol=1e-5)
    np.testing.assert_allclose(full.probabilities, 1 / 3, atol=1e-4)


@pytest.mark.slow
def test_adapt_does_not_learn_what_a_known_mask_hides(drawn):
    misleading, mask = half_replaced(drawn[0])
    model = make_model()
    model.adapt(misleading, drawn[1], hidden=mask, verbose=0)
    images, labels = draw_stripes(seed=1)
    assert np.mean(model.explain(images).labels == labels) >= 0.95


@pytest.mark.parametrize("cache", [None, True])
def test_fit_leaves_the_coefficients_under_a_known_mask(adapted_model, drawn, cache):
    model, (misleading, mask) = like(adapted_model), half_replaced(drawn[0])
    before = parameters(model.heads[0])[2]
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(misleading, drawn[1], hidden=mask, validation_split=0.25, cache=cache, verbose=0)
    change = np.abs(parameters(model.heads[0])[2] - before).max(axis=(1, 2, 3, 4))
    assert change[:5].max() < 1e-6 and change[5:].min() > 1e-4
