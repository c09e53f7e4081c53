"""A layer of the user's own, in each of the three places."""

import keras
import numpy as np
import own_layers
import pytest
import reference
from conftest import copy_of, draw_stripes, make_backbone, make_model, parameters, values
from keras import ops
from own_layers import BiasedKernel, BiasedMixture, BiasedOccluder, EvenOccluder, LinearKernel, strangers, subclasses
from runtimes import FORMATS
from scipy import special

from keras_compnet import (
    CompNetHead,
    CompositionalHead,
    CompositionalMixture,
    OccluderModel,
    OcclusionReasoning,
    VMFKernel,
)
from keras_compnet.initialization import adapt_layers
from keras_compnet.regularizers import VMFRegularizer

PLACES = {"kernel_layer": "kernels", "mixture_layer": "mixtures", "occluder_layer": "occluders"}
IMAGES, LABELS = draw_stripes(6, seed=4)
IMAGES[:3, :16] = 255
IMAGES = IMAGES.astype("float32")


def adapted(drawn, **options):
    model = make_model(**{"feature_layers": "coarse"} | options)
    model.adapt(*drawn, verbose=0)
    return model


@pytest.fixture(scope="module", params=["default", "paper"])
def recipe(request):
    return request.param


@pytest.fixture(scope="module", params=[subclasses, strangers])
def model(request, recipe, drawn):
    """All three places hold a layer of the user's, on two feature layers."""
    return adapted(drawn, recipe=recipe, feature_layers=["fine", "coarse"], **request.param())


def own_equations(part, features):
    """E and O in float64."""
    kernels, mixtures, occluders = part.kernels, part.mixtures, part.occluders
    if isinstance(kernels, VMFKernel):
        directions, concentration, alpha, beta = parameters(part)
        densities = concentration * reference.unit(features) @ directions
        densities -= reference.log_normalizer(concentration, len(directions))
    else:
        densities = 20 * reference.unit(features) @ values(kernels.dense.kernel)
        alpha, beta = special.softmax(values(mixtures.logits), axis=-1), np.full((1, 32), 1 / 32)
    densities = densities + values(kernels.bias)
    objects = special.logsumexp(densities[:, :, :, None, None] + np.log(alpha), axis=-1) + values(mixtures.bias)
    return objects, special.logsumexp(densities[:, :, :, None] + np.log(beta), axis=-1) + values(occluders.bias)


def shift_biases(parts, seed=0):
    rng = np.random.default_rng(seed)
    for layer in (getattr(part, name) for part in parts for name in PLACES.values()):
        layer.bias.assign(rng.normal(size=layer.bias.shape))


@pytest.mark.parametrize("layers", [subclasses, strangers])
def test_the_papers_head_gives_the_scores_of_their_equations_and_saves_them(layers, tmp_path):
    features = np.random.default_rng(0).normal(size=(5, 2, 3, 8)).astype("float32")
    head = CompositionalHead(3, **layers())
    stacked = keras.Sequential([keras.Input((2, 3, 8)), head])
    shift_biases([head])
    wanted = reference.reason(*own_equations(head, features), 0.6, "position")["scores"]
    stacked.save(tmp_path / "model.keras")
    for one in (stacked, keras.saving.load_model(tmp_path / "model.keras")):
        np.testing.assert_allclose(one.predict_on_batch(features), wanted, atol=1e-4)


