import copy
import io
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins import projector
from tensorboard.util.tensor_util import make_ndarray

from keras_compnet import FeatureCache, build_compnet
from keras_compnet.callbacks import OcclusionMonitor

pytestmark = pytest.mark.tensorflow

LOSS_TAGS = {f"epoch_{name}" for name in ("loss", "class_loss", "weight_loss", "vmf_loss", "mixture_loss")}


def events(run):
    """Values by tag and step, as TensorBoard reads them."""
    reader = EventAccumulator(str(run)).Reload()
    return {
        tag: {event.step: make_ndarray(event.tensor_proto) for event in reader.Tensors(tag)}
        for tag in reader.Tags()["tensors"]
    }


@pytest.fixture(scope="module")
def run(drawn, tiny_backbone, tmp_path_factory):
    logs, cache = tmp_path_factory.mktemp("logs"), FeatureCache()
    model = build_compnet(tiny_backbone(), class_names=[r"$\frac$", "b", "c"], num_kernels=96)
    model.compile()
    monitor = OcclusionMonitor(*drawn, log_dir=logs, cache=cache)
    callbacks = [monitor, keras.callbacks.TensorBoard(logs)]
    history = model.fit(*drawn, epochs=2, validation_data=drawn, callbacks=callbacks, cache=cache, verbose=0).history
    return SimpleNamespace(logs=logs, model=model, history=history, found=model.explain(drawn[0]))


def test_the_stock_callback_shows_every_loss_term(run):
    for name, prefix in (("train", ""), ("validation", "val_")):
        written = events(run.logs / name)
        for tag in LOSS_TAGS:
            assert list(written[tag].values()) == pytest.approx(run.history[prefix + tag.removeprefix("epoch_")])


@pytest.mark.slow
def test_accuracy_by_level_agrees_with_the_model_and_the_logs(run, drawn):
    written = events(run.logs / "occlusion")
    assert written["accuracy_by_occlusion/clean"][1] == pytest.approx(np.mean(run.found.labels == drawn[1]))
    means = [np.mean([written[f"accuracy_by_occlusion/L{n}"][epoch] for n in (1, 2, 3)]) for epoch in (0, 1)]
    assert run.history["val_occluded_accuracy"] == pytest.approx(means)
    assert list(events(run.logs / "validation")["epoch_occluded_accuracy"].values()) == pytest.approx(means)


def test_pictures_are_written_for_each_epoch(run):
    written = events(run.logs / "occlusion")
    for tag in ("overlays", "use/chart"):
        assert list(written[tag]) == [0, 1]
        assert np.asarray(Image.open(io.BytesIO(written[tag][1][2]))).std() > 10


def test_dead_kernels_and_mixtures_are_counted(run):
    written, head = events(run.logs / "occlusion"), run.model.heads[0]
    assert written["use/dead_kernels"][1] == 96 - len(np.unique(run.found.parts))
    used = set(zip(run.found.labels, run.found.mixtures, strict=True))
    assert written["use/dead_mixtures"][1] == 3 * head.num_mixtures - len(used)
    assert written["use/cells_per_kernel"][1][:, 2].sum() == 96


def test_the_projector_holds_each_heads_kernels(run):
    folder = run.logs / "occlusion"
    config = text_format.Parse((folder / "projector_config.pbtxt").read_text(), projector.ProjectorConfig())
    for embedding, head in zip(config.embeddings, run.model.heads, strict=True):
        directions = keras.ops.convert_to_numpy(head.kernels.directions).T
        np.testing.assert_allclose(np.loadtxt(folder / embedding.tensor_path), directions, atol=1e-4)
    use = np.loadtxt(folder / config.embeddings[0].metadata_path, skiprows=1)
    np.testing.assert_array_equal(use[:, 1], np.bincount(run.found.parts.ravel(), minlength=96))


def test_the_sample_spans_a_sorted_set_and_each_level_hides_its_share():
    labels = np.arange(200) // 50
    images = np.broadcast_to(labels[:, None, None, None], (200, 32, 32, 3)).astype("uint8")
    monitor = OcclusionMonitor(images, np.eye(4)[labels], kinds="white", max_images=30)
    assert len(monitor._labels) == 30 and set(monitor._labels) == {0, 1, 2, 3}
    np.testing.assert_array_equal(monitor._batches["clean"].images[:, 0, 0, 0], monitor._labels)
    for level, low in (("L1", 0.2), ("L2", 0.4), ("L3", 0.6)):
        hidden = (monitor._batches[level].images > 3).mean(axis=(1, 2, 3))
        assert (low <= hidden).all() and (hidden < low + 0.2).all()
    again = copy.deepcopy(OcclusionMonitor(images, labels, kinds="white", max_images=30))
    np.testing.assert_array_equal(again._batches["L2"].images, monitor._batches["L2"].images)


def test_mistakes_are_named_before_the_first_epoch(adapted_model, drawn):
    images, labels = (part[:4] for part in drawn)
    with pytest.raises(ValueError, match="Labels are missing"):
        OcclusionMonitor(images)
    with pytest.raises(ValueError, match="at least one"):
        OcclusionMonitor(images, labels, kinds=[])
    for monitor, model, message in [
        (OcclusionMonitor(images, labels), keras.Sequential(), "watches a CompNet"),
        (OcclusionMonitor(images[:, :16], labels), adapted_model, "images of shape"),
        (OcclusionMonitor(images, labels + 3), adapted_model, "out of range"),
    ]:
        monitor.set_model(model)
        with pytest.raises((TypeError, ValueError), match=message):
            monitor.on_train_begin()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_early_stopping_follows_the_occluded_accuracy_in_any_order(fresh_model, drawn):
    stopping, monitor = keras.callbacks.EarlyStopping("val_occluded_accuracy"), OcclusionMonitor(*drawn, max_images=6)
    fresh_model.compile()
    history = fresh_model.fit(drawn[0][:6], drawn[1][:6], callbacks=[stopping, monitor], verbose=0).history
    assert [stopping.best] == history["val_occluded_accuracy"]
    assert stopping.monitor_op(1.0, 0.5)
