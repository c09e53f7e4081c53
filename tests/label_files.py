"""The same boxes in each format, written here without the library's help."""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image

NAMES = ["bus", "car", "vélo"]
WIDTH, HEIGHT = 120, 80
FORMATS = ["coco", "voc", "yolo", "kitti", "cvat", "csv"]
VIDEO_FORMATS = ["mot", "cvat_video", "kitti_tracking"]


class Box(NamedTuple):
    label: str
    edges: tuple
    grade: int = 0


FRAMES = {
    "a": [Box("car", (10.25, 5.5, 50.75, 44.5)), Box("bus", (-6, 30, 40, 90))],
    "b.1": [],
    "c": [Box("vélo", (70, 10, 119.4, 60)), Box("car", (3, 3, 6, 40)), Box("bus", (30, 20, 90, 70))],
}


def pixels(name):
    return np.random.default_rng(list(name.encode())).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)


def _images(folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for name in frames:
        Image.fromarray(pixels(name)).save(folder / f"{name}.png")


def _files(folder, suffix, texts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / f"{name}{suffix}").write_text(text, encoding="utf-8")


def coco(root, frames=FRAMES):
    _images(root / "images", frames)
    annotations = [
        {"image_id": 10 * number, "category_id": 3 + 7 * NAMES.index(label), "bbox": [x, y, right - x, bottom - y]}
        | {"iscrowd": 0, "area": 1.5, "segmentation": [], "attributes": {"occluded": grade > 0, "track": "é"}}
        for number, boxes in enumerate(frames.values())
        for label, (x, y, right, bottom), grade in boxes
    ]
    document = {
        "info": {"note": "kept"},
        "images": [
            {"id": 10 * number, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT}
            for number, name in enumerate(frames)
        ],
        "annotations": [{"id": 100 + 3 * number} | one for number, one in enumerate(annotations)],
        "categories": [{"id": 3 + 7 * number, "name": name} for number, name in enumerate(NAMES)],
    }
    _files(root / "annotations", ".json", {"instances_default": json.dumps(document, indent=1, ensure_ascii=False)})


def _bndbox(edges):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=True)
    return f"<bndbox>{''.join(f'<{tag}>{edge}</{tag}>' for tag, edge in tags)}</bndbox>"


def voc(root, frames=FRAMES):
    _images(root / "JPEGImages", frames)
    part = f"<part><name>wheel</name><occluded>1</occluded>{_bndbox((1, 1, 30, 30))}</part>"
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    texts = {
        name: f'<?xml version="1.0"?>\n<annotation>\n<!-- kept -->\n<filename>{name}.png</filename>{size}\n'
        + "".join(
            f"<object>\n {part}<name>{label}</name>{'<occluded>1</occluded>' * (grade > 0)}{_bndbox(edges)}</object>\n"
            for label, edges, grade in boxes
        )
        + "</annotation>\n"
        for name, boxes in frames.items()
    }
    _files(root / "Annotations", ".xml", texts)


def yolo(root, frames=FRAMES):
    def row(label, edges, grade):
        x, y, right, bottom = np.divide(edges, (WIDTH, HEIGHT) * 2)
        return f"{NAMES.index(label)} {(x + right) / 2:.6f} {(y + bottom) / 2:.6f} {right - x:.6f} {bottom - y:.6f}\n"

    _images(root / "images/train", frames)
    _files(root / "labels/train", ".txt", {name: "".join(row(*box) for box in frames[name]) for name in frames})
    _files(root, ".yaml", {"data": f"path: /elsewhere\ntrain: images/train\nnames: [{', '.join(NAMES)}]\n"})


def kitti(root, frames=FRAMES):
    def row(label, edges, grade):
        return f"{label} 0.00 {grade} -1.50  {' '.join(map(str, edges))} 1.5 1.6 4.0 1 2 30 -1.5\n"

    _images(root / "image_2", frames)
    _files(root / "label_2", ".txt", {name: "".join(row(*box) for box in frames[name]) for name in frames})


