import base64
import csv
import io
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_compnet import CompNet, build_compnet, data
from keras_compnet.cli import checkpoints, inputs, outputs
from keras_compnet.cli.main import main
from keras_compnet.evaluation import evaluate
from keras_compnet.saving.files import replacing
from keras_compnet.synthetic.objects import draw_objects

# Python hides these from users, but pytest shows them, on the stderr that these tests read.
pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

NAMES = ["<b>&$x$", "=1+1", "train"]
STEPS = 2  # 24 images in batches of 12


def write_classes(root, count, seed):
    for index, (image, label) in enumerate(zip(*draw_objects(count, size=40, num_classes=3, seed=seed), strict=True)):
        (root / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / NAMES[label] / f"{index // 3}.png")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """photos/train, photos/test and backbone.keras."""
    home = tmp_path_factory.mktemp("cli")
    write_classes(home / "photos/train", 24, seed=0)
    write_classes(home / "photos/test", 6, seed=1)
    keras.utils.set_random_seed(0)
    layers = [keras.Input((32, 32, 3)), keras.layers.Rescaling(1 / 127.5, -1), keras.layers.Conv2D(16, 8, 8)]
    keras.Sequential(layers).save(home / "backbone.keras")
    return home


def training(home, out, *options, source="photos"):
    common = ["--backbone", home / "backbone.keras", "--batch-size", 12, "--out", out]
    return [str(word) for word in ["train", home / source, *common, *options]]


@pytest.fixture(scope="module")
def trained(home):
    assert main(training(home, home / "model.keras", "--epochs", 1, "--reject", 0.2, "--validation-split", 0.3)) == 0
    return home / "model.keras"


@pytest.fixture(scope="module")
def model(trained):
    return keras.saving.load_model(trained)


@pytest.fixture
def command(capsys):
    def run(*argv, status=0):
        capsys.readouterr()
        found = main([str(word) for word in argv])
        captured = capsys.readouterr()
        assert found == status, captured.err
        return captured

    return run


def test_train_writes_a_calibrated_model_and_nothing_else(home, model):
    assert (model.class_names, tuple(model.image_shape)) == (NAMES, (32, 32, 3))
    assert model.adapted and np.isfinite(model.rejection_threshold)
    assert sorted(path.name for path in home.glob("[!.]*")) == ["backbone.keras", "model.keras", "photos"]


@pytest.mark.slow
def test_train_reads_a_csv_with_a_named_backbone(home, command, tmp_path):
    rows = [[path, path.parent.name] for path in sorted(home.glob("photos/test/*/*"))]
    with open(tmp_path / "list.csv", "w", newline="") as stream:
        csv.writer(stream).writerows([["path", "label"], *rows])
    options = ["--backbone", "MobileNet", "--weights", "none", "--feature-layers", "conv_pw_2_relu"]
    out = tmp_path / "new/m.keras"
    done = command("train", tmp_path / "list.csv", *options, "--image-size", 32, "--epochs", 0, "--out", out)
    assert done.out == f"Saved {out}\n"
    assert inputs.load_compnet(out).class_names == NAMES


def test_a_class_called_train_is_not_a_split(home):
    assert inputs.locate_data(home / "photos", "train") == home / "photos/train"
    assert inputs.locate_data(home / "photos/train", "train") == home / "photos/train"


@pytest.mark.slow
def test_predict_agrees_with_the_library(home, trained, model, command):
    rows = json.loads(command("predict", trained, home / "photos/test", "--format", "json").out)
    found = model.explain(data.from_folder(home / "photos/test", image_size=(32, 32)).all)
    np.testing.assert_allclose([list(row["probabilities"].values()) for row in rows], found.probabilities, atol=1e-5)
    for field in ("occluded_fraction", "unknown_score"):
        np.testing.assert_allclose([row[field] for row in rows], getattr(found, field), atol=1e-5)
    assert [row["label"] for row in rows] == [NAMES[label] for label in found.labels]
    assert [row["rejected"] for row in rows] == found.rejected.tolist()


