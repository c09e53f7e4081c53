"""One `occluders` argument, in every form and every place."""

import itertools
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import draw_stripes, like, make_backbone, make_model, values
from PIL import Image

from keras_compnet.callbacks import OcclusionMonitor
from keras_compnet.evaluation import evaluate, fine_tuned_baseline
from keras_compnet.occlusion import OcclusionGenerator, RandomOcclusion
from keras_compnet.occlusion.generator import generator_of

pytestmark = pytest.mark.tensorflow

TEXTURE = np.full((20, 30, 3), (250, 0, 250), "uint8")
CUTOUT = np.full((20, 20, 4), (0, 250, 0, 255), "uint8")
CUTOUT[:8, :8, 3] = 0


@pytest.fixture
def folder(tmp_path):
    Image.fromarray(CUTOUT).save(tmp_path / "cutout.png")
    # Editors often save an alpha channel that hides nothing.
    Image.fromarray(TEXTURE).convert("RGBA").save(tmp_path / "texture.png")
    return tmp_path


def test_every_form_gives_the_same_pictures(folder):
    arrays, generator = [TEXTURE, CUTOUT], OcclusionGenerator(textures=[TEXTURE], objects=[CUTOUT])
    for form in (folder, str(folder), sorted(folder.iterdir()), folder.iterdir(), arrays, iter(arrays), generator):
        own = generator_of(form).pictures
        np.testing.assert_equal([[np.asarray(one) for one in group] for group in own], [[TEXTURE], [CUTOUT]])
    for many in (itertools.repeat(TEXTURE), [TEXTURE] * 999):
        assert len(generator_of(many).pictures.textures) == 256


@pytest.mark.parametrize(
    ("occluders", "message"),
    [
        ([], "at least one"),
        ([TEXTURE / 255], "uint8"),
        (TEXTURE, "shape=.30, 3"),
        (7, "a folder"),
        ([0 * CUTOUT], "wholly"),
    ],
)
def test_bad_occluders_are_refused_by_name(drawn, occluders, message):
    with pytest.raises(ValueError, match=message) as error:
        make_model().adapt(*drawn, occluders=occluders)
    assert "occluders" in str(error.value)


@pytest.mark.slow
def test_a_model_finds_the_occluder_that_it_was_shown(drawn, tmp_path):
    """This one passes for a class, so the drawn occluders do not prepare for it."""
    images, labels = drawn[0][drawn[1] < 2], drawn[1][drawn[1] < 2]
    lookalike = np.ascontiguousarray(images[0, :, ::-1].swapaxes(0, 1))
    Image.fromarray(lookalike).save(tmp_path / "lookalike.png")
    covered = np.where(np.arange(32)[:, None] < 16, lookalike, images)
    plain, shown, fitted = (make_model(class_names=["a", "b"]) for _ in range(3))
    plain.adapt(images, labels, verbose=0)
    shown.adapt(images, labels, occluders=tmp_path, verbose=0)
    fitted.compile()
    fitted.fit(images, labels, occluders=[lookalike], epochs=0, verbose=0)
    before, after = (model.explain(covered).occlusion[:, :, :16].mean() for model in (plain, shown))
    assert after > max(before, 0.8)
    np.testing.assert_equal(fitted.get_weights(), shown.get_weights())
    with pytest.warns(UserWarning, match="only `adapt` uses `occluders`"):
        fitted.fit(images, labels, occluders=[lookalike], epochs=0, verbose=0)


@pytest.mark.slow
def test_fine_tuning_trains_on_them(adapted_model, drawn, folder):
    model, seen = like(adapted_model, trainable_backbone=True), []
    call = model.extractor.call
    model.extractor.call = lambda images, **options: seen.append(np.asarray(images)) or call(images, **options)
    model.compile()
    model.fit(*drawn, occluders=folder, batch_size=48, verbose=0)
    assert (np.abs(seen[0] - TEXTURE[0, 0]).max(axis=-1) < 2).mean() > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["occluders", "occluder_images"])
def test_a_recalibration_does_not_forget_them(drawn, name):
    model = make_model()
    model.adapt(*drawn, verbose=0, **{name: np.full((48, 32, 32, 3), TEXTURE[0, 0])})
    unaware, shown = like(model), values(model.heads[0].occluders.coefficients)
    for one in (model, unaware):
        one.recalibrate(*drawn, verbose=0)
    kept, lost = (np.abs(values(one.heads[0].occluders.coefficients) - shown).sum() for one in (model, unaware))
    assert kept < 0.01 and lost > 0.3


