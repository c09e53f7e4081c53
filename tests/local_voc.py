"""The real `voc` builder of TensorFlow Datasets, prepared on drawn files in the layout of its archives."""

from unittest import mock

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 100, 70
# name, (left, top, right, bottom), difficult
OBJECTS = [("car", (3, 5, 47, 61), 0), ("bus", (51, 9, 100, 70), 0), ("cat", (0, 0, 9, 9), 0), ("car", (1, 2, 8, 7), 1)]
PHOTOS = {"train": 6, "val": 1, "test": 2}


def prepare_voc(folder, objects=OBJECTS):
    """Return the `data_dir` and the photos of each split."""
    import tensorflow_datasets as tfds

    root, rng = folder / "VOCdevkit" / "VOC2007", np.random.default_rng(0)
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / name).mkdir(parents=True)
    elements = "".join(
        f"<object><name>{name}</name><pose>Left</pose><truncated>0</truncated><difficult>{difficult}</difficult>"
        f"<bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom), difficult in objects
    )
    annotation = f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>{elements}</annotation>"
    photos = {split: [root / f"JPEGImages/{split}{i}.jpg" for i in range(count)] for split, count in PHOTOS.items()}
    for split, paths in photos.items():
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(path.stem for path in paths))
        for path in paths:
            Image.fromarray(rng.integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)).save(path)
            (root / f"Annotations/{path.stem}.xml").write_text(annotation)
    archives = {"trainval": folder, "test": folder}
    with mock.patch.object(tfds.download.DownloadManager, "download_and_extract", return_value=archives):
        tfds.builder("voc/2007", data_dir=folder / "tfds").download_and_prepare()
    return folder / "tfds", photos