def test_names_stay_text_and_overlays_do_not_collide(home, trained, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = ["=a.png", "=a.bmp", "two\nlines.png"]
    for file in files:
        shutil.copy(home / "photos/train/=1+1/0.png", file)
    done = command("predict", trained, *files[:2], "--format", "csv", "--overlays", "maps")
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert [(row["path"], row["label"]) for row in rows] == [("'=a.png", "'=1+1"), ("'=a.bmp", "'=1+1")]
    assert {row["overlay"] for row in rows} == {"maps/=a-overlay.png", "maps/=a-overlay-2.png"}
    assert [Image.open(path).format for path in (tmp_path / "maps").glob("[!.]*")] == ["PNG", "PNG"]
    header, line = command("predict", trained, files[2]).out.splitlines()
    assert header.split()[-2:] == ["unknown_score", "rejected"]
    assert line.split()[:2] == ["two\\nlines.png", "=1+1"]


@pytest.mark.slow
def test_a_broken_image_is_skipped_only_on_request(home, trained, command, tmp_path):
    (tmp_path / "broken.jpg").write_text("not a photo")
    argv = ["predict", trained, home / "photos/test/train", tmp_path]
    assert "broken.jpg" in command(*argv, status=1).err
    done = command(*argv, "--skip-broken")
    assert "broken.jpg" in done.err and len(done.out.splitlines()) == 3


@pytest.mark.slow
def test_evaluate_uses_the_test_folder_and_writes_html(home, trained, model, command, tmp_path):
    done = command("evaluate", trained, home / "photos", "--format", "json", "--html", tmp_path / "report.html")
    clean = json.loads(done.out)["rows"][0]
    labels = model.explain(data.from_folder(home / "photos/test", image_size=(32, 32)).all).labels
    assert (clean["images"], clean["accuracy"]) == (6, np.mean(labels == [0, 0, 1, 1, 2, 2]))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;&amp;$x$" in page and NAMES[0] not in page
    sources = [source.removeprefix("data:image/png;base64,") for source in re.findall(r'(?:src|href)="(.*?)"', page)]
    assert [Image.open(io.BytesIO(base64.b64decode(source))).format for source in sources] == ["PNG"] * 3


@pytest.mark.slow
def test_train_and_evaluate_take_the_users_occluders(home, trained, model, tmp_path, capsys):
    Image.new("RGB", (9, 9), "magenta").save(texture := tmp_path / "texture.png")
    for name, options in {"plain": [], "own": ["--occluders", texture]}.items():
        assert main(training(home, tmp_path / f"{name}.keras", "--epochs", 0, *options)) == 0
    plain, own = (keras.saving.load_model(tmp_path / f"{name}.keras").heads[0].occluders for name in ("plain", "own"))
    assert np.abs(plain.coefficients - own.coefficients).max() > 0.01
    capsys.readouterr()
    assert main(["evaluate", str(trained), str(home / "photos"), "--format", "json", "--occluders", str(texture)]) == 0
    images = data.from_folder(home / "photos/test", image_size=(32, 32)).all
    assert capsys.readouterr().out.strip() == evaluate(model, images, occluders=texture).to_json().strip()


def test_evaluate_keeps_the_numbering_when_classes_are_absent(home, trained, command, tmp_path):
    shutil.copytree(home / "photos/test/train", tmp_path / "train")
    report = json.loads(command("evaluate", trained, tmp_path, "--format", "json", "--max-images", 1).out)
    assert np.sum(report["confusion"], axis=1).astype(bool).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("train nowhere", "nowhere"),
        ("train photos --out model.h5", ".keras"),
        ("train photos --out model.keras/inside.keras", "--out"),
        ("train photos --backbone ResNet5", "ResNet50"),
        ("train photos --backbone backbone.keras --out backbone.keras", "replace the backbone"),
        ("train photos --reject 0.1 --validation-split 0", "--validation-split"),
        ("train photos --reject 0.01 --backbone backbone.keras", "100 validation images"),
        ("train photos/test/train --backbone backbone.keras", "class folders"),
        ("predict absent.keras photos", "absent.keras"),
        ("predict photos/test/train/0.png photos", "not a .keras"),
        ("predict backbone.keras photos", "not a trained CompNet"),
        ("predict model.keras absent.jpg", "absent.jpg"),
        ("evaluate model.keras photos --html model.keras", ".html"),
        ("demo --out demo.txt", ".png"),
    ],
)
def test_user_errors_are_one_line(home, trained, command, monkeypatch, argv, cause):
    monkeypatch.chdir(home)
    done = command(*argv.split(), status=1)
    assert done.out == "" and len(done.err.splitlines()) == 1
    assert cause in done.err and "--traceback" not in done.err


