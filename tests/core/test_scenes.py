"""`explain_boxes`, and what a model learns from frames."""

import types

import keras
import numpy as np
import pytest
from conftest import like, make_model, values
from scipy import ndimage, special

from keras_compnet._inputs.framing import resize
from keras_compnet._inputs.image_files import crop_image
from keras_compnet.backbones import build_extractor
from keras_compnet.backbones.caching import run_extractor
from keras_compnet.backbones.shrinking import at_size
from keras_compnet.occlusion.pictures import OwnPictures
from keras_compnet.scenes import claims, geometry, learning, order, outlines, reader, voting
from keras_compnet.scenes.lessons import Teacher
from keras_compnet.scenes.model import SceneModel, view_size
from keras_compnet.scenes.sampling import SceneSampler, carry, scenery_of
from keras_compnet.synthetic.frames import draw_frame

SIDE = 40


def drawn_frames(seed, count, objects=2, size=(56, 112)):
    rng = np.random.default_rng(seed)
    return [draw_frame(rng, objects, size, SIDE, classes=3) for _ in range(count)]


def crops_of(image, boxes):
    return np.stack([resize(crop_image(image, box), (32, 32)) for box in boxes])


class Crops(keras.utils.PyDataset):
    """As `data.from_boxes` would give them, without TensorFlow."""

    def __init__(self, frames):
        super().__init__()
        sampler = SceneSampler(3, 0)
        for number, one in enumerate(frames):
            grades = (one.cover > 0.03).astype(int)
            sampler.add(number, one.image, one.boxes, np.where(grades, -1, one.labels), grades, grades >= 0)
        carry(self, sampler.scenery((), np.arange(3)))
        self.images = np.concatenate([crops_of(one.image, one.boxes[one.cover <= 0.03]) for one in frames])
        self.labels = np.concatenate([one.labels[one.cover <= 0.03] for one in frames])

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.images, self.labels


@pytest.mark.parametrize(("top", "size"), [([], (128, 128)), ([keras.layers.Reshape((7, 28, 4))], None)])
def test_the_reader_looks_through_the_same_backbone_at_a_smaller_size(top, size):
    layers = [keras.layers.AveragePooling2D(8), keras.layers.Conv2D(4, 2, 2), *top]
    backbone = keras.Sequential([keras.Input((224, 224, 3)), *layers])
    extractor = build_extractor(backbone, levels=1)
    assert view_size(extractor) == size
    if size:
        extractor.set_weights([2 * weight for weight in extractor.get_weights()])
        images = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), "uint8")
        [whole], [corner] = (
            run_extractor(extractor, images),
            run_extractor(at_size(extractor, size), images[:, :128, :128]),
        )
        np.testing.assert_allclose(values(corner), values(whole)[:, :8, :8], rtol=1e-4, atol=1e-3)


@pytest.fixture(scope="module")
def framed():
    model = make_model()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keras.Model, "run_eagerly", property(lambda model: False, lambda model, value: None))
        patch.setattr(learning, "_MOST_LESSONS", 384)
        patch.setattr(learning, "_EPOCHS", 8)
        model.adapt(Crops(drawn_frames(0, 40)), verbose=0)
    return model


@pytest.fixture(scope="module")
def pairs():
    return [one for one in drawn_frames(1, 30, size=(64, 72)) if 0.25 < one.cover[0] < 0.6][:6]


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_outlines_are_learnt_from_boxes_alone(framed, pairs):
    """This backbone is random, so benchmarks/frames.py measures the rest."""
    found = [framed.explain_boxes(one.image, one.boxes, one.labels) for one in pairs]
    assert np.mean([iou(x.amodal_masks[0], one.outlines[0]) for x, one in zip(found, pairs, strict=True)]) > 0.8
    for x in found:
        assert np.array_equal(x.visible_masks ^ x.hidden_masks, x.amodal_masks)
        assert np.array_equal(x.amodal_boxes, x.boxes)


