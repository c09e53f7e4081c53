"""`explain_boxes`."""

import tracemalloc
import types
from pathlib import Path

import keras
import numpy as np
import pytest
from conftest import copy_of, like, make_model, values
from drawn_frames import crops_of, drawn_frames, iou

from keras_compnet import plots
from keras_compnet.frames import frame_pass as frames
from keras_compnet.frames.depth_order import DepthOrder
from keras_compnet.frames.inputs import checked_masks
from keras_compnet.structures import geometry


def partly_hidden(drawn):
    return [one for one in drawn_frames(1, drawn, size=(64, 72)) if 0.25 < one.cover[0] < 0.6]


@pytest.fixture(scope="module")
def pairs():
    return partly_hidden(30)[:6]


@pytest.mark.traced
def test_masks_are_learnt_from_boxes_alone(framed, adapted_model):
    """This backbone is random, so test_real_frames.py and benchmarks/accuracy.py measure the rest."""
    # One hidden part's IoU is anywhere from 0 to 0.7, so the mean needs some fifty.
    pairs, scores = partly_hidden(120), []
    for model in (adapted_model, framed):
        found = [model.explain_boxes(one.image, one.boxes, one.labels) for one in pairs]
        rows = [
            (iou(x.amodal_masks[0], one.outlines[0]), -np.abs(x.occluded_fraction - one.cover).mean())
            for x, one in zip(found, pairs, strict=True)
        ]
        scores.append(np.mean(rows, axis=0))
    assert (scores[1] > scores[0] + 0.03).all(), scores
    assert np.mean([iou(x.hidden_masks[0], one.hidden[0]) for x, one in zip(found, pairs, strict=True)]) > 0.4
    for x in found:
        assert np.array_equal(x.visible_masks ^ x.hidden_masks, x.amodal_masks)
        assert np.array_equal(x.amodal_boxes, x.boxes)


@pytest.mark.parametrize("name", ["framed", "adapted_model"])
@pytest.mark.slow_variants
def test_given_masks_are_kept_and_completed(name, pairs, request):
    model, errors = request.getfixturevalue(name), []
    for one in pairs:
        visible = one.outlines & ~one.hidden
        detections = types.SimpleNamespace(xyxy=one.boxes, mask=visible)
        found, plain = (model.explain_boxes(one.image, boxes, one.labels) for boxes in (detections, one.boxes))
        assert np.array_equal(found.visible_masks, visible) and not (found.hidden_masks & visible).any()
        errors.append([np.abs(x.occluded_fraction - one.cover).mean() for x in (found, plain)])
    assert np.less(*np.mean(errors, axis=0))
    partly = model.explain_boxes(one.image, one.boxes, masks=255 * np.stack([visible[0], 0 * visible[1]]))
    assert np.array_equal(partly.visible_masks[0], visible[0]) and partly.amodal_masks[1].any()


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.ones((1, 8, 8)), r"shape \(1, 20, 30\)"),
        (np.linspace(0, 1, 600).reshape(1, 20, 30), "threshold them"),
        (np.full((1, 20, 30), np.nan), "threshold them"),
        (np.arange(600).reshape(1, 20, 30) > 590, r"masks\[0\], outside"),
    ],
)
def test_bad_masks_are_named(adapted_model, masks, message):
    with pytest.raises(ValueError, match=message):
        adapted_model.explain_boxes(GREY, BOX, masks=masks)


def test_a_box_that_is_too_small_to_read_is_not_called_hidden(framed):
    (model := copy_of(framed)).box_head.mask_head.maps_bias.assign([0, 0, 30.0])
    assert model.explain_boxes(GREY, [[3, 3, 5, 5], [10, 3, 25, 18]]).occluded_fraction.round(2).tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.traced
def test_the_order_of_the_list_and_the_batches_do_not_matter(framed):
    [frame] = drawn_frames(2, 1, 5)
    rows = np.array([3, 0, 4, 2, 1])
    first, second = (
        framed.explain_boxes(frame.image, frame.boxes),
        framed.explain_boxes(frame.image, frame.boxes[rows], batch_size=2),
    )
    np.testing.assert_allclose(first.occluded_fraction[rows], second.occluded_fraction, atol=1e-4)
    np.testing.assert_allclose(first.probabilities[rows], second.probabilities, atol=1e-3)
    assert first.occluded_by[rows].tolist() == [rows[at] if at >= 0 else -1 for at in second.occluded_by]


