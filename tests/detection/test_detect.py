"""`detect`, with the detector that `golden/make.py` trained on drawn frames under the default settings."""

import keras
import numpy as np
import pytest
from golden import make
from PIL import Image

from keras_compnet import data, plots
from keras_compnet.structures import geometry
from keras_compnet.synthetic.frames import draw_frame
from keras_compnet.synthetic.objects import cut_out, draw_background


def frames(count, objects=2, size=(96, 160), side=48):
    rng = np.random.default_rng(7)
    return [draw_frame(rng, objects, size, side, classes=3) for _ in range(count)]


def hits(found, frame):
    """Which detection finds which object."""
    return (geometry.iou(found.amodal_boxes[:, None], frame.boxes) >= 0.5) & (found.labels[:, None] == frame.labels)


@pytest.mark.traced
def test_the_default_threshold_finds_most_objects_and_little_else_and_says_how_much_is_hidden(detecting):
    drawn = [one for one in frames(120) if 0.1 < one.cover[0] < 0.5][:16]
    results = [detecting.detect(frame.image) for frame in drawn]
    met = [hits(*pair) for pair in zip(results, drawn, strict=True)]
    found, cover = np.concatenate([one.any(axis=0) for one in met]), np.concatenate([one.cover for one in drawn])
    assert found[cover < 0.1].mean() > 0.8 and found[(cover > 0.1) & (cover < 0.5)].mean() > 0.5
    assert found.sum() > 0.85 * sum(map(len, results))
    pairs = [
        (one.occluded_fraction[row], frame.cover[column])
        for one, frame, table in zip(results, drawn, met, strict=True)
        for row, column in np.argwhere(table)
    ]
    # Medians, since this random backbone sometimes draws one box around both objects, much of which then looks hidden.
    shares, true = np.transpose(pairs)
    assert np.median(shares[true == 0]) < 0.05 and np.median(np.abs(shares - true)[true > 0]) < 0.1


@pytest.mark.traced
def test_a_frame_without_objects_gives_none(detecting):
    rng = np.random.default_rng(0)
    empty = [draw_background(128, rng) for _ in range(5)] + [np.zeros((1, 1, 3)), np.full((3, 900, 3), 255)]
    results = list(map(detecting.detect, empty))
    assert [len(one) for one in results] == [0] * 7
    assert results[0].scores.shape == (0,) and results[0].amodal_masks.shape == (0, 128, 128)


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize(("side", "size"), [(40, (70, 90)), (150, (300, 380)), (100, (110, 110)), (60, (150, 1500))])
def test_objects_at_each_level_of_the_pyramid(detecting, side, size):
    """This backbone is random and sees 19 pixels. `test_real_frames.py` tries the ends of the range with a ResNet."""
    rng, right, total = np.random.default_rng(1), 0, 0
    for label in range(3):
        canvas, piece = Image.fromarray(draw_background(96, rng)).resize(size[::-1]), cut_out(label, side, rng)
        # In the widest frame, this is on the border between two windows.
        corner = (np.subtract(canvas.size, piece.size) * (0.78, 0.5)).astype(int)
        canvas.paste(piece, corner.tolist(), piece)
        found = detecting.detect(np.asarray(canvas))
        right += (geometry.iou(found.amodal_boxes[:1], np.r_[corner, corner + piece.size]) > 0.5).sum()
        total += len(found)
    assert right >= 2 and total <= 4


@pytest.mark.traced
def test_a_lower_threshold_only_adds_detections(detecting):
    image = frames(1, 4, (128, 256))[0].image
    few, many = detecting.detect(image, 0.6), detecting.detect(image, 0.0)
    assert 0 < len(few) < len(many) and (np.diff(many.scores) <= 0).all() and few.scores.min() >= 0.6
    np.testing.assert_allclose(many.scores[: len(few)], few.scores, atol=1e-5)
    np.testing.assert_allclose(many.boxes[: len(few)], few.boxes)


