"""Held-out images must not have twins among those that the trial model is fitted to."""

import numpy as np
import pytest
from conftest import make_model

from keras_compnet.initialization.grouped_hold_out import held_out_rows


def scenes(places, rng):
    """Near-duplicates: each place has a colour of its own."""
    colours = np.random.default_rng(0).uniform(20, 235, (max(places) + 1, 3))
    return (colours[places][:, None, None] + rng.normal(0, 6, (len(places), 32, 32, 3))).clip(0, 255).astype("uint8")


@pytest.mark.parametrize("smaller", [4, 6, 8])
def test_a_scene_is_held_out_whole(smaller):
    rng = np.random.default_rng(smaller)
    places = rng.permutation(np.arange(16) < smaller).astype(int)
    held = held_out_rows(list(scenes(places, rng)))
    assert len(held) == smaller and len(set(places[held])) == 1


@pytest.mark.parametrize("seed", range(4))
def test_a_scene_is_held_out_whole_despite_colour_jitter(seed):
    rng = np.random.default_rng(seed)
    places = rng.permutation(np.arange(16) < 6).astype(int)
    # The two scenes have the same colours, and differ only in how much of the image the darker one covers.
    dark = np.arange(32)[:, None, None] < np.array([12, 16])[places, None, None, None]
    images = np.where(dark, 70, 130) + rng.normal(0, 12, (16, 32, 32, 3))
    held = held_out_rows(list(images * rng.uniform(0.6, 1.4, (16, 1, 1, 3))))
    assert len(held) == 6 and len(set(places[held])) == 1


@pytest.mark.parametrize("count", range(1, 12))
def test_a_quarter_to_a_half_is_held_out_even_of_equal_images(count):
    held = held_out_rows([np.full((5, 9, 1), 7.0)] * count)
    assert count // 4 <= len(set(held)) == len(held) <= (count // 2 if count >= 4 else 0)


@pytest.mark.parametrize(("count", "frames"), [(2, 100), (3, 50), (4, 64)])
def test_most_held_out_frames_are_of_a_video_that_is_held_out_whole(count, frames):
    rng = np.random.default_rng(count)
    places = rng.permutation(np.arange(count * frames) // frames)
    held = held_out_rows(list(scenes(places, rng)))
    assert np.isin(places[held], np.delete(places, held), invert=True).mean() >= 0.5


def test_a_large_class_keeps_its_dark_and_its_light_kind_on_both_sides():
    rng = np.random.default_rng(0)
    light = np.arange(160) % 2 == 1
    # Each image has colours of its own, and a fifth of it is black or white.
    images = rng.integers(256, size=(160, 5, 4, 3), dtype="uint8")
    images[:, 0] = 255 * light[:, None, None]
    held = held_out_rows(list(images))
    assert 36 <= len(set(held)) == len(held) <= 80
    assert 0.25 < light[held].mean() < 0.75


def test_a_model_that_only_remembers_scenes_is_not_sure_of_new_ones():
    rng, model = np.random.default_rng(0), make_model()
    model.adapt(scenes(np.arange(48) // 8, rng), np.arange(48) // 16, verbose=0)
    assert model.adaptation.held_out_accuracy < 0.7
    assert model.predict(scenes(np.arange(6, 36), rng), verbose=0).max(axis=1).mean() < 0.6
