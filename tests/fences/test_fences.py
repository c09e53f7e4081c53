"""The fence finder, which `adapt` sets, and the map's refiner, which the first `fit` trains."""

import keras
import numpy as np
import pytest
import train_fence_finder
from conftest import JIT_MODES, copy_of, draw_stripes, in_graph_mode, make_backbone, make_model, values
from scipy import special
from sklearn.metrics import roc_auc_score

from keras_compnet import build_compnet
from keras_compnet.fences.finder import FenceFinder
from keras_compnet.fences.fitting import fit_finder
from keras_compnet.fences.segmenter import WEIGHTS_FILE
from keras_compnet.occlusion import OcclusionGenerator, batched
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.refiner.colour_features import FEATURES, Palette
from keras_compnet.structures import letterbox
from keras_compnet.synthetic import shapes, textures
from keras_compnet.synthetic.wires import wires

SIZE = 64, 64


def draw_discs(count, seed):
    """A disc whose colour tells the class, on a ground that changes from place to place."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    ground = [np.stack([textures.smooth_field(SIZE, (3, 3), rng) for _ in range(3)], -1) for _ in labels]
    disc = (np.hypot(*np.mgrid[-31.5:32, -31.5:32]) < 24)[..., None]
    colours = 100 + 60 * np.eye(3)[labels][:, None, None] + rng.normal(0, 6, (count, *SIZE, 3))
    return np.where(disc, colours, 128 + 40 * np.array(ground)).clip(0, 255).astype("uint8"), labels


def behind(outline, images, cover=0.5):
    rng = np.random.default_rng(3)
    masks = np.stack([shapes.cut(outline(rng), cover) for _ in images])
    fills = rng.uniform(0, 255, (len(images), 1, 1, 3)) + rng.normal(0, 4, images.shape)
    return np.where(masks[..., None], fills, images).clip(0, 255).astype("uint8"), masks


def fence(rng):
    return (np.indices(SIZE)[rng.integers(2)] / rng.uniform(8, 14) + rng.random()) % 1


def overlap(occlusion, masks):
    return ((occlusion > 0.5) & masks).sum() / ((occlusion > 0.5) | masks).sum()


def median_overlap(occlusion, masks):
    """The finder has never seen a disc, and in a few images takes it for the bars, which are as plain."""
    return np.median(list(map(overlap, occlusion, masks)))


def large_model(**options):
    """The shared 32-pixel model is too small for a finder and a refiner. This one has every default setting."""
    return build_compnet(make_backbone(SIZE), class_names=["a", "b", "c"], **options)


def twin(model, **options):
    copy = large_model(**options)
    copy.set_weights(model.get_weights())
    return copy


TRAIN, (CLEAN, LABELS) = draw_discs(48, 0), draw_discs(30, 1)
# At half cover the gaps are as wide as the bars, and on a plain disc nothing says which of the two is in front.
FENCED, FENCES = behind(fence, CLEAN, 0.35)


@pytest.fixture(scope="module")
def with_finder():
    model = large_model()
    with in_graph_mode():
        model.adapt(*TRAIN, verbose=0)
    return model


@pytest.fixture(scope="module")
def adapted(with_finder):
    """With neither finder nor refiner, as `adapt` left a model before format 13."""
    model = large_model()
    model.head.set_weights(with_finder.head.get_weights())
    return model


@pytest.fixture(scope="module")
def fitted(adapted):
    model = twin(adapted)
    model.compile()
    # Traced before there is anything to find, as in a notebook.
    model.predict(FENCED, verbose=0), model.explain(FENCED)
    with in_graph_mode():
        model.fit(*TRAIN, verbose=0)
    return model


def blurred(maps, width):
    for axis in (-1, -2):
        side = maps.shape[axis]
        weights = np.exp(-0.5 * np.square(np.subtract.outer(*[np.arange(side)] * 2) / max(width * side, 0.45)))
        maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ (weights / weights.sum(axis=0)), -1, axis)
    return maps


@pytest.mark.every_backend
def test_the_colour_features_match_their_equations():
    rng = np.random.default_rng(0)
    image, guess = rng.normal(128, 15, (3, 16, 24)), rng.random((16, 24))
    red, green, blue = image
    colours = np.stack([image.mean(axis=0), 2 * (red - blue), 3 * green - 1.5 * (red + blue)]) / 18
    grain = np.log(blurred(np.square(colours - blurred(colours, 0.008)).sum(axis=0), 0.008) + 0.02)
    looks = np.concatenate([colours, 0.6 * grain[None]])
    samples = [looks[:, row, int((row + 0.5) * 0.618034 % 1 * 24)] for row in range(16)]
    members = special.softmax([-np.square(looks - one[:, None, None]).sum(axis=0) / 2 for one in samples], axis=0)
    shares = members.reshape(16, 8, 2, 8, 3).mean(axis=(2, 4)) + 1e-4
    everywhere = np.exp(np.log(blurred(shares, 0.05)).mean(axis=(1, 2))) / shares.mean(axis=(1, 2))
    hidden = ((members * guess).mean(axis=(1, 2)) + 5e-5) / shares.mean(axis=(1, 2))

    palette, tensor = Palette(keras.ops.convert_to_tensor(image[None], "float32")), keras.ops.array(guess, "float32")
    fixed, given = values(palette.image_features())[0], values(palette.guess_features(tensor[None, None]))[0]
    assert len(fixed) + len(given) == FEATURES
    np.testing.assert_allclose(fixed[0], np.tensordot(everywhere, members, 1), atol=1e-4)
    np.testing.assert_allclose(given[1], np.tensordot(hidden, members, 1), atol=1e-4)


def test_fit_finds_fences_and_sees_through_them(adapted, fitted):
    before, after = adapted.explain(FENCED), fitted.explain(FENCED)
    assert median_overlap(before.occlusion, FENCES) < 0.5 and median_overlap(after.occlusion, FENCES) > 0.75
    assert np.mean(list(map(overlap, after.occlusion, FENCES))) > overlap(before.occlusion, FENCES) + 0.25
    doubt_before, doubt_after = (1 - np.median(one.probabilities[np.arange(30), LABELS]) for one in (before, after))
    assert doubt_after < 0.3 * doubt_before
    np.testing.assert_allclose(fitted.predict(FENCED, verbose=0), after.probabilities, atol=1e-3)


def test_foliage_is_mapped_and_painted_over():
    # The finder is trained on images from this size up. At 64 pixels a leaf is two to four pixels wide.
    size, generator = (128, 128), OcclusionGenerator(seed=1)
    photos, clean = (np.stack([letterbox.resize(one, size) for one in images]) for images in (TRAIN[0], CLEAN))
    images, masks = map(np.stack, zip(*(generator.occlude(one, "foliage", (0.3, 0.5)) for one in clean), strict=True))
    finder = FenceFinder((*size, 3))
    with in_graph_mode():
        finder.set_weights(fit_finder(list(photos), OwnPictures(), 0))
    cleared, found = map(values, finder.clear(images, None, True, False))
    assert median_overlap(found, masks) > 0.75
    assert np.abs(cleared - clean).mean() < 0.35 * np.abs(images - clean.astype(float)).mean()


def test_the_default_pipeline_classifies_and_maps_a_solid_occluder_after_saving(fitted, tmp_path):
    fitted.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.fence_finder.ready and model.map_refiner.ready
    # About 90% are right, by the seed and the CPU's rounding, so a small sample would fail by chance.
    # A pooled head gets 45%.
    discs, labels = draw_discs(210, 5)
    images, masks = behind(lambda rng: shapes.blobs(SIZE, rng), discs, 0.4)
    clean, hidden = model.explain(CLEAN), model.explain(images)
    assert (clean.labels == LABELS).all() and np.mean(hidden.labels == labels) > 0.8
    assert (clean.occlusion > 0.5).mean() < 0.01 and clean.occluded_fraction.mean() < 0.1
    assert median_overlap(hidden.occlusion, masks) > 0.7
    np.testing.assert_allclose(model.predict(FENCED, verbose=0), fitted.explain(FENCED).probabilities, atol=1e-3)


@pytest.mark.slow
def test_thin_wires_are_mapped_and_painted_over(adapted, fitted):
    rows, columns = np.indices(SIZE)
    mesh = np.stack([((rows + columns + at) % 13 < 2) | ((rows - columns + at) % 13 < 2) for at in range(30)])
    wired = np.where(mesh[..., None], np.resize([20, 235], 30)[:, None, None, None], CLEAN).astype("uint8")
    before, after = (roc_auc_score(mesh.ravel(), one.explain(wired).occlusion.ravel()) for one in (adapted, fitted))
    assert before < 0.6 and after > 0.95
    cleared = values(fitted.network.without_fences(wired.astype("float32"))[0])
    assert np.abs(cleared - CLEAN).mean() < 0.25 * np.abs(wired - CLEAN.astype(float)).mean()


def test_adapt_alone_gives_the_finder_that_fit_does(with_finder, fitted):
    np.testing.assert_equal(with_finder.fence_finder.get_weights(), fitted.fence_finder.get_weights())


def test_smoothing_averages_a_map_within_each_colour():
    red = np.arange(64) < 24
    image = np.where(red, np.reshape([200.0, 40, 40], (3, 1, 1)), 90.0) + np.zeros((1, 3, 64, 64))
    noisy = np.where(red, 0.8, 0.2) + np.random.default_rng(0).uniform(-0.2, 0.2, (1, 1, 64, 64))
    found = values(Palette(keras.ops.array(image, "float32")).smoothed(keras.ops.array(noisy, "float32")))[0, 0]
    assert np.abs(found - np.where(red, 0.8, 0.2))[:, np.abs(np.arange(64) - 23.5) > 1].max() < 0.03


@pytest.mark.slow
@pytest.mark.traced
def test_the_script_trains_weights_like_those_that_are_shipped(tmp_path):
    losses = train_fence_finder.main(["--steps", "100", "--out", str(tmp_path / "new.npz")])
    new, shipped = (
        {name: x.shape for name, x in np.load(file).items()} for file in (tmp_path / "new.npz", WEIGHTS_FILE)
    )
    assert losses[-1] < 0.9 * losses[0] and new == shipped and WEIGHTS_FILE.stat().st_size < 2**20


def test_drawn_wires_are_thin_and_of_any_brightness():
    rng = np.random.default_rng(0)
    alphas, colours = map(np.stack, zip(*(wires((96, 128), rng) for _ in range(40)), strict=True))
    covers = alphas.mean(axis=(1, 2))
    brightness = (alphas * colours.mean(axis=-1)).mean(axis=(1, 2)) / covers
    assert alphas.min() >= 0 and alphas.max() <= 1 and covers.min() > 0.03 and covers.max() < 0.5
    assert brightness.min() < 50 and brightness.max() > 200


@pytest.mark.slow
@pytest.mark.every_backend
def test_the_finder_is_set_on_this_backend_at_a_size_that_its_stride_does_not_divide():
    size = 70, 84
    photos, fenced = ([letterbox.resize(one, size) for one in images] for images in (TRAIN[0], FENCED))
    network = make_model(backbone=make_backbone(size)).network
    with in_graph_mode():
        network.finder.set_weights(fit_finder(photos, OwnPictures(), 0))
    found = values(network.without_fences(keras.ops.array(np.stack(fenced), "float32"))[1])
    assert median_overlap(found, [letterbox.resize(mask, size) > 0.5 for mask in FENCES]) > 0.7


@pytest.mark.slow
def test_clean_images_and_blank_ones_reach_the_backbone_untouched(adapted, fitted):
    images = np.concatenate([CLEAN, np.zeros((1, *SIZE, 3), "uint8"), np.full((1, *SIZE, 3), 255, "uint8")])
    np.testing.assert_array_equal(values(fitted.network.without_fences(images.astype("float32"))[0]), images)
    fractions = fitted.explain(images).occluded_fraction
    assert np.isfinite(fractions).all() and fractions[:-2].mean() < adapted.explain(CLEAN).occluded_fraction.mean()


@pytest.mark.slow
def test_the_refined_map_follows_outlines_and_keeps_known_masks(adapted, fitted):
    images, masks = behind(lambda rng: shapes.blobs(SIZE, rng), CLEAN, 0.4)
    coarse, fine = (overlap(model.explain(images).occlusion, masks) for model in (adapted, fitted))
    assert fine > coarse + 0.03
    known = np.broadcast_to(np.arange(64) < 16, (30, *SIZE))
    assert fitted.explain(CLEAN, hidden=known).occlusion[..., :14].min() > 0.999


@pytest.mark.slow
def test_cached_validation_sees_through_fences_too_and_a_second_fit_learns_nothing_twice(fitted, monkeypatch):
    monkeypatch.setattr("keras_compnet.training.stages.fit_refiner", pytest.fail)
    model = twin(fitted)
    model.compile(keras.optimizers.SGD(0.0))
    logged = model.fit(*TRAIN, validation_data=(FENCED, LABELS), cache=True, verbose=0).history["val_class_loss"]
    assert logged[0] == pytest.approx(model.evaluate(FENCED, LABELS, verbose=0, return_dict=True)["class_loss"], 0.01)


@pytest.mark.slow
def test_a_fence_is_found_in_a_padded_crop(fitted):
    crops = [image[:, :44] for image in FENCED]
    stretched = np.stack([letterbox.resize(mask[:, :44], SIZE) > 0.5 for mask in FENCES])
    model = twin(fitted, keep_aspect=True)
    found = model.explain(crops)
    # The finder sees a crop stretched, which blurs the bars. So the measure is the same crop, stretched beforehand.
    unpadded = np.stack([letterbox.resize(crop, SIZE) for crop in crops]).astype("float32")
    assert overlap(found.occlusion, stretched) > overlap(fitted.explain(unpadded).occlusion, stretched) - 0.05 > 0.4
    np.testing.assert_allclose(model.predict(crops, verbose=0), found.probabilities, atol=1e-3)
    padded = np.stack([letterbox.pad(crop, SIZE) for crop in crops])
    cleared = values(model.network.without_fences(padded.astype("float32"), np.tile([64, 44], (30, 1)))[0])
    before, after = (np.abs(one[:, :, :44] - CLEAN[:, :, :44].astype(float)).mean() for one in (padded, cleared))
    clean = np.stack([letterbox.resize(image[:, :44], SIZE) for image in CLEAN])
    left = np.abs(values(fitted.network.without_fences(unpadded)[0]) - clean).mean() / np.abs(unpadded - clean).mean()
    assert (cleared == padded)[:, :, 44:].all() and after / before < left + 0.05 < 0.95


def test_other_classes_keep_the_finder_and_refiner(fitted):
    fewer = fitted.remove_classes("c")
    for name in ("fence_finder", "map_refiner"):
        np.testing.assert_equal(getattr(fewer, name).get_weights(), getattr(fitted, name).get_weights())
    assert median_overlap(fewer.explain(FENCED[LABELS < 2]).occlusion, FENCES[LABELS < 2]) > 0.75
    assert copy_of(large_model(find_fences=False)).fence_finder is None


@pytest.mark.slow
def test_weights_saved_without_finder_and_refiner_leave_them_off(adapted, fitted, tmp_path):
    older = large_model(find_fences=False, refine_map=False)
    older.head.set_weights(adapted.head.get_weights())
    older.save_weights(tmp_path / "older.weights.h5")
    model = twin(fitted)
    model.load_weights(tmp_path / "older.weights.h5")
    np.testing.assert_allclose(model.explain(FENCED).occlusion, older.explain(FENCED).occlusion, atol=1e-6)
    np.testing.assert_allclose(model.predict(FENCED, verbose=0), older.predict(FENCED, verbose=0), atol=1e-6)


@pytest.mark.slow
@pytest.mark.traced
def test_a_fine_tuning_step_inpaints_the_fences_that_it_draws(adapted, fitted, monkeypatch):
    # Few of the usual occluders are fences of one material, which alone the finder is for.
    monkeypatch.setattr(batched, "_OUTLINES", ["bars"] * 40)
    monkeypatch.setattr(batched, "_FILLS", ["material"] * 56)
    errors = []
    for source in (adapted, fitted):
        model = twin(source, trainable_backbone=True, occluded_share=1.0)
        model.compile(jit_compile=JIT_MODES[-1])
        logs = model.train_on_batch(*TRAIN, return_dict=True)
        errors.append(logs["loss"] - sum(logs[name] for name in logs if name.endswith("_loss")))
    assert errors[1] < 0.95 * errors[0]
    before = values(model.map_refiner.kernel)
    model.recalibrate(*TRAIN, verbose=0)
    assert np.abs(values(model.map_refiner.kernel) - before).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"refine_map": False}, {"find_fences": False}])
def test_objects_that_are_striped_themselves_are_not_inpainted(settings):
    model, (images, labels) = large_model(**settings), draw_stripes(seed=1, size=SIZE)
    model.compile()
    with in_graph_mode():
        model.fit(*draw_stripes(size=SIZE), verbose=0)
    found = model.explain(images)
    assert np.mean(found.labels == labels) > 0.95 and found.occluded_fraction.mean() < 0.15


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Export is tested from TensorFlow.")
@pytest.mark.parametrize("form", ["tf_saved_model", "onnx", "litert"])
@pytest.mark.slow
def test_an_export_has_finder_and_refiner(fitted, form, tmp_path):
    from runtimes import FORMATS

    name, run, needed = FORMATS[form]
    pytest.importorskip(needed)
    fitted.export(str(tmp_path / name), format=form, occlusion_map=True, verbose=False)
    images = np.concatenate([FENCED[:3], CLEAN[:2]]).astype("float32")
    found, expected = run(tmp_path / name, images), fitted.explain(images)
    np.testing.assert_allclose(found["occlusion"], expected.occlusion, atol=0.02)
    np.testing.assert_allclose(found["probabilities"], expected.probabilities, atol=0.01)
