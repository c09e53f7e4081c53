import keras
import numpy as np
import pytest
from conftest import values
from scipy import special

from keras_compnet.frames.auxiliary_classifier import AuxiliaryClassifier
from keras_compnet.frames.box_crop import BoxCrop
from keras_compnet.frames.depth_order import DepthOrder, InstanceMasks, prior_odds
from keras_compnet.frames.mask_head import FAR_BOX, Layout
from keras_compnet.structures import geometry, letterbox


def tensors(*arrays):
    return [keras.ops.convert_to_tensor(np.asarray(one, "float32")) for one in arrays]


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only an export cuts crops in the graph")
def test_crops_in_the_graph_are_pillows_to_one_grey_level():
    rng = np.random.default_rng(0)
    frame, corners = rng.integers(0, 256, (90, 130, 3), "uint8"), rng.uniform(-15, 80, (24, 2))
    boxes = np.hstack([corners, np.maximum(corners, 0) + np.exp(rng.uniform(-1, 5, (24, 2)))]).astype("float32")
    sizes = np.where(rng.random((24, 1)) < 0.5, (16, 20), rng.integers(1, 16, (24, 2)))

    def across_and_then_down(box, size):
        top, bottom = geometry.whole_pixels(box)[1::2]
        narrow = geometry.crop(frame, np.array([box[0], top, box[2], bottom]), (bottom - top, size[1]))
        return geometry.crop(narrow, np.array([0, box[1] - top, size[1], box[3] - top]), size)

    def errors(crop):
        crops = [letterbox.pad(crop(*one), (16, 20)) for one in zip(boxes.astype(float), sizes, strict=True)]
        return np.abs(values(BoxCrop((16, 20))(*tensors(frame, boxes, sizes))) - crops)

    # Pillow rounds between its two passes, and its newer versions take a tall box down first.
    assert errors(across_and_then_down).mean() < 0.02
    assert errors(lambda box, size: geometry.crop(frame, box, size)).max() <= 1


@pytest.mark.parametrize("known", [[1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]])
def test_the_classifier_shares_out_only_what_the_head_gives_to_the_classes_that_it_knows(known):
    rng, layer, known = np.random.default_rng(0), AuxiliaryClassifier(4, (2, 1)), np.array(known, bool)
    kernel, logits, features = rng.normal(size=(4, 5)), rng.normal(0, 3, (6, 4)), rng.normal(size=(6, 5))
    layer.set_weights([kernel, known.astype(float)])
    expected = special.softmax(logits, axis=1)
    if known.any():
        fused = special.softmax((logits + features @ kernel.T)[:, known] / 2, axis=1)
        expected[:, known] = fused * expected[:, known].sum(axis=1, keepdims=True)
    np.testing.assert_allclose(special.softmax(values(layer(*tensors(logits, features))), axis=1), expected, atol=1e-5)


def test_the_front_box_takes_the_shared_pixels_but_a_duplicate_takes_none():
    def settled(boxes, hidden, prior):
        layer, own = DepthOrder(), [np.array(boxes), np.ones((2, 48, 48)), np.array(hidden)]
        layer.kernel.assign(np.full(5, prior, "float32"))
        others = InstanceMasks(*tensors(*(part[::-1, None].copy() for part in own)))
        found = layer(InstanceMasks(*tensors(*own)), others, *tensors([[1], [0]]))
        return values(found["hidden"]).mean(axis=(1, 2)), values(found["occluded_by"]).tolist()

    clear, front = np.zeros((48, 48)), np.array([30.0, 0, 90, 40])
    hidden, occluders = settled([[0, 0, 40, 40], front], [np.where(np.arange(48) >= 36, 0.99, clear + 0.01), clear], 0)
    assert occluders == [1, -1] and hidden == pytest.approx([0.257, 0], abs=0.005)
    hidden, occluders = settled([front, front + 0.2], [clear, clear], 1)
    assert occluders == [-1, -1] and not hidden.any()


def test_a_visible_box_all_within_a_lower_one_is_in_front_of_it():
    person, truck, lower_is_nearer = np.array([40.0, 30, 60, 80]), np.array([0.0, 0, 200, 90]), 2 * np.eye(5)[3]
    assert prior_odds(person, truck, lower_is_nearer, 0) < -1 and prior_odds(person, truck, lower_is_nearer, 1) > 2


def test_the_layout_draws_the_box_the_frame_and_the_neighbours_in_numpy_as_in_a_graph():
    box, neighbours = np.array([[8.0, 8, 40, 40]]), np.array([[[24, 24, 60, 60], [0, 0, 20, 20], FAR_BOX]])
    layout, prior = Layout(box, box, np.array([[3.0, 0, 99, 99]]), neighbours, np.zeros(1)), 9 * np.eye(5)[3]
    planes = layout.planes(prior)
    np.testing.assert_allclose(values(Layout(*tensors(*layout)).planes(*tensors(prior))), planes, atol=1e-4)
    # A cell is 1.5 pixels, from the frame's corner.
    front, behind, outside, in_box = np.moveaxis(planes[0, ..., :4], -1, 0)
    assert front[27, 27] > 0.99 and front[:16].max() < 0.01 and behind[6, 6] > 0.99 and behind[14:].max() < 0.01
    assert outside.sum() == pytest.approx(2 * 32) and in_box.sum() == pytest.approx((32 / 1.5) ** 2)


def test_a_mask_head_s_doubt_is_settled_by_the_order():
    layer, boxes = DepthOrder(), np.array([[0.0, 0, 40, 40], [20, 0, 60, 60]])
    layer.kernel.assign(9 * np.eye(5, dtype="float32")[3])
    own = [boxes, np.ones((2, 48, 48)) * [[[0.4]], [[1]]], np.ones((2, 48, 48)) * [[[0.3]], [[0.02]]]]
    others = InstanceMasks(*tensors(*(part[::-1, None].copy() for part in own)))
    found = layer(InstanceMasks(*tensors(*own)), others, *tensors([[1], [0]], [0, 0]))
    amodal, hidden = values(found["amodal"]), values(found["hidden"])
    assert amodal[0, :, 26:].min() > 0.75 and hidden[0, :, 26:].min() > 0.99 and hidden[1, :30, :22].max() < 0.02
    assert amodal[0, :, :22] == pytest.approx(0.4) and hidden[0, :, :22] == pytest.approx(0.3)