def test_the_model_gives_the_scores_of_their_equations(model):
    head = (model := copy_of(model)).head
    shift_biases(head.parts)
    head.temperature.assign(1.0)
    if head.discriminant:
        head.discriminant.blend.assign(np.zeros(3))
        head.discriminant.share_exponent.assign(0.0)
    features = model.extractor.predict_on_batch(IMAGES)
    vectors, norms = head.prepare(features)
    levels = [
        [x.repeat(zoom, 1).repeat(zoom, 2) for x in own_equations(part, values(level))]
        for part, level, zoom in zip(head.parts, vectors, (1, 2), strict=True)
    ]
    importance = None
    if model.recipe == "default":
        levels = [[sum(terms) for terms in zip(*levels, strict=True)]]
        importance = values(ops.image.resize(norms[-1][..., None], (8, 8)))[..., 0]
    prior = float(values(head.reasoning.prior))
    scores = sum(reference.reason(*level, prior, "image", importance)["scores"] for level in levels)
    wanted = special.softmax(values(head.temperature) * scores, axis=1)
    assert wanted.min() < 0.3
    np.testing.assert_allclose(model.predict(IMAGES, verbose=0), wanted, atol=2e-3)
    np.testing.assert_allclose(model.explain(IMAGES).probabilities, wanted, atol=2e-3)


