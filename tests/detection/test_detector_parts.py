"""The detector's parts, on boxes and scenes that are made by hand."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from conftest import values
from drawn_frames import labelled
from PIL import Image

from keras_compnet.detection import batched_pass, fitting
from keras_compnet.detection.dense_head import MAX_SIZE, resized
from keras_compnet.detection.detection_pass import DetectionPass, distinct, pyramid_levels
from keras_compnet.detection.proposals import Candidates
from keras_compnet.detection.scenes import BACKGROUND, IGNORED, Scene, SceneSampler, clutter_of, pasted_share
from keras_compnet.detection.targets import Targets, loss_of
from keras_compnet.frames import clutter
from keras_compnet.frames.instances import InstanceCrop, LabelledFrame
from keras_compnet.structures import geometry

BOUNDS = np.array([0.0, 0, 400, 300])


def kept(*rows):
    """Each row is a whole box, a visible one, a label and a score."""
    found = distinct(np.array([[*whole, *seen, label, score] for whole, seen, label, score in rows], float), BOUNDS)
    return found.scores[found.scores > 0].round(2).tolist()


def test_an_object_behind_another_is_kept_and_a_copy_or_a_fragment_is_not():
    front = [100, 100, 200, 200]
    behind = [120, 100, 220, 200], [200, 100, 220, 200]
    assert geometry.iou(np.array(front), np.array(behind[0])) > 0.6
    assert kept((front, front, 0, 0.9), (*behind, 0, 0.8)) == [0.9, 0.8]
    assert kept((front, front, 0, 0.9), (behind[0], behind[0], 0, 0.8)) == [0.9]
    part = [110, 110, 140, 150]
    assert kept((front, front, 0, 0.9), (part, part, 0, 0.8), (part, part, 1, 0.7)) == [0.9, 0.7]


def test_a_part_of_a_larger_object_is_dropped_and_an_object_in_front_of_it_is_not():
    boxes = np.array([[0.0, 0, 200, 200], [20, 20, 80, 80], [120, 120, 180, 180]])
    maps = np.ones((3, 8, 8))
    maps[0, 4:, 4:] = 0
    stages = DetectionPass(SimpleNamespace(seen_alone=lambda *_: maps), None)
    found = Candidates(boxes, boxes, np.arange(3), None)
    assert stages._parts(found, np.array([0.8, 0.9, 0.9]), {}).tolist() == [0, 1, 0]
    assert not stages._parts(found, np.array([0.3, 0.9, 0.9]), {}).any()


def test_a_second_class_on_the_same_pixels_shows_only_below_the_default_threshold():
    boxes = np.array([[0.0, 0, 99, 99], [2, 2, 99, 99], [200, 0, 299, 99]])
    found = Candidates(boxes, boxes, np.array([0, 1, 1]), np.array([1.0, 0.99, 0.7]))
    network = SimpleNamespace(head=SimpleNamespace(num_classes=2))
    frame_pass = SimpleNamespace(network=network, run=lambda _, x, *rest: x, seen_alone=lambda *_: np.ones((3, 8, 8)))
    stages = DetectionPass(frame_pass, None)
    stages.checked = lambda candidates: (candidates, {})
    assert stages.passed(found, 0.5)[0].scores.tolist() == [1, 0.7]
    assert stages.passed(found, 0.1)[0].scores == pytest.approx([1, 0.7, 0.485], abs=0.001)


def test_objects_side_by_side_are_always_pasted_on_and_really_occluded_ones_seldom():
    def objects(shift, grade=-1):
        box = np.array([0.0, 0, 50, 50])
        return [SimpleNamespace(box=box, grade=grade, neighbours=box[None] + (shift, 0, shift, 0))]

    assert pasted_share(objects(52) + objects(20, grade=0)) == 1
    assert pasted_share(objects(52) + objects(20)) == pasted_share(objects(52) + objects(52, grade=1)) < 0.1


def test_a_suppressed_box_suppresses_no_other():
    chain = [([x, 0, x + 100, 100],) * 2 + (0, score) for x, score in ((0, 0.9), (25, 0.8), (50, 0.7))]
    assert kept(*chain) == [0.9, 0.7]


@pytest.mark.parametrize("size", [5.0, 116.0, 117.0, 554.0, 9000.0])
def test_the_pyramid_ends_where_the_whole_frame_is_small_enough(size):
    last = size / 2 ** (pyramid_levels(np.float64(size)) - 1)
    assert last <= MAX_SIZE and (last > MAX_SIZE / 2 or last == size)


@pytest.mark.parametrize("length", [32, 1280, 1312, 2304, 6016])
def test_one_window_answers_for_each_place_and_holds_an_object_there(length):
    spans = list(batched_pass._spans(length))
    for centre in range(0, length, 7):
        [window] = [window for window, low, high in spans if low <= centre < high]
        assert window.start <= max(centre - MAX_SIZE, 0) and min(centre + MAX_SIZE, length) <= window.stop


@pytest.mark.every_backend
@pytest.mark.parametrize("size", [(9, 14), (40, 31)])
def test_resizing_agrees_with_pillow(size):
    plane = np.random.default_rng(0).random((20, 28), "float32")
    expected = Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(values(resized(plane[None, ..., None], size))[0, ..., 0], expected, atol=1e-5)


def source_of(boxes, labels, grades=0):
    frame = labelled(np.full((160, 160, 3), 90, "uint8"), np.array(boxes, float), grades)
    return LabelledFrame(lambda: frame, "a", np.array(labels), geometry.size(frame.boxes), 160, False)


def test_a_box_that_is_left_out_is_neither_an_object_nor_background_nor_clutter():
    source = source_of([[8, 8, 72, 72], [88, 88, 152, 152]], [1, -1])
    scene = next(SceneSampler([source], [], None, np.random.default_rng(0)).wholes(source))
    labels = Targets.of(scene).labels
    assert (labels[11:19, 11:19] == IGNORED).all() and labels[5, 5] == 1 and (labels[11:, :10] == BACKGROUND).all()
    frame = source.load()
    frame.image[8:72, 8:72] = frame.image[88:152, 88:152] = 255
    pieces = clutter_of([frame] * 20, 20, np.random.default_rng(0))
    assert pieces and all(np.median(piece) == 90 and (piece > 200).mean() < 0.01 for piece in pieces)


def test_the_windows_of_a_close_up_take_little_memory(monkeypatch):
    frame, sizes, crop = (
        labelled(np.zeros((1500, 2000, 3), "uint8"), np.array([[200.0, 50, 1700, 1450]]), 0),
        [],
        geometry.crop,
    )
    source = LabelledFrame(lambda: frame, "a", np.zeros(1, int), geometry.size(frame.boxes), 1732, False)
    monkeypatch.setattr(geometry, "crop", lambda x, box, size: sizes.append(geometry.size(box)) or crop(x, box, size))
    scenes = list(SceneSampler([source], [], None, np.random.default_rng(0)).windows(source, 40, (64, 64)))
    objects = [geometry.size(one.box) for scene in scenes for one in scene.instances]
    assert max(sizes) <= 4 * 64 and min(objects) < 40 and max(objects) > 600


def test_a_hidden_object_has_its_visible_cells_and_its_whole_box():
    scene, box = Scene(np.zeros((96, 96, 3), "uint8")), np.array([16.0, 16, 80, 80])
    scene.add(2, box, geometry.coverage(box, np.array([0.0, 0, 96, 96]), (96, 96)) > 0.5)
    scene.paste(Image.new("RGBA", (60, 96), "red"), np.array([48, 0]))
    targets = Targets.of(scene)
    own = targets.labels == 2
    assert own[:, :6].sum() > 10 and not own[:, 6:].any()
    assert (targets.wholes[own] == box).all() and (np.abs(targets.visibles[own][:, 2] - 48) < 4).all()


@pytest.mark.every_backend
def test_the_loss_agrees_with_its_formula_in_float64():
    logits, spreads = np.array([[0.3, -1.0], [-2.0, 0.5], [4.0, 4.0]]), np.full((3, 4), 0.1)
    true, found = np.tile([0.0, 0, 36, 16], (3, 1)), np.tile([0.0, 0, 27, 16], (3, 1))
    targets = np.array([1, BACKGROUND, IGNORED]), np.array([[0.5, 0.5], [0, 0], [0, 0]]), true, true
    outputs, targets = (
        [keras.ops.convert_to_tensor(x[None, None], "float32") for x in y]
        for y in ((logits, found, found, spreads), targets)
    )
    p, wanted = 1 / (1 + np.exp(-logits[:2])), np.array([[0, 0.75], [0, 0]])
    focal = ((wanted - p) ** 2 * -(wanted * np.log(p) + (1 - wanted) * np.log(1 - p))).sum(axis=1)
    error = 9 / 40 / 4
    boxes = 0.5 * (0.25 + 0.25 * (error / 0.1 + np.log(5))) + 0.3 * 0.5 * (0.25 + error)
    np.testing.assert_allclose(values(loss_of(outputs, Targets(*targets))), focal @ [0.1, 0.03] + 0.17 * boxes, 1e-5)


def test_held_out_frames_come_in_runs_and_leave_each_class_most_of_its_own():
    frames = [source_of([[0, 0, 9, 9]], [1 if 16 <= at < 20 else 0]) for at in range(200)]
    held = fitting.held_out(frames)
    assert 12 <= held.sum() <= 24 and not held[16:20].any() and (np.diff(held.astype(int)) == 1).sum() == held.sum() / 4
    assert not fitting.held_out(frames[:3]).any()


def test_the_calibration_finds_the_curve_that_made_the_outcomes():
    rng = np.random.default_rng(0)
    evidence = rng.uniform(-3, 0, 20000)
    slope, middle = fitting.calibration(evidence, rng.random(20000) < 1 / (1 + np.exp(-3 * (evidence + 1.5))))
    # False detections count several times, which moves the middle by the log of that.
    assert slope == pytest.approx(3, abs=0.2)
    assert middle == pytest.approx(-1.5 + np.log(fitting._FALSE_WEIGHT) / 3, abs=0.05)


def test_only_the_first_detection_of_an_object_is_right_and_an_ignored_region_counts_for_nothing():
    source = source_of([[8, 8, 72, 72], [88, 88, 152, 152]], [1, -1])
    scene = next(SceneSampler([source], [], None, np.random.default_rng(0)).wholes(source))
    boxes = np.array([[8.0, 8, 72, 72]] * 3 + [[90, 90, 150, 150]])
    assert fitting.outcomes(scene, boxes, np.array([0, 1, 1, 1]), False).tolist() == [0, 1, 0, -1]


def test_a_loose_mask_loses_its_rim_and_a_loose_box_its_margin():
    pixels, mask = np.full((100, 100, 3), 200, "uint8"), np.zeros((100, 100), bool)
    pixels[25:75, 25:75], mask[21:79, 21:79] = 40, True
    crop = InstanceCrop(pixels, np.array([18.0, 18, 82, 82]), 0, 0, np.zeros(4), False, np.zeros((0, 4)), mask)
    assert np.abs(geometry.extent(clutter.trimmed(crop, mask.astype("float32")) > 0.5) - [25, 25, 75, 75]).max() <= 1
    assert clutter.fitted(crop.box, mask).tolist() == [21, 21, 79, 79]
    hidden = np.array([18.0, 18, 82, 100])
    assert clutter.fitted(hidden, mask) is hidden
