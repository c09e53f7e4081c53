"""A CompNet has a name, a graph and `losses`, and can be subclassed."""

import inspect

import keras
import numpy as np
import pytest
from conftest import like, make_backbone

from keras_compnet import CompNet, build_compnet
from keras_compnet.models.blueprint import blueprint_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    "name", "compile fit evaluate predict train_on_batch test_on_batch summary save save_weights export".split()
)
def test_keras_s_arguments_keep_their_places(name):
    def positional(cls):
        found = inspect.signature(getattr(cls, name)).parameters.values()
        return [one.name for one in found if one.kind == one.POSITIONAL_OR_KEYWORD]

    assert positional(CompNet) == positional(keras.Model)


def test_the_constructor_has_the_defaults_of_build_compnet():
    ours, theirs = (inspect.signature(one).parameters for one in (blueprint_of, build_compnet))
    named = [name for name in ours if name != "settings"]
    assert [ours[name] for name in named] == [theirs[name] for name in named]
    assert {theirs[name].default for name in theirs.keys() - ours.keys() - {"name"}} == {None}


@pytest.mark.every_backend
def test_a_model_made_of_its_input_and_output_gives_its_answers_after_saving(adapted_model, drawn, tmp_path):
    model, images = like(adapted_model, name="mine"), drawn[0][:4].astype("float32")
    outer = keras.Model(model.input, [model.output, keras.ops.argmax(model.output, axis=1)])
    assert (model.input_shape, model.output_shape) == (outer.input_shape, outer.output_shape[0])
    outer.save(tmp_path / "outer.keras")
    loaded = keras.saving.load_model(tmp_path / "outer.keras")
    probabilities, labels = loaded.predict_on_batch(images)
    np.testing.assert_allclose(probabilities, adapted_model.predict_on_batch(images), atol=1e-5)
    assert labels.tolist() == drawn[1][:4].tolist() and loaded.get_layer("mine").class_names == model.class_names


@pytest.mark.traced
@pytest.mark.every_backend
def test_inside_another_model_it_keeps_the_terms_that_need_no_labels(adapted_model, drawn):
    options = {"trainable_backbone": True, "weight_decay": 0.01, "kernel_regularizer": keras.regularizers.L1(0.01)}
    model, images = like(adapted_model, **options), drawn[0].astype("float32")
    model.compile()
    own = model.test_on_batch(images, drawn[1], return_dict=True)
    outer = keras.Sequential([keras.Input((32, 32, 3)), model])
    outer.compile(loss="sparse_categorical_crossentropy")
    assert min(own[name] for name in ("weight_loss", "vmf_loss", "regularization_loss")) > 0.1
    assert outer.test_on_batch(images, drawn[1]) == pytest.approx(own["loss"] - own["mixture_loss"], rel=1e-4)


@keras.saving.register_keras_serializable(package="tests")
class Cautious(CompNet):
    def __init__(self, backbone, caution=0.0, **options):
        super().__init__(backbone, **options)
        self.caution = caution

    def call(self, inputs, training=False):
        probabilities = super().call(inputs, training)
        self.add_loss(self.caution * keras.ops.mean(keras.ops.max(probabilities, axis=1)))
        return probabilities

    def get_config(self):
        return super().get_config() | {"caution": self.caution}


@pytest.mark.slow
def test_a_subclass_is_built_trained_changed_and_saved(drawn, tmp_path):
    model = Cautious(make_backbone(), caution=2.0, class_names=["a", "b", "c"], num_kernels=32, name="cautious")
    model.compile()
    history = model.fit(*drawn, verbose=0).history
    assert history["regularization_loss"][0] == pytest.approx(
        2 * model.predict_on_batch(drawn[0]).max(1).mean(), abs=0.02
    )
    model.remove_classes("b").save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(loaded), loaded.caution, loaded.name, loaded.class_names) == (Cautious, 2.0, "cautious", ["a", "c"])


def test_compile_leaves_the_optimizers_methods_alone(adapted_model):
    optimizer = keras.optimizers.SGD(1.0)
    like(adapted_model, trainable_backbone=True).compile(optimizer)
    assert "apply" not in vars(optimizer)