@pytest.mark.traced
def test_the_result_goes_to_supervision_and_into_a_picture(detecting):
    image = frames(1)[0].image
    found = detecting.detect(image)
    converted = data.to_detections(found, detecting.class_names, masks=True)
    assert len(found) and (converted.confidence == found.scores).all() and (converted.class_id == found.labels).all()
    captions = [text.get_text() for text in plots.frame(detecting, image, found).axes[0].texts]
    assert f"{detecting.class_names[found.labels[0]]} {found.scores[0]:.0%}" in captions[0]


@pytest.mark.slow
@pytest.mark.traced
def test_removing_a_class_keeps_the_others_and_survives_saving(detecting, tmp_path):
    detecting.remove_classes("boat").save(tmp_path / "fewer.keras")
    fewer, drawn = keras.saving.load_model(tmp_path / "fewer.keras"), frames(4)
    for frame in drawn:
        old, new = detecting.detect(frame.image), fewer.detect(frame.image, 0.3)
        for box, label in zip(old.boxes[old.labels > 0], old.labels[old.labels > 0], strict=True):
            assert geometry.iou(box, new.boxes[new.labels == label - 1]).max() > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_detector_of_one_class_finds_it_without_a_warning(detecting):
    single, drawn = detecting.remove_classes(["boat", "bus"]), frames(4)
    cars = 0
    for frame in drawn:
        old, new = detecting.detect(frame.image), single.detect(frame.image, 0.3)
        for box in old.boxes[old.labels == 2]:
            assert geometry.iou(box, new.boxes).max() > 0.9
            cars += 1
    assert cars


def test_wrong_calls_get_clear_errors(detecting, adapted_model, tmp_path):
    image = np.zeros((40, 40, 3), "uint8")
    for call, message in (
        (lambda: adapted_model.detect(image), "no detector.*detector=True"),
        (lambda: adapted_model.export(tmp_path / "a.onnx", detect=True), "no detector"),
        (lambda: make.unfitted(detector=True).detect(image), "seen no frames"),
        (lambda: detecting.detect(image, 50), "threshold"),
        (lambda: detecting.detect(image[None]), "one RGB image"),
        (lambda: detecting.export(tmp_path / "a.onnx", detect=True, boxes=True), "finds its own boxes"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert adapted_model.detector is None and not adapted_model.has_detector and not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only TensorFlow writes this graph.")
def test_one_onnx_graph_gives_the_same_detections(detecting, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    detecting.export(tmp_path / "model.onnx", detect=True, threshold=0.4, verbose=False)
    session, counts = onnxruntime.InferenceSession(tmp_path / "model.onnx"), []
    for image in frames(1)[0].image, frames(1, 3, (301, 455), 130)[0].image, np.zeros((20, 33, 3), "uint8"):
        outputs = session.run(None, {"frame": image.astype("float32")})
        served, found = (
            dict(zip((one.name for one in session.get_outputs()), outputs, strict=True)),
            detecting.detect(image, 0.4),
        )
        assert served["labels"].tolist() == found.labels.tolist()
        # The graph shrinks the frame to within a grey level of Pillow, and a coarse level magnifies any shift of a box.
        assert (geometry.iou(served["amodal_boxes"], found.amodal_boxes) > 0.95).all()
        for name, tolerance in {"scores": 0.02, "occluded_fraction": 0.03}.items():
            np.testing.assert_allclose(served[name], getattr(found, name), atol=tolerance)
        counts.append(len(served["visible_masks"]))
    assert min(counts[:2]) > 0 == counts[2]


def test_an_empty_result_has_the_shapes_and_types_of_any_other(detecting):
    full = detecting.detect(frames(1)[0].image, 0.01)
    empty = detecting.detect(np.zeros((9, 9, 3)))
    assert len(full) and not len(empty)
    for name, part in vars(full).items():
        if isinstance(part, np.ndarray):
            assert (part.shape[1:], part.dtype.kind) == (vars(empty)[name].shape[1:], vars(empty)[name].dtype.kind), (
                name
            )
