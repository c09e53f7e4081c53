import os
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_compnet.occlusion import KINDS, LEVELS, OcclusionGenerator, RandomOcclusion

pytestmark = pytest.mark.tensorflow

IMAGE = np.full((40, 56, 3), (1, 2, 254), np.uint8)
BATCH = np.stack([IMAGE] * 8)
RED = (200, 0, 0)


def disc():
    inside = np.hypot(*np.ogrid[-10:11, -10:11]) < 9
    return (inside[..., None] * (*RED, 255)).astype(np.uint8)


def changed(images):
    return (keras.ops.convert_to_numpy(images) != IMAGE).any(axis=-1)


@pytest.mark.parametrize("on_object", [False, True])
@pytest.mark.parametrize("kind, objects", [*((kind, None) for kind in KINDS), ("object", [disc()])])
def test_mask_is_true_and_cover_is_in_range(kind, objects, on_object):
    region = np.full(IMAGE.shape[:2], not on_object)
    region[3:20, 30:50] = True
    generator = OcclusionGenerator(objects=objects)
    for level, (low, high) in LEVELS.items():
        covers = []
        for _ in range(12):
            image, mask = generator.occlude(IMAGE, kind, level, region if on_object else None)
            np.testing.assert_array_equal(changed(image), mask)
            covers.append(mask[region].mean())
        assert low <= min(covers) < (low + high) / 2 < max(covers) < high


def test_seed_fixes_the_sequence_and_key_ignores_it():
    first, second, other = (OcclusionGenerator(seed=seed) for seed in (1, 1, 2))
    draws = [generator.occlude(IMAGE, "foliage", "L2")[0] for generator in (first, second, other, first)]
    assert [np.array_equal(draws[0], draw) for draw in draws] == [True, True, False, False]
    keyed = [generator.occlude(IMAGE, "foliage", "L2", key=[5])[0] for generator in (first, second, other)]
    assert [np.array_equal(keyed[0], draw) for draw in keyed] == [True, True, False]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_keeps_dtype_and_leaves_the_input_alone(dtype):
    source = IMAGE.astype(dtype)
    image, mask = OcclusionGenerator().occlude(source, "white", (0.05, 0.1))
    assert image.dtype == dtype and (image[mask] == 255).all() and 0.05 <= mask.mean() < 0.1
    np.testing.assert_array_equal(source, IMAGE)


@pytest.mark.parametrize("kind, picture", [("texture", np.full((9, 7, 3), RED, np.uint8)), ("object", disc())])
def test_uses_the_pictures_in_a_folder(tmp_path, kind, picture):
    Image.fromarray(picture).save(tmp_path / "one.png")
    image, mask = OcclusionGenerator(**{f"{kind}s": tmp_path}).occlude(IMAGE, kind, "L2")
    np.testing.assert_allclose(image[mask], np.broadcast_to(RED, image[mask].shape), atol=3)


@pytest.mark.skipif("COMPNET_PHOTOS" not in os.environ, reason="needs COMPNET_PHOTOS")
def test_real_cutouts_reach_every_level():
    generator = OcclusionGenerator(objects=Path(os.environ["COMPNET_PHOTOS"]) / "occluders/train/object")
    for level, (low, high) in LEVELS.items():
        covers = [generator.occlude(IMAGE, "object", level)[1].mean() for _ in range(60)]
        assert np.mean(covers) == pytest.approx((low + high) / 2, abs=0.035)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((IMAGE, "fense", "L1"), "Did you mean 'fence'"),
        ((IMAGE, "white", "L4"), "level='L4'"),
        ((IMAGE, "white", (20, 40)), "low < high <= 1"),
        ((IMAGE, "white", 0.5), "low < high <= 1"),
        ((BATCH, "white", "L1"), "height, width, 3"),
        ((IMAGE - 128.0, "white", "L1"), "0..255"),
        ((IMAGE * np.nan, "white", "L1"), "0..255"),
        ((IMAGE, "white", "L1", np.zeros((40, 56))), "at least one pixel"),
        ((IMAGE, "white", "L1", np.ones((56, 40))), "image's shape"),
        ((IMAGE[:1, :1], "white", "L1"), "wider level"),
    ],
)
def test_refuses_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        OcclusionGenerator().occlude(*arguments)


def test_refuses_bad_pictures(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "opaque.jpg")
    (tmp_path / "broken.png").write_text("not an image")
    for pictures, message in [
        ({"objects": tmp_path / "opaque.jpg"}, "transparent background.*opaque.jpg"),
        ({"objects": tmp_path / "broken.png"}, "readable image.*broken.png"),
        ({"objects": [IMAGE]}, "height, width, 4"),
        ({"textures": []}, "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            OcclusionGenerator(**pictures)


def test_layer_follows_probability_and_training():
    assert not changed(RandomOcclusion(0.0)(BATCH)).any()
    assert not changed(RandomOcclusion(1.0)(BATCH, training=False)).any()
    assert 0.6 <= changed(RandomOcclusion(1.0, levels=["L3"])(IMAGE)).mean() < 0.8
    share = changed(RandomOcclusion(0.25, kinds="white")(np.stack([IMAGE] * 200))).any(axis=(1, 2)).mean()
    assert 0.15 < share < 0.35


def test_layer_in_tf_data_draws_anew_each_epoch():
    tf = pytest.importorskip("tensorflow")
    dataset = tf.data.Dataset.from_tensor_slices(BATCH).batch(5).map(RandomOcclusion(1.0, levels=["L2"]))
    assert dataset.element_spec == tf.TensorSpec((None, 40, 56, 3), tf.uint8)
    first, second = (np.concatenate(list(dataset.as_numpy_iterator())) for _ in range(2))
    np.testing.assert_allclose(changed(first).mean(axis=(1, 2)), 0.5, atol=0.1)
    assert not np.array_equal(first, second)


def test_saved_model_predicts_without_the_layers_folder(tmp_path):
    layer = RandomOcclusion(1.0, kinds=["fence"], levels={"thin": (0.1, 0.2)}, textures=tmp_path / "gone", seed=3)
    keras.Sequential([keras.Input(IMAGE.shape), layer]).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].get_config() == layer.get_config()
    np.testing.assert_array_equal(loaded.predict(BATCH, verbose=0), BATCH)


def test_layer_occludes_inside_fit():
    model = keras.Sequential([keras.Input(IMAGE.shape), RandomOcclusion(1.0), keras.layers.Dense(3, use_bias=False)])
    model.set_weights([np.eye(3)])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    images = BATCH.astype("float32")
    assert model.evaluate(images, images, verbose=0) < 1
    assert model.fit(images, images, verbose=0).history["loss"][0] > 10


@pytest.mark.parametrize("arguments", [{"probability": 1.5}, {"kinds": ()}, {"textures": [IMAGE]}, {"seed": -1}])
def test_layer_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError, match=f"Received: {next(iter(arguments))}"):
        RandomOcclusion(**arguments)
