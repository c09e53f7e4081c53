"""The two commands of `benchmarks/`, at small size and in this process."""

import dataclasses
import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import accelerator
import accuracy
import numpy as np
import pytest
import speed
import steps
from conftest import draw_stripes, make_backbone
from PIL import Image
from pycocotools import mask as rle
from quality import crops, masks, paper, real
from timing import agreement, growth, head, measuring, training

from keras_compnet import data
from keras_compnet.structures import geometry
from keras_compnet.synthetic.frames import draw_frame, save_frames
from keras_compnet.synthetic.objects import CLASS_NAMES

pytestmark = pytest.mark.tensorflow
SMALL = "--backbone backbone.keras --size 32"


@pytest.fixture(autouse=True)
def in_one_process(tmp_path, monkeypatch, few_fences, few_samples):
    monkeypatch.chdir(tmp_path)
    make_backbone().save("backbone.keras")
    monkeypatch.setattr(steps, "build_compnet", functools.partial(steps.build_compnet, num_kernels=16))
    for module in (steps, measuring, growth, head, training):
        monkeypatch.setattr(module, "in_new_process", steps._finished)


@pytest.fixture
def photos():
    for index, (image, label) in enumerate(zip(*draw_stripes(39), strict=True)):
        folder = Path("photos", "train" if index < 24 else "test" if index < 33 else "occluded", "abc"[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")


@pytest.fixture
def frames():
    def encoded(mask):
        found = rle.encode(np.asfortranarray(mask, "uint8"))
        return found | {"counts": found["counts"].decode()}

    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        drawn = [draw_frame(rng, 2, (64, 96), 48, classes=2) for _ in range(12)]
        document = json.loads((file := save_frames(drawn, Path("frames", split))).read_text())
        objects = (one for frame in drawn for one in zip(frame.outlines, frame.hidden, frame.cover, strict=True))
        for entry, (whole, hidden, share) in zip(document["annotations"], objects, strict=True):
            left, top, right, bottom = geometry.extent(whole & ~hidden).tolist()
            entry |= {"amodal_segmentation": encoded(whole), "segmentation": encoded(whole & ~hidden)}
            entry |= {"hidden_share": share, "visible_bbox": [left, top, right - left, bottom - top]}
        file.write_text(json.dumps(document))


@pytest.fixture
def tables(capsys):
    def printed(command, words):
        """The rows of each table, by the first words of its title."""
        command.main(f"{SMALL} {words}".split())
        text, found = capsys.readouterr().out, {}
        assert not re.search(r"\bnan\b", text)
        for title, _, *lines in map(str.splitlines, text.split("## ")[1:]):
            headings, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in lines if line)
            found[title.split(",")[0]] = [dict(zip(headings, row, strict=True)) for row in rows]
        return found

    return printed


def test_a_step_is_measured_again_only_if_it_failed_or_its_input_changed(monkeypatch):
    calls, folder = [], Path("images")
    folder.mkdir()

    def measured(function, *arguments):
        calls.append(arguments)
        return 1 / (len(calls) - 1)

    def step(*arguments):
        return steps.Steps(Path("out"))(steps.build, *arguments)

    monkeypatch.setattr(steps, "in_new_process", measured)
    with pytest.raises(ZeroDivisionError):
        step(folder, 1)
    assert [step(folder, 1), step(folder, 2), step(folder, 1)] == [1, 1 / 2, 1]
    (folder / "new.png").touch()
    assert step(folder, 1) == 1 / 3


def test_training_sees_no_truth_and_the_true_masks_score_fully(frames):
    labels, truth = masks.as_given(Path("frames/test"), masks.WHOLE_BOXES, Path("given.json"))
    assert {*json.loads(Path("given.json").read_text())["annotations"][0]} == {"id", "image_id", "category_id", "bbox"}
    assert not labels[0].masks.any()
    true = max(truth.values(), key=lambda one: one["hidden_share"])
    whole, visible = (rle.decode(true[key]) > 0 for key in ("amodal_segmentation", "segmentation"))
    assert list(masks.measures(true, whole, visible, true["hidden_share"]).values()) == [1, 1, 1, 0]
    blind = masks.measures(true, whole, whole, 0)
    assert list(blind.values()) == pytest.approx([1 - true["hidden_share"], 1, 0, true["hidden_share"]])


@pytest.mark.slow
def test_the_tables_of_crops(photos, tables):
    words = "--fine-tune photos --backbones photos --compare backbone.keras --copies 2 --epochs 1"
    found = tables(accuracy, words := f"{words} --baseline-steps 2 --tuning-steps 1 --seeds 2")
    assert [len(rows) for rows in found.values()] == [4, 4, 2, 2, 2, 1]
    assert ["±" in row["Solid"] for row in found["Accuracy"]] == [False, False, True, False]
    baseline, ours = (float(row["Solid"]) for row in found["Accuracy"][1::2])
    lead = found["Lead over the fine-tuned pooled network"][1]["Solid"]
    assert float(lead.split()[0]) == pytest.approx(ours - baseline, abs=0.11)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(steps, "in_new_process")
        assert tables(accuracy, words) == found


def test_seeds_give_a_mean_and_a_sample_deviation():
    assert crops.over_seeds([{"a": 0.7}, {"a": 0.8}, {"a": 0.9}], 1, 100) == {"a": "80.0 ± 10.0"}
    assert crops.over_seeds([{"a": 0.7}], 2) == {"a": "0.70"}


def test_crops_from_masks_have_the_true_hidden_share_and_a_true_map_scores_fully(frames):
    names, found = real.read(Path("frames/test"), 32)
    shares = found.hidden.sum(axis=(1, 2)) / found.whole.sum(axis=(1, 2))
    np.testing.assert_allclose(shares, found.shares, atol=0.05)
    assert found.shares.max() > 0.2 and {names[label] for label in found.labels} == set(CLASS_NAMES[:2])
    true = SimpleNamespace(occlusion=found.hidden, occluded_fraction=found.shares)
    assert list(real.map_scores(true, found).values()) == [1, 1, 0]


def test_the_file_of_options_asks_for_every_published_table(monkeypatch):
    file, asked = Path(accuracy.__file__).with_name("results.txt"), []
    for word in re.findall(r"data/\S+", file.read_text()):
        Path(word).mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(accuracy, "rows", lambda given: asked.append(given) or [])
    accuracy.main([f"@{file}"])
    published = set(re.findall(r"`--([\w-]+)`", (file.parents[1] / "docs/results.md").read_text())) & {*accuracy.TABLES}
    assert len(published) > 10 and all(getattr(asked[0], name.replace("-", "_")) for name in published)


@pytest.mark.slow
@pytest.mark.traced
def test_a_device_agrees_with_the_cpu_unless_its_answers_differ(monkeypatch, capsys):
    found = []
    monkeypatch.setattr(accelerator, "in_new_process", lambda *call: found.append(steps._finished(*call)) or found[-1])
    accelerator.main(["--allow-cpu", "--only", "answers", "--training-frames", "24"])
    assert capsys.readouterr().out.count("| yes |") == 7
    cpu, device = found
    explained = dataclasses.replace(device.explained, probabilities=device.explained.probabilities[:, ::-1])
    detected = [dataclasses.replace(one, labels=one.labels + 1) for one in device.detected]
    rows = agreement.compared(cpu, device._replace(loss=device.loss + 1, explained=explained, detected=detected))
    assert [cells["Call"] for _, cells in rows if cells["Agrees"] == "NO"] == ["`fit`", "`explain`", "`detect`"]


@pytest.mark.slow
def test_the_papers_table(photos, tables, monkeypatch):
    for name, value in {"VGG_16": "backbone.keras", "POOL_4": "fine", "POOL_5": "coarse", "EPOCHS": 1}.items():
        monkeypatch.setattr(paper, name, value)
    rows = tables(accuracy, "--paper photos --copies 2")["The paper's table"]
    assert [row["Model"] for row in rows] == ["Plain", *np.repeat(["p4", "p5", "Multi", "Default recipe"], 2)]
    for row in rows:
        clean, *levels, mean = map(float, list(row.values())[2:7])
        assert clean >= 80 and mean == pytest.approx((clean + 4 * sum(levels)) / 13, abs=0.1)


@pytest.mark.slow
def test_the_tables_of_settings_and_options(photos, tables):
    found = tables(accuracy, "--ablations photos --options photos --training photos --copies 1")
    assert [len(rows) for rows in found.values()] == [15, 7, 2, 6]
    assert float(found["A random start"][-1]["Clean"]) == 100


@pytest.mark.slow
def test_the_tables_of_epochs_light_and_int8(photos, tables):
    pytest.importorskip("ai_edge_litert")
    found = tables(accuracy, "--gains photos --light photos --int8 photos --copies 1 --epochs 1")
    assert {title: len(rows) for title, rows in found.items()} == {"The epochs": 3, "Light": 2, "LiteRT": 2}
    assert all(float(row["Clean"]) == 100 for row in found["The epochs"][1:] + found["LiteRT"])


@pytest.mark.slow
def test_the_tables_of_frames(frames, tables, few_samples):
    Path("found.json").write_text(json.dumps(json.loads(Path("frames/test/instances.json").read_text())["annotations"]))
    audit = "--audit frames/test --predictions found.json"
    found = tables(accuracy, f"--frames frames --masks frames --visible-masks frames {audit} --epochs 1")
    assert [len(rows) for rows in found.values()] == [6, 3, 3, 1, 2, 2]
    missing, with_our_detector = found["The audit: missing boxes"]
    assert with_our_detector["Removed"] == missing["Removed"]
    # One removed box has an IoU of 0.6 with a box that stays, and so counts as covered.
    assert (missing["Removed"], missing["In the queue"]) == ("5", "4")
    assert [row["IoU, visible"] == "given" for row in found["Masks"]] == [False, False, True]
    assert found["The audit: grades"][0]["Graded boxes"] == "24"


@pytest.mark.slow
def test_the_table_of_detection_has_a_stock_detector_on_its_own_classes(frames, tables, few_samples):
    rows = {
        frame.path.name: [
            {"box": box.tolist(), "label": name, "score": 0.9}
            for box, name in zip(frame.boxes, frame.labels, strict=True)
        ]
        for frame in data.read_boxes("frames/test")
    }
    Path("stock.json").write_text(json.dumps({"model": "Oracle", "data": "frames", "classes": ["bus"], "frames": rows}))
    found = tables(accuracy, "--detection frames --stock stock.json --epochs 1")["Detection"]
    assert [row["Detector"] for row in found] == ["CompNet", "Baseline", "CompNet", "Oracle"]
    assert float(found[3]["AP"]) == 100 > float(found[2]["AP"])


@pytest.mark.slow
def test_the_tables_of_speed(tables, monkeypatch, few_samples):
    for name, value in {"SHAPE": (2, 3, 3, 8), "KERNELS": 8, "CLASSES": (2, 3)}.items():
        monkeypatch.setattr(head, name, value)
    found = tables(speed, "--classes 3 --many-classes 5 --images 40 --few 6 --boxes 4 --doubts 9 --rounds 1")
    assert [len(rows) for rows in found.values()] == [8, 2, 9, 2, 9, 1, 3, 1]
    assert all(float(row["Ten crops or boxes"]) > 0 for row in found["Latency"])
