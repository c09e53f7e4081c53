"""Models saved by earlier releases open whole, and give the answers that they gave then."""

import shutil
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from golden import make

from keras_compnet import CompNet, VMFKernel
from keras_compnet.head import compnet_head
from keras_compnet.head.novelty import Novelty
from keras_compnet.head.whitening import Whitening
from keras_compnet.layers.part_model import PartModel
from keras_compnet.saving import migrations

GOLDEN = Path(make.__file__).parent
FILES = sorted(path.with_suffix("").relative_to(GOLDEN) for path in GOLDEN.glob("format_*/*.npz"))

# Keras only warns when it leaves out an optimizer's state or a container of layers.
pytestmark = pytest.mark.filterwarnings("error:Skipping")


def opened(path):
    if path.suffix == ".keras":
        return keras.saving.load_model(path, safe_mode=True)
    model = make.unfitted()
    model.compile()
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    return model


def assert_answers(model, name):
    expected = dict(np.load(GOLDEN / f"{name}.npz"))
    discriminant = getattr(getattr(model, "head", None), "discriminant", None)
    # Before format 13 no step moved the correction, and the step is to show the state of the other weights.
    if discriminant and int(Path(name).parent.name.removeprefix("format_")) < 13:
        discriminant.correction.constraint = lambda weight: weight * 0
    found = make.answers(model, expected.pop("x"), expected.pop("y"))
    if "loss" in expected:
        # Adam magnifies the rounding of tiny gradients, so the step is judged against its own length.
        step, wanted = (x.pop("predict_after_a_step") - x["predict"] for x in (found, expected))
        np.testing.assert_allclose(step, wanted, atol=0.05 * np.abs(wanted).max(), err_msg="the step")
    # An inpainted pixel is rounded to a whole value, and machines may round it differently.
    name = str(name)
    tolerance = 3e-3 if name.endswith(("pixel_maps.keras", "scenes.keras", "detector.keras")) else 1e-4
    for key, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[key], value, rtol=tolerance, atol=tolerance, err_msg=key)
        else:
            np.testing.assert_array_equal(found[key], value, err_msg=key)


def on_its_backends(name):
    everywhere = name.stem in ("trainable", "head", "pixel_maps", "scenes", "multi", "detector", "default.weights")
    # The finder and the mask head are slow on JAX and PyTorch, so `.ci/run` gives those backends only one such file.
    slow = keras.backend.backend() != "tensorflow" and name.stem in ("pixel_maps", "scenes", "detector")
    slow &= str(name) != "format_10/scenes.keras"
    return pytest.param(name, id=str(name), marks=[pytest.mark.every_backend] * everywhere + [pytest.mark.slow] * slow)


@pytest.mark.parametrize("name", [on_its_backends(name) for name in FILES])
def test_a_golden_file_gives_its_answers(name):
    assert_answers(opened(GOLDEN / name), name)


def test_older_weights_keep_their_answers_in_a_model_with_colour_constancy(tmp_path):
    old, images = opened(GOLDEN / "format_10/default.keras"), np.load(GOLDEN / "format_10/default.keras.npz")["x"]
    old.save_weights(tmp_path / "old.weights.h5")
    config = old.get_config()
    config["settings"]["colour_constancy"] = True
    (new := CompNet.from_config(config)).load_weights(tmp_path / "old.weights.h5")
    np.testing.assert_allclose(new.predict_on_batch(images), old.predict_on_batch(images), atol=1e-6)


def test_older_weights_are_not_read_from_the_wrong_layer_of_a_vgg(tmp_path):
    def vgg(**options):
        blocks = [
            (keras.layers.Conv2D(8, 3, padding="same", name=f"conv{at}"), keras.layers.MaxPooling2D(name=f"pool{at}"))
            for at in (1, 2)
        ]
        backbone = keras.Sequential([keras.Input((16, 16, 3)), *blocks[0], *blocks[1]])
        return CompNet(backbone, num_classes=2, num_kernels=4, **options)

    assert vgg().extractor.output_names == ["pool1", "pool2"]
    vgg().save_weights(path := tmp_path / "vgg.weights.h5")
    vgg().load_weights(path)
    with h5py.File(path, "r+") as file:
        del file["vars/format_version"]
    with pytest.raises(ValueError, match=r"feature_layers=\['conv2', 'pool2'\]"):
        vgg().load_weights(path)
    vgg(feature_layers=["conv2", "pool2"]).load_weights(path)


def test_a_lost_optimizer_state_would_be_noticed():
    model = opened(GOLDEN / "format_1/trainable.keras")
    model.compile(type(model.optimizer).from_config(model.optimizer.get_config()))
    with pytest.raises(AssertionError, match="the step"):
        assert_answers(model, "format_1/trainable.keras")


def test_no_kind_of_model_is_missing_from_the_first_format():
    assert len([name for name in FILES if name.parent.name == "format_1"]) == 8


@pytest.mark.parametrize("name", ["format_1/default.keras", "format_1/default.weights.h5"])
def test_an_older_file_is_whole_after_saving_it_again(name, tmp_path):
    model, path = opened(GOLDEN / name), tmp_path / Path(name).name
    (model.save if path.suffix == ".keras" else model.save_weights)(path)
    assert_answers(opened(path), name)