@pytest.mark.slow
def test_a_box_is_scored_as_its_crop_until_another_is_in_front(framed, pairs):
    frame, model = pairs[0], copy_of(framed)
    with_classifier = model.explain_boxes(frame.image, frame.boxes[:1])
    model.box_head.classifier.known.assign(np.zeros(3))
    model.box_head.depth_order.kernel.assign([99 * np.sign(frame.boxes[1, 0] - frame.boxes[0, 0]), 0, 0, 0, 0])
    crops, alone = model.explain(crops_of(frame.image, frame.boxes)), model.explain_boxes(frame.image, frame.boxes[:1])
    together = model.explain_boxes(frame.image, frame.boxes)
    assert together.occluded_by.tolist() == [1, -1]
    np.testing.assert_allclose([alone.probabilities[0], together.probabilities[1]], crops.probabilities, atol=1e-4)
    assert np.abs(np.log(with_classifier.probabilities / alone.probabilities)).max() > 0.01
    assert abs(together.unknown_score[0] - crops.unknown_score[0]) > 1e-3


def test_a_visible_box_grows_over_what_hides_it_and_the_frame_is_no_occluder(framed, monkeypatch):
    monkeypatch.setattr(frames, "_MAX_CORRECTION", 0.0)
    framed = copy_of(framed)
    head = framed.box_head.mask_head
    head.set_weights([0 * weight for weight in head.get_weights()])
    # Nothing is hidden, and each object goes on to the right by its box's width.
    head.maps_bias.assign([-9, 9, -9.0])
    head.edges_bias.assign([-2.2, -9, 2.2, -9, *[4 * np.log(2)] * 4])
    image = np.full((70, 100, 3), 99, np.uint8)
    boxes = [[10, 2, 30, 20], [80, 25, 100, 45], [70, 50, 110, 68], [70, 2, 90, 20]]
    whole, visible = (framed.explain_boxes(image, boxes, ["b"] * 4, visible_only=mode) for mode in (False, True))
    assert whole.truncated_fraction == pytest.approx([0, 0.5, 0.25, 0], abs=1e-5)
    assert visible.truncated_fraction == pytest.approx([0, 0.5, 0.25, 0.25], abs=1e-5)
    assert visible.amodal_boxes.round(3).tolist() == [[10, 2, 50, 20], boxes[1], boxes[2], [70, 2, 100, 20]]
    assert visible.hidden_masks[0, 5:15, 32:45].all() and not visible.hidden_masks[0, :, :29].any()
    # By default, the boxes are of the kind that it learnt from.
    assert not framed.explain_boxes(image, boxes).occluded_fraction.round(2).any()
    framed.box_head.visible_only.assign(1.0)
    assert framed.explain_boxes(image, boxes).occluded_fraction == pytest.approx([0.5, 0, 0, 1 / 3], abs=0.02)


@pytest.mark.slow
def test_a_wrong_label_reads_as_more_hidden(framed):
    frames = drawn_frames(4, 4, 1)
    right, wrong = (
        np.mean([framed.explain_boxes(x.image, x.boxes, (x.labels + step) % 3).occluded_fraction for x in frames])
        for step in (0, 1)
    )
    assert wrong > right + 0.03


