"""The occluders of a training step."""

import keras
import numpy as np
import pytest
from conftest import draw_stripes, values
from scipy import ndimage

from keras_compnet.occlusion.batched import BatchOccluder
from keras_compnet.occlusion.pictures import OwnPictures, load_occluders

SIZE = 40, 56
IMAGES = draw_stripes(400, size=SIZE)[0].astype("float32")


def run(occluder, images=IMAGES, step=0.0, crop=False):
    return [values(part) for part in occluder(keras.ops.convert_to_tensor(images), step, crop)]


@pytest.fixture(scope="module")
def occluder():
    return BatchOccluder(SIZE, 0.75, OwnPictures(), 0)


@pytest.mark.parametrize("crop", [False, True])
def test_the_mask_is_the_pixels_that_changed(occluder, crop):
    clean, occluded, masks = run(occluder, crop=crop)
    changed = (clean != occluded).any(axis=-1)
    assert not (changed & (masks == 0)).any() and changed.sum() > 0.999 * masks.sum()
    assert occluded.min() >= 0 and occluded.max() <= 255.001 and (clean == IMAGES).all() != crop


def test_three_in_four_are_occluded_by_solid_and_by_diffuse_shapes(occluder):
    masks = np.concatenate([run(occluder, step=float(step))[2] for step in range(4)])
    covers = masks.mean(axis=(1, 2))
    assert np.mean(covers > 0) == pytest.approx(0.75, abs=0.06)
    assert np.quantile(covers[covers > 0], [0.1, 0.5, 0.9]) == pytest.approx([0.18, 0.48, 0.8], abs=0.08)
    pieces = np.array([ndimage.label(mask)[1] + ndimage.label(1 - mask)[1] for mask in masks[covers > 0]])
    assert 0.35 < np.mean(pieces > 6) < 0.55  # A quarter is foliage, and 44 in 160 of the rest are bars or speckle.


def test_a_draw_depends_on_the_step_and_the_seed_and_not_on_how_a_batch_is_split(occluder):
    whole = run(occluder, IMAGES[:8])[1]
    np.testing.assert_allclose(
        np.concatenate([run(occluder, half)[1] for half in np.split(IMAGES[:8], 2)]), whole, atol=1e-3
    )
    assert np.abs(run(occluder, IMAGES[:8], 1.0)[1] - whole).mean() > 5
    assert np.abs(run(BatchOccluder(SIZE, 0.75, OwnPictures(), 1), IMAGES[:8])[1] - whole).mean() > 5
    assert run(occluder, IMAGES[:1])[1].shape == (1, *SIZE, 3)


def test_half_of_the_occluders_are_the_users_own_in_their_own_colours():
    texture, cutout = np.full((9, 9, 3), (250, 0, 250), "uint8"), np.full((20, 20, 4), (0, 250, 0, 255), "uint8")
    cutout[:8, :8, 3] = 0
    _, occluded, masks = run(BatchOccluder(SIZE, 1.0, load_occluders([texture, cutout]), 0))
    for colour in (texture[0, 0], cutout[0, 0, :3]):
        matching = (np.abs(occluded - colour).max(axis=-1) < 2).sum(axis=(1, 2))
        assert np.mean(matching > 0.7 * masks.sum(axis=(1, 2))) == pytest.approx(0.25, abs=0.07)
