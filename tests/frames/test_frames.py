"""The frames of `from_boxes` reach the model, whatever is done to the dataset or to the classes."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from conftest import copy_of, make_model
from drawn_frames import drawn_frames, labelled

from keras_compnet import data
from keras_compnet.frames import fitting as box_head
from keras_compnet.frames import mask_fitting as mask_head
from keras_compnet.frames import sampling as instances
from keras_compnet.frames.box_head import COARSE_MAPS, MASKS
from keras_compnet.frames.inputs import instance_bank_of
from keras_compnet.structures import geometry
from keras_compnet.synthetic.frames import save_frames

pytestmark = pytest.mark.tensorflow
NAMES = ["boat", "bus", "car"]


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return save_frames(drawn_frames(3, 16), tmp_path_factory.mktemp("frames"))


def boxes_of(labels, names=None):
    return data.from_boxes(labels, image_size=(32, 32), class_names=names)


def counts(dataset, names=NAMES):
    return np.bincount(instance_bank_of(dataset, names).labels, minlength=len(names)).tolist()


def test_a_derived_dataset_brings_the_frames_of_all_its_parents(labels):
    train = boxes_of(labels).train
    boats, buses, cars = counts(train)
    for derived in (train.prefetch(1), train.map(lambda x, y: (x, y)).cache(), train.unbatch().shuffle(9).batch(4)):
        assert counts(derived) == [boats, buses, cars]
    both = boxes_of(labels, ["car"]).train.concatenate(boxes_of(labels, ["boat"]).train)
    assert counts(both, ["car", "x", "boat"]) == [cars, 0, boats]
    without_boats = train.unbatch().filter(lambda x, y: y > 0).map(lambda x, y: (x, 2 - y)).batch(4)
    without_boats.class_names = ["car", "bus"]
    assert counts(without_boats, ["bus", "car"]) == [buses, cars]
    without_boats.class_names = ["car", "coach"]
    with pytest.warns(UserWarning, match="no classes named .'coach'"):
        assert counts(without_boats, ["coach", "car"]) == [0, cars]


@pytest.mark.slow
def test_a_class_that_is_dropped_shifts_no_label(labels, few_samples):
    document = json.loads(labels.read_text())
    for box in document["annotations"]:
        box["attributes"]["occluded"] |= box["category_id"] == 0
    (path := labels.with_name("no_boats.json")).write_text(json.dumps(document))
    boxes, model = boxes_of(path), make_model(class_names=["bus", "car"])
    model.compile()
    model.fit(boxes.train.prefetch(1), verbose=0)
    assert model.box_head.trained_on.numpy().all()
    bank = instance_bank_of(boxes.train.prefetch(1), model.class_names)
    for label in (0, 1):
        ours = [geometry.log_aspect(one.box) for one in bank.objects if one.label == label]
        sides = np.array([x["bbox"][2:] for x in document["annotations"] if x["category_id"] == label + 1])
        assert sorted(ours) == pytest.approx(sorted(np.log(sides[:, 0] / sides[:, 1])), abs=0.05)


@pytest.mark.slow
def test_fit_learns_the_frames_once_and_again_for_a_new_class(labels, few_samples, monkeypatch):
    fits = []
    monkeypatch.setattr(box_head, "fit_mask_head", lambda *given: fits.append(None) or mask_head.fit_mask_head(*given))
    monkeypatch.setattr(mask_head, "_MIN_CLASS_SAMPLES", 2)
    model, two, car = make_model(class_names=NAMES[:2]), boxes_of(labels, NAMES[:2]), boxes_of(labels, ["car"])
    model.compile()
    for cache in (True, None):
        model.fit(two.train, cache=cache, verbose=0)
    grown = model.add_classes(car.train, verbose=0)
    head = grown.box_head
    assert len(fits) == 1 and head.classifier.known.numpy().tolist() == [1, 1, 0]

    (partly := copy_of(grown)).learn_scenes(car, verbose=0)
    for layer in ("classifier", "fine"):
        np.testing.assert_equal(getattr(partly.box_head, layer).get_weights(), getattr(head, layer).get_weights())
    grown.compile()
    grown.fit(boxes_of(labels).train, verbose=0)
    assert len(fits) == 3 and head.classifier.known.numpy().all() and not grown.visible_only
    grown.fit(data.from_boxes(labels, image_size=(32, 32), visible_only=True).train, verbose=0)
    assert len(fits) == 4 and grown.visible_only


@pytest.mark.slow
def test_fit_on_frames_gives_an_older_model_a_mask_head(labels, few_samples):
    model = keras.saving.load_model(Path(__file__).parents[1] / "golden" / "format_6" / "scenes.keras")
    model = model.remove_classes(2)
    assert model.box_head.kind == COARSE_MAPS
    model.compile()
    model.fit(boxes_of(labels, NAMES[:2]).train, verbose=0)
    assert model.box_head.kind == MASKS and not model.box_head.retired


def test_a_crowded_frame_compares_a_number_of_boxes_that_grows_in_proportion(monkeypatch):
    compared, shared_area, rng = [], geometry.shared_area, np.random.default_rng(0)
    monkeypatch.setattr(geometry, "shared_area", lambda *boxes: compared.append(shared_area(*boxes)) or compared[-1])
    totals = []
    for count in (150, 1500):
        corners, zeros = rng.uniform(0, 40, (count, 2)), np.zeros(count, int)
        sampler = instances.InstanceSampler(1, 0, False)
        sampler.add(0, labelled(np.zeros((70, 70, 3), "uint8"), np.hstack([corners, corners + 30]), 0), zeros)
        totals.append(sum(one.size for one in compared) - sum(totals))
    assert totals[1] <= 11 * totals[0] and len(sampler.bank((), np.arange(1)).objects) > 100
