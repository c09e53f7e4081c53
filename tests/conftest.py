import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
from drawn_frames import Crops, drawn_frames

from keras_compnet import build_compnet
from keras_compnet._backend import compiling
from keras_compnet.detection import fitting as detector
from keras_compnet.fences import fitting as fence_finder
from keras_compnet.frames import fitting as box_head
from keras_compnet.frames import mask_fitting as mask_head
from keras_compnet.refiner import fitting as map_refiner


def draw_stripes(count=48, classes=3, seed=0, size=(32, 32)):
    """Noisy stripes whose direction and colour tell the class, so that random features separate them."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    rows, columns = np.mgrid[: size[0], : size[1]]
    angles = (np.pi * labels / classes)[:, None, None]
    waves = np.sin(rows * np.sin(angles) + columns * np.cos(angles) + rng.uniform(0, 1, (count, 1, 1)))
    colours = 0.6 + 0.4 * np.cos(2 * np.pi * (labels[:, None] / classes + np.arange(3) / 3))
    images = (140 + 90 * waves[..., None]) * colours[:, None, None] + rng.normal(0, 8, (count, *size, 3))
    return images.clip(0, 255).astype("uint8"), labels


def make_backbone(size=(32, 32)):
    """Its random weights come from a file, since each backend would draw other ones from a seed."""
    images = keras.Input((*size, 3))
    scaled = keras.layers.Rescaling(1 / 127.5, -1)(images)
    fine = keras.layers.Conv2D(16, 5, 4, "same", activation="relu", kernel_initializer="zeros", name="fine")(scaled)
    coarse = keras.layers.Conv2D(24, 3, 2, "same", activation="relu", kernel_initializer="zeros", name="coarse")(fine)
    backbone = keras.Model(images, coarse)
    with np.load(Path(__file__).with_name("random_backbone.npz")) as weights:
        backbone.set_weights(list(weights.values()))
    return backbone


def make_model(**options):
    options = {"class_names": ["a", "b", "c"], "num_kernels": 32, "feature_layers": ["fine", "coarse"]} | options
    return build_compnet(options.pop("backbone", None) or make_backbone(), preprocessing=None, **options)


def like(adapted, **options):
    model = make_model(**options)
    model.head.set_weights(adapted.head.get_weights())
    return model


def copy_of(model):
    copy = type(model).from_config(model.get_config())
    copy.set_weights(model.get_weights())
    return copy


def values(tensor):
    return np.asarray(keras.ops.convert_to_numpy(tensor), float)


def parameters(head):
    """μ, σ, α and β, in the order that `reference.likelihoods` takes them."""
    found = head.kernels.directions, head.kernels.concentration, head.mixtures.coefficients, head.occluders.coefficients
    return [values(tensor) for tensor in found]


def run_python(code, *arguments, **environment):
    """Run `code` in a new process, which can import the test helpers, and return what it prints."""
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[1])])
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": path} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


# torch.compile needs a C++ toolchain and minutes for each model.
JIT_MODES = [False] if keras.backend.backend() == "torch" else [False, True]

FEW_FENCES = (fence_finder, "_GATE_ROUNDS", 1), (map_refiner, "_SAMPLES", 16)

_RUN_EAGERLY, _PROGRAM = keras.Model.run_eagerly, compiling.Compiled._program


def _without_tracing(self, key, function, *inputs):
    """The functions of `adapt` belong to no model, so all tests share their graphs."""
    return function if self.layers else _PROGRAM(self, key, function, *inputs)


@pytest.fixture(scope="session", autouse=True)
def without_autotuning():
    """Freeing a `tf.data` iterator waits for its tuning thread to wake, which took up to a minute of a test."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        options, original = tf.data.Options(), tf.data.Dataset._apply_debug_options
        options.autotune.enabled = False
        tf.data.Dataset._apply_debug_options = lambda dataset: original(dataset.with_options(options))


