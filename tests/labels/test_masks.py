"""Masks and the kind of box, from label files and from SAM."""

import json
import types

import label_files
import numpy as np
import pytest
from label_files import HEIGHT, WIDTH, Box
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

from keras_compnet import data
from keras_compnet.cli.main import main
from keras_compnet.labels import segmenting
from keras_compnet.labels.formats import segmentations

pytestmark = pytest.mark.tensorflow

# An L, which no turn or mirror leaves as it is.
CORNERS = np.array([[10, 6], [30, 6], [30, 30], [60, 30], [60, 50], [10, 50]])
MASK = np.zeros((HEIGHT, WIDTH), bool)
MASK[6:50, 10:30] = MASK[30:50, 10:60] = True
FRAMES = {"a": [Box("car", (10, 6, 60, 50)), Box("bus", (70, 10, 110, 60))]}


def run_lengths(mask):
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False, append=not mask[-1, -1]))
    return {"size": list(mask.shape), "counts": np.diff(changes, prepend=0).tolist()}


def with_segmentation(root, value):
    [path] = label_files.label_files(label_files.write("coco", root, FRAMES))
    document = json.loads(path.read_text(encoding="utf-8"))
    document["annotations"][0]["segmentation"] = value
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize(
    "value",
    [
        [CORNERS.ravel().tolist()],
        CORNERS.ravel().tolist(),
        [[10, 6, 30, 6, 30, 50, 10, 50], [10, 30, 60, 30, 60, 50, 10, 50], [1, 1]],
        run_lengths(MASK),
        segmentations.encoded(MASK),
        segmentations.encoded(MASK[::2, ::2]),
    ],
)
def test_each_form_of_a_coco_mask_reaches_the_frame_and_the_sample(value, tmp_path):
    path = with_segmentation(tmp_path, value)
    masks = data.read_boxes(path)[0].masks
    assert (masks[0] != MASK).sum() <= 6 and not masks[1].any()
    bus, car = data.from_boxes(path, image_size=(8, 8)).train.instance_bank.objects
    assert bus.mask is None and car.mask.sum() == masks[0].sum()


def test_a_yolo_polygon_is_a_mask_but_four_corners_are_a_box(tmp_path):
    label_files.write("yolo", tmp_path, FRAMES)
    outlines = CORNERS, np.array([[70, 10], [110, 10], [110, 60], [70, 60], [70, 10]])
    rows = ["1 " + " ".join(map(str, (one / (WIDTH, HEIGHT)).ravel())) for one in outlines]
    (tmp_path / "labels/train/a.txt").write_text("\n".join(rows))
    frame = data.read_boxes(tmp_path)[0]
    assert np.array_equal(frame.masks, [MASK, 0 * MASK])
    assert np.array_equal(data.to_detections(frame, label_files.NAMES, masks=True).mask, frame.masks)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("value", [[CORNERS.ravel().tolist()], run_lengths(MASK)])
