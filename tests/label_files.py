"""The same boxes in each format, written here without the library's help."""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image

NAMES = ["bus", "car", "vélo"]
WIDTH, HEIGHT = 120, 80
FORMATS = ["coco", "voc", "yolo", "kitti"]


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


def write(kind, root, frames=FRAMES):
    globals()[kind](root, frames)
    return root


def label_files(root):
    return sorted(path for path in root.rglob("*") if path.suffix in (".json", ".xml", ".txt", ".yaml"))
