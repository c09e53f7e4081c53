"""What a model learns from frames."""

import numpy as np
import pytest
from conftest import like, values
from drawn_frames import Crops, drawn_frames
from scipy import ndimage, special

from keras_compnet.data.instances import InstanceSampler
from keras_compnet.layers.depth_order import FEATURES, layout_features
from keras_compnet.layers.mask_head import MaskHead
from keras_compnet.layers.shape_priors import PLAIN_SHAPE
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.structures import geometry
from keras_compnet.training import box_head, mask_head
from keras_compnet.training.copy_paste import CopyPaste


def copy_paste_of(bank, rng):
    return CopyPaste(bank, [PLAIN_SHAPE] * len(bank.objects), np.ones(FEATURES), OwnPictures(), rng)


def test_a_sample_tells_thetrue_masks():
    bank, rng = Crops(drawn_frames(6, 10)).instance_bank, np.random.default_rng(0)
    copy_paste = copy_paste_of(bank, rng)
    same, changed, grew = [], [], []
    for sample in (copy_paste.sample(0) for _ in range(60)):
        pixels = bank.objects[0].pixels
        grew.append(geometry.growth(sample.box, sample.whole).max() > 0.15)
        if sample.pixels.shape == pixels.shape:
            seen = ndimage.binary_erosion((sample.amodal > 0.99) & (sample.hidden == 0), iterations=2)
            errors = [np.abs(sample.pixels - pixels[:, ::step].astype(int)).max(axis=-1) for step in (1, -1)]
            error = min(errors, key=lambda one: one[seen].sum())
            same, changed = [*same, *error[seen]], [*changed, *error[sample.hidden * sample.amodal > 0.99]]
    assert max(same) <= 2 and np.median(changed) > 30 and 0.15 < np.mean(grew) < 0.6


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_boxes_of_any_size_and_place_make_samples():
    rng, sampler = np.random.default_rng(0), InstanceSampler(3, 0)
    for number in range(12):
        corners = rng.uniform(-3, 20, (4, 2))
        boxes = np.hstack([corners, np.maximum(corners, 0) + np.exp(rng.uniform(-1.5, 4, (4, 2)))])
        image = rng.integers(0, 256, (22, 30, 3), dtype=np.uint8)
        sampler.add(number, image, boxes, rng.integers(3, size=4), np.full(4, -1), np.ones(4, bool))
    bank = sampler.bank((), np.arange(3))
    copy_paste = copy_paste_of(bank, rng)
    for sample in map(copy_paste.sample, rng.integers(len(bank.objects), size=150)):
        assert np.isfinite(box_head.true_masks(sample)).all() and np.isfinite(geometry.growth(*sample[1:3])).all()


@pytest.mark.traced
def test_the_mask_head_learns_what_is_hidden_and_which_edge_cuts(monkeypatch):
    rng = np.random.default_rng(0)
    hidden, sides = rng.random((192, 7, 7, 1)).repeat(2, 1).repeat(2, 2) < 0.3, np.eye(5)[rng.integers(5, size=192), :4]
    inputs = [2 * hidden - 1.0, np.tile(3 * sides[:, None, None], (1, 7, 7, 2)), np.zeros((192, 14, 14, 3))]
    inputs[0] = inputs[0].repeat(6, axis=-1)
    monkeypatch.setattr(mask_head, "_EPOCHS", 16)
    head, masks = MaskHead((6, 8)), np.concatenate([hidden, hidden | True], axis=-1)
    head.set_weights(mask_head.fit_mask_head(inputs, masks, 0.6 * sides, rng))
    odds, truncation, deltas = map(values, head([one.astype("float32") for one in inputs]))
    assert np.mean((odds > 0) == hidden[..., 0]) > 0.97 and np.mean((truncation > 0) == sides) > 0.97
    assert np.expm1(np.median(deltas[sides > 0])) == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifier_learns_the_classes_that_have_enough_samples(classes):
    labels = np.append(np.arange(150) % classes, [3] * 5)
    features = np.column_stack([np.random.default_rng(0).normal(0, 0.1, (155, 4)) + np.eye(4)[labels], np.ones(155)])
    kernel, known = mask_head.fit_classifier(features, labels, 4)
    assert known.tolist() == [1, 1, classes == 3, 0]
    assert np.array_equal((features @ kernel[:classes].T).argmax(axis=1)[:150], labels[:150])


@pytest.mark.every_backend
def test_a_trained_backbone_reads_the_frames_again(adapted_model, few_samples):
    crops, model = Crops(drawn_frames(5, 8)), like(adapted_model, trainable_backbone=True, restoration_weight=0)
    model.learn_scenes(crops, verbose=0)
    before = values(model.box_head.fine.axes)
    model.compile()
    model.train_on_batch(*crops[0])
    with pytest.warns(UserWarning, match="recalibrate"), pytest.warns(UserWarning, match="`learn_scenes` again"):
        model.explain_boxes(np.full((20, 30, 3), 99, np.uint8), [[1, 1, 9, 9]])
    model.recalibrate(crops, verbose=0)
    assert not np.array_equal(values(model.box_head.fine.axes), before) and not values(model.box_head.stale)


@pytest.mark.parametrize("edge", [0, 3, None])
def test_a_rule_of_order_is_learnt_from_noisy_odds_only_if_there_is_one(edge):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 30, (400, 2, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(30, 60, corners.shape)], axis=-1)
    first = rng.random(400) < 0.5 if edge is None else boxes[:, 0, edge] > boxes[:, 1, edge]
    # Calibrated log odds, of the wrong sign one time in five.
    odds = np.where(first, 1, -1) * 1.4 + rng.normal(0, np.sqrt(2.8), 400)
    belief = special.expit(layout_features(boxes[:, 0], boxes[:, 1]) @ box_head.fit_order_prior(boxes, odds))
    assert (belief == 0.5).all() if edge is None else np.mean((belief > 0.5) == first) > 0.93
