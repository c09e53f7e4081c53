"""Seeded random data sets in every format, in random folders and spellings: read, changed, written and read again."""

import re

import label_files
import numpy as np
import pytest
from label_files import FORMATS, HEIGHT, NAMES, VIDEO_FORMATS, WIDTH, Box, write
from PIL import Image

from keras_compnet import data
from keras_compnet.labels import writing
from keras_compnet.labels.formats import segmentations
from keras_compnet.labels.formats.listed import Change

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("error::UserWarning")]

FOLDERS = {"train": ["train", "Training", "train2017", "a/train_set"], "valid": ["val", "valid", "b/Validation"]}
FOLDERS["test"] = ["test", "TEST_2", "é x/testing"]
HIGHEST_GRADE = {"kitti": 2, "kitti_tracking": 2, "mot": 2, "csv": 2, "yolo": -1}
NUMBER = re.compile(r"(?<![\w.-])\d+\.\d+(?![\w.])")


def random_edges(rng):
    corner = rng.integers(4, (2 * WIDTH, 2 * HEIGHT)) / 4
    return tuple(np.r_[corner, corner + rng.integers(16, (2 * WIDTH, 2 * HEIGHT)) / 4].tolist())


def random_frames(rng, prefix):
    """The n-th box of each frame has the same class, as a track does."""
    labels = rng.choice(NAMES, 3).tolist()
    return {
        f"{prefix}{number}{rng.choice(['', '.v2', ' é'])}": [
            Box(label, random_edges(rng), int(rng.integers(3))) for label in labels[: rng.integers(1, 4)]
        ]
        for number in range(rng.integers(1, 4))
    }


def respell(path, rng):
    text = path.read_text(encoding="utf-8")
    if path.suffix in (".txt", ".csv"):
        style = rng.choice(["{}", "{:.8f}", "{:.8e}", "+{}"])
        text = NUMBER.sub(lambda found: style.format(float(found[0])), text)
    if path.suffix == ".csv":
        header, _, body = text.partition("\n")
        text = f"{header.upper()}\n{body}".replace(",", rng.choice([",", ";", "\t", ", "]))
    elif path.name == "gt.txt":
        text = text.replace(",", rng.choice([",", ", ", " ", ";", "\t"]))
    elif path.suffix == ".txt" and path.name != "labels.txt":
        text = re.sub(" +", rng.choice([" ", "\t", "   "]), text)
    path.write_bytes(text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(["utf-8", "utf-8-sig"])))


def found(annotations):
    rows = (zip(x.labels, map(tuple, x.boxes.round(2).tolist()), x.grades.tolist(), strict=True) for x in annotations)
    return sorted(row for frame in rows for row in frame)


def as_read(kind, boxes):
    return sorted((label, edges, min(grade, HIGHEST_GRADE.get(kind, 1))) for label, edges, grade in boxes)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", FORMATS + VIDEO_FORMATS)
def test_what_is_written_is_read_back(kind, seed, tmp_path):
    rng, root, truth = np.random.default_rng([seed, *kind.encode()]), tmp_path / "set", {}
    for split in ["train", "valid", "test"][: rng.integers(1, 4)]:
        for number, folder in enumerate(rng.permutation(FOLDERS[split])[: rng.integers(1, 3)]):
            # Frames of different folders may share their names.
            write(kind, root / folder, frames := random_frames(rng, rng.choice(["f", f"f{number}-"])))
            truth.setdefault(split, []).extend(box for boxes in frames.values() for box in boxes)
            if kind == "yolo":
                (root / folder / "data.yaml").write_text(f"names: [{', '.join(NAMES)}]", "utf-8")
                for name in ("images", "labels"):
                    (root / folder / name / "train").rename(root / folder / name / "part")
    for path in label_files.label_files(root):
        respell(path, rng)
    for split, boxes in truth.items():
        boxes = [box._replace(grade=box.grade or -1) for box in boxes] if kind == "voc" else boxes
        assert found(data.read_boxes(root, split=split)) == as_read(kind, boxes)

    annotations, changes, expected = data.read_boxes(root, split="all"), {}, []
    for number, frame in enumerate(annotations):
        for row, (label, track) in enumerate(zip(frame.labels, frame.track_ids, strict=True)):
            new = Box(NAMES[NAMES.index(label) - 1 - (track > 0)], random_edges(rng), int(rng.integers(3)))
            changes[number, row] = Change(new.grade, label=new.label, box=new.edges)
            expected.append(new)
    writing.write_whole_copy(annotations, writing.as_stored(annotations, changes), tmp_path / "copy")
    copy = data.read_boxes(tmp_path / "copy", root, split="all")
    assert found(copy) == as_read(kind, expected)
    assert [(x.path.resolve(), x.track_ids.tolist()) for x in copy] == [
        (x.path, x.track_ids.tolist()) for x in annotations
    ]
    before, after = ([x.relative_to(at) for x in label_files.label_files(at)] for at in (root, tmp_path / "copy"))
    assert before == after


def test_a_csv_copy_gains_the_column_and_keeps_the_rest(tmp_path):
    text = 'Survey 3\r\nfile;x1;y1;x2;y2;note\r\na.jpg;1,5;2;30;40;"x;\ny"\r\n\r\na.jpg;3;4;50;60;\r\n'
    (path := label_files.touch(tmp_path, **{"a.jpg": ""}) / "l.csv").write_bytes(text.encode())
    data.write_boxes(data.read_boxes(path), tmp_path / "m.csv", [[-1, 2]])
    expected = text.replace("note", "note;occluded").replace('y"', 'y";').replace("60;", "60;;2")
    assert (tmp_path / "m.csv").read_bytes() == expected.encode()


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_boxes_and_masks_go_back_into_the_files_own_coordinates(orientation, tmp_path):
    write("coco", tmp_path / "set", {"a": [Box("car", (10, 10, 50, 50))]})
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (2 * WIDTH, 2 * HEIGHT)).save(tmp_path / "set/images/a.png", exif=exif)
    with pytest.warns(UserWarning, match="boxes are scaled"):
        annotations = data.read_boxes(tmp_path / "set")
        mask = np.zeros(annotations[0].image.shape[:2], bool)
        mask[20:60, 8:100] = True
        change = Change(box=(8, 20, 100, 60), visible_mask=segmentations.encoded(mask))
        writing.write_whole_copy(annotations, writing.as_stored(annotations, {(0, 0): change}), tmp_path / "copy")
        [frame] = data.read_boxes(tmp_path / "copy", tmp_path / "set")
    assert frame.boxes.tolist() == [[8, 20, 100, 60]] and (frame.masks[0] != mask).sum() <= 4
