import keras
import numpy as np
import pytest
from conftest import make_model, values

from keras_compnet.backbones.extractor import build_extractor, copy_extractor
from keras_compnet.backbones.stages import with_stages


@pytest.mark.slow
def test_a_resnet_gives_the_ends_of_its_four_stages():
    full = keras.applications.ResNet50(include_top=False, weights=None, input_shape=(64, 64, 3))
    extractor, images = build_extractor(full, preprocessing=None), np.random.default_rng(0).random((1, 64, 64, 3))
    names = ["conv2_block3_out", "conv3_block4_out", "conv4_block6_out", "conv5_block3_out"]
    expected = keras.Model(full.input, [full.get_layer(name).output for name in names])(images)
    for ours, theirs in zip(with_stages(copy_extractor(extractor), (64, 64))(images), expected, strict=True):
        np.testing.assert_allclose(values(ours), values(theirs), rtol=1e-4, atol=1e-4)


def test_a_backbone_without_early_stages_lends_the_nearest_and_its_weights_are_shared():
    extractor, images = make_model(feature_layers="fine").extractor, np.full((1, 32, 32, 3), 99.0, "float32")
    stages = with_stages(extractor, (32, 32))
    extractor.set_weights([2 * weight for weight in extractor.get_weights()])
    for grid in stages(images):
        np.testing.assert_allclose(values(grid), values(extractor(images)), atol=1e-6)