@pytest.fixture(scope="session", autouse=True)
def with_plain_kernels():
    """TensorFlow wraps each eager operation in a function, anew after every seed, which took a third of a test."""
    if keras.backend.backend() == "tensorflow":
        from tensorflow.python import pywrap_tfe
        from tensorflow.python.eager import context

        context.ensure_initialized()
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, False)


@pytest.fixture(scope="session", autouse=True)
def as_on_a_gpu():
    """On a CPU alone, PyTorch lets NumPy read a tensor, as in `tensor * array`. The library must not count on it."""
    if keras.backend.backend() == "torch":
        import torch

        original = torch.Tensor.__array__

        def checked(tensor, dtype=None, copy=None):
            frame = sys._getframe(1)
            while frame.f_globals["__name__"].split(".")[0] in ("numpy", "torch"):
                frame = frame.f_back
            assert not frame.f_globals["__name__"].startswith("keras_compnet"), "This fails on a GPU."
            return original(tensor, dtype).copy() if copy else original(tensor, dtype)

        torch.Tensor.__array__ = checked


def pytest_ignore_collect(collection_path):
    """Modules marked `tensorflow` may import it, and on the other backends it is blocked."""
    if keras.backend.backend() != "tensorflow" and collection_path.match("test_*.py"):
        return "pytest.mark.tensorflow" in collection_path.read_text() or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_variants") and not item.get_closest_marker("slow"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


def pytest_runtest_setup(item):
    """On TensorFlow, tracing a tiny model takes far longer than running it, so only some tests trace."""
    traced = item.get_closest_marker("traced") or "jit" in item.fixturenames
    eager = keras.backend.backend() == "tensorflow" and not traced
    compiling.Compiled._program = _without_tracing if eager else _PROGRAM
    keras.Model.run_eagerly = _RUN_EAGERLY.getter(lambda model: True) if eager else _RUN_EAGERLY


def pytest_runtest_teardown():
    """Models take their seed from the global one, which would pass from one test to the next."""
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def drawn():
    return draw_stripes()


@pytest.fixture(scope="session")
def tiny_backbone():
    return make_backbone


@pytest.fixture(scope="session")
def adapted_model(drawn):
    model = make_model()
    model.adapt(*drawn, verbose=0)
    return model


@pytest.fixture
def fresh_model(adapted_model):
    """An adapted model that a test may change."""
    return like(adapted_model)


@pytest.fixture
def few_samples(monkeypatch):
    """For tests of what `learn_scenes` is joined to, and not of what it learns."""
    monkeypatch.setattr(box_head, "_MAX_SAMPLES", 32)
    monkeypatch.setattr(box_head, "_SAMPLES_EACH", 4)
    monkeypatch.setattr(mask_head, "_EPOCHS", 1)
    monkeypatch.setattr(detector, "_MIN_SCENES", 16)
    monkeypatch.setattr(detector, "_MAX_SCENES", 16)


@pytest.fixture
def few_fences(monkeypatch):
    """Likewise for the fence finder and the refiner."""
    for module, name, value in FEW_FENCES:
        monkeypatch.setattr(module, name, value)


@contextlib.contextmanager
def in_graph_mode():
    """For fits of many steps. It gives a `MonkeyPatch`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keras.Model, "run_eagerly", property(lambda model: False, lambda model, value: None))
        yield patch


@pytest.fixture(scope="session")
def detecting():
    """A model that has learnt to detect drawn boats, buses and cars. Training one takes minutes."""
    return keras.saving.load_model(Path(__file__).with_name("golden") / "format_14/detector.keras")


@pytest.fixture(scope="session")
def framed():
    """A model that has learnt from frames."""
    model = make_model()
    with in_graph_mode() as patch:
        patch.setattr(box_head, "_MAX_SAMPLES", 512)
        patch.setattr(mask_head, "_EPOCHS", 6)
        model.adapt(Crops(drawn_frames(0, 40)), verbose=0)
    return model
