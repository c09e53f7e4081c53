"""`export(boxes=True)`, and the crops that its graph cuts."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from conftest import like
from drawn_frames import drawn_frames
from PIL import Image

from keras_compnet.cli.main import main

pytestmark = pytest.mark.tensorflow
onnxruntime = pytest.importorskip("onnxruntime")
EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_frame.py"


def in_onnx(path):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    assert names[0] == "probabilities"
    return lambda frame, boxes: dict(zip(names, session.run(None, {"frame": frame, "boxes": boxes}), strict=True))


def in_saved_model(path):
    loaded = tf.saved_model.load(str(path))
    return lambda frame, boxes: {name: part.numpy() for name, part in loaded.serve([frame, boxes]).items()}


def compare(run, model, frame, boxes, **options):
    boxes = np.asarray(boxes, "float32").reshape(-1, 4)
    found, expected = run(frame.astype("float32"), boxes), model.explain_boxes(frame, boxes, **options)
    for name in ("labels", "occluded_by", "rejected"):
        np.testing.assert_array_equal(found[name], getattr(expected, name))
    for name in ("probabilities", "occluded_fraction", "truncated_fraction", "unknown_score"):
        np.testing.assert_allclose(found[name], getattr(expected, name), atol=0.02)
    for name in ("amodal_boxes", "mask_boxes"):
        np.testing.assert_allclose(found[name], getattr(expected, name), atol=0.2)
    amodal, hidden = expected.amodal_maps > 0.5, expected.hidden_maps > 0.5
    for name, masks in {"amodal": amodal, "visible": amodal & ~hidden, "hidden": amodal & hidden}.items():
        assert found[f"{name}_masks"].shape == masks.shape
        assert ((found[f"{name}_masks"] > 0.5) != masks).sum() <= 0.01 * masks.size
    return found


@pytest.fixture(scope="module")
def exported(framed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    framed.save(folder / "model.keras")
    assert main(["export", str(folder / "model.keras"), "--boxes", "--out", str(folder / "model.onnx")]) == 0
    return folder / "model.onnx"


@pytest.mark.slow
def test_onnx_gives_the_answers_of_explain_boxes_for_any_frame_and_any_number_of_boxes(framed, exported):
    run = in_onnx(exported)
    [crowd], [pair] = drawn_frames(2, 1, 20, (90, 200)), drawn_frames(3, 1, 2, (64, 72))
    assert (compare(run, framed, crowd.image, crowd.boxes)["occluded_by"] >= 0).any()
    assert compare(run, framed, pair.image, [[-9.5, 3.2, 30.7, 70], [40, 0, 72, 33]])["truncated_fraction"][0] > 0.2
    compare(run, framed, pair.image, pair.boxes[:1])
    compare(run, framed, pair.image, [])


@pytest.mark.slow
def test_a_box_without_pixels_has_no_answer_and_leaves_the_others_theirs(exported):
    run, [one] = in_onnx(exported), drawn_frames(3, 1, 2, (64, 72))
    frame, boxes = one.image.astype("float32"), one.boxes.astype("float32")
    bad = [[200, 0, 300, 50], [30, 30, 20, 40], [np.nan, 0, 30, 30], [0, 0, np.inf, 30]]
    clean, found = run(frame, boxes), run(frame, np.vstack([boxes, bad]).astype("float32"))
    assert found["labels"][2:].tolist() == [-1] * 4 and found["rejected"][2:].all()
    assert not found["probabilities"][2:].any() and not found["amodal_masks"][2:].any()
    for name, values in found.items():
        assert np.isfinite(values).all()
        np.testing.assert_allclose(values[:2], clean[name], atol=1e-4)


@pytest.mark.slow
def test_the_example_needs_no_keras(framed, exported, tmp_path):
    [one] = drawn_frames(3, 1, 2, (64, 72))
    Image.fromarray(one.image).save(tmp_path / "photo.png")
    shutil.copy(EXAMPLE, tmp_path)
    for name in ("keras", "keras_compnet", "tensorflow"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    boxes = [str(word) for box in one.boxes for word in ("--box", *box)]
    command = [sys.executable, EXAMPLE.name, exported, "photo.png", *boxes]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.splitlines()
    expected = framed.explain_boxes(one.image, one.boxes)
    assert [line.split()[1] for line in lines] == [f"{framed.class_names[label]}," for label in expected.labels]
    changed = (np.asarray(Image.open(tmp_path / "frame.png")) != one.image).any(axis=2)
    assert changed[expected.amodal_masks.any(axis=0)].mean() > 0.95 and changed.mean() < 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("name", "load"), [("served", in_saved_model), ("model.onnx", in_onnx)])
@pytest.mark.parametrize("kind", ["visible_only", "no_frames"])
def test_other_models_and_formats(framed, tmp_path, name, load, kind):
    model = like(framed, keep_aspect=kind == "visible_only")
    if kind == "visible_only":
        model.box_head.set_weights(framed.box_head.get_weights())
        model.box_head.visible_only.assign(1.0)
        model.box_head.mask_head.edges_bias.assign([-9, -9, 9, -9, 0, 0, 3, 0])
    model.export(tmp_path / name, boxes=True, verbose=False)
    [one] = drawn_frames(2, 1, 4)
    found = compare(load(tmp_path / name), model, one.image, one.boxes)
    assert (found["amodal_boxes"][:, 2] > one.boxes[:, 2] + 1).any() == (kind == "visible_only")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.tflite", {"boxes": True}, "ONNX or a SavedModel"),
        ("model.onnx", {"boxes": True, "occlusion_map": True}, "masks for each box"),
        ("model.onnx", {"visible_only": True}, "needs `boxes=True`"),
        ("model.onnx", {"opset_version": 11}, "at least"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_no_file(framed, tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        framed.export(tmp_path / name, **options)
    assert not any(tmp_path.iterdir())
