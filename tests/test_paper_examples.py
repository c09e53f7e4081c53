"""The benchmark examples, with untrained weights on small folders in the real layouts."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from local_voc import prepare_voc
from PIL import Image

pytestmark = pytest.mark.tensorflow

EXAMPLES = Path(__file__).parents[1] / "examples"
VEHICLES = ["aeroplane", "bicycle", "bus", "car", "motorbike", "train"]
CLASSES = [*VEHICLES, "boat", "bottle", "chair", "diningtable", "sofa", "tvmonitor"]
SMALL = ["--weights", "none", "--size", "32", "--kernels", "32"]


@pytest.fixture(scope="module")
def paper():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "paper_benchmark.py")))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Each class has its own red level. A white occluder covers the left half of the occluded images."""
    root, rng = tmp_path_factory.mktemp("archive"), np.random.default_rng(0)
    pascal, coco = root / "pascal3d+_occ", root / "coco_occ"

    def write(path, label=None, occluded=False):
        pixels = np.zeros((40, 64, 3), np.uint8)
        if label is not None:
            pixels[...] = (20 * label, *rng.integers(0, 200, 2))
        pixels[:, :32] |= np.uint8(255 * occluded)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, "JPEG", quality=95)

    for label, name in enumerate(CLASSES):
        for image_id in ("n1_1", "n1_2"):
            write(pascal / f"TRAINING_DATA/{name}_imagenet/{image_id}.JPEG", label)
        (pascal / f"{name}_imagenet_train.txt").write_text("n1_1\nn1_2\n")
    for label, name in enumerate(VEHICLES):
        (pascal / f"{name}_imagenet_occ.txt").write_text("n2_7_1\n")
        write(pascal / f"{name}LEVELZERO/n2_7.JPEG", label)
        for image_id in "123":
            write(coco / f"{name}_zero/{image_id}.jpg", label)
        (coco / f"{name}_ZERO_train.txt").write_text("1\n2\n")
        (coco / f"{name}_ZERO_test.txt").write_text("3\n")
        for level in ("ONE", "FIVE", "NINE"):
            for kind in ("_white", "_noise", "_texture", ""):
                write(pascal / f"{name}LEVEL{level}{kind}/n2_7_1.JPEG", label, occluded=True)
            for masks in ("_mask", "_mask_object"):
                write(pascal / f"{name}LEVEL{level}{masks}/n2_7_1.JPEG", occluded=True)
            write(coco / f"{name}_occ/{level}.jpg", label, occluded=True)
            (coco / f"{name}_{level}.txt").write_text(f"{level}\n")
    (coco / "bus_NINE.txt").unlink()
    return root


def test_a_model_that_knows_the_drawing_scores_perfectly(paper, archive, monkeypatch):
    def explain(images):
        return SimpleNamespace(labels=np.rint(images[:, 0, -1, 0] / 20), occlusion=images.min(-1) / 255)

    monkeypatch.setitem(paper.score.__globals__, "CHUNK", 4)
    oracle = SimpleNamespace(image_shape=(32, 32, 3), explain=explain)
    names, train, tests = paper.pascal_sets(archive)
    assert (names, len(tests)) == (CLASSES, 13)
    assert paper.score(oracle, train) == {"images": 24, "accuracy": 1}
    assert paper.score(oracle, tests.pop("L0")) == {"images": 6, "accuracy": 1}
    for items in tests.values():
        assert paper.score(oracle, items) == {"images": 6, "accuracy": 1, "auroc": 1}
    assert tests["L2 object"][0].mask.parent.name == "aeroplaneLEVELFIVE_mask_object"
    assert tests["L3 noise"][0].image.parent.name == "aeroplaneLEVELNINE_noise"
    _, train, tests = paper.coco_sets(archive)
    scores = [paper.score(oracle, items) for items in (train, *tests.values())]
    assert scores == [{"images": count, "accuracy": 1} for count in (12, 6, 6, 6, 5)]


@pytest.mark.parametrize(
    "dataset, layers, epochs, sizes",
    [("pascal", ["both"], "1", [6] * 13), ("coco", ["pool4", "pool5"], "0", [6, 6, 6, 5])],
)
@pytest.mark.slow
def test_paper_benchmark_runs(paper, archive, tmp_path, capsys, dataset, layers, epochs, sizes):
    out = tmp_path / "results.json"
    paper.main(
        [str(archive), "--datasets", dataset, "--layers", *layers, "--epochs", epochs, "--out", str(out), *SMALL]
    )
    results = json.loads(out.read_text())[dataset]
    assert list(results) == layers
    for scores in results.values():
        assert [score["images"] for score in scores.values()] == sizes
        assert sum("auroc" in score for score in scores.values()) == (12 if dataset == "pascal" else 0)
    assert f"{dataset}, {layers[-1]}" in capsys.readouterr().out


def test_paper_benchmark_names_what_is_missing(paper, tmp_path, capsys):
    with pytest.raises(SystemExit):
        paper.main([str(tmp_path), *SMALL])
    assert "aeroplane_imagenet_train.txt is missing" in capsys.readouterr().err


@pytest.mark.slow
def test_voc_vehicles_runs(tmp_path, capsys):
    pytest.importorskip("tensorflow_datasets")
    objects = [(name, (10 * index, 5, 10 * index + 40, 60), 0) for index, name in enumerate([*VEHICLES, "cat"])]
    data_dir, _ = prepare_voc(tmp_path, objects)
    out = tmp_path / "vehicles.keras"
    arguments = ["--data-dir", str(data_dir), "--backbone", "VGG16", "--epochs", "1", "--test-images", "4"]
    runpy.run_path(str(EXAMPLES / "voc_vehicles.py"))["main"]([*arguments, "--out", str(out), *SMALL])
    assert keras.saving.load_model(out).class_names == VEHICLES
    assert "L3" in capsys.readouterr().out