def test_explain_judges_the_given_class(adapted_model, drawn):
    images, labels = drawn[0][:3], drawn[1][:3]
    own, given = (adapted_model.explain(images, labels=x, batch_size=2) for x in (None, [0, -1, 0]))
    assert own.labels.tolist() == given.labels.tolist() == labels.tolist()
    np.testing.assert_allclose(given.occlusion[:2], own.occlusion[:2], atol=1e-5)
    assert given.occluded_fraction[2] > own.occluded_fraction[2] + 0.3
    np.testing.assert_allclose(adapted_model.explain(images, labels=[*"aba"]).occlusion, given.occlusion, atol=1e-5)
    for labels, message in [
        ([0], "each image"),
        ([0] * 4, "each image"),
        ([0, 1, 3], "range"),
        ([*"abd"], "one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            adapted_model.explain(images, labels=labels)


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_a_model_that_saw_only_crops_explains_boxes_too(adapted_model, drawn, keep_aspect):
    model, frame = like(adapted_model, keep_aspect=keep_aspect), np.hstack(drawn[0][:2])
    frame[:, 20:32] = drawn[0][1][:, 20:]
    boxes = types.SimpleNamespace(xyxy=np.array([[0, 0, 32, 32], [20, 0, 64, 32], [3.1, 3.1, 3.3, 9]]))
    found = model.explain_boxes(frame, boxes)
    assert found.labels[:2].tolist() == [0, 1] and found.occluded_by[0] == 1 and 0.2 < found.occluded_fraction[0] < 0.6
    with pytest.warns(UserWarning, match="seen no frames"):
        assert np.array_equal(model.explain_boxes(frame, boxes, visible_only=True).amodal_boxes, boxes.xyxy)


@pytest.mark.parametrize("masked", [False, True])
def test_a_box_of_no_area_is_not_known_and_leaves_the_others_their_rows(framed, pairs, masked):
    one, rows = pairs[0], [1, 3]
    boxes = np.array([[9, 9, 9, 30], one.boxes[0], [500, 0, 520, 20], one.boxes[1]])
    masks = (one.outlines & ~one.hidden)[[0, 0, 0, 1]] & np.isin(range(4), rows)[:, None, None] & masked
    found = framed.explain_boxes(one.image, boxes, [0, one.labels[0], 0, one.labels[1]], masks=masks)
    plain = framed.explain_boxes(one.image, one.boxes, one.labels, masks=masks[rows])
    assert found.known.tolist() == [False, True, False, True] and np.isnan(found.occluded_fraction[::2]).all()
    # Without masks, this small model may get the order wrong. Either way it must name the row that it was given.
    orders = {(1, -1): [-1, 3, -1, -1]} | ({} if masked else {(-1, 0): [-1, -1, -1, 1]})
    assert found.occluded_by.tolist() == orders[*plain.occluded_by.tolist()] and not found.amodal_masks[::2].any()
    np.testing.assert_allclose(found.occluded_fraction[rows], plain.occluded_fraction, atol=1e-5)
    assert len(plots.frame(framed, one.image, found).axes[0].texts) == 2
    assert not framed.explain_boxes(one.image, boxes[:1], masks=masks[1:2]).known.any()


@pytest.mark.traced
@pytest.mark.slow
def test_a_near_copy_or_a_false_box_around_an_object_hides_little_of_it(framed):
    unchecked, errors = make_model(check_boxes=False), []
    unchecked.set_weights(framed.get_weights())
    for one in drawn_frames(5, 12, 1, (96, 128)):
        strays = geometry.grown(
            one.boxes[0], np.array([[0, 0, 0, 0], [-0.04, -0.04, 0.04, 0.04], [0.8, 0.2, 0.8, 0.3]])
        )
        alone = framed.explain_boxes(one.image, one.boxes).occluded_fraction[0]
        errors.append(
            [abs(x.explain_boxes(one.image, strays).occluded_fraction[0] - alone) for x in (framed, unchecked)]
        )
    checked, plain = np.median(errors, axis=0)
    assert checked < 0.01 and plain > 0.05


def test_a_visible_box_is_never_all_hidden_and_what_lies_on_an_object_is_not_behind_it(framed):
    head = (model := copy_of(framed)).box_head.mask_head
    head.set_weights([0 * weight for weight in head.get_weights()])
    head.edges_bias.assign([-9.0] * 4 + [0] * 4)
    model.box_head.depth_order.kernel.assign([0, 0, 0, 20.0, 0])
    image, boxes = np.full((70, 100, 3), 99, np.uint8), [[30, 20, 44, 40], [10, 5, 70, 65]]
    head.maps_bias.assign([-9, 9, -9.0])
    found = model.explain_boxes(image, boxes, visible_only=True)
    assert found.occluded_fraction[0] < 0.02 and found.occluded_by[0] == -1
    head.maps_bias.assign([-9, 0, 3.0])
    whole, visible = (model.explain_boxes(image, boxes[:1], visible_only=x).occluded_fraction[0] for x in (False, True))
    assert whole > 0.95 and visible < 0.55


def test_boolean_masks_are_not_copied():
    masks = np.zeros((40, 1000, 1000), bool)
    masks[:, 5:25, 5:25] = True
    tracemalloc.start()
    checked = checked_masks(masks, np.tile([0.0, 0, 30, 30], (40, 1)), np.zeros((1000, 1000, 3), np.uint8))
    peak, _ = tracemalloc.get_traced_memory()[::-1]
    tracemalloc.stop()
    assert checked.shape == masks.shape and peak < masks.nbytes / 4


def test_no_boxes_give_no_rows(framed):
    found = framed.explain_boxes(np.zeros((20, 30, 3), np.uint8), [], [])
    shapes = found.probabilities.shape, found.occluded_by.shape, found.amodal_boxes.shape, found.hidden_masks.shape
    assert shapes == ((0, 3), (0,), (0, 4), (0, 20, 30))


GREY, BOX = np.full((20, 30, 3), 99, np.uint8), [[1, 1, 9, 9]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((GREY[None], BOX), "one RGB image"),
        ((GREY / 255, BOX), "0..255"),
        ((GREY * np.nan, BOX), "0..255"),
        ((GREY, BOX[0]), "rows of left"),
        ((GREY, BOX * 2001), "at most 2000"),
        ((GREY, [*BOX, [1, 1, np.inf, 9]]), r"finite edges. Received: boxes\[1\]"),
        ((GREY, [[9, 9, 4, 4]]), "width, height first"),
        ((GREY, [[30, 1, 40, 9]]), "in the frame, which is 30x20"),
        ((GREY, [[0.1, 0.1, 0.5, 0.9]]), "not in shares"),
        ((GREY, BOX, [0, 1]), "each of 1 boxes"),
    ],
)
def test_bad_input_is_named(adapted_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        adapted_model.explain_boxes(*arguments)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "get_weights"])
def test_what_was_learnt_is_saved(framed, pairs, name, tmp_path):
    if name.endswith(".keras"):
        framed.save(tmp_path / name)
        loaded = keras.saving.load_model(tmp_path / name)
    elif name == "get_weights":
        (loaded := make_model()).set_weights(framed.get_weights())
    else:
        framed.save_weights(tmp_path / name)
        (loaded := make_model()).load_weights(tmp_path / name)
    first, second = (vars(one.explain_boxes(*pairs[0][:2], visible_only=True)) for one in (framed, loaded))
    for key, value in first.items():
        assert value is second[key] is None or np.allclose(second[key], value, atol=1e-4), key