def test_a_lesson_tells_the_truth():
    scenery, rng = scenery_of(Crops(drawn_frames(6, 10))), np.random.default_rng(0)
    teacher = Teacher(scenery, learning._shapes(scenery, 3, rng)[2], np.zeros(order.CUES), OwnPictures(), rng)
    same, changed, grew = [], [], []
    for lesson in (teacher.lesson(0) for _ in range(60)):
        pixels = scenery.objects[0].pixels
        grew.append(geometry.growth(lesson.box, lesson.whole).max() > 0.15)
        if lesson.pixels.shape == pixels.shape:
            seen = ndimage.binary_erosion((lesson.outline > 0.99) & (lesson.hidden == 0), iterations=2)
            errors = [np.abs(lesson.pixels - pixels[:, ::step].astype(int)).max(axis=-1) for step in (1, -1)]
            error = min(errors, key=lambda one: one[seen].sum())
            same, changed = [*same, *error[seen]], [*changed, *error[lesson.hidden * lesson.outline > 0.99]]
    assert max(same) <= 2 and np.median(changed) > 30 and 0.15 < np.mean(grew) < 0.6


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_boxes_of_any_size_and_place_make_lessons():
    rng, sampler = np.random.default_rng(0), SceneSampler(3, 0)
    for number in range(12):
        corners = rng.uniform(-3, 20, (4, 2))
        boxes = np.hstack([corners, np.maximum(corners, 0) + np.exp(rng.uniform(-1.5, 4, (4, 2)))])
        image = rng.integers(0, 256, (22, 30, 3), dtype=np.uint8)
        sampler.add(number, image, boxes, rng.integers(3, size=4), np.full(4, -1), np.ones(4, bool))
    scenery = sampler.scenery((), np.arange(3))
    teacher = Teacher(scenery, learning._shapes(scenery, 3, rng)[2], np.ones(order.CUES), OwnPictures(), rng)
    for lesson in learning._lessons(teacher, 150, rng):
        assert np.isfinite(learning._truth(lesson)).all() and np.isfinite(geometry.growth(*lesson[1:3])).all()


@pytest.mark.traced
def test_the_reader_learns_what_is_hidden_and_which_edge_cuts():
    rng = np.random.default_rng(0)
    hidden, sides = rng.random((192, 7, 7, 1)).repeat(2, 1).repeat(2, 2) < 0.3, np.eye(5)[rng.integers(5, size=192), :4]
    inputs = [2 * hidden - 1.0, np.tile(3 * sides[:, None, None], (1, 7, 7, 2)), np.zeros((192, 14, 14, 3))]
    inputs[0] = inputs[0].repeat(6, axis=-1)
    weights = reader.train(inputs, np.concatenate([hidden, hidden | True], axis=-1), 0.6 * sides, 16, rng)
    found = reader.read(reader.rebuilt(weights), inputs)
    assert np.mean((found.hidden > 0) == hidden[..., 0]) > 0.97 and np.mean((found.goes_on > 0.5) == sides) > 0.97
    assert np.median(found.reach[sides > 0]) == pytest.approx(0.6, abs=0.1)


def test_the_order_of_the_list_and_the_batches_do_not_matter(framed):
    [frame] = drawn_frames(2, 1, 5)
    rows = np.array([3, 0, 4, 2, 1])
    first, second = (
        framed.explain_boxes(frame.image, frame.boxes),
        framed.explain_boxes(frame.image, frame.boxes[rows], batch_size=2),
    )
    np.testing.assert_allclose(first.occluded_fraction[rows], second.occluded_fraction, atol=1e-4)
    np.testing.assert_allclose(first.probabilities[rows], second.probabilities, atol=1e-3)
    assert first.occluded_by[rows].tolist() == [rows[at] if at >= 0 else -1 for at in second.occluded_by]


def test_a_box_is_scored_as_its_crop_until_another_is_in_front(framed, pairs, monkeypatch):
    frame, voted = pairs[0], framed.explain_boxes(pairs[0].image, pairs[0].boxes[:1])
    monkeypatch.setattr(framed._untracked.scenes, "vote", np.nan * framed._untracked.scenes.vote)
    crops, alone = (
        framed.explain(crops_of(frame.image, frame.boxes)),
        framed.explain_boxes(frame.image, frame.boxes[:1]),
    )
    monkeypatch.setattr(order, "by_looks", lambda first, second: -99)
    together = framed.explain_boxes(frame.image, frame.boxes)
    assert together.occluded_by.tolist() == [1, -1]
    np.testing.assert_allclose([alone.probabilities[0], together.probabilities[1]], crops.probabilities, atol=1e-4)
    assert np.abs(np.log(voted.probabilities / alone.probabilities)).max() > 0.01
    assert abs(together.unknown_score[0] - crops.unknown_score[0]) > 1e-3


