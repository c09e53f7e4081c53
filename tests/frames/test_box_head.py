"""What a model learns from frames."""

import dataclasses

import keras
import numpy as np
import pytest
from conftest import like, values
from drawn_frames import Crops, bank_of, drawn_frames, iou, labelled
from scipy import ndimage, special

from keras_compnet.frames import fitting as box_head
from keras_compnet.frames import mask_fitting as mask_head
from keras_compnet.frames import pseudo_masks
from keras_compnet.frames.copy_paste import CopyPaste
from keras_compnet.frames.depth_fitting import choose_order_prior
from keras_compnet.frames.depth_order import LEVEL_GROUND
from keras_compnet.frames.mask_fitting import Truth
from keras_compnet.frames.mask_head import GRID, MARGIN
from keras_compnet.frames.sampling import InstanceSampler
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.structures import geometry


def copy_paste_of(bank, rng):
    masks = [geometry.coverage(one.box, geometry.bounds(one.pixels), one.pixels.shape[:2]) for one in bank.objects]
    clear = np.array([one.grade <= 0 for one in bank.objects])
    return CopyPaste(bank, [mask.astype("float32") for mask in masks], clear, LEVEL_GROUND, OwnPictures(), rng)


def test_a_sample_tells_its_true_masks(monkeypatch):
    monkeypatch.setattr("keras_compnet.frames.clutter.relit", lambda pixels, *_: pixels)
    # These masks are whole boxes, whose rim of background would rightly be pasted over.
    monkeypatch.setattr("keras_compnet.frames.clutter.trimmed", lambda crop, mask: mask)
    bank, rng = bank_of(drawn_frames(6, 10)), np.random.default_rng(0)
    copy_paste, pixels = copy_paste_of(bank, rng), bank.objects[0].pixels
    same, changed, grew = [], [], []
    for sample in (copy_paste.sample(0) for _ in range(80)):
        grew.append(geometry.growth(sample.box, sample.whole).max() > 0.15)
        if sample.pixels.shape == pixels.shape:
            assert sample.visible_only or not grew[-1]
            seen = ndimage.binary_erosion(sample.visible > 0.99, iterations=2)
            errors = [np.abs(sample.pixels - pixels[:, ::step].astype(int)).max(axis=-1) for step in (1, -1)]
            error = min(errors, key=lambda one: one[seen].sum())
            same, changed = [*same, *error[seen]], [*changed, *error[sample.hidden > 0.99]]
    assert max(same) <= 2 and np.median(changed) > 30 and 0.1 < np.mean(grew) < 0.6


def test_an_occluded_object_teaches_only_what_is_known_of_it():
    bank = bank_of(drawn_frames(6, 10))
    row = next(row for row, one in enumerate(bank.objects) if one.grade == 1)
    sample = copy_paste_of(bank, np.random.default_rng(0)).sample(row)
    flagged, graded = (Truth.of(sample, 1, highest) for highest in (1, 2))
    assert not flagged.hidden.any() and flagged.unsure[16, 16] == 1 and flagged.unsure[0, 0] == 0
    assert flagged.above.tolist() == [1, -1] and graded.above.tolist() == [1, 0]
    assert Truth.of(sample._replace(visible_only=True), 1, 1).cut.tolist() == [-1] * 4


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("count", [1, 12])
def test_boxes_of_any_size_and_place_make_masks_and_samples(count):
    rng, sampler = np.random.default_rng(0), InstanceSampler(3, 0, False)
    sampler.add(0, labelled(np.zeros((9, 9, 3), "uint8"), np.array([[0.0, 0, 9, 9]]), -1), np.zeros(1, int))
    for number in range(1, count):
        corners = rng.uniform(-3, 20, (4, 2))
        boxes = np.hstack([corners, np.maximum(corners, 0) + np.exp(rng.uniform(-1.5, 4, (4, 2)))])
        image = rng.integers(0, 256, (22, 30, 3), dtype=np.uint8)
        sampler.add(number, labelled(image, boxes, -1), rng.integers(3, size=4))
    bank = sampler.bank((), np.arange(3))
    grids = [np.zeros((side, side, 2)) for side in (32, 16, 8)]
    for one in pseudo_masks.pseudo_masks(bank.objects, [grids] * len(bank.objects), rng):
        assert np.isfinite(one.odds).all() and np.isfinite(one.typicality).all()
    for sample in map(copy_paste_of(bank, rng).sample, rng.integers(len(bank.objects), size=150)):
        planes = box_head.layout_of([sample]).planes(LEVEL_GROUND)
        assert all(np.isfinite(part).all() for part in (planes, *Truth.of(sample, 1, 1)))


def test_masks_and_unoccluded_objects_are_found_from_ungraded_boxes():
    frames = drawn_frames(8, 24, size=(64, 80))
    crops = bank_of(frames, graded=False, masks=True).objects
    crops = [one for one in crops if one.mask is not None]
    contexts = [geometry.grown(one.box, MARGIN) for one in crops]
    grids = [
        [geometry.crop(one.pixels, box, (side, side)) / 128 - 1 for side in (32, 16, 8)]
        for one, box in zip(crops, contexts, strict=True)
    ]
    found = pseudo_masks.pseudo_masks([one._replace(mask=None) for one in crops], grids, np.random.default_rng(0))
    clear = box_head.clear_objects(crops, np.array([one.typicality for one in found]))
    covers = {
        mask.sum(): cover for one in frames for mask, cover in zip(one.outlines & ~one.hidden, one.cover, strict=True)
    }
    cover = np.array([covers[one.mask.sum()] for one in crops])
    assert cover[clear].mean() < cover[~clear].mean() / 2
    truths = [geometry.crop(one.mask, box, pseudo_masks.SIZE) > 0.5 for one, box in zip(crops, contexts, strict=True)]
    ellipse = np.hypot(*np.mgrid[-23.5:24, -23.5:24]) < 16
    ours, plain = np.mean([(iou(x.odds > 0, y), iou(ellipse, y)) for x, y in zip(found, truths, strict=True)], axis=0)
    assert ours > plain + 0.08


