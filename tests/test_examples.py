"""The examples and the benchmarks, at small size."""

import functools
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import draw_stripes, make_backbone
from PIL import Image

from keras_compnet.synthetic.frames import draw_frame, save_frames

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


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("own_folder", ["photos/train", "--backbone", "backbone.keras", "--size", "32"], "overlays.png"),
        ("hand_stacked", SMALL, "hand_stacked.keras"),
        pytest.param("fine_tune", SMALL, "fine_tuned.keras", marks=pytest.mark.slow),
        ("distributed", SMALL, "distributed.keras"),
        pytest.param("tensorboard_run", SMALL, "logs/occlusion/events*", marks=pytest.mark.slow),
        ("custom_regularizer", SMALL, "logs/train/events*"),
        pytest.param("tune", [*SMALL, "--trials", "2"], "tuned.keras", marks=pytest.mark.slow),
    ],
)
def test_example(name, arguments, result, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert any(Path().glob(result))


@pytest.mark.slow
def test_the_open_world_benchmark_prints_each_table(capsys, monkeypatch):
    import open_world

    monkeypatch.setattr(open_world, "build", functools.partial(open_world.build, num_kernels=16))
    open_world.main(["photos", "--backbone", "backbone.keras", "--size", "32", "--seeds", "0"])
    text = capsys.readouterr().out
    assert all(f"| {part.capitalize()} |" in text for part in open_world.PARTS) and "nan" not in text


@pytest.mark.slow
def test_the_frames_benchmark_prints_both_rows(capsys, few_samples):
    import frames

    frames.main(
        ["drawn", "--backbone", "backbone.keras", "--size", "32", "--side", "32", "--frames", "20", "--pairs", "2"]
    )
    text = capsys.readouterr().out
    assert "| 40-60% | 0." in text and "| any, from 5% | 0." in text and "nan" not in text


@pytest.mark.slow
def test_the_fine_tuning_benchmark_prints_each_model(capsys):
    import fine_tuning

    steps = ["--steps", "2", "--baseline-steps", "2"]
    fine_tuning.main(["photos", "--backbone", "backbone.keras", "--size", "32", "--copies", "6", *steps])
    text = capsys.readouterr().out
    assert [text.count(f"| {name} |") for name in (fine_tuning.ADAPTED, fine_tuning.BASELINE, fine_tuning.TUNED)] == [
        4,
        3,
        3,
    ]
    assert "nan" not in text


@pytest.mark.slow
def test_the_papers_table_has_each_model(capsys):
    import paper_table

    options = "--backbone backbone.keras --layers fine coarse --size 32 --epochs 1 --copies 2 --kernels 16"
    paper_table.main(["photos", *options.split()])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]
    assert [row[0][2:] for row in rows] == ["Plain", *np.repeat(["p4", "p5", "Multi", "Default recipe"], 2)]
    for row in rows:
        clean, *levels, mean = map(float, row[2:7])
        assert clean >= 80 and mean == pytest.approx((clean + 4 * sum(levels)) / 13, abs=0.1)


@pytest.mark.slow
def test_the_training_benchmark_prints_both_tables(capsys):
    import training

    training.main(["photos", "--backbone", "backbone.keras", "--size", "32", "--images", "1", "4"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert len(rows) == 9 and float(rows[-1][1].rstrip(" |")) == 100


@pytest.mark.slow
def test_the_latency_benchmark_prints_each_row(capsys, monkeypatch):
    import latency

    # It changes these for good.
    monkeypatch.setattr(latency.box_head, "_MOST_SAMPLES", 0)
    monkeypatch.setattr(latency.mask_head, "_EPOCHS", 0)
    latency.main("--backbone backbone.keras --size 32 --classes 3 --rounds 1 --no-onnx".split())
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| `")]
    assert len(rows) == 5 and all(float(row[-1].rstrip(" |")) > 0 for row in rows)


@pytest.mark.slow
def test_the_audits_benchmark_prints_its_tables(capsys, few_samples):
    import auditing

    rng = np.random.default_rng(0)
    save_frames((draw_frame(rng, 2, (48, 96), 32, classes=2) for _ in range(12)), Path("frames"))
    for part in ("mistakes", "agreement"):
        auditing.main([part, "frames", "--backbone", "backbone.keras"])
    text = capsys.readouterr().out
    assert "| box | " in text and "| all | 24 | " in text and "nan" not in text