@pytest.mark.parametrize(
    ("argv", "name"),
    [
        ("train {home}/photos --out mine.keras", "mine.keras"),
        ("export {model} --out mine.onnx", "mine.onnx"),
        ("export {model} --out .", "saved_model.pb"),
        ("evaluate {model} {home}/photos --html mine.html", "mine.html"),
        ("demo", "demo-frame.png"),
        ("segment boxes.csv --out mine.json", "mine.json"),
        ("annotate {model} boxes.csv --out mine.csv", "mine.csv"),
        ("annotate {model} boxes.csv --out new.csv", "new-doubtful.html"),
    ],
)
def test_no_command_replaces_a_file_of_the_users(home, trained, command, tmp_path, monkeypatch, argv, name):
    monkeypatch.chdir(tmp_path)
    Path("boxes.csv").write_text(f"path,xmin,ymin,xmax,ymax\n{home / 'photos/test/train/0.png'},2,4,30,32")
    Path(name).write_text("mine")
    done = command(*(word.format(home=home, model=trained) for word in argv.split()), status=1)
    assert "did not write" in done.err and name in done.err and Path(name).read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(["boxes.csv", name])


def test_an_overlay_takes_another_name_than_the_users_file(home, trained, command, tmp_path):
    (tmp_path / "0-overlay.png").write_text("mine")
    assert (
        "0-overlay-2.png" in command("predict", trained, home / "photos/test/train/0.png", "--overlays", tmp_path).out
    )
    assert (tmp_path / "0-overlay.png").read_text() == "mine"


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "old.html").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "old.html") as partial:
        partial.write_text("ne")
        raise OSError("The disk is full.")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


