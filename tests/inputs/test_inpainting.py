"""Known occluders are inpainted before the backbone sees them."""

import numpy as np
import pytest
from conftest import like, make_model, values

from keras_compnet._inputs.inpainting import fill_hidden


def push_pull(colours, weights):
    """For sides that are powers of two, in float64."""
    if len(weights) == 1:
        return colours
    side = len(weights) // 2
    seen = weights.reshape(side, 2, side, 2).sum(axis=(1, 3))
    coarse = (colours * weights).reshape(side, 2, side, 2).sum(axis=(1, 3)) / np.maximum(seen, 1e-30)
    around = push_pull(coarse, np.minimum(seen, 1))
    for axis in (0, 1):
        around = np.apply_along_axis(
            lambda line: np.interp(np.arange(2 * side) / 2 - 0.25, range(side), line), axis, around
        )
    return weights * colours + (1 - weights) * around


@pytest.mark.every_backend
def test_filling_matches_a_reference():
    rng = np.random.default_rng(0)
    images, hidden = (
        rng.integers(0, 256, (3, 16, 16, 1)),
        rng.random((3, 16, 16)) < np.reshape([0, 0.5, 0.95], (3, 1, 1)),
    )
    expected = [push_pull(image[..., 0], 1.0 - mask) for image, mask in zip(images, hidden, strict=True)]
    np.testing.assert_allclose(values(fill_hidden(images, hidden))[..., 0], expected, atol=0.501)


def test_a_plain_image_stays_plain_at_any_size_and_one_with_nothing_visible_turns_grey():
    hidden = np.random.default_rng(0).random((2, 13, 37)) < np.reshape([0.9, 2], (2, 1, 1))
    filled = values(fill_hidden(np.where(hidden[..., None], 255, [10, 90, 200]), hidden))
    assert (filled[0] == [10, 90, 200]).all() and (filled[1] == 128).all()


@pytest.fixture(scope="module")
def fenced(drawn):
    hidden = np.broadcast_to(np.arange(32) % 6 < 3, (48, 32, 32))
    return hidden, *(np.where(hidden[..., None], np.uint8(colour), drawn[0]) for colour in (0, 255))


@pytest.mark.slow
def test_what_a_known_occluder_looks_like_changes_no_answer(adapted_model, fenced):
    hidden, black, white = fenced
    found = adapted_model.predict({"images": black, "hidden": hidden}, verbose=0)
    for cache in (None, True):
        np.testing.assert_allclose(
            adapted_model.explain(white, hidden=hidden, cache=cache).probabilities, found, atol=1e-5
        )
    unfilled = like(adapted_model, fill_hidden=False)
    scores = [unfilled.explain(images, hidden=hidden).unknown_score for images in (black, white)]
    assert np.abs(scores[0] - scores[1]).max() > 0.01


@pytest.mark.slow
def test_nor_does_it_change_the_fit(drawn, fenced):
    models = make_model(), make_model()
    for model, images in zip(models, fenced[1:], strict=True):
        model.compile()
        model.fit(images, drawn[1], hidden=fenced[0], cache=True, verbose=0)
    for one, other in zip(*(model.get_weights() for model in models), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)


def test_a_fit_with_a_cache_does_not_switch_the_inpainting_off(fresh_model, drawn, fenced):
    hidden, black, white = fenced
    fresh_model.compile()
    fresh_model.fit(*drawn, hidden=hidden, cache=True, adapt=False, verbose=0)
    first, second = (fresh_model.explain(images, hidden=hidden, cache=True) for images in (black, white))
    np.testing.assert_array_equal(first.evidence, second.evidence)
