"""`predict` on videos, on folders of frames and with another detector's boxes."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import weakref
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from conftest import make_backbone
from drawn_frames import drawn_frames
from PIL import Image
from video_files import noise, read_video, write_video

from keras_compnet import CompNet, data
from keras_compnet.cli.main import main
from keras_compnet.detection import fitting as detector_fitting
from keras_compnet.labels.tracks import filtered
from keras_compnet.synthetic.frames import save_frames
from keras_compnet.synthetic.objects import cut_out, draw_background

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.traced,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This model has seen no frames"),
]

ROOT = Path(__file__).parents[2]
COUNT, HEIGHT, WIDTH = 11, 56, 112


@pytest.fixture(scope="module")
def clip():
    """A vehicle drives behind another. It gives the frames and the two boxes in each."""
    rng = np.random.default_rng(0)
    background = Image.fromarray(draw_background(WIDTH, rng)).resize((WIDTH, HEIGHT))
    pieces, images, boxes = [cut_out(label, 40, rng) for label in (1, 2)], [], []
    for time in range(COUNT):
        canvas, corners = background.copy(), [(4 + 3 * time, 10), (56, 16)]
        for piece, corner in zip(pieces, corners, strict=True):
            canvas.paste(piece, corner, piece)
        images.append(np.asarray(canvas))
        boxes.append([[*corner, *np.add(corner, piece.size)] for piece, corner in zip(pieces, corners, strict=True)])
    return images, np.array(boxes)


@pytest.fixture(scope="module")
def model(request):
    return request.getfixturevalue(getattr(request, "param", "adapted_model"))


@pytest.fixture(scope="module")
def model_file(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("video") / "model.keras")
    return path


@pytest.fixture
def files(clip, tmp_path, monkeypatch):
    """clip.mp4, frames/, results.json and tracks.txt, in the current folder."""
    monkeypatch.chdir(tmp_path)
    images, boxes = clip
    write_video(tmp_path / "clip.mp4", images)
    Path("frames").mkdir()
    for number, image in enumerate(images, 1):
        Image.fromarray(image).save(f"frames/f{number}.png")
    sized = np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], -1).tolist()
    rows = [(number, at, box) for number, own in enumerate(sized, 1) for at, box in enumerate(own)]
    entries = [{"image_id": n, "category_id": 5, "bbox": box, "score": [0.25, 0.75][at]} for n, at, box in rows]
    Path("results.json").write_text(json.dumps(entries))
    Path("tracks.txt").write_text(
        "".join(f"{n},{7 + at},{str(box)[1:-1].replace(' ', '')},0.5\n" for n, at, box in rows)
    )
    return tmp_path


@pytest.fixture
def predict(model_file, files, capsys):
    def run(words, status=0):
        capsys.readouterr()
        found, captured = main(["predict", str(model_file), *words.split()]), capsys.readouterr()
        assert found == status, captured.err
        return captured.err if status else captured.out

    return run


def table(path):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def column(rows, name):
    return np.array([float(row[name]) for row in rows]).reshape(-1, 2)


def listing():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.slow_variants
@pytest.mark.parametrize("model", ["adapted_model", "framed"], indirect=True)
def test_a_video_gives_tracked_and_smoothed_rows_and_an_overlay(predict, model, clip):
    said = predict("clip.mp4 --predictions results.json --overlay-video seen.mp4")
    assert said == "Saved clip.csv and seen.mp4, with 22 rows\n"
    rows, (times, images) = table("clip.csv"), read_video("clip.mp4")
    assert column(rows, "track_id").tolist() == [[1, 2]] * COUNT
    assert column(rows, "score").tolist() == [[0.25, 0.75]] * COUNT
    assert column(rows, "frame")[:, 0].tolist() == list(range(1, COUNT + 1))
    np.testing.assert_allclose(column(rows, "time")[:, 0], times)

    found = [model.explain_boxes(image, own, visible_only=True) for image, own in zip(images, clip[1], strict=True)]
    raw = np.array([one.occluded_fraction[0] for one in found])
    shares = column(rows, "occluded_fraction")[:, 0]
    np.testing.assert_allclose(shares, filtered(raw, np.arange(COUNT), 1), atol=1e-5)
    assert np.abs(shares - raw).max() > 1e-3
    np.testing.assert_allclose(column(rows, "amodal_xmax"), [one.amodal_boxes[:, 2] for one in found], atol=0.01)

    seen_times, seen = read_video("seen.mp4")
    np.testing.assert_allclose(seen_times, times)
    change = np.abs(seen[-1] - images[-1]).mean(axis=-1)
    assert change[found[-1].hidden_masks[0]].mean() > 30 > 3 * change[-4:, :20].mean()


@pytest.mark.slow
def test_frames_in_natural_order_give_a_mot_file_that_reads_back(predict, model, clip):
    predict("frames --predictions tracks.txt --no-visible-only --out found/tracks.txt")
    rows = json.loads(predict("frames --predictions tracks.txt --no-visible-only --format json --fps 10"))
    assert [(row["path"], row["time"]) for row in rows[::2]] == [(f"frames/f{n + 1}.png", n / 10) for n in range(COUNT)]
    Path("found/img1").mkdir()
    for number in range(1, COUNT + 1):
        os.link(f"frames/f{number}.png", f"found/img1/{number:06d}.png")
    frames = data.read_boxes("found/tracks.txt", format="mot", class_names=model.class_names)
    np.testing.assert_allclose([frame.boxes for frame in frames], clip[1])
    assert [frame.track_ids.tolist() for frame in frames] == [[7, 8]] * COUNT
    assert [label for frame in frames for label in frame.labels] == [row["label"] for row in rows]
    visible = [box.visibility for frame in frames.listed for box in frame.boxes]
    np.testing.assert_allclose(visible, [1 - row["occluded_fraction"] for row in rows], atol=0.05)

    [first, *_] = json.loads(predict("found/tracks.txt --label-format mot --format json"))
    assert (first["frame"], first["track_id"], first["score"]) == (1, 7, 0.5)


@pytest.mark.slow
def test_photos_get_no_tracks_unless_they_are_called_a_clip(predict):
    words = "frames --predictions results.json --threshold 0.5"
    photos, frames = (json.loads(predict(f"{words} --format json {more}")) for more in ("", "--fps 25"))
    assert [(row["score"], row["track_id"], row["detector_class"]) for row in photos] == [(0.75, None, "5")] * COUNT
    assert [row["track_id"] for row in frames] == [1] * COUNT
    assert len(predict(words).splitlines()) == 1 + COUNT
    assert predict("frames --predictions results.json --threshold 0.9") == "Found no objects.\n"
    assert predict("frames --predictions results.json --threshold 0.9 --format json") == "[\n]\n"


@pytest.mark.slow
def test_results_are_matched_by_the_ids_of_an_annotation_file(predict):
    images = [{"id": number, "file_name": f"f{COUNT + 1 - number}.png"} for number in range(1, COUNT + 1)]
    Path("frames/instances.json").write_text(json.dumps({"images": images, "annotations": [], "categories": []}))
    rows = json.loads(predict("frames/instances.json --predictions results.json --format json"))
    assert (rows[0]["path"], rows[0]["xmin"]) == ("frames/f1.png", 4 + 3 * (COUNT - 1))


@pytest.mark.slow
def test_boxes_out_of_the_frame_keep_their_rows_and_names_stay_text(predict):
    Path("clip.mp4").rename("=1+1.mp4")
    Path("far.txt").write_text("1,1,500,5,20,20\n2,1,500,5,20,20\n2,2,5,5,20,20\n")
    predict("=1+1.mp4 --predictions far.txt --out a.csv --overlay-video a.mp4 --masks masks --overlays maps")
    assert [(row["path"], bool(row["label"])) for row in table("a.csv")] == [("'=1+1.mp4", x) for x in (0, 0, 1)]
    assert [path.name for path in Path("masks").glob("*.png")] == ["=1+1-000002-mask-1.png"]
    assert len(read_video("a.mp4")[0]) == len([*Path("maps").glob("*.png")]) == COUNT


@pytest.mark.slow
def test_few_frames_are_in_memory_and_rows_are_on_disk_before_the_end(predict, monkeypatch):
    write_video(Path("long.mp4"), noise(40))
    Path("long.txt").write_text("".join(f"{n},{at},{9 * at},5,20,20\n" for n in range(1, 41) for at in range(3)))
    explain, frames, alive, written = CompNet.explain_boxes, [], [], []

    def watched(model, frame, *arguments, **options):
        frames.append(weakref.ref(frame))
        alive.append(sum(one() is not None for one in frames))
        written.append(sum(path.stat().st_size for path in Path().glob(".partial-*/*.csv")))
        return explain(model, frame, *arguments, **options)

    monkeypatch.setattr(CompNet, "explain_boxes", watched)
    predict("long.mp4 --predictions long.txt --overlay-video seen.mp4")
    assert len(alive) == 40 and max(alive) <= 12 and written[-1] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (ValueError, 1)])
def test_an_interrupted_run_leaves_the_earlier_files(predict, monkeypatch, failure, status):
    words = "clip.mp4 --predictions results.json --overlay-video seen.mp4"
    predict(words)
    before, explain, calls = listing(), CompNet.explain_boxes, iter(range(COUNT))

    def failing(*arguments, **options):
        if next(calls) == COUNT - 1:
            raise failure
        return explain(*arguments, **options)

    monkeypatch.setattr(CompNet, "explain_boxes", failing)
    predict(f"{words} --threshold 0.5", status)
    assert listing() == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("clip.mp4 --predictions results.json --out tracks.txt", "did not write"),
        ("frames --predictions results.json --overlay-video clip.mp4", "did not write"),
        ("clip.mp4 --predictions tracks.txt --out tracks.txt", "is an input"),
        ("clip.mp4", "model.keras has no detector"),
        ("frames --crops --fps 3", "--crops"),
        ("clip.mp4 results.json", "--predictions"),
        ("results.json --frames frames", "--predictions"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(predict, words, cause):
    before = listing()
    [line] = predict(words, status=1).splitlines()
    assert cause in line and listing() == before


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("words", "blocked", "cause"),
    [
        ("clip.mp4 --predictions wrong.txt", "", "wrong.txt, line 2"),
        ("clip.mp4 --predictions wrong.json", "", "wrong.json is not COCO results"),
        ("empty.mp4", "", "empty.mp4 is empty"),
        ("cut.mp4", "", "cut.mp4 is damaged"),
        ("clip.mp4", "av", "`video` extra"),
        ("frames --overlay-video a.mp4", "av", "`video` extra"),
    ],
)
def test_a_wrong_file_is_refused_before_keras_loads(files, words, blocked, cause):
    zipfile.ZipFile("model.keras", "w").close()
    Path("wrong.txt").write_text("1,1,5,5,9,9\n2,1,5,5,9,x")
    Path("wrong.json").write_text("{}")
    Path("empty.mp4").touch()
    Path("cut.mp4").write_bytes(Path("clip.mp4").read_bytes()[:3000])
    script = f"import sys; sys.modules[{blocked!r}] = None; from keras_compnet_cli.main import main; "
    script += "print(main(), {'keras', 'tensorflow'} & set(sys.modules))"
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script, "predict", "model.keras", *words.split()], **options)
    [line] = done.stderr.splitlines()
    assert done.stdout == "1 set()\n" and line.startswith("keras-compnet: error:") and cause in line


def test_a_missing_tracker_is_named(predict, monkeypatch):
    monkeypatch.delitem(sys.modules, "keras_compnet.video.tracking", raising=False)
    monkeypatch.setitem(sys.modules, "trackers", None)
    [line] = predict("clip.mp4 --predictions results.json", status=1).splitlines()
    assert "`video` extra" in line


def test_a_detector_cannot_be_trained_on_crops(files, capsys):
    for name in "ab":
        shutil.copytree("frames", f"photos/{name}")
    assert main("train photos --detector".split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "--detector needs frames" in line


@pytest.mark.slow
def test_from_labelled_frames_to_an_overlay_video_and_an_exported_detector(files, monkeypatch, capsys, few_samples):
    def run(words):
        capsys.readouterr()
        assert main(words.split()) == 0, capsys.readouterr().err
        return capsys.readouterr()

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(detector_fitting, "_MAX_SCENES", 256)
    save_frames(drawn_frames(0, 24), Path("labelled"), masks=True)
    make_backbone().save("backbone.keras")
    training = "train labelled --detector --backbone backbone.keras --epochs 1 --out detector.keras --quiet"
    with monkeypatch.context() as patch:
        patch.setattr(CompNet, "fit", interrupted)
        assert main(training.split()) == 130
    assert "Resuming" in run(training).err
    model = keras.saving.load_model("detector.keras")

    [command] = re.findall(
        r"(?m)^keras-compnet (.*clip.mp4.*)", (ROOT / "docs/tutorial-detection.md").read_text("utf-8")
    )
    run(f"{command} --threshold 0.2")
    rows, found = table("clip.csv"), [model.detect(image, threshold=0.2) for image in read_video("clip.mp4")[1]]
    assert len(rows) >= COUNT == len(read_video("seen.mp4")[0]) and sum(row["track_id"] == "1" for row in rows) > 2
    assert [row["label"] for row in rows] == [model.class_names[label] for one in found for label in one.labels]
    expected = np.vstack([np.c_[one.scores, one.amodal_boxes] for one in found])
    names = "score", "xmin", "ymin", "xmax", "ymax"
    np.testing.assert_allclose([[float(row[name]) for name in names] for row in rows], expected, atol=0.01)

    def first_row(words):
        return json.loads(run(f"predict detector.keras {words} --format json").out)[0]

    assert [first_row(words)["track_id"] for words in ("frames", "labelled --detect")] == [None, None]
    assert "score" not in first_row("labelled") and "xmin" not in first_row("frames --crops")

    onnxruntime = pytest.importorskip("onnxruntime")
    run("export detector.keras --detect --threshold 0.2 --out detector.onnx")
    session, image = onnxruntime.InferenceSession("detector.onnx"), read_video("clip.mp4")[1][0]
    [frame] = session.get_inputs()
    [scores] = session.run(["scores"], {frame.name: image.astype("uint8" if "uint8" in frame.type else "float32")})
    np.testing.assert_allclose(scores, found[0].scores, atol=0.05)
    rows = list(csv.DictReader(run("evaluate detector.keras labelled --max-images 2 --format csv").out.splitlines()))
    assert (rows[0]["level"], rows[0]["detector"], rows[-1]["level"], rows[-1]["detector"]) == (
        "clean",
        "",
        "",
        "CompNet",
    )
