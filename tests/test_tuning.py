import warnings
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import keras
import keras_tuner
import numpy as np
import pytest

from keras_compnet import build_compnet
from keras_compnet.backbones import caching
from keras_compnet.callbacks import OcclusionMonitor
from keras_compnet.tuning import OCCLUDED_ACCURACY, CompNetHyperModel

pytestmark = pytest.mark.tensorflow

FIXED = {"num_classes": 3, "num_kernels": 32}


@pytest.fixture(scope="module")
def search(drawn, tiny_backbone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    hypermodel = CompNetHyperModel(tiny_backbone(), feature_layers="fine", **FIXED)
    tuner = keras_tuner.RandomSearch(hypermodel, OCCLUDED_ACCURACY, 3, seed=1, directory=directory)
    validation = tuple(part[36:] for part in drawn)
    with mock.patch.object(caching, "run_extractor", wraps=caching.run_extractor) as spy:
        tuner.search(*(part[:36] for part in drawn), validation_data=validation, epochs=2, verbose=0)
    seen = Counter(image.astype("float32").tobytes() for call in spy.call_args_list for image in call.args[1])
    return SimpleNamespace(tuner=tuner, directory=directory, validation=validation, seen=seen)


@pytest.mark.slow
def test_the_backbone_sees_each_image_once_in_the_whole_search(search, drawn):
    occluded = OcclusionMonitor(*search.validation)._batches["L2"].images
    assert {search.seen[image.astype("float32").tobytes()] for image in [*drawn[0], *occluded]} == {1}


@pytest.mark.slow
def test_every_trial_is_scored_on_occluded_images(search):
    trials = list(search.tuner.oracle.trials.values())
    assert [trial.status for trial in trials] == ["COMPLETED"] * 3
    assert all(trial.score == trial.metrics.get_best_value("val_occluded_accuracy") for trial in trials)


@pytest.mark.slow
def test_the_best_model_is_adapted_scores_as_reported_and_saves(search, tiny_backbone, tmp_path):
    # A new tuner on the old directory, as after a restart.
    hypermodel = CompNetHyperModel(tiny_backbone(), feature_layers="fine", **FIXED)
    tuner = keras_tuner.RandomSearch(hypermodel, OCCLUDED_ACCURACY, 3, directory=search.directory)
    tuner.get_best_models()[0].save(tmp_path / "best.keras")
    model = keras.saving.load_model(tmp_path / "best.keras")
    monitor, logs = OcclusionMonitor(*search.validation), {}
    monitor.set_model(model)
    monitor.on_epoch_end(0, logs)
    assert model.adapted
    assert logs["val_occluded_accuracy"] == pytest.approx(max(t.score for t in search.tuner.oracle.trials.values()))


def test_the_default_space_covers_the_settings_and_starts_at_the_recipe(tiny_backbone):
    hypermodel, hp = CompNetHyperModel(tiny_backbone(), num_classes=3), keras_tuner.HyperParameters()
    names = ["num_kernels", "num_mixtures", "concentration", "prior", "vmf_weight", "mixture_weight", "feature_layers"]
    assert hypermodel.settings(hp) == dict.fromkeys(names)
    assert hypermodel.space["feature_layers"] == [None, "fine", "coarse"]


def test_values_reach_the_model(tiny_backbone):
    space = {"num_mixtures": np.array([1, 4]), "feature_layers": ["coarse", ["fine", "coarse"]]}
    hypermodel, hp = CompNetHyperModel(tiny_backbone(), space=space, **FIXED), keras_tuner.HyperParameters()
    hp.Float("prior", 0.2, 0.8, default=0.25)
    hp.Fixed("num_mixtures", 4)
    hp.Fixed("feature_layers", "fine+coarse")
    assert hypermodel.settings(hp)["prior"] == 0.25 and "num_kernels" not in hp
    assert [(head.num_kernels, head.num_mixtures) for head in hypermodel.build(hp).heads] == [(32, 4)] * 2


@pytest.mark.slow
def test_a_named_backbone_is_built_once_and_scaled_as_usual(drawn):
    options = {"input_shape": (32, 32, 3), "feature_layers": "conv_pw_1_relu", "weights": None, **FIXED}
    built = []

    def constructor(**arguments):
        built.append(keras.applications.MobileNet(alpha=0.25, **arguments))
        return built[-1]

    hypermodel = CompNetHyperModel(constructor, **options)
    models = [hypermodel.build(keras_tuner.HyperParameters()), build_compnet(built[0], **options)]
    ours, usual = (keras.ops.convert_to_numpy(model.extractor(drawn[0][:2] * 1.0)) for model in models)
    assert len(built) == 1 and ours.max() > 0
    np.testing.assert_array_equal(ours, usual)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {"trainable_backbone": ["yes"]}}, "true or false"),
        ({"space": {"learning_rate": [0.0]}}, "learning_rate=0.0"),
        ({"space": {"prior": [0.5]}, "prior": 0.5}, "not both"),
        ({"space": {"prior": 0.5}}, "non-empty list"),
        ({"space": {"prior": [0.5, 2.0]}}, "prior=2.0"),
        ({"space": {"priors": [0.5]}}, "Did you mean 'prior'"),
        ({"space": {"feature_layers": ["fine", "corse"]}}, "Did you mean 'coarse'"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(tiny_backbone, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CompNetHyperModel(tiny_backbone(), num_classes=3, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "message"), [({}, "validation_data"), ({"epochs": 0}, "epochs=0")])
def test_a_search_that_cannot_be_scored_stops_at_once(search, drawn, tmp_path, arguments, message):
    tuner = keras_tuner.RandomSearch(search.tuner.hypermodel, OCCLUDED_ACCURACY, 3, directory=tmp_path)
    with pytest.raises(keras_tuner.errors.FatalValueError, match=message):
        tuner.search(*drawn, verbose=0, **arguments)


def searched(hypermodel, drawn, directory):
    """Each trial's hyperparameters, first and last loss, and the move of its backbone."""
    found, fit = [], hypermodel.fit

    def watched(hp, model, *args, **kwargs):
        before = model.extractor.get_weights()[0]
        history = fit(hp, model, *args, **kwargs)
        moved = np.abs(model.extractor.get_weights()[0] - before).max()
        found.append((hp.values, history.history["loss"][0] - history.history["loss"][-1], moved))
        return history

    hypermodel.fit = watched
    tuner = keras_tuner.GridSearch(hypermodel, OCCLUDED_ACCURACY, directory=directory)
    tuner.search(*drawn, validation_data=(drawn[0][:6], drawn[1][:6]), epochs=2, verbose=0)
    return tuner, found


SETTLED = FIXED | dict.fromkeys(["num_mixtures", "concentration", "prior", "vmf_weight", "mixture_weight"])


@pytest.mark.slow
def test_each_trial_trains_at_its_learning_rate(tiny_backbone, drawn, tmp_path):
    space = {"learning_rate": [1e-4, 1e-3]}
    hypermodel = CompNetHyperModel(tiny_backbone(), space=space, feature_layers="fine", **SETTLED)
    (slow, small_fall, _), (fast, large_fall, _) = searched(hypermodel, drawn, tmp_path)[1]
    assert [slow, fast] == [{"learning_rate": 1e-4}, {"learning_rate": 1e-3}] and 1e-5 < small_fall < large_fall / 3


@pytest.mark.slow
def test_a_trainable_backbone_is_searched_and_each_trial_has_its_own(tiny_backbone, drawn, tmp_path):
    backbone, space = tiny_backbone(), {"trainable_backbone": [True, False]}
    hypermodel = CompNetHyperModel(backbone, space=space, feature_layers="fine", learning_rate=1e-3, **SETTLED)
    tuner, found = searched(hypermodel, drawn, tmp_path)
    assert [moved > 0 for _, _, moved in found] == [True, False]
    np.testing.assert_equal(backbone.get_weights(), tiny_backbone().get_weights())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for model in tuner.get_best_models(2):
            assert np.mean(model.explain(drawn[0]).labels == drawn[1]) > 0.9


def test_regularizers_are_searched_under_lasting_names(tiny_backbone):
    space = {"kernel_regularizer": [keras.regularizers.L1(0.5), None]}
    hypermodel, hp = CompNetHyperModel(tiny_backbone(), space=space, **FIXED), keras_tuner.HyperParameters()
    assert hypermodel.build(hp).heads[0].kernels.kernel_regularizer.l1 == 0.5
    assert hp["kernel_regularizer"] == "L1({'l1': 0.5})"
