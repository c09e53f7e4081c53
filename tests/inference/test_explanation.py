"""The calibrated map and the unknown score."""

import numpy as np
import pytest
import reference
from conftest import draw_stripes, make_model, parameters, values
from keras import ops
from sklearn.metrics import roc_auc_score

from keras_compnet._core import math


def test_first_maximum_breaks_ties_as_argmax_does():
    scores = np.random.default_rng(0).integers(-2, 1, (50, 3, 4)).astype("float32")
    np.testing.assert_array_equal(values(math.first_maximum(ops.array(scores))), np.eye(4)[scores.argmax(axis=-1)])


def test_first_maximum_picks_one_even_if_no_value_equals_the_maximum():
    assert values(math.first_maximum(ops.array([[np.nan] * 3]))).sum() == 1


def test_the_map_finds_an_occluder_and_leaves_a_clean_image(adapted_model):
    clean = draw_stripes(seed=1)[0]
    mask = np.zeros(clean.shape[:3], bool)
    mask[::2, :16] = mask[1::2, :, 16:] = True
    occlusion = adapted_model.explain(np.where(mask[..., None], 255, clean)).occlusion
    assert roc_auc_score(mask.ravel(), occlusion.ravel()) > 0.95 and np.mean((occlusion > 0.5) == mask) > 0.85
    assert adapted_model.explain(clean).occluded_fraction.mean() < 0.1


# So that an explanation shows the very evidence and map that the score is made from.
PLAIN = {"discriminant": False, "learn_presence": False}


@pytest.mark.parametrize("sparse", [None, 6])
def test_the_unknown_score_matches_its_equation(drawn, sparse):
    model = make_model(feature_layers="coarse", whiten=False, kernels_per_class=sparse, **PLAIN)
    model.adapt(*drawn, verbose=0)
    images = drawn[0][:6].copy()
    images[:3, :12] = 255
    found, (directions, _, alpha, _) = model.explain(images), parameters(model.heads[0])
    features = reference.unit(model.extractor.predict_on_batch(images.astype("float32")))
    for row, (label, mixture) in enumerate(zip(found.labels, found.mixtures, strict=True)):
        used = values(model.heads[0].mixtures.support)[label].astype(int) if sparse else slice(None)
        expected = alpha[:, :, label, mixture] @ directions.T[used]
        seen, expected = (reference.unit(np.tensordot(found.evidence[row], x)) for x in (features[row], expected))
        excused = values(model.head.novelty.allowance) * found.occluded_fraction[row]
        assert found.unknown_score[row] == pytest.approx(1 - seen @ expected - excused, abs=1e-3)
    assert model.explain(images, hidden=np.ones(images.shape[:3], bool)).unknown_score.min() > 1