def add_a_weight(monkeypatch):
    """Ahead of the layer's other weights, so that matching by position would shift them."""
    add_state = Novelty.add_state

    def with_margin(layer, name, *args):
        if name == "allowance":
            layer.margin = add_state(layer, "margin", (3,), 0.5)
        return add_state(layer, name, *args)

    monkeypatch.setattr(Novelty, "add_state", with_margin)


@pytest.mark.parametrize("name", [name for name in FILES if name.stem.startswith("default")], ids=str)
@pytest.mark.slow_variants
def test_a_later_release_can_add_a_weight_and_rename_its_private_layers(name, monkeypatch):
    add_a_weight(monkeypatch)
    for layer in (Novelty, PartModel, Whitening):
        monkeypatch.setattr(compnet_head, layer.__name__, type("Renamed", (layer,), {}))
    with pytest.raises(ValueError, match="does not hold the weights .'margin'"):
        opened(GOLDEN / name)
    migration = migrations.Migration(weights={"novelty/margin": 2.0})
    monkeypatch.setitem(migrations.MIGRATIONS, migrations.current_format() + 1, migration)
    model = opened(GOLDEN / name)
    assert model.head.novelty.margin.numpy().tolist() == [2, 2, 2]
    assert_answers(model, name)


@pytest.mark.slow
def test_a_setting_that_a_file_lacks_comes_from_its_migration_and_never_from_the_default(adapted_model, monkeypatch):
    config = adapted_model.get_config()
    del config["settings"]["whitened_channels"]
    with pytest.raises(ValueError, match=r"lacks the settings \['whitened_channels'\]"):
        CompNet.from_config(config)
    monkeypatch.setitem(migrations.MIGRATIONS[2].settings, "whitened_channels", 5)
    assert CompNet.from_config(config | {"format_version": 1}).heads[0].kernels.dimension == 5


def test_a_newer_format_is_refused(adapted_model, tmp_path):
    newer = migrations.current_format() + 1
    with pytest.raises(ValueError, match="Upgrade keras_compnet"):
        CompNet.from_config(adapted_model.get_config() | {"format_version": newer})
    adapted_model.save_weights(tmp_path / "newer.weights.h5")
    with h5py.File(tmp_path / "newer.weights.h5", "r+") as file:
        file["head/vars/format_version"][()] = newer
    with pytest.raises(ValueError, match="Upgrade keras_compnet"):
        adapted_model.load_weights(tmp_path / "newer.weights.h5")


def test_a_file_that_lost_a_layer_is_refused(tmp_path):
    path = Path(shutil.copy(GOLDEN / "format_1/default.weights.h5", tmp_path))
    with h5py.File(path, "r+") as file:
        del file["head/occlusion_map"]
    with pytest.raises(ValueError, match="does not hold the weights .'kernel', 'bias'"):
        opened(path)


class ScaledKernel(VMFKernel):
    def build(self, input_shape):
        super().build(input_shape)
        self.gain = self.add_weight(shape=(), initializer="random_normal")


@pytest.mark.parametrize("form", ["by position", "by name", "in shards"])
def test_a_subclass_keeps_its_own_weights(form, tmp_path, monkeypatch):
    saved, loaded = (keras.Sequential([keras.Input((2, 2, 4)), ScaledKernel(3)]) for _ in range(2))
    if form == "by position":
        monkeypatch.setattr(ScaledKernel, "save_own_variables", keras.Layer.save_own_variables)
    path = tmp_path / ("a.weights.json" if form == "in shards" else "a.weights.h5")
    saved.save_weights(path, max_shard_size=5e-8 if form == "in shards" else None)
    monkeypatch.undo()
    loaded.load_weights(path)
    np.testing.assert_equal(loaded.get_weights(), saved.get_weights())


def test_what_the_first_format_did_not_keep_reads_as_unknown():
    old, new = (opened(GOLDEN / f"format_{number}/default.keras").adaptation for number in (1, 2))
    assert old.held_out_accuracy is None and set(old.images_per_class.values()) == {None}
    assert "'boat' unknown" in str(old) and "'boat' 24" in str(new)
    assert old.pixel_scaling == "'tf': (RGB - [127.5, 127.5, 127.5]) / [127.5, 127.5, 127.5]"


@pytest.mark.parametrize(("number", "fills"), [(1, False), (3, True)])
def test_only_a_newer_file_paints_over_known_occluders(number, fills):
    model, hidden = opened(GOLDEN / f"format_{number}/default.keras"), np.tile(np.arange(32) < 9, (4, 32, 1))
    dark, light = (model.explain(np.where(hidden[..., None], x, make.IMAGES[:4]), hidden=hidden) for x in (0, 255))
    assert np.array_equal(dark.probabilities, light.probabilities) == fills


def test_a_golden_file_keeps_the_users_occluders():
    own = opened(GOLDEN / "format_8/multi.keras").occluders
    assert [picture.size for picture in own.pictures.textures] == [(32, 8)] * 2 and own.images.shape == (2, 32, 32, 3)


def test_the_current_format_has_a_golden_file():
    assert f"format_{migrations.current_format()}" in {name.parent.name for name in FILES}