def test_a_mask_that_was_drawn_on_the_stored_photo_turns_with_it(orientation, value, tmp_path):
    path, exif = with_segmentation(tmp_path, value), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(MASK).convert("RGB").save(tmp_path / "images/a.png", exif=exif)
    frame = data.read_boxes(path)[0]
    assert frame.image.shape[:2] == (WIDTH, HEIGHT) and np.array_equal(frame.masks[0], frame.image[..., 0] > 0)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 2, 3]], "x, y, x, y"),
        ([[1, 2, 3, 4, 5, "six"]], "finite numbers"),
        ("mask.png", "must be polygons"),
        ({"size": [90000, 90000], "counts": [1]}, "must be polygons"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5]}, "box 100: the mask is broken"),
        (segmentations.encoded(MASK) | {"size": [HEIGHT // 2, WIDTH // 2]}, "box 100: the mask is broken"),
        (segmentations.encoded(MASK[:60, :90]) | {"size": [HEIGHT, WIDTH]}, "box 100: the mask is broken"),
        (segmentations.encoded(MASK.T), "the mask is 80x120, but the image is 120x80"),
    ],
)
def test_a_broken_mask_is_named(value, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.from_boxes(with_segmentation(tmp_path, value), image_size=(8, 8))


@pytest.mark.parametrize("kind", label_files.FORMATS)
def test_the_kind_of_box_goes_by_the_format_unless_it_is_given(kind, tmp_path):
    label_files.write(kind, tmp_path, FRAMES)
    banks = (
        data.from_boxes(tmp_path, image_size=(8, 8), visible_only=x).train.instance_bank for x in (None, False, True)
    )
    assert [bank.visible_only for bank in banks] == [kind != "kitti", False, True]


def test_an_occluded_box_gives_no_crop_but_joins_the_sample(tmp_path):
    label_files.write("kitti", tmp_path, FRAMES | {"b": [Box("car", (10, 6, 60, 50), 2)]})
    boxes = data.from_boxes(tmp_path, image_size=(8, 8))
    assert boxes.left_out["occluded"] == 1 and sum(len(labels) for _, labels in boxes.train) == 2
    assert [(one.label, one.grade) for one in boxes.train.instance_bank.objects] == [(0, 0), (1, 0), (1, 2)]


@pytest.fixture
def prompts(monkeypatch):
    """A segmenter that answers with the left half of each box, and stops the run at the frame `stop`."""
    seen = types.SimpleNamespace(boxes=[], stop=None)

    def segment(image, boxes):
        if len(seen.boxes) == seen.stop:
            raise KeyboardInterrupt
        seen.boxes.append(boxes.tolist())
        rows, columns = np.ogrid[:HEIGHT, :WIDTH]
        masks = [(x <= columns) & (columns < (x + r) / 2) & (y <= rows) & (rows < b) for x, y, r, b in boxes]
        return list(map(segmentations.encoded, masks))

    monkeypatch.setattr(segmenting, "_load", lambda name: segment)
    return seen


@pytest.mark.parametrize("kind", label_files.FORMATS)
def test_the_segmented_file_holds_all_that_training_reads(kind, prompts, tmp_path):
    frames = label_files.FRAMES | {"d": [Box("car", (10, 6, 60, 50), 2)]}
    labels, out = label_files.write(kind, tmp_path / "labels", frames), tmp_path / "elsewhere/masks.json"
    assert main(["segment", str(labels), "--out", str(out), "--quiet"]) == 0
    before, after = data.read_boxes(labels), data.read_boxes(out)
    assert after.visible_only == before.visible_only and [*out.parent.glob("[!.]*")] == [out]
    for old, new in zip(before, after, strict=True):
        assert old.path.samefile(new.path) and old.labels == new.labels and np.array_equal(old.grades, new.grades)
        assert new.masks.any(axis=(1, 2)).all() and (kind != "coco" or old.ids == new.ids)
        np.testing.assert_allclose(new.boxes, old.boxes, atol=0.011)
    coco = COCO(out)
    assert [coco.annToMask(one).sum() for one in coco.anns.values()] == [one["area"] for one in coco.anns.values()]


def test_segmenting_keeps_given_masks_and_never_replaces_the_labels(prompts, tmp_path):
    path = with_segmentation(tmp_path, run_lengths(MASK))
    assert data.segment_boxes(path, tmp_path / "masks.json", verbose=0) == 2 and prompts.boxes == [[[70, 10, 110, 60]]]
    assert np.array_equal(data.read_boxes(tmp_path / "masks.json")[0].masks[0], MASK)
    with pytest.raises(ValueError, match="other than the labels"):
        data.segment_boxes(tmp_path / "annotations", path)


def test_a_stopped_run_resumes_even_from_half_a_line(prompts, tmp_path):
    labels, out = (
        label_files.write("kitti", tmp_path / "labels", dict.fromkeys("abc", FRAMES["a"])),
        tmp_path / "m.json",
    )
    for prompts.stop in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            data.segment_boxes(labels, out, verbose=0)
        with (tmp_path / "m.json.progress").open("a") as journal:
            journal.write('["half')
    prompts.stop = None
    assert not out.exists() and data.segment_boxes(labels, out, verbose=0) == 6 and len(prompts.boxes) == 3


@pytest.mark.parametrize("text", ['["key", [null]]\n[3]\n', "My notes"])
def test_a_damaged_progress_file_is_named_and_kept(prompts, text, tmp_path):
    (path := tmp_path / "m.json.progress").write_text(text)
    with pytest.raises(ValueError, match=r"m\.json\.progress is damaged"):
        data.segment_boxes(label_files.write("kitti", tmp_path / "labels", FRAMES), tmp_path / "m.json", verbose=0)
    assert path.read_text() == text


def test_segmenting_keeps_tracks_videos_and_splits(prompts, tmp_path):
    for split in ("train", "val"):
        label_files.write("mot", tmp_path / "set" / split, dict.fromkeys("ab", FRAMES["a"]))
    data.segment_boxes(data.read_boxes(tmp_path / "set", split="all"), tmp_path / "m.json", verbose=0)
    train, valid = (data.read_boxes(tmp_path / "m.json", split=split) for split in ("train", "valid"))
    assert [(x.path.parts[-3], x.track_ids.tolist()) for x in valid] == [("val", [0, 1])] * 2
    assert [x.time for x in train.listed] == [1, 2] and len({x.video for x in (*train.listed, *valid.listed)}) == 2


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_a_segmented_file_among_the_labels_lends_them_its_masks(kind, prompts, tmp_path):
    data.segment_boxes(label_files.write(kind, tmp_path, FRAMES), tmp_path / "masks.json", verbose=0)
    assert data.read_boxes(tmp_path)[0].masks.any(axis=(1, 2)).tolist() == [True, True]
    label_files.write(kind, tmp_path, {"a": [Box("vélo", FRAMES["a"][0].edges), Box("bus", (72, 10, 110, 60))]})
    with pytest.warns(UserWarning, match="no longer have"):
        [frame] = data.read_boxes(tmp_path)
    assert frame.labels == ["vélo", "bus"] and frame.masks.any(axis=(1, 2)).tolist() == [True, False]


@pytest.mark.slow
def test_a_checkpoint_of_sam_2_is_refused_by_name(tmp_path):
    pytest.importorskip("transformers")
    label_files.touch(tmp_path, **{"sam2/config.json": '{"model_type": "sam2_video"}'})
    with pytest.raises(ValueError, match="SAM 2 and other"):
        data.segment_boxes(label_files.write("kitti", tmp_path / "set"), tmp_path / "m.json", model=tmp_path / "sam2")


@pytest.mark.slow
def test_sam_outlines_a_drawn_shape(tmp_path):
    pytest.importorskip("transformers")
    labels = label_files.write("kitti", tmp_path, {"a": FRAMES["a"][:1]})
    Image.fromarray(np.where(MASK[..., None], (200, 30, 30), (40, 90, 160)).astype("uint8")).save(
        labels / "image_2/a.png"
    )
    data.segment_boxes(labels, tmp_path / "masks.json", verbose=0)
    [entry] = json.loads((tmp_path / "masks.json").read_text())["annotations"]
    assert rle.iou([entry["segmentation"]], [segmentations.encoded(MASK)], [0]) > 0.9
