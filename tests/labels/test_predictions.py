"""Other detectors' files, as their tools write them."""

import json
from pathlib import Path

import numpy as np
import pytest

from keras_compnet.labels.predictions import read_predictions

BOX = (20, 10, 60, 30)  # in an image of 100 by 50 pixels
YOLO = "2 0.4 0.4 0.4 0.4"


def saved(folder, **files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return read_predictions(folder / Path(name).parts[0])


def coco(folder, *image_ids):
    entries = [{"image_id": key, "category_id": 2, "bbox": [at, 10, 40, 20]} for at, key in enumerate(image_ids)]
    return saved(folder, **{"a.json": json.dumps(entries)})


def mot(folder, *frames):
    return saved(folder, **{"a.txt": "".join(f"{frame},1,{at},10,40,20\n" for at, frame in enumerate(frames))})


def matched(predictions, names, ids=()):
    """For each image, the place in the file of its box."""
    return [boxes[0].box[0] if boxes else None for boxes in predictions.of_images([*map(Path, names.split())], ids)]


@pytest.mark.parametrize(
    ("name", "text", "label", "score", "track"),
    [
        ("a.json", '[{"image_id": 1, "category_id": 2, "bbox": [20, 10, 40, 20], "score": 0.75}]', "2", 0.75, -1),
        ("run/labels/clip_1.txt", YOLO, "2", None, -1),
        ("run/clip_1.txt", f"{YOLO} 0.75", "2", 0.75, -1),
        ("run/clip_1.txt", f"{YOLO} 7", "2", None, 7),
        ("clip_1.txt", f"{YOLO} 0.75 7\r\n", "2", 0.75, 7),
        ("a.txt", "1,7,20,10,40,20,0.75,-1,-1,-1", "", 0.75, 7),
        ("a.txt", "1 7 20 10 40 20 0.75", "", 0.75, 7),
        ("a.txt", "1,7,20,10,40,20,-1,-1,-1,-1", "", None, 7),
        ("a.txt", "1,7,20,10,40,20,0.75,2,-1", "2", 0.75, 7),
        ("det.txt", "0,-1,20,10,40,20,31.5,-1,-1,-1", "", 31.5, -1),
    ],
)
def test_every_form_gives_the_same_box(tmp_path, name, text, label, score, track):
    predictions = saved(tmp_path, **{name: text})
    [(number, [box])] = predictions.of_video(Path("clip.mp4")).items()
    assert (number, box.label, box.score, box.track, predictions.tracked) == (1, label, score, track, track > 0)
    np.testing.assert_allclose(predictions.placed([box], Path(), np.zeros((50, 100, 3))).boxes, [BOX])


def test_yolos_sixth_value_is_judged_by_all_files_and_other_videos_are_passed_over(tmp_path):
    files = {"r/a_1.txt": f"{YOLO} 1", "r/a_2.txt": YOLO, "r/a_10.txt": f"{YOLO} 2", "r/b_3.txt": f"{YOLO} 1"}
    frames = saved(tmp_path, **files).of_video(Path("a.mp4"))
    assert {number: box.track for number, [box] in frames.items()} == {1: 1, 2: -1, 10: 2}
    frames = saved(tmp_path, **{"r/a_10.txt": f"{YOLO} 0.5"}).of_video(Path("a.mp4"))
    assert {number: (box.score, box.track) for number, [box] in frames.items()}[1] == (1, -1)


def test_coco_results_find_their_images(tmp_path):
    assert matched(coco(tmp_path, 48, 7), "000007.jpg 000009.jpg 000048.jpg") == [1, None, 0]
    assert matched(coco(tmp_path, 48), "COCO_val2014_000048.jpg") == [0]
    assert matched(coco(tmp_path, "b", "a"), "a.jpg b.jpg") == [1, 0]
    assert matched(coco(tmp_path, 1, 2), "1.jpg 2.jpg", ["2", "1"]) == [1, 0]
    with pytest.warns(UserWarning, match="1 frame.* such as 48"):
        assert matched(coco(tmp_path, 48, 7), "7.jpg") == [1]
    with pytest.raises(ValueError, match="annotation file that has these ids"):
        matched(coco(tmp_path, 1, 2, 3), "0.jpg 1.jpg 2.jpg")
    with pytest.raises(ValueError, match="could be"):
        matched(coco(tmp_path, 1), "a/1.jpg b/1.jpg")


def test_mots_frames_find_their_images(tmp_path):
    assert matched(mot(tmp_path, 1, 2), "0.jpg 1.jpg 2.jpg") == [0, 1, None]
    assert matched(mot(tmp_path, 0, 2), "0.jpg 1.jpg 2.jpg") == [0, None, 1]
    assert matched(mot(tmp_path, 10, 30), "f10.jpg f20.jpg f30.jpg") == [0, None, 1]
    assert matched(mot(tmp_path, 1, 3), "f10.jpg f20.jpg f30.jpg") == [0, None, 1]
    with pytest.raises(ValueError, match="not among the images, such as 3"):
        matched(mot(tmp_path, 1, 3), "1.jpg 2.jpg")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"images": []}', "not COCO results"),
        ("a.json", '[{"image_id": 1, "bbox": [1, 1, 2, 2]}, {"image_id": 1}]', "entry 1: it lacks"),
        ("a.json", '[{"image_id": 1, "bbox": [0.1, 0.1, 0.2, 0.2]}]', "in pixels"),
        ("a.json", '[{"image_id": "x", "bbox": [1, 1, 2, 2]}]', "frame numbers"),
        ("r/a.txt", f"{YOLO}\n2 40 20 40 20", "line 2: YOLO's values are shares"),
        ("r/a.txt", f"{YOLO} 0.1 0.2 0.3", "Polygons"),
        ("r/a.txt", f"{YOLO} 7 0.75", "the score comes after the box"),
        ("r/a.txt", YOLO, "named like clip_1.txt"),
        ("r/a.jpg", "", "no .txt files"),
        ("a.txt", "1,1,5,5,-9,9", "line 1: a box has a negative"),
        ("a.txt", "", "has no boxes"),
        ("a.csv", "1,1,5,5,9,9", "Predictions are"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        saved(tmp_path, **{name: text}).of_video(Path("clip.mp4"))