# Runs the command, and kills it in the given training step or with the given archive half written.
DOOMED = """
import os, signal, sys, zipfile
import keras
from keras_compnet.cli.main import main

moment, steps = sys.argv[1], []
close, begin = zipfile.ZipFile.close, keras.callbacks.CallbackList.on_train_batch_begin

def closing(archive):
    if archive.mode == "w" and archive.fp and str(archive.filename).endswith(moment):
        archive.fp.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    close(archive)

def beginning(*args, **kwargs):
    steps.append(None)
    if moment == f"step {len(steps)}":
        os.kill(os.getpid(), signal.SIGKILL)
    begin(*args, **kwargs)

zipfile.ZipFile.close, keras.callbacks.CallbackList.on_train_batch_begin = closing, beginning
main(sys.argv[2:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_train_survives_kills_in_mid_epoch_and_mid_save(home, trained, command, tmp_path, monkeypatch):
    out = shutil.copy(trained, tmp_path / "model.keras")
    shutil.copytree(home / ".keras-compnet", tmp_path / ".keras-compnet")
    argv = training(home, out, "--epochs", 2)

    def kill(moment):
        done = subprocess.run([sys.executable, "-c", DOOMED, moment, *argv], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (-signal.SIGKILL, ""), done.stderr
        assert out.read_bytes() == trained.read_bytes()
        assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["model.keras", "model.keras.checkpoint"]
        return done.stderr

    assert "Resuming" not in kill(f"step {STEPS + 2}")
    assert "Resuming after epoch 1" in kill("epoch-2.keras")
    assert "Resuming after epoch 1" in kill("model.keras")
    assert all(path.stat().st_size for path in tmp_path.glob("*/*/.partial-*/*.keras"))
    assert len(list(tmp_path.glob("*/*/.partial-*/*.keras"))) == 2
    monkeypatch.setattr(CompNet, "adapt", lambda *_, **__: pytest.fail("A resumed run adapted again."))
    assert "Resuming after epoch 2" in command(*argv).err
    assert int(keras.saving.load_model(out).optimizer.iterations) == 2 * STEPS
    assert list(tmp_path.glob("[!.]*")) == [out]


@pytest.mark.slow
def test_a_resumed_run_keeps_the_users_occluders(home, command, tmp_path, monkeypatch, few_fences):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    options = "--epochs", 1, "--image-size", 64, "--occluders", home / "photos/test/train"
    command(*training(home, tmp_path / "whole.keras", *options))
    with monkeypatch.context() as patch:
        patch.setattr(CompNet, "fit", interrupt)
        command(*training(home, tmp_path / "resumed.keras", *options), status=130)
    assert "Resuming after epoch 0" in command(*training(home, tmp_path / "resumed.keras", *options)).err
    whole, resumed = (keras.saving.load_model(tmp_path / f"{name}.keras") for name in ("whole", "resumed"))
    images = draw_objects(6, size=64, num_classes=3, seed=2)[0]
    np.testing.assert_allclose(resumed.explain(images).occlusion, whole.explain(images).occlusion, atol=0.02)


@pytest.mark.slow
def test_only_the_same_data_and_settings_resume(home, command, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def attempt(*options):
        return command(*training(tmp_path, tmp_path / "m.keras", *options), status=130).err

    shutil.copytree(home / "photos", tmp_path / "photos")
    shutil.copy(home / "backbone.keras", tmp_path)
    monkeypatch.setattr(CompNet, "fit", interrupt)
    attempt()
    monkeypatch.setattr(CompNet, "adapt", interrupt)
    assert "other data or settings" in attempt("--recipe", "paper")
    assert "Resuming after epoch 0" in attempt("--quiet")

    photo = tmp_path / "photos/train/train/0.png"
    Image.open(photo).rotate(90).save(photo)
    assert "other data or settings" in attempt()
    shutil.copytree(home / "photos", tmp_path / "photos", dirs_exist_ok=True)

    backbone = keras.saving.load_model(home / "backbone.keras")
    backbone.set_weights([-weight for weight in backbone.get_weights()])
    backbone.save(tmp_path / "backbone.keras")
    assert "other data or settings" in attempt()
    shutil.copy(home / "backbone.keras", tmp_path)
    assert "Resuming" not in attempt("--restart")


def test_a_damaged_checkpoint_is_not_used_and_a_folder_of_the_users_stays(tmp_path):
    store = checkpoints.Checkpoints(tmp_path / "m.keras", "0" * 16)
    store.start()
    (store.root / "run-best").mkdir()
    (store.folder / "epoch-1.keras").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="damaged"):
        assert store.restore() is None
    store.remove()
    assert [one.name for one in store.root.iterdir()] == ["run-best"]


@pytest.mark.slow
def test_demo(command, tmp_path, few_samples):
    sizes = ["--train-images", 24, "--test-images", 6, "--image-size", 32, "--epochs", 1]
    title, header, compnet, pooled, _ = command("demo", *sizes, "--out", tmp_path / "demo.png").out.splitlines()
    assert "drawn" in title and re.findall(r"clean|L\d", header) == ["clean", "L1", "L2", "L3"]
    assert re.fullmatch(r"CompNet( +\d+\.\d){4}", compnet) and re.fullmatch(r"Pooled head( +\d+\.\d){4}", pooled)
    assert all(np.asarray(Image.open(tmp_path / name)).std() > 10 for name in ("demo.png", "demo-frame.png"))


def test_drawn_objects_are_seeded_and_balanced():
    images, labels = draw_objects(12, size=32)
    assert (images.shape, images.dtype, np.bincount(labels).tolist()) == ((12, 32, 32, 3), np.uint8, [2] * 6)
    assert np.array_equal(images, draw_objects(12, size=32)[0])
    assert not np.array_equal(images, draw_objects(12, size=32, seed=1)[0])
    with pytest.raises(ValueError, match="at most 6"):
        draw_objects(12, num_classes=7)


@pytest.mark.slow
def test_a_model_that_keeps_aspect_ratios_gets_unstretched_photos(command, home, tmp_path):
    images, labels = draw_objects(12, size=32, num_classes=2)
    model = build_compnet(keras.saving.load_model(home / "backbone.keras"), num_classes=2, keep_aspect=True)
    model.adapt(images, labels, verbose=0)
    model.save(tmp_path / "model.keras")
    Image.fromarray(images[0, 8:24]).save(tmp_path / "wide.png")
    options = "--format", "json", "--overlays", tmp_path
    [row] = json.loads(command("predict", tmp_path / "model.keras", tmp_path / "wide.png", *options).out)
    expected = model.explain([images[0, 8:24]])
    assert row["unknown_score"] == pytest.approx(expected.unknown_score[0], abs=1e-4)
    for label, image in enumerate(images[:2]):
        (tmp_path / "test" / str(label)).mkdir(parents=True)
        Image.fromarray(image[8:24]).save(tmp_path / "test" / str(label) / "wide.png")
    options = "--format", "json", "--html", tmp_path / "report.html"
    clean = json.loads(command("evaluate", tmp_path / "model.keras", tmp_path / "test", *options).out)["rows"][0]
    expected = evaluate(model, images[:2, 8:24], [0, 1], kinds=())
    assert clean["calibration_error"] == pytest.approx(expected.calibration_error("clean"), abs=1e-4)


@pytest.mark.slow
def test_overlays_among_the_photos_are_not_classified(home, trained, command, tmp_path):
    shutil.copy(home / "photos/test/train/0.png", tmp_path / "0.png")
    shutil.copy(tmp_path / "0.png", tmp_path / "bridge-overlay.png")
    first, again = (command("predict", trained, tmp_path, "--overlays", tmp_path / "seen").out for _ in range(2))
    assert first == again and len(first.splitlines()) == 3
    assert data.find_images(tmp_path) == [tmp_path / "0.png", tmp_path / "bridge-overlay.png"]


def test_naming_a_picture_tries_no_earlier_name_again(tmp_path, monkeypatch):
    tried = []
    monkeypatch.setattr(outputs, "_identity", lambda path: tried.append(path) or str(path))
    with outputs.Pictures(tmp_path) as pictures:
        images = (tmp_path / str(folder) / "0.png" for folder in range(200))
        assert len({pictures.save(tmp_path, image, "overlay", Path.touch) for image in images}) == 200
    assert len(tried) < 1000


def test_columns_are_named_on_the_command_line(home, trained, command, tmp_path):
    (tmp_path / "boxes.csv").write_text(f"Bild,Rahmen\n{home / 'photos/test/train/0.png'},2 4 30 32")
    columns = "--columns", "path=Bild", "xmin,ymin,box_width,box_height=Rahmen"
    [row] = json.loads(command("predict", trained, tmp_path / "boxes.csv", "--format", "json", *columns).out)
    assert [row[edge] for edge in ("xmin", "ymin", "xmax", "ymax")] == [2, 4, 32, 36]
