"""A loader's classes are matched to a model's by name."""

import keras
import numpy as np
import pytest
from conftest import draw_stripes, make_model
from PIL import Image

from keras_compnet import data, evaluation, plots
from keras_compnet.callbacks import OcclusionMonitor
from keras_compnet.frames.inputs import instance_bank_of
from keras_compnet.synthetic.frames import draw_frame, save_frames

pytestmark = pytest.mark.tensorflow

NAMES = ["car", "boat", "bus", "ant"]
IMAGES, LABELS = draw_stripes(48, classes=4)
KNOWN = IMAGES[LABELS < 3], LABELS[LABELS < 3]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    def load(classes, names=NAMES, loader=None, **options):
        root = tmp_path_factory.mktemp("photos")
        for row in np.flatnonzero(np.isin(LABELS, classes)):
            (root / names[LABELS[row]]).mkdir(exist_ok=True)
            Image.fromarray(IMAGES[row]).save(root / names[LABELS[row]] / f"{row}.png")
        found = (loader or data.from_folder)(root, image_size=(32, 32), **options)
        return getattr(found, "train", found)

    return load


@pytest.fixture(scope="module")
def model():
    model = make_model(class_names=NAMES[:3])
    model.adapt(*KNOWN, verbose=0)
    model.compile()
    return model


def accuracy(model, dataset):
    model.compile()  # Keras settles on a form of labels with the first batch.
    return model.evaluate(dataset, verbose=0, return_dict=True)["accuracy"]


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize("cache", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_fit_learns_each_class_under_its_name(loaded, cache):
    model = make_model(class_names=NAMES[:3])
    model.compile()
    history = model.fit(loaded([0, 1, 2]), validation_data=loaded([0, 2]), cache=cache, verbose=0).history
    assert history["val_accuracy"] == [1] and (model.explain(KNOWN[0]).labels == KNOWN[1]).all()


@pytest.mark.slow
def test_the_closed_form_fits_do_too(loaded):
    model = make_model(class_names=NAMES[:3])
    model.adapt(loaded([0, 1, 2]), verbose=0)
    model.add_images(loaded([2]), verbose=0)
    assert (model.explain(KNOWN[0]).labels == KNOWN[1]).all()
    assert model.adaptation.images_per_class == {"car": 12, "boat": 12, "bus": 24}


@pytest.mark.parametrize("mode", ["int", "categorical", "binary"])
def test_the_loader_of_keras_is_matched_too(model, loaded, mode):
    assert accuracy(model, loaded([0, 2], loader=keras.utils.image_dataset_from_directory, label_mode=mode)) == 1


def test_labels_that_were_listed_for_the_loader_of_keras_stay(model, loaded):
    listed = [1] * 12 + [2] * 12
    assert accuracy(model, loaded([1, 2], loader=keras.utils.image_dataset_from_directory, labels=listed)) == 1


@pytest.mark.slow
def test_added_classes_take_the_loaders_names(model, loaded):
    grown = model.add_classes(loaded([3]), verbose=0)
    grown.compile()
    assert grown.class_names == NAMES and accuracy(grown, loaded([0, 1, 2, 3])) == 1
    again = model.remove_classes([0, 1]).add_classes(loaded([0, 1]), class_names=["car", "boat"], verbose=0)
    assert again.class_names == ["bus", "car", "boat"] and (again.explain(KNOWN[0]).labels == (KNOWN[1] + 1) % 3).all()
    with pytest.raises(ValueError, match="not sure what its labels mean"):
        model.remove_classes([0, 1]).add_classes(loaded([0, 1]).take(9), class_names=["car", "boat"])


@pytest.mark.slow
def test_reports_baselines_the_monitor_and_plots_follow_the_names(model, loaded):
    everything, some = loaded([0, 1, 2]), loaded([0, 2])
    models = {"ours": model, "pooled": evaluation.pooled_baseline(model, everything)}
    for report in evaluation.compare(models, some, kinds=(), occluded={"real": everything}, verbose=0).values():
        assert report.confusion_at("clean").diagonal().tolist() == [12, 0, 12]
        assert report.accuracy("real", "real").value == 1
    monitor, logs = OcclusionMonitor(some, kinds=["white"]), {}
    monitor.set_model(model)
    monitor.on_epoch_end(0, logs)
    assert logs["val_occluded_accuracy"] > 0.8
    rows = [label.get_text() for label in plots.mixture_images(model, some, classes=["bus"]).axes[0].get_yticklabels()]
    assert sum(int(row.split("n = ")[1][:-1]) for row in rows) == 12


@pytest.mark.slow
def test_a_derived_dataset_in_another_order_is_refused(model, loaded):
    ordered, in_sorted_order = loaded([0, 1, 2], class_names=NAMES[:3]), loaded([0, 1, 2])
    assert accuracy(model, ordered.map(lambda x, y: (x, y)).prefetch(1)) == 1
    for derived in (in_sorted_order.map(lambda x, y: (x, y)), in_sorted_order.concatenate(ordered)):
        with pytest.raises(ValueError, match="Pass `class_names=model.class_names`"):
            model.fit(derived, verbose=0)
        assert len(model.predict(derived, verbose=0)) >= 36
    stated = in_sorted_order.map(lambda x, y: (x, (y + 1) % 3))
    stated.class_names = model.class_names
    assert accuracy(model, stated) == 1


def test_an_unknown_class_is_named(model, loaded):
    with pytest.raises(ValueError, match="has no class 'Car'. Did you mean 'car'"):
        accuracy(model, loaded([0, 1, 2], ["Car", "boat", "bus"]))


@pytest.mark.slow
def test_a_model_without_names_goes_by_place_while_that_is_sure(loaded):
    model = make_model(class_names=None, num_classes=3)
    model.compile()
    model.adapt(loaded([0, 1, 2]), verbose=0)
    assert accuracy(model, loaded([0, 1, 2])) == 1
    with pytest.raises(ValueError, match="labels may have shifted"):
        accuracy(model, loaded([0, 2]))
    with pytest.raises(ValueError, match="names or as places"):
        make_model(class_names=None, num_classes=11).adapt(loaded([0, 1, 2], ["0", "10", "2"]))


def test_frames_are_matched_too(tmp_path):
    rng = np.random.default_rng(0)
    path = save_frames((draw_frame(rng, 2, (48, 96), 32, classes=3) for _ in range(12)), tmp_path)
    found = []
    for names in (None, NAMES[:3]):
        bank = instance_bank_of(data.from_boxes(path, image_size=(32, 32), class_names=names).train, NAMES[:3])
        found.append([sorted(one.box.sum() for one in bank.objects if one.label == label) for label in range(3)])
    assert found[0] == found[1] and all(found[0])
