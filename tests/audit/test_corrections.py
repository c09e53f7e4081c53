"""An audit's folder over time: audits, edits by hand, decisions and interruptions."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import make_backbone
from label_files import FORMATS, NAMES, VIDEO_FORMATS, Box, label_files, write
from reviews import review_of, suggestion

from keras_compnet import data, evaluation
from keras_compnet.audit import folder
from keras_compnet.cli.main import main
from keras_compnet.labels import writing
from keras_compnet.labels.formats.listed import Change

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore:No box of")]

BOXES = [Box(name, (10 + 30 * at, 10, 35 + 30 * at, 50), 0) for at, name in enumerate(NAMES)]
MOVED = 12.0, 12.0, 36.0, 52.0


def audit(home, split="all"):
    """All that `audit_boxes` does to files, with a review that calls every box largely occluded."""
    annotations = data.read_boxes(home / "set", split=split)
    with folder.opened(annotations, home / "out", folder.LABELS, [folder.TABLE]) as target:
        target.write(review_of(annotations).filled(False).edits(), {folder.TABLE: "table"})


def decide(home, name, changes, accepted=True, **fields):
    annotations = data.read_boxes(home / "set", split="all")
    decisions = [suggestion(annotations, place, change) | {"accepted": accepted} for place, change in changes.items()]
    (home / name).write_text(json.dumps(fields | {"decisions": decisions}))
    return home / name


def apply(home, *files, options=()):
    words = [word for file in files for word in ("--apply", file)]
    return main([str(word) for word in ("audit", home / "set", "--out", home / "out", *words, *options)])


def boxes(home, name="out/corrected"):
    listed = data.read_boxes(home / name, home / "set", split="all").listed
    return {(at, row): box for at, frame in enumerate(listed) for row, box in enumerate(frame.boxes)}


def edit(home, name, place, change):
    """As a person would in an editor. It returns the file."""
    annotations = data.read_boxes(home / name, home / "set", split="all")
    [(file, changes)] = writing.as_stored(annotations, {place: change}).items()
    file.write_bytes(writing.WRITERS[annotations.format].rewritten(file, annotations.layout, changes))
    return file


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", FORMATS + VIDEO_FORMATS)
def test_in_any_order_no_byte_of_the_user_is_lost_and_every_decision_counts(kind, seed, tmp_path, monkeypatch):
    home, rng = tmp_path, np.random.default_rng([seed, *kind.encode()])
    write(kind, home / "set", {str(at): BOXES for at in range(6)})
    theirs, accepted = contents(home / "set"), {}
    # Each box is touched once, so that no two changes conflict.
    free = [divmod(int(at), 3) for at in rng.permutation(18)]

    def new_change(place):
        kinds = {"box": tuple(edge + 2.0 for edge in BOXES[place[1]].edges)}
        kinds |= {} if kind == "yolo" else {"grade": 1}
        kinds |= {} if kind in VIDEO_FORMATS else {"label": NAMES[place[1] - 1]}
        return Change(**dict([list(kinds.items())[rng.integers(len(kinds))]]))

    def run(action):
        """True if it finished. One run in three is interrupted at one of its renames."""
        replace, calls, stop = Path.replace, itertools.count(), rng.integers(4) if rng.random() < 1 / 3 else -1

        def failing(*paths):
            if next(calls) == stop:
                raise KeyboardInterrupt
            return replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing)
            try:
                return not action()
            except (KeyboardInterrupt, FileExistsError):
                return False

    def check_decisions():
        frames = data.read_boxes(home / "out/corrected", home / "set", split="all")
        for (at, row), change in accepted.items():
            found = Change(int(frames[at].grades[row]), label=frames[at].labels[row], box=tuple(frames[at].boxes[row]))
            assert all(wanted in (None, False, got) for wanted, got in zip(change, found, strict=True)), (at, row)

    for step in range(12):
        action = rng.choice(["audit", "edit", "apply"])
        if action == "audit":
            run(lambda: audit(home))
        elif action == "edit":
            name = rng.choice([name for name in ("set", "out/labels", "out/corrected") if (home / name).exists()])
            before = contents(home / name)
            file = edit(home, name, place := free.pop(), new_change(place))
            # The audit may have written that very grade already.
            theirs |= {file: file.read_bytes()} if file.read_bytes() != before[file] else {}
        else:
            changes = {(place := free.pop()): new_change(place)}
            file = decide(home, f"{step}.json", changes)
            theirs[file] = file.read_bytes()
            if run(lambda file=file: apply(home, file)):
                accepted |= changes
                check_decisions()
        assert {path: path.read_bytes() for path in theirs} == theirs, (step, action)
    # Once the edited copies are out of the way, all decisions so far are there.
    for name in ("labels", "corrected"):
        shutil.rmtree(home / "out" / name, ignore_errors=True)
    assert apply(home, decide(home, "none.json", {})) == 0
    check_decisions()


@pytest.fixture
def home(tmp_path):
    for split in ("train", "valid"):
        write("coco", tmp_path / "set" / split, {split: BOXES})
    return tmp_path


def test_a_folder_with_the_users_labels_is_refused_before_any_work(home, capsys):
    write("yolo", home / "out", {"other": BOXES})
    before = contents(home)
    with pytest.raises(FileExistsError, match=r"other\.txt"):
        evaluation.audit_boxes(home / "set", home / "out", backbone="never loaded")
    assert contents(home) == before and len(data.read_boxes(home / "out")) == 1


def test_a_copy_inside_the_data_set_is_passed_over_and_nothing_else_is(home):
    annotations = data.read_boxes(home / "set", split="all")
    write("coco", home / "set/copy/test", {"mine": BOXES})
    data.write_boxes(annotations, home / "set/copy", [[1] * 3] * 2)
    assert [one.path.stem for one in data.read_boxes(home / "set", split="all")] == ["mine", "train", "valid"]
    shutil.move(home / "set/copy", (home / "new").mkdir() or home / "new/labels")
    assert len(data.read_boxes(home / "new", split="all")) == 3


def test_two_people_give_one_copy_in_either_order_and_a_conflict_is_named(home, capsys):
    first = decide(home, "a.json", {(0, 0): Change(label="car"), (0, 1): Change(1), (1, 0): Change(box=MOVED)})
    second = decide(home, "b.json", {(0, 0): Change(label="vélo"), (1, 0): Change(1), (1, 2): Change(1)})
    third = decide(home, "c.json", {(1, 2): Change(1)}, accepted=False)
    assert apply(home, first, second, third) == 0
    together, printed = contents(home / "out/corrected"), capsys.readouterr().out
    assert printed.count("Conflict") == 2 and "001-a.json accepts 'car'" in printed and "c.json rejects 1" in printed
    found = boxes(home)
    assert (found[0, 0].label, found[0, 1].grade, found[1, 0][2:4], found[1, 2].grade) == ("bus", 1, (MOVED, 1), 0)
    shutil.rmtree(home / "out")
    assert [apply(home, one) for one in (third, second, first, first)] == [0] * 4
    assert contents(home / "out/corrected") == together
    (home / "out/corrected-decisions/002-b.json").unlink()
    assert apply(home, first) == 0 and boxes(home)[0, 0].label == "car"


def test_one_persons_later_word_replaces_the_earlier(home):
    early = decide(home, "a.json", {(0, 0): Change(1), (0, 1): Change(1)}, reviewer="x", saved="2026-01-01")
    late = decide(home, "a (1).json", {(0, 0): Change(1)}, accepted=False, reviewer="x", saved="2026-01-02")
    with pytest.warns(UserWarning, match="Conflict.*the later"):
        assert evaluation.apply_decisions(home / "set", [late, early], home / "fixed") == 1
    assert [box.grade for box in boxes(home, "fixed").values()][:2] == [0, 1]


def test_the_filled_in_grades_outlast_a_split_and_the_users_edits_outlast_them(home, capsys):
    audit(home, "valid")
    decisions = decide(home, "a.json", {(1, 2): Change(label="car"), (1, 0): Change(label="car")})
    document = json.loads((path := label_files(home / "set/valid")[0]).read_text("utf-8"))
    del document["annotations"][0]
    document["annotations"][0]["attributes"]["occluded"], document["info"]["note"] = True, "edited"
    path.write_text(json.dumps(document))
    write("coco", home / "set/test", {"new": BOXES[:1]})
    assert apply(home, decisions, options=("--split", "train")) == 0
    expected = [("bus", 0), *((name, 0) for name in NAMES), ("car", 1), ("car", 2)]
    assert [(box.label, box.grade) for box in boxes(home).values()] == expected
    assert "edited" in label_files(home / "out/corrected/valid")[0].read_text()
    assert "Not applied: the 'bus'" in capsys.readouterr().out


def test_an_edited_copy_is_kept_and_is_the_base_unless_the_original_has_changed_too(home, capsys):
    audit(home)
    file = edit(home, "out/labels", (0, 1), Change(0))
    with pytest.raises(FileExistsError, match="train.*instances_default"):
        audit(home)
    assert apply(home, decisions := decide(home, "a.json", {(0, 0): Change(label="car")})) == 0
    assert [box[1::2][:2] for box in boxes(home).values()][:3] == [("car", 2), ("car", 0), ("vélo", 2)]
    edit(home, "set", (0, 2), Change(label="bus"))
    assert apply(home, decisions) == 1 and str(file) in capsys.readouterr().err


@pytest.mark.parametrize("labels", ["set", "out/labels"])
def test_a_corrected_entry_loses_what_was_estimated_for_its_old_grade_or_box(home, labels):
    audit(home)
    decisions = decide(home, "a.json", {(0, 0): Change(box=MOVED), (0, 2): Change(label="bus")})
    document = json.loads(decisions.read_text())
    second = {key: value for key, value in document["decisions"][0].items() if key != "grade"}
    document["decisions"].append(second | {"place": 1, "label": "car", "box": BOXES[1].edges, "new": {"grade": 0}})
    decisions.write_text(json.dumps(document))
    apply(home, decisions) if labels == "set" else evaluation.apply_decisions(home / labels, decisions, home / "fixed")
    [path] = label_files(home / ("out/corrected" if labels == "set" else "fixed") / "train")
    moved, regraded, renamed = json.loads(path.read_text())["annotations"]
    assert moved["area"] == 24 * 40 and moved["model_labelled"] == ["grade"] and "model_labelled" not in regraded
    for entry in (moved, regraded):
        assert not entry.get("segmentation") and not entry.keys() & {"hidden_share", "amodal_segmentation"}
    assert renamed["hidden_share"] == 0.6 and renamed["segmentation"]


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("kind", ["coco", "voc", "csv", "cvat"])
def test_a_rejected_grade_and_the_share_of_a_moved_box_go_whichever_file_is_the_base(kind, edited, tmp_path):
    write(kind, tmp_path / "set", {"a": BOXES})
    for row in range(3):
        edit(tmp_path, "set", (0, row), Change(0))
    audit(tmp_path)
    if edited:
        edit(tmp_path, "out/labels", (0, 2), Change(label="bus"))
    rejected = decide(tmp_path, "a.json", {(0, 0): Change(1)}, accepted=False)
    assert apply(tmp_path, rejected, decide(tmp_path, "b.json", {(0, 1): Change(box=MOVED)})) == 0
    found = [(box.grade > 0, not np.isnan(box.visibility)) for box in boxes(tmp_path).values()]
    assert found == [(False, False), (True, False), (True, True)]


def test_a_decision_that_is_undone_or_removed_stays_so(home):
    first = decide(home, "a.json", {(0, 0): Change(1), (0, 1): Change(1), (0, 2): Change(1)}, reviewer="x", saved="1")
    assert apply(home, first, decide(home, "b.json", {(0, 0): Change(1)}, None, reviewer="x", saved="2")) == 0
    document = json.loads((kept := home / "out/corrected-decisions/001-a.json").read_text())
    del document["decisions"][1]
    kept.write_text(json.dumps(document))
    assert apply(home, first) == 0
    assert [box.grade for box in boxes(home).values()][:3] == [0, 0, 1]


def test_each_output_has_its_own_decisions(home):
    for row, name in enumerate(["labels-v1.1", "labels-v1.2"]):
        decisions = decide(home, f"{row}.json", {(0, row): Change(1)})
        assert evaluation.apply_decisions(home / "set", decisions, home / name) == 1


def test_a_class_that_is_gone_does_not_block_later_decisions(tmp_path, capsys):
    write("kitti", tmp_path / "set", {"a": BOXES})
    apply(tmp_path, decide(tmp_path, "a.json", {(0, 0): Change(label="vélo")}))
    edit(tmp_path, "set", (0, 2), Change(label="bicycle"))
    assert apply(tmp_path, decide(tmp_path, "b.json", {(0, 1): Change(1)})) == 0
    assert "no longer have a class 'vélo'" in capsys.readouterr().out and boxes(tmp_path)[0, 1].grade == 1


def test_a_class_follows_its_track_within_one_clip(tmp_path):
    write("yolo", tmp_path / "set", dict.fromkeys(["a_1", "a_2", "b_1", "b_2"], BOXES))
    for file in (tmp_path / "set/labels/train").iterdir():
        file.write_text("".join(f"{line} {at}\n" for at, line in enumerate(file.read_text().splitlines(), 1)))
    apply(tmp_path, decide(tmp_path, "a.json", {(0, 0): Change(label="car")}))
    assert [boxes(tmp_path)[at, 0].label for at in range(4)] == ["car", "car", "bus", "bus"]


def test_a_decision_on_a_deleted_box_does_not_pass_to_another_with_its_edges(tmp_path):
    write("kitti", tmp_path / "set", {"a": [BOXES[0], BOXES[0]._replace(label="car"), BOXES[2]]})
    decisions = decide(tmp_path, "a.json", {(0, 0): Change(box=MOVED), (0, 2): Change(1)})
    [file] = label_files(tmp_path / "set")
    file.write_bytes(file.read_bytes().split(b"\n", 1)[1])
    assert apply(tmp_path, decisions) == 0 and boxes(tmp_path)[0, 0].box == BOXES[0].edges


def test_the_deletion_of_a_box_that_was_moved_since_is_named(tmp_path, capsys):
    write("kitti", tmp_path / "set", {"a": BOXES})
    decisions = decide(tmp_path, "a.json", {(0, 0): Change(deleted=True), (0, 2): Change(deleted=True)})
    edit(tmp_path, "set", (0, 0), Change(box=MOVED))
    edit(tmp_path, "set", (0, 2), Change(deleted=True))
    assert apply(tmp_path, decisions) == 0 and boxes(tmp_path)[0, 0].box == MOVED
    assert "".join(capsys.readouterr()).count("The box may have been moved") == 1


def test_a_mot_copy_keeps_its_classes_when_the_one_that_showed_their_numbering_goes(tmp_path):
    write("mot", tmp_path / "set", {"a": BOXES, "b": BOXES})
    (tmp_path / "set/gt/labels.txt").rename(tmp_path / "set/classes.txt")
    apply(tmp_path, decide(tmp_path, "a.json", {(0, 2): Change(label="car")}))
    assert [box.label for box in boxes(tmp_path).values()] == ["bus", "car", "car"] * 2


def test_audits_of_two_splits_of_one_file_add_up(tmp_path):
    write("csv", tmp_path / "set", {"a": BOXES[:1], "b": BOXES[:1]})
    lines = (file := tmp_path / "set/boxes.csv").read_text("utf-8").splitlines()
    file.write_text("\n".join(map(",".join, zip(lines, ["split", "train", "valid"], strict=True))), "utf-8")
    audit(tmp_path, "train")
    audit(tmp_path, "valid")
    apply(tmp_path, decide(tmp_path, "a.json", {}))
    assert [box.grade for name in ("out/labels", "out/corrected") for box in boxes(tmp_path, name).values()] == [2] * 4


def test_an_edited_list_of_classes_is_not_dropped(tmp_path, capsys):
    write("yolo", tmp_path / "set", {"a": BOXES})
    audit(tmp_path)
    (names := tmp_path / "out/labels/data.yaml").write_bytes(names.read_bytes().replace(b"bus", b"coach"))
    assert apply(tmp_path, decisions := decide(tmp_path, "a.json", {})) == 1 and str(names) in capsys.readouterr().err
    shutil.copy(names, tmp_path / "set")
    assert apply(tmp_path, decisions) == 0 and boxes(tmp_path)[0, 0].label == "coach"


def test_a_copy_beside_the_folder_of_the_labels_is_passed_over_under_any_name(tmp_path):
    write("kitti", tmp_path, {"a": BOXES})
    data.write_boxes(data.read_boxes(tmp_path / "label_2"), tmp_path / "copy", [[1] * 3])
    (tmp_path / "copy").rename(tmp_path / "old")
    assert [one.grades.tolist() for one in data.read_boxes(tmp_path)] == [[0] * 3]


def test_copies_of_label_files_that_are_gone_go_too(home):
    audit(home)
    shutil.rmtree(home / "set/valid")
    audit(home)
    assert [path.parts[-3] for path in label_files(home / "out/labels")] == ["train"]


def test_an_audit_without_masks_leaves_the_grades_that_it_has_no_evidence_for(tmp_path, capsys):
    write("kitti", tmp_path / "set", {str(at): [box._replace(grade=3) for box in BOXES] for at in range(4)})
    make_backbone().save(tmp_path / "backbone.keras")
    assert apply(tmp_path, options=("--no-masks", "--backbone", tmp_path / "backbone.keras", "--quiet")) == 0
    assert "Grades: 0 filled in, 0 given, 12 left.\n  12 left because masks were skipped" in capsys.readouterr().out
    assert [*contents(tmp_path / "out/labels").values()][0] == label_files(tmp_path / "set")[0].read_bytes()
