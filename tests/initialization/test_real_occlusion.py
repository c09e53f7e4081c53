"""Occluders that are objects of a known class, and objects that look like occluders."""

import numpy as np
import pytest
from conftest import draw_stripes, make_model
from sklearn.metrics import roc_auc_score

from keras_compnet.synthetic.neighbours import neighbour


def on_grey(count, seed):
    """Stripes in the left half."""
    images, labels = draw_stripes(count, seed=seed)
    images[:, :, 16:] = 128
    return images, labels


def adapted(data, **options):
    model = make_model(**options)
    model.adapt(*data, verbose=0)
    return model


@pytest.fixture(scope="module")
def model():
    return adapted(on_grey(48, 0))


def test_the_hidden_share_is_that_of_the_object_and_not_of_the_crop(model):
    images, columns = on_grey(12, 1)[0], np.broadcast_to(np.arange(32), (12, 32, 32))
    presence = model.explain(images).presence
    assert presence[..., :3].mean() > 0.8 and presence[..., 5:].mean() < 0.2
    left = columns < 16
    over_object, over_ground = (model.explain(images, hidden=mask).occluded_fraction.mean() for mask in (left, ~left))
    assert over_object > 0.75 and over_ground < 0.35


def test_an_object_of_the_same_class_in_front_counts_as_an_occluder(model):
    (images, _), rng = on_grey(60, 1), np.random.default_rng(0)
    pasted = [neighbour(front, 0.5, rng) for front in np.roll(images, 3, axis=0)]
    behind = np.stack(
        [np.where(mask[..., None], front, one) for (mask, front), one in zip(pasted, images, strict=True)]
    )
    shares = model.explain(np.concatenate([images, behind])).occluded_fraction
    assert roc_auc_score(np.arange(120) >= 60, shares) > 0.95 and shares[:60].mean() < 0.1 < shares[60:].mean()


@pytest.mark.parametrize("cover", [0.15, 0.45, 0.75])
def test_a_neighbour_hides_what_is_asked_and_leaves_the_top(cover):
    rng = np.random.default_rng(0)
    masks = np.stack([neighbour(np.zeros((40, 60, 3), "uint8"), cover, rng)[0] for _ in range(40)])
    assert np.median(abs(masks.mean(axis=(1, 2)) - cover)) < 0.05 and masks[:, :8].mean() < masks[:, -8:].mean()


def test_a_class_that_looks_like_an_occluder_is_still_learnt():
    (images, labels), (test, wanted) = draw_stripes(), draw_stripes(30, seed=1)
    images[labels == 0, 4:28, 4:28] = test[wanted == 0, 4:28, 4:28] = 255
    found = adapted((images, labels)).explain(test)
    assert (found.labels == wanted).all() and found.occluded_fraction[wanted == 0].mean() < 0.3
