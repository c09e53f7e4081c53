import keras
import numpy as np
import pytest
from conftest import values

from keras_compnet.backbones import build_extractor, shrinking
from keras_compnet.backbones.caching import run_extractor
from keras_compnet.backbones.shrinking import at_size, context_size


@pytest.mark.parametrize(("top", "size"), [([], (128, 128)), ([keras.layers.Reshape((7, 28, 4))], None)])
def test_the_mask_head_looks_through_the_same_backbone_at_a_smaller_size(top, size):
    layers = [keras.layers.AveragePooling2D(8), keras.layers.Conv2D(4, 2, 2), *top]
    backbone = keras.Sequential([keras.Input((224, 224, 3)), *layers])
    extractor = build_extractor(backbone, levels=1)
    assert context_size(extractor) == (size or (224, 224))
    if size:
        extractor.set_weights([2 * weight for weight in extractor.get_weights()])
        images = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), "uint8")
        [whole], [corner] = (
            run_extractor(extractor, images),
            run_extractor(at_size(extractor, size), images[:, :128, :128]),
        )
        np.testing.assert_allclose(values(corner), values(whole)[:, :8, :8], rtol=1e-4, atol=1e-3)


def test_an_error_that_is_not_about_shapes_is_raised(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(shrinking, "run_extractor", fail)
    with pytest.raises(MemoryError):
        context_size(keras.Sequential([keras.Input((224, 224, 3)), keras.layers.AveragePooling2D(8)]))
