"""Known masks and padded crops pass from the loaders through evaluation, the monitor and the plots."""

from types import SimpleNamespace

import numpy as np
import pytest
from conftest import draw_stripes, make_model
from PIL import Image

from keras_compnet import data, plots
from keras_compnet._core.tables import as_csv
from keras_compnet.callbacks import OcclusionMonitor
from keras_compnet.evaluation import compare, evaluate, pooled_baseline
from keras_compnet.structures.batches import Batch, join, reservoirs

pytestmark = pytest.mark.tensorflow

IMAGES, LABELS = draw_stripes(24, seed=1)
CROPS = [image[:16] if row % 2 else image[:, :20] for row, image in enumerate(IMAGES)]


@pytest.fixture(scope="module")
def aspect_model():
    model = make_model(keep_aspect=True)
    model.adapt(CROPS, LABELS, verbose=0)
    return model


@pytest.fixture(scope="module")
def padded_photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for row, (crop, label) in enumerate(zip(CROPS, LABELS, strict=True)):
        (folder / "abc"[label]).mkdir(exist_ok=True)
        Image.fromarray(crop).save(folder / "abc"[label] / f"{row:02}.png")
    return data.from_folder(folder, image_size=(32, 32), keep_aspect=True, batch_size=7).all


class WhiteFinder:
    """Marks exactly the white pixels of each crop, stretched as a CompNet's map is, and what it is told."""

    settings, image_shape, predict_on_batch = SimpleNamespace(keep_aspect=True), (32, 32, 3), None

    def __init__(self):
        self.covers = []

    def explain(self, inputs, batch_size, cache):
        maps = []
        for image, (height, width) in zip(inputs["images"], inputs["sizes"], strict=True):
            white = (image == 255).all(axis=-1)
            assert white.sum() == white[:height, :width].sum()
            self.covers.append(white[:height, :width].mean())
            stretched = Image.fromarray(white[:height, :width].astype("float32")).resize((32, 32), Image.BILINEAR)
            maps.append(np.asarray(stretched))
        return SimpleNamespace(probabilities=np.full((len(maps), 3), 1 / 3), occlusion=np.stack(maps))


def test_occluders_cover_their_share_of_the_crop_and_are_judged_on_it():
    finder = WhiteFinder()
    report = evaluate(finder, [crop // 2 for crop in CROPS], LABELS, kinds="white", levels="L2")
    assert max(finder.covers[::2]) == 0 and 0.4 <= min(finder.covers[1::2]) < max(finder.covers) < 0.6
    assert report.localisation["white"].iou == 1


@pytest.mark.slow
def test_padded_crops_score_alike_from_a_loader_and_from_a_list(aspect_model, adapted_model, padded_photos):
    order = np.argsort(LABELS, kind="stable")
    listed = [CROPS[row] for row in order], LABELS[order]
    models = {"padded": aspect_model, "plain": adapted_model, "pooled": pooled_baseline(aspect_model, padded_photos)}
    options = {"kinds": "noise", "levels": "L1", "occluded": {"real": listed}}
    loaded, given = compare(models, padded_photos, **options), compare(models, *listed, **options)
    assert all(loaded[name].to_dict() == given[name].to_dict() for name in models)
    stretched = np.stack([data.resize_image(crop, (32, 32)) for crop in CROPS])
    for name, images in {"padded": CROPS, "plain": stretched, "pooled": stretched}.items():
        found = models[name].predict(images, verbose=0)
        assert loaded[name].accuracy("clean").value == np.mean(found.argmax(axis=1) == LABELS)
        expected = evaluate(models[name], images, LABELS, kinds=()).calibration_error("clean")
        assert loaded[name].calibration_error("real", "real") == pytest.approx(expected, abs=1e-5)


def test_known_masks_reach_the_model_and_earn_its_map_nothing(adapted_model):
    masks = np.zeros(IMAGES.shape[:3], bool)
    masks[:, :20] = True
    misleading = np.where(masks[..., None], np.roll(IMAGES, -1, axis=0), IMAGES)
    assert evaluate(adapted_model, misleading, LABELS, kinds=()).accuracy("clean").value < 0.5
    marked = adapted_model.explain(misleading, hidden=masks).occlusion[~masks] > 0.5
    for report in (
        evaluate(adapted_model, misleading, LABELS, hidden=masks, kinds="white", levels="L1"),
        evaluate(adapted_model, {"images": misleading, "hidden": masks}, LABELS, kinds=()),
    ):
        assert report.accuracy("clean").value >= 0.95
        assert report.clean_marked == pytest.approx(marked.mean(), abs=1e-3)


@pytest.mark.slow
def test_the_monitor_and_the_plots_take_padded_crops(aspect_model, padded_photos, tmp_path):
    monitor, logs = OcclusionMonitor(padded_photos, kinds="white", log_dir=tmp_path), {}
    monitor.set_model(aspect_model)
    monitor.on_train_begin()
    monitor.on_epoch_end(0, logs)
    assert logs["val_occluded_accuracy"] > 0.8
    inputs, _ = next(padded_photos.as_numpy_iterator())
    shown = plots.overlays(aspect_model, inputs).axes[0].images[0].get_array()
    np.testing.assert_array_equal(shown, data.resize_image(CROPS[0], (32, 32)))
    assert len(plots.mixture_images(aspect_model, padded_photos).axes[0].get_yticks()) == 6


def test_batches_with_different_parts_are_not_joined():
    with pytest.raises(ValueError, match="same parts"):
        join([Batch(IMAGES), Batch(IMAGES, hidden=IMAGES[..., 0] > 0)])


def test_a_reservoir_takes_early_and_late_images_alike():
    rows, rng = list(Batch(np.arange(10))), np.random.default_rng(0)
    taken = [one.images[0] for _ in range(2000) for one in reservoirs(rows, 3, rng)[0]]
    np.testing.assert_allclose(np.bincount(taken) / 2000, 0.3, atol=0.04)


@pytest.mark.parametrize("text", ["=1", " +1", "-1", "@a", "\ta"])
def test_text_that_a_spreadsheet_would_run_is_marked(text):
    assert as_csv([{"name": text, "value": -1}]) == f"name,value\n'{text},-1\n"