@pytest.mark.slow_variants
def test_each_of_their_weights_trains_and_is_saved(model, drawn, tmp_path):
    model = copy_of(model)
    # With a soft output there is something left to learn.
    model.head.temperature.assign(0.1 * values(model.head.temperature))
    model.compile(keras.optimizers.Adam(0.01))
    losses = model.fit(IMAGES, LABELS, epochs=4, adapt=False, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    for part in model.heads:
        assert all(values(getattr(part, name).bias).any() for name in PLACES.values())
    assert not np.array_equal(*(values(part.kernels.bias) for part in model.heads))
    if model.recipe == "default":
        assert values(model.head.discriminant.correction).any()  # Only fine-tuning the backbone resets it.
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(vars(loaded.explain(IMAGES)), vars(model.explain(IMAGES)))
    for one in (loaded, model):
        one.train_on_batch(IMAGES, LABELS)
    np.testing.assert_allclose(*(values(one.heads[0].occluders.bias) for one in (loaded, model)), atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Export is tested from TensorFlow.")
@pytest.mark.parametrize("form", ["tf_saved_model", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_runs_them(model, form, tmp_path):
    (name, run, needed), changed = FORMATS[form], copy_of(model)
    pytest.importorskip(needed)
    shift_biases(changed.heads)
    changed.export(tmp_path / name, occlusion_map=True, verbose=False)
    found, wanted = run(tmp_path / name, IMAGES), changed.explain(IMAGES)
    assert np.abs(wanted.occlusion - model.explain(IMAGES).occlusion).max() > 0.05
    np.testing.assert_allclose(found["occlusion"], wanted.occlusion, atol=2e-3)
    np.testing.assert_allclose(found["probabilities"], wanted.probabilities, atol=2e-3)


@pytest.mark.slow
def test_subclasses_that_change_nothing_are_adapted_as_our_layers_are(drawn, recipe):
    layers = subclasses() | {"occluder_layer": BiasedOccluder(2)}
    own, stock = adapted(drawn, recipe=recipe, **layers), adapted(drawn, recipe=recipe, num_mixtures=2, num_occluders=2)
    for name, value in vars(stock.explain(IMAGES)).items():
        np.testing.assert_allclose(getattr(own.explain(IMAGES), name), value, atol=1e-3, err_msg=name)
    assert not any(layer.built for layer in layers.values())
    assert own.heads[0].mixtures.simplex_gradient == (recipe == "paper")
    assert [weight.name for weight in own.heads[0].occluders.trainable_weights] == ["bias"]


@pytest.mark.every_backend
def test_our_mixtures_are_fitted_to_the_densities_of_another_kernel_layer(drawn):
    model = adapted(drawn, recipe="paper", kernel_layer=LinearKernel(32))
    found = model.explain(draw_stripes(30, seed=1)[0])
    assert (found.labels == np.arange(30) % 3).all() and np.isfinite(found.unknown_score).all()
    assert found.parts.max() < 32 and "Concentration: none" in str(model.adaptation)
    model.compile()
    assert model.test_on_batch(IMAGES, LABELS, return_dict=True)["vmf_loss"] == 0


@pytest.mark.slow
def test_the_calibration_sees_each_models_own_weights(drawn):
    kernels = []
    for bias in (0.0, 3.0):
        model = make_model(feature_layers="coarse", occluder_layer=EvenOccluder(), prior=0.5)
        model.heads[0].occluders.bias.assign([bias])
        model.adapt(*drawn, verbose=0)
        assert values(model.heads[0].occluders.bias) == bias
        kernels.append(values(model.head.occlusion_map.bias))
    assert np.abs(kernels[0] - kernels[1]).max() > 0.5


@pytest.mark.slow
def test_their_weights_outlast_more_images_and_other_classes(drawn):
    images, labels = draw_stripes(64, classes=4)
    model = adapted((images[labels < 3], labels[labels < 3]), recipe="paper", **subclasses())
    model.heads[0].occluders.bias.assign([-0.5])
    model.add_images(images[:3], labels[:3], verbose=0)
    edited = model.add_classes(images[labels == 3], ["d"] * 16, verbose=0).remove_classes("a")
    assert values(edited.heads[0].occluders.bias) == -0.5
    assert (edited.explain(images[labels > 0]).labels + 1 == labels[labels > 0]).all()
    with pytest.raises(ValueError, match="cannot add or remove one"):
        adapted(drawn, recipe="paper", **strangers()).remove_classes("a")


@pytest.mark.slow
def test_a_regularizer_reaches_a_subclass_and_counts_once_in_fine_tuning(drawn):
    options = {"kernel_layer": BiasedKernel(32), "similarity_regularizer": VMFRegularizer(3.0), "restoration_weight": 1}
    model = adapted(drawn, recipe="paper", trainable_backbone=True, **options)
    model.compile()
    logs = model.train_on_batch(IMAGES, LABELS, return_dict=True)
    assert logs["regularization_loss"] == pytest.approx(logs["vmf_loss"], rel=1e-4) and logs["vmf_loss"] > 0


def stack(kernels, mixtures, occluders):
    backbone = make_backbone()
    densities = kernels(backbone.output)
    return keras.Model(backbone.input, OcclusionReasoning()([mixtures(densities), occluders(densities)])), backbone


def test_adapt_layers_gives_the_papers_layers_the_fit_of_the_papers_recipe(drawn):
    backbone, head = make_backbone(), CompositionalHead(3, 32, 4, 7)
    head(backbone.output)
    adapt_layers(head, *drawn, backbone=backbone, verbose=0)
    for found, wanted in zip(parameters(head), parameters(adapted(drawn, recipe="paper").heads[0]), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("listed", [False, True])
def test_adapt_layers_sets_what_it_knows_beside_other_layers(drawn, listed):
    layers = LinearKernel(32), CompositionalMixture(3, 2), EvenOccluder()
    model, backbone = stack(*layers)
    before = layers[0].get_weights()
    adapt_layers(list(layers) if listed else model, *drawn, backbone=backbone, verbose=0)
    np.testing.assert_equal(layers[0].get_weights(), before)
    assert (model.predict_on_batch(drawn[0]).argmax(axis=1) == drawn[1]).all()


@pytest.mark.slow
def test_a_stacked_head_of_the_default_recipe_takes_them(drawn, tmp_path):
    backbone = make_backbone()
    model = keras.Sequential([backbone, CompNetHead(3, **subclasses(16))])
    adapt_layers(model, *drawn, backbone=backbone, verbose=0)
    shift_biases(model.layers[1].parts)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[1].settings.num_kernels == 16
    np.testing.assert_array_equal(loaded.predict_on_batch(IMAGES), model.predict_on_batch(IMAGES))


@own_layers.register
class Dropping(OccluderModel):
    def __init__(self, rate=0.1, **kwargs):
        super().__init__(**kwargs)
        self.dropout, self.dense = keras.layers.Dropout(rate), keras.layers.Dense(1)

    def call(self, inputs):
        return super().call(inputs) + 1e-3 * self.dense(self.dropout(inputs))


@pytest.mark.parametrize("make", [lambda: Dropping(0.5), lambda: Dropping(rate=0.5, num_occluders=2)])
def test_a_subclass_keeps_its_arguments_without_get_config(make):
    assert [head.occluders.dropout.rate for head in copy_of(make_model(occluder_layer=make())).heads] == [0.5, 0.5]


def test_a_concentration_that_the_layer_states_is_kept():
    assert [make_model(kernel_layer=VMFKernel(32, concentration=x)).settings.concentration for x in (30, None)] == [
        30,
        None,
    ]


@pytest.mark.every_backend
def test_a_wrapped_occluder_model_is_adapted_as_a_bare_one_is(drawn):
    wrapped = keras.Sequential([keras.Input((5, 5, 32)), OccluderModel(2), keras.layers.AveragePooling2D(3, 1, "same")])
    inner, bare = (
        adapted(drawn, recipe="paper", occluder_layer=x).heads[0].occluders for x in (wrapped, OccluderModel(2))
    )
    np.testing.assert_allclose(values(inner.layers[0].coefficients), values(bare.coefficients), atol=1e-6)


class Rotating(VMFKernel):
    def call(self, inputs):
        return super().call(ops.roll(inputs, 1, axis=-1))


@pytest.mark.every_backend
def test_the_parts_are_those_of_a_subclass_that_changes_the_features(drawn):
    assert make_model(kernel_layer=BiasedKernel(32)).heads[0].stock.kernels
    model = adapted(drawn, recipe="paper", kernel_layer=Rotating(32))
    densities = values(model.heads[0].kernels(keras.tree.flatten(model.extractor(IMAGES))[0]))
    np.testing.assert_array_equal(model.explain(IMAGES).parts, densities.argmax(axis=-1))


def test_sublayers_compute_in_float32_under_mixed_precision(drawn):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = adapted(drawn, recipe="paper", kernel_layer=LinearKernel(32), occluder_layer=Dropping())
        model.compile()
        assert np.isfinite(model.train_on_batch(IMAGES, LABELS, return_dict=True)["loss"])
        assert model.heads[0].kernels.dense.compute_dtype == model.heads[0].occluders.dense.compute_dtype == "float32"
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
    finally:
        keras.config.set_dtype_policy("float32")


class Impossible(CompositionalMixture):
    def call(self, inputs):
        return super().call(inputs) + np.array([0, -np.inf], "float32")


def test_a_layer_that_is_not_finite_is_named(drawn):
    with pytest.raises(ValueError, match="`mixture_layer` gives NaN or infinity"):
        adapted(drawn, mixture_layer=Impossible(3, 2))


class Forgetful(keras.Layer):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain

    def get_config(self):
        return {}


class Holding(OccluderModel):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"occluder_layer": EvenOccluder}, "must be an instance"),
        ({"occluder_layer": Forgetful(gain=3)}, "`from_config` of Forgetful.*lacks `gain`"),
        ({"occluder_layer": Holding(keras.layers.Dense(1))}, "deserialize the layer `inner`"),
        ({"occluder_layer": keras.Sequential([keras.layers.Dense(4), OccluderModel()])}, "give it `trainable=True`"),
        ({"occluder_layer": own_layers.SoftmaxMixture(3)}, r"`occluder_layer` must map \(batch, 8, 8, 32\)"),
        ({"mixture_layer": BiasedMixture(4)}, r"to \(batch, 8, 8, 3, mixtures\)"),
        ({"kernel_layer": BiasedKernel(16)}, "`num_kernels` the value 16"),
        ({"kernel_layer": LinearKernel(32), "kernel_regularizer": "l2"}, "kernel_regularizer.*no subclass"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make_model(**options)
