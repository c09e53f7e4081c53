"""Held-out images must not have twins among those that the trial model is fitted to."""

import numpy as np
import pytest
from conftest import make_model

from keras_compnet.initialization.likeness import least_like_the_rest


def scenes(places, rng):
    """Near-duplicates: each place has a colour of its own."""
    colours = np.random.default_rng(0).uniform(20, 235, (max(places) + 1, 3))
    return (colours[places][:, None, None] + rng.normal(0, 6, (len(places), 32, 32, 3))).clip(0, 255).astype("uint8")


@pytest.mark.parametrize("smaller", [4, 6, 8])
def test_a_scene_is_held_out_whole(smaller):
    rng = np.random.default_rng(smaller)
    places = rng.permutation(np.arange(16) < smaller).astype(int)
    held = least_like_the_rest(list(scenes(places, rng)))
    assert len(held) == smaller and len(set(places[held])) == 1


@pytest.mark.parametrize("count", range(1, 12))
def test_a_quarter_to_a_half_is_held_out_even_of_equal_images(count):
    held = least_like_the_rest([np.full((5, 9, 1), 7.0)] * count)
    assert count // 4 <= len(set(held)) == len(held) <= (count // 2 if count >= 4 else 0)


def test_a_model_that_only_remembers_scenes_is_not_sure_of_new_ones():
    rng, model = np.random.default_rng(0), make_model()
    model.adapt(scenes(np.arange(48) // 8, rng), np.arange(48) // 16, verbose=0)
    assert model.adaptation.held_out_accuracy < 0.7
    assert model.predict(scenes(np.arange(6, 36), rng), verbose=0).max(axis=1).mean() < 0.6