def _cvat_box(edges, grade, **others):
    values = others | {"occluded": int(grade > 0)} | dict(zip(("xtl", "ytl", "xbr", "ybr"), edges, strict=True))
    return "<box " + " ".join(f'{name}="{value}"' for name, value in values.items()) + ">\n</box>\n"


def _cvat(root, mode, body):
    labels = "".join(f"<label><name>{name}</name><attributes/></label>" for name in NAMES)
    size = f"<original_size><width>{WIDTH}</width><height>{HEIGHT}</height></original_size>"
    meta = f"<meta><task><id>3</id><mode>{mode}</mode><labels>{labels}</labels>{size}</task></meta>"
    _files(root, ".xml", {"annotations": f"<annotations>\n<version>1.1</version>\n{meta}\n{body}</annotations>\n"})


def cvat(root, frames=FRAMES):
    _images(root / "images", frames)
    images = (
        f'<image id="{number}" name="{name}.png" width="{WIDTH}" height="{HEIGHT}">\n'
        + "".join(_cvat_box(edges, grade, label=label) for label, edges, grade in boxes)
        + "</image>\n"
        for number, (name, boxes) in enumerate(frames.items())
    )
    _cvat(root, "annotation", "".join(images))


def csv(root, frames=FRAMES):
    _images(root / "images", frames)
    rows = [
        [f"images/{name}.png", label, *edges, grade, "é"] for name in frames for label, edges, grade in frames[name]
    ]
    header = ["path", "label", "xmin", "ymin", "xmax", "ymax", "occluded", "note"]
    _files(root, ".csv", {"boxes": "".join(",".join(map(str, row)) + "\n" for row in [header, *rows])})


def _sightings(frames):
    """In a video the frames are numbered, and a box's number in its frame is its track."""
    return [(time, track, *box) for time, boxes in enumerate(frames.values()) for track, box in enumerate(boxes)]


def mot(root, frames=FRAMES):
    _images(root / "img1", [f"{time + 1:06d}" for time in range(len(frames))])
    rows = [
        (time + 1, track, x, y, right - x, bottom - y, 1, NAMES.index(label) + 1, (1, 0.7, 0.25)[grade])
        for time, track, label, (x, y, right, bottom), grade in _sightings(frames)
    ]
    _files(root / "gt", ".txt", {"gt": "".join(",".join(map(str, row)) + "\n" for row in rows)})
    _files(root / "gt", ".txt", {"labels": "\n".join(NAMES)})
    _files(root, ".ini", {"seqinfo": f"[Sequence]\nimDir=img1\nimWidth={WIDTH}\nimHeight={HEIGHT}\n"})


def cvat_video(root, frames=FRAMES):
    _images(root / "images", [f"frame_{time:06d}" for time in range(len(frames))])
    tracks = {}
    for time, track, label, edges, grade in _sightings(frames):
        tracks.setdefault((track, label), []).append(_cvat_box(edges, grade, frame=time, keyframe=0, outside=0))
    end = _cvat_box((1, 1, 9, 9), 0, frame=len(frames), keyframe=1, outside=1)
    body = (f'<track id="{key[0]}" label="{key[1]}">\n{"".join(tracks[key])}{end}</track>\n' for key in sorted(tracks))
    _cvat(root, "interpolation", "".join(body))


def kitti_tracking(root, frames=FRAMES):
    _images(root / "image_02/0007", [f"{time:06d}" for time in range(len(frames))])
    rows = [(*start, 0, grade, -1.5, *edges, 1.5, 1.6, 4, 1, 2, 30, 0) for *start, edges, grade in _sightings(frames)]
    _files(root / "label_02", ".txt", {"0007": "".join(" ".join(map(str, row)) + "\n" for row in rows)})


def touch(root, **texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.lower().endswith((".png", ".jpg")):
            Image.new("RGB", (100, 60)).save(root / name)
        else:
            (root / name).write_text(text, encoding="utf-8")
    return root


def write(kind, root, frames=FRAMES):
    globals()[kind](root, frames)
    return root


def label_files(root):
    return sorted(path for path in root.rglob("*") if path.suffix in (".json", ".xml", ".txt", ".yaml", ".csv", ".ini"))