@pytest.mark.slow
def test_evaluation_and_the_monitor_take_them(adapted_model, drawn, folder):
    generator, options = OcclusionGenerator(textures=[TEXTURE], objects=[CUTOUT]), {"kinds": ["texture", "object"]}
    by_folder, by_generator, drawn_ones = (
        evaluate(adapted_model, *drawn, copies=1, occluders=given, **options).to_dict()
        for given in (folder, generator, None)
    )
    assert by_folder == by_generator != drawn_ones
    images = OcclusionMonitor(*drawn, occluders=folder, **options)._batches["L2"].images
    assert (images == TEXTURE[0, 0]).all(axis=-1).mean() > 0.15


@pytest.mark.slow
def test_the_closed_form_fit_reads_an_occluding_pipeline_clean(adapted_model, drawn):
    occlude, model = RandomOcclusion(1.0), make_model()
    pipeline = tf.data.Dataset.from_tensor_slices(drawn).batch(32).map(lambda x, y: (occlude(x), y)).prefetch(2)
    model.adapt(pipeline, verbose=0)
    np.testing.assert_equal(model.get_weights(), adapted_model.get_weights())
    assert (next(iter(pipeline))[0].numpy() != drawn[0][:32]).mean() > 0.2


@pytest.mark.slow
def test_the_fine_tuned_baseline_learns_and_leaves_the_model_alone(drawn):
    plain = make_backbone()
    normalized = keras.layers.BatchNormalization(momentum=0.5, name="norm")(plain.output)
    model = make_model(backbone=keras.Model(plain.input, normalized), feature_layers="norm")
    before = model.extractor.get_weights()
    baseline = fine_tuned_baseline(model, *drawn, steps=30, learning_rate=1e-2, batch_size=12, verbose=0)
    np.testing.assert_equal(model.extractor.get_weights(), before)
    # Every weight moves, the BatchNorm statistics too.
    assert min(np.abs(new - old).max() for new, old in zip(baseline.get_weights(), before, strict=False)) > 0.005
    assert evaluate(baseline, *drawn, kinds=()).accuracy("clean").value > 0.9


@pytest.mark.parametrize("name", ["occluders", "occluder_images"])
@pytest.mark.slow_variants
def test_a_model_keeps_them_but_its_file_does_not(drawn, name, tmp_path):
    own = draw_stripes(4, classes=4, seed=3)[0][:, :, ::-1, ::-1].copy()
    given, (images, labels) = {name: list(own) if name == "occluders" else own}, drawn
    model = make_model(recipe="paper")
    model.adapt(images, labels, verbose=0, **given)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")

    def beta(model):
        return values(model.heads[0].occluders.coefficients)

    def regrown(model, **options):
        return model.remove_classes("c").add_classes(images[labels == 2], ["c"] * 16, verbose=0, **options)

    assert own[0].tobytes() not in zipfile.ZipFile(tmp_path / "model.keras").read("model.weights.h5")
    np.testing.assert_allclose(beta(loaded), beta(model), atol=1e-6)
    loaded.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for call in (regrown, lambda one: one.adapt(images, labels), lambda one: one.add_images(images, labels)):
        with pytest.raises(ValueError, match=f"your own `{name}`.*pass them again"):
            call(loaded)
    np.testing.assert_allclose(beta(regrown(loaded, **given)), beta(regrown(model)), atol=1e-6)
    loaded.adapt(images, labels, occluders=OcclusionGenerator(), verbose=0)
    assert np.abs(beta(loaded) - beta(model)).max() > 0.01


@pytest.mark.slow
def test_those_of_fit_and_recalibrate_are_kept_too(adapted_model, drawn, folder, tmp_path):
    model = like(adapted_model)
    model.recalibrate(*drawn, occluders=folder, verbose=0)
    model.save_weights(tmp_path / "model.weights.h5")
    loaded = make_model()
    loaded.load_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match="pass them again"):
        loaded.recalibrate(*drawn, verbose=0)
    loaded.recalibrate(*drawn, occluders=folder, verbose=0)
    # A model that reads its own checkpoint still has them.
    model.load_weights(tmp_path / "model.weights.h5")
    model.recalibrate(*drawn, verbose=0)
    np.testing.assert_allclose(loaded.explain(drawn[0]).occlusion, model.explain(drawn[0]).occlusion, atol=1e-4)
