import keras
import numpy as np
import pytest
from conftest import values
from scipy import special

from keras_compnet.layers.auxiliary_classifier import AuxiliaryClassifier
from keras_compnet.layers.box_crop import BoxCrop
from keras_compnet.layers.depth_order import DepthOrder, InstanceMasks
from keras_compnet.structures import geometry, letterbox


def tensors(*arrays):
    return [keras.ops.convert_to_tensor(np.asarray(one, "float32")) for one in arrays]


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only an export cuts crops in the graph")
def test_crops_in_the_graph_are_pillows_to_one_grey_level():
    rng = np.random.default_rng(0)
    frame, corners = rng.integers(0, 256, (90, 130, 3), "uint8"), rng.uniform(-15, 80, (24, 2))
    boxes = np.hstack([corners, np.maximum(corners, 0) + np.exp(rng.uniform(-1, 5, (24, 2)))]).astype("float32")
    sizes = np.where(rng.random((24, 1)) < 0.5, (16, 20), rng.integers(1, 16, (24, 2)))
    crops = [
        letterbox.pad(geometry.crop(frame, box.astype(float), size), (16, 20))
        for box, size in zip(boxes, sizes, strict=True)
    ]
    errors = values(BoxCrop((16, 20))(*tensors(frame, boxes, sizes))) - crops
    # Pillow's weights are fixed-point, so a few values near a half round the other way.
    assert np.abs(errors).max() <= 1 and np.mean(errors != 0) < 0.05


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
