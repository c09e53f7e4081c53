"""The examples, at small size."""

import runpy
import sys
from pathlib import Path

import pytest
from conftest import draw_stripes, make_backbone
from PIL import Image

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("error::UserWarning")]
SMALL = ["--size", "32", "--drawings", "30", "--epochs", "1"]


@pytest.fixture(autouse=True)
def in_a_folder_of_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, (image, label) in enumerate(zip(*draw_stripes(21), strict=True)):
        folder = Path("photos", "train" if index < 15 else "test", "abc"[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.jpg")
    make_backbone().save("backbone.keras")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("own_folder", ["photos/train", "--backbone", "backbone.keras", "--size", "32"], "overlays.png"),
        ("hand_stacked", SMALL, "hand_stacked.keras"),
        ("fine_tune", SMALL, "fine_tuned.keras"),
        ("distributed", SMALL, "distributed.keras"),
        ("tensorboard_run", SMALL, "logs/occlusion/events*"),
        ("custom_regularizer", SMALL, "logs/train/events*"),
        ("tune", [*SMALL, "--trials", "2"], "tuned.keras"),
    ],
)
def test_example(name, arguments, result, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert any(Path().glob(result))
