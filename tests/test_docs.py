"""The manual's code runs as it is written, on a tiny backbone, and its reference leaves out no public name."""

import json
import re
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from conftest import FEW_FENCES, draw_stripes, make_backbone
from PIL import Image

from keras_compnet import build_compnet, data
from keras_compnet.backbones import hub
from keras_compnet.cli.main import main
from keras_compnet.synthetic.frames import draw_frame, save_frames

pytestmark = pytest.mark.tensorflow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """The language and the code of those that are to be run."""
    found = re.findall(r"(?ms)^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", page.read_text("utf-8"))
    return [(language, code) for marked, language, code in found if not marked and language != "csv"]


def small_backbone(*_):
    return keras.Sequential([keras.Input((224, 224, 3)), keras.layers.AveragePooling2D(7), make_backbone()])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)
    for index, (image, label) in enumerate(zip(*draw_stripes(40, classes=4), strict=True)):
        split = "new" if label == 3 else "train" if index < 24 else "test" if index < 36 else "more"
        (home := folder / "photos" / split / "abcd"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(home / f"{index}.png")
    shutil.copytree(folder / "photos/new/d", folder / "occluders")
    save_frames((draw_frame(rng, 2, (48, 96), 32, classes=2) for _ in range(6)), folder / "frames")
    save_frames((draw_frame(rng, 2, (48, 96), 32, classes=2) for _ in range(2)), folder / "test-frames")
    return folder


@pytest.fixture(scope="module")
def trained(files):
    """What the first tutorial leaves."""
    model = build_compnet(small_backbone(), class_names=list("abc"))
    model.compile()
    with pytest.MonkeyPatch.context() as patch:
        for setting in FEW_FENCES:
            patch.setattr(*setting)
        model.fit(data.from_folder(files / "photos/train").train, verbose=0)
    model.save(path := files.with_name("tutorial.keras"))
    return path


@pytest.mark.traced
@pytest.mark.parametrize(
    "page",
    [pytest.param(x, id=x.stem, marks=[pytest.mark.slow] * (x.parent != ROOT)) for x in PAGES if blocks(x)],
)
def test_the_code_of_a_page_runs(page, files, tmp_path, monkeypatch, request, few_fences, few_samples):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "home"))
    if "first tutorial" in page.read_text("utf-8"):
        shutil.copy(request.getfixturevalue("trained"), "model.keras")
    monkeypatch.setattr(hub, "load", small_backbone)
    monkeypatch.setattr(hub, "scaling", lambda *_: None)
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        else:
            for program, *words in map(shlex.split, code.splitlines()):
                assert (language, program, main(words)) == ("bash", "keras-compnet", 0)
    for written in re.findall(r'(?:save|savefig|export)\("([^"]+)"', "".join(code for _, code in blocks(page))):
        assert Path(written).stat().st_size


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_outside_the_site_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        titles = re.findall(r"^#+ (.*)", (ROOT / file).read_text("utf-8"), re.MULTILINE) if anchor else []
        assert (ROOT / file).exists()
        assert anchor in ["", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)]


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").iterdir())
    entries = re.findall(r"::: \S*?(\w+)\n(?:.*\n +members: \[(.*)\])?", text)
    shown = {name: members.split(", ") for name, members in entries}
    modules = {"data", "evaluation", "initialization", "layers", "losses", "occlusion", "regularizers", "__version__"}
    for name in json.loads((ROOT / "tests/public_names.json").read_text()):
        if name.startswith("keras_compnet.") and "FrameExplanation." not in name:
            *_, owner, last = name.split(".")
            assert last in shown.get(owner, {*shown, *modules}), name
