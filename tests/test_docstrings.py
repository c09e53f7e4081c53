"""Every public function describes its arguments and its result, and has an example that works."""

import doctest
import importlib
import inspect
import re

import keras
import keras_tuner
import numpy as np
import pytest
from conftest import copy_of
from local_voc import prepare_voc
from PIL import Image
from test_public_names import MEMBERS, public_objects

import keras_compnet
from keras_compnet.synthetic.frames import draw_frame, save_frames

pytestmark = pytest.mark.tensorflow

# Users are given these, and do not make them.
RESULTS = {"Adaptation", "CompNet", "Estimate", "Explanation", "Localisation", "Report", "Splits"}
RESULTS |= {"Annotations", "BoxReview", "BoxSplits", "DetectionReport", "Frame", "FrameExplanation", "RecallReport"}
SLOW = "BoxReview|review_boxes|audit_boxes|CompNetHyperModel|export|detect"


def documented(*marks):
    """By the shortest name, with `marks` on those in `SLOW`. A mere override has its library's docstring."""
    found = {}
    for name, item in public_objects():
        *_, owner, last = name.split(".")
        inherited = owner in MEMBERS and (hasattr(keras.Model, last) or hasattr(keras_tuner.HyperModel, last))
        own = "Args:" in (item.__doc__ or "")
        if callable(item) and last not in RESULTS and (own or not inherited):
            found.setdefault(item, name)
    return [
        pytest.param(name, item, id=name.removeprefix("keras_compnet."), marks=marks if re.search(SLOW, name) else ())
        for item, name in found.items()
    ]


def run_example(text, names):
    example = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    output = []
    result = doctest.DocTestRunner().run(example, out=output.append, clear_globs=False)
    assert result.attempted and not result.failed, "".join(output) or "There is no example."
    return example.globs


@pytest.fixture(scope="module")
def prelude(tmp_path_factory):
    keras.utils.set_random_seed(0)
    names, folder = run_example(keras_compnet.__doc__, {}), tmp_path_factory.mktemp("examples")
    for number, (image, label) in enumerate(zip(names["images"], names["labels"], strict=True)):
        path = folder / "photos" / names["model"].class_names[label] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    rng = np.random.default_rng(0)
    save_frames((draw_frame(rng, 2, (48, 80), 32, classes=3) for _ in range(6)), folder / "frames")
    return names, folder


@pytest.mark.parametrize(("name", "item"), documented())
def test_the_docstring_is_complete(name, item):
    text, signature = inspect.cleandoc(item.__doc__), inspect.signature(item)
    described = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w*, ]+):", text.partition("Args:")[2], re.MULTILINE)))
    assert set(signature.parameters) - {"self", "kwargs"} <= set(described)
    assert inspect.isclass(item) or ("Returns:" in text) == (signature.return_annotation not in (None, "None"))


@pytest.mark.parametrize(("name", "item"), documented(pytest.mark.slow))
def test_the_example_works(name, item, prelude, monkeypatch, few_samples):
    names, folder = prelude
    monkeypatch.chdir(folder)
    if name.endswith("from_tfds"):
        prepare_voc(folder)
        monkeypatch.setattr("tensorflow_datasets.download.DownloadManager.download_and_extract", None)
    if name.endswith("segment_boxes"):
        monkeypatch.setattr("keras_compnet.labels.segmenting._load", lambda _: lambda image, boxes: [None] * len(boxes))
    module = importlib.import_module(".".join(part for part in name.split(".")[:-1] if part not in MEMBERS))
    if name.endswith("learn_scenes"):
        names = names | {"model": copy_of(names["model"])}
    run_example(inspect.cleandoc(item.__doc__), {public: getattr(module, public) for public in module.__all__} | names)