def test_weights_without_frames_replace_those_with_them(framed, adapted_model, tmp_path):
    adapted_model.save_weights(tmp_path / "crops.weights.h5")
    (model := copy_of(framed)).load_weights(tmp_path / "crops.weights.h5")
    np.testing.assert_equal(model.get_weights(), adapted_model.get_weights())


@pytest.mark.slow
def test_a_new_class_leaves_the_old_ones_their_masks_and_their_classifier(framed, drawn):
    [frame], fewer = drawn_frames(7, 1, 1), framed.remove_classes("a")
    more = fewer.add_classes(drawn[0][:8], ["d"] * 8, verbose=0)
    new, old = (values(one.box_head.mask_head.embeddings) for one in (more, framed))
    assert np.array_equal(new[:2], old[1:]) and old.any(axis=(1, 2)).all() and not new[2].any()
    assert np.isfinite(more.explain_boxes(GREY, BOX, ["d"]).occluded_fraction).all()

    def shift(model):
        """Of the log odds between the two old classes, by the auxiliary classifier."""
        both = model.explain_boxes(frame.image, frame.boxes), model.explain(crops_of(frame.image, frame.boxes))
        fused, plain = (np.log(one.probabilities[0, 0] / one.probabilities[0, 1]) for one in both)
        return 2 * fused - plain, plain

    (before, _), (after, plain) = shift(fewer), shift(more)
    assert after == pytest.approx(before, abs=0.02) and abs(after - plain) > 0.1


@pytest.mark.slow
def test_in_a_pile_each_box_meets_only_its_nearest_neighbours(framed, monkeypatch):
    pairs, call, rng = [], DepthOrder.call, np.random.default_rng(0)

    def counted(layer, own, neighbours, numbers, *kind):
        pairs.append(numbers.shape[0] * numbers.shape[1])
        return call(layer, own, neighbours, numbers, *kind)

    monkeypatch.setattr(DepthOrder, "call", counted)
    boxes = np.array([10, 10, 50, 50]) + rng.uniform(-9, 9, (64, 4))
    found = copy_of(framed).explain_boxes(rng.integers(0, 256, (60, 60, 3), "uint8"), boxes)
    assert 0 < sum(pairs) <= len(boxes) * frames.NEIGHBOURS
    assert np.mean(found.occluded_by >= 0) > 0.5 and (found.occluded_by != np.arange(64)).all()


@pytest.mark.every_backend
def test_a_copy_of_a_model_whose_coarse_head_sees_smaller_images_explains_boxes():
    model = keras.saving.load_model(Path(__file__).parents[1] / "golden" / "format_7" / "large_scenes.keras")
    [one], kept = drawn_frames(0, 1, 1), model.class_names[:2]
    assert values(model.box_head.context_size).tolist() == [128, 128]
    before, after = (each.explain_boxes(one.image, one.boxes, [kept[0]]) for each in (model, model.remove_classes(2)))
    np.testing.assert_allclose(after.amodal_maps, before.amodal_maps, atol=0.1)
    assert after.probabilities.shape == (1, 2)