def test_a_visible_box_grows_over_what_hides_it_and_the_frame_is_no_occluder(framed, monkeypatch):
    def goes_on_to_the_right(scenes, extractor, pictures, boxes, labels):
        count = len(boxes)
        edges = np.tile([0.1, 0, 0.9, 0], (count, 1)), np.ones((count, 4))
        return reader.Reading(np.full((count, 14, 14), -9), *edges), np.zeros((count, 3))

    monkeypatch.setattr(SceneModel, "read", goes_on_to_the_right)
    image = np.full((70, 100, 3), 99, np.uint8)
    boxes = [[10, 2, 30, 20], [80, 25, 100, 45], [70, 50, 110, 68], [70, 2, 90, 20]]
    whole, visible = (framed.explain_boxes(image, boxes, ["b"] * 4, visible_only=mode) for mode in (False, True))
    assert whole.truncated_fraction == pytest.approx([0, 0.5, 0.25, 0])
    assert visible.truncated_fraction == pytest.approx([0, 0.5, 0.25, 0.25])
    assert visible.amodal_boxes.tolist() == [[10, 2, 50, 20], boxes[1], boxes[2], [70, 2, 100, 20]]
    assert visible.hidden_masks[0, 5:15, 32:45].all() and not visible.hidden_masks[0, :, :29].any()
    plain = framed.explain_boxes(image, boxes, visible_only=True)
    assert plain.occluded_fraction == pytest.approx([0.5, 0, 0, 1 / 3], abs=0.1)


def test_a_wrong_label_reads_as_more_hidden(framed):
    frames = drawn_frames(4, 4, 1)
    right, wrong = (
        np.mean([framed.explain_boxes(x.image, x.boxes, (x.labels + step) % 3).occluded_fraction for x in frames])
        for step in (0, 1)
    )
    assert wrong > right + 0.03


