"""The audit from the shell, on drawn frames with planted mistakes, and its page in a real browser."""

import csv
import json

import numpy as np
import pytest
import supervision
from browsing import needs_browser, reviewers
from conftest import make_backbone
from label_files import Box, write
from PIL import Image
from pycocotools.coco import COCO
from reviews import review_of

from keras_compnet import data, evaluation
from keras_compnet.audit import auditing, filling, halves, passes
from keras_compnet.audit.outlines import Outline
from keras_compnet.audit.queues import queues_of
from keras_compnet.cli.main import main
from keras_compnet.frames import mask_fitting as mask_head
from keras_compnet.synthetic.frames import draw_frame, save_frames

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

HOSTILE = "=</script><img src=x onerror=\"document.title='run'\">@DATA@\u2028"
FILE = "<svg onload=alert(1)> &amp; '.png"
FRACTIONS = "occluded_fraction", "truncated_fraction"
WRONG_CLASS, SHIFTED, WRONG_GRADE, UNGRADED = 3, 9, 12, range(60, 80)


def audit(home, *words):
    options = "--backbone", home / "backbone.keras", "--quiet"
    return main([str(word) for word in ("audit", home / "set", "--out", home / "out", *options, *words)])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An audit that was stopped while drawing the masks, and then run again."""
    home, rng = tmp_path_factory.mktemp("audit"), np.random.default_rng(0)
    for split in ("train", "val"):
        path = save_frames((draw_frame(rng, 1, (56, 84), 40, classes=2) for _ in range(80)), home / "set" / split)
        document = json.loads(path.read_text())
        entries, document["categories"][0]["name"] = document["annotations"], HOSTILE
        for entry in entries[::4]:
            # A grey slab over the right half.
            image = data.read_image(file := path.parent / f"images/{entry['id']}.png")
            left, top, width, height = map(int, entry["bbox"])
            image[top : top + height, left + width // 2 : left + width + 3] = 128
            Image.fromarray(image).save(file)
            entry["attributes"]["occluded"] = True
        if split == "val":
            entries[WRONG_CLASS]["category_id"] = 1 - entries[WRONG_CLASS]["category_id"]
            entries[SHIFTED]["bbox"][0] += 0.4 * entries[SHIFTED]["bbox"][2]
            entries[WRONG_GRADE]["attributes"]["occluded"] = False
            for at in UNGRADED:
                del entries[at]["attributes"]
            (path.parent / f"images/{WRONG_CLASS}.png").rename(path.parent / "images" / FILE)
            document["images"][WRONG_CLASS]["file_name"] = FILE
        path.write_text(json.dumps(document))
    make_backbone().save(home / "backbone.keras")

    def stop(*_):
        raise KeyboardInterrupt

    def explain(model, number, frame, rows):
        """The models are too small to draw anything, and take most of the time. A few frames show that they run."""
        outline = Outline(frame.image.shape[:2], (0, 0), None, None)
        blank = {
            "measures": dict.fromkeys(FRACTIONS, 0.07) | {"occluded_by": None},
            "outline": outline,
            "sure": False,
            "overlap": 0.05,
        }
        return halves.explain_half(model, number, frame, rows) if number >= 156 else dict.fromkeys(rows, blank)

    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in (halves, "_SAMPLES", 16), (halves, "_MAX_FRAMES", 12), (mask_head, "_EPOCHS", 1):
            patch.setattr(module, name, value)
        patch.setattr(passes, "explain_half", stop)
        assert audit(home) == 130 and [path.name for path in (home / "out").iterdir()] == [".audit-progress"]
        patch.setattr(passes, "explain_half", explain)
        patch.setattr(auditing, "fit_half", stop)
        patch.setattr(passes.Passes, "_described", stop)
        # An image that is away for one run, and comes back with another time of change, costs nothing.
        image = (file := home / "set/train/images/7.png").read_bytes()
        file.unlink()
        assert audit(home) == 1
        file.write_bytes(image)
        assert audit(home) == 0
    return home


def table(home):
    with (home / "out/boxes.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def test_the_planted_mistakes_are_among_the_most_doubted(home):
    assert sorted(path.name for path in (home / "out").iterdir()) == [
        ".keras-compnet",
        "boxes.csv",
        "doubts",
        "labels",
        "review.html",
    ]
    rows = table(home)
    assert [row["split"] for row in rows] == ["train"] * 80 + ["valid"] * 80
    for kind, planted in {"class": WRONG_CLASS, "box": SHIFTED, "grade": WRONG_GRADE}.items():
        assert 80 + planted in np.argsort([-float(row[f"{kind}_doubt"] or 0) for row in rows])[:8], kind
    assert {row["label"] for row in rows} == {f"'{HOSTILE.strip()}", "bus"}


def test_the_copy_fills_in_only_what_was_missing_and_other_readers_take_it(home):
    original, path = COCO(home / "set/val/instances.json"), home / "out/labels/val/instances.json"
    copy = COCO(path)
    for number, entry in original.anns.items():
        assert copy.anns[number].items() >= entry.items()
    filled = [copy.anns[number].get("attributes", {}).get("occluded") for number in UNGRADED]
    right = [one == (number % 4 == 0) for number, one in zip(UNGRADED, filled, strict=True) if one is not None]
    # The audit leaves a grade blank where it is unsure, so only those that it fills in must be right.
    assert len(right) >= 0.75 * len(filled) and np.mean(right) >= 0.9
    theirs = supervision.DetectionDataset.from_coco(str(home / "set/val/images"), str(path))
    assert sum(map(len, theirs.annotations.values())) == 80


@needs_browser
def test_decisions_on_the_audits_own_page_reach_a_copy(home):
    with reviewers() as new_person:
        tab = new_person().open(home / "out/review.html")
        for queue, name in ("3", f"val/images/{SHIFTED}.png"), ("2", f"val/images/{WRONG_GRADE}.png"), ("1", FILE):
            tab.press(queue, *["ArrowLeft"] * 8)
            assert any(name in tab.text("where") or tab.press("ArrowRight") for _ in range(8)), name
            tab.decide("a")
        tab.save(home / "decisions.json")
    assert audit(home, "--apply", home / "decisions.json") == 0
    filled, fixed = (COCO(home / "out" / name / "val/instances.json").anns for name in ("labels", "corrected"))
    assert [at for at in filled if filled[at] != fixed[at]] == [WRONG_CLASS, SHIFTED, WRONG_GRADE]
    assert fixed[WRONG_CLASS]["category_id"] == 1 - filled[WRONG_CLASS]["category_id"]
    assert fixed[WRONG_GRADE]["attributes"]["occluded"] is True
    (left, _, width, _), moved = filled[SHIFTED]["bbox"], fixed[SHIFTED]["bbox"][0]
    assert moved == pytest.approx(float(table(home)[80 + SHIFTED]["suggested_xmin"]))
    # The box was moved by 0.4 widths. Ridge regression shrinks its answer, and on random features goes half the way.
    assert left - 0.5 * width < moved < left - 0.1 * width


CARS = [Box("car", (10, 10, 50, 50)), Box("bus", (60, 10, 110, 50))]


def test_a_tools_default_visibility_is_filled_in_and_peoples_is_kept(tmp_path):
    for name, grade in ("blank", 0), ("graded", 1):
        write("mot", tmp_path / "set" / name, {"a": [CARS[0], CARS[1]._replace(grade=grade)]})
    with pytest.warns(UserWarning, match="blank.*not yet graded"):
        review_of(data.read_boxes(tmp_path / "set")).write(tmp_path / "copy")
    found = [
        np.loadtxt(tmp_path / f"copy/{name}/gt/gt.txt", delimiter=",")[:, 8].tolist() for name in ("blank", "graded")
    ]
    assert found == [[0.2, 0.2], [1, 0.7]]


@pytest.mark.parametrize(("frames", "grades"), [(2, [0, 0]), (filling._MIN_PLACEHOLDER_BOXES // 2, [1, 1])])
@pytest.mark.filterwarnings("ignore:No box of")
def test_many_boxes_of_which_none_is_occluded_are_ungraded(frames, grades, tmp_path):
    annotations = data.read_boxes(write("cvat", tmp_path / "set", {str(at): CARS for at in range(frames)}))
    review_of(annotations).write(tmp_path / "copy")
    copy = data.read_boxes(tmp_path / "copy", tmp_path / "set")
    assert copy[0].grades.tolist() == grades
    # The share of 0.6 is not bent to suit a grade of 0.
    assert copy.listed[0].boxes[0].visibility == pytest.approx(0.2 if grades[0] else np.nan, nan_ok=True)


def test_a_coco_copy_gets_masks_that_pycocotools_reads(tmp_path):
    review_of(data.read_boxes(write("coco", tmp_path / "set", {"a": [x._replace(grade=1) for x in CARS]}))).write(
        tmp_path / "copy.json"
    )
    copy = COCO(tmp_path / "copy.json")
    for entry in copy.anns.values():
        assert entry["model_labelled"] == ["amodal_segmentation", "hidden_share", "segmentation"]
        assert copy.annToMask(entry).sum() == copy.annToMask(entry)[10:15, 10:14].sum() == 20
    theirs = supervision.DetectionDataset.from_coco(str(tmp_path / "set/images"), str(tmp_path / "copy.json"), True)
    assert [one.mask.sum() for one in theirs.annotations.values()] == [40]


def test_a_track_is_shown_once_in_a_queue_and_changes_its_class_whole(tmp_path):
    annotations = data.read_boxes(write("mot", tmp_path / "set", {str(at): CARS for at in range(4)}))
    queues = queues_of(review_of(annotations, class_doubt=0.9, grade_doubt=0.5), 100)
    assert [[one.row for one in queue] for queue in queues.shown.values()] == [[0, 1], [0, 1], [], [], []]
    decision = {"file": "gt/gt.txt", "place": 2, "label": "car", "box": CARS[0].edges, "new": {"label": "bus"}}

    def apply(**changes):
        (tmp_path / "d.json").write_text(json.dumps({"decisions": [decision | {"accepted": True} | changes]}))
        return evaluation.apply_decisions(tmp_path / "set", tmp_path / "d.json", tmp_path / "copy")

    for changes, message in [
        ({"box": [0, 0, 9, 9]}, "no longer has that box"),
        ({"new": {"label": "tram"}}, "no class 'tram'"),
        ({"new": {"grade": 7}}, "cannot be made"),
        ({"new": 3}, "not a file of decisions"),
    ]:
        with pytest.raises(ValueError, match=message):
            apply(**changes)
    assert not (tmp_path / "copy").exists() and apply(accepted=False) == 0
    with pytest.warns(UserWarning, match="rejects 'bus', but the later"):
        assert apply() == 4
    assert data.read_boxes(tmp_path / "copy").class_names == ["bus"]


def test_what_cannot_be_audited_is_refused_and_leaves_nothing(tmp_path):
    for frames, out, message in ("a", "out", "one frame or one track"), ("ab", "set", "would replace"):
        write("kitti", tmp_path / "set", dict.fromkeys(frames, CARS))
        with pytest.raises(ValueError, match=message):
            evaluation.audit_boxes(tmp_path / "set", tmp_path / out, backbone=make_backbone(), verbose=0)
    write("kitti", tmp_path / "crowd", {"a": CARS, "b": CARS * 1001})
    with pytest.raises(ValueError, match="has 2002 boxes"):
        evaluation.audit_boxes(tmp_path / "crowd", tmp_path / "out", backbone="never loaded")
    assert not (tmp_path / "out").exists()