def test_the_loss_is_that_of_a_float64_reference():
    rng, shape = np.random.default_rng(0), (3, *GRID)
    logits, edges, shares = rng.normal(size=(*shape, 3)), rng.normal(size=(3, 8)), rng.dirichlet([1] * 3, shape)
    box = np.zeros(shape)
    box[1:, 5:20, 8:30] = 1
    rows = rng.integers(-1, 2, (3, 4)), rng.normal(size=(3, 4)), rng.integers(-1, 2, (3, 2))
    truth = Truth(shares[..., 1], shares[..., 2], rng.random(shape), rng.random(shape) + 0.1, box, *rows)

    def crossentropy(truth, odds):
        return np.mean(np.where(truth < 0, 0, -special.log_expit(np.where(truth > 0, odds, -odds))), axis=1)

    background, visible, hidden = np.moveaxis(special.softmax(logits, axis=-1), -1, 0)
    chances = np.stack([background + truth.unsure * hidden, visible, hidden], axis=-1)
    expected = np.mean(-truth.weight * (shares * np.log(chances)).sum(axis=-1), axis=(1, 2))
    for axis in (1, 2):
        expected[1:] -= 0.05 * np.log((1 - background)[1:, 5:20, 8:30].max(axis) + 0.01).sum(axis=1) / GRID[0]
    odds = np.log(hidden.sum(axis=(1, 2)) / visible.sum(axis=(1, 2)))[:, None] - special.logit([0.08, 0.4])
    errors = np.mean((truth.cut == 1) * np.abs(edges[:, 4:] - truth.deltas), axis=1)
    expected += mask_head._GRADE_WEIGHT * crossentropy(truth.above, 2 * odds)
    expected += 0.25 * (crossentropy(truth.cut, edges[:, :4]) + 3 * errors)
    tensors = [keras.ops.convert_to_tensor(one.astype("float32")) for one in (logits, edges, *truth)]
    np.testing.assert_allclose(values(mask_head.loss_of(*tensors[:2], Truth(*tensors[2:]))), expected, rtol=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifier_learns_the_classes_that_have_enough_samples(classes):
    labels = np.append(np.arange(150) % classes, [3] * 5)
    features = np.column_stack([np.random.default_rng(0).normal(0, 0.1, (155, 4)) + np.eye(4)[labels], np.ones(155)])
    kernel, known = mask_head.fit_classifier(features, labels, 4)
    assert known.tolist() == [1, 1, classes == 3, 0]
    assert np.array_equal((features @ kernel[:classes].T).argmax(axis=1)[:150], labels[:150])


@pytest.mark.every_backend
@pytest.mark.slow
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
def test_the_lower_box_is_taken_as_nearer_unless_noisy_odds_speak_against_it(edge):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 30, (400, 2, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(30, 60, corners.shape)], axis=-1)
    first = rng.random(400) < 0.5 if edge is None else boxes[:, 0, edge] > boxes[:, 1, edge]
    # Calibrated log odds, of the wrong sign one time in five.
    odds = np.where(first, 1, -1) * 1.4 + rng.normal(0, np.sqrt(2.8), 400)
    assert np.array_equal(choose_order_prior(boxes, odds), LEVEL_GROUND * (edge == 3))
    assert np.array_equal(choose_order_prior(boxes, 0 * odds), LEVEL_GROUND)


def test_an_object_that_the_frame_cuts_teaches_how_far_it_goes_on_if_the_labels_say():
    boxes = np.array([[0.0, 5, 20, 25], [60, 30, 79, 59], [-10, 30, 20, 50], [60, 2, 80, 22]])
    frame = dataclasses.replace(labelled(np.zeros((60, 80, 3), "uint8"), boxes, 0), truncation=[0.5, 0.75, 0.9, np.nan])
    (sampler := InstanceSampler(4, 0, False)).add(0, frame, np.arange(4))
    bank = sampler.bank((), np.arange(4))
    expected = [[1, 0, 0, 0], [0, 0, 1, 1], [0.5, 0, 0, 0], [0, 0, np.nan, 0]]
    np.testing.assert_allclose([one.beyond for one in bank.objects], expected)
    copy_paste = copy_paste_of(bank, np.random.default_rng(0))
    copy_paste.clear[:] = False
    for row, edges in enumerate([[0, 0, 0, 1], [0, 0, 1, 1], [0, 0, 0, 1], [-1, 0, 0, 0]]):
        cuts = np.array([np.sort(Truth.of(copy_paste.sample(row), 1, 1).cut) for _ in range(20)])
        assert np.median(cuts, axis=0).tolist() == edges and (np.abs(cuts).max(axis=1) == 1).all()