@pytest.mark.parametrize("search", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_explain_judges_the_given_class(adapted_model, drawn, search):
    images, labels = drawn[0][:3], drawn[1][:3]
    own, given = (adapted_model.explain(images, labels=x, search=search, batch_size=2) for x in (None, [0, -1, 0]))
    assert own.labels.tolist() == given.labels.tolist() == labels.tolist()
    np.testing.assert_allclose(given.occlusion[:2], own.occlusion[:2], atol=1e-5)
    assert given.occluded_fraction[2] > own.occluded_fraction[2] + 0.3
    if not search:
        np.testing.assert_allclose(adapted_model.explain(images, labels=[*"aba"]).occlusion, given.occlusion, atol=1e-5)
        for labels, message in [
            ([0], "each image"),
            ([0] * 4, "each image"),
            ([0, 1, 3], "range"),
            ([*"abd"], "one of"),
        ]:
            with pytest.raises(ValueError, match=message):
                adapted_model.explain(images, labels=labels)


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_a_model_that_saw_only_crops_explains_boxes_too(adapted_model, drawn, keep_aspect):
    model, frame = like(adapted_model, keep_aspect=keep_aspect), np.hstack(drawn[0][:2])
    frame[:, 20:32] = drawn[0][1][:, 20:]
    boxes = types.SimpleNamespace(xyxy=np.array([[0, 0, 32, 32], [20, 0, 64, 32], [3.1, 3.1, 3.3, 9]]))
    found = model.explain_boxes(frame, boxes)
    assert found.labels[:2].tolist() == [0, 1] and found.occluded_by[0] == 1 and 0.2 < found.occluded_fraction[0] < 0.6
    with pytest.warns(UserWarning, match="seen no frames"):
        assert np.array_equal(model.explain_boxes(frame, boxes, visible_only=True).amodal_boxes, boxes.xyxy)


def test_no_boxes_give_no_rows(framed):
    found = framed.explain_boxes(np.zeros((20, 30, 3), np.uint8), [], [])
    shapes = found.probabilities.shape, found.occluded_by.shape, found.amodal_boxes.shape, found.hidden_masks.shape
    assert shapes == ((0, 3), (0,), (0, 4), (0, 20, 30))


GREY, BOX = np.full((20, 30, 3), 99, np.uint8), [[1, 1, 9, 9]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((GREY[None], BOX), "one RGB image"),
        ((GREY / 255, BOX), "0..255"),
        ((GREY * np.nan, BOX), "0..255"),
        ((GREY, BOX[0]), "rows of left"),
        ((GREY, BOX * 2001), "at most 2000"),
        ((GREY, [*BOX, [1, 1, np.inf, 9]]), r"finite edges. Received: boxes\[1\]"),
        ((GREY, [[9, 9, 4, 4]]), "width, height first"),
        ((GREY, [[30, 1, 40, 9]]), "in the frame, which is 30x20"),
        ((GREY, [[0.1, 0.1, 0.5, 0.9]]), "not in shares"),
        ((GREY, BOX, [0, 1]), "each of 1 boxes"),
    ],
)
def test_bad_input_is_named(adapted_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        adapted_model.explain_boxes(*arguments)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_what_was_learnt_is_saved(framed, pairs, name, tmp_path):
    if name.endswith(".keras"):
        framed.save(tmp_path / name)
        loaded = keras.saving.load_model(tmp_path / name)
    else:
        framed.save_weights(tmp_path / name)
        (loaded := make_model()).load_weights(tmp_path / name)
    first, second = (vars(one.explain_boxes(*pairs[0][:2], visible_only=True)) for one in (framed, loaded))
    for key, value in first.items():
        np.testing.assert_allclose(second[key], value, atol=1e-4, err_msg=key)


def test_outlines_follow_their_classes(framed, drawn):
    changed = framed.remove_classes("a").add_classes(drawn[0][:8], ["d"] * 8, verbose=0)
    shapes = changed._untracked.scenes.shapes
    assert np.array_equal(shapes[:2], framed._untracked.scenes.shapes[1:]) and (shapes[2] == outlines.PLAIN_SHAPE).all()
    assert np.isfinite(changed.explain_boxes(GREY, BOX, ["d"]).occluded_fraction).all()


@pytest.mark.every_backend
def test_a_trained_backbone_reads_the_frames_again(adapted_model, few_lessons):
    crops, model = Crops(drawn_frames(5, 8)), like(adapted_model, trainable_backbone=True, restoration_weight=0)
    model.learn_scenes(crops, verbose=0)
    before = model._untracked.scenes
    model.compile()
    model.train_on_batch(*crops[0])
    with pytest.warns(UserWarning, match="recalibrate"), pytest.warns(UserWarning, match="`learn_scenes` again"):
        model.explain_boxes(GREY, BOX)
    model.recalibrate(crops, verbose=0)
    assert model._untracked.scenes is not before and not model._untracked.scenes.stale


@pytest.mark.parametrize("classes", [2, 3])
def test_the_vote_learns_the_classes_or_abstains(classes):
    rng, labels = np.random.default_rng(0), np.arange(150) % classes
    inputs = [rng.normal(size=(150, side, side, 3)) for side in (14, 7, 14)]
    inputs[1] += 3 * np.eye(3)[labels][:, None, None]
    logits = np.zeros((150, classes))
    found = voting.with_vote(logits, voting.cues(inputs) @ voting.fit_vote(inputs, labels, classes).T)
    assert np.array_equal(found.argmax(axis=1), labels)
    assert voting.with_vote(logits, voting.cues(inputs) @ voting.fit_vote(inputs, labels, 4).T) is logits


def test_a_map_moves_between_boxes_as_a_plane_does():
    rng = np.random.default_rng(0)
    for _ in range(10):
        source = np.r_[rng.uniform(-9, 0, 2), rng.uniform(20, 30, 2)]
        target = np.r_[rng.uniform(4, 9, 2), rng.uniform(10, 16, 2)]

        def plane(box, rows, columns):
            y, x = (box[at] + (np.arange(n) + 0.5) / n * (box[at + 2] - box[at]) for at, n in ((1, rows), (0, columns)))
            return 2 * y[:, None] - 3 * x

        np.testing.assert_allclose(
            geometry.moved(plane(source, 7, 9), source, target, (5, 4)), plane(target, 5, 4), atol=1e-4
        )
        np.testing.assert_allclose(geometry.grown(target, geometry.growth(target, source)), source)
        assert not geometry.moved(np.ones((3, 3)), source, target + 40, (4, 4)).any()


@pytest.mark.parametrize("edge", [0, 3, None])
def test_a_rule_of_order_is_learnt_from_noisy_looks_only_if_there_is_one(edge):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 30, (400, 2, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(30, 60, corners.shape)], axis=-1)
    first = rng.random(400) < 0.5 if edge is None else boxes[:, 0, edge] > boxes[:, 1, edge]
    # Calibrated log odds, of the wrong sign one time in five.
    looks = np.where(first, 1, -1) * 1.4 + rng.normal(0, np.sqrt(2.8), 400)
    belief = special.expit(order.cues(boxes[:, 0], boxes[:, 1]) @ order.fit_habits(boxes, looks))
    assert (belief == 0.5).all() if edge is None else np.mean((belief > 0.5) == first) > 0.93


def test_the_front_box_takes_the_shared_pixels_but_a_duplicate_takes_none():
    solid, clear = np.ones(claims.SIZE), np.zeros(claims.SIZE)
    lost = np.where(np.arange(outlines.SIDE) >= 36, 0.99, clear + 0.01)
    back, front = (
        order.Claim(np.array([0.0, 0, 40, 40]), solid, lost),
        order.Claim(np.array([30.0, 0, 90, 40]), solid, clear),
    )
    hidden, _, occluders = claims.settled([back, front], order.in_front([back, front], np.zeros(order.CUES)))
    assert occluders.tolist() == [1, -1] and hidden.mean(axis=(1, 2)) == pytest.approx([0.257, 0], abs=0.005)
    twins = [front, front._replace(box=front.box + 0.2)]
    hidden, _, occluders = claims.settled(twins, order.in_front(twins, np.ones(order.CUES)))
    assert occluders.tolist() == [-1, -1] and not hidden.any()
